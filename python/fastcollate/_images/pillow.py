"""Moves pixels between Pillow and the engine, which both use four bytes for a colour pixel."""

import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._compat import transforms
from .._guards import defining_module
from .._trust import FirstUseCheck, by_library
from .kinds import Kind, Pillow, Size

if TYPE_CHECKING:
    from PIL.Image import Image

File = str | bytes | os.PathLike[str]  # a path, or a file's contents
_MOST_SMALL_PIXELS = 128 * 128


def _through_bytes(image: "Image", corner: tuple[int, ...], size: Size) -> NDArray[np.uint8]:
    (top, left), (height, width) = corner, size
    if (width, height) != image.size:
        image = image.crop((left, top, left + width, top + height))
    data = image.tobytes("raw", "L" if image.mode == "L" else "RGBX")
    return np.frombuffer(data, np.uint8).reshape(height, width, -1)


def _pastes_rightly(channels: int) -> bool:
    arguments = Kind(Pillow, channels).noise((9, 11)), (2, 3), (5, 7)
    pasted = by_library(transforms.paste_into_array, *arguments)
    return np.array_equal(pasted[..., :3], _through_bytes(*arguments)[..., :3])


_PASTING = FirstUseCheck("pasting into an array", _pastes_rightly)


def export(image: "Image", corner: tuple[int, ...], size: Size) -> NDArray[np.uint8]:
    """Returns a copy of the rectangle with that top left corner, as (H, W, 1) or (H, W, 4)."""
    channels = 1 if image.mode == "L" else 3
    if image.width * image.height > _MOST_SMALL_PIXELS and _PASTING.passes(channels, channels):
        return transforms.paste_into_array(image, corner, size)
    return _through_bytes(image, corner, size)


def image_from(pixels: NDArray[np.uint8], info: dict[str, object]) -> "Image":
    """Returns an ordinary, writable image with a copy of the pixels and of the metadata."""
    from PIL import Image

    height, width, bands = pixels.shape
    image = Image.new("L" if bands == 1 else "RGB", (width, height), None)
    image.frombytes(pixels.data, "raw", "L" if bands == 1 else "RGBX")
    image.info.update(info)
    return image


def keeps_info(function: Callable[["Image"], Any], image: "Image") -> bool:
    """Returns whether a function of this Pillow passes an image's metadata on to its result."""
    image.info["probe"] = True
    return "probe" in function(image).info


def open_rgb(file: File) -> "Image":
    """Returns the image of a path or of encoded bytes, as ``ImageFolder`` loads it."""
    from PIL import Image

    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        return Image.open(stream).convert("RGB")


def read_info(header: bytes) -> dict[str, object]:
    """Returns the metadata in a JPEG's header, with Pillow's warnings and errors."""
    from PIL import Image

    return {str(key): value for key, value in Image.open(io.BytesIO(header)).info.items()}


def opens_as_written() -> bool:
    """Returns whether nobody has patched the functions with which Pillow loads a JPEG."""
    from PIL import Image, JpegImagePlugin

    file = JpegImagePlugin.JpegImageFile
    functions = Image.open, Image.OPEN.get("JPEG", [None])[0], file.load, file.convert
    return all(defining_module(each).startswith("PIL.") for each in functions)
