"""Times the one-line changes that would make a loader faster."""

import copy
import time
from typing import NamedTuple

from torch.utils.data import DataLoader, default_collate

from .._collate.api import stack
from .._optimize.plan import Plan
from . import trial
from .search import Result, Search
from .trial import Settings

OPTIMIZE, STACK = "loader = fastcollate.optimize(loader)", "loader.collate_fn = fastcollate.stack"


class Candidate(NamedTuple):
    line: str
    dataset: object
    collate_fn: object


def candidates_for(loader: DataLoader[object]) -> list[Candidate]:
    """Returns the one-line changes that would give this loader another dataset or collate_fn."""
    loader = getattr(loader, "base_dataloader", loader)  # Accelerate's wrapper
    plan, found = Plan(loader), []
    if plan.dataset is not loader.dataset or plan.collate_fn is not loader.collate_fn:
        found.append(Candidate(OPTIMIZE, plan.dataset, plan.collate_fn))
    if loader.collate_fn is default_collate:
        found.append(Candidate(STACK, loader.dataset, stack))
    return found


def notes_for(loader: DataLoader[object]) -> list[str]:
    """Returns what a cache would take. A trial cannot show its gain, which needs a second epoch."""
    advice = Plan(getattr(loader, "base_dataloader", loader)).cache_advice()
    return [each.replace("cache=", "optimize(loader, cache=...)") for each in advice]


def time_candidates(
    search: Search, candidates: list[Candidate], seconds: float
) -> dict[str, Result]:
    """Times each candidate with the best workers so far and with none, and keeps the faster."""
    best, deadline = search.best(), time.perf_counter() + seconds
    ways = dict.fromkeys([best.settings, *[Settings(0)] * (not search.tested.needs_workers)])
    share, results = seconds / (2 * len(ways) * len(candidates) or 1), dict[str, Result]()
    for line, dataset, collate_fn in candidates:
        if OPTIMIZE in results and dataset is candidates[0].dataset:  # the very same change
            results[line] = results[OPTIMIZE]
            continue
        tested = copy.copy(search.tested)
        tested.config = tested.config.replace(dataset=dataset, collate_fn=collate_fn)
        for settings in ways:
            if (left := deadline - time.perf_counter()) < share:
                break
            try:
                timing = trial.run(tested, settings, min(0.25, share / 2), share, left)
            except Exception:  # out of time, since the loader itself has run
                break
            kept = best.persistent and settings.workers > 0
            result = Result(
                settings, kept, timing.persistent if kept else timing.restarted, 0, timing
            )
            if line not in results or result.seconds < results[line].seconds:
                results[line] = result
    return results
