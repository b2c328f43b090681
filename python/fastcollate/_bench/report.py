"""Turns measurements into the JSON and the table of ``fastcollate bench``."""

from collections.abc import Mapping
from typing import Any

from .._progress import aligned, duration
from .runner import Measurement
from .workload import OURS, Workload

METRICS = {
    "peak_bytes": "peak memory",
    "idle_bytes": "idle memory, allowing one batch",
    "setup_seconds": "time to search",
}


def summarize(workload: Workload, results: Mapping[str, Measurement]) -> dict[str, Any]:
    ours = results[OURS]
    goals = []
    for goal in workload.goals:
        best = min(goal.baselines, key=lambda name: getattr(results[name], goal.metric))
        allowance = workload.batch_bytes if goal.metric == "idle_bytes" else 0
        ratio = (getattr(results[best], goal.metric) + allowance) / (
            getattr(ours, goal.metric) or 1
        )
        goals.append({"against": best, "metric": goal.metric, "goal": goal.ratio, "ratio": ratio})
    return {
        "name": workload.name,
        "title": workload.title,
        "batch_size": workload.batch_size,
        "batch_bytes": workload.batch_bytes,
        "contenders": {
            name: {
                **result._asdict(),
                "gb_per_second": workload.batch_bytes / result.seconds / 1e9,
                "our_speedup": result.seconds / ours.seconds,
            }
            for name, result in results.items()
        },
        "goals": goals,
    }


def table(summary: Mapping[str, Any]) -> str:
    goals = {g["against"]: g for g in summary["goals"] if g["metric"] == "seconds"}
    rows = [["", "per batch", "spread", "GB/s", "faults", "peak MB", "our gain", "goal"]]
    for name, result in summary["contenders"].items():
        rows.append(
            [
                name,
                duration(result["seconds"]),
                f"{result['spread']:.0%}",
                f"{result['gb_per_second']:.1f}",
                f"{result['page_faults']:.0f}",
                f"{result['peak_bytes'] / 1e6:.0f}",
                "" if name == OURS else f"{result['our_speedup']:.2f}x",
                f"{goals[name]['goal']:g}x" if name in goals else "",
            ]
        )
    heading = f"{summary['name']}: {summary['title']}"
    others = [
        f"{METRICS[g['metric']]}: {g['ratio']:.2f}x less than {g['against']} (goal {g['goal']:g}x)"
        for g in summary["goals"]
        if g["metric"] != "seconds"
    ]
    return "\n".join([heading, *(f"  {line}" for line in (*aligned(rows), *others)), ""])
