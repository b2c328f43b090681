"""Opens the user's images without decoding them. Importing this module imports Pillow.

A file is read when the user's code would read it, and waits only if it is a whole JPEG. So every
error comes where it did, and a file that is rewritten later does not matter.
"""

import contextlib
import io
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin

from .. import _core
from .._compat import transforms
from .._guards import Guards
from .._images import cache, patches, pillow
from .._images.deferred import defer
from .._images.executor import ONE_THREAD
from .._images.kinds import CHANNELS, Kind, Pillow
from .._images.recipe import Recipe, Source, source_of
from .._images.sources import decoder_obstacle, jpeg_source, private_source
from .pending import Pending, Role, Twin
from .pillow_calls import RECORDERS

# Pillow reads these from any file object, and knows their mode and size from the header.
_KEPT_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "PPM", "TGA", "JPEG2000", "AVIF"
_FROM_THE_HEADER = {"size", "width", "height", "mode", "format"}


def _read(file: object, most_pixels: float) -> _core.Jpeg | None:
    if decoder_obstacle() or not pillow.opens_as_written():
        return None
    return _core.read_jpegs((file,), 0, most_pixels, ONE_THREAD)[0]


class Opened(Pending):
    """An image that Pillow has opened. It gets a recipe when something is about to read it."""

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

    def _recipe(self, mode: str | None = None) -> Recipe | None:
        """Returns the recipe of the image in that mode or its own, if it is sure to load."""
        image, file = self.value, self.value.fp
        try:
            place = file.tell()
            file.seek(0)
            self._contents = contents = file.read()
            file.seek(place)
        except (AttributeError, OSError, ValueError):  # It is closed. Pillow will say so.
            return None
        if type(contents) is not bytes:
            return None
        info, size = dict(image.info), image.size[::-1]

        def load() -> Image.Image:
            opened = Image.open(io.BytesIO(contents))
            return opened if mode is None else opened.convert(mode)

        def open_source() -> object:
            jpeg = None if mode else _read(contents, float("inf"))
            if jpeg and (jpeg.size, jpeg.channels) == (size, CHANNELS.get(image.mode)):
                kind = Kind(Pillow, jpeg.channels)
                return Source(kind, size, jpeg, load, lambda: info, False, len(contents), True)
            if cache.active.store is None or "transparency" in info:
                return None
            with contextlib.suppress(Exception):  # Pillow raises it again, for the user's image.
                return (source := source_of(load())) and source._replace(is_private=True)
            return None

        is_file = type(file) is io.BufferedReader
        source = cache.through_cache(file.fileno() if is_file else contents, mode, open_source)
        if not isinstance(source, Source):
            return None
        if source.cached is not None:
            source.cached.hold_still()  # The file may be closed before the recipe is executed.
        return Recipe(source)

    def method(self, name: str) -> Any:
        if name == "convert" and self.value.mode not in CHANNELS and cache.active.store:
            return self._convert_other_mode
        return super().method(name)

    def _convert_other_mode(self, *arguments: Any, **options: Any) -> object:
        """Lets a cache keep what a palette or an RGBA image is converted to."""
        mode = arguments[0] if len(arguments) == 1 and not options else None
        if type(mode) is str and mode in CHANNELS and (recipe := self._recipe(mode)) is not None:
            self.note_reading()
            return defer(recipe)
        return self.real().convert(*arguments, **options)

    def note_reading(self) -> None:
        if not self._is_read:
            self._is_read = True
            transforms.release_file(self.value)

    def real(self) -> Any:
        if self._is_read and not self._is_exposed:
            # A plugin may keep the closed file in more places than `fp`, so start afresh.
            image = Image.open(io.BytesIO(self._contents))
            image.load()
            image.filename, self.value = self.value.filename, image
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
    # Only a cache can spare any other format its decoding.
    is_kept = (
        cache.active.store
        and image.format in _KEPT_FORMATS
        and not getattr(image, "is_animated", False)
    )
    may_wait = is_kept or type(image) is JpegImagePlugin.JpegImageFile
    return Opened(image) if may_wait and pillow.opens_as_written() else image


def _whole_jpeg(file: object, mode: str | None) -> Source | None:
    """Returns the source of a path in that mode, or None unless it is a whole JPEG."""
    try:
        jpeg = _read(file, Image.MAX_IMAGE_PIXELS or float("inf"))
    except (TypeError, ValueError, RuntimeError):  # It is no path that the engine can spell.
        return None
    if jpeg is None:
        return None
    return jpeg_source(jpeg, lambda: Image.open(io.BytesIO(jpeg.contents)).convert(mode), mode)


def pending_file(
    path: object, mode: str, convert: Callable[[], object], is_final: bool = True
) -> object:
    """Returns a file's image in that mode. `convert` has Pillow open, convert and return it.

    Unless `is_final`, the caller will convert the result, so a JPEG may keep its own mode.
    """

    def open_source() -> object:
        return _whole_jpeg(path, mode if is_final else None) or private_source(convert())

    found = cache.through_cache(path, (mode, is_final), open_source)
    return Pending(Recipe(found)) if isinstance(found, Source) else found


def open_to_convert(mode: Any, /, *arguments: Any, **options: Any) -> object:
    """Stands for an ``Image.open`` whose result is only converted, and so needs no header."""
    path = arguments[0] if len(arguments) == 1 and not options else None
    if not (
        mode in CHANNELS and isinstance(path, (str, os.PathLike)) and pillow.opens_as_written()
    ):
        return open_image(*arguments, **options)
    return pending_file(path, mode, lambda: Image.open(path).convert(mode), is_final=False)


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
