"""Indexes and slices arrays, lists and dicts."""

import collections
import operator
from typing import Any

import numpy as np
import torch

from ... import _core
from ..._batch.columns import Indices
from ..._errors import Declined
from .numbers import as_integers, each_of, suits_torch
from .values import (
    ARRAY_TYPES,
    PLAIN_TYPES,
    TORCH_DTYPES,
    MadeList,
    MadeTuple,
    Objects,
    Rows,
    Unmet,
    attempt,
    is_plain,
    is_varying,
    require,
    sample_of,
)

DICT_TYPES = frozenset({dict, collections.OrderedDict})
CONTAINER_TYPES = DICT_TYPES | {list, tuple, range, str, torch.Size}
_INDEXED_TYPES = CONTAINER_TYPES | ARRAY_TYPES
_ALL = slice(None)
_BOUND_TYPES = frozenset({int, np.int64, type(None)})


def split_key(key: Any) -> tuple[Any, tuple[Any, ...]]:
    """Returns what a key says of the first dimension, and of the others."""
    if type(key) in (MadeTuple, tuple) and key:
        return key[0], tuple(key[1:])
    return key, ()


def positions(value: Any, length: int) -> Indices:
    """Returns each sample's index, counted from the start."""
    if (checked := _core.read_indices(as_integers(value), length)) is None:
        raise Declined("an index is out of range")
    return checked


def window(key: slice, length: int) -> tuple[Indices, int, int]:
    """Returns where each sample's slice starts, how many rows it spans, and its step."""
    step = 1 if key.step is None else key.step
    require(type(step) is int and step > 0 and is_varying(key.start) and is_varying(key.stop))
    starts = as_integers(key.start)
    spans = as_integers(key.stop) - starts
    span = spans.item(0)
    if np.count_nonzero(spans != span) or not (
        0 < span <= length - starts.item(starts.argmax()) and starts.item(starts.argmin()) >= 0
    ):
        raise Declined("the slices differ in length, or reach past an end of the array")
    return starts, span, step


def held_rows(array: Any, key: Any) -> Rows:
    """Returns the rows or windows of an array that the dataset holds."""
    first, rest = split_key(key)
    is_tensor = type(array) is torch.Tensor
    if is_tensor:
        if _core.layout_of(array) is None or array.requires_grad or array.dtype.is_complex:
            raise Declined("the tensor is not plain numbers in the computer's memory")
    elif not suits_torch(array):
        raise Declined("torch does not take an array with that dtype or those strides")
    shape = array.shape
    require(shape and 0 not in shape)
    base = array if is_tensor else np.asarray(array)
    if type(first) is slice:
        picks, span, step = window(first, shape[0])
        base, rest = _windows(base, span, step), rest and (_ALL, *rest)
    else:
        picks = positions(first, shape[0])
        # NumPy moves a list's dimension to the front if a slice parts it from the integer.
        require(is_tensor or len(rest) < 2 or all(map(_is_basic, rest)))
    if is_tensor:
        rows = Rows("tensor", base, picks, array.dtype)
    else:
        rows = Rows("ndarray", base, picks, TORCH_DTYPES[array.dtype])
        rows.is_read_only = not array.flags.writeable
    if rest:
        return within_rows(rows, rest)
    if not is_tensor and base.ndim == 1:
        rows.kind, rows.is_read_only = "scalar", False
    return rows


def _windows(array: Any, span: int, step: int) -> Any:
    """Returns a view that has, at each position, the window that starts there."""
    length, *inner = array.shape
    shape = length - span + 1, -(-span // step), *inner
    is_tensor = type(array) is torch.Tensor
    outer, *others = array.stride() if is_tensor else array.strides
    strides = outer, outer * step, *others
    if is_tensor:
        return array.as_strided(shape, strides)
    if array.flags.c_contiguous:
        return np.ndarray(shape, array.dtype, array, 0, strides)
    return np.lib.stride_tricks.as_strided(array, shape, strides)


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        kinds = {type(part.start), type(part.stop), type(part.step)}
        return kinds <= _BOUND_TYPES and (part.step is None or part.step > 0)
    return type(part) in _BOUND_TYPES or part is ...


def within_rows(rows: Rows, key: Any) -> Rows:
    """Returns the same part of each sample."""
    parts = tuple(key) if type(key) in (MadeTuple, tuple) else (key,)
    require(rows.kind in ("ndarray", "tensor"))
    if all(map(_is_basic, parts)):
        result = rows.over(attempt(rows.base.__getitem__, (_ALL, *parts)))
    else:  # A list of columns. Beside an integer, NumPy would move its dimension.
        *before, listed = parts
        require(all(type(part) is slice and _is_basic(part) for part in before))
        require(type(listed) in (list, MadeList) and set(map(type, listed)) == {int})
        whole = rows.tensor() if rows.kind == "tensor" else rows.array()
        result = rows.computed(attempt(whole.__getitem__, (_ALL, *before, list(listed))))
        result.is_scattered = result.base.ndim > 2
    require(0 not in result.base.shape)
    if result.kind == "ndarray" and result.base.ndim == 1 and ... not in parts:
        result.kind, result.is_read_only = "scalar", False
    return result


def of_objects(container: Any, key: Any) -> Any:
    """Looks up each sample's item by the container's own code."""
    if not (is_varying(container) or is_varying(key)):
        require(is_plain(key))
        return attempt(operator.getitem, container, sample_of(key))
    if type(container) in (list, tuple) and type(key) is Rows:
        return Objects(attempt(list, map(container.__getitem__, as_integers(key).tolist())))
    if type(container) is Objects and "__getitem__" in vars(torch.Tensor):
        raise Unmet
    keys = each_of(key, PLAIN_TYPES)
    return Objects(attempt(list, map(operator.getitem, each_of(container, _INDEXED_TYPES), keys)))


def of_array(array: Any, key: Any) -> Any:
    """Indexes a tensor or an ndarray that all samples share."""
    if type(key) is not Rows and not is_varying(key):
        return of_objects(array, key)
    if type(array) is not torch.Tensor and array.dtype.kind in "OU":
        return of_objects(array, key)
    return held_rows(array, key)
