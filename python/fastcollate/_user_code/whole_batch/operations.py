"""The closed list of operations, each with the conditions under which it is exact for a batch.

An operation that makes an array is also compared with its library, on one sample, when it first
meets arguments of some types and shapes. That settles whatever differs between versions.
"""

import builtins
import functools
import inspect
import operator
import os
import pathlib
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._batch.comparing import same
from ..._compat.tensors import METHODS_MODULE
from ..._errors import Declined
from ..._guards import defining_module
from ..._trust import FirstUseCheck, by_library
from . import arithmetic, builtin, casts, files, frames, indexing, shapes
from .values import (
    ARRAY_TYPES,
    TORCH_DTYPES,
    NotListed,
    Ragged,
    Rows,
    Unmet,
    Varying,
    attempt,
    is_plain,
    sample_of,
)

_CAST = "each number is in the range of the new dtype, and is rounded only once"
_NEW = f"the samples are numbers, arrays of one shape or lists of one type of number, and {_CAST}"
_SHAPE = "the samples are arrays of one shape, and the other arguments are constant integers"
_PLAIN = "its arguments are numbers, strings or paths"
_ELEMENTS = (
    "integers stay below 2**62, or the operands are arrays of one library whose promotion does "
    "not depend on their rank"
)
_TORCH_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "byte": torch.uint8,
    "bool": torch.bool,
}
_STRING_METHODS = "format", "lower", "upper", "strip", "replace", "split", "zfill"

