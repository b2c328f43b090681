"""Show the kernel, decoder, threads, huge pages and limits, and whether batches can be pinned."""

import argparse
import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import _core, _ranks, _system
from .._compat import tensors
from .._memory import accelerator, settings

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def _find(pattern: str, path: Path, otherwise: str) -> str:
    match = re.search(pattern, _system.read(path))
    return match[1] if match else otherwise


def facts() -> dict[str, Any]:
    share = settings.share()
    return {
        "fastcollate": metadata.version("fastcollate"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _find(r"model name\s*: (.*)", _system.PROC / "cpuinfo", platform.processor()),
        "cpus": _system.cpu_count(),
        "local_ranks": _ranks.local_ranks(),
        "threads": share.threads,
        "kernel": _core.kernel(),
        "jpeg_decoder": _core.jpeg_decoder() or "Pillow",
        "huge_pages": _find(r"\[(\w+)\]", _HUGE_PAGES / "enabled", "unavailable"),
        "memory_bytes": _system.total_memory(),
        "memory_limit_bytes": share.memory_limit,
        "tensors_read_by": "DLPack exchange API" if tensors.direct else "attribute calls",
        "workers_send_by": "recycled slabs" if _core.can_share_files() else "torch's shared memory",
        "pinning_available": accelerator.can_pin(),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(facts(), indent=2))
        return
    for key, value in facts().items():
        if key.endswith("_bytes"):
            value = f"{value / 2**30:.1f} GiB"
        elif isinstance(value, bool):
            value = "yes" if value else "no"
        print(f"{key.removesuffix('_bytes').replace('_', ' '):19}{value}")
