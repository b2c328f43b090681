"""``split_batches=True``: every worker loads some rows of each batch, into a buffer that we lend.

Unless the dataset declares its layout, an epoch's first batch goes in two steps. Each worker loads
one row, which tells the layout, and then the rest of its rows. The collate function runs in the
consumer, on fields that are in their buffer already.
"""

import contextlib
import functools
import itertools
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _core
from .._batch.buffer import BatchBuffer, BufferLoan, Storing
from .._batch.layout import Layout, infer_layout, without_aliased
from .._collate.field import type_name
from .._collate.request import has_handler, request_for
from .._compat import thread_generators
from .._compat.loaders import pin_batch
from .._compat.thread_generators import Seeded
from .._errors import UnsupportedError
from .._ipc import sample_pickler
from .._memory import fallbacks, pinning, placement, settings
from .._readers import indices as index_tools
from .._readers import samples as loading
from .._readers.resolver import unwrap_subsets
from .config import LoaderConfig
from .resume.progress import Progress
from .resume.readers import Marked
from .resume.recorder import MapRecorder
from .scheduler import Scheduler
from .source import END, Failure
from .workers.threads import stop_if_cancelled

_RETURN_SECONDS = 0.02  # that a loop gets to drop its last batch
_LEAST_APART = 4096  # there are many such arrays in a message, and a pipe is slow


class _LoadRows:
    """A worker's job: stores some samples in their rows, and returns what is left of them."""

    def __init__(self, dataset: object, recorder: MapRecorder | None) -> None:
        """`recorder` is None for threads, which share the loader's own dataset."""
        self._dataset, self.recorder, self._epoch = dataset, recorder, -1

    def __call__(
        self, task: tuple[int, Seeded | None, Sequence[object], int, BatchBuffer | BufferLoan]
    ) -> object:
        epoch, seeded, indices, first_row, lent = task
        if seeded is not None:
            thread_generators.use(seeded)
        if self.recorder and epoch != self._epoch:
            self._epoch = epoch
            self.recorder.begin(lambda again: self._load(again, 0, BatchBuffer({})))
        samples = self._load(indices, first_row, lent)
        if self.recorder:
            packer = sample_pickler.Packer(_LEAST_APART, spares_batches=False)
            return self.recorder.mark(_Samples(packer.pack(samples)[0]), indices)
        return samples

    def _load(
        self, indices: Sequence[object], first_row: int, lent: BatchBuffer | BufferLoan
    ) -> list[object]:
        dataset, indices, threads = unwrap_subsets(self._dataset, indices)
        # It is closed before the consumer hears that we are done.
        with contextlib.closing(lent.open() if isinstance(lent, BufferLoan) else lent) as buffer:
            if loading.loads_whole_batches(dataset):
                rows = itertools.count(first_row)
                samples = list(map(buffer.store, rows, _load_together(dataset, indices)))
            elif buffer.storing is Storing.NOTHING and (
                own := loading.gathered_samples(dataset, indices)
            ):
                samples = own
            else:
                reader = loading.SampleReader(dataset, threads)
                samples = reader.fill_rows(indices, buffer, first_row, stop_if_cancelled)
        return samples


def _load_together(dataset: object, indices: Sequence[object]) -> list[object]:
    samples = loading.load_together(dataset, indices)
    if not isinstance(samples, list) or len(samples) != len(indices):
        raise UnsupportedError(
            f"split_batches=True needs a list of {len(indices)} samples from "
            f"{type(dataset).__name__}.__getitems__, got {type_name(samples)}.\n"
            "A dataset that builds whole batches needs split_batches=False."
        )
    return samples


class _Samples:
    """Unpickles as the samples, also where nobody wants them any more."""

    def __init__(self, packed: sample_pickler.PackedValue) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[object, ...]:
        return sample_pickler.unpack, (self._packed,)


class _Batch:
    def __init__(
        self, indices: Sequence[object], parts: list[tuple[int, range]], storing: Storing
    ) -> None:
        self.indices = indices
        self.parts = parts  # each a worker and its rows
        self.samples: list[object] = [None] * len(indices)
        self.buffer = BatchBuffer({}, storing)
        self.started = self.probing = False
        self.unanswered = 0
        self.seeds: dict[int, Seeded] = {}  # by worker, so that a probe and the rest share one
        self.answers: list[tuple[int, Marked | None]] = []  # each task's worker and snapshots
        self.failures: dict[int, Failure] = {}  # by the first row of the task


