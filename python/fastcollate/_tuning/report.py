"""What `tune` returns."""

import dataclasses
from typing import Any

from .._collate.stand_in import name_of
from .._loader.config import LoaderConfig
from .._pickling import stored_as
from .._progress import aligned, duration
from .search import Result, Search
from .trial import EPOCHS

_BAR = 24
_NEGLIGIBLE, _DOMINATES = 0.2, 0.5  # of a batch's cost
_WORTH_A_CHANGE = 1.1


@stored_as("Report")
@dataclasses.dataclass(frozen=True)
class Report:
    """What `tune` returns. Printing it gives the table.

    Attributes:
        best: The loader arguments to use.
        trials: For each setting that was tried, its ``arguments``, its estimated ``memory_bytes``
            and its ``seconds``. Those are for an epoch, or for a batch if ``batches`` is None.
        batches: The length of an epoch, if that is known.
        breakdown: Seconds of ``startup`` for each epoch, and of ``loading``, ``collate`` and
            ``transfer`` for each batch, with the best settings. They add up to that epoch.
        notes: The bottleneck, any slower paths taken, and what failed or was left untried.
        advice: A line of code that made the loader faster, with its gain. None if none did.
    """

    best: dict[str, Any]
    trials: list[dict[str, Any]] = dataclasses.field(repr=False)
    batches: int | None = dataclasses.field(repr=False)
    breakdown: dict[str, float] = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(repr=False)
    advice: str | None = None

    def __str__(self) -> str:
        rows = [
            ["workers", "persistent", "prefetch", "memory", "epoch" if self.batches else "batch"]
        ]
        bars = [""]
        slowest = max(trial["seconds"] for trial in self.trials)
        for trial in self.trials:
            arguments = trial["arguments"]
            count = arguments["num_workers"]
            kind = "threads" if arguments.get("worker_method") == "thread" else "processes"
            rows.append(
                [
                    f"{count} {kind}" if count else "none",
                    "yes" if arguments["persistent_workers"] else "",
                    str(arguments["prefetch_factor"] or ""),
                    f"{trial['memory_bytes'] / 1e6:.0f} MB",
                    duration(trial["seconds"]),
                ]
            )
            bar = "#" * max(1, round(_BAR * trial["seconds"] / slowest))
            bars.append(bar + "  <- best" * (arguments == self.best))
        table = [f"{row}  {bar}".rstrip() for row, bar in zip(aligned(rows), bars, strict=True)]
        spent = {name: duration(seconds) for name, seconds in self.breakdown.items()}
        return "\n".join(
            [
                *table,
                "",
                "Use: " + _as_code(self.best),
                *[f"Or change one line:\n    {self.advice}"] * bool(self.advice),
                "",
                f"Start-up of workers: {spent['startup']}. For each batch: loading "
                f"{spent['loading']}, collate {spent['collate']}, transfer {spent['transfer']}.",
                *self.notes,
            ]
        )


def _as_code(arguments: dict[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def _arguments(result: Result, config: LoaderConfig) -> dict[str, object]:
    """Returns a result's loader arguments, with any others that must change along with them."""
    workers, method, prefetch = result.settings
    threads = workers > 0 and method == "thread"
    arguments: dict[str, object] = {
        "num_workers": workers,
        "persistent_workers": result.persistent,
        "prefetch_factor": prefetch if workers else None,
    }
    if threads or config.uses_threads:
        arguments["worker_method"] = "thread" if threads else "multiprocessing"
    if config.multiprocessing_context is not None and (threads or not workers):
        arguments["multiprocessing_context"] = None
    if config.timeout and not workers:
        arguments["timeout"] = 0
    if config.split_batches and not workers:
        arguments["split_batches"] = False
    return arguments


def _notes(search: Search, config: LoaderConfig, best: Result) -> list[str]:
    cost, receiving = search.cost, best.timing.receiving
    batching = (cost.collate + receiving) / (cost.loading + cost.collate + receiving)
    collating = cost.collate / (cost.loading + cost.collate)
    bottleneck, slower = batching >= _NEGLIGIBLE, search.tested.fallbacks
    files = ", ".join(search.tested.shared_files)
    notes = {
        f"Collation is not the bottleneck: with transfer it is {batching:.0%} of a batch's cost. "
        "Look at the dataset.": not bottleneck,
        f"The collate function, {name_of(config.collate_fn)}, dominates: it is {collating:.0%} of "
        "a batch's cost.": collating > _DOMINATES,
        f"fastcollate took slower paths: {'; '.join(slower)}. Its logger tells the causes, at "
        "level INFO.": bool(slower),
        f"Processes were not tried: the dataset has {files} open, and forked workers would move "
        "one another's offset in it. Open it in each worker, in worker_init_fn.": bool(files),
        "No training step was run. Workers load during one, which may make up for their cost.": (
            not best.settings.workers
        ),
        f"Persistent workers are charged their start-up over {EPOCHS} epochs. They miss later "
        "edits to the dataset, and they change the random streams.": (
            best.persistent and not config.persistent_workers
        ),
        "worker_method is an argument of fastcollate.DataLoader.": (
            best.settings.method == "thread" and not config.chunked
        ),
        "The dataset does not call get_worker_info, so several workers might each yield all of it. "
        "To try more than one, tune a loader that has more.": not search.shards,
        "Check that the dataset gives each worker its own share: only its call of get_worker_info "
        "was seen.": config.is_iterable and best.settings.workers > 1 >= config.num_workers,
        **{f"{kind} failed with {error}": True for kind, error in search.failures.items()},
        "Some settings were left untried for lack of time.": search.out_of_time,
        "Some settings were left untried because of the memory limit.": search.out_of_memory,
    }
    return [note for note, applies in notes.items() if applies]


def _breakdown(search: Search, best: Result) -> dict[str, float]:
    """Splits the epoch's time into parts, dividing the workers' share as one batch's cost is."""
    batches, cost = search.tested.batches, search.cost
    startup = best.timing.startup / (EPOCHS if best.persistent else 1) if batches else 0
    each = (best.seconds - startup) / (batches or 1)
    transfer = min(best.timing.receiving, each)
    loading = (each - transfer) * cost.loading / (cost.loading + cost.collate)
    return {
        "startup": startup,
        "loading": loading,
        "collate": each - transfer - loading,
        "transfer": transfer,
    }


def make_report(search: Search, config: LoaderConfig, changes: dict[str, Result]) -> Report:
    best, results = search.best(), search.results()
    trials = [
        {"arguments": _arguments(r, config), "seconds": r.seconds, "memory_bytes": r.nbytes}
        for r in results
    ]
    notes = _notes(search, config, best)
    gains = {line: best.seconds / result.seconds for line, result in changes.items()}
    notes += [f"Tried `{line}`: {gain:.2f} times as fast." for line, gain in gains.items()]
    advice, line = None, max(gains, key=gains.__getitem__, default="")
    if line and gains[line] >= _WORTH_A_CHANGE:
        arguments = _as_code(_arguments(changes[line], config))
        advice = f"{line}  # {gains[line]:.1f} times as fast as the best above, with {arguments}"
    breakdown = _breakdown(search, best)
    return Report(_arguments(best, config), trials, search.tested.batches, breakdown, notes, advice)
