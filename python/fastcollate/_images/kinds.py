"""The forms in which an image of bytes can come and go."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._collate.field import is_image

MODES = {1: "L", 3: "RGB"}  # Pillow's, by the number of channels
CHANNELS = {mode: channels for channels, mode in MODES.items()}


class Pillow:
    """Stands for any class of PIL image."""


class Kind(NamedTuple):
    form: type  # `Pillow`, ndarray, Tensor or torchvision's Image
    channels: int
    channels_last: bool = True  # in memory. False for an ndarray that has no axis for them
    dtype: torch.dtype = torch.uint8

    @property
    def is_tensor(self) -> bool:
        return issubclass(self.form, torch.Tensor)

    def of(self, pixels: torch.Tensor) -> Any:
        """The image that has these pixels, given as (C, H, W)."""
        if self.is_tensor:
            return pixels if self.form is torch.Tensor else pixels.as_subclass(self.form)
        array = pixels.numpy().transpose(1, 2, 0)
        if self.form is np.ndarray:
            return array if self.channels_last else array[..., 0]
        from PIL import Image

        return (
            Image.fromarray(array[..., 0]).copy() if self.channels == 1 else Image.fromarray(array)
        )

    def empty(self, height: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Contiguous memory for an image, and that as (C, H, W)."""
        if self.channels_last:
            memory = torch.empty(height, width, self.channels, dtype=self.dtype)
            return memory, memory.permute(2, 0, 1)
        memory = torch.empty(self.channels, height, width, dtype=self.dtype)
        return memory, memory


def _is_tv_image(form: type) -> bool:
    return form.__name__ == "Image" and form.__module__.startswith("torchvision.tv_tensors")


def kind_of(image: Any) -> Kind | None:
    """None unless it has one channel or three. Only a tensor's may be other than bytes."""
    form = type(image)
    if form in (np.ndarray, np.memmap):
        channels = {2: 1, 3: image.shape[-1] if image.ndim else 0}.get(image.ndim, 0)
        usual = image.dtype == np.uint8 and channels in MODES
        return Kind(np.ndarray, channels, image.ndim == 3) if usual else None
    if form is torch.Tensor or _is_tv_image(form):
        plain = image.as_subclass(torch.Tensor) if form is not torch.Tensor else image
        if plain.ndim != 3 or len(plain) not in MODES or not plain.is_cpu or plain.is_sparse:
            return None
        return Kind(form, len(plain), len(plain) > 1 and plain.stride(0) == 1, plain.dtype)
    if is_image(image) and getattr(image, "mode", None) in CHANNELS:
        # Later steps may need its transparent colour.
        return None if "transparency" in image.info else Kind(Pillow, CHANNELS[image.mode])
    return None


def pixels_of(image: Any, kind: Kind) -> torch.Tensor:
    """As (C, H, W)."""
    if kind.is_tensor:
        plain: torch.Tensor = image.as_subclass(torch.Tensor)
        return plain
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def export(image: Any) -> NDArray[np.uint8]:
    """A PIL image's pixels, in the layout that it and the engine both use."""
    grey = image.mode == "L"
    data = image.tobytes("raw", "L" if grey else "RGBX")
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, 1 if grey else 4)
