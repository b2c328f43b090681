"""Image jobs, against torch with two persistent workers. They need torchvision and scikit-image."""

import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .._collate.api import Collate
from .._datasets.array import ArrayDataset
from .._images import sources
from .._images.transform import Transform
from .image_peers import MEAN, STD, Job, with_peers
from .jobs import as_it_is, optimized, shuffled
from .workload import JPEG_DECODER, OURS, TORCH, Goal, Trial, Workload, call

NEEDS = "torchvision", "skimage"
_STOCK, _NO_WORKERS = "torch, 2 workers", "fastcollate, no workers"
_PHOTOS = "astronaut", "chelsea", "coffee", "immunohistochemistry", "rocket"
_Contender = Callable[[Job], Trial]
_FILES, _REPEATS = 256, 3
_SIZES = (500, 375), (375, 500), (500, 333), (640, 480), (320, 240), (800, 600)


def photos_of(count: int, sizes: tuple[tuple[int, int], ...]) -> list[Any]:
    """Cut from the photographs that scikit-image ships."""
    data, pillow = import_module("skimage.data"), import_module("PIL.Image")
    whole = [pillow.fromarray(getattr(data, name)()) for name in _PHOTOS]
    draw, photos = np.random.default_rng(0), []
    for number in range(count):
        photo = whole[number % len(whole)]
        left, top, right, bottom = draw.integers(0, 40, 4).tolist()
        box = left, top, photo.width - right, photo.height - bottom
        photos.append(photo.resize(sizes[number % len(sizes)], box=box))
    return photos


def transform_of(version: str, name: str) -> Any:
    steps = import_module("torchvision.transforms" + ".v2" * (version == "v2"))
    geometry = {
        "train": [steps.RandomResizedCrop(224), steps.RandomHorizontalFlip()],
        "validation": [steps.Resize(256), steps.CenterCrop(224)],
        "cifar": [steps.RandomCrop(32, padding=4), steps.RandomHorizontalFlip()],
    }[name]
    if version == "v1":
        return steps.Compose([*geometry, steps.ToTensor(), steps.Normalize(MEAN, STD)])
    floats = steps.ToDtype(torch.float32, scale=True), steps.Normalize(MEAN, STD)
    return steps.Compose([steps.ToImage(), *geometry, *floats])


def folder(version: str, name: str, batch_size: int) -> Job:
    directory, mixed = tempfile.TemporaryDirectory(), name == "validation"
    (root := Path(directory.name, "photos")).mkdir()
    for number, photo in enumerate(photos_of(_FILES, _SIZES if mixed else _SIZES[:1])):
        kind = number % 20 if mixed else None
        photo = photo.convert("L") if kind == 0 else photo
        suffix = {1: "png", 2: "webp"}.get(kind or 0, "jpg")
        photo.save(root / f"{number}.{suffix}", quality=90, progressive=kind == 3)
    dataset = import_module("torchvision.datasets").ImageFolder(
        directory.name, transform_of(version, name)
    )
    dataset.samples *= _REPEATS
    dataset.directory = directory
    return dataset, batch_size


def large_jpegs(batch_size: int) -> Job:
    """Returns photographs whose grain and quality give them ImageNet's file size."""
    directory, draw = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    (root := Path(directory.name, "photos")).mkdir()
    for number, photo in enumerate(photos_of(_FILES, _SIZES[:1])):
        grain = draw.normal(0, 5.2, (photo.height, photo.width, 1))
        pixels = (np.asarray(photo) + grain).clip(0, 255).astype(np.uint8)
        import_module("PIL.Image").fromarray(pixels).save(root / f"{number}.jpg", quality=96)
    dataset = import_module("torchvision.datasets").ImageFolder(
        directory.name, transform_of("v1", "train")
    )
    dataset.samples *= _REPEATS
    dataset.directory = directory
    return dataset, batch_size


