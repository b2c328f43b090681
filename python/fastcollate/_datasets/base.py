"""What the three datasets have in common."""

import copy
import functools
from typing import Any

from torch.utils.data import Dataset

from .._collate.api import stack
from .._collate.prefilled import Hollow, Prefilled
from .._collate.walk import Walk
from .._memory import placement
from . import indices as index_tools
from .copying import load_and_copy
from .row_threads import RowThreadPool


class InPlaceDataset(Dataset[Any]):
    """An integer index gives a sample, and a list of them the finished batch."""

    _crew = RowThreadPool(1)
    _reloaded = False  # a collate function has written to the batch and then read the samples

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must implement __len__")

    def _sample(self, index: Any) -> Any:
        raise NotImplementedError

    def _samples(self, indices: Any, crew: RowThreadPool) -> Any:
        """A `Hollow`, or the samples."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        indices = index_tools.of_batch(index, self)
        if indices is None:
            return self._sample(index)
        samples = self._samples(indices, self._crew) if len(indices) else []
        if type(samples) is not Hollow:
            return stack(samples)
        walk = Walk(placement.choose())
        return walk.collate(samples.distinct) if walk.native else stack(samples.restored())

    def __getitems__(self, indices: Any) -> Any:
        samples = self._load(indices, self._crew)
        if type(samples) is not Hollow:
            return samples
        if self._reloaded:
            return samples.restored()
        return Prefilled(samples, functools.partial(self._reload, copy.copy(indices)))

    def _reload(self, indices: Any) -> Any:
        self._reloaded = True
        return self.__getitems__(indices)

    def _load(self, indices: Any, crew: RowThreadPool) -> Any:
        if not len(indices):
            return []
        if type(self).__getitem__ is not InPlaceDataset.__getitem__:  # such as to add a transform
            return load_and_copy(self, index_tools.as_list(indices), crew)
        return self._samples(indices, crew)


def inherits(dataset: Any, base: type, *methods: str) -> bool:
    """Whether the dataset is a `base` that leaves those methods as they are there."""
    kind = type(dataset)
    if kind is base or not issubclass(kind, base):
        return kind is base
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in methods)
