"""Other libraries on the image jobs, each with its nearest steps and set up for speed.

None of them gives torchvision's pixels. Each delivers normalised float32 batches, as the job does.
"""

import ctypes.util
import dataclasses
import os
import random
import tarfile
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import BatchSampler, Dataset, RandomSampler

from . import peers
from .jobs import shuffled
from .workload import Goal, Trial, Workload, epoch

Job = tuple[Any, int]  # an ImageFolder and its batch size
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SIDE = 224


def import_albumentations() -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise the import contacts PyPI.
    return import_module("albumentations")


def _trivial_augment(steps: Any) -> object:
    """Returns one choice among TrivialAugmentWide's 14 operations, which albumentations lacks."""
    warp = partial(steps.Affine, interpolation=0, p=1)
    choices = [
        steps.NoOp(),
        *(warp(shear={"x": x, "y": y}) for x, y in (((-45, 45), 0), (0, (-45, 45)))),
        *(warp(translate_px={"x": x, "y": y}) for x, y in (((-32, 32), 0), (0, (-32, 32)))),
        steps.Rotate(135, interpolation=0, p=1),
        steps.RandomBrightnessContrast(0.99, 0, p=1),
        steps.RandomBrightnessContrast(0, 0.99, p=1),
        steps.ColorJitter(0, 0, 0.99, 0, p=1),
        steps.Sharpen(p=1),
        steps.Posterize((2, 7), p=1),
        steps.Solarize((0, 1), p=1),
        steps.AutoContrast(p=1),
        steps.Equalize(p=1),
    ]
    return steps.OneOf(choices, p=1)


