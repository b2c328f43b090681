"""Decides where a batch is allocated."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator

import torch
from torch.utils.data import get_worker_info

from .. import _core
from .._compat import tensors
from . import fallbacks, pinning, settings

_target = functools.cache(_core.Target)
# The usual target. A cache is quickest with a single integer as its key.
_keeping_target = functools.cache(functools.partial(_core.Target, keeps_channels_last=True))

NO_SLABS = "torch's shared memory", "slabs cannot be shared on this system"


# The threads that are inside `as_in_worker`. An empty set is quicker to ask than a thread-local.
_as_workers: set[int] = set()
if hasattr(os, "register_at_fork"):  # a child's new threads may get the identities of ours
    os.register_at_fork(after_in_child=_as_workers.clear)


@contextlib.contextmanager
def as_in_worker() -> Iterator[None]:
    """Makes this thread's batches row-major, as those of torch's worker processes are."""
    added = {threading.get_ident()} - _as_workers  # nothing, if such blocks are nested
    _as_workers.update(added)
    try:
        yield
    finally:
        _as_workers.difference_update(added)


@functools.cache
def _can_share_files(pid: int) -> bool:
    return _core.can_share_files()


def can_use_slabs() -> bool:
    return _can_share_files(os.getpid())


def _allocate_in_torch_shared_memory(shape: list[int], dtype: torch.dtype) -> torch.Tensor | None:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _core.SMALL_BYTES or not tensors.new_shared_storage:
        return None
    fallbacks.count(*NO_SLABS)
    layout = torch.empty(shape, dtype=dtype, device="meta")
    storage = tensors.new_shared_storage(nbytes)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, layout.stride())


def choose(
    pin_memory: bool | None = None, threads: int | None = None, loader_pins: bool = False
) -> _core.Target:
    """Returns where this process puts a batch now, and with how many threads.

    A copy from pinned memory is really asynchronous, so a loop that is right for a pageable batch
    may be wrong for a pinned one. Hence None pins only what the loader would pin anyway: here if
    `loader_pins`, and for a worker's batch if it arrives on the loader's pin thread.
    """
    share = settings.last_share
    if share is None or share.worker is not get_worker_info():
        share = settings.share()
    threads = threads or share.threads
    if share.worker is not None:  # which never touches an accelerator
        allocate = None if can_use_slabs() else _allocate_in_torch_shared_memory
        return _target(threads, True, pin_memory, allocate)
    keeps_channels_last = not (_as_workers and threading.get_ident() in _as_workers)
    if (loader_pins if pin_memory is None else pin_memory) and pinning.possible():
        return _target(threads, False, False, pinning.allocate, keeps_channels_last)
    return _keeping_target(threads) if keeps_channels_last else _target(threads)
