"""Stands in for torch's result queue, with a pipe for each worker.

A worker that is killed while it writes to a shared queue leaves half a message and a held lock, and
the reader waits for ever. A pipe of its own just ends.
"""

import contextlib
import multiprocessing
import queue
import sys
import threading
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ..._compat import processes
from ..._compat.fetching import on_pin_thread
from ..._compat.worker_pool import WORKER_LOST
from ..._errors import TransportError
from . import deaths

_WATCH_SECONDS = 0.2
_MOST_AWAITED = 60 if sys.platform == "win32" else sys.maxsize  # in one call
_TURN_SECONDS = 0.002
# Unpickling raises these when it asks a dying worker for the memory of a batch.
_SENDER_GONE = EOFError, ConnectionError, FileNotFoundError, TransportError


def _wait(readers: list[Connection], deadline: float) -> list[Any]:
    """Those that are ready, or none at the deadline."""
    if len(readers) <= _MOST_AWAITED:
        return wait(readers, deadline - time.monotonic())
    groups = [readers[at : at + _MOST_AWAITED] for at in range(0, len(readers), _MOST_AWAITED)]
    while True:
        ready = [reader for group in groups for reader in wait(group, 0)]
        if ready or time.monotonic() >= deadline:
            return ready
        wait(groups[0], _TURN_SECONDS)


class Results:
    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.dismissed: set[int] = set()  # the workers that have been told to exit
        self._queues: list[Queue[object]] = []
        self._wake_reader, self._wake_writer = multiprocessing.Pipe(duplex=False)
        self._open: dict[Connection, int | None] = {self._wake_reader: None}
        self._ready: list[Connection] = []
        self._reading: tuple[BaseProcess, float] | None = None  # a worker, and the deadline
        self._released, self.stalled = threading.Event(), False
        self._watcher: threading.Thread | None = None

    def add_queue(self, context: BaseContext) -> "Queue[object]":
        """For the next worker. Earlier ones must have been started."""
        self.seal()
        self._queues.append(new := context.Queue())
        processes.give_on_start(*processes.pipe_of(new))
        self._open[processes.pipe_of(new)[0]] = len(self._queues) - 1
        return new

    def seal(self) -> None:
        """Leaves each started worker with the only writing end of its pipe."""
        for each in self._queues:
            processes.pipe_of(each)[1].close()

    def get(self, timeout: float) -> object:
        """Returns the next message. A worker's death is one too, which the pin thread passes on."""
        deadline = time.monotonic() + timeout
        while True:
            self._ready = self._ready or _wait(list(self._open), deadline)
            if not self._ready:
                raise queue.Empty
            reader = self._ready.pop()
            worker = self._open[reader]
            if worker is not None and not on_pin_thread():  # which the consumer does not wait for
                self._reading = self.processes[worker], deadline
            try:
                message = reader.recv_bytes()
            except (EOFError, OSError):
                self._reading = None
                del self._open[reader]
                if worker is not None and worker not in self.dismissed:
                    deaths.wait_for_exit(self.processes[worker])
                    return WORKER_LOST, deaths.describe(self.processes[worker])
                continue
            except BaseException:
                self._reading = None
                raise
            if worker is not None:
                processes.note_message_read(self._queues[worker])
            if self._reading:  # unpickling may take its time, and may wait for a descriptor
                self._reading = self._reading[0], time.monotonic() + timeout
            try:
                return ForkingPickler.loads(message)
            except _SENDER_GONE:
                self._reading = None
                if worker is None or not deaths.wait_for_exit(self.processes[worker]):
                    raise
                return WORKER_LOST, deaths.describe(self.processes[worker])
            finally:
                self._reading = None

    def dead_workers(self) -> list[BaseProcess]:
        """Returns the workers that have ended without being told to."""
        return [
            worker
            for number, worker in enumerate(self.processes)
            if number not in self.dismissed and worker.exitcode is not None
        ]

    def watch(self) -> None:
        """From now on, kills a worker that keeps `get` past its timeout.

        Only that ends the wait for the rest of a message, or a descriptor, from a stopped one.
        """

        def run() -> None:
            while not self._released.wait(_WATCH_SECONDS):
                reading = self._reading
                if reading and time.monotonic() > reading[1] + _WATCH_SECONDS:
                    self.stalled = True
                    reading[0].kill()

        self._watcher = threading.Thread(None, run, "fastcollate-timeout", daemon=True)
        self._watcher.start()

    def put(self, message: object) -> None:
        """How torch wakes its pin thread."""
        self._wake_writer.send(message)

    def cancel_join_thread(self) -> None:
        """There is no thread on this side."""

    def close(self) -> None:
        """Torch calls this while workers may still write. `release` follows once they are gone."""

    def release(self) -> None:
        self._released.set()
        if self._watcher is not None:
            with contextlib.suppress(RuntimeError):  # the garbage collector runs on any thread
                self._watcher.join()
        self.seal()
        for end in (
            self._wake_reader,
            self._wake_writer,
            *(processes.pipe_of(q)[0] for q in self._queues),
        ):
            end.close()
        self._queues, self.processes = [], []
