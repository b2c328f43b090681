"""What our datasets have in common: the way from a batch's indices to its collate function."""

import functools
from collections.abc import Sized
from typing import Any

import numpy as np

from .._batch.columns import Indices
from .._batch.skeleton import BatchSkeleton, as_samples
from .._collate.api import stack
from .._collate.request import BatchRequest, request_for
from .._compat import fetching, modes
from .._compat.eager import eager
from .._memory import fallbacks
from .._pickling import PicklesAsArguments
from .._readers import indices as index_tools
from .._readers.columns import ColumnReader
from .._readers.early_copy import EarlyCopy
from .._readers.protocol import NO_THREADS, Batch, OwnDataset, Reader
from .._readers.samples import SampleReader


class InPlaceDataset(OwnDataset, PicklesAsArguments):
    """An integer index gives a sample, and a list of them the finished batch."""

    def _sample(self, index: object) -> object:
        raise NotImplementedError

    def _overrides(self, *methods: str) -> bool:
        kind = type(self)
        for name in methods:  # A generator would add calls to every batch.
            if getattr(kind, name) is not getattr(InPlaceDataset, name) or name in vars(self):
                return True
        return False

    @functools.cached_property
    def _early_copy(self) -> EarlyCopy:
        return EarlyCopy()

    @eager
    def __getitem__(self, index: Any) -> Any:
        indices = index_tools.of_batch(index, self)
        if indices is None:
            return self._sample(index)
        if type(self)._read is not InPlaceDataset._read:  # The user's code may see the indices.
            is_plain = not self._overrides("__getitem__", "__getitems__")
            indices = (index_tools.as_sampled if is_plain else index_tools.as_list)(indices)
        return stack(self._read(indices, request_for(stack)))

    @eager
    def __getitems__(self, indices: Any) -> Any:
        """Returns the samples, or a skeleton if only a collate function of ours will see them."""
        request = request_for(*fetching.receiving_collate_fn(self))
        if request is None:
            _count_plain_batch()
        if type(indices) is not list and not isinstance(indices, Sized):
            indices = list(indices)
        if type(self).__getitem__ is InPlaceDataset.__getitem__:
            return self._read(indices, request)
        wrapped = self._wrapped()
        threads = NO_THREADS if wrapped is None else wrapped[1]
        return SampleReader(self, threads, self._early_copy).read(indices, request)

    def _read(self, indices: Any, request: BatchRequest | None) -> Batch:
        """Returns the batch as this class loads it, whatever a subclass's ``__getitem__`` adds."""
        reader = self._reader()
        numbers = index_tools.integers(indices, len(self)) if len(indices) else None
        if numbers is None:
            return list(map(self._sample, index_tools.as_list(indices)))
        batch = reader.read(numbers, request)
        return batch if request else as_samples(batch)


class ColumnDataset(InPlaceDataset):
    """A dataset of dicts that can give each field of a batch as a column."""

    def _select(self, indices: Indices) -> BatchSkeleton:
        """Returns the columns of the samples at these indices, which are in range."""
        raise NotImplementedError

    def _reader(self) -> Reader:
        return ColumnReader(self, self._select)

    def _sample(self, index: object) -> object:
        skeleton = self._select(np.array([index_tools.one(index, len(self))], np.int64))
        return {key: column[0] for (key,), column in skeleton.columns.items()}


def _count_plain_batch() -> None:
    if modes.torch_is_watching():
        fallbacks.count(modes.WATCHED)
    else:
        fallbacks.count(
            "batch not built in place", "collate_fn is not stack, pad, a Collate or a rule itself"
        )
