"""What the machine and the container leave to this process."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

if sys.platform != "linux":
    import psutil

# On another system, such folders would not be about this process: Wine shows those of its host.
_ROOT = Path("/" if sys.platform == "linux" else os.devnull)
PROC = _ROOT / "proc"
CGROUP = _ROOT / "sys/fs/cgroup"

_UNLIMITED = 1 << 62  # version 1 writes a number this large for no limit


def read(path: Path) -> str:
    """The text of a system file, or "" if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()  # it may list paths
    except OSError:
        return ""


def read_table(path: Path) -> dict[str, int]:
    """The rows of a file such as /proc/meminfo that give a name and a number."""
    rows = (line.split() for line in read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read_number(*paths: Path) -> int | None:
    return next((int(text) for text in map(read, paths) if text.isdigit()), None)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups, version 1 or 2, and their ancestors: a limit on any of them binds."""
    for line in read(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP / controller if controllers else CGROUP
            group = PurePosixPath(name.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for group in _cgroups("memory"):
        limit = _read_number(group / "memory.max", group / "memory.limit_in_bytes")
        if limit is not None:
            yield group, limit


def cpuset_size() -> int:
    """The CPUs of the machine or the container, whatever this process has been bound to."""
    for group in _cgroups("cpuset"):
        listed = read(group / "cpuset.cpus.effective") or read(group / "cpuset.effective_cpus")
        if ranges := re.findall(r"(\d+)(?:-(\d+))?", listed):
            return sum(int(last or first) - int(first) + 1 for first, last in ranges)
    return os.cpu_count() or 1


def cpu_quota() -> int:
    counts = [sys.maxsize]
    for group in _cgroups("cpu"):
        quota, period = read(group / "cpu.max").split() or (
            read(group / "cpu.cfs_quota_us"),
            read(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit() and period.isdigit():
            counts.append(-(-int(quota) // int(period)))
    return min(counts)


def cpu_count() -> int:
    """The CPUs that the affinity mask and the cgroup quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, cpu_quota())


def address_space_left() -> int:
    """Bytes that this process may still map under ``ulimit -v`` and ``ulimit -d``."""
    limits, used = read(PROC / "self/limits"), read_table(PROC / "self/status")
    left = sys.maxsize
    for name, counter in (("address space", "VmSize"), ("data size", "VmData")):
        if found := re.search(rf"^Max {name} +(\d+)", limits, re.MULTILINE):
            left = min(left, int(found[1]) - (used.get(counter, 0) << 10))
    return max(0, left)


def total_memory() -> int:
    """The machine's memory in bytes, or the cgroup's limit if that is lower."""
    if sys.platform != "linux":
        return int(psutil.virtual_memory().total)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for _, limit in _memory_limits())])


def available_memory(*, with_swap: bool = False) -> int | None:
    """Bytes that can be had without waking the out-of-memory killer; None if unknown."""
    if sys.platform != "linux":  # whose swap grows as it is needed
        return None if with_swap else int(psutil.virtual_memory().available)
    info = read_table(PROC / "meminfo")
    if "MemAvailable" not in info:
        return None
    room = info["MemAvailable"] << 10
    for group, limit in _memory_limits():
        used = _read_number(group / "memory.current", group / "memory.usage_in_bytes") or 0
        usage = read_table(group / "memory.stat")
        for kind in ("active_file", "inactive_file", "slab_reclaimable"):
            used -= usage.get(f"total_{kind}", usage.get(kind, 0))
        room = min(room, limit - used)
    return room + (_swap_left(info.get("SwapFree", 0) << 10) if with_swap else 0)


def _swap_left(free: int) -> int:
    for group in _cgroups("memory"):
        if (limit := _read_number(group / "memory.swap.max")) is not None:
            free = min(free, limit - (_read_number(group / "memory.swap.current") or 0))
        elif (limit := _read_number(group / "memory.memsw.limit_in_bytes")) is not None:
            # Version 1 limits memory and swap together.
            names = "limit_in_bytes", "usage_in_bytes", "memsw.usage_in_bytes"
            most, used, both = (_read_number(group / f"memory.{name}") or 0 for name in names)
            free = min(free, (limit - most) - (both - used)) if limit < _UNLIMITED else free
    return max(0, free)


def has_room(nbytes: int) -> bool:
    room = available_memory(with_swap=True)
    return room is None or nbytes <= room
