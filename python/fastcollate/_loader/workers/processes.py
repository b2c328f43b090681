"""Worker processes. They are torch's, and run our tasks or, for a DataPipe, torch's own."""

import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from ..._compat import worker_pool
from ..._errors import WorkerError
from ..config import LoaderConfig
from ..resume.progress import Progress
from ..source import END, GRACE_SECONDS, Failure
from . import deaths, errors
from .launcher import Launcher

_Result = TypeVar("_Result")


class Processes:
    """Starts and stops a loader's worker processes."""

    def __init__(self, config: LoaderConfig) -> None:
        worker_pool.check()
        self._pid, self._timeout = os.getpid(), config.timeout
        self.launcher = launcher = Launcher(config.multiprocessing_context)
        self._pool = worker_pool.WorkerPool(launcher.results.dismissed, Failure)
        try:
            loader = config.replace(multiprocessing_context=launcher).torch_loader()
            try:
                self._with_true_cause(self._pool.start, loader)
            finally:
                launcher.all_started()
            if config.timeout:
                launcher.results.watch()
        except BaseException:
            self.close(abruptly=True)
            raise

    @property
    def processes(self) -> list[BaseProcess]:
        return self.launcher.results.processes

    def _with_true_cause(self, call: Callable[..., _Result], *arguments: object) -> _Result:
        """Makes a call to the pool. If a worker has stalled or died, that is the error."""
        try:
            return call(*arguments)
        except Exception:
            if self.launcher.results.stalled:
                raise WorkerError(f"DataLoader timed out after {self._timeout} seconds") from None
            if dead := self.launcher.results.dead_workers():
                raise WorkerError(deaths.describe(dead[0])) from None
            raise

    def raise_if_crashed(self) -> None:
        """Reports a worker that crashed while no batch was awaited from it.

        An exit code of 0 is no crash: that is how Ctrl-C ends a worker between epochs.
        """
        for worker in self.launcher.results.dead_workers() if self._pid == os.getpid() else ():
            if worker.exitcode:
                raise WorkerError(deaths.describe(worker))

    def alive(self) -> bool:
        return self._pid == os.getpid() and all(worker.is_alive() for worker in self.processes)

    def close(self, *, abruptly: bool = False) -> None:
        if self._pid != os.getpid() or sys.is_finalizing():
            return
        finished = False
        try:
            if not abruptly:
                self._pool.stop()
                finished = not any(worker.is_alive() for worker in self.processes)
        finally:
            if not finished:
                self._pool.kill([worker for worker in self.processes if worker.pid], GRACE_SECONDS)
            self.launcher.release()


class DataPipeSource(Processes):
    """Leaves the scheduling to torch, which also seeds and shards a DataPipe."""

    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        self._progress, self._generator = progress, config.generator
        super().__init__(config.replace(generator=progress.seed_generator(config.generator)))
        for _ in range(progress.number(0) if config.is_iterable else 0):
            self._with_true_cause(next, self._pool, END)

    def take(self) -> object:
        batch = self._with_true_cause(next, self._pool, END)
        self._progress.count += batch is not END
        return batch

    def restart(self) -> None:
        self._progress.seed_generator(self._generator)
        self._with_true_cause(self._pool.restart)


class _JobAsDataset:
    """Has torch's worker loop run a job: each task is an index."""

    def __init__(self, job: Callable[[Any], object], config: LoaderConfig) -> None:
        self._job, self._dataset, self._init = job, config.dataset, config.worker_init_fn

    def __getitem__(self, task: object) -> object:
        try:
            return self._job(task)
        except Exception as error:
            return errors.from_error(error)

    def start(self, worker_id: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init is not None:
            self._init(worker_id)


def _as_it_is(result: object) -> object:
    return result


class TaskProcesses(Processes):
    """`Workers`: torch's sampler is empty, and our tasks go on its queues."""

    def __init__(self, job: Callable[[Any], object], config: LoaderConfig) -> None:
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

    def receive(self) -> tuple[Any, object]:
        key, result = self._with_true_cause(self._pool.receive)
        return key, result

    def cancel(self) -> None:
        """What is on a worker's queue cannot be taken back."""
