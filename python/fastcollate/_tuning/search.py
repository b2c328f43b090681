"""Picks the few trials that find the best settings within a time and a memory budget."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _ranks, _system
from .._errors import EmptyBatchError
from . import trial
from .isolation import summary
from .trial import Settings, Timing
from .under_test import LoaderUnderTest

MOST_WORKERS = 64
_MOST_PER_CPU = 8  # for a dataset that waits
_WAITS = 0.8  # a dataset that is busy for less of its time than this
_TIE = 1.03  # results this close are as good, and the plainer settings win
_GAIN = 1.08  # that more workers must bring for still more to be tried
_CLOSE = 1.2  # results this close to the best are measured again


class Result(NamedTuple):
    settings: Settings
    persistent: bool
    seconds: float
    nbytes: int
    timing: Timing


class Search:
    """Doubles the workers while that helps, then tries the counts between, then more prefetching.

    Args:
        methods: The kinds of worker to try.
        persistence: The values of ``persistent_workers`` to consider.
        prefetch: The one ``prefetch_factor`` to use, or None to search that too.
        least_workers: 1 if the loader cannot do without.
        trusts_sharding: Whether an iterable that seems to shard may get several workers.
    """

    def __init__(
        self,
        tested: LoaderUnderTest,
        *,
        memory_limit: int | None,
        methods: Sequence[str],
        persistence: Sequence[bool],
        prefetch: int | None,
        least_workers: int = 0,
        trusts_sharding: bool = True,
        announce: Callable[[Settings], object] = lambda settings: None,
    ) -> None:
        self.tested = tested
        # The longest that a trial measures.
        self._slice = (tested.deadline - time.perf_counter()) / 12
        room = _system.available_memory() or _system.total_memory()
        self._limit = room // 2 // _ranks.local_ranks() if memory_limit is None else memory_limit
        self._methods, self._persistence, self._prefetch = methods, persistence, prefetch
        self._least, self._announce = least_workers, announce
        self._timings: dict[Settings, list[Timing]] = {}
        self._usual_prefetch = 1 if tested.config.split_batches else 2
        self._worker_bytes = 0
        self._overhead = 0.0  # the most that a trial has taken to start and stop
        self.out_of_time = self.out_of_memory = False
        self.cost = tested.measure(self._slice / 8)
        self.failures: dict[str, str] = {}  # for each kind of worker
        self.shards = not tested.config.is_iterable or (trusts_sharding and tested.seems_to_shard())

    @property
    def most_workers(self) -> int:
        if not self.shards:
            return 1
        cpus = _ranks.rank_cpus()
        if self.cost.busy < _WAITS:
            cpus = math.ceil(cpus / max(self.cost.busy, 1 / _MOST_PER_CPU))
        batches = None if self.tested.config.split_batches else self.tested.batches
        return min(cpus, MOST_WORKERS, batches or MOST_WORKERS)

    def run(self) -> None:
        methods, first = self._methods, Settings(0)
        if self.tested.needs_workers:
            methods = ["multiprocessing"]
            first = Settings(1, methods[0], self._prefetch or self._usual_prefetch)
        inline = self._try(first)
        for method in methods:
            self._climb(method, inline)
        if self._prefetch is None and (best := self.best().settings).workers:
            self._try(best._replace(prefetch=2 * self._usual_prefetch))
            if self.out_of_memory:
                self._try(
                    best._replace(workers=min(2 * best.workers, self.most_workers), prefetch=1)
                )
        close = [s for s in self._timings if self._seconds(s) <= _CLOSE * self.best().seconds]
        for settings in sorted(close, key=self._seconds)[:3] if len(close) > 1 else ():
            self._try(settings, again=True)

    def _climb(self, method: str, inline: float) -> None:
        threaded_stream = method == "thread" and self.tested.config.is_iterable
        most = 1 if threaded_stream else self.most_workers
        tried: dict[int, float] = {}

        def attempt(count: int) -> float:
            tried[count] = self._try(
                Settings(count, method, self._prefetch or self._usual_prefetch)
            )
            return tried[count]

        count, previous = min(2, most), inline
        while (seconds := attempt(count)) * _GAIN < previous or count <= 2:
            if count == most or seconds > _CLOSE * inline:
                break
            scales_well = seconds * count * 0.7 < inline
            count, previous = min(count * (4 if scales_well else 2), most), seconds
        best = min(tried, key=tried.__getitem__)
        if best <= 2 and tried[best] * 1.5 > inline:
            attempt(1)
        counts = sorted(tried)
        for neighbour in counts[max(0, counts.index(best) - 1) : counts.index(best) + 2]:
            attempt(round(math.sqrt(best * neighbour)))

    def _bytes(self, settings: Settings) -> int:
        workers, method, prefetch = settings
        if self.tested.config.split_batches and workers:
            batches = prefetch + 1
        else:  # each worker also holds the samples of its next batch
            batches = workers * (prefetch + 1) + 2
        return batches * self.cost.nbytes + (method != "thread") * workers * self._worker_bytes

    def _try(self, settings: Settings, again: bool = False) -> float:
        """The seconds of an epoch, or infinity where a budget forbids the trial."""
        if self._rules_out(settings):
            return math.inf
        if settings in self._timings and not again:
            return self._seconds(settings)
        if self._timings and self._bytes(settings) > self._limit:
            self.out_of_memory = True
            return math.inf
        left = self.tested.deadline - time.perf_counter()
        if self._timings and left < self._overhead + self._slice:
            self.out_of_time |= not again
            return math.inf
        self._announce(settings)
        start, timeout = time.perf_counter(), left if self._timings else self.tested.patience
        try:
            timing = trial.run(
                self.tested, settings, min(0.25, self._slice / 2), self._slice, timeout
            )
        except Exception as error:
            if not self._timings:
                raise
            if time.perf_counter() - start >= timeout:
                self.out_of_time = True
            elif not isinstance(error, EmptyBatchError):  # the loader works, but not in this way
                kind = "Threads" if settings.method == "thread" else "Processes"
                self.failures[kind] = summary(error)
            return math.inf
        self._overhead = max(self._overhead, timing.startup)
        self._worker_bytes = max(self._worker_bytes, timing.worker_bytes)
        self._timings.setdefault(settings, []).append(timing)
        self._timings = {s: each for s, each in self._timings.items() if not self._rules_out(s)}
        return self._seconds(settings) if settings in self._timings else math.inf

    def _rules_out(self, settings: Settings) -> bool:
        """Whether these workers would move one another's file offset. The first trial stays."""
        is_first = settings == next(iter(self._timings), settings)
        return settings.uses_processes and not is_first and bool(self.tested.shared_files)

    def _results(self, settings: Settings) -> list[Result]:
        timing = Timing(*map(statistics.mean, zip(*self._timings[settings], strict=True)))
        return [
            Result(settings, kept, seconds, self._bytes(settings), timing)
            for kept, seconds in ((False, timing.restarted), (True, timing.persistent))
            if (kept in self._persistence if settings.workers else not kept)
        ]

    def _seconds(self, settings: Settings) -> float:
        return min(result.seconds for result in self._results(settings))

    def results(self) -> list[Result]:
        """Plainest first."""
        every = [result for settings in self._timings for result in self._results(settings)]
        return sorted(
            every,
            key=lambda r: (
                r.settings.workers,
                r.settings.prefetch,
                r.persistent,
                r.settings.method,
            ),
        )

    def best(self) -> Result:
        every = self.results()
        fitting = [
            r for r in every if r.settings.workers >= self._least and r.nbytes <= self._limit
        ]
        fitting = fitting or every[:1]
        fastest = min(result.seconds for result in fitting)
        return next(result for result in fitting if result.seconds <= _TIE * fastest)
