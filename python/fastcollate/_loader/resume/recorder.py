"""Takes snapshots of whatever reads the dataset, and brings it back to one."""

import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
from torch import nn
from torch.utils.data import get_worker_info

from ..._compat.loaders import pin_batch
from ..._errors import UnsupportedError
from . import random_states
from .random_states import States

_FIRST_READ = "first read"  # among the random states: those with which a stream began to be read


def is_stateful(value: object) -> bool:
    """A module's own method gives its weights, which are not a place in the data."""
    saves = getattr(value, "state_dict", None)
    if saves is None or getattr(saves, "__func__", None) is nn.Module.state_dict:
        return False
    return hasattr(value, "load_state_dict")


class Frozen(NamedTuple):
    """The states of some objects, pickled so that they no longer change."""

    pickled: bytes = b""
    failure: str = ""  # which must harm no run that never asks for the state

    @classmethod
    def of(cls, *objects: Any) -> "Frozen":
        try:
            return cls(
                cloudpickle.dumps([o.state_dict() if is_stateful(o) else None for o in objects])
            )
        except Exception as error:
            return cls(failure=f"{type(objects[0]).__name__}.state_dict failed: {error!r}")

    @classmethod
    def holding(cls, states: Sequence[Any]) -> "Frozen":
        return cls(cloudpickle.dumps(list(states))) if states else cls()

    def states(self) -> list[Any]:
        if self.failure:
            raise UnsupportedError(f"the loader has no state, because {self.failure}")
        return cloudpickle.loads(self.pickled) if self.pickled else []


def load_into(target: Any, states: Sequence[Any], position: int) -> None:
    if position < len(states) and states[position] is not None and is_stateful(target):
        target.load_state_dict(states[position])


class Budget:
    """Keeps snapshots to a hundredth of the time. What came after the last one is read again."""

    _FREE_SECONDS = 0.02

    def __init__(self) -> None:
        self._next = 0.0
        self._credit = self._FREE_SECONDS

    def spend(self, take: Callable[[], Any]) -> Any:
        """None if it is too soon."""
        if (start := time.perf_counter()) < self._next:
            return None
        taken = take()
        cost = time.perf_counter() - start
        self._credit -= cost
        self._next = start + 100 * cost if self._credit < 0 else 0
        return taken


class Snapshot(NamedTuple):
    at: int = 0  # the batches that had been read from a stream
    ended: bool = False
    random: States = {}  # noqa: RUF012  (never changed). Those that differ from the last one's
    objects: Frozen = Frozen()  # the dataset and its iterator


class Reader:
    """The consumer's account of one worker, or of itself."""

    __slots__ = "snapshot", "taken"

    def __init__(self, taken: int = 0, snapshot: Snapshot | None = None) -> None:
        self.taken, self.snapshot = taken, snapshot or Snapshot()

    def note(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot._replace(random=self.snapshot.random | snapshot.random)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.taken, self.snapshot)


class Marked:
    """A worker's result, with the snapshot that followed it."""

    def __init__(self, result: Any, snapshot: Snapshot) -> None:
        self.result, self.snapshot = result, snapshot

    def pin_memory(self) -> "Marked":
        """Torch's pin thread calls this."""
        self.result = pin_batch(self.result)
        return self


