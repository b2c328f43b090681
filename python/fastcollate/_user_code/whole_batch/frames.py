"""Reads the rows and cells of pandas objects.

A row has one dtype for all its cells, by rules that differ between versions. So pandas itself makes
the first sample's row, and that specimen says which columns all the rows have, and in which dtype.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._batch.columns import Indices
from . import casts, indexing
from .numbers import as_integers, as_rows, suits_torch
from .values import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Objects,
    Rows,
    Varying,
    attempt,
    is_plain,
    is_varying,
    require,
    sample_of,
)

INDEXERS = "iloc", "loc", "iat", "at"


class Indexer(NamedTuple):
    """Stands for ``table.iloc`` or one of its like. The table may be a `Record`."""

    table: Any
    name: str


class Record(Varying):
    """The Series that is each sample's row of a DataFrame, or its array of Python objects."""

    __slots__ = "dtypes", "frame", "is_array", "picks", "specimen"

    def __init__(self, frame: Any, picks: Indices, specimen: Any) -> None:
        self.frame, self.picks, self.specimen, self.is_array = frame, picks, specimen, False
        # The dtypes that the cells have been cast to, in order. Objects keep their column's.
        self.dtypes: tuple[Any, ...] = ()
        if specimen.dtype in TORCH_DTYPES:
            require(not any(map(_has_numeric_categories, frame.dtypes.tolist())))
            self.dtypes = (specimen.dtype,)
        else:
            require(specimen.dtype == object or is_pandas(specimen.dtype, "StringDtype"))

    def sample(self, row: int) -> Any:
        require(row == 0)
        return self.specimen.to_numpy() if self.is_array else self.specimen

    def signature(self) -> object:
        return Record, self.is_array, self.dtypes

    def narrowed(self, specimen: Any) -> "Record":
        """Returns the record of the columns that this specimen has."""
        record = copy.copy(self)
        record.specimen = specimen
        return record

    def cast_in_turn(self, rows: Rows) -> Rows:
        for dtype in self.dtypes:
            rows = casts.cast(rows, TORCH_DTYPES[dtype], rows.kind)
        return rows


def is_pandas(value: Any, *names: str) -> bool:
    """Returns whether the value's type is just one of those classes of pandas."""
    kind = type(value)
    name = kind.__name__
    return name in names and kind is getattr(sys.modules.get("pandas"), name, None)


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in TORCH_DTYPES


def _has_numeric_categories(dtype: Any) -> bool:
    """Returns whether a missing value in such a column may change the dtype of its own row."""
    return is_pandas(dtype, "CategoricalDtype") and dtype.categories.dtype.kind in "biuf"


def _labels(key: Any) -> Any:
    """Returns a constant key for pandas."""
    if is_pandas(key, "Index") or (type(key) is np.ndarray and key.ndim == 1):
        require(is_plain(key.tolist()))
        return key
    require(is_plain(key))
    return sample_of(key)


def _cells(series: Any, picks: Indices) -> Rows | Objects:
    if _is_numeric(dtype := series.dtype):
        return Rows("scalar", series.to_numpy()[picks], None, TORCH_DTYPES[dtype])
    if isinstance(dtype, np.dtype):
        require(dtype.kind == "O")
        return Objects(series.to_numpy()[picks].tolist())
    require(is_pandas(dtype, "StringDtype", "CategoricalDtype"))
    taken = series.array.take(picks)
    is_text = is_pandas(dtype, "StringDtype")
    return Objects(taken.tolist() if is_text else [taken[row] for row in range(len(picks))])


def _picks(table: Any, key: Any, by_label: bool) -> Indices:
    require(type(key) is not slice and as_rows(key).kind != "tensor")
    index = table.index
    require(is_pandas(index, "Index", "RangeIndex", "DatetimeIndex"))
    if not by_label:
        return indexing.positions(key, len(index))
    require(index.dtype == np.int64 and index.is_unique)
    picks: Indices = index.get_indexer(as_integers(key)).astype(np.int64, copy=False)
    require(picks.min() >= 0)
    return picks