def cifar(batch_size: int) -> Job:
    dataset = object.__new__(import_module("torchvision.datasets").CIFAR10)  # with no download
    planes = np.stack(photos_of(512, ((32, 32),))).transpose(0, 3, 1, 2)
    dataset.data = np.ascontiguousarray(np.tile(planes, (24, 1, 1, 1))).transpose(0, 2, 3, 1)
    dataset.targets = [number % 10 for number in range(len(dataset.data))]
    dataset.transform, dataset.target_transform = transform_of("v1", "cifar"), None
    return dataset, batch_size


def _cutout(image: torch.Tensor) -> torch.Tensor:
    """Blanks a random square, as a user's own step would."""
    row, column = torch.randint(32, (2,)).tolist()
    image[:, max(row - 8, 0) : row + 8, max(column - 8, 0) : column + 8] = 0
    return image


def _nothing(image: object) -> object:
    return image


def _with_step(position: int, step: object, contender: _Contender, job: Job) -> Trial:
    job[0].transform.transforms.insert(position, step)
    return contender(job)


def _camera_files(batch_size: int) -> Job:
    """Makes files of about 8 MB, from a 12-megapixel photograph with a sensor's noise."""
    directory = tempfile.TemporaryDirectory()
    (root := Path(directory.name, "photos")).mkdir()
    pixels = np.array(photos_of(1, ((4000, 3000),))[0])
    pixels ^= np.random.default_rng(0).integers(0, 24, pixels.shape, np.uint8)
    import_module("PIL.Image").fromarray(pixels).save(root / "0.jpg", quality=97)
    dataset = import_module("torchvision.datasets").ImageFolder(
        directory.name, transform_of("v1", "train")
    )
    dataset.samples *= batch_size
    dataset.directory = directory
    return dataset, batch_size


def _one_image(size: tuple[int, int], batch_size: int) -> object:
    return photos_of(1, (size,))[0]


def _on_one_image(name: str, wrap: Callable[[Any], Any], image: object) -> Trial:
    return call(wrap(transform_of("v1", name)), image)


def _single_image_workload(name: str, size: tuple[int, int]) -> Workload:
    contenders = {
        OURS: partial(_on_one_image, name, Transform),
        "torchvision": partial(_on_one_image, name, _nothing),
    }
    return Workload(
        f"image-single-{size[0]}",
        f"Transform on one decoded image of {size[0]} x {size[1]}",
        1,
        4 * size[0] * size[1],
        partial(_one_image, size),
        contenders,
        (Goal(1, ("torchvision",)),),
        needs=NEEDS,
    )


def _hand_over_workloads(train: Callable[[int], Job]) -> list[Workload]:
    """Returns the jobs with a step that we do not know."""
    ours, without = partial(_ours, 2), "fastcollate, without the step"
    base = image_workload(
        "image-cifar-cutout", "image-cifar and then a cutout of the user's own", cifar, 4
    )
    contenders = {
        name: partial(_with_step, 4, _cutout, way) for name, way in base.contenders.items()
    }
    return [dataclasses.replace(base, contenders=contenders)] + [
        dataclasses.replace(
            image_workload(
                f"image-unknown-{at}", f"image-train with an idle step at position {at}", train, 1
            ),
            contenders={OURS: partial(_with_step, at, _nothing, ours), without: ours},
            goals=(Goal(0.8, (without,)),),
        )
        for at in range(5)
    ]


def _in_this_process(wrap: Callable[[Any], Trial], job: Job) -> Trial:
    return wrap(shuffled(*job, workers=0))


class _Frames(Dataset[Any]):
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        for photo in photos_of(_FILES, _SIZES[:1]) * _REPEATS:
            self.file.write(photo.tobytes())
        self.file.flush()
        self.frames = np.memmap(self.file, np.uint8, "r").reshape(-1, 375, 500, 3)
        steps = import_module("torchvision.transforms")
        self.transform = steps.Compose([steps.ToPILImage(), transform_of("v1", "train")])

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.frames[index]), index


