"""``batch_size=None`` with processes: many items to a message, delivered in torch's order.

That order is one item from each worker in turn, skipping those that have ended. A task asks a
worker for a chunk, which ends at a count, a size or a time. Each worker has ``prefetch_factor``
tasks whose items have not been consumed, so large or slow items are read no further ahead than by
torch.

An item never waits for the next, which may be long in coming. The worker puts an outbox on its
queue and goes on filling it, and the queue's feeder thread takes what is there when it gets to run.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _core
from .._compat.loaders import pin_batch
from .._ipc import sample_pickler
from .config import LoaderConfig
from .resume.progress import Progress
from .resume.recorder import Marked, Recorder, Snapshot
from .scheduler import Scheduler
from .source import END, Failure
from .workers import errors, launcher

MOST_ITEMS = 1024
MOST_BYTES = 256 << 10
MOST_SECONDS = 0.02


class _TaskEnd(NamedTuple):
    """Follows the last item of a task."""

    items: int
    backlog: int  # indices that the worker has yet to load
    ended: bool  # its iterable has
    snapshot: Snapshot | None  # from then


class _Chunk:
    def __init__(self, packed: list[Any], end: _TaskEnd | None) -> None:
        self.items, self.end = list(map(_unpack, packed)), end

    def pin_memory(self) -> "_Chunk":
        """Torch's pin thread calls this."""
        self.items = list(map(pin_batch, self.items))
        return self


def _unpack(packed: Any) -> Any:
    if type(packed) is Marked:
        return Marked(_unpack(packed.result), packed.snapshot)
    return packed if type(packed) is Failure else sample_pickler.unpack(packed)


class _Outbox:
    """Pickles as a `_Chunk` of what it holds at that moment, and is then empty."""

    def __init__(self, items: deque[Any], end: _TaskEnd | None = None) -> None:
        self.items, self.end = items, end
        self.posted = False

    def __reduce__(self) -> tuple[Any, ...]:
        self.posted = False  # first, so that an item which comes too late is posted anew
        return _Chunk, ([self.items.popleft() for _ in range(len(self.items))], self.end)


class _Produce:
    def __init__(self, config: LoaderConfig, recorder: Recorder) -> None:
        self._recorder = recorder
        self._dataset: Any = config.dataset
        self._convert: Callable[[Any], Any] = config.collate_fn
        self._is_iterable = config.is_iterable
        self._epoch = -1

    def __call__(self, task: tuple[tuple[int, int], list[Any]]) -> _Outbox:
        key, indices = task
        if key[0] != self._epoch:
            self._recorder.begin()
            self._stream = self._open() if self._is_iterable else None
            self._backlog: deque[Any] = deque()
            self._packer = sample_pickler.Packer(_core.SMALL_BYTES, spares_batches=True)
            self._epoch, self._ended = key[0], False
        self._backlog.extend(indices)
        outbox = _Outbox(deque())
        count = self._fill(outbox, key)
        self._recorder.ended = self._ended
        last = self._recorder.snapshot() if self._ended else None
        return _Outbox(outbox.items, _TaskEnd(count, len(self._backlog), self._ended, last))

    def _open(self) -> Iterator[Any]:
        stream = iter(()) if self._recorder.ended else iter(self._dataset)
        self._recorder.opened(stream, lambda: self._convert(next(stream)))
        return stream

    def _fill(self, outbox: _Outbox, key: tuple[int, int]) -> int:
        stream, backlog, pack, convert = (
            self._stream,
            self._backlog,
            self._packer.pack,
            self._convert,
        )
        count, room, deadline = 0, MOST_BYTES, time.monotonic() + MOST_SECONDS
        recorder = self._recorder if self._recorder.marks_each_item else None
        packed: object
        while backlog or (stream is not None and not self._ended):
            if count and not outbox.posted:
                outbox.posted = True
                launcher.post(key, outbox)
            try:
                item = self._dataset[backlog.popleft()] if stream is None else next(stream)
                packed, weight = pack(convert(item))
                room -= weight
            except Exception as error:
                if stream is not None and isinstance(error, StopIteration):
                    self._ended = True
                    break
                packed, room = errors.from_error(error), 0
            if recorder:
                recorder.reads += 1
                packed = recorder.mark(packed)
            outbox.items.append(packed)
            count += 1
            if count == MOST_ITEMS or room <= 0 or time.monotonic() > deadline:
                break
        return count


