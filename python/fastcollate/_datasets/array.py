"""`ArrayDataset`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _tree
from .._batch.columns import Indices, NativeColumn
from .._batch.selection import select_rows
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.field import type_name
from .._errors import ArgumentError, ArgumentTypeError
from .._ipc import memmap
from .._readers import indices as index_tools
from .._readers.columns import ArrayReader, ColumnReader, SampleOfArrays
from .._readers.protocol import Reader
from .base import InPlaceDataset
from .disk_arrays import DiskArray, wrap_if_on_disk


def _each(arrays: SampleOfArrays, function: Callable[[Any], Any]) -> Any:
    if isinstance(arrays, tuple):
        return tuple(map(function, arrays))
    return {name: function(array) for name, array in arrays.items()}


def _labelled(arrays: SampleOfArrays) -> dict[Any, Any]:
    """Returns the arrays by their names, or by their positions."""
    return dict(enumerate(arrays)) if isinstance(arrays, tuple) else arrays


class ArrayDataset(InPlaceDataset):
    """A ``TensorDataset`` for tensors, ndarrays, memmaps and the arrays of h5py and zarr.

    With `Stack`, `Pad` or `Concat`, the rows go from the arrays to the converted batch in one pass,
    with no Python for each sample. A collate function of your own gets copies of the rows.

    A memmap, or a view of one, pickles as the place where its file is at that moment, so spawned
    workers map the file and get no copy. If the file has been deleted or replaced, the contents are
    pickled. Sliding windows and other overlapping views pickle as the memory beneath them.

    From an h5py or zarr array, only each batch's rows are read. An h5py array pickles as the path
    of its file, which must stay open.

    Args:
        *arrays: Arrays of one length. Each sample is then a tuple.
        **named_arrays: The same by name, in place of `arrays`. Each sample is then a dict.

    Examples:
        >>> data = ArrayDataset(x=np.arange(5.0), y=torch.arange(5) * 10)
        >>> data[[4, 0]]
        {'x': tensor([4., 0.], dtype=torch.float64), 'y': tensor([40,  0])}
    """

    _reads_from_disk = False

    def __init__(self, /, *arrays: Any, **named_arrays: Any) -> None:
        if bool(arrays) == bool(named_arrays):
            raise ArgumentTypeError("expected one or more arrays, either all named or none of them")
        self.arrays: SampleOfArrays = _each(named_arrays or arrays, wrap_if_on_disk)
        labelled = _labelled(self.arrays)
        for key, array in labelled.items():
            if not isinstance(array, (torch.Tensor, np.ndarray, DiskArray)):
                raise ArgumentTypeError(
                    f"array {key!r}: expected a tensor or an ndarray, got {type_name(array)}. "
                    "An array of h5py or zarr would do too."
                )
            if array.ndim == 0:
                raise ArgumentError(f"array {key!r}: expected a row for each sample, got a scalar")
        lengths = {key: len(array) for key, array in labelled.items()}
        if len(set(lengths.values())) > 1:
            raise ArgumentError(f"expected arrays of one length, got the lengths {lengths}")
        self._reads_from_disk = any(isinstance(each, DiskArray) for each in labelled.values())

    def __len__(self) -> int:
        arrays = self.arrays
        first = arrays[0] if isinstance(arrays, tuple) else next(iter(arrays.values()))
        return int(first.shape[0])

    def _reader(self) -> Reader:
        if self._reads_from_disk:
            return ColumnReader(self, self._select_from_disk)
        return ArrayReader(self.arrays, copies=True)

    def _select_from_disk(self, indices: Indices) -> BatchSkeleton:
        rows, order = np.unique(indices, return_inverse=True)
        columns: dict[_tree.Path, NativeColumn] = {
            (key,): select_rows((array.read(rows),), None, order, copies=True)
            if isinstance(array, DiskArray)
            else select_rows((array,), None, indices, copies=True)
            for key, array in _labelled(self.arrays).items()
        }
        return BatchSkeleton([_each(self.arrays, lambda _: IN_COLUMN)], columns, len(indices))

    def _sample(self, index: object) -> Any:
        row = index_tools.one(index, len(self))
        return _each(self.arrays, lambda array: array[row])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"arrays": _each(self.arrays, memmap.for_pickling)}

    __copy__ = memmap.shallow_copy
