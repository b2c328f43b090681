"""Where a batch's images come from: values in memory, rows of an array, or encoded files.

A file becomes a `Source` only once it is known to be whole. So a damaged one raises Pillow's error
in its turn, before anything is drawn for it, and no generator ever has to be rewound.
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._batch.columns import Indices, NativeColumn
from .._batch.row_threads import RowThreadPool
from .._memory import fallbacks
from .._memory.stores import Store
from .._trust import FirstUseCheck
from . import cache, pillow
from .executor import ONE_THREAD, Job, render
from .kinds import CHANNELS, Kind, Pillow, inspect, pixels_of
from .recipe import Source, source_of

BYTES_FOR_A_THREAD = 8 << 20  # of files and decoded images that wait
Load = Callable[[int], object]  # returns the image at a position, as the user's code would get it


class Resources(NamedTuple):
    """What may be used to open images ahead of their turn."""

    target: _core.Target
    threads: RowThreadPool
    budget: int  # the bytes that may wait


FOR_ONE_IMAGE = Resources(ONE_THREAD, RowThreadPool(1), 0)


class Images:
    """Images that are in memory. Subclasses load theirs.

    Attributes:
        obstacle: Why each image has to be finished before the next is loaded, if it has to be.
        are_ours: Whether we make the image objects. The user's may be opened and not yet decoded.
        block: The kind and the pixels of all the images, if they are arrays of one kind.
    """

    obstacle = ""
    are_ours = False
    block: tuple[Kind, _core.Sources] | None = None

    def __init__(self, load: Load, files: Sequence[object]) -> None:
        self.load, self._files = load, files

    def open(self, resources: Resources) -> Iterator[object]:
        """Returns an iterator over each image's `Source`, or the value itself if it has none."""
        return map(_as_source, self.as_they_are())

    def as_they_are(self) -> Iterator[object]:
        """Returns an iterator that loads each image as the user's code would get it."""
        return map(self.load, range(len(self._files)))

    def name(self, position: int) -> str | None:
        """Returns the path of an image, if it came from one."""
        file = self._files[position]
        return str(file) if isinstance(file, (str, os.PathLike)) else None


def _as_source(image: object) -> object:
    return source_of(image) or image


def private_source(image: object) -> object:
    """Returns the source of an image that nothing else refers to, or else the value itself."""
    if (source := source_of(image)) is None:
        return image
    return source._replace(is_private=type(image).__module__ == "PIL.Image")


class Frames(Images):
    """Rows of an (N, H, W) or (N, H, W, 3) array of bytes, which pass for PIL images."""

    are_ours = True

    def __init__(self, data: NDArray[np.uint8], indices: Indices) -> None:
        from PIL import Image

        super().__init__(lambda row: Image.fromarray(data[indices[row]]), range(len(indices)))
        self._data, self._indices = data, indices
        self.kind = Kind(Pillow, 1 if data.ndim == 3 else 3)
        if (pixels := _core.select_rows((data,), None, indices)) is not None:
            self.block = self.kind, pixels

    def open(self, resources: Resources) -> Iterator[object]:
        size = self._data.shape[1], self._data.shape[2]
        for position, index in enumerate(self._indices.tolist()):
            yield Source(self.kind, size, self._data[index], functools.partial(self.load, position))


def _compare_decoders() -> bool:
    from PIL import features

    if not (_core.jpeg_decoder() and features.check_codec("jpg")):
        return False
    kind, ours = Kind(Pillow, 3), torch.zeros(3, 21, 35, dtype=torch.uint8)
    noise = kind.noise((21, 35))
    for subsampling in range(3):
        noise.save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        (jpeg,) = _core.read_jpegs((file.getvalue(),), 0, float("inf"), ONE_THREAD)
        if jpeg is not None:
            render([Job(Source(kind, jpeg.size, jpeg, lambda: None), (), ours)])
        if not torch.equal(ours, pixels_of(pillow.open_rgb(file.getvalue()))):
            return False
    return True


# Pillow may have been built with IJG's library, which upsamples chroma in its own way.
_DECODING = FirstUseCheck("decoding JPEGs", _compare_decoders)


def decoder_obstacle() -> str:
    """Returns why Pillow has to decode every JPEG, or an empty string."""
    if _DECODING.passes(None):
        return ""
    return "its pixels differ from ours" if _core.jpeg_decoder() else "this build has no decoder"


_MOST_INFOS = 256
_infos: dict[bytes, dict[str, object]] = {}


def _plain_info(jpeg: _core.Jpeg) -> dict[str, object]:
    """Returns Pillow's metadata for a file that has little. Most of a dataset's have the same."""
    if (info := _infos.get(key := jpeg.plain_metadata)) is None:
        if len(_infos) >= _MOST_INFOS:
            _infos.clear()
        info = _infos[key] = pillow.read_info(jpeg.header)
    return info


