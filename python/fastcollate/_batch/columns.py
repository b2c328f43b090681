"""A column is one field of every sample.

It is a list of the values, or a `NativeColumn` that a reader has made: a `ValueColumn` of Python
objects, `BufferRows` that are in the batch's memory already, or a `Selection` of rows that have yet
to be gathered. A native column is a sequence of the samples' values, so that any code can read it.
"""

import abc
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .layout import FieldLayout, copy_with_strides

Column = Sequence[Any]
Indices = NDArray[np.int64]
Array = torch.Tensor | NDArray[Any]


class NativeColumn(Sequence[Any]):
    """A column that the engine may be able to copy with no Python for each row."""

    @abc.abstractmethod
    def sources(self) -> _core.Sources | None:
        """Returns what the engine copies from, or None if it cannot read these values."""

    @abc.abstractmethod
    def stacked(self, target: _core.Target) -> torch.Tensor | None:
        """Returns the values stacked as they are, or None if the engine cannot do that.

        Channels-last values keep that format if the target says so.
        """

    def for_user(self) -> Column:
        """Returns the values for code that may keep them or write to them."""
        return self

    def specimen(self) -> object:
        """Returns a value with the type and rank of the first, which may be cheaper to make."""
        return self[0]

    def for_another_field(self) -> "NativeColumn":
        """Returns a copy of the column, which makes values of its own."""
        return copy.copy(self)


class ValueColumn(NativeColumn):
    """Python objects, such as a table's strings."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row: Any) -> Any:
        return self.values[row]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def sources(self) -> None:
        return None

    def stacked(self, target: _core.Target) -> None:
        return None


class BufferRows(NativeColumn):
    """A field's rows in the tensor that becomes its batch."""

    def __init__(self, layout: FieldLayout, rows: _core.Rows, target: _core.Target) -> None:
        self.layout, self.write, self.tensor, self._target = layout, rows.write, rows.tensor, target
        self._array: NDArray[Any] | None = None
        self.read_from: list[int] = []  # the address of each array that was copied to a row

    def __len__(self) -> int:
        return len(self.tensor)

    def view(self, row: int) -> Array:
        """Returns a writable row: a tensor for a field of tensors, and otherwise an ndarray."""
        if self.layout.kind is torch.Tensor:
            return self.tensor[row]
        if self._array is None:
            self._array = self.tensor.numpy()
        return self._array[row, ...]

    def __getitem__(self, row: Any) -> Any:
        is_array = issubclass(self.layout.kind, (torch.Tensor, np.ndarray))
        return self.view(row) if is_array else self.layout.kind(self.view(row))

    def sources(self) -> _core.Sources | None:
        return _core.select_rows((self.tensor,), None, np.arange(len(self), dtype=np.int64))

    def stacked(self, target: _core.Target) -> torch.Tensor:
        if target.allocate is not None and target.allocate is not self._target.allocate:
            return copy_with_strides(self.tensor, target)
        if self._array is not None and _core.owns(self.tensor):  # which keeps NumPy's view valid
            _core.allow_growth(self.tensor)
        return self.tensor
