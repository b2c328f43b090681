"""Times one contender in a process of its own: heap history alone moves torch.stack threefold."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import torch

from .._memory import settings
from . import allocators, processes, resources
from .workload import Entry, Training, Trial, Workload

_ROUND_SECONDS = 0.05  # a round repeats a short step for this long
_WARM_UP_SECONDS = 0.2
_COLD_SECONDS = 4  # After a longer wait for its turn, ours may have freed its buffers.
_LEAST_ROUNDS = 3
_SETTLE_SECONDS = 0.02  # for the threads of the contender before to stop spinning

_Task = Callable[[Workload, Entry, Connection], None]
_Process = TypeVar("_Process", bound="ContenderProcess")


class BenchmarkError(RuntimeError):
    """A contender failed."""


class Measurement(NamedTuple):
    seconds: float  # per batch, the median of the rounds
    spread: float  # their interquartile range, as a fraction of the median
    page_faults: float  # per batch
    peak_bytes: int  # beyond the samples
    setup_seconds: float  # before the first batch was asked for
    idle_bytes: int  # beyond the samples, after the workload's pause; 0 if it has none
    batches: int  # in a round
    has_workers: bool
    waiting_share: float | None = None  # of a training run, the median of the rounds
    losses: tuple[float, ...] = ()  # of a training run, at each step


def _time(trial: Trial, repeats: int) -> float:
    """Seconds per batch."""
    step, total = trial.step, 0.0
    for count in [1] * repeats if trial.before or trial.after else [repeats]:
        if trial.before:
            trial.before()
        start = time.perf_counter()
        for _ in range(count):
            step()
        total += time.perf_counter() - start
        if trial.after:
            trial.after()
    return total / repeats / trial.batches


def _time_rounds(workload: Workload, entry: Entry, pipe: Connection) -> None:
    data = workload.data(workload.batch_size)
    pipe.send(None)
    pipe.recv()  # the parent has noted the memory that the data takes
    start = time.perf_counter()
    trial = workload.contenders[entry.contender](data)
    setup = time.perf_counter() - start
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    seconds = _time(trial, 1)
    while time.perf_counter() < deadline:
        seconds = _time(trial, 1)
    repeats = max(1, int(_ROUND_SECONDS / (seconds * trial.batches)))
    pipe.send((repeats * trial.batches, trial.has_workers, setup))
    while pipe.recv():
        pipe.send((_time(trial, repeats), trial.training() if trial.training else None))


def _serve(
    task: _Task, workload: Workload, entry: Entry, threads: int | None, pipe: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", "fastcollate: starting workers")
    try:
        if threads:
            settings.configure(threads=threads)
            torch.set_num_threads(threads)
        task(workload, entry, pipe)
    except (EOFError, BrokenPipeError):
        pass
    except Exception:
        pipe.send(BenchmarkError(f"{entry} failed on {workload.name}:\n{traceback.format_exc()}"))


class ContenderProcess:
    """A fresh process that runs `task` for one contender. Use it as a context manager."""

    def __init__(self, task: _Task, workload: Workload, entry: Entry, threads: int | None) -> None:
        self._name = f"{entry} on {workload.name}"
        self._target = pickle.dumps(partial(_serve, task, workload, entry, threads))
        self._launcher = processes.launcher(entry.allocator, workload.preload)

    def __enter__(self: _Process) -> _Process:
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end:
            try:
                self._pid = self._launcher.start(self._target, far_end)
            except (EOFError, ConnectionError):
                self._pipe.close()
                raise BenchmarkError(f"{self._name} could not start; --no-tuned may help") from None
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        family = resources.family(self._pid)
        if failure is None:
            self._pipe.send(False)
        self._launcher.stop(self._pid, 10 if failure is None else 0)
        for pid in family[1:]:  # a worker that is left would slow the next contender down
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._pipe.close()

    def answer(self) -> Any:
        """Returns the next message from the process, and raises its error if it failed."""
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise BenchmarkError(f"{self._name} died, perhaps for lack of memory") from None
        if isinstance(answer, BenchmarkError):
            raise answer
        return answer


class Runner(ContenderProcess):
    """A contender with its data. Use it as a context manager."""

    def __init__(self, workload: Workload, entry: Entry, threads: int | None = None) -> None:
        super().__init__(_time_rounds, workload, entry, threads)
        self._allocator, self._frees_buffers = entry.allocator, workload.is_ours(entry.contender)
        self._has_data = False
        self._rounds: list[float] = []
        self._trainings: list[Training] = []
        self._has_other_goal = any(goal.metric != "seconds" for goal in workload.goals)
        self._peak = self._faults = 0
        self._last_ran = 0.0
        self._idle_seconds = workload.idle_seconds

    def wait_for_data(self) -> None:
        """Returns once the process has made its data, and is idle."""
        if not self._has_data:
            self.answer()
            self._has_data = True
            if not allocators.is_loaded(self._allocator, self._pid):
                raise BenchmarkError(f"{self._allocator} did not load; --no-tuned does without it")

    def warm_up(self) -> None:
        """Comes before the first round."""
        self.wait_for_data()
        resources.reset_peak_resident(self._pid)
        self._resident = resources.peak_resident(self._pid)
        self._proportional = self._memory()
        if self._has_other_goal:  # then the peak gets a round of its own, and slows no set-up
            self._prepare()
        else:
            self._peak = resources.peak_proportional(self._pid, self._prepare)

    def _memory(self) -> int:
        return resources.proportional_memory(self._pid, alone=bool(self._idle_seconds))

    def _prepare(self) -> None:
        self._batches, self._has_workers, self._setup = self._ask()

    def _ask(self) -> Any:
        self._pipe.send(True)
        answer = self.answer()
        self._last_ran = time.perf_counter()
        return answer

    def round(self) -> float:
        """Seconds per batch, over one more round."""
        if self._frees_buffers and time.perf_counter() - self._last_ran > _COLD_SECONDS:
            self._ask()
        before = resources.page_faults(self._pid)
        seconds, training = self._ask()
        self._faults += resources.page_faults(self._pid) - before
        self._rounds.append(seconds)
        if training:
            self._trainings.append(training)
        return self._rounds[-1]

    def summary(self) -> Measurement:
        """Of the rounds so far, which must be two or more."""
        if self._has_workers:
            highest = self._peak or resources.peak_proportional(
                self._pid, self._ask, alone=bool(self._idle_seconds)
            )
            peak = highest - self._proportional
        else:
            peak = resources.peak_resident(self._pid) - self._resident
        low, median, high = statistics.quantiles(self._rounds, n=4, method="inclusive")
        batches = self._batches * len(self._rounds)
        spread = (high - low) / median
        time.sleep(self._idle_seconds)
        idle = max(0, self._memory() - self._proportional) if self._idle_seconds else 0
        result = Measurement(
            median,
            spread,
            self._faults / batches,
            max(peak, 0),
            self._setup,
            idle,
            self._batches,
            self._has_workers,
        )
        if not self._trainings:
            return result
        shares, losses = zip(*self._trainings, strict=True)
        if len(set(losses)) > 1:
            raise BenchmarkError(f"the losses of {self._name} differ from one run to the next")
        return result._replace(waiting_share=statistics.median(shares), losses=losses[0])


def measure(
    workload: Workload, entries: Sequence[Entry], seconds: float, threads: int | None = None
) -> dict[Entry, Measurement]:
    """The entries take turns, for about `seconds` each and at least three rounds."""
    for entry in entries:  # so that the servers import torch side by side
        processes.launcher(entry.allocator, workload.preload)
    with contextlib.ExitStack() as stack:
        runners = {}
        for entry in entries:
            runners[entry] = stack.enter_context(Runner(workload, entry, threads))
            # Slow imports gain from running side by side. Torch's threads, filling data, do not.
            if not workload.needs:
                runners[entry].wait_for_data()
        for runner in runners.values():
            runner.wait_for_data()
        for runner in runners.values():
            runner.warm_up()
        deadline, rounds = time.perf_counter() + seconds * len(runners), 0
        while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
            rounds += 1
            for runner in runners.values():
                time.sleep(_SETTLE_SECONDS if len(runners) > 1 else 0)
                runner.round()
        return {entry: runner.summary() for entry, runner in runners.items()}
