"""`Selection`, the column of rows that have yet to be gathered from arrays or from a table."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._compat import modes
from .._memory import fallbacks, placement, settings
from .._pickling import stored_as
from .columns import Array, Indices, NativeColumn, ValueColumn


@stored_as("ValueForm")
class Form(enum.Enum):
    """What a sample has as a value."""

    NUMPY = enum.auto()  # an ndarray, or a NumPy scalar
    TENSOR = enum.auto()
    PYTHON = enum.auto()  # a list, or a number

    __hash__ = object.__hash__  # Enum's own runs Python, and each batch looks its forms up.


class ValueType(NamedTuple):
    """How stored numbers appear in the samples."""

    form: Form
    dtype: torch.dtype  # to which they are cast. For Python's numbers: bool, int64 or float64
    rank: int
    checks_range: bool = False  # whether a rule's cast must not wrap around
    keeps_format: bool = False  # whether rows that are stored channels-last stay so

    def of(self, tensor: torch.Tensor) -> list[Any]:
        """Returns the tensor's rows as values of this type."""
        if self.form is Form.PYTHON:
            return tensor.tolist()
        if self.form is Form.NUMPY:
            return list(tensor.numpy())
        return [tensor[row] for row in range(len(tensor))]  # autograd refuses writes to unbind's


@functools.lru_cache(256)
def _specimen(kind: ValueType) -> object:
    with modes.unwatched():
        return kind.of(torch.zeros((1,) * (kind.rank + 1), dtype=kind.dtype, device="cpu"))[0]


def scratch() -> _core.Target:
    """Returns the target for an array that is only a step on the way to a batch."""
    return _core.Target(settings.share().threads)


def as_array(sources: _core.Sources) -> NDArray[Any]:
    """Returns the selected numbers in a new array."""
    return sources.stack(scratch(), sources.dtype, (), None).numpy()


def rows_of(array: Array) -> _core.Sources:
    """Returns all the rows of an array that the engine can read."""
    rows = _core.select_rows((array,), None, np.arange(len(array), dtype=np.int64))
    assert rows is not None
    return rows


def runs_of(array: Array, lengths: Indices) -> _core.Sources:
    """Returns the array, cut into consecutive pieces."""
    storage = _core.read_storage((array,))
    assert storage is not None
    return storage.runs(None, lengths.cumsum() - lengths, lengths, 1)


