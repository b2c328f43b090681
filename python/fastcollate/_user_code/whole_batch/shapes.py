"""Gives each sample another shape. The batch's own dimension stays in front."""

import math
from typing import Any

import torch

from .numbers import as_rows
from .values import MadeList, MadeTuple, Rows, attempt, require


def _numbers(given: tuple[Any, ...]) -> tuple[int, ...]:
    """Returns the integers of ``f(1, 2)`` or of ``f((1, 2))``."""
    if len(given) == 1 and type(given[0]) in (tuple, list, MadeTuple, MadeList, torch.Size):
        given = tuple(given[0])
    require(all(type(each) is int for each in given))
    return given


def _dimension(dim: Any, rank: int) -> int:
    """Returns the batch's dimension for a sample's."""
    require(type(dim) is int and -rank <= dim < rank)
    return int(dim % rank + 1)


def _permuted(rows: Rows, order: list[int]) -> Rows:
    base = rows.base
    permute = base.permute if type(base) is torch.Tensor else base.transpose
    return rows.over(attempt(permute, (0, *order)))


def permute(rows: Rows, /, *dims: Any) -> Rows:
    return _permuted(rows, [_dimension(dim, len(rows.shape)) for dim in _numbers(dims)])


def reversed_dims(rows: Rows, /) -> Rows:
    """Does what ``.T`` does. Torch warns of it for any rank but 2."""
    require(rows.kind == "ndarray" or len(rows.shape) == 2)
    return _permuted(rows, list(range(len(rows.shape), 0, -1)))


def transpose(value: Any, /, *dims: Any) -> Rows:
    rows = as_rows(value)
    if rows.kind != "tensor":
        return permute(rows, *dims) if dims else reversed_dims(rows)
    require(len(dims) == 2)
    order = list(range(1, rows.base.ndim))
    first, second = (_dimension(dim, len(order)) for dim in dims)
    order[first - 1], order[second - 1] = second, first
    return _permuted(rows, order)


def unsqueeze(value: Any, /, dim: Any) -> Rows:
    rows = as_rows(value)
    key = (slice(None),) * _dimension(dim, rows.base.ndim) + (None,)
    return rows.over(rows.base[key], "tensor" if rows.kind == "tensor" else "ndarray")


def expand_dims(value: Any, /, axis: Any) -> Rows:
    return unsqueeze(value, axis)


def squeeze(rows: Rows, dim: Any = None, /) -> Rows:
    shape = rows.shape
    dims = range(1, len(shape) + 1) if dim is None else [_dimension(dim, len(shape))]
    key = [0 if at in dims and size == 1 else slice(None) for at, size in enumerate(shape, 1)]
    return rows.over(rows.base[(slice(None), *key)])


def reshape(value: Any, /, *sizes: Any) -> Rows:
    rows, shape = as_rows(value), _numbers(sizes)
    require(shape and min(shape) >= -1)
    if not rows.is_row_major():  # Reshaping the base would copy all of it.
        rows = rows.over(rows.base).gathered()
        rows.is_scattered = True
    base = attempt(rows.base.reshape, (len(rows.base), *shape))
    return rows.over(base, "tensor" if rows.kind == "tensor" else "ndarray")


def view(rows: Rows, /, *sizes: Any) -> Rows:
    require(rows.is_row_major())
    return reshape(rows, *sizes)


def flatten(rows: Rows, /) -> Rows:
    flat = reshape(rows, math.prod(rows.shape))
    flat.is_read_only = False  # NumPy's is a copy.
    return flat


def contiguous(rows: Rows, /) -> Rows:
    if rows.is_row_major() or 1 in rows.shape:  # A dimension of size 1 may keep any stride.
        return rows
    return Rows("tensor", rows.tensor().contiguous(), None, rows.dtype)


def unchanged(rows: Rows, /) -> Rows:
    return rows
