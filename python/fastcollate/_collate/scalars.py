"""Columns of scalars that the extension does not take as they come."""

import bisect
from collections.abc import Callable
from typing import Any

import torch

from .. import _core, _tensors
from .._errors import RangeError
from .._memory import usage
from .field import Column, Field

_CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError, OverflowError)


def stack(column: Column, field: Field, in_torch: Callable[[Column], torch.Tensor]) -> Any:
    """default_collate for a column that starts with a number. `in_torch` is its handler."""
    watched = _tensors.torch_is_watching()
    if not watched and (batch := _core.stack_scalars(tuple(column), field.target)) is not None:
        return batch
    try:
        batch = in_torch(column)
    except _CONVERSION_ERRORS as error:
        raise _blame(column, field, in_torch) from error
    usage.count_fallback("active mode" if watched else "mixed scalar types")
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
