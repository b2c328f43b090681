"""Decides where a batch is allocated."""

import functools
import math
import os

import torch

from .. import _core
from .._compat import tensors
from . import cuda, pinning, settings

_target = functools.cache(_core.Target)


@functools.cache
def _can_share_files(pid: int) -> bool:
    return _core.can_share_files()


def can_use_slabs() -> bool:
    return _can_share_files(os.getpid())


def _allocate_in_torch_shared_memory(shape: list[int], dtype: torch.dtype) -> torch.Tensor | None:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _core.SMALL_BYTES or not tensors.new_shared_storage:
        return None
    layout = torch.empty(shape, dtype=dtype, device="meta")
    storage = tensors.new_shared_storage(nbytes)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, layout.stride())


def choose(pin_memory: bool | None = None, threads: int | None = None) -> _core.Target:
    """Where this process puts a batch now, and with how many threads."""
    share = settings.share()
    threads = threads or share.threads
    if share.worker is not None:  # which never touches CUDA
        allocate = None if can_use_slabs() else _allocate_in_torch_shared_memory
        return _target(threads, True, bool(pin_memory), allocate)
    if pin_memory is None:
        if cuda.backend.initialized():
            return _target(threads, False, False, pinning.allocate_within_limit)
    elif pin_memory and pinning.possible():
        return _target(threads, False, False, pinning.allocate)
    return _target(threads)
