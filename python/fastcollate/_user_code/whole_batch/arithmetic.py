"""Arithmetic on indices, and on each element of the samples' arrays."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._errors import Declined
from .numbers import as_rows, for_each
from .values import (
    ARRAY_TYPES,
    NDARRAY_TYPES,
    PATH_TYPES,
    PLAIN_TYPES,
    SCALAR_TYPES,
    TORCH_DTYPES,
    Kind,
    MadeTuple,
    Objects,
    Rows,
    attempt,
    is_varying,
    require,
)

Binary = Callable[[Any, Any], Any]
_LIMIT = 2**62
# Narrower floats are computed in a way that depends on the operands' shapes.
_COMPUTED = torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64
_DIVISIONS = operator.floordiv, operator.mod


def _is_integer(value: Any) -> bool:
    if type(value) is not Rows:
        return type(value) is int or type(value) is np.int64
    return value.dtype is torch.int64 and value.base.ndim == 1 and value.kind != "ndarray"


def _kind_of(value: Any) -> Kind:
    kind = type(value)
    if kind is Rows:
        found: Kind = value.kind
        return found
    if kind in ARRAY_TYPES:
        return "tensor" if kind is torch.Tensor else "ndarray"
    require(kind in SCALAR_TYPES or kind in (int, float))
    return "scalar" if kind in SCALAR_TYPES else "number"


def _bounded(value: Any) -> tuple[Any, int]:
    """Returns the integers, and a number that exceeds their magnitude."""
    if type(value) is not Rows:
        return value, abs(int(value)) + 1
    array = value.array()
    if not value.bound:
        value.bound = max(int(array[array.argmax()]), -int(array[array.argmin()])) + 1
    return array, value.bound


def _on_integers(function: Binary, left: Any, right: Any) -> Rows:
    kinds = {_kind_of(left), _kind_of(right)} - {"number"}
    (first, first_bound), (second, second_bound) = _bounded(left), _bounded(right)
    bound = first_bound * second_bound if function is operator.mul else first_bound + second_bound
    require(bound < _LIMIT and len(kinds) < 2 and (function not in _DIVISIONS or np.all(second)))
    return Rows(
        kinds.pop() if kinds else "number", function(first, second), None, torch.int64, bound
    )


def _operand(value: Any, rank: int, in_torch: bool) -> Any:
    """Returns the operand for the whole batch, with its samples' dimensions aligned at the end."""
    if type(value) is not Rows:
        return value
    require(value.dtype in _COMPUTED and (value.kind != "number"))
    array = value.tensor() if in_torch else value.array()
    return array[(slice(None), *[None] * (rank + 1 - array.ndim))] if array.ndim <= rank else array


def _rank(value: Any) -> int:
    return int(value.base.ndim - 1 if type(value) is Rows else getattr(value, "ndim", 0))


def _on_elements(function: Binary, left: Any, right: Any) -> Rows:
    kinds, ranks = (_kind_of(left), _kind_of(right)), (_rank(left), _rank(right))
    rank, in_torch = max(ranks), "tensor" in kinds
    if in_torch:
        is_scalar = kinds == ("tensor", "scalar") and type(right) is not Rows
        require(is_scalar or {*kinds} <= {"tensor", "number"})
        if kinds[0] == kinds[1]:  # A tensor with no dimensions counts for less in a promotion.
            require(left.dtype is right.dtype or min(ranks) > 0)
            require(left.dtype in _COMPUTED and right.dtype in _COMPUTED)
    operands = _operand(left, rank, in_torch), _operand(right, rank, in_torch)
    with np.errstate(all="raise"):
        base = attempt(function, *operands)
    kind: Kind = "tensor" if in_torch else "ndarray" if rank else "scalar"
    if in_torch:
        require(not base.requires_grad and base.dtype in _COMPUTED)
    else:  # Integer scalars warn of an overflow, and arrays do not.
        require(base.dtype in TORCH_DTYPES and (rank or base.dtype.kind == "f"))
    result = (left if type(left) is Rows else right).computed(base, kind)
    for operand, own_rank in zip((left, right), ranks, strict=True):
        if own_rank > 1 and not (type(operand) is Rows and operand.is_row_major()):
            result.is_scattered = True
    return result


def _is_python(value: Any) -> bool:
    """Returns whether each sample has a Python number, a string or a path."""
    if type(value) is Objects:
        kind = type(value.values[0])
    else:
        kind = int if type(value) is Rows and value.kind == "number" else type(value)
    return kind in PATH_TYPES or kind in (int, float, bool)


def binary(function: Binary, left: Any, right: Any, /) -> Any:
    if not (is_varying(left) or is_varying(right)):
        return _of_constants(function, left, right)
    if not (_is_integer(left) and _is_integer(right)) or function is operator.truediv:
        if _is_python(left) and _is_python(right):
            with np.errstate(all="raise"):
                return for_each(function, left, right)
        left, right = (as_rows(each) if is_varying(each) else each for each in (left, right))
    if _is_integer(left) and _is_integer(right) and function is not operator.truediv:
        return _on_integers(function, left, right)
    require(function not in _DIVISIONS)
    return _on_elements(function, left, right)


def _of_constants(function: Binary, left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int:
        return attempt(function, left, right)
    kinds = {type(left), type(right)}
    require(kinds <= PLAIN_TYPES | NDARRAY_TYPES or kinds <= {torch.Tensor, int, float})
    require(
        all(each.dtype in TORCH_DTYPES for each in (left, right) if type(each) in NDARRAY_TYPES)
    )
    with np.errstate(all="raise"):
        return attempt(function, left, right)


def negative(value: Any, /) -> Any:
    require(type(value) in (int, float) or _is_integer(value))
    return _on_integers(operator.sub, 0, value) if type(value) is Rows else -value


def quotient_and_remainder(left: Any, right: Any, /) -> MadeTuple:
    return MadeTuple(binary(function, left, right) for function in _DIVISIONS)


def extreme(function: Binary, left: Any, right: Any, /) -> Any:
    """Does what ``min`` or ``max`` does with two values."""
    if _is_integer(left) and _is_integer(right) and Rows in (type(left), type(right)):
        require(_kind_of(left) == _kind_of(right) == "number")
        return _on_integers(np.minimum if function is min else np.maximum, left, right)
    return for_each(function, left, right)


def compare(function: Binary, left: Any, right: Any, /) -> bool:
    """Returns the answer of a comparison, which must be the same for all samples."""
    if not (is_varying(left) or is_varying(right)):
        answer = for_each(function, left, right)
        require(type(answer) is bool)
        return bool(answer)
    if not all(_is_integer(each) and _kind_of(each) == "number" for each in (left, right)):
        raise Declined("it compares values that differ between samples")
    answers = function(_bounded(left)[0], _bounded(right)[0])
    if 0 < np.count_nonzero(answers) < len(answers):
        raise Declined("a comparison differs between samples")
    return bool(answers[0])
