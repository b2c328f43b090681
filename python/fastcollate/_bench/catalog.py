"""Every workload, and what keeps one from running on this machine."""

import functools
import importlib.util

import torch

from .. import _core
from . import (
    augmentations,
    caching,
    datasets,
    epochs,
    images,
    jobs,
    library_jobs,
    loading,
    memory,
    operations,
    overheads,
    own_images,
    own_rows,
    rules,
    stacking,
    training,
    tuning,
    unclaimed,
)
from .workload import CUDA, JPEG_DECODER, Workload

# What `fastcollate bench` runs when it is given no name. These need nothing but torch and NumPy.
DEFAULT_NAMES = "everyday-tensors", "everyday-encodings", "everyday-audio", "images"


def all_workloads() -> list[Workload]:
    """Including those that this machine cannot run."""
    modules = (
        jobs,
        library_jobs,
        images,
        augmentations,
        own_images,
        caching,
        own_rows,
        unclaimed,
        operations,
        training,
        stacking,
        datasets,
        rules,
        overheads,
        loading,
        memory,
        tuning,
        epochs,
    )
    return [workload for module in modules for workload in module.workloads()]


@functools.cache
def _has(need: str) -> bool:
    if need == CUDA:
        return torch.cuda.is_available()
    if need == JPEG_DECODER:
        return bool(_core.jpeg_decoder())
    if need == "torchvision":
        try:
            importlib.import_module(need)
        except (ImportError, RuntimeError):  # it does not load beside another build of torch
            return False
    return importlib.util.find_spec(need) is not None


def obstacle(workload: Workload) -> str:
    """Why this machine cannot run it, or an empty string."""
    packages = {"PIL": "pillow", "cv2": "opencv-python-headless", "skimage": "scikit-image"}
    lacking = [packages.get(need, need) for need in workload.needs if not _has(need)]
    return f"needs {' and '.join(lacking)}" if lacking else ""


def workloads() -> list[Workload]:
    """Those that this machine can run."""
    return [workload for workload in all_workloads() if not obstacle(workload)]
