"""The loader under test, with indices drawn ahead so that trials leave its sampler alone."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._errors import EmptyBatchError
from .._loader.config import LoaderConfig
from . import cost
from .isolation import OutOfTimeError, run_apart

_MOST_INDICES, _MOST_BATCHES = 200_000, 5000
_DRAWING_SECONDS = 0.2
_LEAST_WAIT = 1.0  # for a child, however short the budget


def _length(config: LoaderConfig) -> int:
    if not config.is_iterable:
        return len(config.torch_loader())
    size = len(next(iter(config.index_sampler))) if config.batched else 1
    return len(config.dataset) // size if config.drop_last else -(-len(config.dataset) // size)


def _draw(config: LoaderConfig) -> tuple[list[Any], bool, int | None]:
    """The sampler's first batches, whether those are all, and the loader's length."""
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


def _asks_for_its_worker(dataset: Any) -> bool:
    callers = set()

    def notice(frame: Any, event: str, _: object) -> None:
        if frame.f_code is get_worker_info.__code__:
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

    def __init__(self, config: LoaderConfig, seconds: float) -> None:
        self.deadline = time.perf_counter() + seconds
        self._drawn, complete, length = run_apart(_draw, config, self.patience)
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
    def patience(self) -> float:
        """Seconds allowed for a step that cannot be skipped: the budget left, or a minimum."""
        return max(self.deadline - time.perf_counter(), _LEAST_WAIT)

    def indices(self) -> Iterator[Any]:
        for position in itertools.count(self.position):
            self.position = position + 1
            indices = self._drawn[position % len(self._drawn)]
            yield indices if self.rows is None else indices[: self.rows]

    def measure(self, seconds: float) -> cost.Cost:
        """Of a whole batch. A dataset that fails outside a worker is tried in one."""

        def here(tested: LoaderUnderTest) -> tuple[cost.Cost, int | None, int]:
            return *cost.measure_here(tested.config, tested.indices(), seconds), tested.position

        try:
            part, self.rows, self.position = run_apart(here, self, self.patience)
        except OutOfTimeError:
            raise
        except Exception:
            self.needs_workers = True
        if self.needs_workers:
            return cost.measure_in_worker(self.config, self.indices(), self.patience)
        scale = self.scale = len(self._drawn[0]) / self.rows if self.rows else 1.0
        return cost.Cost(
            part.loading * scale, part.collate * scale, int(part.nbytes * scale), part.busy
        )

    def seems_to_shard(self) -> bool:
        """Whether an iterable's workers would share the data out, and not each yield all of it."""
        if self.config.num_workers > 1 and not self.config.uses_threads:
            return True
        with contextlib.suppress(OutOfTimeError):
            return run_apart(_asks_for_its_worker, self.config.dataset, self.patience)
        return False
