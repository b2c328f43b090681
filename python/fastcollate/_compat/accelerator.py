"""The private state of torch's CUDA module."""

from . import private

_in_bad_fork = private("torch.cuda:_is_in_bad_fork", "pinning in a forked process")


def in_bad_fork() -> bool:
    """Whether this process was forked from one that had used CUDA."""
    return bool(_in_bad_fork and _in_bad_fork())
