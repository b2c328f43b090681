"""The loader under test, with indices drawn ahead so that trials leave its sampler alone."""

import contextlib
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._compat import thread_generators
from .._errors import EmptyBatchError, OutOfTimeError, UntouchableError
from .._ipc.unsharing import nothing_shared
from .._loader.config import LoaderConfig
from .._memory import fallbacks
from . import cost
from .isolation import Isolation

_Result = TypeVar("_Result")

_MOST_INDICES, _MOST_BATCHES = 200_000, 5000
_DRAWING_SECONDS = 0.2
_LEAST_WAIT = 1.0  # for a child, however short the budget


def _length(config: LoaderConfig) -> int:
    if not config.is_iterable:
        return len(config.torch_loader())
    size = len(next(iter(config.index_sampler))) if config.batched else 1
    return len(config.dataset) // size if config.drop_last else -(-len(config.dataset) // size)


def _draw(config: LoaderConfig) -> tuple[list[Any], bool, int | None]:
    """Returns the sampler's first batches, whether those are all, and the loader's length."""
    length = None
    with contextlib.suppress(TypeError, NotImplementedError):
        length = _length(config)
    drawn: list[Any] = []
    count, deadline = 0, None
    for indices in config.index_sampler:
        deadline = deadline or time.perf_counter() + _DRAWING_SECONDS
        if config.batched and not isinstance(indices, (np.ndarray, torch.Tensor)):
            indices = list(indices)
        drawn.append(indices)
        count += len(indices) if config.batched else 1
        if count > _MOST_INDICES or len(drawn) > _MOST_BATCHES or time.perf_counter() > deadline:
            return drawn, False, length
    return drawn, True, length


def _asks_for_its_worker(dataset: Iterable[object]) -> bool:
    callers = set()

    def notice(frame: Any, event: str, _: object) -> None:
        if frame.f_code in (get_worker_info.__code__, thread_generators.get_worker_info.__code__):
            callers.add(frame.f_back.f_globals.get("__name__", ""))

    before = sys.getprofile()
    sys.setprofile(notice)
    try:
        with contextlib.suppress(Exception):
            next(iter(dataset))
    finally:
        sys.setprofile(before if callable(before) else None)
    return any(not caller.startswith("fastcollate.") for caller in callers)


class LoaderUnderTest:
    """Trials neither pin nor copy to a device, which a forked child cannot do."""

    def __init__(
        self, config: LoaderConfig, seconds: float, isolation: Isolation | None = None
    ) -> None:
        self._deadline, self.isolation = time.perf_counter() + seconds, isolation or Isolation()
        self._drawn, complete, length = self.isolation.run(_draw, config, self.patience)
        self._worker_isolation = Isolation()
        self.isolation.moved.clear()  # workers do not run the sampler
        self.fallbacks: dict[str, int] = {}  # as in stats(), while the cost was measured
        if not self._drawn:
            raise EmptyBatchError(cost.EMPTY)
        self.config = config.replace(
            index_sampler=(),
            persistent_workers=False,
            pin_memory=False,
            device=None,
        )
        self.batches = len(self._drawn) if complete else length  # in an epoch, if that is known
        self.position = 0  # trials continue one another, so that none gains by another's caching
        self.rows: int | None = None  # to which trials cut a batch that is too slow to load whole
        self.scale = 1.0  # from such a batch to a whole one
        self.needs_workers = False

    @property
    def deadline(self) -> float:
        return self._deadline + self.isolation.startup

    @property
    def forks_workers(self) -> bool:
        context = self.config.multiprocessing_context
        method = (
            context.get_start_method()
            if context
            else multiprocessing.get_start_method(allow_none=True)
        )
        return (method or multiprocessing.get_all_start_methods()[0]) == "fork"

    @property
    def shared_files(self) -> list[str]:
        """Returns the files that the dataset has open and would read wrongly in workers.

        A ``worker_init_fn`` may open them again, so with one only a trial of workers can tell.
        """
        without_workers = set() if self.config.worker_init_fn else self.isolation.moved
        return sorted(self._worker_isolation.moved | without_workers)

    def with_workers(
        self, function: Callable[["LoaderUnderTest"], _Result], seconds: float
    ) -> _Result:
        """Runs a trial with workers. Forked ones inherit everything, so a child starts those."""
        if self.forks_workers:
            return self._worker_isolation.run(function, self, seconds)
        with nothing_shared():
            return function(self)

    @property
    def patience(self) -> float:
        """Seconds allowed for a step that cannot be skipped: the budget left, or a minimum."""
        return max(self.deadline - time.perf_counter(), _LEAST_WAIT)

    def indices(self) -> Iterator[Any]:
        for position in itertools.count(self.position):
            self.position = position + 1
            indices = self._drawn[position % len(self._drawn)]
            yield indices if self.rows is None else indices[: self.rows]

    def measure(self, seconds: float) -> cost.Cost:
        """Measures the cost of a whole batch, in a worker if the dataset fails outside one."""

        def here(tested: LoaderUnderTest) -> tuple[cost.Cost, int | None, int, dict[str, int]]:
            measured = cost.measure_here(tested.config, tested.indices(), seconds)
            return *measured, tested.position, fallbacks.totals()

        def in_worker(tested: LoaderUnderTest) -> cost.Cost:
            return cost.measure_in_worker(tested.config, tested.indices(), patience)

        try:
            part, self.rows, self.position, self.fallbacks = self.isolation.run(
                here, self, self.patience
            )
        except OutOfTimeError:
            raise
        except Exception as error:
            if isinstance(error, UntouchableError) and not self.config.worker_init_fn:
                raise
            self.needs_workers = True
        if self.needs_workers:
            patience = self.patience
            return self.with_workers(in_worker, patience)
        scale = self.scale = len(self._drawn[0]) / self.rows if self.rows else 1.0
        return cost.Cost(
            part.loading * scale, part.collate * scale, int(part.nbytes * scale), part.busy
        )

    def seems_to_shard(self) -> bool:
        """Returns whether an iterable's workers would each yield a share, and not all the data."""
        if self.config.num_workers > 1 and not self.config.uses_threads:
            return True
        with contextlib.suppress(OutOfTimeError):
            return self.isolation.run(_asks_for_its_worker, self.config.dataset, self.patience)
        return False
