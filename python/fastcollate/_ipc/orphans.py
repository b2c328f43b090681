"""Ends a worker whose consumer has been killed, so that its slabs go too.

Torch's watchdog misses three cases: a worker that is stuck in the dataset, one that waits at exit
to write to a full pipe, and one under forkserver, whose parent is the server.
"""

import contextlib
import multiprocessing
import os
import threading
import time
from multiprocessing.process import BaseProcess

from .. import _core
from .._compat.loaders import STATUS_CHECK_SECONDS

_watching: int | None = None  # the pid that has the thread


def exit_with_parent() -> None:
    global _watching
    if _watching != os.getpid():
        _watching = os.getpid()
        if (parent := multiprocessing.parent_process()) is not None:
            arguments = parent, os.getppid()
            with contextlib.suppress(RuntimeError):  # no thread to be had
                threading.Thread(None, _watch, "fastcollate-watch", arguments, daemon=True).start()


def _watch(parent: BaseProcess, parent_pid: int) -> None:
    # The first test reads a pipe, which the parent's other forked children may hold open.
    while parent.is_alive() and os.getppid() == parent_pid:
        parent.join(1)
        _core.forget_dead_workers()  # an idle worker must not keep split batches that were freed
    time.sleep(STATUS_CHECK_SECONDS + 1)  # torch's orderly exit goes first
    os._exit(1)  # public, despite its name