def _frames(batch_size: int) -> Job:
    return _Frames(), batch_size


def _stock(job: Job) -> Trial:
    return as_it_is(shuffled(*job, workers=2))


def _ours(workers: int, job: Job) -> Trial:
    dataset, size = job
    if not isinstance(dataset, _Frames):
        return optimized(shuffled(dataset, size, workers))
    collate = Collate({0: Transform(dataset.transform)})
    arrays = ArrayDataset(dataset.frames, np.arange(len(dataset)))
    return optimized(shuffled(arrays, size, workers, collate_fn=collate))


def _with_pillow(workers: int, job: Job) -> Trial:
    """As in a build without libjpeg-turbo."""
    sources._DECODING.answers[None] = False
    return _ours(workers, job)


def _decoding(job: Job) -> Trial:
    """The same crops, thinned out to 32 x 32 bytes."""
    steps = import_module("torchvision.transforms")
    nearest = steps.InterpolationMode.NEAREST
    job[0].transform = steps.Compose(
        [steps.RandomResizedCrop(32, interpolation=nearest), steps.PILToTensor()]
    )
    return _ours(2, job)


def image_workload(
    name: str,
    text: str,
    data: Callable[[int], Job],
    ratio: float,
    ours: Callable[[int, Job], Trial] = _ours,
    **others: _Contender,
) -> Workload:
    size, side = (512, 32) if "cifar" in name else (64, 224)
    contenders: dict[str, _Contender] = {
        OURS: partial(ours, 2),
        _NO_WORKERS: partial(ours, 0),
        _STOCK: _stock,
        **others,
    }
    return Workload(
        name,
        f"{text}, batch {{n}}",
        size,
        3 * side * side * 4,
        data,
        contenders,
        (Goal(ratio, (_STOCK,)),),
        12,
        needs=NEEDS,
        also_ours=tuple(others),
    )


def workloads() -> list[Workload]:
    limit: dict[str, Any] = {"decoding the crops (the limit)": _decoding}
    train, v2 = (partial(folder, version, "train") for version in ("v1", "v2"))
    job = "the ImageNet steps (random resized crop to 224, flip) on JPEGs of 49 kB"
    large = "the ImageNet steps on JPEGs of 110 kB"
    with_turbo = [
        with_peers(image_workload("everyday-large-jpeg", large, large_jpegs, 3, **limit), "train"),
        with_peers(image_workload("image-train", job, train, 3.5, **limit), "train"),
        image_workload("image-train-v2", "the same with v2 transforms on tensors", v2, 3.5),
    ]
    return [
        *(dataclasses.replace(each, needs=(*NEEDS, JPEG_DECODER)) for each in with_turbo),
        image_workload("image-train-pillow", f"{job}, decoded by Pillow", train, 2.2, _with_pillow),
        image_workload(
            "image-validation",
            "resize to 256, centre crop; six sizes, and one in five grey, progressive, PNG or WebP",
            partial(folder, "v1", "validation"),
            2,
        ),
        image_workload(
            "image-memmap", "the training transform on decoded frames in a memmap", _frames, 6
        ),
        image_workload("image-cifar", "CIFAR: padded random crop, flip, normalise", cifar, 12),
        *_hand_over_workloads(train),
        _single_image_workload("cifar", (32, 32)),
        _single_image_workload("train", (500, 375)),
        _single_image_workload("validation", (4000, 3000)),
        Workload(
            "image-camera",
            "camera files of 8 MB with the training transform, batch {n}",
            96,
            3 * 224 * 224 * 4,
            _camera_files,
            {
                OURS: partial(_in_this_process, optimized),
                TORCH: partial(_in_this_process, as_it_is),
            },
            (Goal(1 / 1.5, (TORCH,), "peak_bytes"),),
            needs=NEEDS,
        ),
    ]
