"""`tune`."""

import math
import numbers
import time
from typing import Any, SupportsIndex

from torch.utils.data import DataLoader

from .._collate.field import type_name
from .._errors import ArgumentError, ArgumentTypeError, OutOfTimeError, integer_argument
from .._loader.config import LoaderConfig, LoaderExtras
from .._progress import progress_bar
from .candidates import candidates_for, notes_for, time_candidates
from .isolation import random_state_kept
from .report import Report, make_report
from .search import Search
from .trial import Settings
from .under_test import LoaderUnderTest

_FOR_CANDIDATES = 0.3  # of the time


def tune(
    loader: DataLoader[object],
    *,
    seconds: float = 30,
    memory_limit: SupportsIndex | None = None,
    allow_threads: bool = False,
) -> Report:
    """Finds the fastest worker settings for a loader, and prints what it measured.

    It also times `optimize` and `stack`. The loader and the random state stay as they were.

    Args:
        loader: Torch's loader or ours.
        seconds: The most time to spend.
        memory_limit: The most bytes for workers and batches in flight. The default is half of the
            free memory, divided among the local ranks.
        allow_threads: Try threads too, for which the dataset must be thread-safe. A loader that
            uses threads allows them already.

    Returns:
        A report whose ``best`` is a dict of loader arguments.

    Raises:
        CollateError: If a trial would change what the dataset shares with others, such as a pipe
            or a socket, or if the dataset is too slow for a trial within `seconds`.
    """
    report = measure(loader, seconds, memory_limit, allow_threads)
    print(report)
    return report


def measure(
    loader: Any,
    seconds: float,
    memory_limit: SupportsIndex | None,
    allow_threads: bool,
    progress: bool = True,
) -> Report:
    if not isinstance(loader, DataLoader):
        raise ArgumentTypeError(f"expected a DataLoader, got {type_name(loader)}")
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise ArgumentError(f"seconds: expected a positive number, got {seconds!r}")
    if memory_limit is not None:
        memory_limit = integer_argument("memory_limit", memory_limit, least=0)
    undecided = vars(loader).get("num_workers") == "auto"
    count = 0 if undecided else loader.num_workers
    config = LoaderConfig.of(loader, num_workers=count, chunked=isinstance(loader, LoaderExtras))
    candidates = candidates_for(loader)
    spared = seconds * _FOR_CANDIDATES * bool(candidates)
    threads = (allow_threads or config.uses_threads) and not config.is_datapipe

    start, form = time.perf_counter(), "{desc} {bar} {n:.0f} s"
    with (
        progress_bar(
            total=float(seconds), bar_format=form, desc="tune", disable=not progress
        ) as bar,
        random_state_kept(),
    ):

        def announce(settings: Settings) -> None:
            bar.n = min(time.perf_counter() - start, seconds)
            kind = "threads" if settings.method == "thread" else "workers"
            bar.set_description_str(f"tune: {settings.workers} {kind}")

        try:
            search = Search(
                LoaderUnderTest(config, seconds - spared),
                memory_limit=memory_limit,
                methods=["multiprocessing", "thread"] if threads else ["multiprocessing"],
                persistence=[False, True],
                prefetch=None,
                announce=announce,
            )
            search.run()
        except OutOfTimeError:
            raise OutOfTimeError(
                f"{seconds:g} s is too short for even a few samples. Allow more seconds."
            ) from None
        report = make_report(search, config, time_candidates(search, candidates, spared))
        report.notes.extend(notes_for(loader))
        return report
