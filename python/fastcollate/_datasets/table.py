"""`TableDataset`."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices, NativeColumn
from .._batch.picked import Assembled, Form, Selection, ValueType, as_array, rows_of
from .._batch.skeleton import BatchSkeleton
from .._collate.field import type_name
from .._errors import ArgumentError, ArgumentTypeError
from .._readers import indices as index_tools
from .._readers.columns import ColumnReader
from .._readers.protocol import Reader
from .base import ColumnDataset

if TYPE_CHECKING:
    from .._tables.arrow import Table

Fields = dict[Hashable, Hashable | list[Hashable]]


class TableDataset(ColumnDataset):
    """The rows of a table, by position. Each sample is a dict. Needs the ``tables`` extra.

    Numbers, strings, and fixed-size or ragged lists of numbers are read natively. Structs, dates
    and lists of ragged lists take Python for each row. The dataset holds no Python object for each
    row, so forked workers do not copy the table page by page.

    Args:
        table: An Arrow table, a pandas or polars DataFrame, a Hugging Face ``Dataset``, or a list
            of dicts. Or Parquet, Arrow or CSV files: a path, a folder, a pattern, or several of
            those.
        fields: A list of the columns to use. Or a dict that gives each field its column, or a list
            of numeric columns that form a matrix. A dot names a member of a struct, as in
            ``"box.width"``. By default, every column.
    """

    def __init__(
        self,
        table: Any,
        fields: Iterable[Hashable] | Mapping[Any, Hashable | list[Any]] | None = None,
    ) -> None:
        try:
            from .._tables.opening import open_table
        except ModuleNotFoundError as error:
            message = f"TableDataset needs {error.name}: pip install 'fastcollate[tables]'"
            raise ModuleNotFoundError(message, name=error.name) from None
        self._fields = None if fields is None else _fields_argument(fields)
        wanted = None
        if self._fields is not None:
            groups = (each if isinstance(each, list) else [each] for each in self._fields.values())
            wanted = list(dict.fromkeys(name for group in groups for name in group))
        self._table: Table = open_table(table, wanted)
        if len(self) and any(isinstance(each, list) for each in (self._fields or {}).values()):
            self._select(np.zeros(1, np.int64))  # which checks that a matrix's columns are numbers

    def __len__(self) -> int:
        return len(self._table)

    def _sample(self, index: object) -> Any:
        dataset = getattr(self._table, "dataset", None)  # Hugging Face types a lone row otherwise
        if dataset is not None and self._fields is None:
            return dataset[index_tools.one(index, len(self))]
        return super()._sample(index)

    def _reader(self) -> Reader:
        return ColumnReader(self, self._select, self._table.findings)

    def _select(self, indices: Indices) -> BatchSkeleton:
        columns = self._table.read(indices)
        if self._fields is not None:
            columns = {
                field: _matrix(field, source, columns)
                if isinstance(source, list)
                else columns[source].for_another_field()
                for field, source in self._fields.items()
            }
        return BatchSkeleton.of_fields(columns, len(indices))


def _fields_argument(fields: Any) -> Fields:
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise ArgumentTypeError(f"fields: expected a list of columns or a dict, got {fields!r}")
    if not isinstance(fields, Mapping):
        fields = {name: name for name in fields}
    checked: Fields = {}
    for field, source in fields.items():
        several = isinstance(source, Iterable) and not isinstance(source, (str, bytes, tuple))
        checked[field] = list(source) if several else source
    if not checked or [] in checked.values():
        raise ArgumentError(f"fields: expected at least one column for each, got {fields!r}")
    return checked


@functools.cache
def _promoted(dtypes: frozenset[torch.dtype]) -> torch.dtype:
    """As NumPy promotes them, since torch would round large integers to float32."""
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
