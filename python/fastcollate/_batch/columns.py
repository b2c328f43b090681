"""A column is one field of every sample.

It is a list of the values, or a `NativeColumn`: rows that are in a buffer already, or a selection
from arrays of which nothing has been copied yet. A native column is a sequence of the same values,
so that any code can read it, and the engine can also copy it with no Python for each row.
"""

import abc
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._compat import modes
from .._memory import placement
from .layout import FieldLayout, copy_with_strides

Column = Sequence[Any]
Indices = NDArray[np.int64]
Array = torch.Tensor | NDArray[Any]


class NativeColumn(Sequence[Any]):
    @abc.abstractmethod
    def sources(self) -> _core.Sources | None:
        """For the engine to copy from. None if it cannot read these values."""

    @abc.abstractmethod
    def stacked(self, target: _core.Target) -> torch.Tensor | None:
        """Returns the values stacked as they are, or None if the engine cannot do that.

        Channels-last values keep that format if the target says so.
        """

    def for_user(self) -> Column:
        """The values for code that may keep them or write to them."""
        return self

    def specimen(self) -> Any:
        """A value with the type and rank of the first, which may be cheaper to make."""
        return self[0]

    def again(self) -> "NativeColumn":
        """For another field. The values that it makes are its own."""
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
        """Writable: a tensor for a tensor, and otherwise an ndarray."""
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


class Selection(NativeColumn):
    """Value i is ``arrays[parts[i]][indices[i]]``, or without `parts` from the only array.

    With `copies`, the user gets writable copies of the rows, and not views of the arrays.
    """

    def __init__(
        self, arrays: tuple[Array, ...], parts: Indices | None, indices: Indices, copies: bool
    ) -> None:
        self._copies = copies
        self._arrays, self._parts, self._indices = arrays, parts, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, row: Any) -> Any:
        array = self._arrays[0 if self._parts is None else self._parts[row]]
        return array[int(self._indices[row])]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))  # lets an array's IndexError through

    def _is_plain(self) -> bool:
        """Whether all the arrays index in one of the two ways that the engine does."""
        if self._parts is None:
            return type(self._arrays[0]) in (torch.Tensor, np.ndarray, np.memmap)
        kinds = set(map(type, self._arrays))
        return kinds == {torch.Tensor} or kinds <= {np.ndarray, np.memmap}

    def sources(self) -> _core.Sources | None:
        if not self._is_plain():
            return None
        return _core.select_rows(self._arrays, self._parts, self._indices)

    def stacked(self, target: _core.Target) -> torch.Tensor | None:
        if not self._is_plain():
            return None
        return _core.gather_rows(self._arrays, self._parts, self._indices, target)

    def for_user(self) -> Column:
        copies = self._copies and not modes.torch_is_watching()
        if not copies or (rows := self.stacked(placement.choose(pin_memory=False))) is None:
            return self
        if isinstance(self._arrays[0], torch.Tensor):  # autograd refuses writes to unbind's views
            return [rows[row] for row in range(len(self))]
        return list(rows.numpy())
