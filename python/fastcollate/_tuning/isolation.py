"""Runs the user's dataset and sampler so that nothing of it is left in this process.

A trial must not advance a sampler, fill a cache, or open a file that later workers would share.
"""

import contextlib
import copy
import multiprocessing
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch

from .._compat.loaders import ExceptionWrapper
from .._errors import WorkerError
from .._ipc import orphans

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

CAN_FORK = sys.platform == "linux"


class OutOfTimeError(WorkerError):
    """A trial has been stopped at its deadline."""


def run_apart(function: Callable[[_Input], _Output], value: _Input, seconds: float) -> _Output:
    """``function(value)`` in a forked child. Without fork, on a deep copy and with no deadline."""
    if not CAN_FORK:
        return function(copy.deepcopy(value))
    reading, writing = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_serve, args=(function, value, writing))
    with reading:
        with writing, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            child.start()
        try:
            if not reading.poll(max(seconds, 0)):
                raise OutOfTimeError("a trial did not end in time")
            result = cloudpickle.loads(reading.recv_bytes())
        except EOFError:
            raise WorkerError("the process of a trial died, perhaps for lack of memory") from None
        finally:
            child.kill()
            child.join()
            child.close()
    if isinstance(result, ExceptionWrapper):
        result.reraise()
    return result  # type: ignore[no-any-return]


def _serve(function: Callable[[Any], Any], value: Any, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    orphans.exit_with_parent()

    def answer() -> None:
        try:
            message = cloudpickle.dumps(function(value))
        except Exception:
            message = cloudpickle.dumps(ExceptionWrapper(where="in a trial"))
        pipe.send_bytes(message)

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
