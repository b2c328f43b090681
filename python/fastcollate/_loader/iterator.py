"""The iterator of a `DataLoader`: picks a source, and sees that it is always closed."""

import dataclasses
import sys
import time
from typing import Any

import torch

from .._collate.api import Collate, stack
from .._errors import WorkerError
from .._memory import cuda
from .chunks import Chunked
from .config import Plan
from .device import Moved, Prefetched
from .fetching import InlineSource, Threaded
from .source import END, Failure, Source
from .split import Split
from .workers.processes import Processes

_profiling = torch._C._autograd._profiler_enabled


@dataclasses.dataclass
class StartupStats:
    """Where the time of a loader's past iterators went."""

    startup: float = 0
    total: float = 0
    warned: bool = False


def with_pinning(plan: Plan) -> Plan:
    """Has `stack` pin where that saves a copy, and turns torch's pin step off where we transfer."""
    transfers = plan.device is not None and plan.device.type == "cuda"
    in_processes = plan.num_workers > 0 and plan.worker_method != "thread"
    wanted = not in_processes if transfers else plan.pin_memory
    pins = wanted and plan.collate_fn is stack and cuda.backend.available()
    collate = Collate(pin_memory=True) if pins else plan.collate_fn
    return Plan(plan, collate_fn=collate, pin_memory=plan.pin_memory and not transfers)


def _open(plan: Plan) -> Source:
    if plan.num_workers == 0:
        return InlineSource(plan)
    if plan.split_batches:
        return Split(plan)
    if plan.worker_method == "thread":
        return Threaded(plan)
    if plan.chunked and not plan._auto_collation and not plan.is_datapipe:
        return Chunked(plan)
    return Processes(plan)


class Iterator:
    """An error of the dataset takes its batch's place, and ``next`` may be called again.

    Any other, such as a dead worker, a timeout or Ctrl-C, stops the workers and ends the epoch.
    """

    _source: Source | None = None

    def __init__(self, plan: Plan, ledger: StartupStats | None = None) -> None:
        self._plan, self._ledger = plan, ledger or StartupStats()
        self._begun, self._failed = time.monotonic(), False
        self._source = source = _open(with_pinning(plan))
        workers = getattr(source, "workers", source)
        self._processes = workers if isinstance(workers, Processes) else None
        if plan.device is not None:
            self._source = (Prefetched if plan.device.type == "cuda" else Moved)(
                source, plan.device
            )

    def __iter__(self) -> "Iterator":
        return self

    def __len__(self) -> int:
        return len(self._plan._index_sampler)

    def __next__(self) -> Any:
        if self._source is None:
            if self._failed:
                raise WorkerError(
                    "this epoch has failed. Iterate over the loader to start another."
                )
            raise StopIteration
        try:
            if _profiling():
                with torch.autograd.profiler.record_function("enumerate(DataLoader)#fastcollate"):
                    batch = self._source.take()
            else:
                batch = self._source.take()
        except BaseException:
            self._fail()
            raise
        if type(batch) is Failure:
            batch.throw()
        if batch is END:
            if not self._plan.persistent_workers:
                self.close()
            raise StopIteration
        return batch

    def restart(self) -> bool:
        """Starts another epoch on the same workers. False if they are no longer all there."""
        try:
            if self._source is not None and self._source.alive():
                self._source.restart()
                return True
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
                self._ledger.startup += self._processes.launcher.startup_seconds
                self._processes = None
            self._ledger.total += time.monotonic() - self._begun
            source.close(abruptly=abruptly)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def __getstate__(self) -> Any:
        raise TypeError("a DataLoader's iterator cannot be pickled")

    # Programs reach for these two on torch's iterator.
    _shutdown_workers = close

    @property
    def _workers(self) -> list[Any]:
        return [] if self._processes is None else self._processes._workers
