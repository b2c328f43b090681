"""How many training processes share this machine, and which CPUs fall to each."""

import os
import re

import torch

from . import _system

# Set by torchrun, Open MPI and MPICH.
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0


def _slurm_tasks() -> int:
    """Of a step that srun started. "4(x2),3" means four on each of two nodes, and then three."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID")
    return counts[node] if node < len(counts) else 0


def _lightning_ranks() -> int:
    """Its launchers tell only the ranks of all machines together, which have one for each GPU."""
    if "LOCAL_RANK" not in os.environ:
        return 0
    world = _number("WORLD_SIZE")
    if not world and torch.distributed.is_available() and torch.distributed.is_initialized():
        world = torch.distributed.get_world_size()
    if os.environ.get("MASTER_ADDR") in _THIS_MACHINE:
        return world
    return min(world, max(torch.cuda.device_count(), _number("LOCAL_RANK") + 1))


def local_ranks() -> int:
    told = next(filter(None, map(_number, _LOCAL_RANK_COUNTS)), 0)
    tasks = _slurm_tasks()  # of which a single one may be a launcher
    return told or (tasks if tasks > 1 else 0) or _lightning_ranks() or 1


def rank_cpus() -> int:
    """For one training process and its workers: an equal share of the job's CPUs, and no more than
    it may run on. So a rank that its launcher has bound to its share does not divide that again.
    """
    shared = min(_number("SLURM_CPUS_ON_NODE") or _system.cpuset_size(), _system.cpu_quota())
    return max(1, min(_system.cpu_count(), shared // local_ranks()))
