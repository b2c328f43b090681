"""Measures all the contenders of a workload, each under its allocator settings."""

from collections.abc import Callable, Sequence

from . import equality, runner
from .runner import BenchmarkError, Measurement
from .workload import Entry, Workload


def compare(
    workload: Workload,
    allocators: Sequence[str],
    seconds: float,
    threads: int | None = None,
    advance: Callable[[int], object] = int,
) -> dict[Entry, Measurement]:
    """Calls `advance` with the number of entries whenever some are finished."""
    if workload.checks_batches:
        equality.check_batches(workload, threads)
    results: dict[Entry, Measurement] = {}
    for group in workload.groups(allocators):
        results |= runner.measure(workload, group, seconds, threads)
        advance(len(group))
    check_losses(workload.name, results)
    return results


def check_losses(name: str, results: dict[Entry, Measurement]) -> None:
    """The times of two training runs compare only if they computed the same."""
    first, *others = results
    for entry in others:
        if results[entry].losses != results[first].losses:
            raise BenchmarkError(f"{name}: the losses of {entry} differ from those of {first}")
