"""A table's rows by position, whatever its chunks."""

from collections.abc import Hashable
from pathlib import PurePath
from typing import Protocol

import numpy as np
import pyarrow as pa

from .._batch.columns import Indices, NativeColumn
from .._batch.selection import Form, Selection
from .._errors import ArgumentError
from .._pickling import stored_as
from .._readers.columns import column_findings
from .._readers.protocol import Finding
from . import columns, locations
from .columns import NumberPicker, Picker
from .fields import Fields, matrix_picker

ColumnForm = Form | type[PurePath]  # a column of paths is stored as bytes, and has their class here


class Table(Protocol):
    def __len__(self) -> int: ...

    def read(self, indices: Indices, fields: Fields | None) -> dict[Hashable, NativeColumn]:
        """Returns those rows of each field, or of each column. The indices are in range."""

    def findings(self) -> list[Finding]:
        """Returns which columns `read` reads natively, and which it does not."""


class ChunkedRows:
    """An Arrow table, cut without a copy so that all of its columns have the same chunks."""

    def __init__(self, table: pa.Table) -> None:
        try:
            table.validate()
        except pa.ArrowException as error:
            raise ArgumentError(f"the table is damaged: {error}") from None
        self._batches = [batch for batch in table.to_batches() if batch.num_rows]
        self.starts = np.cumsum([0, *(batch.num_rows for batch in self._batches)], dtype=np.int64)

    def chunks(self, column: int) -> list[pa.Array]:
        return [batch.column(column) for batch in self._batches]

    def read(self, pickers: dict[Hashable, Picker], rows: Indices) -> dict[Hashable, NativeColumn]:
        parts = None
        if len(self._batches) > 1:
            parts = self.starts.searchsorted(rows, "right") - 1
            rows = rows - self.starts[parts]
        found: dict[Hashable, NativeColumn] = {}
        for name, pick in pickers.items():
            try:
                if type(pick) is NumberPicker:  # This saves a call for each column.
                    found[name] = Selection(pick.kind, pick.select(parts, rows))
                else:
                    found[name] = pick(parts, rows)
            except (IndexError, UnicodeDecodeError) as error:
                fault = "its offsets do not fit its buffer: " * isinstance(error, IndexError)
                raise ArgumentError(f"column {name!r} is damaged: {fault}{error}") from None
        return found


@stored_as("ArrowTable")
class ArrowTable:
    """`forms` names the table's columns in their order, by names that need not be strings."""

    def __init__(self, table: pa.Table, forms: dict[Hashable, ColumnForm]) -> None:
        self._table, self._forms = table, forms
        self._rows = ChunkedRows(table)
        self._causes: dict[Hashable, str] = {}  # why a column is not read natively
        self._pickers = {
            name: self._picker(name, self._rows.chunks(position), form)
            for position, (name, form) in enumerate(forms.items() if table.num_rows else ())
        }
        self._choice: tuple[Fields | None, dict[Hashable, Picker]] = None, self._pickers

    def _picker(self, name: Hashable, chunks: list[pa.Array], form: ColumnForm) -> Picker:
        for start, chunk in zip(self._rows.starts.tolist(), chunks, strict=False):
            if (row := columns.first_null(chunk)) is not None:
                raise ArgumentError(
                    f"column {name!r}, row {start + row}: got a null in place of an integer, a "
                    "bool, a list or a struct.\nFill or drop the nulls, or choose other columns "
                    "with fields=[...]. A dot names one member of a struct, as in 'box.width'."
                )
        if not isinstance(form, Form):
            self._causes[name] = "Python makes a path for each row"
            return columns.path_picker(name, chunks, form)
        if native := columns.native_picker(chunks, columns.stored_type(form)):
            return native
        self._causes[name] = f"Python converts each row of {chunks[0].type}"
        return columns.row_picker(name, chunks, form)

    def findings(self) -> list[Finding]:
        return column_findings(self._forms, self._causes)

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def read(self, indices: Indices, fields: Fields | None) -> dict[Hashable, NativeColumn]:
        chosen_for, pickers = self._choice
        if fields is not chosen_for:
            pickers = {
                field: matrix_picker(field, source, self._pickers)
                if isinstance(source, list)
                else self._pickers[source]
                for field, source in (fields or {name: name for name in self._pickers}).items()
            }
            self._choice = fields, pickers
        return self._rows.read(pickers, indices)

    def __reduce__(self) -> tuple[object, ...]:
        return ArrowTable, (locations.Located(self._table), self._forms)
