"""What the loader's process knows of each worker that reads the dataset."""

import copy
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._compat.loaders import pin_batch
from .objects import Frozen
from .random_states import Name, States

State = dict[str, Any]  # a part of a loader's state


class Snapshot(NamedTuple):
    """A worker's dataset at one moment. Nothing changes its dicts."""

    random: States = {}  # noqa: RUF012  In a message, only the variables that have changed.
    objects: Frozen = Frozen()  # the states of the dataset and of its iterator
    # The other fields are for streams.
    at: int = 0  # the batches that had been read in this epoch
    ended: bool = False
    reading: States = {}  # noqa: RUF012  The variables before the epoch's first read.
    after_first: Frozen = Frozen()  # the objects' states after that read

    def for_next_epoch(self) -> "Snapshot":
        """Returns what the dataset takes into the next epoch, if this one stops here."""
        objects = self.objects if self.objects.failure else self.objects.first_only()
        return Snapshot(self.random, objects)

    def to_state(self) -> State:
        frozen = {"objects": self.objects.states(), "after_first": self.after_first.states()}
        return self._asdict() | frozen

    @classmethod
    def from_state(cls, state: State) -> "Snapshot":
        frozen: State = {key: Frozen.holding(state[key]) for key in ("objects", "after_first")}
        return cls(**state | frozen)


class Marked:
    """A worker's result, with the snapshots that it has taken since its last such result."""

    def __init__(self, result: object, snapshots: list[Snapshot]) -> None:
        self.result, self.snapshots = result, snapshots

    def pin_memory(self) -> "Marked":
        """Torch's pin thread calls this."""
        self.result = pin_batch(self.result)
        return self


def can_be_saved(indices: object) -> bool:
    """Returns whether a task's indices are numbers or strings, going by the first."""
    if type(indices) is list and indices:
        indices = indices[0]
    return type(indices) in (int, str) or isinstance(
        indices, (np.ndarray, np.integer, torch.Tensor)
    )


def _plain(indices: object) -> object:
    if type(indices) is list:
        return list(map(_plain, indices))
    is_array = isinstance(indices, (np.ndarray, np.generic, torch.Tensor))
    return indices.tolist() if is_array else indices  # type: ignore[attr-defined]


class WorkerRecord:
    """The loader's account of one worker, as of the last batch that the loop had from it.

    A map-style dataset gets back there from `snapshot`, by loading the tasks in `since` again. A
    stream does so from `snapshot` or from `opening`, by reading until it has given `taken` batches.
    """

    def __init__(self, is_stream: bool) -> None:
        self.is_stream = is_stream
        self.opening = self.snapshot = Snapshot()
        self.taken = 0
        self.since: list[object] = []
        self.sent: deque[object] = deque()  # the tasks whose results the loop has yet to get
        self.abandoned = False  # whether a stream starts a new epoch once it has got there
        self.unknown: list[Name] = []  # generators whose states only another rank has saved

    def note(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            self.snapshot = snapshot._replace(random=self.snapshot.random | snapshot.random)
            self.since = []
            if self.is_stream and not (snapshot.at or snapshot.ended):
                self.opening = self.snapshot
        if snapshots and self.abandoned:
            self.abandoned, self.taken = False, 0

    def receive(self, result: object) -> object:
        """Accounts for the oldest task that was sent. Returns its result without the snapshots."""
        task = self.sent.popleft() if self.sent else None
        if type(result) is Marked:
            self.note(result.snapshots)
            return result.result
        if not self.is_stream:
            self.since.append(task)
        return result

    def restart(self) -> None:
        """Begins the next epoch. The worker still does the tasks that it has been sent."""
        if not self.is_stream:
            self.since += filter(can_be_saved, self.sent)
        elif self.snapshot.ended or not (self.taken or self.sent):
            self.opening = self.snapshot = self.snapshot.for_next_epoch()
            self.taken = 0
        elif not self.abandoned:
            self.taken, self.abandoned = self.taken + len(self.sent), True
        self.sent.clear()

    def can_reach_its_last_read(self) -> bool:
        """Returns whether a stream that is left now gets there cheaply from what is known here.

        That is better than its state from then, which it might take for a place to go on from.
        """
        return bool(self.snapshot.at and self.sent and not self.abandoned)

    def copy(self) -> "WorkerRecord":
        duplicate = copy.copy(self)
        duplicate.since, duplicate.sent = self.since.copy(), self.sent.copy()
        return duplicate

    def to_state(self) -> State:
        return {
            "snapshot": self.snapshot.to_state(),
            "opening": None if self.opening is self.snapshot else self.opening.to_state(),
            "taken": self.taken,
            "since": _plain(self.since),
            "abandoned": self.abandoned,
            "unknown": self.unknown,
        }

    @classmethod
    def from_state(cls, state: State, is_stream: bool) -> "WorkerRecord":
        reader = cls(is_stream)
        reader.opening = reader.snapshot = Snapshot.from_state(state["snapshot"])
        if state["opening"] is not None:
            reader.opening = Snapshot.from_state(state["opening"])
        reader.taken, reader.since = state["taken"], list(state["since"])
        reader.abandoned, reader.unknown = state["abandoned"], state["unknown"]
        return reader
