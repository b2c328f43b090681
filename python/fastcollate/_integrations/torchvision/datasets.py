"""Reads torchvision's folders of images, and its CIFAR and MNIST families."""

import functools
import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import get_image_backend
from torchvision.datasets import QMNIST, folder

from ..._batch.columns import Indices
from ..._errors import Declined
from ..._guards import Guards, defining_module
from ..._images.pillow import open_rgb
from ..._images.pipeline import Pipeline
from ..._images.sources import Files, Frames
from ..._readers.images import ImageReader, LabelledImages
from ..._readers.protocol import Reader


def _is_unpatched(function: object) -> bool:
    return defining_module(function).startswith("torchvision.")


def _has_backend(name: str) -> bool:
    return bool(get_image_backend() == name)


def _has_usual_loader(dataset: Any, guards: Guards) -> bool:
    loader, opener = guards.attribute(dataset, "loader"), guards.attribute(folder, "pil_loader")
    guards.condition(functools.partial(_has_backend, get_image_backend()))
    chosen = loader is folder.default_loader and get_image_backend() == "PIL"
    return (chosen or loader is opener) and _is_unpatched(opener) and _is_unpatched(loader)


def _from_folder(dataset: Any, indices: Indices) -> LabelledImages:
    samples = [dataset.samples[index] for index in indices.tolist()]
    paths, labels = [path for path, _ in samples], [label for _, label in samples]
    if not all(isinstance(path, (str, os.PathLike)) for path in paths):
        raise Declined("its samples are not paths")
    return Files(lambda position: open_rgb(paths[position]), paths), labels


def _frames(data: object, indices: Indices) -> Frames:
    if not (isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim > 2):
        raise Declined("its images are not stored as one array of bytes")
    if data.shape[3:] not in ((), (3,)) or not data.size:
        raise Declined("its images are neither grey nor RGB")
    if defining_module(Image.fromarray) != "PIL.Image":
        raise Declined("Image.fromarray has been patched")
    return Frames(data, indices)


def _from_cifar(dataset: Any, indices: Indices) -> LabelledImages:
    targets = dataset.targets
    return _frames(dataset.data, indices), [targets[index] for index in indices.tolist()]


def _from_mnist(dataset: Any, indices: Indices) -> LabelledImages:
    data, targets = dataset.data, dataset.targets
    if not (type(data) is torch.Tensor and data.ndim == 3 and type(targets) is torch.Tensor):
        raise Declined("its images and labels are not stored as plain tensors")
    chosen = targets[torch.from_numpy(indices)]
    if not isinstance(dataset, QMNIST):
        labels: list[object] = list(map(int, chosen.tolist()))
    else:
        labels = list(map(int, chosen[:, 0].tolist())) if dataset.compat else list(chosen)
    return _frames(data.numpy(), indices), labels


_SELECTORS = {
    "DatasetFolder.__getitem__": _from_folder,
    "CIFAR10.__getitem__": _from_cifar,
    "MNIST.__getitem__": _from_mnist,
    "QMNIST.__getitem__": _from_mnist,
}


def reader_for(dataset: object, guards: Guards) -> Reader | None:
    """Returns the reader of a dataset that loads its samples with torchvision's own method."""
    method = guards.attribute(type(dataset), "__getitem__")
    select = _SELECTORS.get(getattr(method, "__qualname__", ""))
    if select is None or guards.attribute(dataset, "__getitems__") or not _is_unpatched(method):
        return None
    if select is _from_folder and not _has_usual_loader(dataset, guards):
        return None  # Its code is then followed into the loader, as a user's own is.
    pipeline = Pipeline(guards.attribute(dataset, "transform"), guards)
    return ImageReader(dataset, functools.partial(select, dataset), pipeline)
