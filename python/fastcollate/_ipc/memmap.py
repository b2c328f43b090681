"""Pickles an array as no more than the memory that it shows: a memmap as its place in the file."""

import contextvars
import ctypes
import mmap
import os
import re
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _system
from .._errors import ArgumentError
from .._memory import fallbacks
from .._pickling import stored_as

_PAGE = 4096
_PAGES_AT_ONCE = 1 << 16
_LARGE_BYTES = 1 << 20  # finding the file of a smaller one takes longer than copying it

for_workers = contextvars.ContextVar("for_workers", default=False)  # set while pickling for them

_Owner = TypeVar("_Owner")
Array = NDArray[Any]
_Memmap: TypeAlias = "np.memmap[tuple[int, ...], np.dtype[np.generic]]"


def _mapping_of(array: object) -> "_Memmap | None":
    """Returns the memmap that `array` is a view of. Only that one has the right file offset."""
    # as_strided and its kin put an object of their own between a view and its base.
    while not isinstance(base := getattr(array, "base", None), (mmap.mmap, type(None))):
        array = base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def _file_of(mapped: _Memmap) -> str | None:
    """Returns the mapped file's path, or None if it is gone or the mapping has private writes."""
    if mapped.filename is None:
        return None
    try:
        return _linked_file(mapped)
    except OSError:
        return _listed_file(mapped)


