"""Pickles a dataset once for all spawned workers, with what a notebook has defined.

multiprocessing pickles a worker's arguments anew for each, and waits while that worker imports
torch and reads them. Here the bytes lie in an anonymous file, so a start only passes a
descriptor.
"""

import copyreg
import ctypes
import gc
import io
import mmap
import os
import pickle
import sys
import tempfile
import types
import weakref
from multiprocessing import reduction
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any

import cloudpickle
import numpy as np
import torch

from . import memmap, tensors, unsharing

# Torch gives each storage a descriptor, and forkserver can pass 252. Later ones go into the file.
_MOST_STORAGES = 128
_ALIGNMENT = 64

# The consumer's classes that have gone to workers by value, by their ids.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_opening: list[object] = []  # in a worker: the attachments and, last, the file's memory


def is_handle(value: object) -> bool:
    """Returns whether only multiprocessing can pickle the value, as with a lock or a queue."""
    kind = type(value)
    if kind in copyreg.dispatch_table:
        return False
    if kind in ForkingPickler(io.BytesIO()).dispatch_table:
        return kind.__module__ not in ("builtins", "functools")
    return any(str(base.__module__).startswith("multiprocessing.") for base in kind.__mro__)


def _comes_with_main(value: type | types.FunctionType) -> bool:
    """Returns whether a worker gets the value by importing the main script, as torch's do."""
    found: Any = sys.modules["__main__"]
    name = getattr(found.__spec__, "name", None)
    if name.endswith("__main__") if name else not hasattr(found, "__file__"):
        return False
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _attachment(number: int) -> object:
    return _opening[number]


def _storage_in_file(offset: int, nbytes: int) -> torch.UntypedStorage:
    data = torch.frombuffer(_opening[-1], dtype=torch.uint8, count=nbytes, offset=offset)
    return data.untyped_storage()


def _original(number: int) -> type:
    return _classes[number]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, output: IO[bytes], file: IO[bytes]) -> None:
        super().__init__(output, pickle.HIGHEST_PROTOCOL)
        self._file, self._views = file, memmap.PrivateViews()
        self.attachments: list[object] = []
        self.classes: dict[int, type] = {}
        self._handles: dict[type, bool] = {}
        self._copies = unsharing.current.get()

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, (type, types.FunctionType)):
            if _comes_with_main(value):
                return NotImplemented
            reduced = super().reducer_override(value)
            by_value = reduced is not NotImplemented and value.__module__ != "builtins"
            if by_value and isinstance(value, type):
                self.classes[id(value)] = _classes[id(value)] = value
            return reduced
        kind = type(value)
        if kind in (np.memmap, np.ndarray):
            return self._views.reduce(value)
        if kind is torch.Tensor and tensors.is_plain(value):
            return tensors.by_storage(value)
        if kind is torch.UntypedStorage and self._goes_in_file(value):
            return self._write(value)
        if kind not in self._handles:
            self._handles[kind] = is_handle(value)
        if not self._handles[kind]:
            return NotImplemented
        if self._copies is not None and (value := self._copies.of(value)) is NotImplemented:
            return NotImplemented
        self.attachments.append(value)
        return _attachment, (len(self.attachments) - 1,)

    def _goes_in_file(self, storage: torch.UntypedStorage) -> bool:
        if not storage.nbytes() or storage.device.type != "cpu":
            return False
        if self._copies is not None:
            self._copies.check_room(self._file.tell() + storage.nbytes())
            return True
        return len(self.attachments) >= _MOST_STORAGES and not storage.is_shared()

    def _write(self, storage: torch.UntypedStorage) -> object:
        offset = self._file.seek(-self._file.tell() % _ALIGNMENT, os.SEEK_CUR)
        self._file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        return _storage_in_file, (offset, storage.nbytes())


class PickledDataset:
    """Unpickles, in a worker that is being started, as its contents."""

    def __init__(self, contents: object) -> None:
        if hasattr(os, "memfd_create"):
            self._file: IO[bytes] = open(os.memfd_create("fastcollate-dataset"), "w+b")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        token = memmap.for_workers.set(True)
        try:
            pickler = _Pickler(output := io.BytesIO(), self._file)
            pickler.dump((contents, pickler.classes))  # the second fills while the first is pickled
            self._start = self._file.tell()
            self._file.write(output.getbuffer())
            self._file.flush()
        except BaseException as error:
            self.close()
            if isinstance(error, Exception) and unsharing.current.get() is not None:
                raise unsharing.refusal(error) from None
            raise
        finally:
            memmap.for_workers.reset(token)
        self._attachments = pickler.attachments

    def close(self) -> None:
        self._file.close()

    def __reduce__(self) -> tuple[object, ...]:
        if sys.platform == "win32":
            descriptor: object = _DupHandle(self._file.fileno())
        else:
            descriptor = reduction.DupFd(self._file.fileno())
        return _open, (descriptor, self._start, self._attachments)


if sys.platform == "win32":
    import msvcrt
    from multiprocessing.context import get_spawning_popen

    class _DupHandle:
        """Gives a descriptor to the process that is being started, as ``DupFd`` does."""

        def __init__(self, descriptor: int) -> None:
            handle = msvcrt.get_osfhandle(descriptor)
            self._handle = get_spawning_popen().duplicate_for_child(handle)

        def detach(self) -> int:
            return msvcrt.open_osfhandle(self._handle, os.O_RDONLY)


def _open(descriptor: Any, start: int, attachments: list[object]) -> object:
    with open(descriptor.detach(), "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # shared until written to
    _opening[:] = *attachments, data
    gc.disable()  # it would search millions of new objects again and again, and find nothing
    try:
        contents, classes = pickle.loads(memoryview(data)[start:])
    finally:
        gc.enable()
        _opening.clear()
    if classes:
        _send_back_as_originals(classes)
    return contents


def _send_back_as_originals(classes: dict[int, type]) -> None:
    """Makes classes that came by value pickle as the consumer's own, in batches and errors."""
    numbers = {id(kind): number for number, kind in classes.items()}

    def reducer_override(_: object, value: object) -> Any:
        number = numbers.get(id(value))
        if number is None or classes[number] is not value:
            return NotImplemented
        return _original, (number,)

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]
