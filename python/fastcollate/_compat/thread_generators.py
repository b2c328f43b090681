"""Has ``torch.thread_safe_generator`` answer on our worker threads.

It asks ``torch.utils.data.get_worker_info``, which knows only of torch's own workers. So from the
first use of threads, that name leads here. Every other caller gets torch's answer.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.data

from . import private

_frame = private("sys:_getframe", "generators for worker threads")
_ASKS = getattr(getattr(torch, "thread_safe_generator", None), "__code__", None)
_torchs_own = torch.utils.data.get_worker_info
_current = threading.local()


class Seeded:
    """As much of a ``WorkerInfo`` as that function reads. It makes its generator on demand."""

    worker_method = "thread"

    def __init__(self, seed: Callable[[], int]) -> None:
        self._seed = seed

    @property
    def rng(self) -> "Seeded":
        return self

    @functools.cached_property
    def torch_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed())


def get_worker_info() -> Any:
    seeded = getattr(_current, "seeded", None)
    return seeded if seeded and _frame(1).f_code is _ASKS else _torchs_own()


def use(seeded: Seeded) -> None:
    """On this thread, from now on."""
    _current.seeded = seeded
    if _ASKS and _frame and torch.utils.data.get_worker_info is _torchs_own:
        torch.utils.data.get_worker_info = get_worker_info


def forget() -> None:
    """Drops what this thread was last told to use."""
    _current.seeded = None
