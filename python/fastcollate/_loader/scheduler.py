"""Shares an epoch out among workers, be they processes or threads."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from .config import LoaderConfig
from .resume.progress import Progress
from .resume.readers import Marked
from .resume.recorder import Recorder
from .workers.processes import TaskProcesses
from .workers.threads import Threads


class Workers(Protocol):
    """Processes or threads, of which each runs one job on the tasks that it is sent."""

    def send(self, worker: int, key: object, task: object) -> None: ...

    def receive(self) -> tuple[Any, object]:
        """Returns a task's key with its result or `Failure`. Raises at a death or a timeout."""

    def cancel(self) -> None:
        """The tasks sent so far are no longer wanted. Their results may come all the same."""

    def alive(self) -> bool: ...

    def close(self, *, abruptly: bool = False) -> None: ...


class Job(Protocol):
    """What a worker does with each task."""

    @property
    def recorder(self) -> Recorder | None: ...

    def __call__(self, task: Any, /) -> object: ...


def _run_or_report(job: Job, task: object) -> object:
    """Runs a task in a worker process. In place of a task, None asks for a snapshot."""
    if task is not None:
        return job(task)
    return job.recorder and job.recorder.between_epochs()


class Scheduler:
    """A `Source` that sends its own tasks.

    It uses the sampler and the generator just as torch's iterator does with workers: one ``iter``
    that is thrown away, one draw for the workers' seed, and then an ``iter`` for each epoch.
    """

    def __init__(self, job: Job, config: LoaderConfig, progress: Progress) -> None:
        self.config, self.progress = config, progress
        self._epoch = 0
        if not progress.goes_on:
            iter(config.index_sampler)
        config = config.replace(generator=progress.seed_generator(config.generator))
        if config.uses_threads:
            torch.empty((), dtype=torch.int64).random_(generator=config.generator)
            self.workers: Workers = Threads(job, config)
        else:
            self.workers = TaskProcesses(functools.partial(_run_or_report, job), config)
        try:
            self._begin(iter(config.index_sampler))
        except BaseException:
            self.close(abruptly=True)
            raise

    def _begin(self, indices: Iterator[object]) -> None:
        """Sends an epoch's first tasks."""
        raise NotImplementedError

    def _abandon(self) -> None:
        """Lets go of what has not been delivered."""
        raise NotImplementedError

    def take(self) -> object:
        raise NotImplementedError

    def _workers_in_turn(self) -> Iterator[int]:
        count, first = self.config.num_workers, self.progress.turn
        return itertools.cycle([(first + step) % count for step in range(count)])

    def _send(self, worker: int, key: object, task: object) -> None:
        self.workers.send(worker, (self._epoch, key), task)

    def _receive(self) -> tuple[Any, object]:
        while True:
            (epoch, key), result = self.workers.receive()
            if epoch == self._epoch:
                return key, result
            del result  # which must not hold its buffer during the wait

    def restart(self) -> None:
        self.workers.cancel()
        self._abandon()
        self._note_where_workers_stop()
        self._epoch += 1
        self._begin(iter(self.config.index_sampler))

    def _note_where_workers_stop(self) -> None:
        """Waits, as torch does, for the tasks of an epoch that was left. They have drawn too."""
        self._epoch += 1
        for worker in self.progress.workers_to_ask:
            self._send(worker, worker, None)
        for _ in self.progress.workers_to_ask:
            worker, answer = self._receive()
            if type(answer) is Marked:
                self.progress.readers[worker].note(answer.snapshots)

    def alive(self) -> bool:
        return self.workers.alive()

    def close(self, *, abruptly: bool = False) -> None:
        try:
            self._abandon()
        finally:
            self.workers.close(abruptly=abruptly)
