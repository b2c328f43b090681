"""Counters, and the workers' reports that add to them."""

import operator
import os
import threading
from collections import Counter
from typing import TypedDict

from .. import _core
from . import fallbacks, pinning, stores

CounterUpdate = tuple[tuple[int, ...], dict[fallbacks.Cause, int]]  # a worker's new counts
_COUNTS = ("reused", "allocated", "unkept")


class Stats(TypedDict):
    reused: int
    allocated: int
    unkept: int
    buffers: int
    bytes_in_use: int
    bytes_idle: int
    bytes_pinned: int
    fallbacks: dict[str, int]
    cache_hits: int
    cache_misses: int
    cache_bytes: int


class _Counters:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.from_workers: Counter[str] = Counter()
        self.reported = 0, 0, 0


_counters = _Counters()


def take_update() -> CounterUpdate:
    """What has happened in this worker since its last report."""
    with _counters.lock:
        old, new = _counters.reported, _core.pool_counts()
        _counters.reported = new
    return () if old == new else tuple(map(operator.sub, new, old)), fallbacks.take_unsent()


def add_update(update: CounterUpdate) -> None:
    with _counters.lock:
        for name, more in zip(_COUNTS, update[0], strict=False):
            _counters.from_workers[name] += more
    for cause, times in update[1].items():
        fallbacks.add(cause, times)


def stats() -> Stats:
    """Returns a dict that tells how buffers are being used, and which slower paths were taken.

    These count fields of 64 KiB or more since the process began. They include the fields that its
    workers built, as of their last batch to arrive:

    - ``reused``: written into a recycled buffer.
    - ``allocated``: written into a new one.
    - ``unkept``: of the new ones, those beyond the memory limit, freed after one use.

    These describe what this process holds now, with the workers' slabs that it has mapped:

    - ``buffers``, ``bytes_in_use`` and ``bytes_idle``.
    - ``bytes_pinned``: the pinned blocks that our batches took, in use or cached by torch.

    ``fallbacks`` maps each reason for taking a slower path to how often that happened.

    ``cache_hits``, ``cache_misses`` and ``cache_bytes`` describe the caches of decoded images that
    this process has now. They count images, those of its workers too.
    """
    _core.forget_dead_workers()
    total = Counter(_core.mapping_stats())
    total.update(_core.pool_stats(False))
    total.update(_core.pool_stats(True))
    with _counters.lock:
        total.update(_counters.from_workers)
    hits, misses, cached_bytes = stores.totals()
    return Stats(
        reused=total["reused"],
        allocated=total["allocated"],
        unkept=total["unkept"],
        buffers=total["buffers"],
        bytes_in_use=total["bytes_in_use"],
        bytes_idle=total["bytes_idle"],
        bytes_pinned=pinning.locked_bytes(),
        fallbacks=fallbacks.totals(),
        cache_hits=hits,
        cache_misses=misses,
        cache_bytes=cached_bytes,
    )


def empty_cache() -> None:
    """Frees this process's idle buffers and pinned blocks now. Batches in use stay.

    Running workers free theirs after a few idle seconds.
    """
    _core.forget_dead_workers()
    _core.free_idle_memory()
    pinning.release_cache()


def _start_over() -> None:
    global _counters
    _counters = _Counters()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over)