class _WorkerState:
    """The consumer's account of one worker."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.arrived: deque[Any] = deque()  # items, and a _TaskEnd after those of each task
        self.dealt: deque[Any] = deque()  # its indices that have not been sent
        self.numbers: deque[int] = deque()  # in the epoch, of its items that are yet to be consumed
        self.ended = False


class ChunkScheduler(Scheduler):
    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        self._states: list[_WorkerState] = []
        self._turns: deque[_WorkerState] = deque()
        self._is_iterable = config.is_iterable
        super().__init__(_Produce(config, progress.recorder(True)), config, progress)

    def _begin(self, indices: Iterator[Any]) -> None:
        self._indices: Iterator[Any] | None = None if self._is_iterable else indices
        self._states = [_WorkerState(worker) for worker in range(self.config.num_workers)]
        self._turns = deque(self._states)
        self._turns.rotate(-self.progress.turn)
        self._dealing, self._numbers = list(self._turns), itertools.count()
        for state in self._dealing * self.config.depth:
            self._ask(state, 1)

    def _abandon(self) -> None:
        self._states, self._dealing, self._turns = [], [], deque()

    def _deal(self, wanting: _WorkerState) -> None:
        """In order, index i goes to worker i modulo their number, and so meets torch's seed."""
        assert self._indices is not None
        for state in self._dealing if self.config.in_order else [wanting]:
            if (index := next(self._indices, END)) is END:
                self._indices = None
                return
            state.dealt.append(index)
            state.numbers.append(next(self._numbers))

    def _ask(self, state: _WorkerState, count: int) -> None:
        while self._indices is not None and len(state.dealt) < count:
            self._deal(state)
        if self._is_iterable or state.numbers:
            indices = [state.dealt.popleft() for _ in range(min(count, len(state.dealt)))]
            self._send(state.worker, state.worker, ((self._epoch, state.worker), indices))

    def _settle(self, state: _WorkerState) -> None:
        """Sends a new task for each one whose items have all been consumed."""
        while state.arrived and type(state.arrived[0]) is _TaskEnd:
            items, backlog, ended, snapshot = state.arrived.popleft()
            if snapshot is not None:
                self.progress.readers[state.worker].note(snapshot)
            state.ended = state.ended or ended
            if not state.ended:
                grown = min(max(1, 2 * items), MOST_ITEMS)
                self._ask(state, max(0, items - backlog) if backlog else grown)
        if not self._is_iterable and self._indices is None and not state.numbers:
            state.ended = True

    def _wait(self) -> None:
        worker, chunk = self._receive()
        if type(chunk) is Failure:  # not one item's, so the worker's place in the order is lost
            chunk.throw()
        state = self._states[worker]
        state.arrived.extend(chunk.items)
        if chunk.end is not None:
            state.arrived.append(chunk.end)

    def take(self) -> Any:
        turns, idle, progress = self._turns, 0, self.progress
        while turns:
            state = turns[0]
            self._settle(state)
            if state.ended:
                turns.popleft()
                idle = 0
            elif state.arrived:
                item = state.arrived.popleft()
                if type(item) is Marked:
                    item = progress.unmarked(state.worker, item)
                if state.numbers:
                    progress.received(state.numbers.popleft())
                else:
                    progress.readers[state.worker].taken += 1
                progress.turn = state.worker + 1
                self._settle(state)
                turns.rotate(-1)
                return item
            elif self.config.in_order or (idle := idle + 1) > len(turns):
                self._wait()
                idle = 0
            else:
                turns.rotate(-1)
        return END
