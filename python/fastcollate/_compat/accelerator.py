"""The private state of torch's accelerator modules."""

import torch

from . import private

_in_bad_fork = private("torch.cuda:_is_in_bad_fork", "pinning in a forked process")

# Gives torch's cached pinned blocks back to the system.
empty_host_cache = getattr(
    getattr(torch, "accelerator", None), "empty_host_cache", None
) or private("torch._C:_host_emptyCache", "releasing pinned memory")


def in_bad_fork() -> bool:
    """Whether this process was forked from one that had used CUDA."""
    return bool(_in_bad_fork and _in_bad_fork())