class _AlbumentationsFolder(Dataset[object]):
    """Decodes straight to RGB, and leaves the cores to the workers and not to OpenCV's threads."""

    def __init__(self, recipe: str, samples: list[tuple[str, int]]) -> None:
        steps, self.samples = import_albumentations(), samples
        crop, flip = steps.RandomResizedCrop((_SIDE, _SIDE)), steps.HorizontalFlip()
        resize, jitter = steps.Resize(_SIDE, _SIDE), steps.ColorJitter(0.2, 0.2, 0.2, 0.1, p=1)
        affine = steps.Affine((0.9, 1.1), (-0.1, 0.1), rotate=(-15, 15), interpolation=0, p=1)
        chosen = {
            "train": [crop, flip],
            "rotation": [resize, steps.Rotate(15, interpolation=0, p=1), flip, jitter],
            "affine": [resize, affine, flip, jitter],
            "trivial": [crop, _trivial_augment(steps), steps.Erasing()],
        }[recipe]
        to_tensor = import_module("albumentations.pytorch").ToTensorV2()
        self.transform = steps.Compose([*chosen, to_tensor])
        import_module("cv2").setNumThreads(0)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> object:
        cv2, (path, label) = import_module("cv2"), self.samples[index]
        return self.transform(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"], label


def _normalised(pixels: torch.Tensor) -> torch.Tensor:
    mean, std = (255 * torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    return pixels.float().sub_(mean).div_(std)


@dataclasses.dataclass
class _NormalisedBatches:
    loader: Any

    def __iter__(self) -> Any:
        return ((_normalised(pixels), labels) for pixels, labels in self.loader)


def _albumentations(recipe: str, job: Job) -> Trial:
    """The workers send bytes, which is faster than having them normalise each image."""
    loader = shuffled(_AlbumentationsFolder(recipe, job[0].samples), job[1], peers.WIDTH)
    torch.set_num_threads(1)
    return epoch(_NormalisedBatches(loader), len(loader), has_workers=True)


def _turboloader(recipe: str, job: Job) -> Trial:
    (dataset, size), turbo = job, import_module("turboloader")
    path = Path(dataset.directory.name, "photos.tar")
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, (file, _) in enumerate(dataset.samples):
            archive.add(file, f"{number}.jpg")
    transform = turbo.ImageNetNormalize()
    if recipe != "train":
        warp = {
            "rotation": turbo.RandomRotation(15),
            "affine": turbo.RandomAffine(15, 0.1, 0.1, 0.9, 1.1),
        }[recipe]
        jitter = turbo.ColorJitter(0.2, 0.2, 0.2, 0.1)
        transform = turbo.Compose([warp, turbo.RandomHorizontalFlip(), jitter, transform])
    options = {"image_size": _SIDE, "output_format": "pytorch", "antialias": True}
    loader = turbo.DataLoader(
        str(path), size, peers.WIDTH, True, transform, train_aug=recipe == "train", **options
    )
    return epoch(loader, len(dataset) // size, has_workers=True)


def _spdl(recipe: str, job: Job) -> Trial:
    """FFmpeg decodes and augments. Torch normalises the batch."""
    (dataset, size), io = job, import_module("spdl.io")
    first, blank = dataset.transform.transforms[0], torch.empty(3, 375, 500)
    scale = f"scale={_SIDE}:{_SIDE}:flags=bilinear"

    def draw_filters() -> str:
        if recipe == "train":
            top, left, height, width = first.get_params(blank, first.scale, first.ratio)
            return f"crop={width}:{height}:{left}:{top},{scale}"
        angle, hue, light, contrast, colour = (random.uniform(-1, 1) for _ in range(5))
        levels = f"brightness={0.1 * light}:contrast={1 + 0.2 * contrast}"
        shades = f"h={36 * hue}:s={1 + 0.2 * colour}"
        return f"{scale},rotate={0.26 * angle}:bilinear=0,eq={levels},hue={shades}"

    def decode(index: int) -> Any:
        filters = draw_filters() + ",hflip" * (index % 2) + ",format=rgb24"
        return io.decode_packets(io.demux_image(dataset.samples[index][0]), filter_desc=filters)

    def load(indices: list[int]) -> torch.Tensor:
        frames: torch.Tensor = io.to_torch(io.convert_frames(list(map(decode, indices))))
        return _normalised(frames.permute(0, 3, 1, 2).contiguous())

    torch.set_num_threads(1)
    load([0])  # which raises without FFmpeg's libraries. The pipeline would skip every batch
    sampler = BatchSampler(RandomSampler(dataset), size, False)
    builder = import_module("spdl.pipeline").PipelineBuilder().add_source(sampler, continuous=True)
    stages = builder.pipe(load, concurrency=peers.WIDTH).add_sink(2)
    pipeline = stages.build(num_threads=peers.WIDTH)
    pipeline.start()
    return epoch(pipeline, len(sampler), has_workers=True)


@cache
def _has_ffmpeg() -> bool:
    return ctypes.util.find_library("avcodec") is not None


# By package: the contender's name, the contender, and the recipes that the library can express.
_PEERS: dict[str, tuple[str, Callable[[str, Job], Trial], tuple[str, ...]]] = {
    "albumentations": (
        "albumentations",
        _albumentations,
        ("train", "rotation", "affine", "trivial"),
    ),
    "turboloader": ("TurboLoader", _turboloader, ("train", "rotation", "affine")),
    "spdl": ("SPDL", _spdl, ("train", "rotation")),
}


def with_peers(workload: Workload, recipe: str) -> Workload:
    """Returns a copy in which each installed library that has the recipe's steps competes too."""
    able = {package: peer for package, peer in _PEERS.items() if recipe in peer[2]}
    left_out = dict(peers.missing(*able))
    if "spdl" in able and not _has_ffmpeg():
        left_out.setdefault("spdl", "needs FFmpeg's libraries")
    rivals = {
        name: partial(contender, recipe)
        for package, (name, contender, _) in able.items()
        if package not in left_out
    }
    return dataclasses.replace(
        workload,
        contenders={**workload.contenders, **rivals},
        goals=(*workload.goals, *[Goal(1.5, tuple(rivals))] * bool(rivals)),
        runs_ahead=tuple(name for name in rivals if name != "albumentations"),
        left_out=tuple(left_out.items()),
    )