class Recorder:
    """Call `begin` before an epoch's first read, and for a stream `opened` just after ``iter``.

    Args:
        resumed: For each worker, where its first epoch starts.
        owns_random: Whether this process's global generators are the dataset's to restore.
    """

    def __init__(
        self, dataset: Any, is_stream: bool, resumed: list[Reader], owns_random: bool
    ) -> None:
        self._dataset, self._is_stream, self._owns_random = dataset, is_stream, owns_random
        self._resumed, self._start = resumed, Reader()
        self._known: States | None = None  # to the consumer
        self._iterator: object = None
        self._watcher = random_states.Watcher()
        self.reads = 0

    def _capture(self) -> States:
        if not self._owns_random:
            return {}
        # The watcher keeps what it returns, and only a worker's states reach the user as copies.
        return self._watcher.capture() if get_worker_info() else random_states.capture()

    def begin(self) -> None:
        resumed, self._resumed = self._resumed, []
        worker = get_worker_info() if len(resumed) > 1 else None
        self._start = resumed[worker.id if worker else 0] if resumed else Reader()
        self._iterator, self._budget = None, Budget()
        self._stateful = is_stateful(self._dataset)
        load_into(self._dataset, self._start.snapshot.objects.states(), 0)
        self._put_back: States = {}
        if self._owns_random:
            random_states.restore(self._start.snapshot.random)
        elif self._start.taken and not self._start.snapshot.at:  # a thread borrows the generators
            self._put_back = random_states.capture()
            random_states.restore(self._start.snapshot.random)
        # What was sent in an epoch that the loop left early may not have been noted.
        at_start, is_first = self._capture(), self._known is None
        self._known = at_start if is_first and get_worker_info() else {}
        opening = random_states.capture() if self._is_stream else at_start
        self._opening = Snapshot(random=random_states.changed(opening, self._known))
        self.reads, self.ended = self._start.snapshot.at, self._start.snapshot.ended

    def opened(
        self, iterator: object, read: Callable[[], object], saved: States | None = None
    ) -> None:
        """`read` takes one batch from it. `saved`: the generators of a loop that shares them."""
        if is_stateful(iterator) and iterator is not self._dataset:
            self._iterator, self._stateful = iterator, True
            load_into(iterator, self._start.snapshot.objects.states(), 1)
        if self.reads >= self._start.taken:
            random_states.restore(self._put_back)
            return
        if not self.reads:
            random_states.restore(self._start.snapshot.random.get(_FIRST_READ, {}))
            self.note_first_read()
        after_first = None
        while self.reads < self._start.taken:
            with contextlib.suppress(Exception):  # the loop has had this error already
                read()
            self.reads += 1
            after_first = after_first or random_states.capture()
        drawn = random_states.changed(random_states.capture(), after_first or {})
        random_states.restore(self._put_back)
        # A thread reads ahead, so its states cannot show that the loop has left a generator alone.
        names = random_states.changed(drawn, saved if saved and self._owns_random else {})
        if saved and names:
            warnings.warn(
                f"fastcollate: {type(self._dataset).__name__} draws from the global generator of "
                f"{' and '.join(names)} as it goes, and so may the loop. If those draws choose its "
                "items, some will now be repeated or skipped. Give it a generator of its own.",
                stacklevel=2,
            )

    def note_first_read(self) -> None:
        """Where the loop itself reads the stream, it may have drawn since `begin`."""
        if self._owns_random and not self._stateful and not get_worker_info():
            self._opening = Snapshot(random=self._opening.random | {_FIRST_READ: self._capture()})

    def snapshot(self) -> Snapshot:
        """A stream with no state is read again from its start, so only that start matters."""
        if self._is_stream and not (self._stateful or self.ended):
            return self._opening
        now = self._capture()
        changes, self._known = random_states.changed(now, self._known or {}), now
        objects = Frozen.of(self._dataset, self._iterator) if self._stateful else Frozen()
        return Snapshot(self.reads, self.ended, changes, objects)

    def mark(self, result: Any) -> Any:
        """The result, with a snapshot if there is news."""
        taken: Snapshot | None
        if not self._is_stream or self.ended:
            taken = self.snapshot()
            return Marked(result, taken) if taken.random or self._stateful or self.ended else result
        if self._stateful:
            taken = self._budget.spend(self.snapshot)
        else:
            taken, self._opening = self._opening if self._opening.random else None, Snapshot()
        return Marked(result, taken) if taken else result

    @property
    def marks_each_item(self) -> bool:
        return self._stateful or not self._is_stream or bool(self._opening.random)
