"""The jobs of workers that each fetch whole batches."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._compat import thread_generators
from .._compat.fetching import Fetcher, make_fetcher
from .._compat.thread_generators import Seeded
from .._memory import pinning
from .config import LoaderConfig
from .refilling import collate_for_thread
from .resume.progress import Progress
from .source import END
from .workers.threads import stop_if_cancelled

Task = tuple[int, int, Any, pinning.Stock | None]  # the epoch, the batch's number and its indices


class _Cancellable(list[object]):
    def __iter__(self) -> Iterator[object]:
        for index in super().__iter__():
            stop_if_cancelled()
            yield index


class _Fetching:
    """Calls torch's fetcher for a worker."""

    def __init__(self, config: LoaderConfig, pins: bool, progress: Progress) -> None:
        threads = config.uses_threads
        self._progress = progress if threads else None  # for the batches' seeds
        collate_fn = collate_for_thread(config) if threads else config.collate_fn
        self._arguments = config.dataset, config.batched, collate_fn, config.drop_last
        self._pin_memory = pins  # as on torch's iterators, where our collate functions look for it
        by_sample = config.batched and not getattr(config.dataset, "__getitems__", None)
        self._cancellable = threads and by_sample

    def open(self) -> tuple[Fetcher, Callable[[int, object], object]]:
        """Returns a new fetcher, and a function that gives a batch from its number and indices."""
        self._seed(-1)
        fetcher = make_fetcher(*self._arguments)
        return fetcher, functools.partial(self.fetch_batch, fetcher)

    def _seed(self, number: int) -> None:
        if self._progress is not None:
            thread_generators.use(Seeded(functools.partial(self._progress.seed, number)))

    def fetch_batch(self, fetcher: Fetcher, number: int, indices: Any) -> object:
        self._seed(number)
        return fetcher.fetch(_Cancellable(indices) if self._cancellable else indices)


class FetchFromMap:
    """A worker's job for a map-style dataset. Several threads share one, which records nothing."""

    def __init__(self, config: LoaderConfig, pins: bool, progress: Progress) -> None:
        records = not config.uses_threads or config.num_workers == 1
        self.recorder = progress.map_recorder() if records else None
        self._fetching, self._epoch = _Fetching(config, pins, progress), -1

    def __call__(self, task: Task) -> object:
        epoch, number, indices, stock = task
        if stock is not None:
            pinning.use_stock(stock)
        if epoch != self._epoch:
            self._fetch = self._fetching.open()[1]
            self._epoch = epoch
            if self.recorder:
                self.recorder.begin(functools.partial(self._fetch, -1))
        batch = self._fetch(number, indices)
        return self.recorder.mark(batch, indices) if self.recorder else batch


class FetchFromStream:
    """A worker's job for a stream. It gives `END` from the stream's end to the next epoch."""

    def __init__(self, config: LoaderConfig, pins: bool, progress: Progress) -> None:
        self.recorder = progress.stream_recorder()
        self._fetching, self._epoch = _Fetching(config, pins, progress), -1

    def __call__(self, task: Task) -> object:
        epoch, _, indices, stock = task
        if stock is not None:
            pinning.use_stock(stock)
        if epoch != self._epoch:
            self.recorder.open(self._fetching.open, indices)
            self._epoch = epoch
        try:
            batch = self.recorder.read(indices)
        except StopIteration:
            batch = END
        return self.recorder.mark(batch)