def _linked_file(mapped: _Memmap) -> str | None:
    """Asks Linux about this one mapping, which takes no longer however many others there are.

    Raises OSError if the system does not say, or has split the mapping.
    """
    low = mapped.ctypes.data // mmap.PAGESIZE
    high = -(-(mapped.ctypes.data + mapped.nbytes) // mmap.PAGESIZE)
    bounds = f"{low * mmap.PAGESIZE:x}-{high * mmap.PAGESIZE:x}"
    path = os.readlink(_system.PROC / "self/map_files" / bounds)
    if path.endswith(" (deleted)") or (mapped.mode == "c" and _has_private_pages(low, high)):
        return None
    os.stat(path)  # a path in another mount namespace is of no use
    return path


def _has_private_pages(low: int, high: int) -> bool:
    """Returns whether any page between these page numbers is a private copy of the file's."""
    with open(_system.PROC / "self/pagemap", "rb") as pages:
        pages.seek(low * 8)
        for first in range(low, high, _PAGES_AT_ONCE):
            entries = pages.read(8 * min(_PAGES_AT_ONCE, high - first))
            flags = np.frombuffer(entries, np.uint64) >> 61  # in memory, in swap, of a file
            if ((flags > 1) & (flags & 1 == 0)).any():
                return True
    return False


def _listed_file(mapped: _Memmap) -> str | None:
    """Searches the list of all this process's mappings for the file."""
    regions = _system.read(_system.PROC / ("self/smaps" if mapped.mode == "c" else "self/maps"))
    if not regions:
        return os.path.realpath(str(mapped.filename)) if _seems_unchanged(mapped) else None
    start, found = mapped.ctypes.data, None
    for region in re.split(r"^(?=[0-9a-f]+-[0-9a-f]+ )", regions, flags=re.MULTILINE)[1:]:
        bounds, _, _, _, *rest = region.partition("\n")[0].split(None, 5)
        low, high = (int(bound, 16) for bound in bounds.split("-"))
        if low < start + mapped.nbytes and start < high:
            if re.search(r" \(deleted\)$|^(Anonymous|Swap): +[1-9]", region, re.MULTILINE):
                return None
            found = rest
    if found is None or len(found) < 2:
        return None
    inode, path = found  # the kernel's path follows a rename, and has no symbolic link
    if os.path.isfile(path):
        return path
    named = os.path.realpath(str(mapped.filename))
    return named if os.path.isfile(named) and os.stat(named).st_ino == int(inode) else None


def _seems_unchanged(mapped: _Memmap) -> bool:
    """Returns whether sampled pages of the named file equal the mapping's. This needs no /proc."""
    shown = np.asarray(mapped).reshape(-1, order="A").view(np.uint8)
    try:
        named = np.memmap(str(mapped.filename), np.uint8, "r", mapped.offset, shown.shape)
    except (OSError, ValueError):
        return False
    starts = range(0, len(shown), max(_PAGE, len(shown) // 64))
    same = all(np.array_equal(shown[at : at + _PAGE], named[at : at + _PAGE]) for at in starts)
    return same and mapped.mode != "c"


def _find(mapped: _Memmap) -> tuple[str, int | None] | None:
    """Returns the file's path, and for a worker its inode too: it must map this very file."""
    if (path := _file_of(mapped)) is None:
        return None
    if not (for_workers.get() or get_spawning_popen()):
        return path, None
    inode = os.stat(path).st_ino
    return (path, inode) if _file_of(mapped) == path else None


class _Location(NamedTuple):
    filename: str
    mode: Any
    start: int  # of the mapping in the file
    size: int
    first: int  # the view's first element in the mapping
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DTypeLike
    inode: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _open, tuple(self)


@stored_as("open_memmap")
def _open(*fields: Any) -> Array:
    at = _Location(*fields)
    if os.path.getsize(at.filename) < at.start + at.size:  # NumPy would fill a writable one up
        raise ArgumentError(f"{at.filename} has shrunk since its memmap was pickled")
    mapped = np.memmap(at.filename, np.uint8, at.mode, at.start, (at.size,))
    if at.inode not in (None, os.stat(at.filename).st_ino):
        raise ArgumentError(f"{at.filename} was replaced while a worker was starting")
    return np.ndarray(at.shape, at.dtype, mapped, at.first, at.strides)


class _Overlapping:
    """Pickles a view whose elements share memory, such as sliding windows, as that memory."""

    def __init__(self, array: Array, low: int, high: int) -> None:
        self._array, self._low, self._high = array, low, high

    def __reduce__(self) -> tuple[object, ...]:
        array, low = self._array, self._low
        memory = bytearray((ctypes.c_char * (self._high - low)).from_address(low))
        return np.ndarray, (
            array.shape,
            array.dtype,
            memory,
            array.ctypes.data - low,
            array.strides,
        )


def _view(
    whole: Array,
    kind: type[Array],
    shape: tuple[int, ...],
    dtype: DTypeLike,
    first: int,
    strides: tuple[int, ...],
) -> Array:
    return np.ndarray(shape, dtype, whole, first, strides).view(kind)


class PrivateViews:
    """Reduces the large views of a memmap in one pickle, so that they share one mapping.

    They unpickle as copies would: what is written to them stays in memory.
    """

    def __init__(self) -> None:
        self._wholes: dict[int, tuple[object, _Location | None]] = {}

    def reduce(self, array: Array) -> object:
        mapped = _mapping_of(array) if array.nbytes >= _LARGE_BYTES else None
        if mapped is None or array.dtype.hasobject:
            return NotImplemented
        if id(mapped) not in self._wholes:
            self._wholes[id(mapped)] = mapped, _private_location(mapped)
        if (whole := self._wholes[id(mapped)][1]) is None:
            return NotImplemented
        first = array.ctypes.data - mapped.ctypes.data
        return _view, (whole, type(array), array.shape, array.dtype, first, array.strides)


def _private_location(mapped: _Memmap) -> _Location | None:
    mode, size = "r" if mapped.mode == "r" else "c", mapped.nbytes
    if mode == "c" and size > _system.total_memory() // 2:  # the system would refuse to map it
        return None
    if (found := _find(mapped)) is None:
        return None
    path, inode = found
    return _Location(path, mode, mapped.offset, size, 0, (size,), (1,), np.uint8, inode)


def for_pickling(array: Any) -> object:
    """Returns what to pickle for the array: its place in a file, its memory, or else itself."""
    if type(array) not in (np.ndarray, np.memmap) or not array.size or array.dtype.hasobject:
        return array
    if (mapped := _mapping_of(array)) is not None:
        if (found := _find(mapped)) is not None:
            path, inode = found
            mode = "r+" if mapped.mode == "w+" else mapped.mode  # which would empty the file
            place = mapped.offset, mapped.nbytes, array.ctypes.data - mapped.ctypes.data
            return _Location(path, mode, *place, array.shape, array.strides, array.dtype, inode)
        fallbacks.count("memmap pickled by value", "its file is gone, or no longer shows it")
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    high = array.ctypes.data + sum(reach for reach in reaches if reach > 0) + array.itemsize
    return _Overlapping(array, low, high) if high - low < array.nbytes else array


def shallow_copy(owner: _Owner) -> _Owner:
    """Serves as the ``__copy__`` of a class whose pickled state comes from `for_pickling`."""
    duplicate = object.__new__(type(owner))
    vars(duplicate).update(vars(owner))
    return duplicate
