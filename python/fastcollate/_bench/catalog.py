"""Every workload."""

import torch

from . import (
    datasets,
    epochs,
    images,
    jobs,
    library_jobs,
    loading,
    memory,
    overheads,
    rules,
    stacking,
    tuning,
)
from .workload import Workload


def workloads() -> list[Workload]:
    """Those that this machine can run."""
    modules = (
        jobs,
        library_jobs,
        images,
        stacking,
        datasets,
        rules,
        overheads,
        loading,
        memory,
        tuning,
        epochs,
    )
    every = [workload for module in modules for workload in module.workloads()]
    return [w for w in every if not w.needs_cuda or torch.cuda.is_available()]
