"""Starts fresh processes under an allocator setting, without importing torch for each.

On Linux each setting has a server: an interpreter that was started with that setting's environment,
has imported torch, and does nothing but fork. Multiprocessing's own allows only one for a program.
A request is a method's name and arguments, and gets one reply. The server ends with its connection.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from .._compat.processes import give_on_start
from . import allocators
from .workload import START_METHOD

Target = Callable[[Connection], None]


def _run(pickled: bytes, pipe: Connection) -> None:
    pickle.loads(pickled)(pipe)


class Children:
    """Processes started by this one, in its own environment."""

    def __init__(self) -> None:
        self._running: dict[int, BaseProcess] = {}

    def start(self, pickled: bytes, pipe: Connection) -> int:
        """Calls a pickled `Target` with `pipe` in a new process, and returns its pid."""
        context: Any = multiprocessing.get_context(START_METHOD)
        give_on_start(pipe)
        process = context.Process(target=_run, args=(pickled, pipe))
        process.start()
        self._running[process.pid] = process
        return int(process.pid)

    def stop(self, pid: int, patience: float) -> None:
        """Kills the process, unless it ends within `patience` seconds."""
        process = self._running.pop(pid)
        process.join(patience)
        process.kill()
        process.join()


class Server:
    """Does what `Children` does, through a server that runs under `allocator` and forks them."""

    def __init__(self, allocator: str, preload: tuple[str, ...]) -> None:
        self._control, far_end = multiprocessing.Pipe()
        modules = ", ".join([f"{__package__}.catalog", *preload])
        code = f"import {modules}, {__name__} as m; m.serve({far_end.fileno()})"
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; {code}"
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a library prints must not end up in the JSON
                env=os.environ | allocators.environment(allocator),
                pass_fds=[far_end.fileno()],
            )
        atexit.register(self._close)

    def start(self, pickled: bytes, pipe: Connection) -> int:
        self._control.send(("start", pickled))
        reduction.send_handle(self._control, pipe.fileno(), self._process.pid)
        return int(self._control.recv())

    def stop(self, pid: int, patience: float) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            self._control.send(("stop", pid, patience))
            self._control.recv()

    def _close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()


def serve(descriptor: int) -> None:
    """Runs the server's main loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    control, children = Connection(descriptor), Children()
    os.register_at_fork(after_in_child=control.close)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = control.recv()
            if method == "start":
                with Connection(reduction.recv_handle(control)) as pipe:
                    control.send(children.start(arguments[0], pipe))
            else:
                children.stop(*arguments)
                control.send(None)


@functools.cache
def launcher(allocator: str, preload: tuple[str, ...]) -> Children | Server:
    """Returns what starts processes under that allocator. Only Linux has any but the default.

    Its server also imports `preload`. Workloads that name other modules get another server, so what
    a process holds does not depend on which workloads ran before.
    """
    return Server(allocator, preload) if sys.platform == "linux" else Children()
