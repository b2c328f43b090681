"""A native collate function that stands in for another library's."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.compiler import is_dynamo_compiling

from .. import _core
from .._batch.skeleton import BatchSkeleton
from .._compat import fetching, modes
from .._eager import untraced
from .._memory import fallbacks, placement
from .api import Collate
from .rules.base import Keep


class Declined(Exception):
    """The original must collate these samples. The message is the cause."""


class StandIn:
    """A collate function whose other attributes are those of the original."""

    original: Callable[..., Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in vars(self) and "original" in vars(self) and hasattr(self.original, name):
            setattr(self.original, name, value)
        else:
            vars(self)[name] = value


class Replacement(StandIn, Collate):
    """It reads the original's settings for each batch, and leaves to it whatever is unusual."""

    library: str

    def __init__(self, original: Callable[..., Any]) -> None:
        super().__init__(default=Keep())  # so a dataset knows that other code may see its samples
        self.original = original

    def _natively(self, samples: list[Any] | BatchSkeleton, target: _core.Target) -> Any:
        """The batch. Raises `Declined`, and then has changed nothing."""
        raise NotImplementedError

    def __call__(self, samples: Iterable[Any], *arguments: Any, **options: Any) -> Any:
        if arguments or options:
            return self.original(samples, *arguments, **options)
        return self._collate_samples(samples, not is_dynamo_compiling() and fetching.loader_pins())

    def _collate_samples(self, samples: Any, loader_pins: bool) -> Any:
        if is_dynamo_compiling():
            return untraced(Replacement._collate_samples)(self, samples, loader_pins)
        try:
            if modes.torch_is_watching():
                raise Declined(modes.WATCHED)
            if type(samples) not in (list, tuple, BatchSkeleton) or not samples:
                raise Declined("not a list of samples")
            return self._natively(samples, placement.choose(None, None, loader_pins))
        except Declined as cause:
            fallbacks.count(f"left to {self.library}", str(cause))
        return self.original(as_samples(samples))

    def __repr__(self) -> str:
        return f"optimized({name_of(self.original)})"


def as_samples(samples: Any) -> Any:
    return samples.restore(samples.samples) if type(samples) is BatchSkeleton else samples


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
