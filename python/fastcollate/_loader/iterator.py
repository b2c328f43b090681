"""The iterator of a `DataLoader`: picks a source, and sees that it is always closed."""

import dataclasses
import sys
import time
import warnings
from collections.abc import Sized
from multiprocessing.process import BaseProcess

import torch

from .._collate.request import request_for
from .._compat import modes
from .._compat.eager import eager
from .._compat.loaders import BaseIterator
from .._errors import WorkerError
from .._memory import accelerator
from .batches import BatchScheduler
from .chunks import ChunkScheduler
from .config import LoaderConfig
from .device import Moved, Prefetched
from .inline import InlineSource
from .resume.loops import Loop, serving
from .resume.progress import Progress
from .source import END, Failure, Source
from .split import SplitScheduler
from .workers.processes import DataPipeSource, Processes


@dataclasses.dataclass
class StartupStats:
    """Where the time of a loader's past iterators went."""

    startup: float = 0
    total: float = 0
    warned: bool = False


def _for_transfer(config: LoaderConfig) -> LoaderConfig:
    """Returns the arguments that suit ``device=``: a batch that is built here is built pinned."""
    if (device := config.device) is None or device.type != "cuda":
        return config
    in_processes = config.num_workers > 0 and not config.uses_threads
    config = config.replace(pin_memory=False)  # torch's step would pin past the memory limit
    request = None if in_processes else request_for(config.collate_fn)
    if not in_processes:  # torch pins by way of a device with a context, or makes one on device 0
        accelerator.copy_stream(device)
    if request is None or request.collate.pin_memory is not None:
        return config
    return config.replace(collate_fn=request.always_pinning())


def _open(config: LoaderConfig, progress: Progress) -> Source:
    if config.num_workers == 0:
        return InlineSource(config, progress)
    if config.is_datapipe:
        return DataPipeSource(config, progress)
    if config.split_batches:
        return SplitScheduler(config, progress)
    # A persistent worker would keep what it has drawn and read for items that the loop never got.
    may_read_far = config.has_fixed_order and not config.persistent_workers
    if config.chunked and may_read_far and not (config.batched or config.uses_threads):
        return ChunkScheduler(config, progress)
    return BatchScheduler(config, progress)


class Iterator(BaseIterator):  # type: ignore[misc]
    """An error of the dataset takes its batch's place, and ``next`` may be called again.

    Any other, such as a dead worker, a timeout or Ctrl-C, stops the workers and ends the epoch.
    """

    _source: Source | None = None
    lags = False  # whether the loop uses each batch only when it has asked for the next

    def __init__(
        self,
        config: LoaderConfig,
        startup: StartupStats | None = None,
        length: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`length` is the number of items that an iterable dataset has said that it has."""
        self._length, self._yielded = length, 0
        self._config, self._startup = config, startup or StartupStats()
        self._begun, self._failed = time.monotonic(), False
        self.progress = progress = progress or Progress(config)
        self.loop = Loop(self, config.persistent_workers)
        self._source = source = _open(_for_transfer(config), progress)
        workers = getattr(source, "workers", source)
        self._processes = workers if isinstance(workers, Processes) else None
        if config.device is not None and config.device.type == "cuda":
            self._source = Prefetched(source, config.device, progress.hold)
        elif config.device is not None:
            self._source = Moved(source, config.device)

    def __iter__(self) -> "Iterator":
        return self

    def __len__(self) -> int:
        sampler = self._config.index_sampler
        if not isinstance(sampler, Sized):
            raise TypeError(f"object of type {type(sampler).__name__!r} has no len()")
        return len(sampler)

    @eager
    def __next__(self) -> object:
        if self._source is None:
            if self._failed:
                raise WorkerError(
                    "this epoch has failed. Iterate over the loader to start another."
                )
            raise StopIteration
        try:
            if self.lags and not isinstance(self._source, Prefetched):
                self.progress.hold()
            if modes.is_profiling():
                with torch.autograd.profiler.record_function("enumerate(DataLoader)#fastcollate"):
                    batch = self._source.take()
            else:
                batch = self._source.take()
            if batch is END and self._processes is not None:
                self._processes.raise_if_crashed()
        except BaseException:
            self._fail()
            raise
        if batch is END:
            self.progress.finish()
            if not self._config.persistent_workers:
                self.close()
            raise StopIteration
        if serving[0] is not (loop := self.loop):
            loop.take_turn()
        loop.batches += 1
        if type(batch) is Failure:
            batch.throw()
        self._yielded += 1
        if self._length is not None and self._yielded == self._length + 1:
            self._warn_of_duplicates()
        return batch

    def _warn_of_duplicates(self) -> None:
        """Warns in words that start as torch's do, since people filter by those."""
        warnings.warn(
            f"Length of IterableDataset {self._config.dataset} was reported to be {self._length}, "
            "but more items have been fetched. Each worker gets a copy of the dataset, which "
            "must pick its share by get_worker_info().",
            stacklevel=3,
        )

    def restart(self, length: int | None = None) -> bool:
        """Starts another epoch on the same workers. Returns False if some of them are gone."""
        self._length, self._yielded = length, 0
        try:
            if self._source is not None and self._source.alive():
                self.progress.restart()
                self._source.restart()
                self.loop = Loop(self, True)
                return True
            if self._processes is not None:
                self._processes.raise_if_crashed()
        except BaseException:
            self._fail()
            raise
        self._fail()
        return False

    def _fail(self) -> None:
        self._failed = True
        self.close(abruptly=True)

    def close(self, *, abruptly: bool = False) -> None:
        source, self._source = self._source, None
        if source is not None:
            if self._processes is not None:
                self._startup.startup += self._processes.launcher.startup_seconds
                self._processes = None
            self._startup.total += time.monotonic() - self._begun
            source.close(abruptly=abruptly)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def __getstate__(self) -> object:
        raise TypeError("a DataLoader's iterator cannot be pickled")

    # Programs reach for these two on torch's iterator.
    _shutdown_workers = close

    @property
    def _workers(self) -> list[BaseProcess]:
        return [] if self._processes is None else list(self._processes.processes)
