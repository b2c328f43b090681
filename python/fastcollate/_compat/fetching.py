"""Torch's fetchers, which turn a sampler's indices into a batch, and their frames."""

from collections.abc import Callable
from typing import Any, Protocol

from torch.utils.data import IterableDataset, Subset

from . import private

_MODULE, _FEATURE = "torch.utils.data._utils.fetch", "loading with workers"
_MapFetcher = private(f"{_MODULE}:_MapDatasetFetcher", _FEATURE)
_IterableFetcher = private(f"{_MODULE}:_IterableDatasetFetcher", _FEATURE)
_frame = private("sys:_getframe", "building batches in place")

_FETCH = _MapFetcher.fetch.__code__ if _MapFetcher and _frame else None
_SUBSET = Subset.__getitems__.__code__


class Fetcher(Protocol):
    def fetch(self, indices: Any, /) -> Any: ...


def make_fetcher(
    dataset: object, batched: bool, collate_fn: Callable[[Any], Any], drop_last: bool
) -> Fetcher:
    kind = _IterableFetcher if isinstance(dataset, IterableDataset) else _MapFetcher
    fetcher: Fetcher = kind(dataset, batched, collate_fn, drop_last)
    return fetcher


def receiving_collate_fn(dataset: object) -> object:
    """For ``dataset.__getitems__``: the collate function that gets its result and is the only code
    to see it. None unless the caller is torch's fetcher, directly or through plain `Subset`s.
    """
    if _FETCH is None:
        return None
    frame, subsets = _frame(1).f_back, 0
    while frame is not None and frame.f_code is _SUBSET:
        frame, subsets = frame.f_back, subsets + 1
    if frame is None or frame.f_code is not _FETCH:
        return None
    fetcher = frame.f_locals.get("self")
    # A compiled wrapper has no frame, so follow the datasets too.
    outer = getattr(fetcher, "dataset", None)
    for _ in range(subsets):
        outer = outer.dataset if isinstance(outer, Subset) else None
    return getattr(fetcher, "collate_fn", None) if outer is dataset else None
