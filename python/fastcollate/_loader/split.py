"""``split_batches=True``: every worker loads some rows of each batch.

An epoch's first batch goes in two steps. Each worker loads one row, which tells the layout, and
then the rest of its rows. The collate function runs in the consumer, on samples that are rows
already.
"""

import contextlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._collate.api import Collate, pad, stack
from .._collate.field import type_name
from .._collate.prefilled import Hollow, Prefilled
from .._datasets.base import InPlaceDataset
from .._datasets.batch import beneath_wrappers
from .._datasets.copying import load
from .._errors import UnsupportedError
from .._ipc import sample_pickler
from .._memory import cuda, pinning
from .assembly import Assembly, Destination, Fields, Loan, guess_fields, write_row
from .config import Plan
from .scheduler import Scheduler
from .source import END, Failure
from .workers.threads import stop_if_cancelled

_DELAY_SECONDS = 0.0005
_MOST_DELAYS = 40
_LEAST_APART = 4096  # these arrays are soon copied to a batch, so even small ones may share a slab


class _LoadPart:
    def __init__(self, dataset: Any, packs: bool) -> None:
        self._dataset, self._packs = dataset, packs

    def __call__(self, task: tuple[list[Any], int, Sequence[Loan | Destination]]) -> Any:
        indices, first_row, loans = task
        destinations = [loan.open() for loan in loans]
        dataset, indices, crew = beneath_wrappers(self._dataset, indices)
        batched = getattr(dataset, "__getitems__", None) and not _loads_rows_alike(dataset)
        samples = _load_together(dataset, indices) if batched else [None] * len(indices)

        def fill(row: int) -> None:
            stop_if_cancelled()
            sample = samples[row] if batched else load(dataset, indices[row])
            samples[row] = write_row(sample, first_row + row, destinations)

        try:
            crew.run(len(indices), fill)
        finally:
            destinations.clear()  # before the consumer hears that we are done
        if self._packs:
            return _Samples(
                sample_pickler.Packer(_LEAST_APART, spares_batches=False).pack(samples)[0]
            )
        return samples


