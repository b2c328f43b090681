"""Turns what the function returns into a batch's skeleton and columns."""

import functools
from typing import Any

import numpy as np
import torch

from ... import _tree
from ..._batch.columns import NativeColumn, ValueColumn
from ..._batch.selection import Form, Selection, ValueType, runs_of
from ..._batch.skeleton import IN_COLUMN, BatchSkeleton
from ..._errors import Declined
from ..._readers.protocol import Batch
from .values import MADE_TYPES, MadeDict, Objects, Ragged, Rows

_FORMS = {"number": Form.PYTHON, "scalar": Form.NUMPY, "ndarray": Form.NUMPY, "tensor": Form.TENSOR}
_DEEPEST = 16


@functools.cache
def _value_type(kind: str, dtype: torch.dtype, rank: int) -> ValueType:
    return ValueType(_FORMS[kind], dtype, rank)


def _selection(rows: Rows, only_stacks: bool) -> NativeColumn:
    rank = rows.base.ndim - 1
    # Torch keeps the layout of samples that are channels-last, and NumPy that of any.
    has_layout = rank > 3 or (rank > 1 and rows.kind == "ndarray" and not only_stacks)
    if has_layout and not rows.is_row_major():
        raise Declined("the batch's strides would depend on those of its samples")
    if rows.kind == "scalar" and rows.dtype in (torch.uint16, torch.uint32):
        return ValueColumn(list(rows.array()))  # Not every torch makes a batch of these.
    if not only_stacks:
        if rows.kind == "ndarray" and not rank:
            return ValueColumn(list(map(np.array, rows.array())))
        rows = rows.gathered() if rows.casts else rows  # A rule's own cast must come after ours.
    return Selection(_value_type(rows.kind, rows.dtype, rank), rows.sources())


def _marked(value: Any, path: _tree.Path, skeleton: BatchSkeleton, only_stacks: bool) -> object:
    """Adds the value's columns to the skeleton, and returns what a sample has in its place."""
    kind = type(value)
    if kind is Rows:
        column = _selection(value, only_stacks)
    elif kind is Objects:
        column = ValueColumn(value.values)
    elif kind is Ragged:
        joined = value.joined.gathered()
        stored = runs_of(joined.base[0], value.lengths)
        column = Selection(_value_type(joined.kind, joined.dtype, 1), stored)
    elif kind in MADE_TYPES and value and len(path) < _DEEPEST:
        entries = value.items() if kind is MadeDict else enumerate(value)
        marks = {key: _marked(each, (*path, key), skeleton, only_stacks) for key, each in entries}
        return marks if kind is MadeDict else MADE_TYPES[kind](marks.values())
    elif kind is slice or kind.__module__.rpartition(".")[0] == __package__:
        raise Declined("it returns a value that has no column")
    else:
        column = ValueColumn([value] * skeleton.rows)
    skeleton.columns[path] = column
    return IN_COLUMN


def batch_of(result: Any, count: int, only_stacks: bool) -> Batch:
    """Returns the batch. With `only_stacks`, no rule will get its columns."""
    skeleton = BatchSkeleton([], {}, count)
    skeleton.samples.append(_marked(result, (), skeleton, only_stacks))
    whole = skeleton.columns.get(())
    return whole.values if type(whole) is ValueColumn else skeleton
