"""Pickles single items and samples in a worker, at once and with a known size.

Torch gives each tensor that it sends a shared-memory file and a descriptor. Here small arrays go by
value, and each large one in a recycled slab of its own, so that keeping it keeps nothing else.
"""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._memory import placement
from . import tensors

_HANDLE_WEIGHT = 16 << 10  # what a descriptor counts for, so that few are on their way at once


class _WithSlabs(NamedTuple):
    data: bytes
    parts: list[torch.Tensor | slice]  # for each array apart: its slab, or its place in `common`
    common: torch.Tensor  # whose arrays are copied out on arrival


PackedValue = bytes | _WithSlabs


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, least_apart: int, apart: list[memoryview]) -> None:
        def keeps_inline(buffer: pickle.PickleBuffer) -> bool:
            if (memory := buffer.raw()).nbytes < least_apart:
                return True
            apart.append(memory)
            return False

        super().__init__(file, 5, buffer_callback=keeps_inline)
        stock = ForkingPickler(file)
        self.dispatch_table = stock.dispatch_table
        self._stock_override = getattr(stock, "reducer_override", None)
        self.spares_batches = False
        self.weight = 0  # of what the pickle only refers to

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            if self._goes_by_value(value):
                return tensors.by_value(value)
            self.weight += max(value.numel() * value.element_size(), _HANDLE_WEIGHT)
            if tensors.is_plain(value):
                return tensors.by_storage(value)
        elif type(value) is np.ndarray and not value.flags.writeable:
            return value.copy(order="K").__reduce_ex__(5)  # which arrives writable, as with torch
        return self._stock_override(value) if self._stock_override else NotImplemented

    def _goes_by_value(self, tensor: torch.Tensor) -> bool:
        if not tensors.is_plain(tensor) or not tensor.numel():
            return False
        return not (self.spares_batches and _core.owns(tensor))


class Packer:
    """Pickles values for one thread of a worker.

    Args:
        least_apart: Arrays of this many bytes go by way of a slab.
        spares_batches: Tensors that a collate function made travel as usual, with no copy.
    """

    def __init__(self, least_apart: int, *, spares_batches: bool) -> None:
        self._file = io.BytesIO()
        self._apart: list[memoryview] = []
        self._pickler = _Pickler(self._file, least_apart, self._apart)
        self._pickler.spares_batches = spares_batches

    def pack(self, value: object) -> tuple[PackedValue, int]:
        """Returns a message, which must be unpacked exactly once, and its rough size in bytes."""
        pickler, file = self._pickler, self._file
        try:
            pickler.dump(value)
            data = file.getvalue()
            weight = len(data) + pickler.weight
            if not self._apart:
                return data, weight
            return _with_slabs(data, self._apart), weight + sum(map(len, self._apart))
        finally:
            pickler.clear_memo()
            pickler.weight = 0
            file.seek(0)
            file.truncate()
            self._apart.clear()


def _with_slabs(data: bytes, buffers: list[memoryview]) -> _WithSlabs:
    # Never pinned on arrival: torch would not track copies from the arrays that are made of them.
    target = placement.choose(pin_memory=False)
    arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    parts: list[torch.Tensor | slice] = []
    small, end = [np.empty(0, np.uint8)], 0
    for array in arrays:
        if len(array) >= _core.SMALL_BYTES:
            parts.append(_core.copy_array(array, target))
        else:
            small.append(array)
            parts.append(slice(end, end := end + len(array)))
    sources = _core.read_sources(tuple(small))
    assert sources is not None
    return _WithSlabs(data, parts, sources.concat(target, torch.uint8, (0,), 0))


def unpack(packed: PackedValue) -> Any:
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    common = packed.common.numpy()
    buffers = (common[p].copy() if isinstance(p, slice) else p.numpy() for p in packed.parts)
    return pickle.loads(packed.data, buffers=buffers)
