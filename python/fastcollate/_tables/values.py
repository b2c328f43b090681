"""Makes an Arrow column of Python values: one field of a list of dicts, or a pandas Series."""

import os
import pathlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._batch.selection import Form
from .._errors import ArgumentTypeError, RangeError
from .arrow import ColumnForm

_NESTED = dict, list, tuple
_ARRAYS = np.ndarray, torch.Tensor
_NUMERIC_CATEGORIES = "boolean", "decimal", "floating", "integer", "mixed-integer-float"


def from_series(name: Hashable, series: Any) -> tuple[pa.Array, ColumnForm]:
    """Returns a pandas Series as an Arrow column, and the form of its samples' values."""
    if series.dtype.name == "category":
        return _from_categories(name, series.cat), Form.NUMPY
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return _from_array(series.to_numpy()), Form.NUMPY
    values = series
    if series.dtype == object:
        values = series.tolist()
        for row in np.flatnonzero(series.isna()).tolist():
            values[row] = None
    column, form = _from_values(name, values, nan_is_null=True)
    return column, Form.NUMPY if isinstance(form, Form) else form


def _from_categories(name: Hashable, categorical: Any) -> Any:
    """Categories that are numbers give those numbers. Others give their codes."""
    numbers = categorical.codes.to_numpy(np.int64)
    codes = pa.array(numbers, mask=numbers < 0)
    if categorical.categories.inferred_type not in _NUMERIC_CATEGORIES:
        return codes
    return from_series(name, categorical.categories.to_series())[0].take(codes)


def from_field(name: Hashable, values: list[object]) -> tuple[pa.Array, ColumnForm]:
    """Returns one field of some dicts as an Arrow column, and the form that its values had."""
    for row, value in enumerate(values):
        if isinstance(value, _NESTED) and _hides_array(value):
            raise ArgumentTypeError(
                f"column {name!r}, row {row}: an array or NumPy number inside a dict or list would "
                "lose its dtype.\nMake it a column of its own, or leave it out with fields=[...]."
            )
    return _from_values(name, values)


def _hides_array(value: Any) -> bool:
    """Whether there is one inside this dict or list, which Arrow would turn into Python values."""
    inner = value.values() if isinstance(value, dict) else value[:1]
    return any(
        _hides_array(each) if isinstance(each, _NESTED) else hasattr(each, "dtype")
        for each in inner
    )


def _from_array(array: Any) -> pa.Array:
    """Returns an Arrow array with a value for each row of an ndarray."""
    values = pa.array(array.astype(array.dtype.newbyteorder("="), copy=False).ravel())
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _from_values(
    name: Hashable, values: object, nan_is_null: bool = False
) -> tuple[pa.Array, ColumnForm]:
    try:
        if not isinstance(values, list):
            return pa.array(values, from_pandas=nan_is_null), Form.PYTHON
        kinds = set(map(type, values))
        if any(issubclass(kind, os.PathLike) for kind in kinds):
            return _from_paths(values, kinds - {type(None)})
        if any(issubclass(kind, _ARRAYS) for kind in kinds):
            values = _with_typed_empty_rows(values)
            kinds = set(map(type, values))
        if any(issubclass(kind, _ARRAYS) for kind in kinds):
            return _from_arrays(values, kinds, nan_is_null)
        typed = any(issubclass(kind, (np.number, np.bool_)) for kind in kinds)
        return pa.array(values, from_pandas=nan_is_null), Form.NUMPY if typed else Form.PYTHON
    except OverflowError:
        raise RangeError(f"column {name!r}: it has an integer that int64 cannot hold") from None
    except (pa.ArrowException, TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"column {name!r}: its values do not make one column: {error}\n"
            "Give them one type, or leave the column out with fields=[...]."
        ) from None


def _from_paths(paths: list[Any], kinds: set[type]) -> tuple[pa.Array, ColumnForm]:
    """They are stored as bytes, since a file's name need not be UTF-8."""
    encoded = [None if path is None else os.fsencode(path) for path in paths]
    kind = kinds.pop()
    is_uniform = not kinds and issubclass(kind, pathlib.PurePath)
    return pa.array(encoded, pa.large_binary()), kind if is_uniform else pathlib.Path


def _with_typed_empty_rows(values: list[Any]) -> list[object]:
    """Gives each empty row the type of the others: ``torch.tensor([])`` is a float by accident."""

    def length(value: Any) -> int | None:
        has_rows = isinstance(value, (list, tuple)) or (isinstance(value, _ARRAYS) and value.ndim)
        return len(value) if has_rows else None

    lengths = list(map(length, values))
    model = next((value for value, size in zip(values, lengths, strict=True) if size), None)
    if model is None:
        return values
    empty = model[:0]
    return [empty if size == 0 else value for value, size in zip(values, lengths, strict=True)]


def _from_arrays(values: list[Any], kinds: set[type], nan_is_null: bool) -> tuple[pa.Array, Form]:
    form = Form.NUMPY
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        form = Form.TENSOR
        values = [each.numpy() if isinstance(each, torch.Tensor) else each for each in values]
    if not all(issubclass(kind, _ARRAYS) for kind in kinds):
        return pa.array(values, from_pandas=nan_is_null), form
    if values[0].ndim == 0:
        return _from_array(np.stack(values)), form
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
    return pa.LargeListArray.from_arrays(offsets, _from_array(np.concatenate(values))), form
