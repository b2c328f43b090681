"""The forms that an image can have between two steps of a transform."""

from typing import Any, NamedTuple

import numpy as np
import torch

from .._collate.field import is_image

Size = tuple[int, int]  # a height and a width
LONGEST_SIDE = 1 << 24  # that the engine takes
MODES = {1: "L", 3: "RGB"}  # Pillow's modes, by the number of channels
CHANNELS = {mode: channels for channels, mode in MODES.items()}
# An integration adds each subclass of Tensor that only marks its values as an image or a mask.
TENSOR_FORMS: set[type] = {torch.Tensor}
MASK_FORMS: set[type] = set()  # those of them that may have no axis for the channels


class Pillow:
    """Stands for any of Pillow's image classes, so that this module need not import Pillow."""


class Kind(NamedTuple):
    """Everything about an image that decides how a step treats it, apart from its size."""

    form: type  # `Pillow`, ndarray, or one of `TENSOR_FORMS`
    channels: int
    dtype: torch.dtype = torch.uint8
    is_matrix: bool = False  # whether it is an ndarray or a mask with no axis for the channels

    @property
    def is_tensor(self) -> bool:
        return self.form in TENSOR_FORMS

    @property
    def is_subclass(self) -> bool:
        """Whether it is a tensor of a class that marks its values."""
        return self.form in TENSOR_FORMS and self.form is not torch.Tensor

    @property
    def is_mask(self) -> bool:
        return self.form in MASK_FORMS

    def wrap(self, pixels: torch.Tensor) -> object:
        """Returns the image of this kind that has these (C, H, W) pixels."""
        if self.form in TENSOR_FORMS:
            pixels = pixels[0] if self.is_matrix else pixels
            return pixels if self.form is torch.Tensor else pixels.as_subclass(self.form)
        array = pixels.numpy().transpose(1, 2, 0)
        if self.form is np.ndarray:
            return array[..., 0] if self.is_matrix else array
        from PIL import Image

        return Image.fromarray(array[..., 0] if self.channels == 1 else array)

    def noise(self, size: Size) -> Any:
        """Returns an image of this kind for a first-use check. It uses no global generator."""
        values = np.random.default_rng(0).integers(0, 256, (self.channels, *size), np.uint8)
        return self.wrap(torch.from_numpy(values).to(self.dtype))


def inspect(image: Any) -> tuple[Kind, Size] | None:
    """Returns the kind and size of a grey or colour image, or None for any other value."""
    form = type(image)
    if form in TENSOR_FORMS:
        plain = image if form is torch.Tensor else image.as_subclass(torch.Tensor)
        is_dense = plain.layout is torch.strided and not plain.is_nested
        is_matrix = plain.ndim == 2 and form in MASK_FORMS
        if plain.ndim != 3 - is_matrix or not (is_dense and plain.is_cpu) or plain.requires_grad:
            return None
        channels, height, width = (1, *plain.shape)[-3:]
        kind = Kind(form, channels, plain.dtype, is_matrix)
    elif form in (np.ndarray, np.memmap) and image.ndim in (2, 3) and image.dtype == np.uint8:
        height, width, channels = (*image.shape, 1)[:3]
        kind = Kind(np.ndarray, channels, is_matrix=image.ndim == 2)
    elif form.__module__.startswith("PIL.") and is_image(image):
        width, height = image.size
        kind = Kind(Pillow, CHANNELS.get(image.mode, 0))
    else:
        return None
    return (kind, (height, width)) if kind.channels in MODES and height and width else None


def pixels_of(image: object) -> torch.Tensor:
    """Returns an image's values as a plain (C, H, W) tensor."""
    if isinstance(image, torch.Tensor):
        plain = image.as_subclass(torch.Tensor)
        return plain[None] if plain.ndim == 2 else plain
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
