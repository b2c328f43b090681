"""Measures the workloads that the manual shows, and rewrites its tables and the chart.

Results are saved after each workload, and a saved workload is not measured again. So the same
command resumes an interrupted run, or adds from another environment what this one cannot run.
"""

import argparse
import fnmatch
import importlib
import importlib.util
import json
import sys
import time
from pathlib import Path

import tables

from fastcollate._bench import allocators, catalog, comparison, report
from fastcollate._bench.runner import BenchmarkError
from fastcollate._bench.workload import LIMIT, OURS
from fastcollate._cli import info

HERE = Path(__file__).parent
_NO_WORKERS = "torch, no workers"
_THREADED_PEERS = "SPDL, threads", "torchdata nodes, threads", "Grain, threads"
# The manual has only these baselines, to keep a whole run short. `fastcollate bench` runs them all.
ONLY = {
    "epoch-images": {_NO_WORKERS, *_THREADED_PEERS, "tensordict"},
    "epoch-audio": {_NO_WORKERS, *_THREADED_PEERS},
    "epoch-made": {_NO_WORKERS},
    "epoch-jpeg": {"torch, 2 workers"},
    "images": {"torch.stack", "torch.stack(out=reused)", "np.stack", LIMIT},
    "normalize": {"stack, convert the batch"},
}


def load(path):
    saved = json.loads(path.read_bytes()) if path.exists() else {"workloads": []}
    shared = {"machine": saved.get("machine"), "allocator_settings": saved.get("allocators")}
    return {workload["name"]: shared | workload for workload in saved["workloads"]}


def save(results, path):
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text(json.dumps({"workloads": list(results.values())}, indent=1) + "\n")
    unfinished.replace(path)


def measure(workload, seconds):
    if workload.name in ONLY:
        workload = workload.without(workload.contenders.keys() - {OURS, *ONLY[workload.name]})
    workload, tuned = workload.fitted(), allocators.available()
    summary = report.summarize(workload, comparison.compare(workload, tuned, seconds))
    return summary | {"machine": info.facts(), "allocator_settings": report.allocator_facts(tuned)}


def measure_all(workloads, results, path, seconds):
    """Adds to `results`, and returns the names of the workloads that failed."""
    start, failed = time.monotonic(), []
    for number, workload in enumerate(workloads, 1):
        minutes = (time.monotonic() - start) / 60
        print(f"[{number}/{len(workloads)}, {minutes:.1f} min] {workload.name}", flush=True)
        if reason := catalog.obstacle(workload):
            print(f"skipped: {reason}\n")
            continue
        try:
            results[workload.name] = measure(workload, seconds)
        except BenchmarkError as error:
            print(error, file=sys.stderr)
            failed.append(workload.name)
        else:
            save(results, path)
            print(report.table(results[workload.name]))
    print(f"finished in {(time.monotonic() - start) / 60:.1f} min")
    return failed


def select(patterns):
    known = {workload.name: workload for workload in catalog.all_workloads()}
    chosen = {}
    for pattern in patterns:
        if not (names := fnmatch.filter(known, pattern)):
            sys.exit(f"no workload is named {pattern!r}; fastcollate bench --list shows them")
        chosen |= {name: known[name] for name in names}
    return list(chosen.values())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="names or patterns (default: the manual's)")
    add("--save", type=Path, default=HERE / "results.json", help="the results to add to")
    add("--load", type=Path, help="use these results, and measure nothing")
    add("--again", action="store_true", help="also measure the workloads that are saved")
    add("--seconds", type=float, default=0.5, help="how long to time each contender")
    add("--root", type=Path, default=HERE.parent, help="the folder that has README.md and docs")
    options = parser.parse_args(arguments)
    if options.load and not options.load.exists():
        parser.error(f"{options.load} does not exist")
    paths = [*sorted(options.root.glob("docs/*.md")), *options.root.glob("README.md")]
    shown = tables.names_on("".join(path.read_text("utf-8") for path in paths))
    results, failed = load(options.load or options.save), []
    if not options.load:
        chosen = select(options.names or shown)
        wanted = [each for each in chosen if options.again or each.name not in results]
        failed = measure_all(wanted, results, options.save, options.seconds)
    for path in paths:
        path.write_text(tables.fill(path.read_text("utf-8"), results), "utf-8")
    if importlib.util.find_spec("matplotlib"):
        importlib.import_module("chart").draw(results, options.root / "docs/everyday.svg")
    else:
        print("the chart needs matplotlib: run this with --load where that is installed")
    if lacking := [name for name in shown if name not in results]:
        print(f"still to measure: {' '.join(lacking)}")
    return f"failed: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
