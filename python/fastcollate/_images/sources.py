"""Where a batch's images come from: arrays, PIL images, or files that are not decoded yet."""

import functools
import io
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices, NativeColumn
from .._batch.picked import scratch
from .._collate.field import is_image
from .._memory import fallbacks
from .kinds import CHANNELS, Kind, Pillow, export, kind_of

Load = Callable[[int], Any]  # an image, as the user's code would get it


class Part(NamedTuple):
    """Some of the images, that are of one kind and are read in one way."""

    kind: Kind
    positions: Indices
    sizes: Indices  # a height and a width for each
    pixels: _core.Sources | tuple[_core.Jpeg, ...] | None  # None if each must be loaded


class Images:
    """Of these we know only how to load one."""

    def __init__(self, load: Load, files: Sequence[Any] = ()) -> None:
        self.load, self._files = load, files

    def parts(self, positions: Indices, target: _core.Target) -> list[Part] | None:
        """Those images. None unless the engine can take them all."""
        return None

    def info(self, position: int) -> dict[Any, Any]:
        """Pillow's."""
        return dict(self.load(position).info)

    def name(self, position: int) -> str | None:
        """The path that it came from."""
        file = self._files[position] if self._files else None
        return str(file) if isinstance(file, (str, os.PathLike)) else None


class Arrays(Images):
    """They pass for images of that kind. `pixels` has them all."""

    def __init__(self, load: Load, kind: Kind, pixels: _core.Sources) -> None:
        super().__init__(load)
        self._kind, self._pixels = kind, pixels

    def parts(self, positions: Indices, target: _core.Target) -> list[Part] | None:
        kind, shapes = self._kind, self._pixels.shapes()
        bands = shapes[:, 0] if kind.is_tensor else shapes[:, 2:]
        if len(positions) < len(self._pixels) or (bands != kind.channels).any():
            return None
        sizes = shapes[:, 1:] if kind.is_tensor else shapes[:, :2]
        return [Part(kind, positions, np.broadcast_to(sizes, (len(positions), 2)), self._pixels)]


def _grouped(found: list[tuple[int, int, tuple[int, int], _core.Jpeg | None]]) -> list[Part]:
    """From each image's position, channels, size, and JPEG if the engine decodes it."""
    groups: dict[tuple[int, bool], list[Any]] = {}
    for entry in found:
        groups.setdefault((entry[1], entry[3] is None), []).append(entry)
    parts = []
    for (channels, loaded), entries in groups.items():
        positions, _, sizes, jpegs = zip(*entries, strict=True)
        numbers = np.array(positions, np.int64), np.array(sizes, np.int64)
        parts.append(Part(Kind(Pillow, channels), *numbers, None if loaded else jpegs))
    return parts


class Loaded(Images):
    """PIL images."""

    def __init__(self, images: Sequence[Any]) -> None:
        errors: dict[int, Exception] = {}  # Pillow raises only at the first try

        def load(position: int) -> Any:
            if position in errors:
                raise errors.pop(position)
            return images[position]

        super().__init__(load)
        self._errors = errors

    def parts(self, positions: Indices, target: _core.Target) -> list[Part] | None:
        found: list[Any] = []
        for position in positions.tolist():
            image = self.load(position)
            if (kind := kind_of(image)) is None or kind.form is not Pillow:
                return None
            try:
                image.load()  # here, since images that are only opened may share a file
            except Exception as error:
                self._errors[position] = error
                raise
            found.append((position, kind.channels, image.size[::-1], None))
        return _grouped(found)


def open_rgb(file: Any) -> Any:
    """From a path or bytes, what ``ImageFolder`` loads."""
    from PIL import Image

    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        return Image.open(stream).convert("RGB")


@functools.cache
def _decodes_as_pillow() -> bool:
    """Not if Pillow was built with IJG's library, which upsamples chroma in its own way."""
    from PIL import Image, features

    if not (_core.jpeg_decoder() and features.check_codec("jpg")):
        return False
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 35, 3), np.uint8))
    program, row = _core.ImageProgram((), bytes(range(256)) * 3, 3), np.zeros(1, np.int64)
    plans = _core.ImagePlans([program], row, np.array([21, 35], np.int64))
    plans.draw(1, np.empty(0, np.uint32), [np.empty(0, np.float32)])
    for subsampling in range(3):
        noise.save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        (jpeg,) = _core.read_jpegs((file.getvalue(),), scratch())
        ours = torch.zeros(21, 35, 3, dtype=torch.uint8)
        if jpeg is not None and jpeg.decodable:
            plans.render((jpeg,), False, row, ours, True, scratch())
        if not np.array_equal(ours.numpy(), export(open_rgb(file.getvalue()))[..., :3]):
            return False
    return True


