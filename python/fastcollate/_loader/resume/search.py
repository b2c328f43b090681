"""Finds the random number generators that an object holds, at any depth.

It reads attributes, items, closures and class attributes, and runs none of the user's code.
"""

import contextlib
import functools
import itertools
import logging
import random
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..._readers.leaves import HasReaders
from .random_states import KINDS, Path

Members = dict[Any, object]
_PlacesOf = Callable[[type], tuple[list[str], Members]]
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
_SCALARS = frozenset(map(id, (type(None), bool, int, float, str, bytes, range)))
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
_ATTEMPTS = 8
_MOST_BARREN = 1000


Namespaces = list[tuple[dict[str, object], set[str]]]  # modules' globals, and names in each
_class_facts = weakref.WeakKeyDictionary[type, tuple[list[str], list[str], Namespaces]]()


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return set(code.co_names).union(*map(_names_in, inner))


def _globals_named_by(functions: list[types.FunctionType]) -> Namespaces:
    """Returns the names that the functions use, and the helpers in their own modules too."""
    found: dict[int, tuple[dict[str, object], set[str]]] = {}
    while functions:
        function = functions.pop()
        space, names = found.setdefault(id(function.__globals__), (function.__globals__, set()))
        for name in _names_in(function.__code__) - names:
            names.add(name)
            helper = space.get(name)
            if type(helper) is types.FunctionType and helper.__globals__ is space:
                functions.append(helper)
    return list(found.values())


def _generators_in(namespaces: Namespaces) -> Members:
    named = ((n, space.get(n)) for space, names in namespaces for n in sorted(names & space.keys()))
    return {name: value for name, value in named if _is_generator(value)}


def _class_places(kind: type) -> tuple[list[str], Members]:
    """Returns a class's slots, and the generators that it and its methods share now."""
    if kind not in _class_facts:
        members = [(n, each) for base in kind.__mro__[:-1] for n, each in vars(base).copy().items()]
        slots = [
            name
            for name, each in members
            if type(each) is types.MemberDescriptorType and not name.startswith("__")
            if "__slots__" in vars(each.__objclass__)
        ]
        values = [name for name, each in members if each is None or _is_generator(each)]
        methods = [each for _, each in members if type(each) is types.FunctionType]
        _class_facts[kind] = slots, values, _globals_named_by(methods)
    slots, values, namespaces = _class_facts[kind]
    shared = ((name, vars(base).get(name)) for base in kind.__mro__[-2::-1] for name in values)
    return slots, _generators_in(namespaces) | {
        n: each for n, each in shared if _is_generator(each)
    }


def _is_generator(value: object) -> bool:
    return issubclass(type(value), KINDS)


def attributes_of(owner: object) -> Members:
    """Returns a copy of the instance's own attributes, without calling its ``__getattr__``."""
    try:
        return dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return {}


def _attributes(owner: object, places_of: _PlacesOf) -> Members:
    kind: type = type(owner)
    found = attributes_of(owner)
    if kind in TORCH_SAMPLERS:
        return {name: found[name] for name in ("sampler", "generator") if name in found}
    slots, shared = places_of(kind)
    for name in slots:
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(owner, name)
    for key, generator in shared.items():
        found.setdefault(key, generator)
    return found


def _captured_by(function: types.FunctionType) -> Members:
    found: Members = dict(enumerate(function.__defaults__ or ()))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    return found | _generators_in(_globals_named_by([function]))


def _container_type(kind: type) -> Any:
    """Returns the built-in container that this class is or derives from, or None."""
    return next((base for base in (dict, list, tuple, deque) if issubclass(kind, base)), None)


def _items_of(container: Any, base: Any, most: int | None) -> Members:
    """Returns the container's first items, or nothing if another thread keeps changing it."""
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(RuntimeError):  # Collecting garbage can let that thread run.
            if base is not dict:
                return dict(enumerate(itertools.islice(base.__iter__(container), most)))
            pairs = enumerate(list(itertools.islice(dict.items(container), most)))
            return {key if type(key) in (str, int) else f"#{at}": item for at, (key, item) in pairs}
    return {}


def _members_of(owner: Any, places_of: _PlacesOf, most: int | None = None) -> Members:
    """Returns what the object refers to directly, with the first `most` of a container's items."""
    if issubclass(type(owner), HasReaders):  # A proxy's class lacks the original's generators.
        owner = owner.__readers__.dataset
    kind = type(owner)
    if kind is types.FunctionType:
        return _captured_by(owner)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return {"__self__": owner.__self__}
    if kind is functools.partial:
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if (base := _container_type(kind)) is None:
        return _attributes(owner, places_of)
    items = _items_of(owner, base, most)
    return items if kind is base else items | _attributes(owner, places_of)


class Search:
    """Holds every generator that the searched objects lead to, under the first path that does.

    Args:
        visit: Is called with each other object on the way.
    """

    def __init__(self, visit: Callable[[object], None] | None = None) -> None:
        self.generators: dict[Path, object] = {}
        self._visit, self._places_of = visit, functools.cache(_class_places)
        bound = random.getstate, np.random.get_state
        global_ones = torch.default_generator, *(getattr(each, "__self__", None) for each in bound)
        self._leads_to_one: dict[int, bool] = dict.fromkeys(map(id, global_ones), False)

    def add(self, value: Any, path: Path) -> bool:
        """Searches the value, and returns whether it is or holds a generator."""
        kind = type(value)
        if id(kind) in _SCALARS or issubclass(kind, _OPAQUE) or len(path) > _DEEPEST:
            return False
        if not isinstance(kind, Hashable):  # Its metaclass has ``__eq__``, so no cache takes it.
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
            members = _members_of(value, self._places_of, _SAMPLED)
            one_of_each = {id(type(member)): key for key, member in reversed(members.items())}
            if not any(self.add(members[key], (*path, key)) for key in one_of_each.values()):
                return False
        elif kind is base and not length:
            return False
        barren = 0  # the items since one had a new generator: samples may all share one
        for key, member in _members_of(value, self._places_of).items():
            if id(type(member)) not in _SCALARS:
                count = len(self.generators)
                found |= self.add(member, (*path, key))
                barren = barren + 1 if len(self.generators) == count else 0
                if barren > _MOST_BARREN and length > _MOST_BARREN:
                    break
        self._leads_to_one[id(value)] = found
        return found


class Lookup:
    """Follows paths that a `Search` has given, in this or in another process."""

    def __init__(self, roots: Members) -> None:
        self._members: dict[Path, Members] = {(): roots}
        self._places_of = functools.cache(_class_places)

    def __call__(self, path: Path) -> object:
        """Returns the object at the path, or `MISSING`."""
        if (above := path[:-1]) not in self._members:
            owner = self(above)
            self._members[above] = {} if owner is MISSING else _members_of(owner, self._places_of)
        return self._members[above].get(path[-1], MISSING)
