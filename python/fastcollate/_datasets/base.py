"""What our datasets have in common: the way from a batch's indices to its collate_fn."""

import functools
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from .._batch.buffer import BatchBuffer, Storing
from .._batch.columns import Indices
from .._batch.row_threads import RowThreadPool
from .._batch.skeleton import BatchSkeleton
from .._collate.api import stack
from .._collate.request import BatchRequest, request_for
from .._compat import fetching, modes
from .._eager import untraced
from .._memory import fallbacks, placement
from .._readers import indices as index_tools
from .._readers import samples as loading
from .._readers.columns import gathered_samples, select, select_own
from .._readers.early_copy import EarlyCopy, load_plainly
from .._readers.resolver import KNOWN_DATASETS, OurDataset, Selector, unwrap


class InPlaceDataset(OurDataset):
    """An integer index gives a sample, and a list of them the finished batch."""

    def _sample(self, index: object) -> Any:
        raise NotImplementedError

    def _subclass_overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(InPlaceDataset, method)

    @functools.cached_property
    def _early_copy(self) -> EarlyCopy:
        return EarlyCopy()

    def __getitem__(self, index: Any) -> Any:
        if is_dynamo_compiling():
            return untraced(InPlaceDataset.__getitem__)(self, index)
        indices = index_tools.of_batch(index, self)
        if indices is None:
            return self._sample(index)
        request = request_for(stack)
        samples = _select(self, indices) if request and len(indices) else None
        if samples is None:
            samples = _load(self, index_tools.as_list(indices), request, transformed=False)
        return stack(samples)

    def __getitems__(self, indices: Any) -> Any:
        """The samples. If only one of our collate functions will see the result, a skeleton."""
        if is_dynamo_compiling():
            return untraced(InPlaceDataset.__getitems__)(self, indices)
        request = request_for(*fetching.receiving_collate_fn(self))
        if request is None:
            _count_plain_batch()
        if type(indices) is not list and not isinstance(indices, Sized):
            indices = list(indices)
        transformed = type(self).__getitem__ is not InPlaceDataset.__getitem__
        inner = None if transformed else self._wrapped_dataset
        if inner is not None and not isinstance(inner, KNOWN_DATASETS):  # the usual case, quickly
            return _load_unknown(self, inner, indices, self._row_threads, request)
        selects = request and not transformed and len(indices)
        if selects and (skeleton := _select(self, indices)) is not None:
            return skeleton
        return _load(self, indices, request, transformed)


class ColumnDataset(InPlaceDataset):
    """Its samples are dicts, and it can give each field of a batch as a column."""

    def _select(self, indices: Indices) -> BatchSkeleton:
        raise NotImplementedError

    @property
    def _selector(self) -> Selector:
        return self._select

    def _sample(self, index: object) -> Any:
        skeleton = self._select(np.array([index_tools.one(index, len(self))], np.int64))
        return {key: column[0] for (key,), column in skeleton.columns.items()}


def _count_plain_batch() -> None:
    if modes.torch_is_watching():
        fallbacks.count(modes.WATCHED)
    else:
        fallbacks.count(
            "batch not built in place", "collate_fn is not stack, pad, a Collate or a rule itself"
        )


def _select(dataset: InPlaceDataset, indices: object) -> BatchSkeleton | None:
    inner = dataset._wrapped_dataset
    return select_own(dataset, indices) if inner is None else select(inner, indices)


def _load(
    owner: InPlaceDataset, indices: Sequence[Any], request: BatchRequest | None, transformed: bool
) -> Any:
    """`transformed`: load through a subclass's ``__getitem__``."""
    if not len(indices):
        return []
    dataset, threads = owner, owner._row_threads
    if not transformed and (inner := owner._wrapped_dataset) is not None:
        dataset, indices, threads = unwrap(inner, indices, threads)
        if loading.loads_whole_batches(dataset):
            return _load_unknown(owner, dataset, indices, threads, request)
    elif not transformed and owner._subclass_overrides("__getitem__"):  # which has called ours
        return list(map(owner._sample, indices))
    if request is None and (samples := gathered_samples(dataset, indices)) is not None:
        return samples
    indices = index_tools.as_given(indices)
    if (layout := loading.declared_layout(dataset, indices[0])) is None:
        return _load_unknown(owner, dataset, indices, threads, request)

    target = request.target() if request else placement.choose(pin_memory=False)
    storing = Storing.ALL if request and not request.shows_values else Storing.NOTHING
    buffer = BatchBuffer.allocate(layout, len(indices), target, storing)
    try:
        skeleton = buffer.finish(loading.fill_rows(dataset, indices, threads, buffer))
    finally:
        buffer.close()
    return skeleton if request else skeleton.restore(skeleton.samples)


def _load_unknown(
    owner: InPlaceDataset,
    dataset: object,
    indices: Sequence[Any],
    threads: RowThreadPool,
    request: BatchRequest | None,
) -> Any:
    """From a dataset whose layout only its samples can tell."""
    if dataset is not owner and loading.loads_whole_batches(dataset):
        # They then all exist, so copying them here would gain nothing over the collate's copy.
        return loading.load_together(dataset, indices)
    if type(indices) is not list:
        indices = list(indices)
    if request is None or len(indices) < 2 or owner._early_copy.skips(len(indices)):
        return load_plainly(dataset, indices, threads)
    return owner._early_copy.load(dataset, indices, threads, request)
