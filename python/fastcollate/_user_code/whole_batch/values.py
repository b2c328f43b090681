"""What a variable holds while a function is evaluated for all samples at once.

A `Varying` stands for a value of each sample. A `MadeTuple`, `MadeList` or `MadeDict` is a
container that the function has built. Anything else is the very object that every sample would see.
"""

import math
import pathlib
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _core
from ..._batch.columns import Indices
from ..._batch.selection import scratch
from ..._errors import Declined

_Result = TypeVar("_Result")
# What a sample has: a Python number, a NumPy scalar, an ndarray or a tensor. On the way into an
# array, the first two may have dimensions, and then stand for lists of such numbers.
Kind = Literal["number", "scalar", "ndarray", "tensor"]

_MOST_NUMBERS = 16_384  # in a sample that is copied before the batch is
_NAMES = "bool uint8 uint16 uint32 int8 int16 int32 int64 float16 float32 float64"
TORCH_DTYPES: dict[object, torch.dtype] = {np.dtype(n): getattr(torch, n) for n in _NAMES.split()}
NUMPY_DTYPES: dict[torch.dtype, Any] = {value: key for key, value in TORCH_DTYPES.items()}
SCALAR_TYPES: frozenset[type] = frozenset(dtype.type for dtype in NUMPY_DTYPES.values())
NDARRAY_TYPES = frozenset({np.ndarray, np.memmap})
ARRAY_TYPES = NDARRAY_TYPES | {torch.Tensor}
PATH_TYPES: frozenset[type] = frozenset({str, np.str_, type(pathlib.Path())})
_PYTHON_TYPES: set[type] = {int, float, bool, bytes, types.NoneType}
# Immutable values, whose operators run no code of the user's.
PLAIN_TYPES = SCALAR_TYPES.union(PATH_TYPES, _PYTHON_TYPES)


class Unmet(Declined):
    """An operation's conditions do not hold. The table of operations puts them into words."""

    def __init__(self) -> None:
        super().__init__("this use of a value is not evaluated for a whole batch")


class NotListed(Declined):
    """The code does something that is not on the list, whatever the data is."""


def require(condition: object) -> None:
    """Raises `Unmet` unless the condition is true."""
    if not condition:
        raise Unmet


def attempt(function: Callable[..., _Result], /, *arguments: Any, **options: Any) -> _Result:
    """Calls a library. If that raises, the original code is left to raise it."""
    try:
        return function(*arguments, **options)
    except Exception as error:
        raise Declined(f"it raises {type(error).__name__}") from None


def require_small(shape: tuple[int, ...], most: int = _MOST_NUMBERS) -> None:
    """Declines a step that copies samples of this shape, if they are better made one by one."""
    if math.prod(shape) > most:
        raise Declined("it computes with large samples, which is faster while each is in the cache")


class Varying:
    """A value of each sample."""

    __slots__ = ()

    def sample(self, row: int) -> Any:
        """Returns one sample's value, for a comparison with the library."""
        raise Unmet

    def signature(self) -> object:
        """Returns all that may decide the type of an operation's result."""
        return type(self)


class Objects(Varying):
    """The very objects that the samples would have."""

    __slots__ = ("values",)

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def sample(self, row: int) -> Any:
        return self.values[row]

    def signature(self) -> object:
        first = self.values[0]
        if type(first) in (list, tuple):
            return type(first), first and type(first[0])
        is_array = type(first) in ARRAY_TYPES
        return (type(first), first.dtype, first.shape) if is_array else type(first)


