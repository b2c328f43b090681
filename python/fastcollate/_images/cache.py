"""Keeps each file's image as it is after the leading operations that drew nothing.

A file has two kinds of entry. One, under the file's key, has its size and metadata, so that a later
epoch can record its recipe without opening it. The other has pixels, under that key and the leading
operations. Since those are part of the key, an edited step can only miss.
"""

import contextlib
import hashlib
import os
import pickle
import stat
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._memory import stores
from .._memory.stores import Store
from .kinds import Kind, Pillow
from .recipe import Operation, Source

# A file that is written twice within one tick of its file system's clock keeps its times. The
# coarsest tick is FAT's, so a file that is younger than that is never kept.
_LEAST_AGE_NS = 2_000_000_000
Render = Callable[[Source, list[Operation], NDArray[np.uint8]], None]


class _Active(threading.local):
    store: Store | None = None


active = _Active()  # the cache of the dataset whose batch this thread is loading


@contextlib.contextmanager
def using(store: Store) -> Iterator[None]:
    outer, active.store = active.store, None if stores.is_paused else store
    try:
        yield
    finally:
        active.store = outer


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _identity(file: Any) -> object:
    """Returns what tells a path's, a descriptor's or some bytes' contents from others, or None."""
    if isinstance(file, bytes):
        return hashlib.sha256(file).digest()
    try:
        found = os.stat(file)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode) or abs(time.time_ns() - found.st_mtime_ns) < _LEAST_AGE_NS:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class CachedFile:
    """One file's place in a store.

    Args:
        file: Its path, its descriptor or its bytes.
        way: Whatever else decides the image, such as the mode to which it is converted.
    """

    def __init__(self, store: Store, file: object, *way: object) -> None:
        from PIL import Image, ImageFile

        self._store, self._file, self._identity = store.native, file, _identity(file)
        settings = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
        self._key = _digest(self._identity, way, settings)
        self._reopen: Callable[[], object] | None = None

    def source(self, reopen: Callable[[], object]) -> Source | None:
        """Returns a source that has not read the file, or None if the store does not know it.

        `reopen` returns the ordinary source, in case the pixels that are wanted are not there.
        """
        if self._identity is None or (entry := self._store.find(self._key)) is None:
            return None
        channels, size, is_plain, info = pickle.loads(entry.data)
        self._reopen, kind = reopen, Kind(Pillow, channels)

        def load() -> object:
            return self._read_again(kind, size).load()

        return Source(kind, size, self, load, lambda: info, is_plain, 0, True, self)

    def keeping(self, source: object) -> object:
        """Returns an ordinary source, such that executing a recipe of it fills the store."""
        is_image = isinstance(source, Source) and source.kind.form is Pillow
        if not (isinstance(source, Source) and is_image and self._is_unchanged()):
            return source
        return source if "transparency" in source.info() else source._replace(cached=self)

    def hold_still(self) -> None:
        """Notes that the contents have been read, so that no later change to the file matters."""
        self._file = b""

    def _is_unchanged(self) -> bool:
        is_known = self._identity is not None
        return is_known and (type(self._file) is bytes or _identity(self._file) == self._identity)

    def _read_again(self, kind: Kind, size: object) -> Source:
        assert self._reopen is not None
        source = self._reopen()
        if not (isinstance(source, Source) and (source.kind, source.size) == (kind, size)):
            raise OSError("an image file changed while it was being read")
        return source

    def resolve(
        self, source: Source, operations: list[Operation], render: Render
    ) -> tuple[Source, list[Operation]]:
        """Returns a source that has pixels, and the operations that are left to do on it."""
        count = 0
        while count < len(operations) and operations[count].is_fixed:
            count += 1
        leading, last = operations[:count], operations[count - 1] if count else None
        kind = source.kind if last is None else Kind(Pillow, last.table.kind.channels)
        shape = *(source.size if last is None else last.size), kind.channels
        key = _digest(self._key, [each[:3] for each in leading])
        self._store.count((pixels := self._store.find(key)) is not None)
        if pixels is None:
            is_read_again = source.pixels is self
            whole = self._read_again(source.kind, source.size) if is_read_again else source
            whole = whole._replace(cached=None)
            if is_read_again and not self._is_unchanged():
                return whole, operations

            def fill(room: NDArray[np.uint8]) -> None:
                render(whole, leading, room.reshape(shape).transpose(2, 0, 1))

            if self._store.add(key, shape[0] * shape[1] * shape[2], fill):
                self._describe(source)
            if (pixels := self._store.find(key)) is None:
                return whole, operations
        return Source(kind, shape[:2], pixels.reshape(shape), source.load), operations[count:]

    def _describe(self, source: Source) -> None:
        if self._store.find(self._key) is not None:
            return
        is_plain = source.is_plain
        if source.pixels is None:
            is_plain = type(source.load()).__module__ == "PIL.Image"
        try:
            entry = pickle.dumps((source.kind.channels, source.size, is_plain, source.info()))
        except (pickle.PicklingError, TypeError, AttributeError):  # A plugin's metadata may be any.
            return
        self._store.add(
            self._key, len(entry), lambda room: room.__setitem__(..., memoryview(entry))
        )


def through_cache(file: object, way: object, open_source: Callable[[], object]) -> object:
    """Returns a file's source from the active cache, or else what `open_source` returns."""
    if active.store is None:
        return open_source()
    place = CachedFile(active.store, file, way)
    return place.source(open_source) or place.keeping(open_source())
