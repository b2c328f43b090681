"""Sees through the datasets that only map indices: `Subset`, `ConcatDataset` and `BatchDataset`.

The dataset inside gets the very index objects that those would give it.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from .._batch.columns import Array, Indices
from .._batch.row_threads import RowThreadPool
from .._batch.skeleton import BatchSkeleton
from . import indices as index_tools
from .row_writer import RowWriter

Arrays = tuple[Array, ...] | dict[str, Array]  # in the form of a sample
# A column for each field, from indices that are in range. None if the samples must be loaded.
Selector = Callable[[Indices], BatchSkeleton | None]
NO_THREADS = RowThreadPool(1)


class OurDataset(Dataset[Any]):
    """What the loading code asks of our datasets. Each has one of the first four properties."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must implement __len__")

    @property
    def _wrapped_dataset(self) -> Any:
        return None

    @property
    def _gathered_arrays(self) -> Arrays | None:
        return None

    @property
    def _selector(self) -> Selector | None:
        return None

    @property
    def _row_writer(self) -> RowWriter | None:
        return None

    @property
    def _row_threads(self) -> RowThreadPool:
        return NO_THREADS

    def _subclass_overrides(self, method: str) -> bool:
        """Whether a subclass has its own, such as to add a transform."""
        raise NotImplementedError


# Any other dataset is just asked for its samples.
KNOWN_DATASETS = OurDataset, Subset, ConcatDataset, TensorDataset


def as_ours(dataset: object) -> OurDataset | None:
    """None also for a subclass that has its own way to load."""
    if not isinstance(dataset, OurDataset):
        return None
    return (
        None
        if dataset._subclass_overrides("__getitem__") or dataset._subclass_overrides("__getitems__")
        else dataset
    )


def inherits(dataset: object, base: type) -> bool:
    """Whether the dataset is a `base` that loads as that class does."""
    kind = type(dataset)
    if kind is base or not issubclass(kind, base):
        return kind is base
    methods = "__getitem__", "__getitems__"
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in methods)


def inner_dataset(dataset: Any) -> Any:
    """That of a `Subset` or a `BatchDataset`. None for any other."""
    if inherits(dataset, Subset):
        return dataset.dataset
    ours = as_ours(dataset)
    return None if ours is None else ours._wrapped_dataset


def unwrap(
    dataset: Any, indices: Sequence[Any], threads: RowThreadPool = NO_THREADS
) -> tuple[Any, Sequence[Any], RowThreadPool]:
    """The dataset inside any `Subset` and `BatchDataset`, its indices, and the most threads."""
    while (inner := inner_dataset(dataset)) is not None:
        if isinstance(dataset, Subset):
            indices = index_tools.look_up(dataset.indices, indices)
        elif dataset._row_threads.threads > threads.threads:
            threads = dataset._row_threads
        dataset = inner
    return dataset, indices, threads


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """For one index, the dataset inside any `ConcatDataset` too, and its index there."""
    while inherits(dataset, ConcatDataset) and type(index) is int:
        ends = dataset.cumulative_sizes
        index = index_tools.one(index, ends[-1])
        member = bisect.bisect_right(ends, index)
        index -= ends[member - 1] if member else 0
        dataset, (index,), _ = unwrap(dataset.datasets[member], [index])
    return dataset, index
