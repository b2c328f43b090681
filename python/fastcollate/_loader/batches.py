"""Whole batches, fetched in the consumer's process: by the consumer itself, or by threads."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import _DatasetKind
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from .._memory import cuda, pinning
from .config import Plan
from .scheduler import Scheduler
from .source import END, Failure
from .workers.threads import stop_if_cancelled


class InlineSource:
    """A `Source` with no workers. It lasts for one epoch."""

    def __init__(self, plan: Plan) -> None:
        self._batches: Iterator[Any] = _SingleProcessDataLoaderIter(plan)

    def take(self) -> Any:
        try:
            return next(self._batches, END)
        except Exception as error:
            return Failure(error)

    def restart(self) -> None:
        raise NotImplementedError

    def alive(self) -> bool:
        return False

    def close(self, *, abruptly: bool = False) -> None:
        self._batches = iter(())


def make_fetcher(plan: Plan) -> Any:
    """Torch's: its ``fetch`` takes what the sampler gives, and returns the batch."""
    arguments = plan._auto_collation, plan.collate_fn, plan.drop_last
    return _DatasetKind.create_fetcher(plan._dataset_kind, plan.dataset, *arguments)


class _Cancellable(list[Any]):
    def __iter__(self) -> Iterator[Any]:
        for index in super().__iter__():
            stop_if_cancelled()
            yield index


class _Fetch:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pins = plan.pin_memory and pinning.possible()
        self._by_sample = plan._auto_collation and not getattr(plan.dataset, "__getitems__", None)
        self._current: tuple[int, Any] = -1, None  # an epoch and its fetcher

    def __call__(self, task: tuple[int, Any]) -> Any:
        epoch, indices = task
        known, fetcher = self._current
        if known != epoch:
            self._current = _, fetcher = epoch, make_fetcher(self._plan)
        try:
            batch = fetcher.fetch(_Cancellable(indices) if self._by_sample else indices)
        except StopIteration:
            return END
        return cuda.backend.pinned(batch) if self._pins else batch


class Threaded(Scheduler):
    """One thread reads an iterable: ``get_worker_info`` cannot tell several which share to take."""

    def __init__(self, plan: Plan) -> None:
        self._arrived: dict[int, Any] = {}
        if plan.is_iterable:
            plan = Plan(plan, num_workers=1, prefetch_factor=plan.depth * plan.num_workers)
        super().__init__(_Fetch(plan), plan)

    def _begin(self, indices: Iterator[Any]) -> None:
        self._indices = indices
        self._sent = self._taken = 0
        for _ in range(self.plan.depth * self.plan.num_workers):
            self._send_next()

    def _abandon(self) -> None:
        self._arrived.clear()

    def _send_next(self) -> None:
        if (indices := next(self._indices, END)) is not END:
            self._send(0, self._sent, (self._epoch, indices))
            self._sent += 1

    def take(self) -> Any:
        if self._taken == self._sent:
            return END
        if self.plan.in_order:
            while self._taken not in self._arrived:
                self._arrived.update([self._receive()])
            batch = self._arrived.pop(self._taken)
        else:
            _, batch = self._receive()
        self._taken += 1
        if batch is END:
            self._taken = self._sent
            self.workers.cancel()
        else:
            self._send_next()
        return batch
