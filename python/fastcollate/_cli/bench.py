"""Time optimize and stack against torch on this machine."""

import argparse
import fnmatch
import json
import re
import sys

import torch

from .. import _core
from .._bench import allocators, catalog, comparison, report, stacking
from .._bench.workload import Workload
from .._errors import ArgumentError
from .._progress import progress_bar
from . import info


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*", text.strip("()[], "))
    return tuple(_count(size) for size in sizes)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _dtype(text: str) -> torch.dtype:
    dtype = getattr(torch, text.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype) or not _core.handles_dtype(dtype):
        raise argparse.ArgumentTypeError(f"expected a dtype such as float32 or uint8, got {text!r}")
    return dtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="names or patterns; '*' runs them all")
    add("--list", action="store_true", help="list the workloads")
    add("--seconds", type=float, default=0.5, help="how long to time each contender (default 0.5)")
    add("--threads", type=_count, help="threads for us and for torch (default: as usual)")
    add("--no-tuned", action="store_true", help="skip the baselines with tuned allocators")
    add = parser.add_argument_group("your own case").add_argument
    add("--shape", type=_shape, help="of one sample (default 3,224,224)")
    add("--dtype", type=_dtype, help="default float32")
    add("--batch-size", type=_count, help="default 256")


def _select(options: argparse.Namespace) -> list[Workload]:
    known = catalog.all_workloads()
    chosen = {}
    is_own_case = options.shape or options.dtype or options.batch_size
    for pattern in options.names or (() if is_own_case else catalog.DEFAULT_NAMES):
        matches = {w.name: w for w in known if fnmatch.fnmatch(w.name, pattern)}
        if not matches:
            raise ArgumentError(f"no workload is named {pattern!r}; --list shows them")
        chosen.update(matches)
    if is_own_case:
        case = options.batch_size or 256, options.shape or stacking.IMAGE
        chosen["yours"] = stacking.large("yours", *case, options.dtype or torch.float32)
    return list(chosen.values())


def run(options: argparse.Namespace) -> None:
    if options.list:
        for workload in catalog.all_workloads():
            reason = catalog.obstacle(workload)
            print(f"{workload.name:27} {workload.title}" + (f" [{reason}]" if reason else ""))
        return
    selected = _select(options)
    skipped = {w.name: reason for w in selected if (reason := catalog.obstacle(w))}
    for name, reason in skipped.items():
        print(f"skipped {name}: {reason}", file=sys.stderr)
    tuned = [] if options.no_tuned else allocators.available()
    facts = report.allocator_facts(tuned)
    summaries = _measure([w for w in selected if w.name not in skipped], tuned, options)
    if options.json:
        results = {"workloads": summaries, "allocators": facts, "skipped": skipped}
        print(json.dumps({"machine": info.facts(), **results}, indent=2))
    elif summaries:
        if len(summaries) > 1:
            print(report.overview(summaries))
        print(report.allocator_note(facts))


def _measure(
    workloads: list[Workload], tuned: list[str], options: argparse.Namespace
) -> list[report.Result]:
    """Prints each workload's table as soon as it is measured."""
    summaries = []
    total = sum(len(workload.entries(tuned)) for workload in workloads)
    with progress_bar(total=total, unit="run", disable=None) as progress:
        for wanted in workloads:
            workload = wanted.fitted()
            if workload.batch_size != wanted.batch_size:
                note = f"{workload.name}: batch size cut to {workload.batch_size} to fit in memory"
                progress.write(note, sys.stderr)
            progress.set_description(workload.name)
            results = comparison.compare(
                workload, tuned, options.seconds, options.threads, progress.update
            )
            summaries.append(report.summarize(workload, results))
            progress.write(report.table(summaries[-1]), sys.stderr if options.json else sys.stdout)
    return summaries
