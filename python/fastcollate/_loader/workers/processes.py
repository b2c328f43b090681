"""Torch's worker processes: with its own scheduling, or running tasks of ours."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import _DatasetKind, get_worker_info
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ..config import Plan
from ..source import END, Failure
from .launcher import Launcher

GRACE_SECONDS = 1.0  # that an abrupt close gives workers to finish


class Processes(_MultiProcessingDataLoaderIter):
    """A `Source`. Torch starts, seeds, watches and stops the workers, and deals out the batches."""

    _shutdown = True  # until torch has something to shut down

    def __init__(self, plan: Plan) -> None:
        self._pid, self._plan = os.getpid(), plan
        self.launcher = Launcher(plan.multiprocessing_context)
        try:
            super().__init__(Plan(plan, multiprocessing_context=self.launcher))
            self.launcher.all_started()
        except BaseException:
            self.launcher.all_started()
            self.close(abruptly=True)
            raise

    def take(self) -> Any:
        return next(self, END)

    def restart(self) -> None:
        self._reset(self._plan)

    def alive(self) -> bool:
        return self._pid == os.getpid() and all(worker.is_alive() for worker in self._workers)

    def close(self, *, abruptly: bool = False) -> None:
        if self._pid != os.getpid() or sys.is_finalizing():
            return
        finished = False
        try:
            if not abruptly:
                self._shutdown_workers()
                finished = True
        finally:
            if not finished:
                self._kill_workers()
            self.launcher.release()

    def _kill_workers(self) -> None:
        if getattr(self, "_worker_pids_set", False):  # or torch would report each death
            self._worker_pids_set = False
            torch._C._remove_worker_pids(id(self))
        workers = [worker for worker in self.launcher.results.processes if worker.pid]
        self.launcher.results.dismissed.update(range(len(workers)))
        if workers and not self._shutdown:
            self._workers_done_event.set()
            for tasks in self._index_queues:
                tasks.put(None)
        deadline = time.monotonic() + GRACE_SECONDS
        try:
            for worker in workers:
                worker.join(max(0, deadline - time.monotonic()))
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        if not hasattr(self, "_workers_status"):  # the start failed halfway
            self._shutdown = True
        self._shutdown_workers()

    def _process_data(self, data: Any, *worker: int) -> Any:
        failed = isinstance(data, ExceptionWrapper)
        return super()._process_data(Failure(data) if failed else data, *worker)  # type: ignore[no-untyped-call]

    def _mark_worker_as_unavailable(self, worker_id: int, shutdown: bool = False) -> None:
        self.launcher.results.dismissed.add(worker_id)
        super()._mark_worker_as_unavailable(worker_id, shutdown)

    def _shutdown_workers(self) -> None:
        if self._pid == os.getpid():  # a forked child must not stop its parent's workers
            super()._shutdown_workers()


class _JobAsDataset:
    """Has torch's worker loop run a job: each task is an index."""

    def __init__(self, job: Callable[[Any], Any], plan: Plan) -> None:
        self._job, self._dataset, self._init = job, plan.dataset, plan.worker_init_fn

    def __getitem__(self, task: Any) -> Any:
        return self._job(task)

    def start(self, worker_id: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init is not None:
            self._init(worker_id)


def _as_it_is(result: Any) -> Any:
    return result


class TaskProcesses(Processes):
    """`Workers` that are torch's, with its sampler empty and our tasks on their queues."""

    def __init__(self, job: Callable[[Any], Any], plan: Plan) -> None:
        runner = _JobAsDataset(job, plan)
        changes = {
            "dataset": runner,
            "worker_init_fn": runner.start,
            "collate_fn": _as_it_is,
            "_dataset_kind": _DatasetKind.Map,
            "_auto_collation": False,
            "_index_sampler": (),
        }
        super().__init__(Plan(plan, **changes))

    def send(self, worker: int, key: Any, task: Any) -> None:
        self._index_queues[worker].put((key, task))

    def receive(self) -> tuple[Any, Any]:
        key, result = self._get_data()  # type: ignore[no-untyped-call]
        return key, Failure(result) if isinstance(result, ExceptionWrapper) else result

    def cancel(self) -> None:
        """What is on a worker's queue cannot be taken back."""
