"""Stands for ``ImageOps`` and ``ImageEnhance`` in the user's code. It imports Pillow."""

import contextlib
from collections.abc import Callable
from typing import Any

from PIL import ExifTags, Image, ImageOps

from .._images.deferred import ONE_BY_ONE, realized
from .._images.deferred_image import TWINS, DeferredImage
from .._images.executor import execute
from .._images.pillow_kernels import ENHANCERS
from .._images.recipe import Recipe
from .._memory import fallbacks
from .pending import Pending

# These read only an image's size and call its methods, so they can get a deferred image as it is.
_THROUGH_METHODS = "contain", "crop", "flip", "grayscale", "mirror"
_exif_transpose = ImageOps.exif_transpose


def _is_upright(info: dict[str, object]) -> bool:
    """Returns whether Pillow finds no other orientation in that metadata."""
    probe = Image.new("L", (1, 1))
    probe.info.update(info.items())
    with contextlib.suppress(Exception):  # Pillow raises it again, for the real image.
        return bool(probe.getexif().get(ExifTags.Base.Orientation, 1) == 1)
    return False


def exif_transpose(image: Any, /, *arguments: Any, **options: Any) -> object:
    """Stands for ``ImageOps.exif_transpose``, which only copies an upright image."""
    if type(image) is DeferredImage and image.recipe is not None:
        source = image.recipe.source
        if source.is_private and not (arguments or options) and _is_upright(source.info()):
            return image.copy()
        fallbacks.count(ONE_BY_ONE, "exif_transpose may have to turn the image")
    return _exif_transpose(realized(image), *arguments, **options)


RECORDERS: dict[object, Callable[..., object]] = {
    **TWINS,
    **{getattr(ImageOps, name): getattr(ImageOps, name) for name in _THROUGH_METHODS},
    _exif_transpose: exif_transpose,
}


class PendingEnhancer(Pending):
    """An object of ``ImageEnhance`` for a pending image."""

    __slots__ = "_image", "_kind", "_start"

    def __init__(self, kind: type, image: Pending, start: Recipe) -> None:
        super().__init__(None)
        self._kind, self._image, self._start = kind, image, start

    def has_method(self, name: str) -> bool:
        return name == "enhance" and self.value is None and self._image.is_image

    def method(self, name: str) -> Any:
        return getattr(TWINS[self._kind](self._image.deferred()), name)

    def real(self) -> Any:
        """Returns an enhancer that has measured the image as it was, and blends it as it is."""
        if self.value is None:
            self.value = self._kind(before := execute(self._start))
            for name, member in vars(self.value).items():
                if member is before:
                    setattr(self.value, name, self._image.real())
        return self.value


def pending_enhancer(kind: type, image: Pending) -> Pending | None:
    """Returns what stands for ``kind(image)``, or None if that needs the pixels.

    Only some enhancers read a file that has just been opened, so Pillow gets such an image.
    """
    if kind in ENHANCERS and type(image) is Pending and image.recipe and image.is_image:
        return PendingEnhancer(kind, image, image.recipe.copy())
    return None
