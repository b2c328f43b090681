"""Whole batches: each is fetched by one process or thread."""

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch

from .. import _tree
from .._compat import tensors
from .._compat.loaders import pin_batch
from .._memory import pinning, settings
from .config import LoaderConfig
from .fetching import FetchFromMap, FetchFromStream
from .resume.progress import Progress
from .scheduler import Scheduler
from .source import END, Failure


class _ThreadPinning:
    """Has the iterating thread make every pinned allocation for worker threads.

    A task gets blocks for what the last two batches both asked for. Any other request is met when
    its batch is taken, at the cost of a copy.
    """

    def __init__(self, loader_pins: bool) -> None:
        self._loader_pins = loader_pins
        self._stocks: dict[int, pinning.Stock] = {}  # by batch
        self._last = self._expected = Counter[pinning.Request]()

    def stock_for(self, number: int) -> pinning.Stock:
        self._stocks[number] = stock = pinning.Stock(self._expected.elements())
        return stock

    def finish(self, number: int, batch: object) -> object:
        stock = self._stocks.pop(number)
        stock.clear()
        if batch is END or type(batch) is Failure:
            return batch
        if stock.requests and pinning.possible():
            self._expected = stock.requests & (self._last or stock.requests)
            self._last = stock.requests
            batch = _tree.map_leaves(batch, lambda _, leaf: _pin_if_asked(leaf, stock))
        try:
            return pin_batch(batch) if self._loader_pins else batch
        except Exception as error:
            return Failure(error)

    def abandon(self) -> None:
        while self._stocks:
            self._stocks.popitem()[1].clear()


def _pin_if_asked(leaf: object, stock: pinning.Stock) -> object:
    if type(leaf) is not torch.Tensor or leaf.requires_grad or not tensors.describe(leaf):
        return leaf
    return pinning.pinned_copy(leaf, settings.share().threads) if stock.was_short_of(leaf) else leaf


class BatchScheduler(Scheduler):
    """Deals batches to the workers in turn, as torch does, skipping those whose iterable has ended.

    One thread reads an iterable: ``get_worker_info`` cannot tell several which share to take.
    """

    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        self._pending: dict[int, int] = {}  # the worker of each batch not yet taken, oldest first
        self._arrived: dict[int, object] = {}
        self._replays = config.is_iterable and config.uses_threads and progress.readers[0].taken > 0
        if config.is_iterable and config.uses_threads:
            depth = config.depth * config.num_workers
            config = config.replace(num_workers=1, prefetch_factor=depth, in_order=True)
        pins = config.uses_threads and config.pin_memory and pinning.possible()
        self._pinning = _ThreadPinning(pins) if config.uses_threads else None
        job = (FetchFromStream if config.is_iterable else FetchFromMap)(config, pins, progress)
        self._readers = progress.readers if job.recorder else None
        super().__init__(job, config, progress)

    def _begin(self, indices: Iterator[object]) -> None:
        workers = range(self.config.num_workers)
        self._indices, self._numbers = indices, itertools.count()
        self._turns = self._workers_in_turn()
        self._loads = dict.fromkeys(workers, 0)  # pending batches, of the workers that go on
        for _ in range(self.config.depth * len(workers)):
            self._send_next()
        if self._replays:  # with the global generators, which the loop must not use meanwhile
            self._replays = False
            self._arrived.update([self._receive()])

    def _abandon(self) -> None:
        self._pending.clear()
        self._arrived.clear()
        if self._pinning:
            self._pinning.abandon()

    def _send_next(self) -> None:
        loads = self._loads
        if not loads or (indices := next(self._indices, END)) is END:
            return
        if self.config.batched and (type(indices) is list or type(indices) is np.ndarray):
            indices = indices.copy()  # a sampler may refill it before a worker has read it
        if self.config.in_order:
            while (worker := next(self._turns)) not in loads:
                pass
        else:
            worker = min(loads, key=loads.__getitem__)
        self._pending[number := next(self._numbers)] = worker
        loads[worker] += 1
        if self._readers:
            self._readers[worker].sent.append(indices)
        stock = self._pinning.stock_for(number) if self._pinning else None
        self._send(worker, number, (self._epoch, self.progress.number(number), indices, stock))

    def _wait(self) -> tuple[int, object]:
        """Returns the number of the batch that is next, and that batch."""
        if not self.config.in_order:
            return self._receive()
        number = next(iter(self._pending))
        while number not in self._arrived:
            self._arrived.update([self._receive()])
        return number, self._arrived.pop(number)

    def take(self) -> object:
        while self._pending:
            number, batch = self._wait()
            worker = self._pending.pop(number)
            if self._readers:
                batch = self._readers[worker].receive(batch)
            if self._pinning:
                batch = self._pinning.finish(number, batch)
            if batch is END:
                self._loads.pop(worker, None)
            elif worker in self._loads:
                self._loads[worker] -= 1
            if batch is not END:
                self._note_received(number, worker)
            self._send_next()
            if batch is not END:
                return batch
        return END

    def _note_received(self, number: int, worker: int) -> None:
        progress, is_stream = self.progress, self.config.is_iterable
        progress.received(progress.count if is_stream else number)
        progress.turn = worker + 1
        if is_stream:
            progress.readers[worker].taken += 1
