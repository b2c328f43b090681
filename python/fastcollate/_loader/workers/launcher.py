"""The multiprocessing context that torch's iterator gets from us. Torch still runs the workers."""

import ctypes
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.queues import Queue
from typing import Any

from ..._compat import processes
from ..._compat.loaders import ExceptionWrapper
from ..._errors import UntouchableError
from ..._ipc import transport
from ..._ipc.pickled_dataset import PickledDataset, is_handle
from ..._memory import fallbacks
from ..source import Failure
from . import errors
from .results import Results

_results: "Queue[object]"  # in a worker: its queue

# The garbage collector would close an iterator's queues before the iterator could stop its workers.
_unreleased: set["Launcher"] = set()


def post(key: object, message: object) -> None:
    """Sends a message from this worker, ahead of the result of its task."""
    _results.put((key, message))


def _report_unsent(error: BaseException, message: object) -> None:
    """The queue's own handler only prints, and the loader would wait for the batch for ever."""
    if not isinstance(message, tuple) or not isinstance(error, Exception):
        return
    key, result = message
    if isinstance(result, ExceptionWrapper):  # whose class cannot be pickled
        post(key, errors.from_wrapper(result))
    elif not isinstance(result, Failure):
        post(key, errors.from_error(error, "while a DataLoader worker sent its result"))


def _keep_from_children(writer: Connection) -> None:
    """Lets the pipe end when this worker dies, even if a process that it started lives on."""
    if sys.platform != "win32":
        os.set_inheritable(writer.fileno(), False)
        os.register_at_fork(after_in_child=writer.close)


def _run(
    loop: Callable[..., None],
    common: dict[int, object],
    own: dict[int, object],
    results: "Queue[object]",
    up: ctypes.c_double,
) -> None:
    global _results
    _results = results
    processes.on_unsendable(results, _report_unsent)
    _keep_from_children(processes.pipe_of(results)[1])
    transport.install()
    up.value = up.value or time.time()
    try:
        loop(*(value for _, value in sorted((common | own).items())))
    finally:
        results.cancel_join_thread()  # nobody is waiting for what is left


class _Flag:
    """An ``Event`` with no lock for a killed worker to be holding."""

    def __init__(self, context: BaseContext) -> None:
        self._value = context.RawValue("b")

    def set(self) -> None:
        self._value.value = 1

    def is_set(self) -> bool:
        return bool(self._value.value)


class Launcher(BaseContext):
    def __init__(self, context: Any) -> None:
        self._context = context or multiprocessing.get_context()
        self._pickled: PickledDataset | None = None
        self._common: dict[int, object] | None = None
        self._asked_for_results = False
        self._begun, self._up = time.time(), self._context.RawValue("d")
        self.results = Results()
        self.task_queues: list[Queue[object]] = []
        _unreleased.add(self)

    @property
    def startup_seconds(self) -> float:
        """Until the first worker was ready to load."""
        return max(0.0, float(self._up.value) - self._begun)

    def Queue(self, maxsize: int = 0) -> Any:
        if not self._asked_for_results:  # torch makes that queue first
            self._asked_for_results = True
            return self.results
        self.task_queues.append(tasks := self._context.Queue())
        processes.prepare_to_close(tasks)
        processes.give_on_start(*processes.pipe_of(tasks))
        return tasks

    def Event(self) -> Any:
        return _Flag(self._context)

    def Process(self, target: Callable[..., None], args: tuple[object, ...]) -> Any:
        results = self.results.add_queue(self._context)
        own = {
            position: results if value is self.results else value
            for position, value in enumerate(args)
            if value is self.results or isinstance(value, (int, _Flag)) or is_handle(value)
        }
        if self._common is None:  # the dataset and the functions
            self._common = {at: value for at, value in enumerate(args) if at not in own}
            if self._context.get_start_method() != "fork":
                try:
                    self._pickled = PickledDataset(self._common)
                except UntouchableError:
                    raise
                except Exception as error:  # multiprocessing may succeed, or else will say why
                    fallbacks.count("dataset pickled for each worker", type(error).__name__)
        arguments = target, self._pickled or self._common, own, results, self._up
        self.results.processes.append(self._context.Process(target=_run, args=arguments))
        return self.results.processes[-1]

    def all_started(self) -> None:
        self.results.seal()
        if self._pickled:
            self._pickled.close()
        self._pickled = self._common = None

    def release(self) -> None:
        """Closes the pipes, once the workers are gone."""
        _unreleased.discard(self)
        self.results.release()
        for tasks in self.task_queues:
            processes.close_queue(tasks, 0.2)
        self.task_queues = []
