"""Runs the user's dataset and sampler in a child, so that the real loader finds them as they were.

A trial must not advance a sampler, fill a cache, move a file's offset or drain a queue.
"""

import contextlib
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
from .._errors import ArgumentError, WorkerError
from .._ipc import orphans
from .._ipc.pickled_dataset import PickledDataset, tensors_copied
from .._loader.source import Failure
from .._loader.workers import errors
from . import inherited

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

CAN_FORK = sys.platform == "linux"


class OutOfTimeError(WorkerError):
    """A trial has been stopped at its deadline."""


class UntouchableError(ArgumentError):
    """A trial cannot run without using something up."""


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
        descriptors, start = inherited.open_descriptors() if CAN_FORK else None, time.perf_counter()
        call: Any = (function, value) if CAN_FORK else _pickled(function, value)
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
            try:
                if not CAN_FORK:
                    reading.recv_bytes()
                    self.startup += time.perf_counter() - start
                if not reading.poll(max(seconds, 0)):
                    raise OutOfTimeError("a trial did not end in time")
                result, moved = cloudpickle.loads(reading.recv_bytes())
            except EOFError:
                raise WorkerError(
                    "the process of a trial died, perhaps for lack of memory"
                ) from None
            finally:
                _stop(child)
        self.moved |= moved
        if type(result) is Failure:
            result.throw()
        return result  # type: ignore[no-any-return]


def _pickled(function: Any, value: Any) -> PickledDataset:
    try:
        with tensors_copied():
            return PickledDataset((function, value))
    except Exception as error:
        raise UntouchableError(
            f"cannot tune this loader: a trial needs a copy of it, but {error}"
        ) from None


def _stop(child: Any) -> None:
    if CAN_FORK:
        with contextlib.suppress(ProcessLookupError):  # it has yet to make its group
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.join()
    child.close()


def _as_failure(error: Exception) -> Failure:
    cause: BaseException | None = error
    while cause is not None and getattr(cause, "errno", None) not in inherited.CUT_OFF:
        cause = cause.__context__
    if cause is None:
        return errors.from_error(error, "in a trial")
    return Failure(
        UntouchableError(
            "cannot tune this loader: it uses a pipe, a queue or a socket, which can be read only "
            "once, or writes to an open file.\nTune a loader over a stand-in."
        )
    )


def _serve(call: Any, pipe: Connection, descriptors: list[inherited.Descriptor] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    detached = None
    if descriptors is None:
        pipe.send_bytes(b"started")
    else:
        os.setpgid(0, 0)  # so that its workers end with it
        detached = inherited.Detached(descriptors)
    orphans.exit_with_parent()

    def answer() -> None:
        function, value = call
        try:
            result = function(value)
        except Exception as error:
            result = _as_failure(error)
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
