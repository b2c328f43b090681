"""A native collate function that stands in for another library's."""

from collections.abc import Iterable
from typing import Any, ClassVar

from .. import _core
from .._batch.skeleton import BatchSkeleton, as_samples
from .._compat import fetching, modes
from .._compat.eager import eager
from .._errors import Declined
from .._guards import Guards
from .._memory import fallbacks, placement
from .stand_in import StandIn, state_of


class Replacement(StandIn):
    """Collates natively, and leaves to the original any batch that is unusual.

    It reads the original's settings for each batch. Whether the original's code is still the
    library's is decided once, and again when a guard fails.
    """

    library: ClassVar[str]

    @staticmethod
    def check_original(original: object, guards: Guards) -> None:
        """Raises `Declined` if the original, as it is now, cannot be replaced for any batch."""

    def _natively(self, samples: list[object] | BatchSkeleton, target: _core.Target) -> object:
        """Returns the batch, or raises `Declined` without having changed anything."""
        raise NotImplementedError

    @eager
    def __call__(self, samples: Iterable[Any], *arguments: object, **options: object) -> object:
        if arguments or options:
            return state_of(self)["original"](samples, *arguments, **options)
        return collate_with(self, samples, fetching.loader_pins())


def obstacle_to(kind: type[Replacement], original: object, guards: Guards) -> str:
    """Returns why that class cannot replace the original just now, or else an empty string."""
    try:
        kind.check_original(original, guards)
    except Declined as cause:
        return str(cause)
    return ""


def collate_with(replacement: Replacement, samples: Any, pins: bool) -> object:
    """Returns the replacement's batch, which it builds in pinned memory if `pins` is true."""
    kind, state = type(replacement), state_of(replacement)
    try:
        if type(samples) is not BatchSkeleton and modes.torch_is_watching():  # No mode gets one.
            raise Declined(modes.WATCHED)
        guards, obstacle = state.get("choice", (None, ""))
        if guards is None or not guards.hold():
            guards = Guards()
            obstacle = obstacle_to(kind, state["original"], guards)
            state["choice"] = guards, obstacle
        if obstacle:
            raise Declined(obstacle)
        if type(samples) not in (list, tuple, BatchSkeleton) or not samples:
            raise Declined("not a list of samples")
        target = placement.choose(state.get("pin_memory"), None, pins)
        return kind._natively(replacement, samples, target)
    except Declined as cause:
        fallbacks.count(f"left to {kind.library}", str(cause))
    return state["original"](as_samples(samples))
