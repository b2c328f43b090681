"""Epochs with ``cache=``, against torch with two persistent workers."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from .._optimize_loader import optimize
from . import augmentations
from .image_peers import Job
from .images import NEEDS, folder, photos_of, transform_of
from .jobs import as_it_is, optimized, shuffled
from .own_images import FromFrame
from .workload import OURS, Goal, Trial, Workload, epoch

_STOCK, _UNCACHED = "torch, 2 workers", "fastcollate, no cache"
_SIZE = "1GB"


def _distinct(dataset: Any) -> Any:
    """Makes the files of a folder old enough to be kept, and lists each once."""
    dataset.samples[:] = dict.fromkeys(dataset.samples)
    for path, _ in dataset.samples:
        os.utime(path, (time.time() - 60,) * 2)
    return dataset


def _training(batch_size: int) -> Job:
    return _distinct(folder("v1", "train", batch_size)[0]), batch_size


def _by_hand(batch_size: int) -> Job:
    return FromFrame(_distinct(augmentations.job("rotation", batch_size)[0])), batch_size


def _validation(suffix: str, size: tuple[int, int], count: int, batch_size: int) -> Job:
    directory = tempfile.TemporaryDirectory()
    (root := Path(directory.name, "photos")).mkdir()
    for number, photo in enumerate(photos_of(count, (size,))):
        photo.save(root / f"{number}.{suffix}", quality=90, compress_level=3)
    steps = transform_of("v1", "validation")
    dataset = _distinct(import_module("torchvision.datasets").ImageFolder(directory.name, steps))
    dataset.directory = directory
    dataset.samples *= 4 * batch_size // count
    return dataset, batch_size


def _cached(job: Job) -> Trial:
    """The untimed first epoch fills the cache."""
    return as_it_is(optimize(shuffled(*job, workers=2), cache=_SIZE))


def _uncached(wrap: Callable[[Any], Trial], job: Job) -> Trial:
    return wrap(shuffled(*job, workers=2))


class _FirstEpochs:
    """Gives each epoch a new loader, and so an empty cache."""

    def __init__(self, job: Job, cache: str | None) -> None:
        self._job, self._cache = job, cache

    def __iter__(self) -> Any:
        return iter(optimize(shuffled(*self._job, workers=0), cache=self._cache))


def _first_epochs(cache: str | None, job: Job) -> Trial:
    return epoch(_FirstEpochs(job, cache), len(job[0]) // job[1], has_workers=False)


def workloads() -> list[Workload]:
    later: dict[str, Callable[[Job], Trial]] = {
        OURS: _cached,
        _UNCACHED: partial(_uncached, optimized),
        _STOCK: partial(_uncached, as_it_is),
    }
    first = {OURS: partial(_first_epochs, _SIZE), _UNCACHED: partial(_first_epochs, None)}
    pngs = partial(_validation, "png", (500, 375), 64)
    cameras = partial(_validation, "jpg", (4000, 3000), 4)
    by_hand = "a hand-written dataset: resize, rotation, flip and jitter"
    jobs: list[tuple[str, str, Callable[[int], Job], float]] = [
        ("train", "the ImageNet steps, cached", _training, 7),
        ("jitter", f"{by_hand}, cached", _by_hand, 10),
        ("png", "resize and centre crop on PNGs, cached", pngs, 15),
        ("camera", "the same on 12-megapixel JPEGs", cameras, 100),
        ("first-train", "the first epoch of the ImageNet steps, no workers", _training, 0.9),
        ("first-jitter", "the first epoch of rotation and jitter, no workers", _by_hand, 0.9),
    ]
    return [
        Workload(
            f"cache-{name}" if name.startswith("first") else f"everyday-cache-{name}",
            f"{text}, batch {{n}}",
            16 if name == "camera" else 64,
            3 * 224 * 224 * 4,
            data,
            first if name.startswith("first") else later,
            (Goal(ratio, (_UNCACHED if name.startswith("first") else _STOCK,)),),
            12,
            needs=(*NEEDS, "pandas"),
        )
        for name, text, data, ratio in jobs
    ]
