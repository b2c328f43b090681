"""Saves and loads the states of the user's objects that have ``state_dict``."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
from torch import nn

from ..._batch.comparing import same
from ..._errors import UnsupportedError

_DEEPEST = 16  # A mock makes up another ``sampler`` whenever it is asked for one.


def nested_samplers(sampler: object) -> list[Any]:
    """Returns the sampler and those that it wraps, from the outside in."""
    found: list[object] = []
    for _ in range(_DEEPEST):
        if sampler is None or any(sampler is each for each in found):
            break
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def is_stateful(value: object) -> bool:
    """Returns whether the object saves its own place in the data. A module's weights are none."""
    saves = getattr(value, "state_dict", None)
    if saves is None or getattr(saves, "__func__", None) is nn.Module.state_dict:
        return False
    return hasattr(value, "load_state_dict")


class Frozen(NamedTuple):
    """The states of some objects, pickled so that they no longer change."""

    pickled: bytes = b""
    failure: str = ""  # It is raised only when the states are asked for.

    @classmethod
    def of(cls, *objects: Any) -> "Frozen":
        """Takes the objects' states now. An object that has none gets None."""
        if not any(map(is_stateful, objects)):
            return cls()
        try:
            return cls.holding([o.state_dict() if is_stateful(o) else None for o in objects])
        except Exception as error:
            return cls(failure=f"{type(objects[0]).__name__}.state_dict failed: {error!r}")

    @classmethod
    def holding(cls, states: Sequence[object]) -> "Frozen":
        return cls(cloudpickle.dumps(list(states))) if states else cls()

    def states(self) -> list[Any]:
        """Returns a new copy of the states."""
        if self.failure:
            raise UnsupportedError(f"the loader has no state, because {self.failure}")
        return cloudpickle.loads(self.pickled) if self.pickled else []

    def state(self, position: int) -> object:
        """Returns a new copy of one object's state, or None."""
        states = self.states()
        return states[position] if position < len(states) else None

    def first_only(self) -> "Frozen":
        """Returns the first object's state alone, or nothing if taking the states has failed."""
        return Frozen.holding(self.states()[:1]) if self.pickled else Frozen()

    def is_like(self, other: "Frozen") -> bool:
        """Returns whether both hold states, and equal ones."""
        if not (self.pickled and other.pickled):
            return False
        return self.pickled == other.pickled or same(self.states(), other.states())


def load_into(target: Any, state: object) -> None:
    """Loads the state, if there is one and the target takes one."""
    if state is not None and is_stateful(target):
        target.load_state_dict(state)


class Placed:
    """Loads the state of an object that is about to be iterated.

    Most take it before ``__iter__``. One that rewinds or opens its file there needs it afterwards,
    so call `iterated` too.
    """

    def __init__(self, owner: object, state: object) -> None:
        self._owner = owner
        self._saved = Frozen.holding([state] if state is not None and is_stateful(owner) else [])
        self._loaded = self._load()
        self._shows_state = self._is_in_place()

    def _load(self) -> bool:
        try:
            load_into(self._owner, self._saved.state(0))
        except AttributeError:  # It has no file to seek in yet.
            return False
        return True

    def _is_in_place(self) -> bool:
        return bool(self._saved.pickled) and self._saved.is_like(Frozen.of(self._owner))

    def iterated(self, iterator: object) -> bool:
        """Loads the state again if ``__iter__`` has undone it. Returns whether it is loaded."""
        may_rewind = self._shows_state or iterator is self._owner
        if self._loaded and (not may_rewind or self._is_in_place()):
            return True
        return self._load()


class Budget:
    """Keeps snapshots to a hundredth of the time, after the first few."""

    FREE_SNAPSHOTS = 16
    FREE_SECONDS = 0.02

    def __init__(self) -> None:
        self._next = self._started = self._seconds = 0.0
        self._snapshots = 0

    def allows_one(self) -> bool:
        """Returns whether to take a snapshot now. If so, call `charge` once it has been taken."""
        self._started = time.perf_counter()
        return self._started >= self._next

    def charge(self) -> None:
        cost = time.perf_counter() - self._started
        self._snapshots, self._seconds = self._snapshots + 1, self._seconds + cost
        if self._snapshots > self.FREE_SNAPSHOTS or self._seconds > self.FREE_SECONDS:
            self._next = self._started + 100 * cost
