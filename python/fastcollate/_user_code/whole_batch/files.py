"""Reads a small ``.npy`` file for each sample, and the rows of HDF5 datasets."""

import functools
import io
import math
import mmap
import os
import re
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _core
from ..._batch.selection import scratch
from ..._datasets.disk_arrays import Hdf5Array
from ..._errors import Declined
from . import indexing
from .numbers import as_rows, each_of
from .values import (
    PATH_TYPES,
    TORCH_DTYPES,
    Objects,
    Rows,
    Unmet,
    attempt,
    is_varying,
    require,
)

# Beyond this, the call's own cost is small beside the copy, which is best made from the cache.
_MOST_SAMPLE_BYTES = 256 << 10
_MOST_MAPPINGS = 32
_HEADER_BYTES = 256
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '([<|][biuf][1248])', 'fortran_order': False, "
    rb"'shape': \(((?:[1-9]\d*, )*[1-9]\d*,|(?:[1-9]\d*, )+[1-9]\d*)\), \} *\n",
    re.DOTALL,
)


@functools.lru_cache(64)
def _npy_layout(header: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    match = _NPY_HEADER.match(header)
    assert match is not None
    require(int.from_bytes(match[1], "little") + match.end(1) == len(header))
    dtype = attempt(np.dtype, match[2].decode())
    require(dtype in TORCH_DTYPES and not len(header) % dtype.itemsize)
    return dtype, tuple(map(int, match[3].rstrip(b",").split(b",")))


def _start_of(path: Any) -> bytes:
    with io.FileIO(path) as file:
        return file.read(_HEADER_BYTES)


def _read_files(paths: list[Any], memory: memoryview, size: int) -> bool:
    """Fills the memory with the start of each file, and returns whether all were long enough."""
    for start, path in zip(range(0, len(memory), size), paths, strict=True):
        with io.FileIO(path) as file:
            if file.readinto(memory[start : start + size]) != size:
                return False
    return True


def load_npy(file: Any, /, *, allow_pickle: Any = False) -> Rows:
    require(type(file) is Objects and type(allow_pickle) is bool)
    paths = list(each_of(file, PATH_TYPES))
    if (match := _NPY_HEADER.match(attempt(_start_of, paths[0]))) is None:
        raise Unmet
    header, count = match[0], len(paths)
    dtype, shape = _npy_layout(header)
    size = len(header) + math.prod(shape) * dtype.itemsize
    require(size <= _MOST_SAMPLE_BYTES)
    files = _core.Rows(count, (size,), torch.uint8, scratch()).tensor.numpy()
    require(attempt(_read_files, paths, files.reshape(-1).data, size))
    require(files[:, : len(header)].tobytes() == header * count)
    base = files[:, len(header) :].view(dtype).reshape(count, *shape)
    return Rows("ndarray", base, None, TORCH_DTYPES[dtype])


class _Mapping(NamedTuple):
    """The numbers of an HDF5 dataset, where they lie in its file."""

    array: NDArray[Any]
    memory: mmap.mmap


# What has been found out about h5py's objects of read-only files, by their ids, while they live.
_mappings: dict[int, _Mapping | None] = {}
_members: dict[int, dict[str, Any]] = {}


def _map(dataset: Any) -> _Mapping | None:
    """Returns a mapping if the dataset is one run of bytes in a file that is only read."""
    import h5py

    file, offset = dataset.file, dataset.id.get_offset()
    if offset is None or (file.mode, file.driver) != ("r", "sec2") or file.swmr_mode:
        return None
    is_whole = dataset.id.get_storage_size() == dataset.size * dataset.dtype.itemsize
    is_native = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if file.userblock_size or dataset.external or not (is_whole and is_native):
        return None
    try:
        # With h5py's own descriptor, the mapping would keep the file locked after it is closed.
        with open(file.filename, "rb") as own:
            if not os.path.sameopenfile(own.fileno(), file.id.get_vfd_handle()):
                return None
            memory = mmap.mmap(own.fileno(), 0, access=mmap.ACCESS_READ)
        return _Mapping(np.ndarray(dataset.shape, dataset.dtype, memory, offset), memory)
    except (OSError, TypeError, ValueError):
        return None


def _mapped(dataset: Any) -> NDArray[Any] | None:
    if (key := id(dataset)) not in _mappings:
        if sum(each is not None for each in list(_mappings.values())) >= _MOST_MAPPINGS:
            return None
        _mappings[key] = _map(dataset) if dataset.dtype in TORCH_DTYPES else None
        weakref.finalize(dataset, _mappings.pop, key, None)
    mapping = _mappings[key]
    # To read past the end of a file that has been cut short would end the process.
    return mapping.array if mapping and mapping.memory.size() >= len(mapping.memory) else None


def _require_open(item: Any) -> None:
    if not item.id.valid:
        _mappings.pop(id(item), None)
        _members.pop(id(item), None)
        raise Declined("the HDF5 file is closed")


def hdf5_member(group: Any, name: Any) -> Any:
    require(type(name) is str)
    _require_open(group)
    if (member := _members.get(id(group), {}).get(name)) is None:
        member = attempt(group.__getitem__, name)
        if group.file.mode == "r" and not group.file.swmr_mode:
            if id(group) not in _members:
                weakref.finalize(group, _members.pop, id(group), None)
            _members.setdefault(id(group), {})[name] = member
    return member


def hdf5_rows(dataset: Any, key: Any) -> Rows:
    first, rest = indexing.split_key(key)
    require(is_varying(first) and all(type(part) in (int, slice) or part is ... for part in rest))
    for part in (first.start, first.stop) if type(first) is slice else (first,):
        require(as_rows(part).kind != "tensor")
    _require_open(dataset)
    require(... not in rest or len(dataset.shape) > len(rest))
    if (array := _mapped(dataset)) is None:
        require(type(first) is not slice and dataset.dtype in TORCH_DTYPES and dataset.shape)
        # Whole rows are read, which would be a loss if little of each is wanted.
        require(all(part is ... or part == slice(None) for part in rest))
        wanted, order = np.unique(indexing.positions(first, len(dataset)), return_inverse=True)
        array = attempt(lambda: Hdf5Array(dataset).read(wanted))
        key = (Rows("number", order.astype(np.int64), None, torch.int64), *rest)
    rows = indexing.held_rows(array, key)
    rows.is_read_only = False  # h5py gives a new array.
    return rows