def of_table(table: Any, key: Any) -> Any:
    """Does what ``table[key]`` does for a DataFrame or a Series."""
    if table.ndim == 2:
        return attempt(table.__getitem__, _labels(key))
    return _cells(table, _picks(table, key, by_label=True))


def of_indexer(indexer: Indexer, key: Any) -> Any:
    table, name = indexer
    if type(table) is Record:
        return of_record(table, key, name)
    first, rest = indexing.split_key(key)
    if not is_varying(key):
        require(is_plain(key))
        return attempt(getattr(table, name).__getitem__, sample_of(key))
    if type(first) is slice:
        require(name == "iloc" and not rest)
        return _Windows(table, first)
    picks = _picks(table, first, by_label=name in ("loc", "at"))
    if table.ndim == 1:
        require(key is first)
        return _cells(table, picks)
    require(is_pandas(table.columns, "Index", "RangeIndex") and table.columns.is_unique)
    require(len(rest) == 1 or key is first)
    own_key = (sample_of(first), _labels(rest[0])) if rest else sample_of(first)
    if rest and type(rest[0]) in (int, str):
        attempt(getattr(table, name).__getitem__, own_key)
        is_label = name in ("loc", "at")
        return _cells(
            table[rest[0] if is_label else attempt(table.columns.__getitem__, rest[0])], picks
        )
    specimen = attempt(getattr(table, name).__getitem__, own_key)
    require(is_pandas(specimen, "Series") and (not rest or not np.isscalar(rest[0])))
    return Record(table, picks, specimen)


class _Windows(Varying):
    """Each sample's consecutive rows of a DataFrame or a Series."""

    __slots__ = "key", "table"

    def __init__(self, table: Any, key: slice) -> None:
        require(as_rows(key.start).kind != "tensor" and as_rows(key.stop).kind != "tensor")
        self.table, self.key = table, key
        indexing.window(key, len(table))


def of_record(record: Record, key: Any, indexer: str = "") -> Any:
    """Does what ``row[key]`` does, or ``row.iloc[key]`` and its like."""
    require(not record.is_array)
    specimen, key = record.specimen, _labels(key)
    by_position = indexer in ("iloc", "iat")
    if type(key) in (int, str):
        require(by_position or key in specimen.index)
        require(not by_position or type(key) is int)
        label = attempt(specimen.index.__getitem__, key) if by_position else key
        cells = _cells(record.frame[label], record.picks)
        if record.dtypes:
            require(_is_numeric(record.frame[label].dtype))
            cells = record.cast_in_turn(as_rows(cells))
        require(type(cells.sample(0)) is type(specimen.loc[label]))
        return cells
    require(not np.isscalar(key) and type(key) is not tuple and key is not None)
    if type(key) is not slice and not by_position:  # Otherwise, some versions warn.
        require(attempt(set, key) <= set(specimen.index.tolist()))
    part = attempt((getattr(specimen, indexer) if indexer else specimen).__getitem__, key)
    require(is_pandas(part, "Series") and part.index.is_unique and part.dtype == specimen.dtype)
    return record.narrowed(part)


def drop(record: Record, /, labels: Any) -> Record:
    require(not record.is_array)
    return record.narrowed(attempt(record.specimen.drop, _labels(labels)))


def _matrix(record: Record) -> Rows:
    frame, labels = record.frame, record.specimen.index
    require(len(labels))
    taken = frame.take(record.picks)
    if not labels.equals(frame.columns):
        taken = taken.take(frame.columns.get_indexer(labels), axis=1)
    dtypes = set(taken.dtypes.tolist())
    require(all(map(_is_numeric, dtypes)))
    first = record.dtypes[0]
    with np.errstate(all="raise"):
        matrix = attempt(taken.to_numpy, first)
    if np.dtype(np.int64) in dtypes and first.kind == "f":  # Large ones may be rounded twice.
        require(not (abs(matrix) >= 2**53).any())
    rows = Rows("ndarray", matrix, None, TORCH_DTYPES[first])
    return record.cast_in_turn(rows)


