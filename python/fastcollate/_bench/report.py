"""Turns measurements into the JSON and the table of ``fastcollate bench``."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._progress import aligned, duration
from . import allocators
from .allocators import DEFAULT_ALLOCATOR
from .runner import Measurement
from .workload import OURS, Entry, Goal, Workload

LEAST_GAIN = 1.05  # below this, a job counts as no longer gaining
_LARGEST_RATIO = 100  # past this, two contenders do different work, and only their times inform

Result = Mapping[str, Any]


def ratio(value: float) -> str:
    if value > _LARGEST_RATIO:
        return f">{_LARGEST_RATIO}x"
    return f"{value:.2f}x" if value < 10 else f"{value:.0f}x"


def step_limit(theirs: float, ours: float, *, overlapped: bool) -> float:
    """Returns the seconds of a training step above which we gain less than `LEAST_GAIN`.

    `theirs` and `ours` are the seconds to load a batch. An iteration takes the longer of the step
    and the loading where they overlap, and otherwise their sum.
    """
    if theirs <= LEAST_GAIN * ours:
        return 0
    return theirs / LEAST_GAIN if overlapped else (theirs - LEAST_GAIN * ours) / (LEAST_GAIN - 1)


def _contender(workload: Workload, name: str, results: Mapping[Entry, Measurement]) -> Result:
    """Returns a contender's figures under the default allocator, and under its fastest one."""

    def figures(result: Measurement, ours: float) -> dict[str, Any]:
        values = result._asdict()
        losses = values.pop("losses")
        return values | {
            "last_loss": losses[-1] if losses else None,
            "gb_per_second": workload.batch_bytes / result.seconds / 1e9,
            "our_speedup": result.seconds / ours,
        }

    our_best = min(each.seconds for entry, each in results.items() if entry.contender == OURS)
    tried = {
        entry.allocator: figures(each, our_best)
        for entry, each in results.items()
        if entry.contender == name
    }
    best = min(tried, key=lambda allocator: tried[allocator]["seconds"])
    return figures(results[Entry(name)], results[Entry(OURS)].seconds) | {
        "tuned": {"allocator": best, **tried[best]} if len(tried) > 1 else None,
        "allocators": {key: each for key, each in tried.items() if key != DEFAULT_ALLOCATOR},
    }


def _goal(workload: Workload, goal: Goal, contenders: Mapping[str, Result]) -> Result:
    allowance = workload.batch_bytes if goal.metric == "idle_bytes" else 0

    def against(results: Mapping[str, Result]) -> tuple[str, float]:
        best = min(goal.baselines, key=lambda name: results[name][goal.metric])
        return best, (results[best][goal.metric] + allowance) / (results[OURS][goal.metric] or 1)

    best, gain = against(contenders)
    tuned, tuned_gain = against({name: each["tuned"] or each for name, each in contenders.items()})
    return {
        "against": best,
        "metric": goal.metric,
        "goal": goal.ratio,
        "ratio": gain,
        "tuned_against": tuned,
        "tuned_ratio": tuned_gain,
    }


def summarize(workload: Workload, results: Mapping[Entry, Measurement]) -> Result:
    contenders = {name: _contender(workload, name, results) for name in workload.contenders}
    return {
        "name": workload.name,
        "title": workload.title,
        "batch_size": workload.batch_size,
        "batch_bytes": workload.batch_bytes,
        "contenders": contenders,
        "goals": [_goal(workload, goal, contenders) for goal in workload.goals],
        "left_out": dict(workload.left_out),
    }


def allocator_facts(used: Sequence[str]) -> Result:
    return {
        "used": {name: allocators.environment(name) for name in used},
        "missing": allocators.missing(),
    }


def allocator_note(facts: Result) -> str:
    """Says what "tuned" stands for, from `allocator_facts`."""
    note = "No tuned baselines."
    if facts["used"]:
        note = f"Tuned is the fastest of these allocators: default, {', '.join(facts['used'])}."
    lacking = ", ".join(f"{name} ({reason})" for name, reason in facts["missing"].items())
    return f"{note} Not available: {lacking}." if lacking else note


def overview(summaries: Sequence[Result]) -> str:
    """Returns a table of each workload's gain against its first baseline."""
    rows = [["how many times as fast", "default", "tuned", "against"]]
    for summary in summaries:
        others = (name for name in summary["contenders"] if not name.startswith(OURS))
        if against := next(others, None):
            result = summary["contenders"][against]
            tuned = ratio(result["tuned"]["our_speedup"]) if result["tuned"] else ""
            rows.append([summary["name"], ratio(result["our_speedup"]), tuned, against])
    return "\n".join([*aligned(rows), ""])


def _cells(name: str, result: Result, *, searches: bool) -> dict[str, str]:
    cells = {
        "per batch": duration(result["seconds"]),
        "spread": f"{result['spread']:.0%}",
        "GB/s": f"{result['gb_per_second']:.1f}",
        "faults": f"{result['page_faults']:.0f}",
        "peak MB": f"{result['peak_bytes'] / 1e6:.0f}",
    }
    if result["idle_bytes"]:
        cells["idle MB"] = f"{result['idle_bytes'] / 1e6:.0f}"
    if searches:
        cells["search"] = duration(result["setup_seconds"])
    if result["waiting_share"] is not None:
        cells["whole run"] = duration(result["seconds"] * result["batches"])
        cells["waiting"] = f"{result['waiting_share']:.0%}"
    return cells | ({} if name == OURS else {"our gain": ratio(result["our_speedup"])})


def table(summary: Result) -> str:
    searches = any(goal["metric"] == "setup_seconds" for goal in summary["goals"])
    rows = {}
    for name, result in summary["contenders"].items():
        rows[name] = _cells(name, result, searches=searches)
        if tuned := result["tuned"]:
            label = f"{name}, tuned ({tuned['allocator']})"
            rows[label] = _cells(name, tuned, searches=searches)
    present = dict.fromkeys(column for cells in rows.values() for column in cells)
    columns = sorted(present, key=lambda column: column == "our gain")
    body = ([name, *(cells.get(column, "") for column in columns)] for name, cells in rows.items())
    lines = list(aligned([["", *columns], *body]))
    if summary["contenders"][OURS]["last_loss"] is not None:
        lines.append("the losses are identical at every step")
    lines += (f"skipped {name}: {reason}" for name, reason in summary["left_out"].items())
    heading = f"{summary['name']}: {summary['title']}"
    return "\n".join([heading, *(f"  {line}" for line in lines), ""])