def jpeg_source(
    jpeg: _core.Jpeg, load: Callable[[], object], mode: str | None, turns: bool = False
) -> Source | None:
    """Returns the source for a JPEG that the engine can decode, or None if Pillow must.

    `load` converts it to `mode`, if there is one. With `turns`, it applies its orientation.
    """
    channels = CHANNELS.get(mode, 0) if mode else jpeg.channels
    if channels < jpeg.channels:
        return None
    info = None
    if jpeg.has_metadata:
        with contextlib.suppress(Exception):  # Pillow raises it again, in the image's turn.
            info = pillow.read_info(jpeg.header)
        if info is None or (turns and info.keys() & {"exif", "xmp"}):
            return None

    def get_info() -> dict[str, object]:
        return _plain_info(jpeg) if info is None else info

    kind = Kind(Pillow, channels)
    return Source(kind, jpeg.size, jpeg, load, get_info, not turns, jpeg.held_bytes, True)


class Files(Images):
    """Paths or encoded bytes.

    `load` converts them to `mode`, if there is one. With `turns`, it applies their orientation.
    """

    are_ours = True

    def __init__(
        self, load: Load, files: Sequence[object], mode: str | None = "RGB", turns: bool = False
    ) -> None:
        super().__init__(load, files)
        self._mode, self._turns = mode, turns
        self.obstacle = "" if pillow.opens_as_written() else "Pillow's loading has been patched"

    def open(self, resources: Resources) -> Iterator[object]:
        if self.obstacle:
            return super().open(resources)
        store = cache.active.store
        return self._open_ahead(resources) if store is None else self._open_misses(store, resources)

    def _some(self, positions: list[int]) -> "Files":
        files = [self._files[position] for position in positions]
        return Files(lambda at: self.load(positions[at]), files, self._mode, self._turns)

    def _open_again(self, position: int) -> object:
        return next(self._some([position])._open_ahead(FOR_ONE_IMAGE))

    def _open_misses(self, store: Store, resources: Resources) -> Iterator[object]:
        """Reads only the files that the cache does not know."""
        places = [
            cache.CachedFile(store, file, ["files", self._mode, self._turns])
            for file in self._files
        ]
        hits = [
            place.source(functools.partial(self._open_again, position))
            for position, place in enumerate(places)
        ]
        misses = self._some([at for at, hit in enumerate(hits) if hit is None])._open_ahead(
            resources
        )
        for place, hit in zip(places, hits, strict=True):
            yield hit or place.keeping(next(misses))

    def _open_ahead(self, resources: Resources) -> Iterator[object]:
        from PIL import Image

        files, start, obstacle = tuple(self._files), 0, decoder_obstacle()
        most_pixels = Image.MAX_IMAGE_PIXELS or float("inf")
        while rest := files[start:]:
            jpegs: Sequence[_core.Jpeg | None] = [None] * len(rest)
            if not obstacle:
                jpegs = _core.read_jpegs(rest, resources.budget, most_pixels, resources.target)
            ready = {at: self._source(at, jpeg) for at, jpeg in enumerate(jpegs, start) if jpeg}
            positions, start = range(start, start + len(jpegs)), start + len(jpegs)
            del jpegs  # so that each file's bytes go as soon as its image is done
            waiting = [position for position in positions if ready.get(position) is None]
            loaded: dict[int, object] = {}
            for position in positions:
                if ready.get(position) is not None:
                    yield ready.pop(position)
                    continue
                fallbacks.count("image decoded by Pillow", obstacle or "it is not a plain JPEG")
                if position not in loaded:
                    waiting = [each for each in waiting if each >= position and each not in loaded]
                    self._load_ahead(waiting, loaded, resources)
                if isinstance(loaded[position], Exception):
                    raise cast(Exception, loaded.pop(position))
                yield loaded.pop(position)

    def _source(self, position: int, jpeg: _core.Jpeg) -> Source | None:
        return jpeg_source(jpeg, functools.partial(self.load, position), self._mode, self._turns)

    def _load_ahead(
        self, positions: list[int], loaded: dict[int, object], using: Resources
    ) -> None:
        """Has Pillow load the first of those, and more on all threads until the budget is spent."""
        sizes: list[int] = []

        def load(index: int) -> None:
            if index and sum(sizes) > using.budget:
                return
            try:
                loaded[positions[index]] = found = private_source(self.load(positions[index]))
                sizes.append(found.held_bytes if isinstance(found, Source) else using.budget)
            except Exception as error:  # It is raised in the image's turn.
                loaded[positions[index]] = error

        using.threads.run(len(positions), load)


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


def stored_file(value: object) -> object:
    """Returns the bytes or path of an image that a table has as both. Other values pass through."""
    if type(value) is dict and value.keys() == {"bytes", "path"}:
        return value["bytes"] or value["path"]
    return value


def opened(value: Any) -> object:
    """Returns the value with its file loaded, if it is one or is a sample that starts with one."""
    if isinstance(value, (tuple, list)) and len(value) > 1 and is_file(value[0]):
        return pillow.open_rgb(value[0]), *value[1:]
    return pillow.open_rgb(value) if is_file(value) else value


def images_of(column: Sequence[object]) -> Images:
    """Returns the images of a column, whatever form they have."""
    if isinstance(column, FileColumn):
        return column.files
    if isinstance(column, NativeColumn):
        for_user = functools.cache(column.for_user)
        found = inspect(column[0])
        if found is None or (pixels := column.sources()) is None:
            return images_of(list(for_user()))
        images = Images(lambda position: for_user()[position], range(len(column)))
        images.block = found[0], pixels
        return images
    values = list(map(stored_file, column))
    if all(map(is_file, values)):
        return Files(lambda position: opened(values[position]), values)
    return Images(lambda position: opened(values[position]), values)