# Each row has the condition, and the spellings with what evaluates them. "a.b" is a function of a
# module, "a:b" a method of a kind of value, "a[]" a subscript, and anything else an operator.
_TABLE: list[tuple[str, dict[str, Callable[..., Any]]]] = [
    (
        "it takes a row or a window, and then constant slices that run forwards",
        {"array[]": indexing.of_array, "rows[]": indexing.within_rows},
    ),
    (
        "the containers are lists, tuples, dicts or arrays, and the keys are numbers or strings",
        {"container[]": indexing.of_objects},
    ),
    (
        "it takes rows by position or by unique integer labels, and columns by unique constants",
        {
            "table[]": frames.of_table,
            "indexer[]": frames.of_indexer,
            "record[]": frames.of_record,
            "record:drop": frames.drop,
        },
    ),
    (
        "the columns have NumPy's dtypes of numbers, and any cast is to float32 or float64",
        {
            "table:to_numpy": frames.to_numpy,
            "record:to_numpy": frames.to_numpy,
            "record:astype": frames.astype,
            "values": frames.values_of,
        },
    ),
    (
        "it takes rows of numbers from an open file, and whole rows unless they are contiguous",
        {"hdf5[]": files.hdf5_rows, "group[]": files.hdf5_member},
    ),
    (
        "the files are whole, row-major, of one shape and dtype, and at most 256 KiB",
        {"numpy.load": files.load_npy},
    ),
    (
        _NEW,
        {
            "torch.tensor": casts.tensor,
            "torch.as_tensor": casts.as_tensor,
            "torch.from_numpy": casts.from_numpy,
            "numpy.array": partial(frames.through_numpy, casts.array),
            "numpy.asarray": partial(frames.through_numpy, casts.asarray),
            **{
                f"numpy.{name}": partial(casts.numpy_scalar, TORCH_DTYPES[np.dtype(name)])
                for name in ("float32", "float64", "int32", "int64")
            },
        },
    ),
    (
        f"it is not given a number, which would be a size, and {_NEW}",
        {
            "torch.Tensor": partial(casts.typed_tensor, None),
            **{
                f"torch.{name.title()}Tensor": partial(casts.typed_tensor, _TORCH_DTYPES[name])
                for name in ("float", "double", "long", "int")
            },
        },
    ),
    (
        f"it names only a dtype, and {_CAST}",
        {
            **{f"tensor:{name}": partial(casts.to_dtype, to) for name, to in _TORCH_DTYPES.items()},
            "tensor:to": casts.to,
            "tensor:type": casts.to,
            "ndarray:astype": casts.astype,
            "scalar:astype": casts.astype,
            **dict.fromkeys(("tensor:clone", "ndarray:copy", "scalar:copy"), casts.copy),
        },
    ),
    (
        "each sample has a single number that fits 64 bits",
        {
            "builtins.int": partial(casts.python_number, int),
            "builtins.float": partial(casts.python_number, float),
            **{f"{kind}:item": casts.item for kind in ("tensor", "ndarray", "scalar")},
            **{f"{kind}:tolist": casts.tolist for kind in ("tensor", "ndarray", "scalar")},
        },
    ),
    (
        _SHAPE,
        {
            **{f"{kind}reshape": shapes.reshape for kind in ("tensor:", "ndarray:", "numpy.")},
            **{f"{kind}transpose": shapes.transpose for kind in ("tensor:", "ndarray:", "numpy.")},
            "tensor:unsqueeze": shapes.unsqueeze,
            "torch.unsqueeze": shapes.unsqueeze,
            "tensor:squeeze": shapes.squeeze,
            "ndarray:squeeze": shapes.squeeze,
            "tensor:flatten": shapes.flatten,
            "ndarray:flatten": shapes.flatten,
            "tensor:detach": shapes.unchanged,
            "tensor:cpu": shapes.unchanged,
            "scalar:reshape": shapes.reshape,
            "numpy.expand_dims": shapes.expand_dims,
            "tensor:permute": shapes.permute,
            "tensor:contiguous": shapes.contiguous,
            "tensor:size": builtin.size,
            "T": shapes.reversed_dims,
        },
    ),
    (f"each sample is contiguous, {_SHAPE}", {"tensor:view": shapes.view}),
    (
        _ELEMENTS,
        {
            **{
                name: partial(arithmetic.binary, getattr(operator, name))
                for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
            },
            "neg": arithmetic.negative,
            "builtins.divmod": arithmetic.quotient_and_remainder,
            "builtins.min": partial(arithmetic.extreme, min),
            "builtins.max": partial(arithmetic.extreme, max),
        },
    ),
    (
        "its answer is the same for all samples",
        {
            **{
                name: partial(arithmetic.compare, getattr(operator, name))
                for name in ("eq", "ne", "lt", "le", "gt", "ge")
            },
            "is": builtin.is_same,
            "in": builtin.contains,
            "builtins.isinstance": builtin.is_instance,
            "torch.is_tensor": builtin.is_tensor,
        },
    ),
    (
        "it gets built-in containers or arrays, with as many items for each sample",
        {
            "builtins.len": builtin.length,
            "builtins.tuple": builtin.make_tuple,
            "builtins.list": builtin.make_list,
            "builtins.dict": builtin.make_dict,
            "builtins.zip": builtin.zipped,
            "builtins.enumerate": builtin.enumerated,
            **{f"dict:{n}": partial(builtin.dict_view, n) for n in ("keys", "values", "items")},
            "dict:get": builtin.dict_get,
            "list:append": builtin.append,
        },
    ),
    (
        _PLAIN,
        {
            f"{os.path.__name__}.join": builtin.join_paths,
            "pathlib.Path": partial(builtin.pure, pathlib.Path),
            **{
                f"builtins.{name}": partial(builtin.pure, getattr(builtins, name))
                for name in ("str", "range", "format")
            },
            **{f"str:{name}": partial(builtin.string_method, name) for name in _STRING_METHODS},
        },
    ),
]
# These read what the dataset holds, and do not compute.
_UNCHECKED = (
    "table:",
    "record:",
    "values",
    "numpy.load",
    "builtins.min",
    "builtins.max",
    "dict:",
)
_TENSOR_MEMBERS = vars(torch.Tensor)


class Operation(NamedTuple):
    """One spelling of the table."""

    name: str
    condition: str
    evaluate: Callable[..., Any]
    original: Callable[..., Any] | None  # to compare with


