"""Selections from a table's chunks or a dataset's series, whose values may differ in length."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._compat import modes
from .._memory import settings
from .._pickling import stored_as
from .columns import Indices, NativeColumn, ValueColumn


@stored_as("ValueForm")
class Form(enum.Enum):
    """What a sample has as a value."""

    NUMPY = enum.auto()  # an ndarray, or a NumPy scalar
    TENSOR = enum.auto()
    PYTHON = enum.auto()  # a list, or a number


class ValueType(NamedTuple):
    """How stored numbers appear in the samples."""

    form: Form
    dtype: torch.dtype  # to which they are cast. For Python's numbers: bool, int64 or float64
    rank: int
    checks_range: bool = False  # whether a rule's cast must not wrap around

    def of(self, tensor: torch.Tensor) -> list[Any]:
        """The values that are the tensor's rows."""
        if self.form is Form.PYTHON:
            return tensor.tolist()
        if self.form is Form.NUMPY:
            return list(tensor.numpy())
        return [tensor[row] for row in range(len(tensor))]  # autograd refuses writes to unbind's


@functools.lru_cache(256)
def _specimen(kind: ValueType) -> Any:
    with modes.unwatched():
        return kind.of(torch.zeros((1,) * (kind.rank + 1), dtype=kind.dtype, device="cpu"))[0]


def scratch() -> _core.Target:
    """For an array that is only a step on the way to a batch."""
    return _core.Target(settings.share().threads)


def as_array(sources: _core.Sources) -> NDArray[Any]:
    """Numbers that were picked, copied."""
    return sources.stack(scratch(), sources.dtype, (), None).numpy()


def rows_of(array: torch.Tensor | NDArray[Any]) -> _core.Sources:
    rows = _core.select_rows((array,), None, np.arange(len(array), dtype=np.int64))
    assert rows is not None
    return rows


def runs_of(array: torch.Tensor | NDArray[Any], lengths: Indices) -> _core.Sources:
    """The array cut into consecutive pieces."""
    storage = _core.read_storage((array,))
    assert storage is not None
    return storage.runs(None, lengths.cumsum() - lengths, lengths, 1)


def lengths_of(sources: _core.Sources, dim: int = 0) -> Indices:
    """Each item's size in that dimension."""
    sizes = sources.shapes()[:, dim]
    return sizes if len(sizes) > 1 else sizes.repeat(len(sources))


class TypedColumn(NativeColumn):
    """Its values are made, all at once, only if some code asks for one."""

    def __init__(self, kind: ValueType, count: int) -> None:
        self.kind, self._count = kind, count
        self._values: list[Any] | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: Any) -> Any:
        return self.for_user()[row]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.for_user())

    def specimen(self) -> Any:
        return _specimen(self.kind)

    def stored(self) -> _core.Sources:
        """The numbers before any cast to the values' dtype."""
        raise NotImplementedError

    def sources(self) -> _core.Sources | None:
        stored, dtype = self.stored(), self.kind.dtype
        if stored.dtype.itemsize > dtype.itemsize:  # so a rule's cast must come after this one
            return rows_of(self._flat()) if self._is_even() else self._runs(self._flat())
        if self.holds_lists and not stored.shapes().all(axis=1).any():
            return None  # lists with no number in them have no dtype
        return stored

    @property
    def holds_lists(self) -> bool:
        return self.kind.form is Form.PYTHON and self.kind.rank > 0

    @property
    def are_numbers(self) -> bool:
        """As opposed to arrays, which a rule casts as torch would."""
        return self.kind.form is Form.PYTHON or (self.kind.form, self.kind.rank) == (Form.NUMPY, 0)

    def extremes(self) -> list[tuple[int, float]]:
        """The least and the greatest number, each after its row."""
        flat = self._flat()
        numbers = (flat.float() if flat.dtype is torch.bfloat16 else flat).numpy().ravel()
        if not len(numbers) or numbers.dtype.kind == "c":
            return []
        ends = np.broadcast_to(self.stored().shapes().prod(axis=1), len(self)).cumsum()
        places = numbers.argmin(), numbers.argmax()
        return [(int(ends.searchsorted(at, "right")), numbers[at].item()) for at in places]

    def stacked(self, target: _core.Target) -> torch.Tensor | None:
        if self.holds_lists:  # which `stack` transposes
            return None
        if self.kind.rank > 3:  # the samples are contiguous copies, whatever the stored strides
            target = target.with_channels_last(False)
        return self.stored().stack_unless_ragged(target, self.kind.dtype)

    def _is_even(self) -> bool:
        return len(self.stored().shapes()) == 1

    def _runs(self, flat: torch.Tensor) -> _core.Sources:
        return runs_of(flat, lengths_of(self.stored()))

    def _flat(self) -> torch.Tensor:
        stored, order = self.stored(), range(self.kind.rank)
        if self._is_even():
            return stored.stack(scratch(), self.kind.dtype, order, None)
        return stored.concat(scratch(), self.kind.dtype, order, 0)

    def for_user(self) -> list[Any]:
        if self._values is None:
            with modes.unwatched():
                self._values = self.kind.of(self._flat()) if self._is_even() else self._pieces()
        return self._values

    def _pieces(self) -> list[Any]:
        flat: Any = self._flat()
        if self.kind.form is not Form.TENSOR:
            flat = flat.tolist() if self.kind.form is Form.PYTHON else flat.numpy()
        ends = lengths_of(self.stored()).cumsum().tolist()
        return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class Picked(TypedColumn):
    """Values that lie in a `_core.Storage`. Only their first dimension may be ragged."""

    def __init__(self, kind: ValueType, stored: _core.Sources) -> None:
        self.kind, self._count, self._values, self._stored = kind, len(stored), None, stored

    def stored(self) -> _core.Sources:
        return self._stored


class Assembled(TypedColumn):
    """Values that are each made of several picks. `assemble` stacks them."""

    def __init__(
        self, kind: ValueType, count: int, assemble: Callable[[_core.Target], torch.Tensor]
    ) -> None:
        super().__init__(kind, count)
        self._assemble = assemble
        self._stored: _core.Sources | None = None

    def stored(self) -> _core.Sources:
        if self._stored is None:
            self._stored = rows_of(self._assemble(scratch()))
        return self._stored

    def stacked(self, target: _core.Target) -> torch.Tensor:
        return self._assemble(target)


def merged(columns: Sequence[NativeColumn], order: Indices) -> NativeColumn:
    """Value i is the one at order[i] of all the columns' values, put end to end."""
    typed = [column for column in columns if isinstance(column, TypedColumn)]
    if len(typed) == len(columns) and len({column.kind for column in typed}) == 1:
        stored = _core.merge_sources([column.stored() for column in typed], order)
        if stored is not None:
            return Picked(typed[0].kind, stored)
    values = [value for column in columns for value in column.for_user()]
    return ValueColumn([values[position] for position in order.tolist()])
