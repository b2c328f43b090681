"""Runs the user's dataset and sampler in a child, so that the real loader finds them as they were.

A trial must not advance a sampler, fill a cache, move a file's offset or drain a queue.
"""

import contextlib
import errno
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch

from .._compat.processes import give_on_start
from .._errors import OutOfTimeError, UntouchableError, WorkerError
from .._ipc import orphans
from .._ipc.pickled_dataset import PickledDataset
from .._ipc.unsharing import nothing_shared
from .._loader.source import Failure
from .._loader.workers import deaths, errors
from .._memory import stores
from . import inherited, mappings

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

CAN_FORK = sys.platform == "linux"

_USES_CHANNEL = (
    "cannot tune this loader: it uses a pipe, a queue, a socket or a manager's proxy, which may "
    "give its data only once, or it writes to an open file.\nTune a loader over a stand-in."
)
_WRITES_SHARED_MEMORY = (
    "cannot tune this loader: it writes to shared memory that a trial cannot copy, such as an "
    f"anonymous mapping of over {mappings.MOST_COPIED >> 20} MiB.\nTune a loader over a stand-in."
)


def summary(error: Exception) -> str:
    """Returns the line of a trial's error that gives the cause. Most end with a traceback."""
    lines = str(error).strip().splitlines() or [repr(error)]
    return lines[0 if isinstance(error, UntouchableError) else -1]


class Isolation:
    """Forks for each call. Without fork, it spawns.

    Attributes:
        moved: The open files whose offsets the calls have moved.
        startup: The seconds that spawned children have taken to start.
    """

    def __init__(self) -> None:
        self.moved: set[str] = set()
        self.startup = 0.0

    def run(self, function: Callable[[_Input], _Output], value: _Input, seconds: float) -> _Output:
        """Returns ``function(value)``, as a child computes it within that many seconds."""
        with contextlib.nullcontext() if CAN_FORK else nothing_shared():
            return self._run(function, value, seconds)

    def _run(self, function: Callable[[_Input], _Output], value: _Input, seconds: float) -> _Output:
        descriptors, start = inherited.open_descriptors() if CAN_FORK else None, time.perf_counter()
        call: Any = (function, value) if CAN_FORK else PickledDataset((function, value))
        reading, writing = multiprocessing.Pipe(duplex=False)
        give_on_start(writing)
        context: Any = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
        child = context.Process(target=_serve, args=(call, writing, descriptors))
        with reading:
            with (
                writing,
                contextlib.nullcontext() if CAN_FORK else contextlib.closing(call),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
                child.start()
            has_read_only_memory, deadline = False, time.perf_counter() + seconds
            try:
                has_read_only_memory = _receive(reading, deadline if CAN_FORK else None)
                if not CAN_FORK:
                    self.startup += time.perf_counter() - start
                    deadline = time.perf_counter() + seconds
                result, moved = _receive(reading, deadline)
            except EOFError:
                deaths.wait_for_exit(child)
                if has_read_only_memory and child.exitcode == -signal.SIGSEGV:
                    raise UntouchableError(_WRITES_SHARED_MEMORY) from None
                raise WorkerError(
                    "the process of a trial died, perhaps for lack of memory"
                ) from None
            finally:
                _stop(child)
        self.moved |= moved
        if type(result) is Failure:
            result.throw()
        return result  # type: ignore[no-any-return]


def _receive(pipe: Connection, deadline: float | None) -> Any:
    if not pipe.poll(None if deadline is None else max(deadline - time.perf_counter(), 0)):
        raise OutOfTimeError("a trial did not end in time")
    return cloudpickle.loads(pipe.recv_bytes())


def _stop(child: Any) -> None:
    if CAN_FORK:
        with contextlib.suppress(ProcessLookupError):  # it has yet to make its group
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.join()
    child.close()


def _as_failure(error: Exception, has_read_only_memory: bool) -> Failure:
    """Returns a refusal if the error comes from the child's isolation, and else the error."""
    cause: BaseException | None = error
    while cause is not None:
        number = getattr(cause, "errno", None)
        if number in inherited.CUT_OFF:
            return Failure(UntouchableError(_USES_CHANNEL))
        worker_crashed = isinstance(cause, WorkerError) and "SIGSEGV" in str(cause)
        if has_read_only_memory and (number == errno.EFAULT or worker_crashed):
            return Failure(UntouchableError(_WRITES_SHARED_MEMORY))
        cause = cause.__context__
    return errors.from_error(error, "in a trial")


def _serve(call: Any, pipe: Connection, descriptors: list[inherited.Descriptor] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    detached, stores.is_paused = None, True
    if descriptors is not None:
        os.setpgid(0, 0)  # so that its workers end with it
        detached = inherited.Detached(descriptors)
    has_read_only_memory = detached is not None and detached.has_read_only_memory
    pipe.send(has_read_only_memory)
    orphans.exit_with_parent()

    def answer() -> None:
        function, value = call
        try:
            result = function(value)
        except Exception as error:
            result = _as_failure(error, has_read_only_memory)
        pipe.send_bytes(cloudpickle.dumps((result, detached.moved() if detached else set())))

    # After a fork, OpenMP hangs in a thread that has used it before.
    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
