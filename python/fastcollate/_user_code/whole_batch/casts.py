"""Casts, and the constructors of tensors and ndarrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._errors import Declined
from .numbers import as_contents, as_rows, for_each
from .values import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Kind,
    Objects,
    Ragged,
    Rows,
    Unmet,
    attempt,
    is_plain,
    require,
)

_WIDE_FLOATS = torch.float32, torch.float64
_DTYPES = frozenset({*NUMPY_DTYPES, torch.bfloat16})


class WarnsOnce(Declined):
    """Torch warns of a read-only ndarray once in a process, and the user's line must cause that."""

    has_run = False  # whether the original code has had its turn


def _require_within(rows: Rows, least: int, most: int) -> None:
    array = rows.tensor().float().numpy() if rows.dtype is torch.bfloat16 else rows.array()
    require(least <= array.min().item() and array.max().item() <= most)  # which NaN fails


def cast(rows: Rows, dtype: torch.dtype, kind: Kind) -> Rows:
    """Returns a copy in that dtype, as torch makes it for a tensor and NumPy for anything else."""
    source = rows.dtype
    if dtype is not source:
        require(type(dtype) is torch.dtype and dtype in _DTYPES)
        are_numbers = rows.kind in ("number", "scalar")
        if rows.casts:
            rows = rows.gathered()
        if dtype in _WIDE_FLOATS:
            if are_numbers and source is torch.int64:  # which may be rounded twice
                _require_within(rows, -(2**53), 2**53)
            is_deferred = kind == "tensor" or not source.is_floating_point  # NumPy may warn.
        elif dtype.is_floating_point or dtype is torch.bool:
            is_rounded_once = dtype is torch.bool or kind != "tensor" or source is torch.float32
            require(is_rounded_once and not are_numbers)
            is_deferred = False
        else:
            require(not (rows.kind == "scalar" and source is torch.bool))
            if source.is_floating_point or (are_numbers and dtype is not torch.int64):
                _require_within(rows, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            is_deferred = not source.is_floating_point
        if not is_deferred and kind == "tensor":
            converted = attempt(rows.tensor().to, dtype)
            # The bits of a narrowed NaN depend on its position in the tensor.
            require(not (dtype.is_floating_point and converted.isnan().any()))
            return rows.computed(converted, kind)
        if not is_deferred:
            with np.errstate(all="raise"):
                return rows.computed(attempt(rows.array().astype, NUMPY_DTYPES[dtype]), kind)
    result = rows.over(rows.base, kind)
    result.dtype, result.casts, result.is_read_only = dtype, rows.casts or dtype != source, False
    return result


def _cast_contents(contents: Rows | Ragged, convert: Callable[[Rows], Rows]) -> Rows | Ragged:
    if isinstance(contents, Ragged):
        return Ragged(convert(contents.joined), contents.lengths)
    return convert(contents)


def _shared_with_torch(rows: Rows) -> None:
    if rows.is_read_only and (not WarnsOnce.has_run or torch.is_warn_always_enabled()):
        raise WarnsOnce("torch warns that the array is read-only")


def _new_tensor(data: Any, dtype: Any, shares: bool) -> Rows | Ragged:
    def convert(rows: Rows) -> Rows:
        if shares:
            _shared_with_torch(rows)
        elif rows.kind == "tensor":
            raise Declined("torch.tensor warns when it is given a tensor, which .clone() does not")
        is_float = rows.kind == "number" and rows.dtype is torch.float64
        inferred = torch.get_default_dtype() if is_float else rows.dtype
        return cast(rows, inferred if dtype is None else dtype, "tensor")

    return _cast_contents(as_contents(data, dtype is None), convert)


def tensor(data: Any, *, dtype: Any = None) -> Rows | Ragged:
    return _new_tensor(data, dtype, shares=False)


def as_tensor(data: Any, dtype: Any = None) -> Rows | Ragged:
    return _new_tensor(data, dtype, shares=True)


def from_numpy(array: Any, /) -> Rows:
    rows = as_rows(array)
    require(rows.kind == "ndarray")
    _shared_with_torch(rows)
    return cast(rows, rows.dtype, "tensor")


def typed_tensor(dtype: torch.dtype | None, data: Any, /) -> Rows | Ragged:
    """Does what ``torch.FloatTensor`` and its like do. Without a dtype, it is ``torch.Tensor``."""
    wanted = dtype or torch.get_default_dtype()

    def convert(rows: Rows) -> Rows:
        require(rows.base.ndim > 1)  # A number would be a size.
        require(rows.kind != "tensor" or rows.dtype is wanted)
        require(wanted.is_floating_point or not rows.dtype.is_floating_point)
        _shared_with_torch(rows)
        return cast(rows, wanted, "tensor")

    return _cast_contents(as_contents(data, False), convert)


def to(rows: Rows, /, dtype: Any) -> Rows:
    return cast(rows, dtype, "tensor")


def to_dtype(dtype: torch.dtype, rows: Rows, /) -> Rows:
    return cast(rows, dtype, "tensor")


def numpy_dtype(dtype: Any) -> torch.dtype:
    """Returns torch's name for what NumPy takes as a dtype."""
    require(dtype is not None and is_plain(dtype))
    if (found := TORCH_DTYPES.get(attempt(np.dtype, dtype))) is None:
        raise Unmet
    return found


def astype(rows: Rows, /, dtype: Any) -> Rows:
    return cast(rows, numpy_dtype(dtype), rows.kind)


def array(data: Any, /, dtype: Any = None) -> Rows | Ragged:
    def convert(rows: Rows) -> Rows:
        require(rows.kind != "tensor")
        return cast(rows, rows.dtype if dtype is None else numpy_dtype(dtype), "ndarray")

    return _cast_contents(as_contents(data, dtype is None), convert)


def asarray(data: Any, /, dtype: Any = None) -> Rows | Ragged:
    result = array(data, dtype)
    if isinstance(result, Rows) and type(data) in (Rows, Objects):
        is_list = type(data) is Objects and type(data.values[0]) in (list, tuple)
        if not is_list and (given := as_rows(data)).dtype is result.dtype:
            result.is_read_only = given.is_read_only
    return result


def numpy_scalar(dtype: torch.dtype, data: Any, /) -> Rows:
    """Does what ``np.float32`` and its like do."""
    rows = as_rows(data)
    require(rows.kind != "tensor" and not rows.is_read_only)
    return cast(rows, dtype, "ndarray" if rows.base.ndim > 1 else "scalar")


def copy(rows: Rows, /) -> Rows:
    return cast(rows, rows.dtype, rows.kind)


def python_number(kind: type, value: Any, /) -> Any:
    """Does what ``int`` or ``float`` does."""
    if type(value) is not Rows:
        return for_each(kind, value)
    require(value.base.ndim == 1)
    if value.dtype is torch.bool:
        value = value.computed(value.array().astype(np.int64))
    return cast(value, torch.int64 if kind is int else torch.float64, "number")


def item(rows: Rows, /) -> Rows:
    require(rows.base.ndim == 1)
    if rows.dtype is torch.bool:
        return cast(rows, torch.bool, "number")
    number: Rows = python_number(float if rows.dtype.is_floating_point else int, rows)
    return number


def tolist(rows: Rows, /) -> Rows | Objects:
    return item(rows) if rows.base.ndim == 1 else Objects(rows.tensor().tolist())
