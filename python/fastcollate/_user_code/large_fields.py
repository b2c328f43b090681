"""Copies the large arrays of a sample to their rows at once, while they are in the cache.

That is right only if nothing else can reach an array's memory. Otherwise it might change before
torch would have stacked it, as when a dataset refills one array. A weak reference counts too,
since torch keeps every sample alive until the batch is complete.
"""

import sys
import weakref
from typing import Any

import numpy as np
import torch

from .. import _tree
from .._batch.buffer import BatchBuffer
from .._batch.layout import infer_layout
from .._batch.skeleton import IN_COLUMN
from .._collate.request import BatchRequest
from .._compat.tensors import base_of
from .._readers.early_copy import LEAST_FIELD_BYTES, LEAST_ROW_BYTES
from .._tree import Path


def _references(box: list[Any]) -> int:
    return sys.getrefcount(box[0]) + weakref.getweakrefcount(box[0])


_ALONE = _references([object()])


def _is_only_in(box: list[Any], others: int = 0) -> bool:
    """Returns whether the box and so many others have the only ways to an ndarray's memory."""
    while type(box[0]) is np.ndarray and _references(box) == _ALONE + others:
        if box[0].base is None:
            return bool(box[0].flags.owndata)
        box, others = [box[0].base], 1  # Its view refers to it too.
    return False


class LargeFields:
    """The rows of one batch's large fields. The first sample shows which those are."""

    def __init__(self, sample: object, paths: set[Path], count: int, request: BatchRequest) -> None:
        layout = infer_layout([sample], max(LEAST_ROW_BYTES, LEAST_FIELD_BYTES // count))
        layout = {path: field for path, field in layout.items() if path in paths}
        if request.shows_values:
            layout = {}
        layout = layout and request.stacked_fields(layout, sample)
        self.buffer = BatchBuffer.allocate(layout, count, request.target())
        self.paths = set(self.buffer.fields)  # those whose arrays have been the samples' own so far

    def take(self, row: int, box: list[object], paths: set[Path], borrowed: dict[int, Any]) -> None:
        """Puts `IN_COLUMN` in place of the arrays that have gone to their rows.

        Args:
            box: It has the only reference to the sample.
            paths: Those that lead only through containers which nothing else has seen.
            borrowed: The ndarrays whose memory tensors have borrowed, by address.
        """
        for path in self.paths & paths:
            field, array = self.buffer.fields[path], [_tree.find(box[0], path)]
            if type(array[0]) is not field.layout.kind or field.write(row, array[0]) is None:
                continue
            box[0] = _tree.replace(box[0], {path: IN_COLUMN})
            if (kept := _unless_alone(array, borrowed)) is not None:
                box[0] = _tree.replace(box[0], {path: kept})
                self.paths.remove(path)


def _unless_alone(box: list[Any], borrowed: dict[int, Any]) -> object:
    """Returns None if nothing but the box can reach the array's memory, and else such an array."""
    if not isinstance(box[0], torch.Tensor):
        return None if _is_only_in(box) else box[0]
    if any(map(weakref.getweakrefcount, (box[0], base_of(box[0]), box[0].untyped_storage()))):
        return box[0]
    memory = weakref.ref(box[0].untyped_storage())
    is_own, address = box[0].untyped_storage().resizable(), box[0].untyped_storage().data_ptr()
    # A storage that has borrowed an array's memory holds a reference to that array.
    if not (is_own or _is_only_in([borrowed.pop(address, None)], others=1)):
        return box[0]
    tensor, dtype = weakref.ref(box[0]), box[0].dtype
    place = box[0].storage_offset(), box[0].shape, box[0].stride()
    box.clear()
    if (storage := memory()) is None:
        return None
    return torch.empty(0, dtype=dtype).set_(storage, *place) if tensor() is None else tensor()
