"""Worker threads. They share one queue of tasks, and the loader's own dataset."""

import atexit
import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._compat import thread_generators
from ..._compat.loaders import STATUS_CHECK_SECONDS
from ..._errors import WorkerError
from ..._memory import accelerator, pinning, placement
from ..._torch_state import TorchState
from ..config import LoaderConfig
from ..source import GRACE_SECONDS, Failure

_Entry = tuple[threading.Event, TorchState, object, object]  # and last, a key and a task

_current = threading.local()  # `cancelled`: the event of the task that this thread is running
_running: weakref.WeakSet["Threads"] = weakref.WeakSet()


class _Cancelled(BaseException):
    """Passes any ``except Exception`` of the dataset's."""


def stop_if_cancelled() -> None:
    """For a job to call between samples."""
    cancelled = getattr(_current, "cancelled", None)
    if cancelled is not None and cancelled.is_set():
        raise _Cancelled


class _Work:
    """Holds what the threads share that can lead to the user's objects, and so to the loader.

    An idle thread refers to it only weakly. Otherwise a loader in a reference cycle would never
    become garbage, and nothing would end its threads.
    """

    def __init__(self, job: Callable[[Any], object], config: LoaderConfig) -> None:
        self._job, self._init = job, config.worker_init_fn
        self._device = accelerator.chosen_device()
        self._started: set[int] = set()
        self.results: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()

    def run(self, worker_id: int, entry: _Entry) -> None:
        _current.cancelled, state, key, task = entry
        try:
            stop_if_cancelled()
            if worker_id not in self._started:
                self._start(worker_id)
            with state.applied(), placement.as_in_worker():
                self.results.put((key, self._job(task)))
        except _Cancelled:
            pass
        except BaseException as error:
            self.results.put((key, Failure(error)))
        finally:
            thread_generators.forget()  # whose seed comes from an object that holds the dataset

    def _start(self, worker_id: int) -> None:
        if self._device:  # for a dataset that uses CUDA itself
            torch.cuda.set_device(self._device)
        if self._init is not None:
            self._init(worker_id)
        self._started.add(worker_id)


def _serve(
    worker_id: int, find_work: weakref.ref[_Work], tasks: queue.SimpleQueue[_Entry | None]
) -> None:
    pinning.use_stock()
    while (entry := tasks.get()) is not None and (work := find_work()) is not None:
        work.run(worker_id, entry)
        del entry, work


class Threads:
    """`Workers`. A thread cannot be killed: one that is stuck is left to end by itself."""

    def __init__(self, job: Callable[[Any], object], config: LoaderConfig) -> None:
        self._timeout = config.timeout
        self._tasks: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self._work = _Work(job, config)
        self._cancelled, self._state = threading.Event(), TorchState()
        self._threads: list[threading.Thread] = []
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        _running.add(self)
        try:
            for number in range(config.num_workers):
                arguments = number, weakref.ref(self._work), self._tasks
                name = f"fastcollate-worker-{number}"
                thread = threading.Thread(None, _serve, name, arguments, daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self._tasks.put(None)  # for one that started just as we were interrupted
            self.close()
            raise

    def send(self, worker: int, key: object, task: object) -> None:
        """To whichever thread is free first."""
        self._tasks.put((self._cancelled, self._state, key, task))

    def receive(self) -> tuple[Any, object]:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._work.results.get(timeout=self._timeout or STATUS_CHECK_SECONDS)
            if self._timeout:
                raise WorkerError(f"DataLoader timed out after {self._timeout} seconds")
            if not self.alive():
                raise WorkerError("the DataLoader's threads are gone, as they are after a fork")

    def cancel(self) -> None:
        self._cancelled.set()
        self._cancelled, self._state = threading.Event(), TorchState()

    def alive(self) -> bool:
        return bool(self._threads) and all(thread.is_alive() for thread in self._threads)

    def close(self, *, abruptly: bool = False) -> None:
        threads, self._threads = self._threads, []
        self._cancelled.set()
        for _ in threads:
            self._tasks.put(None)
        deadline = time.monotonic() + (GRACE_SECONDS if abruptly else STATUS_CHECK_SECONDS)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        while not self._work.results.empty():
            self._work.results.get()


def _close_all() -> None:
    """A daemon thread that is inside torch when the interpreter ends can abort the process."""
    for threads in list(_running):
        threads.close()
