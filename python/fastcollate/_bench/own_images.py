"""Image datasets with a ``__getitem__`` of the user's own, written as people write them."""

import dataclasses
import os
import random
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from . import augmentations
from .images import NEEDS, folder
from .jobs import Loader, as_it_is, optimized, shuffled
from .workload import OURS, Goal, Trial, Workload

_STOCK, _NO_WORKERS = "torch, 2 workers", "fastcollate, no workers"
_Job = tuple[Any, Any]  # a dataset, and its collate function or None


class _Photos(Dataset[Any]):
    """Holds the files and the transform of an ``ImageFolder``, and the libraries that it needs."""

    def __init__(self, photos: Any) -> None:
        self.photos, self.transform = photos, photos.transform
        self.paths = [path for path, _ in photos.samples]
        self.open = import_module("PIL.Image").open

    def __len__(self) -> int:
        return len(self.paths)


class FromFrame(_Photos):
    def __init__(self, photos: Any) -> None:
        super().__init__(photos)
        self.root = os.path.dirname(self.paths[0])
        names = list(map(os.path.basename, self.paths))
        self.frame = import_module("pandas").DataFrame({"name": names, "label": range(len(names))})

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        row = self.frame.iloc[index]
        image = self.open(os.path.join(self.root, row["name"])).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, row["label"]


class _Careful(_Photos):
    loaded = 0

    def _load(self, path: str) -> Any:
        with open(path, "rb") as file:
            image = self.open(file)
            return image.convert("RGB")

    def __getitem__(self, index: int) -> Any:
        try:
            image = self._load(self.paths[index])
        except OSError:
            return self[(index + 1) % len(self)]
        self.loaded += 1
        return self.transform(image), index


class _Split(_Photos):
    def __init__(self, photos: Any) -> None:
        super().__init__(photos)
        photos.transform = None

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = self.photos[index]
        return self.transform(image), label


