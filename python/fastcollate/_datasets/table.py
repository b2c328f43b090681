"""`TableDataset`."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._batch.columns import Indices
from .._batch.skeleton import BatchSkeleton
from .._errors import ArgumentError, ArgumentTypeError
from .._readers import indices as index_tools
from .._readers.columns import ColumnReader
from .._readers.protocol import Reader
from .base import ColumnDataset

if TYPE_CHECKING:
    from .._tables.arrow import Table
    from .._tables.fields import Fields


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
        return BatchSkeleton.of_fields(self._table.read(indices, self._fields), len(indices))


def _fields_argument(fields: Any) -> "Fields":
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
