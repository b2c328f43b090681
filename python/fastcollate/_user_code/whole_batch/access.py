"""Finds the operation that a subscript, an attribute or a method of some value stands for."""

from typing import Any

import numpy as np
import torch

from ..._errors import Declined
from . import frames, objects
from .indexing import CONTAINER_TYPES
from .numbers import as_rows
from .operations import OPERATIONS, Operation, apply, require_unpatched
from .values import (
    ARRAY_TYPES,
    MADE_TYPES,
    NUMPY_DTYPES,
    PLAIN_TYPES,
    MadeDict,
    MadeList,
    NotListed,
    Objects,
    Rows,
    Varying,
    attempt,
    is_plain,
    require,
)

_SUBSCRIPTS: dict[type, Operation] = {
    **dict.fromkeys(ARRAY_TYPES, OPERATIONS["array[]"]),
    **dict.fromkeys((*CONTAINER_TYPES, Objects), OPERATIONS["container[]"]),
    Rows: OPERATIONS["rows[]"],
    frames.Indexer: OPERATIONS["indexer[]"],
    frames.Record: OPERATIONS["record[]"],
}
_H5PY_SUBSCRIPTS = {"Dataset": "hdf5[]", "Group": "group[]", "File": "group[]"}


def subscript(value: Any, key: Any) -> Any:
    """Returns ``value[key]``, or `ABSENT` if the value's class has code of its own for that."""
    kind = type(value)
    if (operation := _SUBSCRIPTS.get(kind)) is not None:
        if kind is torch.Tensor or kind is Rows:
            require_unpatched("__getitem__")
    elif kind in MADE_TYPES:
        require(type(key) in PLAIN_TYPES or (type(key) is slice and is_plain(key)))
        found = attempt(value.__getitem__, key)
        return kind(found) if type(key) is slice else found
    elif frames.is_pandas(value, "DataFrame", "Series"):
        operation = OPERATIONS["table[]"]
    elif name := _H5PY_SUBSCRIPTS.get(objects.h5py_class(value)):
        operation = OPERATIONS[name]
    elif type(key) is str and (entries := objects.entries_of(value)) is not None:
        operation, value = OPERATIONS["container[]"], entries
    else:
        return objects.ABSENT
    return apply(operation, (value, key), {})


def attribute(owner: Any, name: str) -> Any:
    """Returns ``owner.name``, or the `property` that would compute it."""
    kind = type(owner)
    if kind is Rows or kind is Objects:
        return _of_rows(as_rows(owner), name)
    if kind in ARRAY_TYPES:
        if name in ("shape", "ndim", "dtype"):
            return getattr(owner, name)
    elif kind.__name__ in ("DataFrame", "Series", "Record", "_Windows") and frames.is_tabular(
        owner
    ):
        if name == "values":
            return apply(OPERATIONS["values"], (owner,), {})
        return frames.attribute(owner, name)
    elif kind.__name__ == "BatchEncoding" and (entries := objects.entries_of(owner)) is not None:
        if name in entries and not hasattr(kind, name) and name not in vars(owner):
            return entries[name]
    elif name == "shape" and objects.h5py_class(owner) == "Dataset":
        return attempt(getattr, owner, name)
    elif kind is objects.Super or kind.__module__.rpartition(".")[0] != __package__:
        if (found := objects.attribute(owner, name)) is objects.ABSENT:
            raise Declined(f"there is no attribute {name}")
        return found
    raise NotListed(f".{name} is not evaluated for a whole batch")


def _of_rows(rows: Rows, name: str) -> Any:
    is_tensor = rows.kind == "tensor"
    if rows.kind == "number" or name not in ("shape", "ndim", "dtype", "T"):
        raise NotListed(f".{name} is not evaluated for a whole batch")
    if name == "T":
        return apply(OPERATIONS["T"], (rows,), {})
    if name == "dtype":
        return rows.dtype if is_tensor else NUMPY_DTYPES[rows.dtype]
    if name == "ndim":
        return len(rows.shape)
    return torch.Size(rows.shape) if is_tensor else rows.shape


def method(owner: Any, name: str) -> tuple[Operation, Any] | None:
    """Returns the operation and its first argument, or None for an object that we do not know."""
    kind = type(owner)
    if kind is Objects and type(owner.values[0]) not in (str, np.str_):
        if type(owner.values[0]) not in ARRAY_TYPES | PLAIN_TYPES:
            raise Declined(f"it calls .{name}() of each sample's {type(owner.values[0]).__name__}")
        owner, kind = as_rows(owner), Rows
    if kind is Rows:
        family = owner.kind
        if family == "tensor":
            require_unpatched(name)
    elif kind is Objects or kind is str:
        family = "str"
    elif kind is MadeList:
        family = "list"
    elif kind is MadeDict:
        family = "dict"
    elif kind is torch.Tensor and name == "size":
        family = "tensor"
    elif frames.is_tabular(owner):
        family = "record" if kind is frames.Record else "table"
    elif (entries := objects.entries_of(owner)) is not None:
        family, owner = "dict", entries
    elif issubclass(kind, Varying):
        family = ""
    else:
        return None
    if (operation := OPERATIONS.get(f"{family}:{name}")) is None:
        raise NotListed(f".{name}() is not evaluated for a whole batch")
    return operation, owner