class Files(Images):
    """Paths or encoded bytes.

    `load` converts them to `mode`, if there is one. With `turns`, it applies their orientation.
    """

    def __init__(
        self, load: Load, files: Sequence[Any], mode: str | None = "RGB", turns: bool = False
    ) -> None:
        super().__init__(load, files)
        self._mode, self._turns = mode, turns

    def parts(self, positions: Indices, target: _core.Target) -> list[Part] | None:
        from PIL import Image

        if self._mode is not None and self._mode not in CHANNELS:
            return None
        files = tuple([self._files[position] for position in positions.tolist()])
        most_pixels, found = Image.MAX_IMAGE_PIXELS or float("inf"), []
        jpegs = _core.read_jpegs(files, target)
        for position, file, jpeg in zip(positions.tolist(), files, jpegs, strict=True):
            if jpeg is None or (self._turns and jpeg.has_metadata):
                size, channels, jpeg = *self._ask_pillow(file), None
            else:
                size, channels = jpeg.size, jpeg.channels
            wanted = CHANNELS[self._mode] if self._mode else channels
            if not wanted or size[0] * size[1] > most_pixels:
                return None
            if not (jpeg and jpeg.decodable and channels <= wanted and _decodes_as_pillow()):
                jpeg = None
                fallbacks.count("image decoded by Pillow")
            found.append((position, wanted, size, jpeg))
        return _grouped(found)

    def info(self, position: int) -> dict[Any, Any]:
        from PIL import Image

        file = self._files[position]
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            return dict(image.info)

    def _ask_pillow(self, file: Any) -> tuple[tuple[int, int], int]:
        """The size, and the channels or 0."""
        from PIL import ExifTags, Image

        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            turned = self._turns and "exif" in image.info
            sideways = turned and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = image.size if sideways else (image.height, image.width)
            return size, CHANNELS.get(image.mode, 0)


class FileColumn(NativeColumn):
    """A table's column of encoded images. Its values are the decoded ones."""

    def __init__(self, files: Files, count: int) -> None:
        self.files, self._count = files, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: Any) -> Any:
        return self.files.load(range(self._count)[row])

    def sources(self) -> None:
        return None

    def stacked(self, target: _core.Target) -> None:
        return None


def is_file(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def stored_file(value: Any) -> Any:
    """Returns the bytes or path of an image that a table has as both. Other values pass through."""
    is_stored = type(value) is dict and value.keys() == {"bytes", "path"}
    return value["bytes"] or value["path"] if is_stored else value


def images_of(values: Sequence[Any]) -> Images:
    """A column of images in any form."""
    if isinstance(values, FileColumn):
        return values.files
    if isinstance(values, NativeColumn):
        kind, for_user = kind_of(values[0]), functools.cache(values.for_user)
        if kind is None or kind.dtype is not torch.uint8 or (pixels := values.sources()) is None:
            return images_of(list(for_user()))
        return Arrays(lambda position: for_user()[position], kind, pixels)
    if type(values[0]) is dict:
        values = list(map(stored_file, values))

    def load(position: int) -> Any:
        value = values[position]
        return open_rgb(value) if is_file(value) else value

    if all(map(is_file, values)):
        return Files(load, values)
    if all(map(is_image, values)):
        return Loaded(values)
    kinds = set(map(kind_of, values))
    if len(kinds) == 1 and (kind := kinds.pop()) and kind.dtype is torch.uint8:
        is_subclass = kind.is_tensor and kind.form is not torch.Tensor
        plain = [each.as_subclass(torch.Tensor) for each in values] if is_subclass else values
        if (pixels := _core.read_sources(tuple(plain))) is not None:
            return Arrays(load, kind, pixels)
    return Images(load, values)