def _library_function(name: str) -> Any:
    """Returns a module's function, or None if something else has been put in its place."""
    module, _, member = name.rpartition(".")
    function = getattr(sys.modules[module], member)
    if type(function) is types.FunctionType:
        return function if defining_module(function).partition(".")[0] == module else None
    is_own = type(function).__module__.partition(".")[0] in ("builtins", "numpy", "torch")
    return function if is_own else None


def _call_method(name: str, owner: object, /, *arguments: object, **options: object) -> object:
    return getattr(owner, name)(*arguments, **options)


def _original(name: str) -> Callable[..., Any] | None:
    if name.endswith("[]") or name.startswith(_UNCHECKED):
        return None
    if ":" in name:
        return partial(_call_method, name.partition(":")[2])
    if name == "T":
        return operator.attrgetter("T")
    found: Callable[..., Any] | None
    found = _library_function(name) if "." in name else getattr(operator, name, None)
    return found


OPERATIONS = {
    name: Operation(name, condition, evaluate, _original(name))
    for condition, spellings in _TABLE
    for name, evaluate in spellings.items()
}
# A patch is another object, so it is not found here.
_FUNCTIONS = {name: _library_function(name) for name in OPERATIONS if "." in name}
BY_IDENTITY = {id(found): OPERATIONS[name] for name, found in _FUNCTIONS.items() if found}


def require_unpatched(name: str) -> None:
    """Declines if Python code has been put in place of one of a tensor's native methods."""
    member = _TENSOR_MEMBERS.get(name)
    is_native = member is None or type(member) is types.MethodDescriptorType
    if not (is_native or defining_module(member) == METHODS_MODULE):
        raise Declined(f"Tensor.{name} has been replaced")


@functools.lru_cache(1024)
def _accepts(evaluate: Callable[..., Any], count: int, *names: str) -> bool:
    try:
        inspect.signature(evaluate).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _signature(value: Any) -> object:
    kind = type(value)
    if issubclass(kind, Varying):
        return value.signature()
    if kind in ARRAY_TYPES:
        return kind, value.dtype, value.shape
    if issubclass(kind, (list, tuple)):
        return kind, *map(_signature, value)
    return kind, value


def _agrees(original: Any, arguments: Any, options: dict[str, Any], result: Varying) -> bool:
    samples = map(sample_of, arguments)
    named = {name: sample_of(value) for name, value in options.items()}
    with np.errstate(all="raise"):
        expected = by_library(original, *samples, **named)
    expected = np.asarray(expected) if type(expected) is np.memmap else expected
    return same(result.sample(0), expected, strides=False)


_CHECK = FirstUseCheck("an operation on one sample", _agrees)


def apply(operation: Operation, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Returns the operation's result for all samples, or raises `Declined`."""
    name, condition, evaluate, original = operation
    if not _accepts(evaluate, len(arguments), *options):
        raise NotListed(f"{_described(name)} is not evaluated with these arguments")
    try:
        if name == "torch.tensor" and is_plain([*arguments, *options.values()]):
            return _constant_tensor(*arguments, **options)
        result = evaluate(*arguments, **options)
    except Unmet:
        raise Declined(f"{_described(name)} is exact for a batch only if {condition}") from None
    if original is not None and type(result) in (Rows, Ragged):
        is_index = type(result) is Rows and result.bound  # Python's arithmetic does not change.
        if not is_index or result.kind != "number":
            given = map(_signature, (*arguments, *options.values()))
            key = name, torch.get_default_dtype(), *options, *given
            if not (
                _CHECK.answers.get(key) or _CHECK.passes(key, original, arguments, options, result)
            ):
                raise Declined(f"{_described(name)} fails on these types, or differs from ours")
    return result


def _constant_tensor(data: Any, *, dtype: Any = None) -> torch.Tensor:
    return attempt(torch.tensor, sample_of(data), dtype=dtype)


def _described(name: str) -> str:
    if name.endswith("[]"):
        return "indexing"
    if ":" in name:
        return f".{name.partition(':')[2]}()"
    return name.removeprefix("builtins.") if "." in name else f"the operation '{name}'"
