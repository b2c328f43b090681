"""Maps indices through the datasets that only pass them on.

Those are ``Subset``, ``ConcatDataset`` and `BatchDataset`. A dataset inside them is a *leaf*. They
are read as they are at each call, so nothing here can be out of date.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from .. import _core
from .._batch.columns import Indices
from .._batch.row_threads import RowThreadPool
from .._errors import Declined
from .._guards import defining_module
from . import indices as index_tools
from .protocol import NO_THREADS, OwnDataset, loads_as_written

# Any other dataset is a leaf.
MAY_WRAP = OwnDataset, Subset, ConcatDataset


def _loads_as(dataset: object, base: type[Subset[object] | ConcatDataset[object]]) -> bool:
    """Returns whether the dataset is of that class, and neither a subclass nor a patch loads it."""
    kind = type(dataset)
    if not issubclass(kind, base) or "__getitems__" in vars(dataset):
        return False
    for name in ("__getitem__", "__getitems__"):
        method = getattr(kind, name, None)
        if method is not getattr(base, name, None):
            return False
        if method is not None and defining_module(method) != base.__module__:
            return False
    return True


def _step_inside(dataset: Any) -> tuple[object, Sequence[object] | None, RowThreadPool] | None:
    """Returns the one dataset that this wraps, any indices that it picks, and its threads."""
    if _loads_as(dataset, Subset):
        return dataset.dataset, dataset.indices, NO_THREADS
    wrapped = dataset._wrapped() if loads_as_written(dataset) else None
    return wrapped and (wrapped[0], None, wrapped[1])


def unwrap_subsets(
    dataset: object, indices: Sequence[object], threads: RowThreadPool = NO_THREADS
) -> tuple[object, Sequence[object], RowThreadPool]:
    """Returns the dataset inside, the very index objects that it would get, and the most threads.

    It stops at a ``ConcatDataset``, whose own code may have to load the samples.
    """
    while isinstance(dataset, MAY_WRAP) and (step := _step_inside(dataset)) is not None:
        dataset, picked, own = step
        indices = indices if picked is None else index_tools.look_up(picked, indices)
        threads = own if own.threads > threads.threads else threads
    return dataset, indices, threads


def checked(indices: object, length: int) -> Indices:
    """Returns the indices as an array, counted from the start. Raises unless all are in range."""
    numbers = _core.read_indices(indices, length)
    if numbers is None and (numbers := index_tools.integers(indices, length)) is None:
        raise Declined("the indices are not plain integers")
    return numbers


def map_indices(
    dataset: object, indices: object
) -> Iterator[tuple[object, object, Indices | None]]:
    """Yields each leaf that has some of the samples, its own indices, and their rows in the batch.

    The rows are None if no ``ConcatDataset`` lies on the way.
    """
    while isinstance(dataset, MAY_WRAP) and (step := _step_inside(dataset)) is not None:
        dataset, picked, _ = step
        if picked is not None:
            indices = index_tools.at(picked, checked(indices, len(picked)))
    if not _loads_as(dataset, ConcatDataset):
        yield dataset, indices, None
        return
    joined = cast(ConcatDataset[object], dataset)
    numbers, starts = checked(indices, len(joined)), np.array([0, *joined.cumulative_sizes])
    members = starts.searchsorted(numbers, side="right") - 1
    for member in np.unique(members).tolist():
        rows = np.flatnonzero(members == member)
        for leaf, own, within in map_indices(
            joined.datasets[member], numbers[rows] - starts[member]
        ):
            yield leaf, own, rows if within is None else rows[within]


def leaves(dataset: object) -> list[object]:
    """Returns every leaf of the dataset, in order."""
    while (step := _step_inside(dataset)) is not None:
        dataset = step[0]
    if not _loads_as(dataset, ConcatDataset):
        return [dataset]
    return [
        leaf for member in cast(ConcatDataset[object], dataset).datasets for leaf in leaves(member)
    ]
