"""The allocator settings with which an expert would run torch.

With glibc's defaults each large batch is new memory, and most of torch's time is page faults. Huge
pages make those fewer, and tcmalloc and jemalloc keep the memory for the next batch. All three are
read when a process starts.
"""

import ctypes.util
import functools
import os
import sys
from pathlib import Path

from .. import _system

DEFAULT_ALLOCATOR = "default"
HUGE_PAGES = "huge pages"
_LIBRARIES = {"tcmalloc": ("tcmalloc_minimal", "tcmalloc"), "jemalloc": ("jemalloc",)}
_VARIABLES = {
    HUGE_PAGES: {"THP_MEM_ALLOC_ENABLE": "1"},
    "tcmalloc": {"TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD": str(1 << 60)},  # only silences it
    "jemalloc": {
        "MALLOC_CONF": "oversize_threshold:0,metadata_thp:auto,dirty_decay_ms:-1,muzzy_decay_ms:-1"
    },
}
_KERNEL_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@functools.cache
def _library(allocator: str) -> str | None:
    return next(filter(None, map(ctypes.util.find_library, _LIBRARIES.get(allocator, ()))), None)


def missing() -> dict[str, str]:
    """The settings that this machine lacks, each with the reason."""
    if sys.platform != "linux":
        return dict.fromkeys(_VARIABLES, "needs Linux")
    reasons = {name: "not installed" for name in _LIBRARIES if not _library(name)}
    modes = _system.read(_KERNEL_SETTING)
    if not modes or "[never]" in modes:
        reasons[HUGE_PAGES] = "off in the kernel"
    return reasons


def available() -> list[str]:
    """The settings that this machine has, besides the default."""
    return [name for name in _VARIABLES if name not in missing()]


def environment(allocator: str) -> dict[str, str]:
    """The variables to add to a new process's environment."""
    variables = dict(_VARIABLES.get(allocator, {}))
    if library := _library(allocator):
        variables["LD_PRELOAD"] = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
    return variables


def is_loaded(allocator: str, pid: int) -> bool:
    """Whether that process has the library: the dynamic linker goes on without one that fails."""
    return not _library(allocator) or f"lib{allocator}" in _system.read(
        _system.PROC / f"{pid}/maps"
    )
