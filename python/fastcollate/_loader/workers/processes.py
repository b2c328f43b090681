"""Worker processes. They are torch's, and run our tasks or, for a DataPipe, torch's own."""

import os
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from ..._compat import worker_pool
from ..config import LoaderConfig
from ..source import END, GRACE_SECONDS, Failure
from .launcher import Launcher


class Processes:
    """A `Source` that leaves the scheduling to torch, which also seeds and shards a DataPipe."""

    def __init__(self, config: LoaderConfig) -> None:
        worker_pool.check()
        self._pid = os.getpid()
        self.launcher = launcher = Launcher(config.multiprocessing_context)
        self._pool = worker_pool.WorkerPool(launcher.results.dismissed, Failure)
        try:
            try:
                self._pool.start(config.replace(multiprocessing_context=launcher).torch_loader())
            finally:
                launcher.all_started()
        except BaseException:
            self.close(abruptly=True)
            raise

    @property
    def processes(self) -> list[Any]:
        return self.launcher.results.processes

    def take(self) -> Any:
        return next(self._pool, END)

    def restart(self) -> None:
        self._pool.restart()

    def alive(self) -> bool:
        return self._pid == os.getpid() and all(worker.is_alive() for worker in self.processes)

    def close(self, *, abruptly: bool = False) -> None:
        if self._pid != os.getpid() or sys.is_finalizing():
            return
        finished = False
        try:
            if not abruptly:
                self._pool.stop()
                finished = True
        finally:
            if not finished:
                self._pool.kill([worker for worker in self.processes if worker.pid], GRACE_SECONDS)
            self.launcher.release()


class _JobAsDataset:
    """Has torch's worker loop run a job: each task is an index."""

    def __init__(self, job: Callable[[Any], Any], config: LoaderConfig) -> None:
        self._job, self._dataset, self._init = job, config.dataset, config.worker_init_fn

    def __getitem__(self, task: object) -> object:
        return self._job(task)

    def start(self, worker_id: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init is not None:
            self._init(worker_id)


def _as_it_is(result: object) -> object:
    return result


class TaskProcesses(Processes):
    """`Workers`: torch's sampler is empty, and our tasks go on its queues."""

    def __init__(self, job: Callable[[Any], Any], config: LoaderConfig) -> None:
        runner = _JobAsDataset(job, config)
        super().__init__(
            config.replace(
                dataset=runner,
                worker_init_fn=runner.start,
                collate_fn=_as_it_is,
                batched=False,
                index_sampler=(),
            )
        )

    def send(self, worker: int, key: object, task: object) -> None:
        self._pool.send(worker, key, task)

    def receive(self) -> tuple[Any, Any]:
        return self._pool.receive()

    def cancel(self) -> None:
        """What is on a worker's queue cannot be taken back."""
