"""Columns of single values: numbers, and those that no tensor can hold."""

import bisect
import datetime
import enum
import functools
import os
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _core
from .._batch.columns import Column
from .._compat import modes
from .._errors import RangeError
from .._memory import fallbacks
from .field import Field

_CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError, OverflowError)
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_LISTED = (str, bytes, os.PathLike, enum.Enum, uuid.UUID, *_TIMES)  # which a batch has in a list


def is_listed_array(array: np.ndarray[Any, Any]) -> bool:
    if array.dtype.kind == "O":
        return all(isinstance(value, _LISTED) for value in array.flat)
    return array.dtype.kind in "SUTMm"


def collate(column: Column, field: Field) -> torch.Tensor | list[object]:
    """For a column that starts with neither an array nor a container."""
    first = column[0]
    if isinstance(first, (np.bool_, np.number)) and not isinstance(first, np.timedelta64):
        return _stack(column, field, torch.as_tensor)
    if isinstance(first, float):
        return _stack(column, field, functools.partial(torch.tensor, dtype=torch.float64))
    if isinstance(first, int):
        return _stack(column, field, torch.tensor)
    # A whole sample that is None has failed to load.
    listed = (*_LISTED, type(None)) if field.trail else _LISTED
    for row, item in enumerate(column):
        if not isinstance(item, listed):
            raise field.unsupported(column, 0 if first is None else row)
    return list(column)


def _stack(
    column: Column, field: Field, in_torch: Callable[[Column], torch.Tensor]
) -> torch.Tensor:
    watched = modes.torch_is_watching()
    if not watched and (batch := _core.stack_scalars(tuple(column), field.target)) is not None:
        return batch
    try:
        batch = in_torch(column)
    except _CONVERSION_ERRORS as error:
        raise _blame(column, field, in_torch) from error
    fallbacks.count(modes.WATCHED if watched else "mixed scalar types")
    return batch if watched else _core.copy_array(batch, field.target)


def _blame(column: Column, field: Field, in_torch: Callable[[Column], torch.Tensor]) -> Exception:
    """The error for the first item with which the column fails."""

    def fails(row: int) -> bool:
        try:
            in_torch(column[: row + 1])
        except _CONVERSION_ERRORS:
            return True
        return False

    row = bisect.bisect_left(range(len(column) - 1), True, key=fails)
    if isinstance(column[row], int) and not -(2**63) <= column[row] < 2**63:
        return RangeError(
            f"{field.at(row)}: an integer of {column[row].bit_length()} bits does not fit int64.\n"
            f"To get this field as a list, use {field.with_rule('Keep()')}."
        )
    return field.unsupported(column, row)