def _loads_rows_alike(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitems__", None) is InPlaceDataset.__getitems__


def _load_together(dataset: Any, indices: list[Any]) -> list[Any]:
    samples = dataset.__getitems__(indices)
    if not isinstance(samples, list) or len(samples) != len(indices):
        raise UnsupportedError(
            f"split_batches=True needs a list of {len(indices)} samples from "
            f"{type(dataset).__name__}.__getitems__, got {type_name(samples)}.\n"
            "A dataset that builds whole batches needs split_batches=False."
        )
    return list(samples)


class _Samples:
    """Unpickles as the samples, also where nobody wants them any more."""

    def __init__(self, packed: sample_pickler.Packed) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return sample_pickler.unpack, (self._packed,)


class _Batch(Assembly):
    def __init__(self, indices: Any, parts: list[tuple[int, range]]) -> None:
        super().__init__(len(indices))
        self.indices = indices
        self.parts = parts  # each a worker and its rows
        self.started = self.probing = False
        self.unanswered = 0
        self.failures: dict[int, Failure] = {}  # by the first row of the task


class Split(Scheduler):
    def __init__(self, plan: Plan) -> None:
        self._batches: deque[_Batch] = deque()
        self._timer: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._last: list[weakref.ref[torch.Tensor]] = []  # the fields of the batch handed out last
        self._loop_keeps_batches = False
        self._late_failure: Failure | None = None
        self._shared = plan.worker_method != "thread"
        self._pins = plan.pin_memory and pinning.possible()
        super().__init__(_LoadPart(plan.dataset, self._shared), Plan(plan, pin_memory=False))

    def _begin(self, indices: Iterator[Any]) -> None:
        self._indices = indices
        self._fields: Fields | None = None
        self._delivered = 0
        self._turns = itertools.cycle(range(self.plan.num_workers))
        self._draw()
        self._start()

    def _abandon(self) -> None:
        self._stop_timer()
        while self._batches:
            self._batches.pop().recall()

    def _draw(self) -> None:
        """Takes indices from the sampler until the prefetch depth is reached."""
        while len(self._batches) < self.plan.depth:
            if (indices := next(self._indices, END)) is END:
                return
            if not isinstance(indices, (np.ndarray, torch.Tensor)):
                indices = list(indices)
            count = min(len(indices), self.plan.num_workers)
            bounds = [len(indices) * part // count for part in range(count)] + [len(indices)]
            parts = [(next(self._turns), range(*pair)) for pair in itertools.pairwise(bounds)]
            self._batches.append(_Batch(indices, parts))

    def _start(self) -> None:
        """Sends out the batches that have been drawn, or those up to one that must probe."""
        for position, batch in enumerate(self._batches):
            if not batch.started:
                batch.started = True
                batch.probing = self._fields is None and bool(batch.parts)
                if not batch.probing:
                    batch.allocate(self._fields or {}, shared=self._shared)
                self._dispatch(position, slice(1 if batch.probing else None))
            if batch.probing:
                return

    def _start_soon(self, previous: list[weakref.ref[torch.Tensor]]) -> None:
        """A loop drops its last batch just after ``next`` returns, and that frees a buffer."""

        def dropped() -> bool:
            return all(field() is None for field in previous)

        def start() -> None:
            for _ in range(1 if self._loop_keeps_batches else _MOST_DELAYS):
                ready = dropped()  # a moment before the buffer is free, so a delay still follows
                if self._cancelled.wait(_DELAY_SECONDS) or ready:
                    break
            self._loop_keeps_batches = not dropped()
            if self._cancelled.is_set():
                return
            try:
                self._start()
            except Exception as error:
                self._late_failure = Failure(error)

        self._cancelled.clear()
        timer = threading.Thread(target=start, name="fastcollate-split", daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread to be had: the next `take` starts it
            self._timer = timer
            timer.start()

    def _stop_timer(self) -> None:
        """Until this has returned, the batches are the timer's."""
        if self._timer is not None:
            self._cancelled.set()
            with contextlib.suppress(RuntimeError):  # it never started, or is this very thread
                self._timer.join()
            self._timer = None

    def _dispatch(self, position: int, which: slice) -> None:
        batch = self._batches[position]
        for worker, part in batch.parts:
            if rows := part[which]:
                loans = batch.loans() if self._shared else list(batch.destinations)
                task = batch.indices[rows.start : rows.stop], rows.start, loans
                batch.unanswered += 1
                self._send(worker, (self._delivered + position, rows.start), task)

    def _wait(self) -> None:
        (number, first_row), result = self._receive()
        position = number - self._delivered
        batch = self._batches[position]
        batch.unanswered -= 1
        if type(result) is Failure:
            batch.failures[first_row] = result
        else:
            batch.samples[first_row : first_row + len(result)] = result
        if batch.probing and not batch.unanswered:
            batch.probing = False
            if not batch.failures:
                self._lay_out(batch)
                self._dispatch(position, slice(1, None))

    def _lay_out(self, batch: _Batch) -> None:
        rows = [part.start for _, part in batch.parts]
        self._fields = guess_fields([batch.samples[row] for row in rows], len(batch.samples))
        batch.allocate(self._fields or {}, shared=self._shared)
        for row in rows:
            batch.samples[row] = write_row(batch.samples[row], row, batch.destinations)

    def take(self) -> Any:
        self._stop_timer()
        if self._late_failure is not None:
            self._late_failure.throw()
        self._start()
        if not self._batches:
            return END
        while self._batches[0].unanswered:
            self._wait()
            self._start()
        batch = self._batches.popleft()
        self._delivered += 1
        self._draw()
        if batch.failures:
            batch.recall()
            return batch.failures.pop(min(batch.failures))
        previous, self._last = self._last, [weakref.ref(d.rows.tensor) for d in batch.destinations]
        samples, misfits = batch.finish()
        if self._fields:
            self._fields = {path: row for path, row in self._fields.items() if path not in misfits}
        if type(samples) is not Hollow or self.plan.collate_fn is not stack:
            self._start()  # so that the workers load while this process collates
        try:
            return self._collate(samples)
        except Exception as error:
            return Failure(error)
        finally:
            if self._batches and not self._batches[-1].started:
                self._start_soon(previous)

    def _collate(self, samples: Any) -> Any:
        collate = self.plan.collate_fn
        if type(samples) is Hollow:
            ours = collate is stack or collate is pad or type(collate) is Collate
            samples = Prefilled(samples, samples.restored) if ours else samples.restored()
        batch = collate(samples)
        return cuda.backend.pinned(batch) if self._pins else batch
