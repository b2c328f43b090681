"""Times one contender in a process of its own: heap history alone moves torch.stack threefold."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import time
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from .._memory import settings
from . import resources
from .workload import Trial, Workload

_ROUND_SECONDS = 0.05  # a round repeats a short step for this long
_WARM_UP_SECONDS = 0.2
_COLD_SECONDS = 4  # a contender that has waited this long for its turn warms up again
_LEAST_ROUNDS = 3
_SETTLE_SECONDS = 0.02  # for the threads of the contender before to stop spinning


class BenchmarkError(RuntimeError):
    """A contender failed."""


class Measurement(NamedTuple):
    seconds: float  # per batch, the median of the rounds
    spread: float  # their interquartile range, as a fraction of the median
    page_faults: float  # per batch
    peak_bytes: int  # beyond the samples
    setup_seconds: float  # before the first batch was asked for
    idle_bytes: int  # beyond the samples, after the workload's pause; 0 if it has none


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


def _serve(pipe: Connection, workload: Workload, contender: str, threads: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", "fastcollate: starting workers")
    try:
        if threads:
            settings.configure(threads=threads)
            torch.set_num_threads(threads)
        data = workload.data(workload.batch_size)
        pipe.send(None)
        pipe.recv()  # the parent has noted the memory that the data takes
        start = time.perf_counter()
        trial = workload.contenders[contender](data)
        setup = time.perf_counter() - start
        deadline = time.perf_counter() + _WARM_UP_SECONDS
        seconds = _time(trial, 1)
        while time.perf_counter() < deadline:
            seconds = _time(trial, 1)
        repeats = max(1, int(_ROUND_SECONDS / (seconds * trial.batches)))
        pipe.send((repeats * trial.batches, trial.has_workers, setup))
        rested = time.perf_counter() + _COLD_SECONDS
        while pipe.recv():
            if time.perf_counter() > rested and seconds * trial.batches < _COLD_SECONDS:
                _time(trial, 1)
            pipe.send(_time(trial, repeats))
            rested = time.perf_counter() + _COLD_SECONDS
    except (EOFError, BrokenPipeError):
        pass
    except Exception:
        pipe.send(
            BenchmarkError(f"{contender} failed on {workload.name}:\n{traceback.format_exc()}")
        )


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    # The server has only imported torch, so its children are fresh, and start at once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.catalog"])
    return context


class Runner:
    """A contender with its data. Use it as a context manager."""

    def __init__(self, workload: Workload, contender: str, threads: int | None = None) -> None:
        context = _context()
        self._name = f"{contender} on {workload.name}"
        self._pipe, self._far_end = context.Pipe()
        arguments = self._far_end, workload, contender, threads
        self._process = context.Process(target=_serve, args=arguments)
        self._rounds: list[float] = []
        self._has_other_goal = any(goal.metric != "seconds" for goal in workload.goals)
        self._peak = 0
        self._idle_seconds = workload.idle_seconds

    def __enter__(self) -> "Runner":
        self._process.start()
        self._far_end.close()
        try:
            self._pid: int = self._process.pid
            self._answer()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def warm_up(self) -> None:
        """Comes before the first round."""
        resources.reset_peak_resident(self._pid)
        self._resident = resources.peak_resident(self._pid)
        self._proportional = self._memory()
        if self._has_other_goal:  # then the peak gets a round of its own, and slows no set-up
            self._prepare()
        else:
            self._peak = resources.peak_proportional(self._pid, self._prepare)
        self._faults = resources.page_faults(self._pid)

    def _memory(self) -> int:
        return resources.proportional_memory(self._pid, alone=bool(self._idle_seconds))

    def _prepare(self) -> None:
        self._batches, self._has_workers, self._setup = self._ask()

    def __exit__(self, failure: object, *_: object) -> None:
        family = resources.family(self._pid)
        if failure is None:
            self._pipe.send(False)
            self._process.join(10)
        self._process.kill()
        for pid in family[1:]:  # a worker that is left would slow the next contender down
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.join()
        self._pipe.close()

    def _answer(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise BenchmarkError(f"{self._name} died, perhaps for lack of memory") from None
        if isinstance(answer, BenchmarkError):
            raise answer
        return answer

    def _ask(self) -> Any:
        self._pipe.send(True)
        return self._answer()

    def round(self) -> float:
        """Seconds per batch, over one more round."""
        self._rounds.append(self._ask())
        return self._rounds[-1]

    def summary(self) -> Measurement:
        """Of the rounds so far, which must be two or more."""
        faults = resources.page_faults(self._pid) - self._faults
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
        return Measurement(median, spread, faults / batches, max(peak, 0), self._setup, idle)


def measure(
    workload: Workload, contenders: Sequence[str], seconds: float, threads: int | None = None
) -> dict[str, Measurement]:
    """The contenders take turns, for about `seconds` each and at least three rounds."""
    with contextlib.ExitStack() as stack:
        runners = {n: stack.enter_context(Runner(workload, n, threads)) for n in contenders}
        for runner in runners.values():
            runner.warm_up()
        deadline, rounds = time.perf_counter() + seconds * len(runners), 0
        while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
            rounds += 1
            for runner in runners.values():
                time.sleep(_SETTLE_SECONDS if len(runners) > 1 else 0)
                runner.round()
        return {name: runner.summary() for name, runner in runners.items()}
