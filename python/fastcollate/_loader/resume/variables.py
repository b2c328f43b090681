"""The values that decide a loader's batches, and that loading changes.

These are the global random number generators, those that the user's objects hold, and the counters
of samplers and streams. In `States`, a counter is an integer and a generator's state is not.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from ..._collate.stand_in import StandIn, state_of
from . import random_states
from .objects import is_stateful, nested_samplers
from .random_states import GLOBAL, KINDS, Name, Path, States
from .search import MISSING, TORCH_SAMPLERS, Lookup, Members, Search, attributes_of

ORDER_ROOTS = "generator", "sampler"
DATA_ROOTS = "dataset", "collate_fn"


def is_counter(state: object) -> bool:
    """Returns whether an entry of `States` is a counter's value."""
    return type(state) is int


class Counters:
    """Tells which integer attributes of one object count its epochs or its calls.

    Its ``epoch`` does. So does any other integer that has grown since this was made, provided that
    the object has replaced nothing else: `loaded_shard` is no use without the shard.
    """

    def __init__(self, owner: object) -> None:
        self._first = {name: _identity(each) for name, each in attributes_of(owner).items()}
        self.initial: dict[str, int] = {}  # the first value of each that is known to be a counter

    def add(self, owner: object, name: str) -> None:
        """Follows this attribute from now on, if it began as a count."""
        first = self._first.get(name, getattr(type(owner), name, None))
        if type(first) is int and (first >= 0 or name.lstrip("_") == "epoch"):
            self.initial[name] = first

    def read(self, owner: object, finds_more: bool) -> dict[str, int]:
        """Returns the counters' values. Without `finds_more`, only ``epoch`` is one."""
        attributes = attributes_of(owner)
        if finds_more:
            moved = [n for n, each in attributes.items() if self._first.get(n) != _identity(each)]
            if all(isinstance(attributes[name], (int, *KINDS)) for name in moved):
                for name in moved:
                    self.add(owner, name)
        names = {*self.initial, "_epoch"} & attributes.keys()
        found = {name: attributes[name] for name in sorted(names)}
        # In a worker, a property may read shared memory that the loader's process sets.
        if "epoch" in attributes or (hasattr(type(owner), "epoch") and not get_worker_info()):
            with contextlib.suppress(Exception):  # Torch would not have run this property.
                found["epoch"] = owner.epoch  # type: ignore[attr-defined]
        return {name: value for name, value in found.items() if type(value) is int}


def _identity(value: object) -> object:
    return value if value is None or type(value) is int else (id(value),)


def _set_counter(owner: Any, name: str, value: int) -> None:
    if type(current := getattr(owner, name, value)) is not int or current == value:
        return
    if name == "epoch" and hasattr(owner, "set_epoch"):
        owner.set_epoch(value)
    if getattr(owner, name) != value:
        with contextlib.suppress(AttributeError):  # a read-only property
            setattr(owner, name, value)


