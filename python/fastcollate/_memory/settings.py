"""The thread and memory budgets, and each process's share of them."""

import os
from collections.abc import Callable
from typing import NamedTuple

from torch.utils.data import get_worker_info

from .. import _core, _system
from .._compat import Missing, processes
from .._errors import integer_argument, threads_argument

# A few threads saturate a memory bus. More only add to the time it takes to wake them.
MOST_THREADS = 16
_DEFAULT_MEMORY_FRACTION = 4


class Share(NamedTuple):
    """What one process may use."""

    threads: int
    memory_limit: int
    worker: object  # the WorkerInfo that this was worked out for, or None


_share: Share | None = None
on_worker_start: list[Callable[[], None]] = []  # called before a worker's first batch is placed


def configure(*, threads: int | None = None, memory_limit: int | None = None) -> None:
    """Sets the budgets of this process. Workers that it starts later divide them among themselves.

    An argument left at None keeps its value. With no arguments, both return to their defaults.

    Args:
        threads: The most threads that copy one batch. The default is the CPUs that the affinity
            mask and the cgroup allow, divided among the local ranks, and at most 16.
        memory_limit: The most bytes of buffers to keep for reuse. Beyond it, batches get buffers
            that are freed after one use. The default is a quarter of the machine's or the cgroup's
            memory, divided among the local ranks.
    """
    changes = {}
    if threads is not None:
        changes["threads"] = threads_argument(threads)
    if memory_limit is not None:
        changes["memory_limit"] = integer_argument("memory_limit", memory_limit, least=0)
    if (config := processes.inherited_settings()) is None:
        Missing("multiprocessing.Process._config", "configure")()
    config["fastcollate"] = {**config.get("fastcollate", {}), **changes} if changes else {}
    _forget()
    share()


def rank_cpus() -> int:
    """The CPUs for one training process and its workers."""
    return max(1, _system.cpu_count() // _system.local_ranks())


def share() -> Share:
    """This process's share of the budgets, with the pools held to it."""
    global _share
    worker = get_worker_info()
    if (known := _share) is not None and known.worker is worker:
        return known
    for prepare in on_worker_start if worker else ():
        prepare()
    chosen = (processes.inherited_settings() or {}).get("fastcollate", {})
    workers = worker.num_workers if worker else 1
    if "threads" in chosen:
        threads = chosen["threads"] // workers
    else:
        threads = min(rank_cpus() // workers, MOST_THREADS)
    limit = chosen.get("memory_limit")
    if limit is None:
        limit = _system.total_memory() // _DEFAULT_MEMORY_FRACTION // _system.local_ranks()
    _share = known = Share(max(1, threads), limit // workers, worker)
    _core.set_memory_limit(known.memory_limit)
    return known


def _forget() -> None:
    global _share
    _share = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
