"""Pickles an Arrow table with each memory-mapped buffer as its place in its file."""

import bisect
import os
import pickle
import weakref
from typing import Any, NamedTuple

import pyarrow as pa

from .. import _system
from .._errors import ArgumentError


class _File(NamedTuple):
    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> "_File":
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns)


class _Region(NamedTuple):
    low: int  # addresses
    high: int
    path: str
    offset: int  # in the file


class _Mapping:
    """One that we made. Every buffer in it keeps it alive."""

    def __init__(self, file: _File) -> None:
        self.file, self.whole = file, pa.memory_map(file.path).read_buffer()
        self.region = _Region(
            self.whole.address, self.whole.address + self.whole.size, file.path, 0
        )


_opened: weakref.WeakSet[_Mapping] = weakref.WeakSet()  # for a system that does not list mappings


def _map(file: _File) -> Any:
    _opened.add(mapping := _Mapping(file))
    return pa.foreign_buffer(mapping.whole.address, mapping.whole.size, mapping)


def read_mapped(path: str) -> Any:
    """The table in an Arrow file or stream."""
    whole = _map(_File.at(os.path.realpath(path)))
    is_file = whole[:6].to_pybytes() == b"ARROW1"
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(whole).read_all()


def _regions() -> list[_Region]:
    """The mappings that show what their file has, by address."""
    listed = _system.read(_system.PROC / "self/maps")
    if not listed:
        known = [each for each in _opened if os.path.isfile(each.file.path)]
        return sorted(each.region for each in known if _File.at(each.file.path) == each.file)
    regions = []
    for line in listed.splitlines():
        bounds, access, offset, _, _, *path = line.split(None, 5)
        if path and access in ("r--p", "r--s", "rw-s") and os.path.isfile(path[0]):
            low, high = (int(bound, 16) for bound in bounds.split("-"))
            regions.append(_Region(low, high, path[0], int(offset, 16)))
    return regions


class Located:
    """Unpickles as the table."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(self._table, 5, buffer_callback=buffers.append)
        regions = _regions()
        lows = [region.low for region in regions]
        files: dict[str, _File] = {}
        places: dict[tuple[int, int], object] = {}  # slices of one array share their buffers
        order = []
        for buffer in map(pa.py_buffer, buffers):
            start, size = key = buffer.address, buffer.size
            if key not in places:
                region = regions[bisect.bisect(lows, start) - 1] if regions else None
                if size and region and region.low <= start and start + size <= region.high:
                    if region.path not in files:
                        files[region.path] = _File.at(region.path)
                    places[key] = files[region.path], region.offset + start - region.low, size
                else:
                    places[key] = buffer.to_pybytes()
            order.append(places[key])
        return _open, (outline, order)


def _open(outline: bytes, places: list[bytes | tuple[_File, int, int]]) -> Any:
    mapped: dict[_File, Any] = {}
    buffers = []
    for place in places:
        if isinstance(place, bytes):
            buffers.append(place)
            continue
        file, start, size = place
        if file not in mapped:
            if _File.at(file.path) != file:
                raise ArgumentError(f"{file.path} has changed since its table was pickled")
            mapped[file] = _map(file)
        buffers.append(mapped[file].slice(start, size))
    return pickle.loads(outline, buffers=buffers)