class Selection(NativeColumn):
    """Rows of which nothing has been copied yet. Only their first dimension may be ragged.

    The samples' values are made, all at once, only if some code asks for one.

    Args:
        kind: How the samples have the numbers.
        stored: The numbers, before any cast to the dtype of `kind`.
        views: Makes the values, if the samples have views of the stored rows and not copies.
    """

    _values: list[Any] | None = None

    def __init__(
        self, kind: ValueType, stored: _core.Sources, views: Callable[[], list[Array]] | None = None
    ) -> None:
        self.kind, self.stored, self.views = kind, stored, views

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, row: Any) -> Any:
        return self.for_user()[row]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.for_user())

    def specimen(self) -> object:
        return _specimen(self.kind)

    def sources(self) -> _core.Sources | None:
        stored, dtype = self.stored, self.kind.dtype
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
        """Whether the values are numbers, and not arrays, which a rule casts as torch would."""
        return self.kind.form is Form.PYTHON or (self.kind.form, self.kind.rank) == (Form.NUMPY, 0)

    def extremes(self) -> list[tuple[int, float]]:
        """Returns the least and the greatest number, each after its row."""
        flat = self._flat()
        numbers = (flat.float() if flat.dtype is torch.bfloat16 else flat).numpy().ravel()
        if not len(numbers) or numbers.dtype.kind == "c":
            return []
        ends = np.broadcast_to(self.stored.shapes().prod(axis=1), len(self)).cumsum()
        places = numbers.argmin(), numbers.argmax()
        return [(int(ends.searchsorted(at, "right")), numbers[at].item()) for at in places]

    def stacked(self, target: _core.Target) -> torch.Tensor | None:
        form, dtype, rank, _, keeps_format = self.kind
        if rank and form is Form.PYTHON:  # `stack` transposes lists.
            return None
        if rank > 3 and not keeps_format:
            target = target.with_channels_last(False)
        return self.stored.stack_unless_ragged(target, dtype)

    def _is_even(self) -> bool:
        return len(self.stored.shapes()) == 1

    def _runs(self, flat: torch.Tensor) -> _core.Sources:
        return runs_of(flat, self.stored.lengths(0))

    def _flat(self) -> torch.Tensor:
        stored, order = self.stored, range(self.kind.rank)
        if self._is_even():
            return stored.stack(scratch(), self.kind.dtype, order, None)
        return stored.concat(scratch(), self.kind.dtype, order, 0)

    def for_user(self) -> list[Any]:
        if self._values is None:
            with modes.unwatched():
                self._values = self.views() if self.views else self._copies()
        return self._values

    def _copies(self) -> list[object]:
        if self._is_even():
            rows = self.stacked(placement.choose(False)) if self.kind.keeps_format else None
            return self.kind.of(self._flat() if rows is None else rows)
        flat: Any = self._flat()
        if self.kind.form is not Form.TENSOR:
            flat = flat.tolist() if self.kind.form is Form.PYTHON else flat.numpy()
        ends = self.stored.lengths(0).cumsum().tolist()
        return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class Assembled(Selection):
    """A selection whose rows are each made of several stored ones. `assemble` stacks them."""

    def __init__(
        self, kind: ValueType, count: int, assemble: Callable[[_core.Target], torch.Tensor]
    ) -> None:
        self.kind, self.views, self._count, self._assemble = kind, None, count, assemble

    def __len__(self) -> int:
        return self._count

    @functools.cached_property
    def stored(self) -> _core.Sources:  # type: ignore[override]
        return rows_of(self._assemble(scratch()))

    def stacked(self, target: _core.Target) -> torch.Tensor:
        return self._assemble(target)


_ARRAY_FORMS = {torch.Tensor: Form.TENSOR, np.ndarray: Form.NUMPY, np.memmap: Form.NUMPY}
_row_type = functools.cache(functools.partial(ValueType, keeps_format=True))


def _views(arrays: tuple[Array, ...], parts: Indices | None, indices: Indices) -> list[Array]:
    numbers = [0] * len(indices) if parts is None else parts.tolist()
    return [arrays[part][row] for part, row in zip(numbers, indices.tolist(), strict=True)]


def select_rows(
    arrays: tuple[Array, ...], parts: Indices | None, indices: Indices, copies: bool
) -> NativeColumn:
    """Returns the column of ``arrays[parts[i]][indices[i]]``. Without `parts`, there is one array.

    With `copies`, the user gets writable copies of the rows, and not views of the arrays.
    """
    if not modes.torch_is_watching():
        form = _ARRAY_FORMS.get(type(arrays[0]))
        if form and (parts is None or {_ARRAY_FORMS.get(type(each)) for each in arrays} == {form}):
            stored = _core.select_rows(arrays, parts, indices)
            if stored is not None:
                views = None if copies else functools.partial(_views, arrays, parts, indices)
                return Selection(_row_type(form, stored.dtype, arrays[0].ndim - 1), stored, views)
        fallbacks.count("array read row by row", f"rows of {type(arrays[0]).__name__}")
    return ValueColumn(_views(arrays, parts, indices))


def merged(columns: Sequence[NativeColumn], order: Indices) -> NativeColumn:
    """Returns the columns' values, put end to end and then taken in that order."""
    typed = [column for column in columns if isinstance(column, Selection) and not column.views]
    if len(typed) == len(columns) and len({column.kind for column in typed}) == 1:
        stored = _core.merge_sources([column.stored for column in typed], order)
        if stored is not None:
            return Selection(typed[0].kind, stored)
    values = [value for column in columns for value in column.for_user()]
    return ValueColumn([values[position] for position in order.tolist()])
