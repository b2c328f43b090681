"""Turns indices and the samples' Python objects into `Rows`, and back."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ... import _core
from ..._batch.columns import Indices
from ..._batch.selection import scratch
from ..._errors import Declined
from ..._readers.indices import SampledIndices
from .values import (
    NDARRAY_TYPES,
    PLAIN_TYPES,
    SCALAR_TYPES,
    TORCH_DTYPES,
    Kind,
    MadeList,
    MadeTuple,
    Objects,
    Ragged,
    Rows,
    Unmet,
    attempt,
    is_plain,
    is_varying,
    require,
    require_small,
    sample_of,
)

_PYTHON_TYPES = {"b": bool, "i": int, "f": float}  # by the kind of a NumPy dtype
_MOST_STACKED = 512  # numbers in a listed array. To copy more costs more than the calls it saves.
_first = operator.itemgetter(0)


def index_rows(indices: Any) -> Rows:
    """Returns the indices of a batch, with the type that ``__getitem__`` would see."""
    kind: Kind | None = None
    if type(indices) is SampledIndices:
        return Rows("number", np.asarray(indices), None, torch.int64)
    if type(indices) is np.ndarray:
        kind, array = "scalar", indices
    elif type(indices) is torch.Tensor and indices.is_cpu and indices.dtype is torch.int64:
        kind, array = "tensor", indices.clone().numpy()
    elif type(indices) in (list, tuple, range) and indices:
        rows = as_rows(Objects(indices if type(indices) is list else list(indices)))
        kind, array = rows.kind, rows.array()
    if kind in (None, "ndarray") or array.ndim != 1 or array.dtype.kind != "i" or not len(array):
        raise Declined("the indices are not plain integers")
    assert kind is not None
    return Rows(kind, array, None, TORCH_DTYPES[array.dtype.newbyteorder("=")])


def as_integers(value: Any) -> Indices:
    """Returns an integer of each sample, such as can index a list."""
    rows = value if type(value) is Rows else as_rows(value)
    if rows.dtype is not torch.int64:  # To torch, a uint8 is a mask.
        require(rows.dtype is torch.int32 and rows.kind != "ndarray")
    require(rows.base.ndim == 1 and rows.kind != "ndarray")
    return rows.array().astype(np.int64, copy=False)


def as_rows(value: Any) -> Rows:
    """Returns the numbers or arrays that the samples have. Lists are not taken."""
    if type(value) is Rows:
        return value
    require(type(value) is Objects)
    values = value.values
    kinds = set(map(type, values))
    if kinds <= NDARRAY_TYPES or kinds == {torch.Tensor}:
        return _stacked(values)
    require(len(kinds) == 1)
    if (kind := kinds.pop()) in SCALAR_TYPES:
        array: Any = np.array(values, kind)
        return Rows("scalar", array, None, TORCH_DTYPES[array.dtype])
    require(kind in (int, float, bool))
    return _python_numbers([values])


def _python_numbers(lists: list[Any]) -> Rows:
    if (array := attempt(_core.read_numbers, lists)) is None:
        raise Unmet
    return Rows("number", array, None, TORCH_DTYPES[array.dtype])


def _stacked(arrays: list[Any]) -> Rows:
    sources, first = _core.read_sources(tuple(arrays)), arrays[0]
    if sources is None or len(sources.shapes()) > 1 or 0 in first.shape:
        raise Unmet
    require_small(first.shape, _MOST_STACKED)
    tensor = sources.stack(scratch(), sources.dtype, range(first.ndim), None)
    if type(first) is torch.Tensor:
        require(not tensor.is_complex() and not any(each.requires_grad for each in arrays))
        rows = Rows("tensor", tensor, None, tensor.dtype)
    else:
        require(all(map(suits_torch, arrays)))
        rows = Rows("ndarray", tensor.numpy(), None, tensor.dtype)
        rows.is_read_only = not all(each.flags.writeable for each in arrays)
    rows.is_scattered = first.ndim > 1
    return rows


def suits_torch(array: Any) -> bool:
    """Returns whether torch takes the ndarray, and any view that walks it forwards."""
    size = array.itemsize
    is_regular = array.flags.c_contiguous and 1 not in array.shape
    return array.dtype in TORCH_DTYPES and (
        is_regular or all(stride >= 0 and not stride % size for stride in array.strides)
    )


def as_contents(value: Any, infers_dtype: bool) -> Rows | Ragged:
    """Returns what an array's constructor finds in the value, which may be lists of numbers."""
    if type(value) in (MadeList, MadeTuple):
        parts = list(map(as_rows, value))
        require(len({part.signature() for part in parts}) == 1)
        require(parts[0].kind in ("number", "scalar"))
        array = np.stack([part.array() for part in parts], 1)
        return Rows(parts[0].kind, array, None, parts[0].dtype)
    if type(value) is not Objects or type(value.values[0]) not in (list, tuple):
        return as_rows(value)
    lists, shape = value.values, [len(value.values)]
    while True:
        require(set(map(type, lists)) <= {list, tuple})
        sizes = set(map(len, lists))
        require(0 not in sizes and len(shape) < 5)
        if type(lists[0][0]) not in (list, tuple):
            break
        require(len(sizes) == 1)
        lists, shape = list(itertools.chain.from_iterable(lists)), [*shape, sizes.pop()]
    rows = _python_numbers(lists)
    if infers_dtype:  # Each sample gets the widest type among its own numbers.
        require(set(map(type, map(_first, lists))) == {_PYTHON_TYPES[rows.base.dtype.kind]})
    elif rows.dtype is torch.float64:  # Any integers among them have been converted exactly.
        require(not (abs(rows.base) >= 2**53).any())
    if len(sizes) == 1:
        return rows.over(rows.base.reshape(*shape, sizes.pop()))
    require(len(shape) == 1)
    return Ragged(rows.over(rows.base[None]), np.fromiter(map(len, lists), np.int64, len(lists)))


def each_of(value: Any, kinds: frozenset[type] = PLAIN_TYPES) -> Iterable[Any]:
    """Returns each sample's value, which has one of those types. A constant repeats for ever."""
    if type(value) is Objects:
        require(kinds.issuperset(map(type, value.values)))
        return value.values
    if type(value) is Rows:
        require(value.kind in ("number", "scalar"))
        values: list[Any] = value.array().tolist() if value.kind == "number" else [*value.array()]
        return values
    if not is_varying(value):
        require(type(value) in kinds or is_plain(value))
        return itertools.repeat(sample_of(value))
    if type(value) is slice:
        return map(slice, each_of(value.start), each_of(value.stop), each_of(value.step))
    require(type(value) is MadeTuple)
    return zip(*map(each_of, value), strict=False)


def for_each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a pure function on each sample's plain values, or once if they are all constants."""
    results = map(function, *map(each_of, arguments))
    if any(map(is_varying, arguments)):
        return Objects(attempt(list, results))
    return attempt(next, results)
