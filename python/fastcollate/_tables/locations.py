"""Pickles an Arrow table with each memory-mapped buffer as its place in its file."""

import bisect
import contextlib
import os
import pickle
import stat
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from .. import _system
from .._errors import ArgumentError
from .._pickling import stored_as


@stored_as("TableFile")
class _File(NamedTuple):
    path: str
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> "_File":
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)


class _Region(NamedTuple):
    low: int  # addresses
    high: int
    file: _File
    offset: int  # in the file


class _Mapping:
    """One that we made. Every buffer in it keeps it alive."""

    def __init__(self, path: str) -> None:
        opened = pa.memory_map(os.fsencode(path))
        file = _File.of(path, os.fstat(opened.fileno()))  # the name may be another file's by now
        self.whole = opened.read_buffer()
        self.region = _Region(self.whole.address, self.whole.address + self.whole.size, file, 0)
        _opened.add(weakref.ref(self, _opened.discard))

    def buffer(self) -> pa.Buffer:
        return pa.foreign_buffer(self.whole.address, self.whole.size, self)


# For a system that does not list mappings. A WeakSet cannot be copied while a thread adds to it.
_opened: set[weakref.ref[_Mapping]] = set()


def read_mapped(path: str) -> pa.Table:
    """The table in an Arrow file or stream."""
    whole = _Mapping(os.path.realpath(path)).buffer()
    is_file = whole[:6].to_pybytes() == b"ARROW1"
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(whole).read_all()


def _regular_files(paths: Iterable[str]) -> dict[str, _File]:
    files = {}
    for path in set(paths):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                files[path] = _File.of(path, status)
    return files


def _listed() -> set[tuple[str, str, str]]:
    """The bounds, offset and path of each mapping that has no private writes."""
    rows = (line.split(None, 5) for line in _system.read(_system.PROC / "self/maps").splitlines())
    shown = "r--p", "r--s", "rw-s"
    return {(row[0], row[2], row[5]) for row in rows if len(row) == 6 and row[1] in shown}


def _regions() -> list[_Region]:
    """The mappings that show what their file has, by address."""
    if not (listed := _listed()):
        known = [mapping.region for each in _opened.copy() if (mapping := each())]
        files = _regular_files(region.file.path for region in known)
        return sorted(region for region in known if files.get(region.file.path) == region.file)
    files, regions = _regular_files(path for _, _, path in listed), []
    for bounds, offset, path in listed & _listed():  # a file replaced meanwhile has lost its name
        if path in files:
            low, high = (int(bound, 16) for bound in bounds.split("-"))
            regions.append(_Region(low, high, files[path], int(offset, 16)))
    return sorted(regions)


class Located:
    """Unpickles as the table."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __reduce__(self) -> tuple[object, ...]:
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(self._table, 5, buffer_callback=buffers.append)
        regions = _regions()
        lows = [region.low for region in regions]
        places: dict[tuple[int, int], object] = {}  # slices of one array share their buffers
        order = []
        for buffer in map(pa.py_buffer, buffers):
            start, size = key = buffer.address, buffer.size
            if key not in places:
                region = regions[bisect.bisect(lows, start) - 1] if regions else None
                if size and region and region.low <= start and start + size <= region.high:
                    places[key] = region.file, region.offset + start - region.low, size
                else:
                    places[key] = buffer.to_pybytes()
            order.append(places[key])
        return _open, (outline, order)


@stored_as("open_arrow_table")
def _open(outline: bytes, places: list[bytes | tuple[_File, int, int]]) -> pa.Table:
    mapped: dict[_File, pa.Buffer] = {}
    buffers = []
    for place in places:
        if isinstance(place, bytes):
            buffers.append(place)
            continue
        file, start, size = place
        if file not in mapped:
            if (mapping := _Mapping(file.path)).region.file != file:
                raise ArgumentError(f"{file.path} has changed since its table was pickled")
            mapped[file] = mapping.buffer()
        buffers.append(mapped[file].slice(start, size))
    return pickle.loads(outline, buffers=buffers)
