"""Batches from datasets of arrays or columns. Each field is a selection, copied by its rule."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from .. import _tree
from .._batch.columns import Indices, Selection
from .._batch.picked import Form, TypedColumn, merged
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from . import indices as index_tools
from .resolver import Arrays, OurDataset, Selector, as_ours, inherits, inner_dataset

SelectorOf = Callable[[object], Selector | None]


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


def inside(dataset: Any) -> tuple[Any, list[Any]]:
    """The dataset inside any `Subset` and `BatchDataset`, and the indices of each Subset."""
    subsets: list[Any] = []
    while (inner := inner_dataset(dataset)) is not None:
        subsets += [dataset.indices] if isinstance(dataset, Subset) else []
        dataset = inner
    return dataset, subsets


def mapped(indices: Any, subsets: list[Any], length: int) -> Indices | None:
    for held in subsets:
        if (positions := index_tools.integers(indices, len(held))) is None:
            return None
        indices = index_tools.at(held, positions)
    return index_tools.integers(indices, length)


def by_member(dataset: ConcatDataset[Any], indices: Indices) -> Iterator[tuple[Any, Any, Indices]]:
    """Each member that has some of the indices, a mask of those, and its own for them."""
    starts = np.array([0, *dataset.cumulative_sizes])
    members = np.searchsorted(starts, indices, side="right") - 1
    for member in np.unique(members).tolist():
        chosen = members == member
        yield dataset.datasets[member], chosen, indices[chosen] - starts[member]


def _find_rows(dataset: Any, indices: Any) -> _Rows | None:
    dataset, subsets = inside(dataset)
    arrays = _arrays_of(dataset)
    if not arrays and not (
        inherits(dataset, ConcatDataset) and _find_rows(dataset.datasets[0], [])
    ):
        return None
    length = len(dataset.tensors[0] if isinstance(dataset, TensorDataset) and arrays else dataset)
    if (numbers := mapped(indices, subsets, length)) is None:
        return None
    if not arrays:
        return _find_across(dataset, numbers)
    return _Rows([arrays], None, numbers, copies=not isinstance(dataset, TensorDataset))


def _find_across(dataset: ConcatDataset[Any], indices: Indices) -> _Rows | None:
    tables: list[Arrays] = []
    parts, rows = np.empty_like(indices), np.empty_like(indices)
    for member, chosen, own in by_member(dataset, indices):
        inner = _find_rows(member, own)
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


def _selector_of(dataset: object, others: SelectorOf | None) -> Selector | None:
    if (ours := as_ours(dataset)) is not None:
        return ours._selector
    if inherits(dataset, ConcatDataset):
        members: list[Any] = dataset.datasets  # type: ignore[attr-defined]
        if _selector_of(inside(members[0])[0], others):
            return lambda indices: _select_across(dataset, indices, others)
    return others(dataset) if others else None


def _as_single_samples(dataset: object, piece: BatchSkeleton) -> bool:
    """A `ConcatDataset` asks for one at a time, which Hugging Face may type otherwise."""
    return not hasattr(dataset, "__getitems__") or all(
        column.kind.form is not Form.NUMPY
        if isinstance(column, TypedColumn)
        else set(map(type, column)) == {str}
        for column in piece.columns.values()
    )


def _select_across(
    dataset: Any, indices: Indices, others: SelectorOf | None
) -> BatchSkeleton | None:
    pieces, order, done = [], np.empty_like(indices), 0
    groups = list(by_member(dataset, indices))
    if not all(_selector_of(inside(member)[0], others) for member, _, _ in groups):
        return None
    for member, chosen, own in groups:
        if (piece := select(member, own, others)) is None:
            return None
        if not (as_ours(inner := inside(member)[0]) or _as_single_samples(inner, piece)):
            return None
        pieces.append(piece)
        order[chosen], done = np.arange(done, done + len(own)), done + len(own)
    first = pieces[0]
    if not first.columns or any(list(piece.columns) != list(first.columns) for piece in pieces):
        samples = [sample for piece in pieces for sample in piece.restore(piece.samples)]
        return BatchSkeleton([samples[position] for position in order.tolist()], {}, len(indices))
    columns = {path: merged([p.columns[path] for p in pieces], order) for path in first.columns}
    return BatchSkeleton(first.samples, columns, len(indices))


def select(
    dataset: object, indices: object, others: SelectorOf | None = None
) -> BatchSkeleton | None:
    """None unless the samples are rows of arrays or columns, at plain integer indices.

    `others` knows the datasets of other libraries.
    """
    if (found := _find_rows(dataset, indices)) is not None:
        keys = _tree.keys(found.tables[0])
        alike = all(_tree.keys(table) == keys for table in found.tables[1:])
        return _skeleton(*found) if alike else None
    inner, subsets = inside(dataset)
    if (selector := _selector_of(inner, others)) is None:
        return None
    numbers = mapped(indices, subsets, len(inner))
    return None if numbers is None else selector(numbers)


def select_own(dataset: OurDataset, indices: object) -> BatchSkeleton | None:
    """As `select`, from one of our datasets itself, whatever a subclass has overridden."""
    arrays = dataset._gathered_arrays
    selector = None if arrays else dataset._selector
    numbers = index_tools.integers(indices, len(dataset)) if arrays or selector else None
    if numbers is None:
        return None
    return selector(numbers) if selector else _skeleton([arrays or ()], None, numbers, True)


def gathered_samples(dataset: object, indices: object) -> list[Any] | None:
    """Samples for a collate function of the user's, if they are rows of arrays or columns."""
    if not isinstance(dataset, OurDataset) or dataset._subclass_overrides("__getitem__"):
        return None
    skeleton = select_own(dataset, indices)
    return None if skeleton is None else skeleton.restore(skeleton.samples)
