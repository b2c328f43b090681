"""Runs benchmarks, and rewrites the tables and the chart in docs/.

python bench/publish.py [WORKLOAD ...] [--save FILE | --load FILE]

A table is rewritten if any of its workloads is named, so name all of them.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from fastcollate._bench.report import METRICS
from fastcollate._bench.workload import OURS
from fastcollate._progress import duration

DOCS = Path(__file__).parents[1] / "docs"
CHARTED = {
    "epoch-images": "Resident images, 154 MB",
    "epoch-made": "Made in __getitem__, 503 MB",
    "epoch-audio": "Padded audio, 123 MB",
    "epoch-table": "Table rows, 139 kB",
    "epoch-jpeg": "JPEG decoding, 10 MB",
}
LIBRARIES = (OURS, "torchdata", "torch", "SPDL", "Grain", "tensordict")


def markdown(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def timing(result):
    return f"{duration(result['seconds'])} ±{result['spread']:.0%}"


def times(ratio):
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:,.0f}×"  # noqa: RUF001


def comparisons(workload):
    """For each goal, the limit and hand-written code. With no goal, for each other contender."""
    results, goals = workload["contenders"], workload["goals"]
    shown_already = {OURS, *(goal["against"] for goal in goals)}
    others = [
        {"against": name, "metric": "seconds", "ratio": result["our_speedup"], "goal": None}
        for name, result in results.items()
        if name not in shown_already
        and (not goals or name.endswith(("(the limit)", "by hand", "no workers")))
    ]
    for goal in goals + others:
        theirs, metric = results[goal["against"]], goal["metric"]
        shown = timing(theirs)
        if metric != "seconds":
            form = duration if metric == "setup_seconds" else lambda n: f"{n / 1e6:.0f} MB"
            shown = (
                f"{METRICS[metric]}: {form(theirs[metric])} to our {form(results[OURS][metric])}"
            )
        target = f"{goal['goal']:g}" if goal["goal"] else ""
        missed = " **missed**" if target and goal["ratio"] < goal["goal"] else ""
        yield goal["against"], shown, times(goal["ratio"]), target + missed


def goal_table(workloads):
    rows = []
    for workload in workloads:
        title = workload["title"].replace("__getitem__", "`__getitem__`")
        first = f"`{workload['name']}`: {title}", timing(workload["contenders"][OURS])
        for comparison in comparisons(workload):
            rows.append([*first, *comparison])
            first = "", ""
    return markdown(["Workload", "Ours", "Against", "Theirs", "Gain", "Goal"], rows)


def memory_table(workloads):
    rows = [
        [
            f"`{w['name']}`",
            f"{w['batch_bytes'] / 1e6:.0f}",
            name,
            f"{result['gb_per_second']:.1f}",
            f"{result['page_faults']:,.0f}",
            f"{result['peak_bytes'] / 1e6:,.0f}",
        ]
        for w in workloads
        for name, result in w["contenders"].items()
        if name in (OURS, "default_collate")
    ]
    return markdown(
        ["Workload", "Batch, MB", "Contender", "GB/s", "Faults a batch", "Peak, MB"], rows
    )


def peer_table(workloads):
    names = dict.fromkeys(name for workload in workloads for name in workload["contenders"])
    rows = [
        [
            name,
            *(timing(w["contenders"][name]) if name in w["contenders"] else "" for w in workloads),
        ]
        for name in names
    ]
    return markdown(["", *(f"`{workload['name']}`" for workload in workloads)], rows)


def describe(machine):
    return (
        "{cpu}, {cpus} cores, {gigabytes:.0f} GiB, {kernel} kernel, huge pages on `{huge_pages}`. "
        "{system}, Python {python}, torch {torch}."
    ).format(gigabytes=machine["memory_bytes"] / 2**30, **machine)


def rewrite_page(results):
    """Fills each ``<!-- KIND PATTERN -->`` ... ``<!-- end -->`` block."""
    makers = {"goals": goal_table, "memory": memory_table, "peers": peer_table}

    def fill(match):
        kind, pattern = match[2], match[3]
        chosen = [w for w in results["workloads"] if re.fullmatch(pattern.strip(), w["name"])]
        if kind != "machine" and not chosen:
            return match[0]
        body = describe(results["machine"]) if kind == "machine" else makers[kind](chosen)
        return f"{match[1]}\n\n{body}\n\n<!-- end -->"

    page = DOCS / "benchmarks.md"
    block = r"(<!-- (\w+)(.*?) -->).*?<!-- end -->"
    page.write_text(re.sub(block, fill, page.read_text("utf-8"), flags=re.DOTALL), "utf-8")


def best_of_each_library(workload):
    best = {}
    for name, result in workload["contenders"].items():
        library = next(each for each in LIBRARIES if name.startswith(each))
        best[library] = min(best.get(library, float("inf")), result["seconds"])
    return best


def draw_chart(results, path):
    plt.rcParams.update({"svg.hashsalt": "", "svg.fonttype": "none", "font.size": 9})
    workloads = {workload["name"]: workload for workload in results["workloads"]}
    figure, panels = plt.subplots(
        1, len(CHARTED), figsize=(11, 2.5), sharey=True, layout="constrained"
    )
    order = [OURS, "torch", "SPDL", "torchdata", "Grain", "tensordict"]
    for panel, (name, title) in zip(panels, CHARTED.items(), strict=True):
        best = best_of_each_library(workloads[name])
        lengths = [best.get(library, 0) for library in order]
        bars = panel.barh(order, lengths, color=["#d1495b"] + ["#8d99ae"] * (len(order) - 1))
        panel.bar_label(bars, [duration(n) if n else "n/a" for n in lengths], padding=3)
        panel.set(xlim=(0, 1.45 * max(lengths)), xticks=[])
        panel.set_title(title, loc="left", fontsize=9)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    cores = results["machine"]["cpus"]
    heading = (
        f"Time per batch, whole epochs, each library at its best, {cores} cores. Shorter is faster"
    )
    figure.suptitle(heading, x=0.005, ha="left", fontweight="bold", fontsize=10)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="names or patterns")
    parser.add_argument("--save", type=Path, help="keep the measurements, as JSON")
    parser.add_argument("--load", type=Path, help="use these instead of measuring")
    options = parser.parse_args()
    command = [
        sys.executable,
        "-m",
        "fastcollate",
        "bench",
        *options.names,
        "--json",
        "--seconds",
        "1",
    ]
    measured = options.load.read_bytes() if options.load else subprocess.check_output(command)
    if options.save:
        options.save.write_bytes(measured)
    results = json.loads(measured)
    rewrite_page(results)
    if CHARTED.keys() <= {workload["name"] for workload in results["workloads"]}:
        draw_chart(results, DOCS / "epochs.svg")


if __name__ == "__main__":
    main()
