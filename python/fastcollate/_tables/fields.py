"""Makes a `TableDataset`'s fields of a table's columns. A list of columns gives a matrix."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices, NativeColumn
from .._batch.selection import Assembled, Form, Selection, ValueType, as_array, rows_of
from .._collate.field import type_name
from .._errors import ArgumentTypeError
from .columns import NumberPicker, Picker

Fields = dict[Hashable, Hashable | list[Hashable]]


def fields_of(
    columns: dict[Hashable, NativeColumn], fields: Fields
) -> dict[Hashable, NativeColumn]:
    """Returns the fields, from columns that have been read."""
    return {
        field: _matrix(field, source, columns)
        if isinstance(source, list)
        else columns[source].for_another_field()
        for field, source in fields.items()
    }


def matrix_picker(
    field: Hashable, names: list[Hashable], pickers: dict[Hashable, Picker]
) -> Picker:
    """Returns a picker that reads the matrix of those columns, if it can in one native call."""

    def pick_each(parts: Indices | None, rows: Indices) -> NativeColumn:
        return _matrix(field, names, {name: pickers[name](parts, rows) for name in names})

    first = np.zeros(1, np.int64)
    model = pick_each(first, first)
    storages = [each.storage for name in names if isinstance(each := pickers[name], NumberPicker)]
    if not isinstance(model, Assembled) or len(storages) < len(names):
        return pick_each
    kind, stack = model.kind, functools.partial(_core.stack_stored_columns, storages)
    return lambda parts, rows: Assembled(
        kind, len(rows), functools.partial(stack, kind.dtype, parts, rows)
    )


@functools.cache
def _promoted(dtypes: frozenset[torch.dtype]) -> torch.dtype:
    """Returns NumPy's common dtype, since torch would round large integers to float32."""
    names = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    promoted: torch.dtype = getattr(torch, np.result_type(*names).name)
    return promoted


@functools.cache
def _converts(stored: frozenset[torch.dtype], dtype: torch.dtype) -> bool:
    return all(each is dtype or _core.converts(each, dtype) for each in stored)


def _matrix(
    field: Hashable, names: list[Hashable], columns: dict[Hashable, NativeColumn]
) -> NativeColumn:
    chosen: list[Any] = [columns[name] for name in names]
    for name, column in zip(names, chosen, strict=True):
        if type(column) is not Selection or column.kind.rank:
            raise ArgumentTypeError(
                f"fields[{field!r}]: a matrix needs a number in each row, but column {name!r} has "
                f"{type_name(column[0])}"
            )
    stored = [column.stored for column in chosen]
    dtype = _promoted(frozenset([column.kind.dtype for column in chosen]))
    form = Form.TENSOR if chosen[0].kind.form is Form.TENSOR else Form.NUMPY
    kind = ValueType(form, dtype, 1, checks_range=True)
    if not _converts(frozenset([each.dtype for each in stored]), dtype):
        matrix = np.stack(list(map(as_array, stored)), 1)
        return Selection(kind, rows_of(torch.from_numpy(matrix).to(dtype)))
    return Assembled(kind, len(column), lambda target: _core.stack_columns(stored, target, dtype))
