"""Opens the user's images without decoding them. Importing this module imports Pillow.

A file is read when the user's code would read it, and waits only if it is a whole JPEG. So every
error comes where it did, and a file that is rewritten later does not matter.
"""

import io
import os
import types
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin

from .. import _core
from .._compat import transforms
from .._guards import Guards
from .._images import patches, pillow
from .._images.executor import ONE_THREAD
from .._images.kinds import CHANNELS, Kind, Pillow
from .._images.recipe import Recipe, Source
from .._images.sources import decoder_obstacle, jpeg_source, private_source
from .pending import Pending, Role, Twin
from .pillow_calls import RECORDERS

_FROM_THE_HEADER = {"size", "width", "height", "mode", "format"}


def _read(file: object, most_pixels: float) -> _core.Jpeg | None:
    if decoder_obstacle() or not pillow.opens_as_written():
        return None
    return _core.read_jpegs((file,), 0, most_pixels, ONE_THREAD)[0]


class Opened(Pending):
    """A JPEG that Pillow has opened. It gets a recipe when something is about to read it."""

    __slots__ = "_contents", "_is_exposed", "_is_read"

    def __init__(self, image: Image.Image) -> None:
        super().__init__(None)
        self.value, self._contents = image, b""
        self._is_exposed = self._is_read = False

    @property
    def is_image(self) -> bool:
        return not self._is_exposed

    def measurable(self) -> Any:
        return self.value

    def tells(self, name: str) -> bool:
        return name in _FROM_THE_HEADER

    def deferred(self) -> Any:
        if self.recipe is None and not self._is_exposed:
            self.recipe = self._recipe()
        return super().deferred()

    def _recipe(self) -> Recipe | None:
        image = self.value
        try:
            place = image.fp.tell()
            image.fp.seek(0)
            self._contents = contents = image.fp.read()
            image.fp.seek(place)
        except (AttributeError, OSError, ValueError):  # It is closed. Pillow will say so.
            return None
        jpeg = _read(contents, float("inf")) if type(contents) is bytes else None
        if jpeg is None or (jpeg.size[::-1], jpeg.channels) != (
            image.size,
            CHANNELS.get(image.mode),
        ):
            return None
        info, kind = dict(image.info), Kind(Pillow, jpeg.channels)

        def load() -> Image.Image:
            return Image.open(io.BytesIO(contents))

        return Recipe(Source(kind, jpeg.size, jpeg, load, lambda: info, False, len(contents), True))

    def note_reading(self) -> None:
        if not self._is_read:
            self._is_read = True
            transforms.release_file(self.value)

    def real(self) -> Any:
        if self._is_read and not self._is_exposed:
            self.value.fp = io.BytesIO(self._contents)
            self.value.load()
        self.recipe, self._is_exposed = None, True
        return self.value

    def __enter__(self) -> "Opened":
        self.value.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.value.__exit__(*exception)
        if not self._is_read:  # The pixels can no longer be had.
            self.recipe = None


def open_image(*arguments: Any, **options: Any) -> object:
    """Stands for ``Image.open``."""
    image = Image.open(*arguments, **options)
    is_jpeg = type(image) is JpegImagePlugin.JpegImageFile and pillow.opens_as_written()
    return Opened(image) if is_jpeg else image


def pending_file(file: object, mode: str | None) -> Pending | None:
    """Returns the image of a path or of bytes in that mode, or None unless it is a whole JPEG."""
    if not isinstance(file, (str, bytes, os.PathLike)):
        return None
    try:
        jpeg = _read(file, Image.MAX_IMAGE_PIXELS or float("inf"))
    except (TypeError, ValueError, RuntimeError):  # It is no path that the engine can spell.
        return None
    if jpeg is None:
        return None

    def load() -> Image.Image:
        return Image.open(io.BytesIO(jpeg.contents)).convert(mode)

    source = jpeg_source(jpeg, load, mode)
    return None if source is None else Pending(Recipe(source))


def open_to_convert(*arguments: Any, **options: Any) -> object:
    """Stands for an ``Image.open`` whose result is only converted, and so needs no header."""
    file = arguments[0] if len(arguments) == 1 and not options else None
    pending = None if isinstance(file, bytes) else pending_file(file, None)  # Bytes name a file.
    return pending or open_image(*arguments, **options)


def as_pending(image: object) -> object:
    """Returns a pending value for a new image that nothing else refers to, if it can have one."""
    source = private_source(image)
    return Pending(Recipe(source)) if isinstance(source, Source) and source.is_private else image


def convert(image: Image.Image, /, *arguments: Any, **options: Any) -> object:
    """Stands for ``Image.convert`` on a real image."""
    return as_pending(Image.Image.convert(image, *arguments, **options))


def from_array(*arguments: Any, **options: Any) -> object:
    """Stands for ``Image.fromarray``, which copies the pixels of a colour image."""
    array = arguments[0] if len(arguments) == 1 and not options else None
    is_colour = type(array) in (np.ndarray, np.memmap) and array.shape[2:] == (3,)  # type: ignore[union-attr]
    if array is None or not (is_colour and array.dtype == np.uint8 and array.size):
        return Image.fromarray(*arguments, **options)
    pixels = np.array(array)
    kind, size = Kind(Pillow, 3), (pixels.shape[0], pixels.shape[1])
    source = Source(
        kind, size, pixels, lambda: Image.fromarray(pixels), dict, False, pixels.nbytes, True
    )
    return Pending(Recipe(source))


def twin_for(function: types.FunctionType, guards: Guards) -> Twin | None:
    """Returns the twin of one of Pillow's functions."""
    if function is guards.attribute(Image, "open"):
        return Twin(open_image, Role.OPENS, open_to_convert)
    if function is guards.attribute(Image, "fromarray"):
        return Twin(from_array, Role.OPENS)
    if function is guards.attribute(Image.Image, "convert"):
        return Twin(convert, Role.OPENS)
    if function not in RECORDERS:
        return None
    patches.guard_pillow(guards)
    return Twin(RECORDERS[function], Role.RECORDS)