class Variables:
    """Captures and restores the variables of a loader's parts.

    Args:
        counters: What is known of each object's counters. It is added to, so a loader passes the
            same dict for every epoch.
        **roots: The parts, under the names in `ORDER_ROOTS` and `DATA_ROOTS`.
    """

    def __init__(self, counters: dict[Path, Counters], **roots: object) -> None:
        self.roots: Members = {
            name: state_of(root)["original"] if isinstance(root, StandIn) else root
            for name, root in roots.items()
        }
        self._counters = counters
        self._counting = _samplers_from(roots.get("sampler"), ("sampler",))
        for path, sampler in list(self._counting.items()):  # as Accelerate's shards wrap one
            inner = attributes_of(sampler).get("batch_sampler")
            if not (is_stateful(sampler) or any(inner is each for each in self._counting.values())):
                self._counting |= _samplers_from(inner, (*path, "batch_sampler"))
        if not isinstance(dataset := roots.get("dataset"), (IterDataPipe, type(None))):
            self._counting["dataset",] = dataset
            self._counting |= _wrapped_streams(dataset, ("dataset",), {id(dataset)})
        for path, owner in self._counting.items():
            if path not in counters:
                counters[path] = Counters(owner)

    def generators(
        self, roots: Collection[str] = (*ORDER_ROOTS, *DATA_ROOTS)
    ) -> dict[Name, object]:
        """Returns the generators that those parts hold now. The global ones are not among them."""
        search = Search()
        for name in roots:
            search.add(self.roots.get(name), (name,))
        # Reading a device's generator is a call to the device, which a worker must not make.
        return {
            path: generator
            for path, generator in search.generators.items()
            if path[0] in ORDER_ROOTS
            or not isinstance(generator, torch.Generator)
            or generator.device.type == "cpu"
        }

    def capture(
        self, generators: dict[Name, object] | None = None, roots: Collection[str] | None = None
    ) -> States:
        """Returns the states of those generators and the counters of those parts, or else all."""
        states = random_states.capture(
            GLOBAL | self.generators() if generators is None else generators
        )
        for path, owner in self._counting.items():
            if roots is None or path[0] in roots:
                counts = self._counters[path].read(owner, _may_count(path, owner))
                states |= {(*path, name): value for name, value in counts.items()}
        return states

    def restore(self, states: States) -> None:
        """Sets those variables. One that has no place among these parts is left out."""
        for name, state in states.items():  # first, since ``set_epoch`` may seed a generator
            if is_counter(state) and isinstance(name, tuple) and name[:-1] in self._counting:
                owner, attribute = self._counting[name[:-1]], str(name[-1])
                self._counters[name[:-1]].add(owner, attribute)
                _set_counter(owner, attribute, state)
        find = Lookup(self.roots)
        for name, state in states.items():
            if state is None or is_counter(state):
                continue
            generator = GLOBAL[name] if isinstance(name, str) else find(name)
            if isinstance(name, str) or isinstance(generator, KINDS):
                random_states.set_state(generator, state)
            elif name[1:] and (generator is None or generator is MISSING):
                _give_generator(find(name[:-1]), name[-1], state)

    def rewind(self, states: States, roots: Collection[str] | None = None) -> None:
        """As `restore`, and gives those parts' other counters their first values back."""
        initial: States = {
            (*path, name): value
            for path in self._counting
            if roots is None or path[0] in roots
            for name, value in self._counters[path].initial.items()
            if name != "epoch"
        }
        self.restore(initial | states)

    @contextlib.contextmanager
    def preserved(self, generators: dict[Name, object] | None = None) -> Iterator[States]:
        """Restores, at the end of the block, what is then left in the states that it yields."""
        states = self.capture() if generators is None else random_states.capture(generators)
        try:
            yield states
        finally:
            self.restore(states)

    def awaken_dataset(self, states: States) -> None:
        """Has a dataset that makes or seeds its generators on first use do so now.

        It would otherwise overwrite the states that are about to be restored.
        """
        dataset: Any = self.roots["dataset"]
        held = (name for name, state in states.items() if not is_counter(state))
        paths = [name for name in held if isinstance(name, tuple) and name[0] == "dataset"]
        if not paths or isinstance(dataset, IterableDataset):
            return
        find = Lookup(self.roots)
        if get_worker_info() or not all(isinstance(find(path), KINDS) for path in paths):
            with self.preserved(GLOBAL), contextlib.suppress(Exception):  # 0 may be no index
                dataset[0]


def _samplers_from(outermost: object, path: Path) -> dict[Path, object]:
    """Returns the sampler at that path and those that it wraps, each under its own path."""
    return {path + ("sampler",) * n: each for n, each in enumerate(nested_samplers(outermost))}


def _wrapped_streams(stream: object, path: Path, seen: set[int]) -> dict[Path, object]:
    """Returns the streams inside one that does not save them itself, such as a ``ChainDataset``."""
    found: dict[Path, object] = {}
    if not isinstance(stream, IterableDataset) or is_stateful(stream):
        return found
    for name, value in attributes_of(stream).items():
        members: dict[Path, object] = {(*path, name): value}
        if (type(value) is list or type(value) is tuple) and any(map(_is_plain_stream, value[:1])):
            members = {(*path, name, at): each for at, each in enumerate(value)}
        for place, member in members.items():
            if _is_plain_stream(member) and id(member) not in seen:
                seen.add(id(member))
                found |= {place: member} | _wrapped_streams(member, place, seen)
    return found


def _is_plain_stream(value: object) -> bool:
    bases = type(value).__mro__
    return IterableDataset in bases and IterDataPipe not in bases


def _may_count(path: Path, owner: object) -> bool:
    """An object with a ``state_dict`` saves its own counters, and torch's samplers have none."""
    iterates = path[0] == "sampler" or isinstance(owner, IterableDataset)
    return iterates and type(owner) not in TORCH_SAMPLERS and not is_stateful(owner)


def _give_generator(owner: object, key: str | int, state: object) -> None:
    """Makes a generator that its owner would have made on first use."""
    if type(owner) is dict:
        owner[key] = random_states.new_generator(state)
    elif isinstance(key, str) and hasattr(owner, "__dict__"):
        vars(owner)[key] = random_states.new_generator(state)
