"""The thread and memory budgets, and each process's share of them."""

import os
from collections.abc import Callable
from typing import NamedTuple, SupportsIndex

from torch.utils.data import get_worker_info

from .. import _core, _ranks, _system
from .._compat import Missing, processes
from .._errors import integer_argument, threads_argument
from . import pinning

# A few threads saturate a memory bus. More only add to the time it takes to wake them.
MOST_THREADS = 16
_DEFAULT_MEMORY_FRACTION = 4


class Share(NamedTuple):
    """What one process may use."""

    threads: int
    memory_limit: int  # for the whole rank
    worker: object  # the WorkerInfo that this was worked out for, or None


last_share: Share | None = None  # what `share` has last worked out
on_worker_start: list[Callable[[], None]] = []  # called before a worker's first batch is placed


def configure(
    *, threads: SupportsIndex | None = None, memory_limit: SupportsIndex | None = None
) -> None:
    """Sets the budgets of this process and of the workers that it starts later.

    An argument left at None keeps its value. With no arguments, both return to their defaults.

    Args:
        threads: The most threads that copy one batch. A loader's workers divide them. The default
            is this rank's share of the CPUs, and at most 16.
        memory_limit: The most bytes of buffers, shared slabs and pinned blocks to keep, for all
            loaders and workers together. Beyond it, batches get buffers that are freed after one
            use. The default is a quarter of this rank's share of the machine's or the cgroup's
            memory, and of the address space that its rlimits leave.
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
    if not _core.make_room(0):
        pinning.release_cache()


def share() -> Share:
    """Returns this process's share of the budgets, and holds the pools to it."""
    global last_share
    worker = get_worker_info()
    if (known := last_share) is not None and known.worker is worker:
        return known
    for prepare in on_worker_start if worker else ():
        prepare()
    chosen = (processes.inherited_settings() or {}).get("fastcollate", {})
    workers = worker.num_workers if worker else 1
    if "threads" in chosen:
        threads = chosen["threads"] // workers
    else:
        threads = min(_ranks.rank_cpus() // workers, MOST_THREADS)
    limit = chosen.get("memory_limit")
    if limit is None:
        memory = min(_system.total_memory() // _ranks.local_ranks(), _system.address_space_left())
        limit = memory // _DEFAULT_MEMORY_FRACTION
    # A loader's workers have consecutive seeds, so the first names the loader. 0 is this process.
    group = ((worker.seed - worker.id) % 2**63) + 1 if worker else 0
    _core.set_memory_limit(limit, group, workers)
    last_share = known = Share(max(1, threads), limit, worker)
    return known


def _forget() -> None:
    global last_share
    last_share = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
