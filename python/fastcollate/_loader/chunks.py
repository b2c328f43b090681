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
from .._compat.fetching import Fetcher, make_fetcher
from .._compat.loaders import pin_batch
from .._ipc import sample_pickler
from .config import LoaderConfig
from .resume.progress import Progress
from .resume.readers import Marked, Snapshot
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
    snapshots: list[Snapshot]  # from then


class _Chunk:
    def __init__(self, packed: list[object], end: _TaskEnd | None) -> None:
        self.items, self.end = list(map(_unpack, packed)), end

    def pin_memory(self) -> "_Chunk":
        """Torch's pin thread calls this."""
        self.items = list(map(pin_batch, self.items))
        return self


def _unpack(packed: Any) -> object:
    if type(packed) is Marked:
        return Marked(_unpack(packed.result), packed.snapshots)
    return packed if type(packed) is Failure else sample_pickler.unpack(packed)


class _Outbox:
    """Pickles as a `_Chunk` of what it holds at that moment, and is then empty."""

    def __init__(self, items: deque[object], end: _TaskEnd | None = None) -> None:
        self.items, self.end = items, end
        self.posted = False

    def __reduce__(self) -> tuple[object, ...]:
        self.posted = False  # first, so that an item which comes too late is posted anew
        return _Chunk, ([self.items.popleft() for _ in range(len(self.items))], self.end)


class _Produce:
    """A worker's job: loads and packs items until a chunk is full."""

    def __init__(self, config: LoaderConfig) -> None:
        self._dataset: Any = config.dataset
        self._convert: Callable[[Any], object] = config.collate_fn
        self._epoch = -1

    def _begin(self) -> None:
        raise NotImplementedError

    def _next(self) -> tuple[object, int] | None:
        """Returns the next item, packed, and the bytes that it takes. None if there is no more."""
        raise NotImplementedError

    def _end(self, count: int) -> _TaskEnd:
        raise NotImplementedError

    def __call__(self, task: tuple[tuple[int, int], list[object]]) -> _Outbox:
        key, indices = task
        if key[0] != self._epoch:
            self._backlog: deque[object] = deque()
            self._pack = sample_pickler.Packer(_core.SMALL_BYTES, spares_batches=True).pack
            self._begin()
            self._epoch = key[0]
        self._backlog.extend(indices)
        outbox, produce = _Outbox(deque()), self._next
        count, room, deadline = 0, MOST_BYTES, time.monotonic() + MOST_SECONDS
        while count < MOST_ITEMS and room > 0 and (not count or time.monotonic() < deadline):
            if count and not outbox.posted and self._has_more():
                outbox.posted = True
                launcher.post(key, outbox)
            if (produced := produce()) is None:
                break
            outbox.items.append(produced[0])
            count, room = count + 1, room - produced[1]
        return _Outbox(outbox.items, self._end(count))

    def _has_more(self) -> bool:
        return True


class _FromMap(_Produce):
    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        super().__init__(config)
        self.recorder = progress.map_recorder()

    def _begin(self) -> None:
        self.recorder.begin(lambda index: self._convert(self._dataset[index]))

    def _has_more(self) -> bool:
        return bool(self._backlog)

    def _next(self) -> tuple[object, int] | None:
        if not self._backlog:
            return None
        index = self._backlog.popleft()
        packed: object
        try:
            packed, size = self._pack(self._convert(self._dataset[index]))
        except Exception as error:
            packed, size = errors.from_error(error), MOST_BYTES
        return self.recorder.mark(packed, index), size

    def _end(self, count: int) -> _TaskEnd:
        return _TaskEnd(count, len(self._backlog), False, [])


class _FromStream(_Produce):
    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        super().__init__(config)
        self.recorder = progress.stream_recorder()

    def _begin(self) -> None:
        self._is_idle = False
        self.recorder.open(self._open)

    def _open(self) -> tuple[Fetcher, Callable[[int, object], object]]:
        fetcher = make_fetcher(self._dataset, False, self._convert, False)
        return fetcher, lambda number, indices: fetcher.fetch(None)

    def _next(self) -> tuple[object, int] | None:
        recorder = self.recorder
        packed: object
        try:
            if self._is_idle:  # For tiny items, each call counts.
                return self._pack(self._convert(next(recorder.stream)))
            packed, size = self._pack(recorder.read())
        except StopIteration:
            recorder.ended, self._is_idle = True, False
            return None
        except Exception as error:
            packed, size = errors.from_error(error), MOST_BYTES
        marked = recorder.mark(packed)
        self._is_idle = recorder.is_idle
        return marked, size

    def _end(self, count: int) -> _TaskEnd:
        ended = self.recorder.ended
        return _TaskEnd(count, 0, ended, self.recorder.news() if ended else [])


class _WorkerState:
    """The consumer's account of one worker."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.arrived: deque[object] = deque()  # items, and a _TaskEnd after those of each task
        self.dealt: deque[object] = deque()  # its indices that have not been sent
        self.numbers: deque[int] = deque()  # in the epoch, of its items that are yet to be consumed
        self.ended = False


class ChunkScheduler(Scheduler):
    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        self._states: list[_WorkerState] = []
        self._turns: deque[_WorkerState] = deque()
        self._is_iterable = config.is_iterable
        job = (_FromStream if config.is_iterable else _FromMap)(config, progress)
        super().__init__(job, config, progress)

    def _begin(self, indices: Iterator[object]) -> None:
        self._indices: Iterator[object] | None = None if self._is_iterable else indices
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
            self.progress.readers[state.worker].sent += indices
            self._send(state.worker, state.worker, ((self._epoch, state.worker), indices))

    def _settle(self, state: _WorkerState) -> None:
        """Sends a new task for each one whose items have all been consumed."""
        while state.arrived and type(end := state.arrived[0]) is _TaskEnd:
            items, backlog, ended, snapshots = end
            state.arrived.popleft()
            self.progress.readers[state.worker].note(snapshots)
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
        assert isinstance(chunk, _Chunk)
        state = self._states[worker]
        state.arrived.extend(chunk.items)
        if chunk.end is not None:
            state.arrived.append(chunk.end)

    def take(self) -> object:
        turns, idle, progress = self._turns, 0, self.progress
        while turns:
            state = turns[0]
            self._settle(state)
            if state.ended:
                turns.popleft()
                idle = 0
            elif state.arrived:
                item, reader = state.arrived.popleft(), progress.readers[state.worker]
                if state.numbers or type(item) is Marked:
                    item = reader.receive(item)
                if state.numbers:
                    progress.received(state.numbers.popleft())
                else:
                    reader.taken += 1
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
