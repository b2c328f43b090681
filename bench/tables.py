"""The manual's tables of figures, from saved results.

A page marks each table as ``<!-- KIND WORKLOAD ... -->``, and ends it with ``<!-- end -->``. A
workload may be a pattern. In a table that is written by hand, ``<!-- WORKLOAD -->`` in a row stands
before its last two cells, which get the gains against default and tuned torch.
"""

import fnmatch
import math
import re
import statistics

from fastcollate._bench import catalog, report
from fastcollate._bench.workload import OURS, TORCH
from fastcollate._progress import duration

_BLOCK = re.compile(r"^(<!-- (?!end)(\w+)([^>]*?) -->).*?<!-- end -->", re.DOTALL | re.MULTILINE)
_ROW = re.compile(r"^(\|.*<!-- (\S+) --> \|).*", re.MULTILINE)
_PEERS = "albumentations", "TurboLoader", "SPDL"


def tuned(result):
    """A contender under its fastest allocator, or as it is where it was tried under no other."""
    return result["tuned"] or result


def stock(workload):
    """The result of a real job as people write it."""
    return workload["contenders"][workload["goals"][0]["against"]]


def gain(value):
    return report.ratio(value).replace("x", "\N{MULTIPLICATION SIGN}")


def gains_of(workload):
    """Returns our gain against default torch, and against tuned torch."""
    return stock(workload)["our_speedup"], tuned(stock(workload))["our_speedup"]


def _markdown(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _title(workload):
    return f"`{workload['name']}`: {workload['title'].replace('__getitem__', '`__getitem__`')}"


def _time(result, scale=1):
    return f"{duration(result['seconds'] * scale)} ±{result['spread']:.0%}".replace(" ", "&nbsp;")


def _cell(result, scale=1):
    """Time, with memory and what else was measured below it."""
    memory = f"{result['peak_bytes'] / 1e6:,.0f} MB"
    if result["idle_bytes"]:
        memory += f", idle {result['idle_bytes'] / 1e6:,.0f} MB"
    lines = [_time(result, scale), memory]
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


def gains(workloads):
    rows = [
        [
            _title(workload),
            *map(_time, (stock(workload), tuned(stock(workload)), workload["contenders"][OURS])),
            *map(gain, gains_of(workload)),
        ]
        for workload in workloads
    ]
    heading = ["Loader", "Torch", "Torch, tuned", "Ours", "Gain, default", "Gain, tuned"]
    return _markdown(heading, rows)


def medians(workloads):
    uncached = [each for each in workloads if "-cache-" not in each["name"]]
    rows = []
    for title, chosen, pick in (
        (f"The median of all {len(workloads)} loaders", workloads, statistics.median),
        (f"The median of the {len(uncached)} that use no cache", uncached, statistics.median),
        ("The worst", workloads, min),
    ):
        columns = zip(*map(gains_of, chosen), strict=True)
        rows.append([title, *(gain(pick(column)) for column in columns)])
    return _markdown(["", "Against default torch", "Against tuned torch"], rows)


def peers(workloads):
    rows = []
    for workload in workloads:
        contenders = workload["contenders"]
        found = {name: tuned(contenders[name]) for name in _PEERS if name in contenders}
        cells = (_time(found[name]) if name in found else "" for name in _PEERS)
        least = gain(min(each["our_speedup"] for each in found.values())) if found else ""
        rows.append([f"`{workload['name']}`", _time(contenders[OURS]), *cells, least])
    return _markdown(["Loader", "Ours", *_PEERS, "Gain over the best"], rows)


def variants(workloads):
    """Compares our usual time with those of our other contenders, such as one with no workers."""
    rows = [
        [f"`{workload['name']}`", name, _time(result), gain(result["our_speedup"])]
        for workload in workloads
        for name, result in workload["contenders"].items()
        if name.startswith(f"{OURS}, ") or name.endswith("(the limit)")
    ]
    return _markdown(["Loader", "Variant", "Time", "Against our usual time"], rows)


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
        "{system}, Python {python}, torch {torch}. {note}"
    ).format(
        gigabytes=machine["memory_bytes"] / 2**30,
        note=report.allocator_note(workload["allocator_settings"]),
        **machine,
    )


_KINDS = times, gains, medians, peers, variants, operations, training, steps, faults, search
_MAKERS = {maker.__name__: maker for maker in _KINDS}


def _names(patterns):
    known = [workload.name for workload in catalog.all_workloads()]
    return [name for each in patterns.split() for name in fnmatch.filter(known, each) or [each]]


def names_on(page):
    """Returns the workloads that the page's tables show, in order."""
    names = [name for block in _BLOCK.finditer(page) for name in _names(block[3])]
    return list(dict.fromkeys([*names, *(row[2] for row in _ROW.finditer(page))]))


def fill(page, results):
    """Returns the page, showing nothing but `results`, which maps names to workloads."""

    def block(match):
        kind, names = match[2], _names(match[3])
        found = [results[name] for name in names if name in results]
        parts = []
        if kind == "machine":
            parts += dict.fromkeys(map(_machine, results.values()))
        elif found:
            parts.append(_MAKERS[kind](found))
        left_out = {name: why for each in found for name, why in each["left_out"].items()}
        parts += (f"Without {name}: {why}." for name, why in left_out.items())
        if lacking := [f"`{name}`" for name in names if name not in results]:
            parts.append(f"Not measured: {', '.join(lacking)}.")
        return "\n\n".join([match[1], *parts, "<!-- end -->"])

    def row(match):
        cells = map(gain, gains_of(results[match[2]])) if match[2] in results else ["?"] * 2
        return f"{match[1]} {' | '.join(cells)} |"

    return _ROW.sub(row, _BLOCK.sub(block, page))
