"""What a batch costs to load and to collate, for one process."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._compat.fetching import Fetcher, fetch_noting_collation, make_fetcher
from .._errors import EmptyBatchError
from .._loader import iterator
from .._loader.config import LoaderConfig
from .reading import read

_GROWTH = 4
_REPEATS = 5
_CPU_TICK = 1 / 64 if sys.platform == "win32" else 0  # seconds, by which the CPU clocks advance
_ENOUGH_TICKS = 10
EMPTY = "the loader is empty, so there is nothing to tune"


class Cost(NamedTuple):
    loading: float
    collate: float
    nbytes: int
    busy: float  # the part of the time that was spent on a CPU, and not waiting


def _busy(costs: list[Cost]) -> float:
    """Returns the share of all that time that was spent on a CPU, rounded up by a clock tick."""
    cpu = sum(cost.busy * _seconds([cost]) for cost in costs)
    return min(1, (cpu + _CPU_TICK) / _seconds(costs))


def _seconds(costs: list[Cost]) -> float:
    return sum(cost.loading + cost.collate for cost in costs)


class _TimedCollate:
    """Returns a batch's cost in its place. The time since `start` was spent loading."""

    def __init__(self, collate: Callable[[Any], object]) -> None:
        self._collate = collate
        self._since: tuple[float, float] | None = None

    def start(self) -> None:
        self._since = time.perf_counter(), time.thread_time()

    def __call__(self, samples: object) -> Cost:
        loaded = time.perf_counter()
        start, cpu = self._since or (loaded, time.thread_time())
        batch = self._collate(samples)
        end, cpu = time.perf_counter(), time.thread_time() - cpu
        cost = Cost(loaded - start, end - loaded, read(batch), cpu / (end - start))
        self.start()
        return cost


def _timed_fetch(fetcher: Fetcher, indices: object) -> Cost:
    """Times a fetch without wrapping the collate function, which would stop in-place batches."""
    start, cpu = time.perf_counter(), time.process_time()
    batch, loaded = fetch_noting_collation(fetcher, indices, time.perf_counter)
    end, cpu = time.perf_counter(), time.process_time() - cpu
    return Cost(loaded - start, end - loaded, read(batch), cpu / (end - start))


def measure_here(
    config: LoaderConfig, batches: Iterator[Any], seconds: float
) -> tuple[Cost, int | None]:
    """Loads ever larger batches, until they are whole or take about that long.

    Returns the cost of the last size, and its rows unless it is a whole batch.
    """
    arguments = config.dataset, config.batched, config.collate_fn, config.drop_last
    fetcher = make_fetcher(*arguments)
    whole = len(next(batches)) if config.batched else 1
    rows, costs, loads = 1, list[Cost](), 0
    deadline = time.perf_counter() + 4 * seconds
    spent = 0.0  # on those in `costs`
    while not costs or (
        (len(costs) < _REPEATS or spent < _ENOUGH_TICKS * _CPU_TICK)
        and time.perf_counter() < deadline
    ):
        indices = next(batches)[:rows] if rows < whole else next(batches)
        try:
            try:
                cost = _timed_fetch(fetcher, indices)
            except StopIteration:
                fetcher = make_fetcher(*arguments)
                cost = _timed_fetch(fetcher, indices)
        except Exception:
            if rows >= whole:
                raise
            rows, costs = whole, []  # the collate function may need whole batches
            continue
        loads += 1
        if loads == 1:  # which may have opened files or filled caches
            continue
        if rows < whole and _GROWTH * (cost.loading + cost.collate) <= 2 * seconds:
            rows, costs = rows * _GROWTH, []
        else:
            spent = _seconds([cost]) + (spent if costs else 0)
            costs.append(cost)
    median = Cost(*map(statistics.median, zip(*costs, strict=True)))
    return median._replace(busy=_busy(costs)), rows if rows < whole else None


def measure_in_worker(config: LoaderConfig, batches: Iterator[object], timeout: float) -> Cost:
    config = config.replace(
        collate_fn=_TimedCollate(config.collate_fn),
        index_sampler=[next(batches) for _ in range(3)],
        generator=torch.Generator(),
        num_workers=1,
        prefetch_factor=3,
        timeout=timeout,
        worker_method="multiprocessing",
        split_batches=False,
        chunked=False,
    )
    with contextlib.closing(iterator.Iterator(config)) as results:
        costs: list[Cost] = [*results]
    if not costs:
        raise EmptyBatchError(EMPTY)
    return costs[-1]._replace(busy=_busy(costs[-1:]))
