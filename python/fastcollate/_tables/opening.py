"""Makes a `Table` of each kind of source, with only the columns that are wanted."""

import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._batch.picked import Form
from .._collate.field import type_name
from .._errors import ArgumentError, ArgumentTypeError, RangeError
from . import locations
from .arrow import ArrowTable, Table, positions_of
from .hugging_face import HuggingFaceTable

Wanted = Sequence[Hashable] | None
_NESTED = dict, list, tuple


def is_from(source: object, library: str, name: str) -> bool:
    """Without importing the library."""
    return isinstance(source, getattr(sys.modules.get(library), name, ()))


def open_table(source: Any, wanted: Wanted) -> Table:
    if is_from(source, "datasets", "Dataset"):
        return HuggingFaceTable(source, wanted)
    if is_from(source, "pandas", "DataFrame"):
        names = list(source.columns)
        chosen = {names[at]: source.iloc[:, at] for at in positions_of(wanted, names)}
        return _joined({name: (_from_series(name, s), Form.NUMPY) for name, s in chosen.items()})
    if is_from(source, "polars", "DataFrame"):
        return _from_polars(source[:, positions_of(wanted, source.columns)])
    if isinstance(source, (list, tuple)) and source and all(map(_is_path, source)):
        return _from_arrow(_from_files(source, wanted), wanted)
    if _is_path(source):
        return _from_arrow(_from_files([source], wanted), wanted)
    if isinstance(source, (list, tuple)):
        return _from_records(source, wanted)
    if isinstance(source, (pa.Table, pa.RecordBatch)):
        return _from_arrow(source, wanted)
    raise ArgumentTypeError(
        "expected an Arrow table, a pandas or polars DataFrame, the path of a Parquet or Arrow "
        f"file, a Hugging Face Dataset or a list of dicts, got {type_name(source)}"
    )


def _is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def _joined(columns: dict[Hashable, tuple[Any, Form]]) -> Table:
    if not columns:
        raise ArgumentError("expected a table with at least one column, got none")
    arrays = {str(position): array for position, (array, _) in enumerate(columns.values())}
    return ArrowTable(pa.table(arrays), {name: form for name, (_, form) in columns.items()})


def _from_arrow(table: Any, wanted: Wanted) -> Table:
    names = table.column_names
    chosen = positions_of(wanted, names)
    if wanted is None:  # pandas stores an index as columns
        index = (table.schema.pandas_metadata or {}).get("index_columns", ())
        chosen = [position for position in chosen if names[position] not in index]
    return _joined({names[position]: (table.column(position), Form.NUMPY) for position in chosen})


def _from_files(paths: Sequence[Any], wanted: Wanted) -> Any:
    tables = []
    for path in map(os.fspath, paths):
        is_parquet = _is_parquet(path)
        try:
            tables.append(
                _from_parquet(path, wanted) if is_parquet else locations.read_mapped(path)
            )
        except (pa.ArrowInvalid, OSError) as error:
            raise ArgumentError(f"{path} is not a whole Parquet or Arrow file: {error}") from None
    try:
        return pa.concat_tables(tables)
    except pa.ArrowInvalid as error:
        raise ArgumentError(f"the files differ in their columns: {error}") from None


def _is_parquet(path: str) -> bool:
    if os.path.isdir(path):
        return True
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _from_parquet(path: str, wanted: Wanted) -> Any:
    from pyarrow import parquet

    files = parquet.ParquetDataset(path)
    positions_of(wanted, files.schema.names)
    return files.read(columns=None if wanted is None else list(wanted))


def _from_polars(frame: Any) -> Table:
    polars = sys.modules["polars"]
    # Arrow would number the categories anew for each slice of a frame.
    codes = polars.col(polars.Categorical, polars.Enum).to_physical().cast(polars.Int64)
    oldest = polars.CompatLevel.oldest()  # whose strings have offsets
    table = frame.with_columns(codes).to_arrow(compat_level=oldest)
    return _joined({name: (table[name], Form.NUMPY) for name in frame.columns})


def _from_series(name: Hashable, series: Any) -> Any:
    if series.dtype.name == "category":
        codes = series.cat.codes.to_numpy(np.int64)
        return pa.array(codes, mask=codes < 0)
    if series.dtype == object:
        return _from_values(name, series.tolist(), nan_is_null=True)[0]
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return _from_array(series.to_numpy())
    return _from_values(name, series, nan_is_null=True)[0]


def _from_records(records: Sequence[Any], wanted: Wanted) -> Table:
    found: dict[Hashable, object] = {}
    for row, record in enumerate(records):
        if type(record) is not dict and not isinstance(record, Mapping):
            raise ArgumentTypeError(f"row {row}: expected a dict, got {type_name(record)}")
        found.update(record)
    names = list(found)
    chosen = (names[position] for position in positions_of(wanted, names))
    return _joined({name: _from_field(name, [r.get(name) for r in records]) for name in chosen})


def _from_field(name: Hashable, values: list[Any]) -> tuple[Any, Form]:
    for row, value in enumerate(values):
        if isinstance(value, _NESTED) and _hides_array(value):
            raise ArgumentTypeError(
                f"column {name!r}, row {row}: an array or NumPy number inside a dict or list would "
                "lose its dtype.\nMake it a column of its own, or leave it out with fields=[...]."
            )
    return _from_values(name, values)


def _from_array(array: Any) -> Any:
    """An Arrow array with a value for each row."""
    values = pa.array(array.astype(array.dtype.newbyteorder("="), copy=False).ravel())
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _hides_array(value: Any) -> bool:
    """Whether there is one inside this dict or list, which Arrow would turn into Python values."""
    inner = value.values() if isinstance(value, dict) else value[:1]
    return any(
        _hides_array(each) if isinstance(each, _NESTED) else hasattr(each, "dtype")
        for each in inner
    )


def _from_values(name: Hashable, values: Any, nan_is_null: bool = False) -> tuple[Any, Form]:
    """Also the form in which they go back to what they were."""
    kinds = set(map(type, values)) if isinstance(values, list) else {object}
    tensors = any(issubclass(kind, torch.Tensor) for kind in kinds)
    arrays = any(issubclass(kind, (np.ndarray, np.number, np.bool_)) for kind in kinds)
    form = Form.TENSOR if tensors else Form.NUMPY if arrays else Form.PYTHON
    try:
        if tensors:
            values = [each.numpy() if isinstance(each, torch.Tensor) else each for each in values]
        if not all(issubclass(kind, (np.ndarray, torch.Tensor)) for kind in kinds) or not kinds:
            return pa.array(values, from_pandas=nan_is_null), form
        if values[0].ndim == 0:
            return _from_array(np.stack(values)), form
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
        return pa.LargeListArray.from_arrays(offsets, _from_array(np.concatenate(values))), form
    except OverflowError:
        raise RangeError(f"column {name!r}: it has an integer that int64 cannot hold") from None
    except (pa.ArrowException, TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"column {name!r}: its values do not make one column: {error}\n"
            "Give them one type, or leave the column out with fields=[...]."
        ) from None
