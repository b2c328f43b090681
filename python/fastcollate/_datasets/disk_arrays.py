"""Arrays that stay in their store, such as h5py's and zarr's. Only a batch's rows are read.

Each of those two libraries has a subclass, which knows how to read many rows at once and how a
worker process gets the array. Neither is imported until one of its arrays is met.
"""

import contextlib
import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _system
from .._batch.columns import Indices
from .._compat.libraries import is_from
from .._errors import ArgumentError
from .._ipc import memmap
from .._pickling import stored_as

_IN_MEMORY = "__array_interface__", "__dlpack__", "to_numpy"  # signs of an array that is in memory
_DRIVERS_WITHOUT_POSITION = "sec2", "direct", "core"  # HDF5's that processes can share
_ROWS_WORTH_A_SLICE = 8  # h5py takes about as long for one slice as for this many listed rows
_MOST_LISTED_ROWS = 1000  # selecting a list of rows can take h5py quadratic time


@stored_as("DiskArray")
class DiskArray:
    """An array that has a shape and a NumPy dtype, and reads a slice of its rows when asked."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.dtype: np.dtype[np.generic] = array.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: object) -> object:
        return self._opened()[index]

    def _opened(self) -> Any:
        """Returns the library's array, in a state in which this process may read it."""
        return self._array

    def read(self, rows: Indices) -> NDArray[np.generic]:
        """Returns those rows in a new array. They must be in range, ascending and distinct."""
        return _read_slices(self._opened(), rows, 1)


