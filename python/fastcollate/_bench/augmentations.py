"""Whole epochs with the usual augmentations, against torch with two persistent workers."""

import dataclasses
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from .image_peers import Job, with_peers
from .images import NEEDS, cifar, folder, image_workload
from .workload import Workload

_Steps = Callable[[Any, list[Any]], list[Any]]  # from torchvision's module and the last two steps


def _jitter(steps: Any, warp: object, floats: list[Any]) -> list[Any]:
    jitter = steps.ColorJitter(0.2, 0.2, 0.2, 0.1)
    return [steps.Resize((224, 224)), warp, steps.RandomHorizontalFlip(), jitter, *floats]


def deit_transform() -> Any:
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    create = import_module("timm.data").create_transform
    return create(224, is_training=True, interpolation="bicubic", **options)


def _preset(steps: Any, floats: list[Any]) -> list[Any]:
    return [import_module("torchvision.models").ResNet50_Weights.IMAGENET1K_V2.transforms()]


def _cifar_moves(steps: Any) -> list[Any]:
    return [steps.RandomCrop(32, padding=4), steps.RandomHorizontalFlip()]


# By name: the description, the steps, and the gain at which we aim.
JOBS: dict[str, tuple[str, _Steps, float]] = {
    "rotation": (
        "resize, rotation, flip, ColorJitter with hue",
        lambda steps, floats: _jitter(steps, steps.RandomRotation(15), floats),
        3.5,
    ),
    "affine": (
        "resize, affine, flip, ColorJitter with hue",
        lambda steps, floats: _jitter(
            steps, steps.RandomAffine(15, (0.1, 0.1), (0.9, 1.1)), floats
        ),
        3.5,
    ),
    "trivial": (
        "random resized crop, TrivialAugmentWide, RandomErasing",
        lambda steps, floats: [
            *(steps.RandomResizedCrop(224), steps.TrivialAugmentWide()),
            *(*floats, steps.RandomErasing()),
        ],
        3,
    ),
    "deit": ("timm's DeiT transform", lambda steps, floats: [deit_transform()], 3),
    "preset": ("ResNet-50's weights.transforms()", _preset, 3),
    "lanczos": (
        "a Lanczos resize to 256 and a centre crop",
        lambda steps, floats: [
            *(steps.Resize(256, steps.InterpolationMode.LANCZOS), steps.CenterCrop(224), *floats)
        ],
        3,
    ),
    "cifar-erasing": (
        "CIFAR: padded random crop, flip, RandomErasing",
        lambda steps, floats: [*_cifar_moves(steps), *floats, steps.RandomErasing()],
        12,
    ),
    "cifar-auto": (
        "CIFAR: padded random crop, flip, AutoAugment",
        lambda steps, floats: [
            *(*_cifar_moves(steps), steps.AutoAugment(steps.AutoAugmentPolicy.CIFAR10), *floats)
        ],
        8,
    ),
}


def job(name: str, batch_size: int) -> Job:
    """Returns the dataset of one of `JOBS`, and the batch size."""
    is_cifar = name.startswith("cifar")
    dataset, _ = cifar(batch_size) if is_cifar else folder("v1", "train", batch_size)
    steps = import_module("torchvision.transforms")
    dataset.transform = steps.Compose(JOBS[name][1](steps, dataset.transform.transforms[-2:]))
    return dataset, batch_size


def workloads() -> list[Workload]:
    return [
        dataclasses.replace(
            with_peers(image_workload(f"everyday-{name}", text, partial(job, name), ratio), name),
            needs=(*NEEDS, *["timm"] * (name == "deit")),
        )
        for name, (text, _, ratio) in JOBS.items()
    ]
