"""The private parts of multiprocessing's processes and queues."""

import contextlib
import multiprocessing
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.context import get_spawning_popen
from multiprocessing.queues import Queue
from typing import Any, TypeVar

from . import attribute, private

_Message = TypeVar("_Message")
_FEATURE = "loading in worker processes"
_tracker = private("multiprocessing.resource_tracker:_resource_tracker", "tuning")

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection

    class _GivenEnd(PipeConnection):
        def __reduce__(self) -> tuple[object, ...]:
            handle = get_spawning_popen().duplicate_for_child(self.fileno())
            return PipeConnection, (handle, self.readable, self.writable)


def give_on_start(*ends: Connection) -> None:
    """Makes a child own its copies of these from its start, so that they close when it dies.

    On Windows they would otherwise stay open in the parent until the child had unpickled them.
    """
    if sys.platform == "win32":
        for end in ends:
            end.__class__ = _GivenEnd


def inherited_settings() -> dict[str, Any] | None:
    """Returns the dict that multiprocessing hands to each child, under every start method."""
    return getattr(multiprocessing.current_process(), "_config", None)


def manager_addresses() -> list[object]:
    """Returns the address of each manager for which this process has made a proxy."""
    if (managers := sys.modules.get("multiprocessing.managers")) is None:
        return []  # importing it would register reducers
    return list(getattr(managers.BaseProxy, "_address_to_local", ()))


def resource_tracker_descriptor() -> int | None:
    """Returns the pipe on which shared memory is registered for removal at exit, if it is open."""
    return getattr(_tracker, "_fd", None)


def pipe_of(queue: "Queue[_Message]") -> tuple[Connection, Connection]:
    """Returns the reading end and the writing end of the queue's pipe."""
    return attribute(queue, "_reader", _FEATURE), attribute(queue, "_writer", _FEATURE)


def note_message_read(queue: "Queue[_Message]") -> None:
    """Frees a place in the queue, as ``get`` does, for a message read straight from its pipe."""
    with contextlib.suppress(ValueError):
        attribute(queue, "_sem", _FEATURE).release()


def on_unsendable(
    queue: "Queue[_Message]", handler: Callable[[BaseException, _Message], None]
) -> None:
    """Has the feeder thread call `handler` with an error and its message, and not just print."""
    vars(queue)["_on_queue_feeder_error"] = handler


def prepare_to_close(queue: "Queue[_Message]") -> None:
    """Lets `close_queue` break the pipe under the feeder thread. Call it before any ``put``."""
    vars(queue)["_ignore_epipe"] = True
    # The feeder closes this end too. A second close at the same moment could hit another file.
    reader, first = weakref.ref(pipe_of(queue)[0]), threading.Lock()

    def close_once() -> None:
        if first.acquire(blocking=False) and (end := reader()) is not None:
            type(end).close(end)

    vars(reader())["close"] = close_once


def close_queue(queue: "Queue[_Message]", seconds: float) -> None:
    """Closes the queue, and ends its feeder thread even if that is writing to a full pipe."""
    queue.close()
    if (feeder := getattr(queue, "_thread", None)) is not None:
        with contextlib.suppress(RuntimeError):  # the garbage collector runs on any thread
            feeder.join(seconds)
            if feeder.is_alive():
                pipe_of(queue)[0].close()
                feeder.join(seconds)