def _read_slices(array: Any, rows: Indices, chunk_rows: int) -> NDArray[np.generic]:
    """Reads one slice for each group of rows that are adjacent or lie in the same chunk."""
    is_cut = (np.diff(rows) > 1) & (np.diff(rows // chunk_rows) > 0)
    bounds = [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(rows)]
    result = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start, end in itertools.pairwise(bounds):
        first, last = rows.item(start), rows.item(end - 1)
        piece = np.asarray(array[first : last + 1])
        result[start:end] = piece if last - first < end - start else piece[rows[start:end] - first]
    return result


class _Hdf5File:
    """A file that all of its arrays share. It pickles as its path, and is then opened to read."""

    def __init__(self, file: Any) -> None:
        self.file, self.driver, self.path = file, file.driver, os.path.abspath(file.filename)
        self.process = os.getpid()

    def flush(self) -> None:
        """Writes out what h5py still holds. Otherwise workers would miss it, or each write it."""
        if self.file and self.file.mode != "r" and self.process == os.getpid():
            self.file.flush()

    def check_readable(self) -> None:
        if not self.file:
            raise ArgumentError(
                f"{self.path} has been closed. Keep it open while it is loaded from"
            )
        if self.process != os.getpid() and self.driver not in _DRIVERS_WITHOUT_POSITION:
            raise self._unshareable()

    def _unshareable(self) -> ArgumentError:
        return ArgumentError(
            f"worker processes cannot share an HDF5 file with the driver {self.driver!r}.\n"
            'Give h5py.File a path and no driver, or use worker_method="thread".'
        )

    def __reduce__(self) -> tuple[object, ...]:
        self.check_readable()
        if self.driver not in ("sec2", "direct", "stdio", "windows"):
            raise self._unshareable()
        self.flush()
        path = self.path
        if self.driver == "sec2":
            with contextlib.suppress(OSError):  # this follows a rename, and tells of a deletion
                path = os.readlink(_system.PROC / f"self/fd/{self.file.id.get_vfd_handle()}")
        if not os.path.isfile(path):
            raise ArgumentError(f"{self.path} has been deleted or replaced since h5py opened it")
        return _reopen_hdf5_file, (path, self.file.swmr_mode)


_hdf5_files: weakref.WeakValueDictionary[int, _Hdf5File] = weakref.WeakValueDictionary()


def _flush_hdf5_files() -> None:
    for reference in _hdf5_files.valuerefs():
        if (file := reference()) is not None:
            file.flush()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_flush_hdf5_files)


@stored_as("open_hdf5_file")
def _reopen_hdf5_file(path: str, swmr: bool) -> object:
    import h5py

    with contextlib.suppress(OSError):
        return h5py.File(path, "r", swmr=swmr)
    try:  # the process that pickled it may still hold the lock, as a writer
        return h5py.File(path, "r", swmr=swmr, locking=False)
    except OSError as error:
        raise ArgumentError(
            f"cannot open {path} again: {error}\nFor spawned workers, open it with the mode 'r'."
        ) from None


@stored_as("open_hdf5_array")
def _reopen_hdf5_array(file: Mapping[str, object], name: str) -> "Hdf5Array":
    return Hdf5Array(file[name])


class Hdf5Array(DiskArray):
    """An ``h5py.Dataset``. Forked workers share its descriptor, and others open its file."""

    def __init__(self, array: Any) -> None:
        if not array:
            raise ArgumentError("expected an h5py array of an open file, but its file is closed")
        super().__init__(array)
        file = array.file
        self._file = _hdf5_files.setdefault(file.id.id, _Hdf5File(file))
        self._chunk_rows = array.chunks[0] if array.compression else 1  # which are decoded together

    def _opened(self) -> Any:
        self._file.check_readable()
        return self._array

    def read(self, rows: Indices) -> NDArray[np.generic]:
        array, runs = self._opened(), 1 + np.count_nonzero(np.diff(rows) > 1)
        if len(rows) >= runs * _ROWS_WORTH_A_SLICE:
            return _read_slices(array, rows, self._chunk_rows)
        starts = range(0, len(rows), _MOST_LISTED_ROWS)
        pieces = [np.asarray(array[rows[at : at + _MOST_LISTED_ROWS]]) for at in starts]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def __reduce__(self) -> tuple[object, ...]:
        if self._file.driver == "core":  # such a file is in memory, and may be nowhere else
            return np.asarray, (self[...],)
        return _reopen_hdf5_array, (self._file, self._array.name)


@stored_as("ZipArchive")
class _ZipArchive:
    """A zipped zarr store that all of its arrays share. Each process opens it for itself.

    Forked processes would share its position in the file, and zarr's own pickle of a store that
    was opened to write empties the file.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._stores: dict[int, object] = {}

    def open_array(self, name: str) -> object:
        import zarr

        if (process := os.getpid()) not in self._stores:
            self._stores[process] = zarr.storage.ZipStore(self.path, mode="r")
        return zarr.open_array(store=self._stores[process], path=name, mode="r")

    def __reduce__(self) -> tuple[object, ...]:
        return _ZipArchive, (self.path,)


_zip_archives: weakref.WeakValueDictionary[str, _ZipArchive] = weakref.WeakValueDictionary()


@stored_as("ZarrArray")
class ZarrArray(DiskArray):
    """A ``zarr.Array``. One call reads all the rows, so each chunk is decoded once."""

    def __getitem__(self, index: object) -> object:
        return np.asarray(self._opened()[index])[()]  # zarr gives a number as an array of rank 0

    def read(self, rows: Indices) -> NDArray[np.generic]:
        return np.asarray(self._opened().oindex[rows])


@stored_as("ZippedZarrArray")
class ZippedZarrArray(ZarrArray):
    """A ``zarr.Array`` in a ``ZipStore``."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        path = os.path.realpath(array.store.path)
        self._archive = _zip_archives.setdefault(path, _ZipArchive(path))
        self._name = array.path
        self._process: int | None = os.getpid()

    def _opened(self) -> Any:
        if self._process != os.getpid():
            self._array, self._process = self._archive.open_array(self._name), os.getpid()
        return self._array

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_array": None, "_process": None}


@stored_as("ChannelArray")
class ChannelArray(DiskArray):
    """Columns of one length that pass for a matrix, without being copied into one."""

    def __init__(self, columns: Sequence[Any]) -> None:
        self.columns = tuple(columns)
        self.shape, self.ndim = (len(columns[0]), len(columns)), 2
        self.dtype = np.result_type(*(column.dtype for column in columns))

    def read(self, rows: Indices) -> NDArray[np.generic]:
        return np.stack([read_rows(column, rows) for column in self.columns], 1)

    def __reduce__(self) -> tuple[object, ...]:
        return ChannelArray, (tuple(map(memmap.for_pickling, self.columns)),)


def read_rows(array: Any, rows: Indices) -> NDArray[np.generic]:
    """Returns rows of an array on disk or in memory. They must be ascending and distinct."""
    return array.read(rows) if isinstance(array, DiskArray) else np.asarray(array[rows])


def wrap_if_on_disk(array: Any) -> Any:
    """Returns a `DiskArray` for an array that is not in memory. Anything else passes through."""
    if is_from(array, "h5py", "Dataset"):
        return Hdf5Array(array)
    if is_from(array, "zarr", "Array"):
        is_zipped = is_from(array.store, "zarr.storage", "ZipStore")
        return ZippedZarrArray(array) if is_zipped else ZarrArray(array)
    kind = type(array)
    if any(hasattr(kind, sign) for sign in _IN_MEMORY) or not hasattr(kind, "__array__"):
        return array
    is_sliceable = hasattr(array, "shape") and hasattr(kind, "__getitem__")
    is_typed = isinstance(getattr(array, "dtype", None), np.dtype)
    return DiskArray(array) if is_sliceable and is_typed else array