def astype(record: Record, /, dtype: Any) -> Record | Rows:
    wanted = NUMPY_DTYPES[casts.numpy_dtype(dtype)]
    require(wanted in (np.float32, np.float64))
    result = record.narrowed(record.specimen)
    result.dtypes = (*record.dtypes, wanted)
    rows = _matrix(result)  # which also finds any cell that cannot be cast
    if record.is_array:
        return rows
    result.specimen = record.specimen.astype(wanted)
    return result


def to_numpy(value: Any, /, dtype: Any = None) -> Any:
    """Does what ``to_numpy`` does, and with no dtype what ``values`` does."""
    if type(value) is _Windows:
        table = value.table
        # Of columns with one dtype, in one block, this is a view.
        first = attempt(table.iloc[:2].to_numpy)
        require(dtype is None and suits_torch(first))
        require(all(map(_is_numeric, [table.dtype] if table.ndim == 1 else table.dtypes.tolist())))
        starts, span, step = indexing.window(value.key, len(table))
        steps = starts[:, None] + np.arange(0, span, step)
        base = table.take(steps.ravel()).to_numpy().reshape(*steps.shape, *table.shape[1:])
        rows = Rows("ndarray", base, None, TORCH_DTYPES[first.dtype])
        rows.is_scattered, rows.is_read_only = table.ndim > 1, not first.flags.writeable
        return rows
    if type(value) is not Record:
        require(dtype is None)
        dtypes = [value.dtype] if value.ndim == 1 else value.dtypes.tolist()
        require(
            all(isinstance(each, np.dtype) or is_pandas(each, "StringDtype") for each in dtypes)
        )
        return attempt(value.to_numpy)
    require(not value.is_array)
    if not value.dtypes:
        require(value.specimen.dtype == object)
        objects = value.narrowed(value.specimen)
        objects.is_array = True
        return objects if dtype is None else astype(objects, dtype)
    rows = _matrix(value)
    if dtype is not None and casts.numpy_dtype(dtype) is not rows.dtype:
        require(casts.numpy_dtype(dtype) in (torch.float32, torch.float64))
        return casts.astype(rows, dtype)
    first = value.specimen.to_numpy()
    require(suits_torch(first))
    rows.is_read_only = not first.flags.writeable
    return rows


def through_numpy(construct: Callable[..., Any], data: Any, /, dtype: Any = None) -> Any:
    """Calls a constructor of ndarrays, which takes a row of a DataFrame for the row's values."""
    if type(data) is not Record:
        return construct(data, dtype)
    objects = data if data.is_array else to_numpy(data)
    return construct(astype(objects, dtype) if type(objects) is Record else objects, dtype)


def values_of(value: Any, /) -> Any:
    """Does what ``values`` does. For a column of strings, that is no ndarray."""
    require(not is_pandas(value, "Series") or isinstance(value.dtype, np.dtype))
    return to_numpy(value)


def is_tabular(value: Any) -> bool:
    """Returns whether this is a DataFrame or a Series, or each sample's rows of one."""
    return type(value) in (Record, _Windows) or is_pandas(value, "DataFrame", "Series")


def attribute(value: Any, name: str) -> Any:
    """Returns an indexer, a size, or a column that is spelled as an attribute."""
    require(type(value) is not _Windows and not (type(value) is Record and value.is_array))
    table = value.specimen if type(value) is Record else value
    if name in INDEXERS:
        return Indexer(value, name)
    if name in ("shape", "columns"):
        return attempt(getattr, table, name)
    require(not name.startswith("_") and name != "name")
    require(not hasattr(type(table), name) and name not in vars(table))
    return of_record(value, name) if type(value) is Record else of_table(value, name)
