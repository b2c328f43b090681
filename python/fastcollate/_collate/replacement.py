"""A native collate function that stands in for another library's."""

from collections.abc import Iterable
from typing import Any, ClassVar

from .. import _core
from .._batch.skeleton import BatchSkeleton
from .._compat import fetching, modes
from .._compat.eager import eager
from .._errors import Declined
from .._memory import fallbacks, placement
from .stand_in import StandIn, state_of


class Replacement(StandIn):
    """Collates natively, and leaves to the original any batch that is unusual.

    It reads the original's settings for each batch.
    """

    library: ClassVar[str]

    def _natively(self, samples: list[Any] | BatchSkeleton, target: _core.Target) -> Any:
        """Returns the batch, or raises `Declined` without having changed anything."""
        raise NotImplementedError

    @eager
    def __call__(self, samples: Iterable[Any], *arguments: Any, **options: Any) -> Any:
        if arguments or options:
            return state_of(self)["original"](samples, *arguments, **options)
        return collate_with(self, samples, fetching.loader_pins())


def collate_with(replacement: Replacement, samples: Any, pins: bool) -> Any:
    """Returns the replacement's batch, which it builds in pinned memory if `pins` is true."""
    kind, state = type(replacement), state_of(replacement)
    try:
        if modes.torch_is_watching():
            raise Declined(modes.WATCHED)
        if type(samples) not in (list, tuple, BatchSkeleton) or not samples:
            raise Declined("not a list of samples")
        target = placement.choose(state.get("pin_memory"), None, pins)
        return kind._natively(replacement, samples, target)
    except Declined as cause:
        fallbacks.count(f"left to {kind.library}", str(cause))
    return state["original"](as_samples(samples))


def as_samples(samples: Any) -> Any:
    return samples.restore(samples.samples) if type(samples) is BatchSkeleton else samples
