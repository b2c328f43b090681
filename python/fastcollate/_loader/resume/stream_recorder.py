"""Reads an iterable dataset, so that a later run can go on from the same item.

A stream that has no ``state_dict`` is read again from the epoch's opening. One that has is loaded
from its last snapshot, and read on from there. If that does not take, the opening serves again.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..._compat import streams
from ..._compat.fetching import Fetcher, has_ended, stream_of
from . import random_states
from .objects import Frozen, Placed, is_stateful, load_into
from .random_states import GLOBAL, Name, Path, States
from .readers import Marked, Snapshot, WorkerRecord
from .recorder import Recorder
from .search import Search
from .variables import DATA_ROOTS, Counters, is_counter

# Calls ``iter`` on the dataset. Returns torch's fetcher, and a function that reads one batch, given
# its number in the epoch and the sampler's placeholders for its items.
Opener = Callable[[], tuple[Fetcher, Callable[[int, object], object]]]


class StreamRecorder(Recorder):
    """Call `open` for each epoch, and then `read` for each batch.

    Args:
        may_be_spent: Whether the dataset has been given a state from the end of an epoch. Some
            streams take that for an order to skip every item of the next.
        read_by_loop: Whether the thread that iterates over the loader is the one that reads.
    """

    def __init__(
        self,
        dataset: object,
        collate_fn: object,
        resumed: list[WorkerRecord],
        counters: dict[Path, Counters] | None,
        may_be_spent: bool,
        read_by_loop: bool,
    ) -> None:
        super().__init__(dataset, collate_fn, resumed, counters)
        self._may_be_spent, self._read_by_loop = may_be_spent, read_by_loop
        self.reads, self.ended = 0, False
        self.stream: Any = None  # the dataset's iterator
        self._stateful_iterator: object = None
        self._has_place = False  # whether the stream can save its place within an epoch
        self._has_saved = False  # whether that has ever worked
        self._opening_is_new = False
        self._forgetful: list[object] = []  # streams that still hold a state which we have loaded

    def open(self, opener: Opener, indices: object = None) -> None:
        """Starts an epoch, at the saved place if this is the first of a resumed run."""
        self._opener, self._indices, start = opener, indices, self._begin()
        self.forget_loaded_states()
        if start is not None:
            borrows = not self._in_worker_process and (self._read_by_loop or start.taken)
            with self._variables.preserved(GLOBAL if borrows else {}) as loops:
                self._go_to(start, loops)
            if not start.abandoned:
                return
            self.forget_loaded_states()
        self._iterate_from(self._opening_now())

    def _opening_now(self) -> Snapshot:
        return Snapshot(self._variables.capture(), self._dataset_state())

    def _dataset_state(self) -> Frozen:
        return state_between_epochs(self._dataset)

    def _iterate_from(self, opening: Snapshot) -> None:
        self._opening, self._opening_is_new = opening, True
        self._fetcher, self._read_batch = self._opener()
        self.stream, self.reads, self.ended = stream_of(self._fetcher), 0, False
        has_own_state = self.stream is not self._dataset and is_stateful(self.stream)
        self._stateful_iterator = self.stream if has_own_state else None
        self._has_place = has_own_state or is_stateful(self._dataset)
        self._has_place &= streams.state_is_exact(self._dataset)
        self._loaded: Snapshot | None = None
        self._drawn_at_first: States = {}
        self._after_first = Frozen()
        self._is_first_read = True

    def _go_to(self, start: WorkerRecord, loops: States) -> None:
        """`loops`: the states of the global generators, if they are borrowed from the loop."""
        snapshot = start.snapshot
        if snapshot.ended:
            self._carry_over(snapshot)
            self.reads, self.ended = start.taken, True
        elif snapshot.at and self._load(start):
            self._read_up_to(start.taken)
        elif not start.taken:
            self._carry_over(start.opening, with_globals=self._in_worker_process or bool(loops))
            self._iterate_from(self._opening_now())
        else:
            self._warn_of_other_draws(self._read_again(start.opening, start.taken), start, loops)

    def _carry_over(self, snapshot: Snapshot, *, with_globals: bool = True) -> None:
        self._may_be_spent |= load_between_epochs(self._dataset, snapshot.objects.state(0))
        names = snapshot.random.keys() - (() if with_globals else GLOBAL)
        self._variables.rewind({name: snapshot.random[name] for name in names}, DATA_ROOTS)

    def _load(self, start: WorkerRecord) -> bool:
        """Opens the stream at the reader's snapshot. Returns whether the stream has taken it."""
        if not streams.state_is_exact(self._dataset):
            return False
        snapshot, self._may_be_spent = start.snapshot, False
        # A generator that only opened the epoch, as to shuffle it, may be needed for that again.
        self._variables.restore(snapshot.random | snapshot.reading)
        self._forgetful = _repeating_streams(self._dataset)
        placed = Placed(self._dataset, snapshot.objects.state(0))
        self._iterate_from(start.opening)
        if not placed.iterated(self.stream):
            return False
        load_into(self._stateful_iterator, snapshot.objects.state(1))
        drawn = {n: state for n, state in snapshot.random.items() if n not in snapshot.reading}
        self._variables.restore({n: state for n, state in drawn.items() if not is_counter(state)})
        self.reads, self._loaded, self._opening_is_new = snapshot.at, snapshot, False
        self._drawn_at_first = {name: snapshot.random[name] for name in snapshot.reading}
        self._after_first = snapshot.after_first
        return True

    def _read_again(self, opening: Snapshot, count: int) -> States:
        """Opens the stream as it was at the epoch's start, and reads so many batches.

        Returns the states that the global generators had after the first.
        """
        self.forget_loaded_states()
        self._carry_over(opening)
        self._iterate_from(self._opening_now())
        self._variables.restore(opening.reading)
        self._read_up_to(1)
        after_first = random_states.capture()
        self._read_up_to(count)
        return after_first

    def _warn_of_other_draws(self, after_first: States, start: WorkerRecord, loops: States) -> None:
        """Warns if reading again has drawn from a generator in another state than at first."""
        now = self._variables.capture()
        drawn = random_states.changed(now, self._opening.random)
        as_it_goes = random_states.changed({name: now[name] for name in GLOBAL}, after_first)
        # A thread reads ahead, so its states cannot show that the loop left a generator alone.
        shared = random_states.changed(as_it_goes, loops if self._read_by_loop else {})
        if any(name in drawn and self._has_drawn(name, now) for name in start.unknown):
            self._warn("draws at random, and the saved state is another rank's")
        elif loops and shared:
            names = " and ".join(map(str, shared))
            self._warn(f"draws from the global generator of {names} as it goes, as the loop may")

    def _has_drawn(self, name: Name, now: States) -> bool:
        """Returns whether the stream has drawn from a generator. Torch draws one seed itself."""
        if name != "torch" or not self._read_by_loop:
            return True
        random_states.set_state(generator := torch.Generator(), self._opening.random[name])
        torch.empty((), dtype=torch.int64).random_(generator=generator)
        return bool(now[name] != random_states.state_of(generator))

    def _warn(self, cause: str) -> None:
        warnings.warn(
            f"fastcollate: {type(self._dataset).__name__} {cause}. If those draws choose its "
            "items, some will now be repeated or skipped. Give it a seeded generator of its own.",
            stacklevel=2,
        )

    def _read_up_to(self, count: int) -> None:
        while self.reads < count and not self.ended:
            with contextlib.suppress(Exception):  # The loop has had this error already.
                self.read(self._indices)

    def read(self, indices: object = None) -> object:
        """Returns the next batch, or raises ``StopIteration``."""
        if self.ended:
            raise StopIteration
        if self._is_first_read:
            self._is_first_read, self._indices = False, indices
            return self._read_first() if self._loaded is None else self._read_on(self._loaded)
        try:
            return self._read_batch(self.reads, indices)
        except StopIteration:
            self.ended = True
            raise
        finally:
            self.reads += 1
            self.ended |= has_ended(self._fetcher)

    def _read_first(self) -> object:
        if self._read_by_loop:  # which may have drawn since the stream was opened
            reading = random_states.changed(random_states.capture(), self._opening.random)
            self._opening, self._opening_is_new = self._opening._replace(reading=reading), True
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        try:
            return self.read(self._indices)
        except StopIteration:
            if not may_be_spent:
                raise
            self._variables.rewind(self._opening.random, DATA_ROOTS)
            self._iterate_from(self._opening_now())
            return self.read(self._indices)
        finally:
            if self._has_place:
                now = random_states.capture(self._own_generators())
                self._drawn_at_first = random_states.changed(now, self._opening.random)
                self._after_first = Frozen(self._states().pickled)

    def _read_on(self, loaded: Snapshot) -> object:
        """Reads the first batch after a snapshot, and checks that the stream went on from there."""
        count, before = self.reads, random_states.capture()
        try:
            batch = self.read(self._indices)
        finally:
            self.forget_loaded_states()
            now = self._variables.capture()
            self._variables.restore(self._drawn_at_first)
        expected = {n: (state, loaded.random[n]) for n, state in loaded.reading.items()}
        has_rewound = not self.ended and self._states().is_like(loaded.after_first)
        if not has_rewound and all(now.get(name) in states for name, states in expected.items()):
            return batch
        del batch
        self._read_again(self._opening, count)
        if not self._in_worker_process:
            self._variables.restore(before)
        return self.read(self._indices)

    def forget_loaded_states(self) -> None:
        """Keeps a state that has served from being applied to later epochs too."""
        while self._forgetful:
            streams.forget_loaded_state(self._forgetful.pop())

    def _states(self) -> Frozen:
        frozen = Frozen.of(self._dataset, self._stateful_iterator)
        self._has_saved |= not frozen.failure
        return frozen

    def _snapshot(self) -> list[Snapshot]:
        """Returns a snapshot of this moment, or nothing if the stream could not resume from it."""
        if self.ended:
            objects = self._dataset_state()
            if self._has_place and not self._has_saved and (broken := self._states()).failure:
                objects = broken
            now = self._variables.capture(self._own_generators())
            return [Snapshot(self._changes(now), objects, self.reads, ended=True)]
        # One read cannot tell a generator that opens the epoch from one that serves every item.
        if self._is_first_read or (self.reads == 1 and self._drawn_at_first):
            return []
        now, opening = self._variables.capture(self._own_generators()), self._opening.random
        idle = (name for name, state in self._drawn_at_first.items() if now.get(name) == state)
        reading = {name: opening[name] for name in idle if name in opening}
        changes, objects = self._changes(now), self._states()
        return [Snapshot(changes, objects, self.reads, False, reading, self._after_first)]

    def news(self, *, rationed: bool = True) -> list[Snapshot]:
        """Returns the snapshots that the loader's process should now get, if any."""
        snapshots = []
        if self._opening_is_new:
            snapshots.append(self._opening)
            self._opening_is_new, self._known = False, self._opening.random
        if self.ended:
            snapshots += self._snapshot()
        elif self._has_place and (self._budget.allows_one() or not rationed):
            snapshots += self._snapshot()
            self._budget.charge()
        return snapshots

    def mark(self, result: object) -> object:
        """Returns what `read` gave, with any news."""
        snapshots = self.news()
        return Marked(result, snapshots) if snapshots else result

    @property
    def is_idle(self) -> bool:
        """Whether there will be no news before the end, so that `stream` may be read directly."""
        return not (self._has_place or self._opening_is_new or self.ended or self._is_first_read)


def _repeating_streams(dataset: object) -> list[object]:
    """Returns the streams in the dataset that apply a loaded state at every ``iter``."""
    visited: list[object] = []
    Search(visited.append).add(dataset, ("dataset",))
    return list(filter(streams.would_repeat_a_state, visited))


def state_between_epochs(stream: object) -> Frozen:
    """Returns the state that a stream takes from one epoch into the next.

    That is nothing if it cannot give one just now, as when its file is closed.
    """
    return Frozen() if streams.is_hugging_face(stream) else Frozen.of(stream).first_only()


def load_between_epochs(stream: object, state: object) -> bool:
    """Loads a state from `state_between_epochs`. Returns whether there was one to load."""
    if state is None or streams.is_hugging_face(stream):
        return False
    repeating = _repeating_streams(stream)
    Placed(stream, state)
    for each in repeating:
        streams.forget_loaded_state(each)
    return True
