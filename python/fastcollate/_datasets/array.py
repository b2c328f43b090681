"""`ArrayDataset`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._collate.field import type_name
from .._errors import ArgumentError, ArgumentTypeError
from .._ipc import memmap
from . import indices as index_tools
from .base import InPlaceDataset
from .wrappers import Arrays


def _each(arrays: Arrays, function: Callable[[Any], Any]) -> Any:
    if isinstance(arrays, tuple):
        return tuple(map(function, arrays))
    return {name: function(array) for name, array in arrays.items()}


class ArrayDataset(InPlaceDataset):
    """A ``TensorDataset`` for tensors, ndarrays and memmaps, with no Python for each sample.

    With `Stack`, `Pad` or `Concat`, the rows go from the arrays to the converted batch in one pass.
    A collate function of your own gets copies of the rows.

    A memmap, or a view of one, pickles as the place where its file is at that moment, so spawned
    workers map the file and get no copy. If the file has been deleted or replaced, the contents are
    pickled. Sliding windows and other overlapping views pickle as the memory beneath them.

    Args:
        *arrays: Arrays of one length. Each sample is then a tuple.
        **named_arrays: The same by name, in place of `arrays`. Each sample is then a dict.

    Examples:
        >>> data = ArrayDataset(x=np.arange(5.0), y=torch.arange(5) * 10)
        >>> data[[4, 0]]
        {'x': tensor([4., 0.], dtype=torch.float64), 'y': tensor([40,  0])}
    """

    def __init__(self, /, *arrays: Any, **named_arrays: Any) -> None:
        if bool(arrays) == bool(named_arrays):
            raise ArgumentTypeError("expected one or more arrays, either all named or none of them")
        labelled: dict[Any, Any] = dict(enumerate(arrays)) | named_arrays
        for key, array in labelled.items():
            if not isinstance(array, (torch.Tensor, np.ndarray)):
                got = type_name(array)
                raise ArgumentTypeError(
                    f"array {key!r}: expected a tensor or an ndarray, got {got}"
                )
            if array.ndim == 0:
                raise ArgumentError(f"array {key!r}: expected a row for each sample, got a scalar")
        lengths = {key: len(array) for key, array in labelled.items()}
        if len(set(lengths.values())) > 1:
            raise ArgumentError(f"expected arrays of one length, got the lengths {lengths}")
        self.arrays: Arrays = named_arrays or arrays

    def __len__(self) -> int:
        arrays = self.arrays
        first = arrays[0] if isinstance(arrays, tuple) else next(iter(arrays.values()))
        return int(first.shape[0])

    @property
    def _gathered_arrays(self) -> Arrays:
        return self.arrays

    def _sample(self, index: object) -> Any:
        row = index_tools.one(index, len(self))
        return _each(self.arrays, lambda array: array[row])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"arrays": _each(self.arrays, memmap.for_pickling)}

    def __copy__(self) -> "ArrayDataset":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate
