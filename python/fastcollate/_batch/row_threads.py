"""The threads that load the rows of one batch."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .._compat import modes
from .._memory import pinning
from .._pickling import stored_as
from .._torch_state import TorchState


class _Job:
    """Hands rows out one by one, and none after a failure."""

    def __init__(self, count: int, task: Callable[[int], None]) -> None:
        self._task: Callable[[int], None] | None = task  # None once the caller has left
        self._state = TorchState()
        self._changed = threading.Condition()  # guards the three below
        self._rows = iter(range(count))
        self._busy: set[int] = set()  # the threads that are inside the task
        self.failures: dict[int, BaseException] = {}

    def _next_row(self) -> int | None:
        with self._changed:
            row = None if self.failures else next(self._rows, None)
            if row is None:
                self._busy.discard(threading.get_ident())
                self._changed.notify_all()
            else:
                self._busy.add(threading.get_ident())
            return row

    def work(self) -> None:
        with self._state.applied():
            while (row := self._next_row()) is not None:
                try:
                    assert self._task is not None
                    self._task(row)
                except BaseException as error:
                    with self._changed:  # Ctrl-C goes before any error
                        self.failures[row if isinstance(error, Exception) else -1] = error

    def finish(self) -> None:
        """Waits for the rows being loaded, but not for a helper that has yet to begin."""
        with self._changed:
            self._rows = iter(())
            self._busy.discard(threading.get_ident())
            self._changed.wait_for(lambda: not self._busy)
        self._task = None  # such a helper must not keep the batch alive


@stored_as("RowThreadPool")
class RowThreadPool:
    """The caller and `threads - 1` helpers.

    Helpers last from batch to batch, so that a dataset can keep a connection in each. They start in
    the process that first needs them, and end when the pool is dropped.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers: tuple[int, ThreadPoolExecutor] | None = None  # and the pid that has them

    def __reduce__(self) -> tuple[type["RowThreadPool"], tuple[int]]:
        return RowThreadPool, (self.threads,)

    def _executor(self) -> ThreadPoolExecutor:
        if self._helpers is None or self._helpers[0] != os.getpid():
            self._helpers = (
                os.getpid(),
                ThreadPoolExecutor(self.threads - 1, "fastcollate-rows", pinning.use_stock),
            )
        return self._helpers[1]

    def run(self, count: int, task: Callable[[int], None]) -> None:
        """Calls `task` for each row. If any fail, raises the error of the earliest."""
        if self.threads == 1 or modes.torch_is_watching():  # a mode sees only its own thread
            for row in range(count):
                task(row)
            return

        job = _Job(count, task)
        try:
            with contextlib.suppress(RuntimeError):  # no thread to be had: the rest do its share
                for _ in range(min(self.threads, count) - 1):
                    self._executor().submit(job.work)
            job.work()
        finally:
            job.finish()
        try:
            if job.failures:
                raise job.failures[min(job.failures)]
        finally:
            job.failures.clear()  # or the traceback and the job would hold each other


class TaskQueue:
    """Tasks that a pool's helpers begin while the caller is still adding more.

    As a context manager, it leaves no task running.
    """

    def __init__(self, pool: RowThreadPool) -> None:
        self._pool, self._state = pool, TorchState()
        self._helpers = 0 if modes.torch_is_watching() else pool.threads - 1
        self._changed = threading.Condition()  # guards the four below
        self._tasks: collections.deque[Callable[[], None]] = collections.deque()
        self._called = 0  # helpers that have been asked to work, and have not left
        self._busy: set[int] = set()  # the threads that are inside a task
        self._failures: list[BaseException] = []

    def add(self, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks.append(task)
            if self._called >= self._helpers:
                return
            self._called += 1
        with contextlib.suppress(RuntimeError):  # no thread to be had: the caller does its share
            self._pool._executor().submit(self._help)

    def _next_task(self, is_helper: bool) -> Callable[[], None] | None:
        with self._changed:
            if self._tasks and not self._failures:
                self._busy.add(threading.get_ident())
                return self._tasks.popleft()
            self._called -= is_helper
            self._busy.discard(threading.get_ident())
            self._changed.notify_all()
            return None

    def _work(self, is_helper: bool) -> None:
        while (task := self._next_task(is_helper)) is not None:
            try:
                task()
            except BaseException as error:
                self._failures.append(error)
            del task  # A helper must not keep the batch alive.

    def _help(self) -> None:
        with self._state.applied():
            self._work(is_helper=True)

    def _stop(self) -> None:
        """Waits for the tasks that have begun, but not for a helper that has yet to begin."""
        with self._changed:
            self._tasks.clear()
            self._busy.discard(threading.get_ident())
            self._changed.wait_for(lambda: not self._busy)

    def finish(self) -> None:
        """Works until every task is done. If any fail, raises one's error, and Ctrl-C first."""
        self._work(is_helper=False)
        self._stop()
        if self._failures:
            raise min(self._failures, key=lambda error: isinstance(error, Exception))

    def __enter__(self) -> "TaskQueue":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._failures.clear()  # or the traceback and the queue would hold each other