class SplitScheduler(Scheduler):
    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        self._batches: deque[_Batch] = deque()
        self._starter: threading.Thread | None = None  # which has the batches until it is joined
        self._loop_keeps_batches = False
        self._late_failure: Failure | None = None
        self._shared = not config.uses_threads
        self._pins = config.pin_memory and pinning.possible()
        self._request = request = request_for(config.collate_fn, self._pins)
        if request and not request.shows_values:
            self._storing = Storing.ALL
        else:  # samples from another process are copies anyway
            self._storing = Storing.EXACT if self._shared else Storing.NOTHING
        job = _LoadRows(config.dataset, progress.map_recorder() if self._shared else None)
        super().__init__(job, config.replace(pin_memory=False), progress)

    def _begin(self, indices: Iterator[Any]) -> None:
        self._indices = indices
        self._layout: Layout | None = None
        self._delivered = 0
        self._turns = self._workers_in_turn()
        self._draw()
        self._start()

    def _abandon(self) -> None:
        self._join_starter()
        while self._batches:
            self._batches.pop().buffer.recall()

    def _draw(self) -> None:
        """Takes indices from the sampler until the prefetch depth is reached."""
        while len(self._batches) < self.config.depth:
            if (indices := next(self._indices, END)) is END:
                return
            if not index_tools.is_array(indices):
                indices = list(indices)
            count = min(len(indices), self.config.num_workers)
            bounds = [len(indices) * part // count for part in range(count)] + [len(indices)]
            parts = [(next(self._turns), range(*pair)) for pair in itertools.pairwise(bounds)]
            self._batches.append(_Batch(indices, parts, self._storing))

    def _start(self) -> None:
        """Sends out the batches that have been drawn, or those up to one that must probe."""
        for position, batch in enumerate(self._batches):
            if not batch.started:
                batch.started = True
                if self._layout is None and batch.parts:
                    self._layout = self._declared_layout(batch)
                batch.probing = self._layout is None and bool(batch.parts)
                if not batch.probing:
                    self._allocate(batch)
                self._dispatch(position, slice(1 if batch.probing else None))
            if batch.probing:
                return

    def _declared_layout(self, batch: _Batch) -> Layout | None:
        try:
            dataset, indices, _ = unwrap_subsets(self.config.dataset, batch.indices[:1])
            return loading.declared_layout(dataset, indices[0])
        except Exception:  # a bad index, which its worker will report
            return None

    def _target(self) -> _core.Target:
        if self._shared:
            return _core.Target(settings.share().threads, True)
        with placement.as_in_worker():
            return self._request.target() if self._request else placement.choose(pin_memory=False)

    def _layout_for(self, batch: _Batch) -> Layout:
        """Returns the fields that get a buffer. A small one travels faster with its sample."""
        if self._shared and not placement.can_use_slabs():
            fallbacks.count(*placement.NO_SLABS)
            return {}
        count, layout = len(batch.samples), self._layout or {}
        return {path: f for path, f in layout.items() if count * f.row_bytes >= _core.SMALL_BYTES}

    def _allocate(self, batch: _Batch) -> None:
        layout, count = self._layout_for(batch), len(batch.samples)
        with torch.inference_mode(False):  # it is filled and delivered later, in whatever mode
            batch.buffer = BatchBuffer.allocate(layout, count, self._target(), self._storing)

    def _dispatch(self, position: int, which: slice) -> None:
        batch = self._batches[position]
        for worker, part in batch.parts:
            if rows := part[which]:
                lent = batch.buffer.lend() if self._shared else batch.buffer.share()
                number, seeded = self._delivered + position, None
                if not self._shared:
                    seed = functools.partial(
                        self.progress.seed, self.progress.number(number), part.start
                    )
                    seeded = batch.seeds.setdefault(worker, Seeded(seed))
                task = self._epoch, seeded, batch.indices[rows.start : rows.stop], rows.start, lent
                batch.unanswered += 1
                if self._shared:
                    self.progress.readers[worker].sent.append(task[2])
                self._send(worker, (number, worker, rows.start), task)

    def _wait(self) -> None:
        (number, worker, first_row), result = self._receive()
        position = number - self._delivered
        batch = self._batches[position]
        batch.unanswered -= 1
        if type(result) is Marked:
            batch.answers.append((worker, Marked(None, result.snapshots)))
            result = result.result
        elif self._shared:
            batch.answers.append((worker, None))
        if type(result) is Failure:
            batch.failures[first_row] = result
        else:
            assert isinstance(result, list)
            batch.samples[first_row : first_row + len(result)] = result
        if batch.probing and not batch.unanswered:
            batch.probing = False
            if not batch.failures:
                self._lay_out(batch)
                self._dispatch(position, slice(1, None))

    def _lay_out(self, batch: _Batch) -> None:
        rows = [part.start for _, part in batch.parts]
        if probes := [batch.samples[row] for row in rows if batch.samples[row] is not None]:
            layout = {} if self._storing is Storing.NOTHING else infer_layout(probes, 1)
            if self._storing is Storing.EXACT:
                layout = without_aliased(layout, probes[0])
            else:  # a registered function is the user's code too
                layout = {p: f for p, f in layout.items() if not has_handler(probes[0], p)}
            # Any worker can unpickle these keys.
            self._layout = {p: f for p, f in layout.items() if set(map(type, p)) <= {str, int}}
        self._allocate(batch)
        for row in rows:
            batch.samples[row] = batch.buffer.store(row, batch.samples[row])

    def take(self) -> object:
        self._join_starter()
        if self._late_failure is not None:
            self._late_failure.throw()
        self._start()
        if not self._batches:
            return END
        while self._batches[0].unanswered:
            self._wait()
            self._start()
        batch = self._batches.popleft()
        self.progress.received(self._delivered)
        self.progress.turn += len(batch.parts)
        for worker, answer in batch.answers:
            self.progress.readers[worker].receive(answer)
        self._delivered += 1
        self._draw()
        if batch.failures:
            batch.buffer.recall()
            return batch.failures.pop(min(batch.failures))
        try:
            return self._collate(batch)
        finally:
            batch.buffer.close()
            if self._batches and not self._batches[-1].started:
                self._start_when_buffers_return()

    def _collate(self, batch: _Batch) -> object:
        present = sum(sample is not None for sample in batch.samples)
        skeleton = batch.buffer.finish(batch.samples)
        if self._layout and self._storing is not Storing.NOTHING:
            misfits = {path for path, rows in batch.buffer.misfits.items() if 2 * rows < present}
            self._layout = {path: f for path, f in self._layout.items() if path not in misfits}
        collate = self.config.collate_fn
        ours = request_for(collate, self._pins)
        if not (ours and ours.only_stacks and skeleton.columns and ours.user_function is None):
            self._start()  # so that the workers load while this process collates
        try:
            with placement.as_in_worker():
                result = ours(skeleton) if ours else collate(skeleton.restore(skeleton.samples))
            return pin_batch(result) if self._pins else result
        except Exception as error:
            return Failure(error)

    def _start_when_buffers_return(self) -> None:
        """A loop drops its last batch just after ``next`` returns, and that frees a buffer.

        A thread sleeps on the pool until then. A loop that keeps its batches is waited for once.
        """
        batch = self._batches[-1]
        sizes = Counter(len(batch.samples) * f.row_bytes for f in self._layout_for(batch).values())

        def returned(seconds: float) -> bool:
            return all(_core.wait_for_idle(self._shared, *each, seconds) for each in sizes.items())

        def start(wait: bool) -> None:
            if wait:
                self._loop_keeps_batches = not returned(_RETURN_SECONDS)
            try:
                self._start()
            except Exception as error:
                self._late_failure = Failure(error)

        pooled = self._target().allocate is None
        if self._delivered == 1 or self._loop_keeps_batches or not pooled or returned(0):
            start(False)
            return
        starter = threading.Thread(None, start, "fastcollate-split", (True,), daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread to be had: the next `take` starts it
            self._starter = starter
            starter.start()

    def _join_starter(self) -> None:
        if self._starter is not None:
            with contextlib.suppress(RuntimeError):  # it never started, or is this very thread
                self._starter.join()
            self._starter = None
