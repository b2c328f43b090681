"""Batches from datasets that are only arrays. Each field is a selection, copied by its rule."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from .. import _tree
from .._batch.columns import Indices, Selection
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from . import indices as index_tools
from .wrappers import Arrays, OurDataset, as_ours, inherits, inner_dataset


class _Rows(NamedTuple):
    """Row i of the batch is sample ``indices[i]`` of ``tables[parts[i]]``, or of the only table."""

    tables: list[Arrays]
    parts: Indices | None
    indices: Indices
    copies: bool = False  # as for a Selection: true of an ArrayDataset


def _arrays_of(dataset: Any) -> Arrays | None:
    if inherits(dataset, TensorDataset):
        return tuple(dataset.tensors)
    ours = as_ours(dataset)
    return None if ours is None else ours._gathered_arrays


def _find_rows(dataset: Any, indices: Any) -> _Rows | None:
    subsets: list[Any] = []
    while (inner := inner_dataset(dataset)) is not None:
        subsets += [dataset.indices] if isinstance(dataset, Subset) else []
        dataset = inner
    arrays = _arrays_of(dataset)
    if not arrays and not (
        inherits(dataset, ConcatDataset) and _find_rows(dataset.datasets[0], [])
    ):
        return None
    for held in subsets:
        if (positions := index_tools.integers(indices, len(held))) is None:
            return None
        is_array = index_tools.is_array(held)
        indices = held[positions] if is_array else index_tools.look_up(held, positions.tolist())
    if (numbers := index_tools.integers(indices, len(dataset))) is None:
        return None
    if not arrays:
        return _find_across(dataset, numbers)
    return _Rows([arrays], None, numbers, copies=not isinstance(dataset, TensorDataset))


def _find_across(dataset: ConcatDataset[Any], indices: Indices) -> _Rows | None:
    starts = np.array([0, *dataset.cumulative_sizes])
    members = np.searchsorted(starts, indices, side="right") - 1
    tables: list[Arrays] = []
    parts, rows = np.empty_like(indices), np.empty_like(indices)
    for member in np.unique(members).tolist():
        chosen = members == member
        inner = _find_rows(dataset.datasets[member], indices[chosen] - starts[member])
        if inner is None:
            return None
        parts[chosen] = len(tables) + (0 if inner.parts is None else inner.parts)
        rows[chosen] = inner.indices
        tables += inner.tables
    return _Rows(tables, parts if len(tables) > 1 else None, rows)


def _skeleton(
    tables: list[Arrays], parts: Indices | None, indices: Indices, copies: bool
) -> BatchSkeleton:
    first = tables[0]
    if isinstance(first, tuple):
        marks: object = (IN_COLUMN,) * len(first)
    else:
        marks = dict.fromkeys(first, IN_COLUMN)
    columns: dict[_tree.Path, Any] = {
        (key,): Selection(tuple([table[key] for table in tables]), parts, indices, copies)
        for key in _tree.keys(first)
    }
    return BatchSkeleton([marks], columns, len(indices))


def select(dataset: object, indices: object) -> BatchSkeleton | None:
    """None unless the samples are rows of arrays with the same fields, at plain integer indices."""
    found = _find_rows(dataset, indices)
    if found is None or any(_tree.keys(t) != _tree.keys(found.tables[0]) for t in found.tables[1:]):
        return None
    return _skeleton(*found)


def select_own(dataset: OurDataset, indices: object) -> BatchSkeleton | None:
    """As `select`, from an `ArrayDataset` itself, whatever a subclass has overridden."""
    arrays = dataset._gathered_arrays
    numbers = index_tools.integers(indices, len(dataset)) if arrays else None
    return _skeleton([arrays], None, numbers, True) if arrays and numbers is not None else None


def gathered_samples(dataset: object, indices: object) -> list[Any] | None:
    """An `ArrayDataset`'s samples for a collate function of the user's. None for other datasets."""
    if not isinstance(dataset, OurDataset) or dataset._subclass_overrides("__getitem__"):
        return None
    skeleton = select_own(dataset, indices)
    return None if skeleton is None else skeleton.restore(skeleton.samples)
