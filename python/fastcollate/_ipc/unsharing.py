"""Gives spawned processes copies of what multiprocessing would share with them.

The processes of a trial need this, because they must leave the user's dataset as it was.
"""

import contextlib
import contextvars
import ctypes
import multiprocessing
from collections.abc import Iterator
from multiprocessing.context import BaseContext
from typing import Any

from .. import _system
from .._errors import UntouchableError


class Copies:
    """Makes the copies, and keeps them: a lock that is freed here can no longer be unpickled."""

    def __init__(self) -> None:
        self._kept: list[object] = []
        self._room = (_system.available_memory() or _system.total_memory()) // 2

    def of(self, handle: object) -> object:
        """Returns what to send for a handle, or NotImplemented if plain pickling copies it."""
        self._kept.append(copy := _copy(handle))
        return copy

    def check_room(self, nbytes: int) -> None:
        """Raises unless there is memory to copy that many bytes of tensors."""
        if nbytes > self._room:
            raise ValueError("its tensors take over half of the free memory")


def _copy(handle: Any) -> object:
    from multiprocessing import sharedctypes, synchronize  # importing the first registers a reducer

    context = multiprocessing.get_context("spawn")
    if isinstance(handle, BaseContext):
        return handle
    if isinstance(handle, sharedctypes.SynchronizedBase):
        return sharedctypes.synchronized(sharedctypes.copy(handle.get_obj()), ctx=context)
    if isinstance(handle, synchronize.Lock):  # a trial may be killed while it holds the lock
        return context.Lock()
    if isinstance(handle, synchronize.RLock):
        return context.RLock()
    if isinstance(handle, synchronize.Event):
        event = context.Event()
        if handle.is_set():
            event.set()
        return event
    with contextlib.suppress(TypeError):
        ctypes.sizeof(handle)  # of a RawValue or a RawArray, which have no public base class
        return sharedctypes.copy(handle)
    if any(str(base.__module__).startswith("multiprocessing.") for base in type(handle).__mro__):
        raise ValueError(f"it holds a {type(handle).__name__}, which other processes would share")
    return NotImplemented


current = contextvars.ContextVar[Copies | None]("copies", default=None)


@contextlib.contextmanager
def nothing_shared() -> Iterator[None]:
    """Within this, a `PickledDataset` holds only copies. Its processes must also end within."""
    token = current.set(Copies())
    try:
        yield
    finally:
        current.reset(token)


def refusal(error: Exception) -> UntouchableError:
    """Returns the error to raise when pickling has failed within `nothing_shared`."""
    return UntouchableError(f"cannot tune this loader: a trial needs a copy of it, but {error}")
