"""Copies any batch into plain data, which can leave its process and be compared.

A batch itself may not pickle, its class may come back as another, and its ``==`` may raise.
"""

import contextlib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .._tree import Path

_SCALARS = bool, int, float, complex, str, bytes, type(None)


class Snapshot(NamedTuple):
    """A value as it was when it was loaded."""

    traits: list[str]  # in words: a scalar's value, or else the type, dtype, shape and so on
    fields: dict[Any, "Snapshot"]
    array: Any = None  # a copy of a dense tensor or of an ndarray


class Difference(NamedTuple):
    path: Path
    row: int | None
    ours: str
    theirs: str


def _fields_of(value: Any) -> Iterable[tuple[object, object]]:
    """Returns the named or numbered parts of anything but a scalar or a dense array."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return enumerate(value.unbind())
        entries = value.to_sparse().coalesce()
        return ("indices", entries.indices()), ("values", entries.values())
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple, np.ndarray)):
        return enumerate(value.flat if isinstance(value, np.ndarray) else value)
    if hasattr(value, "__dict__") and not type(value).__module__.startswith("PIL."):
        # A graph's private attributes are no part of its value.
        fields = value.to_dict() if hasattr(type(value), "to_dict") else vars(value)
        return _fields_of(fields)
    with contextlib.suppress(Exception):  # A generator, for one, cannot be looked into.
        _, arguments, *rest = value.__reduce_ex__(4)
        return enumerate([arguments, *rest[:1], *(list(each or ()) for each in rest[1:3])])
    return ()


def snapshot_of(value: Any, seen: dict[int, object] | None = None) -> Snapshot:
    """Returns a copy of the value. `seen` has the objects that are not to be entered again."""
    seen, kind = {} if seen is None else seen, type(value)
    if kind in _SCALARS or isinstance(value, np.generic):
        return Snapshot([repr(value)], {})
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return Snapshot([getattr(value, "__name__", "a function")], {})
    traits = [f"a {kind.__module__}.{kind.__qualname__}"]
    is_tensor = isinstance(value, torch.Tensor)
    if isinstance(value, np.ndarray) or (is_tensor and not value.is_nested):
        traits += f"the dtype {value.dtype}", f"the shape {value.shape}"
        if not is_tensor and not value.dtype.hasobject:
            return Snapshot(traits, {}, np.array(value))
        if is_tensor and value.layout is torch.strided:
            copy = None if value.is_meta else value.detach().as_subclass(torch.Tensor).clone()
            return Snapshot([*traits, f"the stride {value.stride()}"], {}, copy)
    if id(value) in seen:
        return Snapshot(traits, {})
    seen[id(value)] = value
    fields = {
        key if type(key) in _SCALARS else repr(key): snapshot_of(each, seen)
        for key, each in _fields_of(value)
    }
    if isinstance(value, (Mapping, list, tuple, np.ndarray, torch.Tensor)):
        del seen[id(value)]  # One way may repeat a container where the other has copies of it.
    return Snapshot([*traits, f"the fields {list(fields)}"], fields)


def _array_difference(ours: Any, theirs: Any, path: Path) -> Difference | None:
    differs = np.asarray((ours != theirs) & ((ours == ours) | (theirs == theirs)))
    if not differs.any():
        return None
    at = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
    values = (
        f"{np.asarray(each[at].tolist()).tolist()!r} at {list(at)}" for each in (ours, theirs)
    )
    return Difference(path, at[0] if at else None, *values)


def difference_between(ours: Snapshot, theirs: Snapshot, path: Path = ()) -> Difference | None:
    """Returns where two values first differ, in their types, keys, strides or contents."""
    if ours.traits != theirs.traits:
        pairs = (pair for pair in zip(ours.traits, theirs.traits, strict=False) if len({*pair}) > 1)
        left, right = next(pairs, (ours.traits[-1], theirs.traits[-1]))
        row = path[-1] if len(theirs.traits) == 1 and path and type(path[-1]) is int else None
        return Difference(path, row, left[:200], right[:200])
    if ours.array is not None and theirs.array is not None:
        return _array_difference(ours.array, theirs.array, path)
    members = zip(ours.fields.items(), theirs.fields.values(), strict=True)
    found = (difference_between(left, right, (*path, key)) for (key, left), right in members)
    return next(filter(None, found), None)
