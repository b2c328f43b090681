"""Runs part of an epoch with some settings, and works out what a whole one would take."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator as AnyIterator
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch

from .. import _system
from .._errors import EmptyBatchError
from .._loader.config import LoaderConfig
from .._loader.iterator import Iterator
from .reading import read
from .under_test import LoaderUnderTest

EPOCHS = 10  # over which the start-up of persistent workers is spread
_ENOUGH_ROUNDS = 4  # of one batch for each worker


class Settings(NamedTuple):
    workers: int
    method: str = "multiprocessing"
    prefetch: int = 2

    @property
    def uses_processes(self) -> bool:
        return self.workers > 0 and self.method != "thread"


class Timing(NamedTuple):
    """What a trial measured. Times are in seconds, and scaled to whole batches."""

    startup: float  # what an epoch costs more for starting and stopping its workers
    per_batch: float
    restarted: float  # an epoch; or one batch, if the epoch's length is unknown
    persistent: float
    receiving: float  # the consumer's CPU time for each batch
    worker_bytes: int  # that each process holds, batches apart


class _Feed:
    """Stands in for the sampler, and ends the epoch when the trial has seen enough."""

    def __init__(self, tested: LoaderUnderTest) -> None:
        self._tested, self.stopped = tested, False

    def __iter__(self) -> AnyIterator[object]:
        return itertools.takewhile(lambda _: not self.stopped, self._tested.indices())


def _private_bytes(workers: Sequence[BaseProcess]) -> int:
    sizes = [0]
    for worker in workers[:2]:
        memory = _system.read_table(_system.PROC / f"{worker.pid}/smaps_rollup")
        sizes.append(min(memory.get("Private_Dirty", 0), memory.get("Pss_Anon", 1 << 50)) << 10)
    return max(sizes)


def _config_for(
    tested: LoaderUnderTest, settings: Settings, feed: _Feed, timeout: float
) -> LoaderConfig:
    config, (workers, method, prefetch) = tested.config, settings
    return config.replace(
        num_workers=workers,
        worker_method=method,
        prefetch_factor=prefetch,
        split_batches=config.split_batches and workers > 0,
        timeout=timeout if workers else 0,
        generator=torch.Generator(),
        index_sampler=feed,
    )


def run(
    tested: LoaderUnderTest, settings: Settings, least: float, most: float, timeout: float
) -> Timing:
    """Measures steady batches for `least` seconds, or less if the trial would pass `most`."""

    def here(copy: LoaderUnderTest) -> tuple[Timing, int, int | None]:
        return _run(copy, settings, least, most, timeout), copy.position, copy.batches

    if settings.uses_processes:
        timing, tested.position, tested.batches = tested.with_workers(here, timeout)
    else:
        timing, tested.position, tested.batches = tested.isolation.run(here, tested, timeout)
    return timing


def _run(
    tested: LoaderUnderTest, settings: Settings, least: float, most: float, timeout: float
) -> Timing:
    feed = _Feed(tested)
    config = _config_for(tested, settings, feed, timeout)
    one_at_a_time = config.split_batches or (config.is_iterable and settings.method == "thread")
    width = 1 if one_at_a_time else max(1, settings.workers)  # batches that arrive together
    warm_up = width * (settings.prefetch + 1)  # by when every buffer exists

    start = time.perf_counter()
    times, cpu, ended, worker_bytes = [], [], True, 0
    with contextlib.closing(Iterator(config)) as batches:
        for nbytes in map(read, batches):
            times.append(now := time.perf_counter())
            cpu.append(time.process_time())
            if len(times) % width or len(times) < 2 * width:
                continue
            steady = len(times) >= warm_up + _ENOUGH_ROUNDS * width
            if (steady and now - times[warm_up - 1] >= least) or now - times[0] >= most:
                feed.stopped, ended = True, False
                worker_bytes = max(0, _private_bytes(batches._workers) - nbytes)
                break
        stopping = time.perf_counter()
        if not config.is_iterable:  # so that the workers are idle, as at the end of an epoch
            for _ in batches:
                stopping = time.perf_counter()
    stop = 0 if config.is_iterable else time.perf_counter() - stopping

    if not times:  # drop_last, and each worker's share of an iterable is less than a batch
        raise EmptyBatchError(f"the loader yields nothing with {settings.workers} workers")
    first = min(warm_up, max(len(times) - width, 1)) - 1
    if len(times) - first > 1:
        steps = len(times) - 1 - first
        pace, receiving = (times[-1] - times[first]) / steps, (cpu[-1] - cpu[first]) / steps
    else:
        pace, receiving = times[0] - start, 0
    startup = max(0, times[first] - start - (first + 1) * pace) + stop if settings.workers else 0
    pace, receiving = (
        pace * tested.scale,
        receiving * tested.scale if settings.uses_processes else 0,
    )

    if ended:  # an iterable, all of which has been timed
        tested.batches = math.ceil(len(times) / tested.scale)
        whole = times[-1] - start
        startup = min(startup, times[0] - start)
        busy = whole - startup
    elif tested.batches is None:
        return Timing(startup, pace, pace, pace, receiving, worker_bytes)
    else:
        busy = math.ceil(tested.batches / width) * width * pace
    return Timing(startup, pace, busy + startup, busy + startup / EPOCHS, receiving, worker_bytes)
