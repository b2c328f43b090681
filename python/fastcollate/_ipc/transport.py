"""Carries batches from a worker to its consumer.

multiprocessing pickles a tensor as its storage plus a view. We put a reducer for storages in front
of torch's, so slices and views of a batch travel as the batch does:

- A storage in a slab goes as a ticket, with no copy. csrc/core/memory/slab.h has that protocol.
- A small one goes by value, and so holds no buffer and no descriptor when the user keeps it.
- Any other goes torch's way, which copies it to shared memory. That includes a batch which the
  consumer sends on to a third process.

The reducer runs on a queue's feeder thread, where an exception would lose the batch and leave the
loader waiting for it.
"""

import contextlib
import io
import multiprocessing
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .. import _core
from .._compat import fetching
from .._compat.eager import eager
from .._errors import OutOfMemoryError, TransportError
from .._memory import pinning, settings, usage
from . import orphans

# Past this many mapped files, arrivals are copied out: Linux allows a process 65,530 mappings.
MOST_MAPPINGS = 8192

_Payload = tuple[int, ...] | bytes
_torch_reducer: Callable[[torch.UntypedStorage], Any] | None = None
_watched_workers: set[int] = set()


def install() -> None:
    """Readies a worker: puts our reducer in front of torch's. Importing fastcollate does not."""
    global _torch_reducer
    if _torch_reducer is None:
        previous = ForkingPickler(io.BytesIO()).dispatch_table[torch.UntypedStorage]
        if previous is not _reduce:  # another thread may have been first
            _torch_reducer = previous
            ForkingPickler.register(torch.UntypedStorage, _reduce)
    orphans.exit_with_parent()


settings.on_worker_start.append(install)


def _reduce(storage: torch.UntypedStorage) -> Any:
    assert _torch_reducer is not None
    departure = None
    if storage.device.type == "cpu":
        with contextlib.suppress(RuntimeError):  # a wrapper's storage has no address
            departure = _core.depart(storage.data_ptr(), storage.nbytes())
    if departure is None:
        return _rebuild_torchs, (*_torch_reducer(storage), usage.take_update())
    payload, pin = departure
    return _rebuild, (payload, pin, usage.take_update())


def _rebuild_torchs(
    rebuild: Callable[..., object], arguments: tuple[object, ...], update: usage.CounterUpdate
) -> object:
    usage.add_update(update)
    return rebuild(*arguments)


@eager
def _rebuild(
    payload: _Payload, pin: bool | None, update: usage.CounterUpdate
) -> torch.UntypedStorage:
    usage.add_update(update)
    share = settings.share()
    pin = fetching.on_pin_thread() if pin is None else pin
    pin = pin and share.worker is None and pinning.possible()
    target = _core.Target(share.threads, allocate=pinning.allocate if pin else None)
    if isinstance(payload, bytes):
        return _core.from_bytes(payload, target).untyped_storage()
    data = _receive(payload)
    if pin and (pinned := pinning.allocate([len(data)], torch.uint8)) is not None:
        _core.stack_arrays((data,), target, pinned[None])
        data = pinned
    elif _core.mapped_files() > MOST_MAPPINGS:
        data = _core.copy_array(data, _core.Target(share.threads))
    return data.untyped_storage()


def _receive(ticket: tuple[int, ...]) -> torch.Tensor:
    pid = ticket[0]
    try:
        data = _core.receive(ticket)
    except MemoryError:
        raise OutOfMemoryError(f"not enough memory to map a batch of worker (pid {pid})") from None
    except RuntimeError as error:
        raise TransportError(
            f"could not take a batch from worker (pid {pid}): {error}. A batch must be read while "
            "its worker runs. If the worker has not exited or been stopped, one of the two "
            "processes has run out of descriptors."
        ) from None
    if pid not in _watched_workers:
        _watch(pid)
    return data


def _watch(pid: int) -> None:
    """Arranges to unmap a worker's slabs when its loader lets go of it."""
    for process in multiprocessing.active_children():
        if process.pid == pid:
            _watched_workers.add(pid)
            weakref.finalize(process, _forget, pid).atexit = False


def _forget(pid: int) -> None:
    _watched_workers.discard(pid)
    _core.forget_dead_workers()
