"""Finds the random number generators that an object holds, at any depth.

It reads attributes, items, closures and class attributes, and runs none of the user's code.
"""

import contextlib
import functools
import itertools
import logging
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .random_states import KINDS, Path

Members = dict[Any, object]
MISSING = object()

# These draw from torch's generators alone, and only in their own `sampler` and `generator`.
TORCH_SAMPLERS = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, range})
_OPAQUE = (
    type,
    types.ModuleType,
    torch.Tensor,
    np.ndarray,
    np.generic,
    data.DataLoader,
    logging.Logger,
)
_DEEPEST = 40
_SHORT = 32  # A longer container may be the samples, so it is searched only if a few items pay.
_SAMPLED = 256


def _globals_read_by(function: types.FunctionType) -> Iterator[tuple[dict[str, object], str]]:
    return ((function.__globals__, name) for name in function.__code__.co_names)


@functools.lru_cache(512)
def _class_places(kind: type) -> tuple[list[str], list[tuple[Any, str]]]:
    """Returns a class's slots, and where it and its methods keep generators for all instances."""
    slots: list[str] = []
    places: list[tuple[Any, str]] = []
    for base in kind.__mro__[-2::-1]:
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType and not name.startswith("__"):
                slots += [name] if "__slots__" in vars(base) else []
            elif type(member) is types.FunctionType:
                places += _globals_read_by(member)
            else:
                places.append((vars(base), name))
    return slots, [(space, name) for space, name in places if _is_generator(space.get(name))]


def _is_generator(value: object) -> bool:
    return issubclass(type(value), KINDS)


def attributes_of(owner: object) -> Members:
    """Returns a copy of the instance's own attributes, without calling its ``__getattr__``."""
    try:
        return dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return {}


def _attributes(owner: object) -> Members:
    kind: type = type(owner)
    found = attributes_of(owner)
    if kind in TORCH_SAMPLERS:
        return {name: found[name] for name in ("sampler", "generator") if name in found}
    slots, places = _class_places(kind)
    for name in slots:
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(owner, name)
    for space, name in places:
        found.setdefault(name, space.get(name))
    return found


def _captured_by(function: types.FunctionType) -> Members:
    found: Members = dict(enumerate(function.__defaults__ or ()))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    read = ((name, space.get(name)) for space, name in _globals_read_by(function))
    return found | {name: value for name, value in read if _is_generator(value)}


def _container_type(kind: type) -> Any:
    """Returns the built-in container that this class is or derives from, or None."""
    return next((base for base in (dict, list, tuple, deque) if issubclass(kind, base)), None)


def members_of(owner: Any, most: int | None = None) -> Members:
    """Returns what the object refers to directly, with the first `most` of a container's items."""
    kind = type(owner)
    if kind is types.FunctionType:
        return _captured_by(owner)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return {"__self__": owner.__self__}
    if kind is functools.partial:
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if (base := _container_type(kind)) is None:
        return _attributes(owner)
    items: Members
    if base is dict:
        pairs = enumerate(list(itertools.islice(dict.items(owner), most)))
        items = {key if type(key) in (str, int) else f"#{at}": item for at, (key, item) in pairs}
    else:
        items = dict(enumerate(itertools.islice(base.__iter__(owner), most)))
    return items if kind is base else items | _attributes(owner)


class Search:
    """Holds every generator that the searched objects lead to, under the first path that does.

    Args:
        visit: Is called with each other object on the way.
    """

    def __init__(self, visit: Callable[[object], None] | None = None) -> None:
        self.generators: dict[Path, object] = {}
        self._visit = visit
        bound = random.getstate, np.random.get_state
        global_ones = torch.default_generator, *(getattr(each, "__self__", None) for each in bound)
        self._leads_to_one: dict[int, bool] = dict.fromkeys(map(id, global_ones), False)

    def add(self, value: Any, path: Path) -> bool:
        """Searches the value, and returns whether it is or holds a generator."""
        kind = type(value)
        if kind in _SCALARS or issubclass(kind, _OPAQUE) or len(path) > _DEEPEST:
            return False
        if (known := self._leads_to_one.get(id(value))) is not None:
            return known
        found = self._leads_to_one[id(value)] = _is_generator(value)
        if found:
            self.generators[path] = value
            return True
        base = _container_type(kind)
        length = 0 if base is None else base.__len__(value)
        if base is None and self._visit:
            self._visit(value)
        if length > _SHORT:
            members = members_of(value, _SAMPLED)
            one_of_each = {type(member): key for key, member in reversed(members.items())}
            if not any(self.add(members[key], (*path, key)) for key in one_of_each.values()):
                return False
        elif kind is base and not length:
            return False
        for key, member in members_of(value).items():
            found |= type(member) not in _SCALARS and self.add(member, (*path, key))
        self._leads_to_one[id(value)] = found
        return found


class Lookup:
    """Follows paths that a `Search` has given, in this or in another process."""

    def __init__(self, roots: Members) -> None:
        self._members: dict[Path, Members] = {(): roots}

    def __call__(self, path: Path) -> object:
        """Returns the object at the path, or `MISSING`."""
        if (above := path[:-1]) not in self._members:
            owner = self(above)
            self._members[above] = {} if owner is MISSING else members_of(owner)
        return self._members[above].get(path[-1], MISSING)