class Rows(Varying):
    """Numbers or arrays of one shape: ``base[picks]``, cast to `dtype`. Nothing is copied yet.

    Attributes:
        picks: The row of `base` for each sample. None means all rows, of an array that we own.
        casts: Whether `dtype` differs from that of `base`.
        is_scattered: Whether the samples may be laid out in another order than `base` is.
        is_read_only: Whether the samples are ndarrays that cannot be written to.
        bound: If not 0, these are int64 numbers of less than this magnitude.
    """

    __slots__ = ("base", "bound", "casts", "dtype", "is_read_only", "is_scattered", "kind", "picks")

    def __init__(
        self, kind: Kind, base: Any, picks: Indices | None, dtype: torch.dtype, bound: int = 0
    ) -> None:
        self.kind, self.base, self.picks, self.dtype, self.bound = kind, base, picks, dtype, bound
        self.casts = self.is_scattered = self.is_read_only = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return tuple(self.base.shape)[1:]

    def over(self, base: Any, kind: Kind | None = None) -> "Rows":
        """Returns the same rows of a view of the base."""
        rows = Rows(kind or self.kind, base, self.picks, self.dtype)
        rows.casts, rows.is_scattered = self.casts, self.is_scattered
        rows.is_read_only = self.is_read_only
        return rows

    def computed(self, base: Any, kind: Kind | None = None) -> "Rows":
        """Returns the rows of a new array, which was computed from these element by element."""
        dtype = base.dtype if type(base) is torch.Tensor else TORCH_DTYPES.get(base.dtype)
        if dtype is None:
            raise Unmet
        rows = Rows(kind or self.kind, base, None, dtype)
        rows.is_scattered = self.base.ndim > 2 and not self.is_row_major()
        return rows

    def is_row_major(self) -> bool:
        """Returns whether each sample is known to have the strides of a new array."""
        base = self.base
        is_tensor = type(base) is torch.Tensor
        strides, step = (base.stride(), 1) if is_tensor else (base.strides, base.itemsize)
        for size, stride in zip(self.shape[::-1], strides[:0:-1], strict=True):
            if stride != step and (size, stride) != (1, 0):  # NumPy gives a new axis no stride.
                return False
            step *= size
        return not self.is_scattered

    def sources(self, picks: Indices | None = None) -> _core.Sources:
        """Returns the samples, or else those rows of the base, before their cast."""
        if picks is None:
            picks = np.arange(len(self.base), dtype=np.int64) if self.picks is None else self.picks
        if (sources := _core.select_rows((self.base,), None, picks)) is None:
            raise Declined("the array is not plain numbers in the computer's memory")
        return sources

    def tensor(self) -> torch.Tensor:
        """Returns all samples in one tensor, which must not be written to."""
        if self.picks is None and not self.casts and type(self.base) is torch.Tensor:
            return self.base
        require_small(self.shape)
        return self._stacked(self.sources())

    def _stacked(self, sources: _core.Sources) -> torch.Tensor:
        return sources.stack(scratch(), self.dtype, range(self.base.ndim - 1), None)

    def array(self) -> NDArray[Any]:
        """Returns all samples in one ndarray, which must not be written to."""
        base: NDArray[Any] = self.base
        if self.casts or type(base) is not np.ndarray:
            require(self.dtype in NUMPY_DTYPES)
            return self.tensor().numpy()
        if self.picks is None:
            return base
        return base[self.picks] if base.ndim == 1 else self.tensor().numpy()

    def gathered(self) -> "Rows":
        """Returns the same values with nothing left to pick or to cast."""
        if self.picks is None and not self.casts:
            return self
        rows = self.computed(self.tensor() if self.kind == "tensor" else self.array())
        rows.is_read_only = self.is_read_only
        return rows

    def sample(self, row: int) -> Any:
        picks = np.array([row if self.picks is None else self.picks[row]], np.int64)
        tensor = self._stacked(self.sources(picks))
        if self.kind == "tensor":
            return tensor[0]
        if self.kind == "ndarray":
            return tensor.numpy()[0, ...]
        value = tensor.numpy()[0]
        if self.kind == "number":
            return value.tolist()
        return list(value) if value.ndim else value

    def signature(self) -> object:
        return self.kind, self.dtype, self.base.shape[1:]


class Ragged(Varying):
    """Vectors of different lengths. They lie end to end in the only row of `joined`."""

    __slots__ = "joined", "lengths"

    def __init__(self, joined: Rows, lengths: Indices) -> None:
        self.joined, self.lengths = joined, lengths

    def sample(self, row: int) -> Any:
        start = int(self.lengths[:row].sum())
        return self.joined.sample(0)[start : start + int(self.lengths[row])]


class MadeTuple(tuple[Any, ...]):
    """A tuple that the function has built."""


class MadeList(list[Any]):
    """A list that the function has built, and so may change."""


class MadeDict(dict[Any, Any]):
    """A dict that the function has built, and so may change. Its keys are plain constants."""


MADE_TYPES: dict[type, type] = {MadeTuple: tuple, MadeList: list, MadeDict: dict}


def is_varying(value: Any) -> bool:
    """Returns whether the value, or any part of it, differs between samples."""
    kind = type(value)
    if kind in MADE_TYPES:
        return any(map(is_varying, value.values() if kind is MadeDict else value))
    if kind is slice:
        return is_varying(value.start) or is_varying(value.stop) or is_varying(value.step)
    return issubclass(kind, Varying)


def is_plain(value: Any) -> bool:
    """Returns whether this is a constant of plain values, which a library may safely be given."""
    kind = type(value)
    if kind in PLAIN_TYPES or value is ... or kind in (range, torch.dtype, torch.Size):
        return True
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    if kind in (tuple, list, MadeTuple, MadeList):
        return PLAIN_TYPES.issuperset(map(type, value)) or all(map(is_plain, value))
    return issubclass(kind, np.dtype) or (kind is type and value in PLAIN_TYPES)


def sample_of(value: Any, row: int = 0) -> Any:
    """Returns the real value that one sample would have."""
    kind = type(value)
    if kind is MadeTuple or kind is MadeList:
        return MADE_TYPES[kind](sample_of(each, row) for each in value)
    return value.sample(row) if issubclass(kind, Varying) else value
