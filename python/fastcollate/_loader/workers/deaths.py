"""Finds out how a worker process ended, and puts that into words."""

import signal
import time
from multiprocessing.process import BaseProcess

from ..._compat.loaders import STATUS_CHECK_SECONDS

_POLL_SECONDS = 0.005
_HINTS = {
    "SIGKILL": " The system sends that signal when it runs out of memory.",
    "SIGBUS": " It may have run out of shared memory: try raising that limit.",
}


def wait_for_exit(worker: BaseProcess) -> bool:
    """Gives a worker that seems to be dying time to do so, and returns whether it has.

    A process loses its pipes before it has an exit code. ``join`` would not do: it returns early
    when another thread collects the code, and late when the worker's own children live on.
    """
    deadline = time.monotonic() + STATUS_CHECK_SECONDS
    while worker.exitcode is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return worker.exitcode is not None


def describe(worker: BaseProcess) -> str:
    """Returns the message for a lost worker. It starts with torch's words, which people look up."""
    subject, code = f"DataLoader worker (pid {worker.pid})", worker.exitcode
    if code is None:  # it is still exiting, or the program ignores SIGCHLD
        return f"{subject} exited unexpectedly, and the system has given no exit code."
    if code >= 0:
        return f"{subject} exited unexpectedly with exit code {code}."
    name = next((each.name for each in signal.Signals if each == -code), str(-code))
    return (
        f"{subject} is killed by signal: {signal.strsignal(-code)} ({name}).{_HINTS.get(name, '')}"
    )
