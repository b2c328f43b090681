"""Torch's fetchers, which turn a sampler's indices into a batch, and their frames."""

import functools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from torch.utils.data import IterableDataset, Subset

from . import private
from .eager import WRAPPER_CODE

_MODULE, _FEATURE = "torch.utils.data._utils.fetch", "loading with workers"
_MapFetcher = private(f"{_MODULE}:_MapDatasetFetcher", _FEATURE)
_IterableFetcher = private(f"{_MODULE}:_IterableDatasetFetcher", _FEATURE)
_frame = private("sys:_getframe", "building batches in place")
_pin_loop = private("torch.utils.data._utils.pin_memory:_pin_memory_loop", "pinning on arrival")

_FETCH = _MapFetcher.fetch.__code__ if _MapFetcher and _frame else None
_FETCH_NEXT = _IterableFetcher.fetch.__code__ if _IterableFetcher and _frame else None
_PIN_LOOP = _pin_loop.__code__ if _pin_loop and _frame else None
_thread = threading.local()
_SUBSET = Subset.__getitems__.__code__


class Fetcher(Protocol):
    def fetch(self, indices: Any, /) -> object: ...


def make_fetcher(
    dataset: object, batched: bool, collate_fn: Callable[[Any], object], drop_last: bool
) -> Fetcher:
    kind = _IterableFetcher if isinstance(dataset, IterableDataset) else _MapFetcher
    fetcher: Fetcher = kind(dataset, batched, collate_fn, drop_last)
    return fetcher


@functools.cache
def _noting(kind: type) -> type:
    def collate_fn(self: Any) -> Any:
        self.last_asked = self.clock()
        return vars(self)["collate_fn"]

    return type(kind.__name__, (kind,), {"collate_fn": property(collate_fn)})


def fetch_noting_collation(
    fetcher: Any, indices: object, clock: Callable[[], float]
) -> tuple[object, float]:
    """The batch, and when its samples were there: a fetcher looks its function up last of all."""
    kind, fetcher.clock = fetcher.__class__, clock
    fetcher.__class__ = _noting(kind)
    try:
        return fetcher.fetch(indices), fetcher.last_asked
    finally:
        fetcher.__class__ = kind


def stream_of(fetcher: Any) -> object:
    """The iterator that a fetcher has taken from an iterable dataset."""
    return fetcher.dataset_iter


def has_ended(fetcher: Any) -> bool:
    return bool(getattr(fetcher, "ended", False))


def loader_pins(fetch: FrameType | None = None) -> bool:
    """Returns whether a loader will pin the batch that the fetcher in that frame is making.

    By default, the frame is that of the code that has called the calling collate function.
    """
    if fetch is None and _FETCH is not None:
        fetch = _frame(1).f_back
        if fetch is not None and fetch.f_code is WRAPPER_CODE:
            fetch = fetch.f_back
    if fetch is None or not (fetch.f_code is _FETCH or fetch.f_code is _FETCH_NEXT):
        return False
    caller = fetch.f_back
    if caller is None or caller.f_code.co_name not in ("_next_data", "fetch_batch"):
        return False  # such as a worker's loop, whose locals must not be kept alive
    return bool(getattr(caller.f_locals.get("self"), "_pin_memory", False))


def caller_is_loader() -> bool:
    """Tells a function whether a fetcher or this package has called it, as its collate function."""
    frame = _frame(1).f_back if _frame else None
    if frame is not None and frame.f_code is WRAPPER_CODE:
        frame = frame.f_back
    if frame is None or frame.f_code is _FETCH or frame.f_code is _FETCH_NEXT:
        return True
    package, _, module = str(frame.f_globals.get("__name__")).partition(".")
    return package == "fastcollate" and not module.startswith("_images.")


def on_pin_thread() -> bool:
    """Whether this is a loader's pin thread, which pins every batch that it receives."""
    if not hasattr(_thread, "pins"):
        _thread.pins = _runs_pin_loop()
    return bool(_thread.pins)


def _runs_pin_loop() -> bool:
    frame = _frame() if _PIN_LOOP else None
    while frame is not None and frame.f_code is not _PIN_LOOP:
        frame = frame.f_back
    return frame is not None


def receiving_collate_fn(dataset: object) -> tuple[object, bool]:
    """For ``dataset.__getitems__``: the collate function that gets its result and is the only code
    to see it. None unless the caller is torch's fetcher, directly or through plain `Subset`s.
    Also whether the loader will pin that function's result.
    """
    if _FETCH is None:
        return None, False
    frame, subsets = _frame(1).f_back, 0
    if frame is not None and frame.f_code is WRAPPER_CODE:
        frame = frame.f_back
    while frame is not None and frame.f_code is _SUBSET:
        frame, subsets = frame.f_back, subsets + 1
    if frame is None or frame.f_code is not _FETCH:
        return None, False
    fetcher = frame.f_locals.get("self")
    # A compiled wrapper has no frame, so follow the datasets too.
    outer = getattr(fetcher, "dataset", None)
    for _ in range(subsets):
        outer = outer.dataset if isinstance(outer, Subset) else None
    if outer is not dataset:
        return None, False
    return getattr(fetcher, "collate_fn", None), loader_pins(frame)
