"""Whole batches: each is fetched by one process or thread, or by the consumer itself."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .. import _tree
from .._compat import tensors, thread_generators
from .._compat.fetching import Fetcher, has_ended, make_fetcher, stream_of
from .._compat.loaders import fetcher_of, pin_batch
from .._compat.thread_generators import Seeded
from .._memory import pinning, settings
from .config import LoaderConfig
from .resume import random_states
from .resume.progress import Progress
from .scheduler import Scheduler
from .source import END, Failure
from .workers.threads import stop_if_cancelled


class _Ended(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(())


class InlineSource:
    """A `Source` with no workers. It lasts for one epoch."""

    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        seeding = progress.seed_generator(config.generator)
        if config.generator or not config.is_iterable:  # a stream's replay repeats the global draw
            config = config.replace(generator=seeding)
        self._progress = progress
        self._recorder = recorder = progress.recorder(True) if config.is_iterable else None
        if recorder is not None:
            recorder.begin()
            config = config.replace(dataset=_Ended()) if recorder.ended else config
        self._batches: Iterator[Any] = iter(config.torch_loader())
        if recorder is not None:
            self._fetcher = fetcher_of(self._batches)
            recorder.opened(
                stream_of(self._fetcher), self._batches.__next__, progress.resumed_random
            )
            random_states.restore(progress.resumed_random)
            progress.live = recorder.snapshot

    def take(self) -> Any:
        if self._recorder is not None and not self._recorder.reads:
            self._recorder.note_first_read()
        try:
            batch = next(self._batches, END)
        except Exception as error:
            batch = Failure(error)
        if (recorder := self._recorder) is not None:
            recorder.ended = batch is END or has_ended(self._fetcher)
            if batch is not END:
                self._progress.count += 1
                self._progress.readers[0].taken = recorder.reads = recorder.reads + 1
        try:
            return batch
        finally:
            del batch  # an error's traceback holds this frame

    def restart(self) -> None:
        raise NotImplementedError

    def alive(self) -> bool:
        return False

    def close(self, *, abruptly: bool = False) -> None:
        if self._recorder is not None:  # before the stream is dropped, which may change its state
            self._progress.readers[0].note(self._recorder.snapshot())
        self._progress.live = self._recorder = self._fetcher = None
        self._batches = iter(())


class _Cancellable(list[Any]):
    def __iter__(self) -> Iterator[Any]:
        for index in super().__iter__():
            stop_if_cancelled()
            yield index


class _FetchBatch:
    """A worker's job. Gives `END` for each task from the end of an iterable to the next epoch."""

    def __init__(self, config: LoaderConfig, pins: bool, progress: Progress) -> None:
        self._progress = progress if config.uses_threads else None  # for the batches' seeds
        records = config.is_iterable or not config.uses_threads or config.num_workers == 1
        self._recorder = progress.recorder(not config.uses_threads) if records else None
        self._arguments = config.dataset, config.batched, config.collate_fn, config.drop_last
        self._is_iterable, threads = config.is_iterable, config.uses_threads
        self._pin_memory = pins  # as on torch's iterators, where our collate functions look for it
        by_sample = config.batched and not getattr(config.dataset, "__getitems__", None)
        self._cancellable = threads and by_sample
        self._current: tuple[int, Fetcher | None] = -1, None  # an epoch, and its fetcher until END

    def __call__(self, task: tuple[int, int, Any, pinning.Stock | None]) -> Any:
        epoch, number, indices, stock = task
        if stock is not None:
            pinning.use_stock(stock)
        if self._current[0] != epoch:
            self._begin(epoch, indices)
        batch = self.fetch_batch(number, indices)
        return self._recorder.mark(batch) if self._recorder else batch

    def _seed(self, number: int) -> None:
        if self._progress is not None:
            thread_generators.use(Seeded(functools.partial(self._progress.seed, number)))

    def _begin(self, epoch: int, indices: Any) -> None:
        recorder = self._recorder
        if recorder is not None:
            recorder.begin()
            self._seed(-1)
        fetcher = None if recorder and recorder.ended else make_fetcher(*self._arguments)
        self._current = epoch, fetcher
        if recorder and fetcher and self._is_iterable:

            def read_again() -> None:
                self._seed(recorder.reads)
                fetcher.fetch(indices)

            shared = self._progress.resumed_random if self._progress else None
            recorder.opened(stream_of(fetcher), read_again, shared)

    def fetch_batch(self, number: int, indices: Any) -> Any:
        epoch, fetcher = self._current
        if fetcher is None:
            return END
        self._seed(number)
        stream = self._recorder if self._is_iterable else None
        try:
            return fetcher.fetch(_Cancellable(indices) if self._cancellable else indices)
        except StopIteration:
            if stream is None:
                raise
            self._current = epoch, None
            return END
        finally:
            if stream is not None:
                stream.reads += 1
                stream.ended = self._current[1] is None or has_ended(fetcher)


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

    def finish(self, number: int, batch: Any) -> Any:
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


def _pin_if_asked(leaf: Any, stock: pinning.Stock) -> object:
    plain = type(leaf) is torch.Tensor and not leaf.requires_grad and tensors.describe(leaf)
    if plain and stock.was_short_of(leaf):
        return pinning.pinned_copy(leaf, settings.share().threads)
    return leaf


class BatchScheduler(Scheduler):
    """Deals batches to the workers in turn, as torch does, skipping those whose iterable has ended.

    One thread reads an iterable: ``get_worker_info`` cannot tell several which share to take.
    """

    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        self._pending: dict[int, int] = {}  # the worker of each batch not yet taken, oldest first
        self._arrived: dict[int, Any] = {}
        self._replays = config.is_iterable and config.uses_threads and progress.readers[0].taken > 0
        if config.is_iterable and config.uses_threads:
            depth = config.depth * config.num_workers
            config = config.replace(num_workers=1, prefetch_factor=depth, in_order=True)
        pins = config.uses_threads and config.pin_memory and pinning.possible()
        self._pinning = _ThreadPinning(pins) if config.uses_threads else None
        super().__init__(_FetchBatch(config, pins, progress), config, progress)

    def _begin(self, indices: Iterator[Any]) -> None:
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
        if self.config.batched and type(indices) in (list, np.ndarray):
            indices = indices.copy()  # a sampler may refill it before a worker has read it
        if self.config.in_order:
            while (worker := next(self._turns)) not in loads:
                pass
        else:
            worker = min(loads, key=loads.__getitem__)
        self._pending[number := next(self._numbers)] = worker
        loads[worker] += 1
        stock = self._pinning.stock_for(number) if self._pinning else None
        self._send(worker, number, (self._epoch, self.progress.number(number), indices, stock))

    def _wait(self) -> tuple[int, Any]:
        """The batch that is next, and its number."""
        if not self.config.in_order:
            return self._receive()
        number = next(iter(self._pending))
        while number not in self._arrived:
            self._arrived.update([self._receive()])
        return number, self._arrived.pop(number)

    def take(self) -> Any:
        while self._pending:
            number, batch = self._wait()
            worker = self._pending.pop(number)
            batch = self.progress.unmarked(worker, batch)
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
