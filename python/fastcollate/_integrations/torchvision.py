"""Torchvision's datasets, and ``tv_tensors``.

A batch of ``tv_tensors`` is what ``torch.stack`` makes: by default, a plain tensor.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, get_image_backend, tv_tensors

from .. import _core
from .._batch.columns import Column, Indices
from .._collate.adapters import TensorAdapter
from .._compat import modes
from .._guards import Guards
from .._images.kinds import Kind, Pillow
from .._images.sources import Arrays, Files, Images, open_rgb
from .._readers.images import ImageReader, LabelledImages
from .._readers.protocol import Reader


class _Adapter(TensorAdapter):
    library = "torchvision"

    def __init__(self) -> None:
        with modes.unwatched():
            self._probe = torch.empty(0, device="cpu").as_subclass(tv_tensors.TVTensor)

    def takes(self, column: Column) -> bool:
        return set(map(type, column)) <= {type(column[0]), torch.Tensor}

    def wrap(
        self, data: torch.Tensor, column: Column, collate: Callable[[Column], Any], stacked: bool
    ) -> torch.Tensor:
        if type(self._probe.contiguous()) is torch.Tensor:  # as set_return_type has it
            return data
        stand_in = torch.empty(0, device="cpu").as_subclass(type(column[0]))
        vars(stand_in).update(vars(column[0]))
        model = torch.stack([stand_in])
        batch = data.as_subclass(type(model))
        vars(batch).update(vars(model))
        return batch

    def collate_in_library(self, column: Column) -> torch.Tensor:
        return torch.stack(list(column))


def adapter_for(kind: Any) -> TensorAdapter | None:
    if not issubclass(kind, tv_tensors.TVTensor):
        return None
    unchanged = kind.__torch_function__.__func__ is tv_tensors.TVTensor.__torch_function__.__func__
    return _Adapter() if unchanged else None


def _are_unpatched(*functions: Any) -> bool:
    modules = (getattr(each, "__globals__", {}).get("__name__", "") for each in functions)
    return all(module.startswith("torchvision.") for module in modules)


def _from_folder(dataset: Any, indices: Indices) -> LabelledImages:
    paths, labels = zip(*(dataset.samples[index] for index in indices.tolist()), strict=True)
    loader, folder = dataset.loader, datasets.folder
    chosen = loader is folder.default_loader and get_image_backend() == "PIL"
    usual = (chosen or loader is folder.pil_loader) and _are_unpatched(loader, folder.pil_loader)
    images: Images = Images(lambda position: loader(paths[position]), paths)
    if usual and all(isinstance(p, (str, os.PathLike)) for p in paths):
        images = Files(lambda position: open_rgb(paths[position]), paths)
    return LabelledImages(images, list(labels), dataset.transform, dataset.target_transform)


def _from_frames(
    dataset: Any, data: Any, indices: Indices, labels: list[Any]
) -> LabelledImages | None:
    if not (isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim > 2):
        return None
    pixels = _core.select_rows((data,), None, indices)
    if pixels is None or data.shape[3:] not in ((), (3,)):
        return None
    kind = Kind(Pillow, 1 if data.ndim == 3 else 3)
    images = Arrays(lambda position: Image.fromarray(data[indices[position]]), kind, pixels)
    return LabelledImages(images, labels, dataset.transform, dataset.target_transform)


def _from_cifar(dataset: Any, indices: Indices) -> LabelledImages | None:
    targets = dataset.targets
    return _from_frames(dataset, dataset.data, indices, [targets[i] for i in indices.tolist()])


def _from_mnist(dataset: Any, indices: Indices) -> LabelledImages | None:
    data, targets = dataset.data, dataset.targets
    if not (type(data) is torch.Tensor and data.ndim == 3 and type(targets) is torch.Tensor):
        return None
    chosen = targets[torch.from_numpy(indices)]
    if not isinstance(dataset, datasets.QMNIST):
        labels: list[Any] = list(map(int, chosen.tolist()))
    else:
        labels = list(map(int, chosen[:, 0].tolist())) if dataset.compat else list(chosen)
    return _from_frames(dataset, data.numpy(), indices, labels)


_READERS = {
    datasets.DatasetFolder.__getitem__: _from_folder,
    datasets.CIFAR10.__getitem__: _from_cifar,
    datasets.MNIST.__getitem__: _from_mnist,
    datasets.QMNIST.__getitem__: _from_mnist,
}


def reader_for(dataset: object, guards: Guards) -> Reader | None:
    select = _READERS.get(method := guards.attribute(type(dataset), "__getitem__"))
    if select is None or guards.attribute(dataset, "__getitems__") or not _are_unpatched(method):
        return None
    return ImageReader(dataset, functools.partial(select, dataset))
