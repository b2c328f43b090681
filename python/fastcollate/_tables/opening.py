"""Makes a `Table` of each kind of source, with only the columns that are wanted."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from typing import Any

import pyarrow as pa

from .._batch.selection import Form
from .._collate.field import type_name
from .._compat.libraries import is_from
from .._errors import ArgumentError, ArgumentTypeError, MissingKeyError
from . import decoding, names, values
from .arrow import ArrowTable, ColumnForm, Table
from .hugging_face import HuggingFaceTable

Wanted = Sequence[Hashable] | None
# From a position, to the Arrow column there.
ReadColumn = Callable[[int], tuple[pa.Array, ColumnForm]]


def open_table(source: Any, wanted: Wanted) -> Table:
    if is_from(source, "datasets", "Dataset"):
        return HuggingFaceTable(source, wanted)
    if is_from(source, "pandas", "DataFrame"):
        return _from_pandas(source, wanted)
    if is_from(source, "polars", "DataFrame"):
        return _from_polars(source, wanted)
    if isinstance(source, (pa.Table, pa.RecordBatch)):
        return _from_arrow(source, wanted)
    if isinstance(source, (Iterator, Set)):
        source = list(source)
        if not source:
            raise ArgumentError("expected some paths, got none. Does the pattern match any file?")
        if _are_paths(source):  # the order of a glob differs between machines, and so between ranks
            source.sort(key=os.fspath)
    if _is_path(source) or _are_paths(source):
        from .files import read_files  # importing pyarrow.dataset takes a while

        return _from_arrow(read_files(source, wanted), wanted)
    if isinstance(source, (list, tuple)):
        return _from_records(source, wanted)
    raise ArgumentTypeError(
        "expected an Arrow table, a pandas or polars DataFrame, the path of a Parquet, Arrow or "
        f"CSV file, a Hugging Face Dataset or a list of dicts, got {type_name(source)}"
    )


def _is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def _are_paths(source: object) -> bool:
    return isinstance(source, (list, tuple)) and bool(source) and all(map(_is_path, source))


def _from_columns(labels: Sequence[Hashable], wanted: Wanted, read: ReadColumn) -> Table:
    """Returns a table of the wanted columns and struct members. `labels` names all the columns."""
    members = names.find_members(wanted, labels)
    if not members:
        raise ArgumentError("expected a table with at least one column, got none")
    columns = {at: read(at) for at in dict.fromkeys(each.position for each in members.values())}
    arrays, forms = {}, {}
    for number, (name, member) in enumerate(members.items()):
        array, forms[name] = columns[member.position]
        array = _struct_member(name, array, member.keys)
        arrays[str(number)] = decoding.decode(name, array, forms[name] is not Form.PYTHON)
    return ArrowTable(pa.table(arrays), forms)


def _struct_member(
    name: Hashable, array: pa.ChunkedArray, keys: tuple[str, ...]
) -> pa.ChunkedArray:
    for key in keys:
        members = [field.name for field in array.type] if pa.types.is_struct(array.type) else []
        if key not in members:
            raise MissingKeyError(
                f"there is no column {name!r}: {array.type} has no member {key!r}"
            )
        array = array.flatten()[members.index(key)]
    return array


def _from_arrow(table: pa.Table, wanted: Wanted) -> Table:
    if wanted is None:
        wanted = names.without_pandas_index(table.schema)
    return _from_columns(table.column_names, wanted, lambda at: (table.column(at), Form.NUMPY))


def _from_pandas(frame: Any, wanted: Wanted) -> Table:
    labels = list(frame.columns)
    return _from_columns(
        labels, wanted, lambda at: values.from_series(labels[at], frame.iloc[:, at])
    )


def _from_polars(frame: Any, wanted: Wanted) -> Table:
    polars = sys.modules["polars"]

    def read(position: int) -> tuple[pa.Array, Form]:
        series = frame.to_series(position)
        if series.dtype in (polars.Categorical, polars.Enum):
            # Arrow would number the categories anew for each slice of a frame.
            series = series.to_physical().cast(polars.Int64)
        oldest = polars.CompatLevel.oldest()  # whose strings have offsets
        return series.to_frame().to_arrow(compat_level=oldest).column(0), Form.NUMPY

    return _from_columns(frame.columns, wanted, read)


def _from_records(records: Sequence[Any], wanted: Wanted) -> Table:
    found: dict[Hashable, object] = {}
    for row, record in enumerate(records):
        if type(record) is not dict and not isinstance(record, Mapping):
            raise ArgumentTypeError(f"row {row}: expected a dict, got {type_name(record)}")
        found.update(record)
    labels = list(found)

    def read(position: int) -> tuple[pa.Array, ColumnForm]:
        label = labels[position]
        return values.from_field(label, [record.get(label) for record in records])

    return _from_columns(labels, wanted, read)