class _WithMasks(_Photos):
    def __init__(self, photos: Any) -> None:
        super().__init__(photos)
        for path in set(self.paths):
            self.open(path).convert("L").point(lambda value: value // 64).save(f"{path}.png")
        steps = import_module("torchvision.transforms.v2")
        self.mask = import_module("torchvision.tv_tensors").Mask
        moves = steps.RandomResizedCrop(224), steps.RandomHorizontalFlip()
        floats = steps.ToImage(), steps.ToDtype(torch.float32, scale=True)
        self.transform = steps.Compose([*moves, *floats, steps.Normalize([0.5] * 3, [0.2] * 3)])

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = self.open(self.paths[index]).convert("RGB")
        mask = self.mask(self.open(f"{self.paths[index]}.png"))
        image, mask = self.transform(image, mask)
        return image, mask


class _Preset:
    def __init__(self, transform: Any) -> None:
        self.transform = transform

    def __call__(self, image: Any) -> Any:
        return self.transform(image)


class _Blur:
    def __init__(self) -> None:
        self.filters = import_module("PIL.ImageFilter")

    def __call__(self, image: Any) -> Any:
        if random.random() > 0.5:
            return image
        return image.filter(self.filters.GaussianBlur(radius=random.uniform(0.1, 2)))


class _Solarize:
    def __init__(self) -> None:
        self.operations = import_module("PIL.ImageOps")

    def __call__(self, image: Any) -> Any:
        return self.operations.solarize(image) if random.random() < 0.2 else image


class _Views:
    """Makes two large views and six small ones."""

    def __init__(self, floats: list[Any]) -> None:
        steps = import_module("torchvision.transforms")
        jitter = steps.RandomApply([steps.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        rest = (
            steps.RandomHorizontalFlip(),
            jitter,
            steps.RandomGrayscale(0.2),
            _Blur(),
            _Solarize(),
        )
        bicubic = steps.InterpolationMode.BICUBIC
        self.large, self.small = (
            steps.Compose(
                [steps.RandomResizedCrop(side, scale, interpolation=bicubic), *rest, *floats]
            )
            for side, scale in ((224, (0.4, 1)), (96, (0.05, 0.4)))
        )

    def __call__(self, image: Any) -> list[Any]:
        views = [self.large(image), self.large(image)]
        for _ in range(6):
            views.append(self.small(image))
        return views


def _photos() -> Any:
    return folder("v1", "train", 0)[0]


def _with_lambda() -> _Job:
    photos, steps = _photos(), import_module("torchvision.transforms")
    photos.transform.transforms.insert(0, steps.Lambda(lambda image: image.convert("RGB")))
    return photos, None


def _with_mixup() -> _Job:
    photos, mixup = _photos(), import_module("torchvision.transforms.v2").MixUp(num_classes=10)
    photos.transform = _Preset(photos.transform)
    return photos, lambda batch: mixup(*default_collate(batch))


def _with_timm() -> _Job:
    photos = _photos()
    dataset = import_module("timm.data").ImageDataset(photos.root, input_img_mode="RGB")
    dataset.reader.samples = photos.samples
    dataset.transform, dataset.photos = augmentations.deit_transform(), photos
    return dataset, None


def _with_hugging_face() -> _Job:
    photos, library = _photos(), import_module("datasets")
    files = [np.fromfile(path, np.uint8).tobytes() for path, _ in photos.samples]
    table = library.Dataset.from_dict({"image": files, "label": list(range(len(files)))})

    def transform(batch: dict[str, Any]) -> dict[str, Any]:
        batch["pixel_values"] = [photos.transform(each.convert("RGB")) for each in batch["image"]]
        return batch

    def collate(samples: list[Any]) -> dict[str, torch.Tensor]:
        pixels = torch.stack([each["pixel_values"] for each in samples])
        return {"pixel_values": pixels, "labels": torch.tensor([each["label"] for each in samples])}

    return table.cast_column("image", library.Image()).with_transform(transform), collate


def _with_views() -> _Job:
    photos = _photos()
    photos.transform = _Views(photos.transform.transforms[-2:])
    del photos.samples[192:]
    return photos, None


# By name: the description, the job, the gain at which we aim, and the packages that it needs.
JOBS: dict[str, tuple[str, Callable[[], _Job], float, tuple[str, ...]]] = {
    "frame": (
        "a DataFrame of paths, Image.open and the ImageNet steps",
        lambda: (FromFrame(_photos()), None),
        3,
        ("pandas",),
    ),
    "frame-jitter": (
        "the same with rotation and jitter",
        lambda: (FromFrame(augmentations.job("rotation", 0)[0]), None),
        3.5,
        ("pandas",),
    ),
    "helper": (
        "a helper that opens the file, a try and a counter",
        lambda: (_Careful(_photos()), None),
        2.2,
        (),
    ),
    "wrapper": ("a wrapper over ImageFolder", lambda: (_Split(_photos()), None), 3, ()),
    "lambda": ("a lambda in the Compose", _with_lambda, 3, ()),
    "mixup": ("a preset class, with MixUp in the collate function", _with_mixup, 3, ()),
    "timm": ("timm's dataset and DeiT transform", _with_timm, 3, ("timm",)),
    "hugging-face": (
        "Hugging Face's with_transform and the user's collate function",
        _with_hugging_face,
        2.8,
        ("datasets",),
    ),
    "views": ("eight views with jitter, Pillow's blur and solarize", _with_views, 4, ()),
    "masks": ("an image with its PNG mask", lambda: (_WithMasks(_photos()), None), 2, ()),
}


def _contender(wrap: Callable[[Loader], Trial], workers: int, job: tuple[_Job, int]) -> Trial:
    (dataset, collate_fn), batch_size = job
    return wrap(shuffled(dataset, batch_size, workers, collate_fn))


def _sized(name: str, batch_size: int) -> tuple[_Job, int]:
    return JOBS[name][1](), batch_size


def workloads() -> list[Workload]:
    contenders = {OURS: partial(_contender, optimized, 2), _STOCK: partial(_contender, as_it_is, 2)}
    found = [
        Workload(
            f"everyday-{name}",
            f"{text}, batch {{n}}",
            16 if name == "views" else 64,
            3 * 224 * 224 * 4,
            partial(_sized, name),
            contenders,
            (Goal(ratio, (_STOCK,)),),
            12,
            needs=(*NEEDS, *needs),
        )
        for name, (text, _, ratio, needs) in JOBS.items()
    ]
    alone = {_NO_WORKERS: partial(_contender, optimized, 0)}
    return [dataclasses.replace(found[0], contenders=contenders | alone), *found[1:]]
