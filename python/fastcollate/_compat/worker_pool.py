"""Torch's multiprocessing iterator, used for its worker processes.

Torch starts, seeds and stops them, and runs the pin thread. Given a loader whose sampler is empty
it schedules nothing, and `send` and `receive` use its queues.

Torch's SIGCHLD handler does not watch these workers. It raises in whatever code the main thread is
running, even once the loader has reported the same death.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from .._errors import WorkerError
from . import attribute, private, require
from .loaders import ExceptionWrapper

_FEATURE = "loading in worker processes"
_ITERATOR = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
_METHODS = (
    "_get_data",
    "_mark_worker_as_unavailable",
    "_process_data",
    "_reset",
    "_shutdown_workers",
)
_Iterator = private(_ITERATOR, _FEATURE)
_methods = [private(f"{_ITERATOR}.{name}", _FEATURE) for name in _METHODS]
_remove_worker_pids = private("torch._C:_remove_worker_pids", _FEATURE)
_Base: Any = _Iterator or object

WORKER_LOST = object()  # the key of a message that says how a worker ended


def check() -> None:
    require(_Iterator, *_methods, _remove_worker_pids, ExceptionWrapper)


class WorkerPool(_Base):  # type: ignore[misc]
    """The worker processes of torch's iterator. Call `start` once before anything else.

    Args:
        dismissed: Gains the number of each worker that is told to exit while it still lives.
        on_error: Makes the result that stands for a worker's ``ExceptionWrapper``.
    """

    _shutdown = True  # until torch has something to shut down

    def __init__(self, dismissed: set[int], on_error: Callable[[Any], object]) -> None:
        self._pid, self._dismissed, self._on_error = os.getpid(), dismissed, on_error

    def start(self, loader: DataLoader[object]) -> None:
        self._loader = loader
        try:
            super().__init__(loader)
        finally:
            self._leave_signal_handler()
        self._task_queues = attribute(self, "_index_queues", _FEATURE)

    def _leave_signal_handler(self) -> None:
        self._worker_pids_set = False
        with contextlib.suppress(ValueError):  # they were never registered, or no longer are
            _remove_worker_pids(id(self))

    def send(self, worker: int, key: object, task: object) -> None:
        self._task_queues[worker].put((key, task))

    def receive(self) -> tuple[Any, Any]:
        key, result = self._get_data()
        return key, self._unwrap(result)

    def restart(self) -> None:
        """Starts another epoch of torch's own scheduling."""
        self._reset(self._loader)

    def stop(self) -> None:
        self._shutdown_workers()

    def kill(self, workers: Sequence[BaseProcess], grace_seconds: float) -> None:
        """Stops the workers even if some are dead or stuck, or if `start` has failed."""
        self._leave_signal_handler()  # which may have interrupted `start`
        self._dismissed.update(range(len(workers)))
        if workers and not self._shutdown:
            self._workers_done_event.set()
            for tasks in self._index_queues:
                tasks.put(None)
        deadline = time.monotonic() + grace_seconds
        try:
            for worker in workers:
                worker.join(max(0, deadline - time.monotonic()))
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        if not hasattr(self, "_workers_status"):  # the start failed halfway
            self._shutdown = True
        self._shutdown_workers()

    def _get_data(self) -> tuple[object, object]:
        key, result = super()._get_data()
        if key is WORKER_LOST:
            raise WorkerError(result)
        return key, result

    def _unwrap(self, result: object) -> object:
        return self._on_error(result) if isinstance(result, ExceptionWrapper) else result

    def _process_data(self, data: object, *worker: int) -> object:
        return super()._process_data(self._unwrap(data), *worker)

    def _mark_worker_as_unavailable(self, worker_id: int, shutdown: bool = False) -> None:
        if self._workers[worker_id].is_alive():  # torch also calls this for one that it found dead
            self._dismissed.add(worker_id)
        super()._mark_worker_as_unavailable(worker_id, shutdown)

    def _shutdown_workers(self) -> None:
        # A forked child must not stop its parent's workers. At exit, globals may be gone.
        if os is not None and self._pid == os.getpid():
            super()._shutdown_workers()
