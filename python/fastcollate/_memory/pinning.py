"""Pinned batches. Torch owns and recycles their memory, and we hold it to the rank's limit.

Torch rounds a block up to a power of two, and keeps it locked after its tensor has died. So each
block that we have been given counts, until we have torch release its cache.
"""

import math
import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable

import torch

from .. import _core, _system
from .._compat.accelerator import empty_host_cache
from . import accelerator, fallbacks

Request = tuple[tuple[int, ...], torch.dtype]

_ASK_FIRST_BYTES = 16 << 20  # the kernel cannot swap locked memory, and would kill us instead
# The lock's holder may collect an iterator of torch's, which joins a pin thread that waits for it.
_LOCK_SECONDS = 1.0

_lock = threading.RLock()
_blocks: dict[int, set[int]] = {}  # by size, the addresses of those that count
# Those of them that are in use. A storage can die on any thread, also in the middle of this code.
_live: dict[int, weakref.WeakValueDictionary[int, torch.UntypedStorage]] = {}
_warned = False


def _warn_once(cause: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"fastcollate: batches are not pinned, because {cause}", stacklevel=2)


def possible() -> bool:
    """Whether a request to pin can be met. Warns the first time that it cannot."""
    # A copy, because another thread may be adding a size.
    if any(_blocks.copy().values()) or _worker.stock is not None or accelerator.can_pin():
        return True
    _warn_once("pin_memory=True needs an accelerator, but no accelerator is found")
    return False


def locked_bytes() -> int:
    with _lock:
        return sum(size * len(addresses) for size, addresses in _blocks.items())


def _cached_bytes() -> int:
    return sum(size * (len(known) - len(_live[size])) for size, known in _blocks.items())


def release_cache() -> None:
    """Unlocks the blocks that no tensor uses."""
    with _lock:
        if _cached_bytes() and empty_host_cache:
            before, kept = locked_bytes(), {size: set(_live[size]) for size in _blocks}
            accelerator.finish_copies()  # or torch would keep the blocks that they read
            empty_host_cache()
            _blocks.update(kept)
            _core.count_outside(locked_bytes() - before)


def _make_room(size: int) -> bool:
    if not _core.make_room(size) and _core.make_room(max(0, size - _cached_bytes())):
        release_cache()
    return _core.make_room(size) and (size < _ASK_FIRST_BYTES or _system.has_room(size))


def _allocate(shape: list[int], dtype: torch.dtype) -> torch.Tensor | None:
    size = 1 << (math.prod(shape) * dtype.itemsize - 1).bit_length()
    known = _blocks.setdefault(size, set())
    live = _live.setdefault(size, weakref.WeakValueDictionary())
    cached = len(known) > len(live)
    if not (cached or _make_room(size)):
        return None
    tensor = accelerator.empty_pinned(shape, dtype)
    address = tensor.data_ptr()
    if address not in _blocks[size]:
        _blocks[size].add(address)
        _core.count_outside(size)
        if cached and not _core.make_room(0):  # a copy from the cached one was still in flight
            del tensor
            release_cache()
            return None
    live[address] = tensor.untyped_storage()
    return tensor


def allocate(shape: list[int], dtype: torch.dtype) -> torch.Tensor | None:
    """A pinned tensor, or None if the limit or the driver allows no more."""
    if (stock := _worker.stock) is not None:
        return stock.take((tuple(shape), dtype))
    if not (lock := _lock).acquire(timeout=_LOCK_SECONDS):
        fallbacks.count("another thread is pinning", "pin from one thread at a time")
        return None
    try:
        tensor = _allocate(shape, dtype)
    except RuntimeError as error:
        _warn_once(f"torch could not allocate pinned memory: {error}")
        return None
    finally:
        lock.release()
    if tensor is None:
        fallbacks.count("no room to pin", "raise configure(memory_limit=...)")
    return tensor


def pinned_copy(tensor: torch.Tensor, threads: int) -> torch.Tensor:
    """In the same memory format. The tensor itself if it is pinned, or if there is no room."""
    if tensor.is_pinned():
        return tensor
    strides = torch.empty_like(tensor, device="meta").stride()
    ordered = tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
    if (copy := allocate(list(ordered.shape), tensor.dtype)) is None:
        return tensor
    _core.stack_arrays((ordered,), _core.Target(threads), copy[None])
    return copy.as_strided_(tensor.shape, strides)


class Stock:
    """Pinned tensors that the iterating thread allocates for one task of a worker thread.

    An allocation by the worker itself would break a graph capture that is going on elsewhere.
    """

    def __init__(self, requests: Iterable[Request] = ()) -> None:
        self.requests: Counter[Request] = Counter()  # that the task has made, met or not
        self._tensors: dict[Request, list[torch.Tensor | None]] = {}
        self._pageable: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        for shape, dtype in requests:
            with torch.inference_mode(False):
                self._tensors.setdefault((shape, dtype), []).append(allocate(list(shape), dtype))

    def take(self, request: Request) -> torch.Tensor:
        """A pageable tensor if there is no such pinned one."""
        self.requests[request] += 1
        tensors = self._tensors.get(request)
        if tensors and (tensor := tensors.pop()) is not None:
            return tensor
        shape, dtype = request
        tensor = _core.Rows(1, shape, dtype, _core.Target(1)).tensor.squeeze_(0)
        self._pageable.add(tensor.untyped_storage())
        return tensor

    def was_short_of(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor lies in pageable memory that `take` gave in place of pinned."""
        return tensor.untyped_storage() in self._pageable

    def clear(self) -> None:
        self._tensors = {}


class _Worker(threading.local):
    stock: Stock | None = None


_worker = _Worker()


def use_stock(stock: Stock | None = None) -> None:
    """From now on this thread pins only what is in that stock, or else nothing."""
    _worker.stock = stock or Stock()


def _start_over() -> None:
    global _lock
    _lock = threading.RLock()
    _blocks.clear()
    _live.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over)
