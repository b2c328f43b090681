"""The tables of docs/benchmarks.md, from saved results.

The page marks each as ``<!-- KIND WORKLOAD ... -->``, and ends it with ``<!-- end -->``.
"""

import math
import re

from fastcollate._bench import report
from fastcollate._bench.workload import OURS, TORCH
from fastcollate._progress import duration

_BLOCK = re.compile(r"(<!-- (?!end)(\w+)([^>]*?) -->).*?<!-- end -->", re.DOTALL)


def tuned(result):
    """A contender under its fastest allocator, or as it is where it was tried under no other."""
    return result["tuned"] or result


def stock(workload):
    """The result of a real job as people write it."""
    return workload["contenders"][workload["goals"][0]["against"]]


def gain(value):
    return report.ratio(value).replace("x", "\N{MULTIPLICATION SIGN}")


def _markdown(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _title(workload):
    return f"`{workload['name']}`: {workload['title'].replace('__getitem__', '`__getitem__`')}"


def _cell(result, scale=1):
    """Time, with memory and what else was measured below it."""
    memory = f"{result['peak_bytes'] / 1e6:,.0f} MB"
    if result["idle_bytes"]:
        memory += f", idle {result['idle_bytes'] / 1e6:,.0f} MB"
    lines = [f"{duration(result['seconds'] * scale)} ±{result['spread']:.0%}", memory]
    if result["waiting_share"] is not None:
        lines.insert(1, f"{result['waiting_share']:.0%} waiting")
    lines = [line.replace(" ", "&nbsp;") for line in lines]
    return "<br>".join([*lines, *filter(None, [result.get("allocator")])])


def times(workloads):
    rows = []
    for workload in workloads:
        first = _title(workload), _cell(workload["contenders"][OURS])
        for name, result in workload["contenders"].items():
            if name != OURS:
                best = result["tuned"]
                cells = _cell(result), _cell(best) if best else ""
                gains = gain(result["our_speedup"]), gain(best["our_speedup"]) if best else ""
                rows.append([*first, name, *cells, *gains])
                first = "", ""
    heading = ["Workload", "Ours", "Against", "Default", "Tuned", "Gain, default", "Gain, tuned"]
    return _markdown(heading, rows)


def operations(workloads):
    rows = []
    for workload in workloads:
        contenders, cells = workload["contenders"], []
        for name in ("Pillow", "OpenCV"):
            result = contenders.get(name)
            cells += (
                (duration(result["seconds"]), gain(result["our_speedup"])) if result else ("", "")
            )
        title = workload["title"].removesuffix(", on one thread")
        rows.append([title, duration(contenders[OURS]["seconds"]), *cells])
    return _markdown(["Operation", "Ours", "Pillow", "Gain", "OpenCV", "Gain"], rows)


def training(workloads):
    rows = []
    for workload in workloads:
        ours, theirs = workload["contenders"][OURS], workload["contenders"][TORCH]
        steps = ours["batches"]
        cells = (_cell(each, steps) for each in (theirs, ours, tuned(theirs), tuned(ours)))
        gains = (gain(each["our_speedup"]) for each in (theirs, tuned(theirs)))
        rows.append([f"{_title(workload)}, {steps} steps", *cells, *gains])
    heading = ["Run", "Torch", "Ours", "Torch, tuned", "Ours, tuned"]
    return _markdown([*heading, "Gain, default", "Gain, tuned"], rows)


def _step_limit(theirs, ours, overlapped):
    if theirs["has_workers"] and not overlapped:
        return ""
    seconds = report.step_limit(theirs["seconds"], ours["seconds"], overlapped=overlapped)
    return duration(round(seconds, 1 - math.floor(math.log10(seconds)))) if seconds else "no gain"


def steps(workloads):
    rows = [
        [
            f"`{workload['name']}`",
            *(
                _step_limit(theirs, workload["contenders"][OURS], overlapped)
                for overlapped in (True, False)
                for theirs in (stock(workload), tuned(stock(workload)))
            ),
        ]
        for workload in workloads
    ]
    heading = ["Overlapped, default", "Overlapped, tuned", "In turn, default", "In turn, tuned"]
    return _markdown(["Job", *heading], rows)


def faults(workloads):
    settings = list(dict.fromkeys(key for w in workloads for key in stock(w)["allocators"]))
    rows = []
    for workload in workloads:
        theirs = stock(workload)
        results = [workload["contenders"][OURS], theirs, *map(theirs["allocators"].get, settings)]
        cells = (
            f"{duration(each['seconds'])}<br>faults: {each['page_faults']:,.0f}" if each else ""
            for each in results
        )
        rows.append([f"`{workload['name']}`", *cells])
    return _markdown(["Workload", "Ours", *(f"Torch, {s}" for s in ["default", *settings])], rows)


def search(workloads):
    rows = [
        [
            _title(workload),
            *(duration(each["setup_seconds"]) for each in workload["contenders"].values()),
            *map(_cell, workload["contenders"].values()),
        ]
        for workload in workloads
    ]
    heading = ["Search, `tune`", "Search, sweep", "A batch, `tune`", "A batch, sweep"]
    return _markdown(["Workload", *heading], rows)


def _machine(workload):
    machine = workload["machine"]
    return (
        "{cpu}, {cpus} cores, {gigabytes:.0f} GiB, {kernel} kernel, huge pages on `{huge_pages}`. "
        "{system}, Python {python}. {note}"
    ).format(
        gigabytes=machine["memory_bytes"] / 2**30,
        note=report.allocator_note(workload["allocator_settings"]),
        **machine,
    )


def _footnote(workloads):
    versions = {}
    for workload in workloads:
        versions.setdefault(workload["machine"]["torch"], []).append(f"`{workload['name']}`")
    named = (f"{v} for {', '.join(names)}" for v, names in versions.items())
    notes = [f"Measured with torch {'; '.join(named if len(versions) > 1 else versions)}."]
    left_out = {name: reason for w in workloads for name, reason in w["left_out"].items()}
    return " ".join([*notes, *(f"Without {name}: {why}." for name, why in left_out.items())])


_MAKERS = {maker.__name__: maker for maker in (times, operations, training, steps, faults, search)}


def names_on(page):
    """The workloads that the page's tables show, in order."""
    return list(dict.fromkeys(name for block in _BLOCK.finditer(page) for name in block[3].split()))


def fill(page, results):
    """The page, showing nothing but `results`, which maps names to workloads."""

    def block(match):
        kind, names = match[2], match[3].split()
        found = [results[name] for name in names if name in results]
        parts = []
        if kind == "machine":
            parts += dict.fromkeys(map(_machine, results.values()))
        elif found:
            parts += _MAKERS[kind](found), *[_footnote(found)] * (kind != "steps")
        if lacking := [f"`{name}`" for name in names if name not in results]:
            parts.append(f"Not measured: {', '.join(lacking)}.")
        return "\n\n".join([match[1], *parts, "<!-- end -->"])

    return _BLOCK.sub(block, page)
