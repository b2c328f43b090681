"""The page faults and memory of a process and its descendants, from /proc. Zero without it."""

import contextlib
import threading
from collections.abc import Callable

from .._system import PROC, read, read_table


def family(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for entry in PROC.glob("[0-9]*"):
        if fields := _stat(int(entry.name)):
            children.setdefault(int(fields[1]), []).append(int(entry.name))
    members = [pid]
    for member in members:
        members.extend(children.get(member, ()))
    return members


def _stat(pid: int) -> list[str]:
    return read(PROC / f"{pid}/stat").rpartition(")")[2].split()


def page_faults(pid: int) -> int:
    """Minor and major, of the living and of those that have been waited for."""
    return sum(int(count) for member in family(pid) for count in _stat(member)[7:11])


def proportional_memory(pid: int, *, alone: bool = False) -> int:
    """PSS, in which a page that several processes map counts once.

    Where nothing else is running, shared files count whether a process has mapped them or not. Only
    the machine's total tells that, so the result is then good only for differences.
    """
    tables = [read_table(PROC / f"{member}/smaps_rollup") for member in family(pid)]
    total = sum(table.get("Pss", 0) for table in tables)
    if alone:
        total -= sum(table.get("Pss_Shmem", 0) for table in tables)
        total += read_table(PROC / "meminfo").get("Shmem", 0)
    return total << 10


def reset_peak_resident(pid: int) -> None:
    with contextlib.suppress(OSError):
        (PROC / f"{pid}/clear_refs").write_text("5")


def peak_resident(pid: int) -> int:
    return read_table(PROC / f"{pid}/status").get("VmHWM", 0) << 10


def peak_proportional(pid: int, during: Callable[[], object], *, alone: bool = False) -> int:
    """The kernel keeps no peak of PSS, so this samples it, which slows the processes down."""
    samples = [0]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(proportional_memory(pid, alone=alone))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        during()
    finally:
        done.set()
        sampler.join()
    return max(*samples, proportional_memory(pid, alone=alone))
