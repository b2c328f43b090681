"""Turns Python lists of numbers, nested to any depth, into ndarrays."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._batch.columns import Column
from .._errors import MismatchError, RangeError, UnsupportedError
from .field import Field, type_name

NumberArray = np.ndarray[Any, Any]
_NUMBERS = (int, float, np.bool_, np.integer, np.floating)
_DEEPEST = 16


def holds(dtype: torch.dtype, number: complex) -> bool:
    """Whether the dtype has this number, or for a floating-point one a neighbour of it."""
    if isinstance(number, complex):
        return dtype.is_complex and holds(dtype, number.real) and holds(dtype, number.imag)
    if dtype is torch.bool:
        return number in (0, 1)
    if not (dtype.is_floating_point or dtype.is_complex):
        whole = isinstance(number, int) or number.is_integer()
        return whole and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    if isinstance(number, float) and math.isinf(number):
        return dtype.itemsize > 1 or dtype is torch.float8_e5m2
    return not (number < torch.finfo(dtype).min or number > torch.finfo(dtype).max)


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def is_element(value: object) -> bool:
    """A number, or what iterating over a vector gives."""
    if type(value) is torch.Tensor:
        return value.ndim == 0 and not (value.requires_grad or value.is_complex())
    if type(value) is np.ndarray:
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return isinstance(value, _NUMBERS)


def rank_of(item: Any) -> tuple[int, bool] | None:
    """The depth of the item's lists, and whether that is sure: an empty one could have any.

    None unless it is all lists or tuples, down to a level of numbers.
    """
    level = [item]
    for rank in range(_DEEPEST):
        if not level:
            return rank, False
        types = set(map(type, level))
        if not types.issubset((list, tuple)):
            numeric = all(issubclass(t, _NUMBERS) for t in types) or all(map(is_element, level))
            return (rank, True) if rank and numeric else None
        # Each list once, or one that holds itself twice would double with every level.
        distinct = {id(value): value for value in level}
        level = list(itertools.chain.from_iterable(distinct.values()))
    return None


def column_rank(column: Column, kinds: tuple[type, ...] = (list, tuple)) -> int | None:
    """As `rank_of`, by the first item of those kinds that is sure."""
    deepest = None
    for item in column:
        if type(item) in kinds:
            found = rank_of(item)
            if found is None or found[1]:
                return found and found[0]
            deepest = max(deepest or 0, found[0])
    return deepest


class Uneven(NamedTuple):
    """A sample whose inner lists differ in length."""

    lists: Sequence[Any]
    shape: tuple[int, ...]  # the smallest that holds them
    values: NumberArray  # in order

    def real(self, left: bool) -> NumberArray:
        """True where the values go."""
        mask = np.zeros(self.shape, bool)
        _mark(mask, self.lists, left)
        return mask


def _mark(mask: NumberArray, lists: Sequence[Any], left: bool) -> None:
    used = mask[len(mask) - len(lists) :] if left else mask[: len(lists)]
    if mask.ndim == 1:
        used[:] = True
    else:
        for part, inner in zip(used, lists, strict=True):
            _mark(part, inner, left)


def _levels(item: Any, rank: int, row: int, field: Field) -> Iterator[list[Any]]:
    """The item's lists, depth by depth."""
    level = [item]
    for depth in range(rank):
        if depth:
            level = list(itertools.chain.from_iterable(level))
        for value in level:
            if not isinstance(value, (list, tuple)):
                raise MismatchError(
                    f"{field.at(row)}: expected lists of rank {rank} as in the other samples, "
                    f"got {type_name(value)} at depth {depth}."
                )
        yield level


def _dtype_of(number: object) -> torch.dtype:
    if isinstance(number, torch.Tensor):
        return number.dtype
    if isinstance(number, (np.generic, np.ndarray)):
        layout = _core.layout_of(np.asarray(number))
        return layout[1] if layout else torch.float64
    if isinstance(number, int):
        return torch.bool if isinstance(number, bool) else torch.int64
    return torch.get_default_dtype()


def _natural_dtype(numbers: list[object]) -> torch.dtype:
    """What ``torch.tensor`` gives them."""
    kinds = {(type(number), getattr(number, "dtype", None)): number for number in numbers}
    dtypes = set(map(_dtype_of, kinds.values()))
    try:
        return functools.reduce(torch.promote_types, dtypes)
    except RuntimeError:  # torch does not promote uint16, uint32 and uint64
        return torch.float64 if any(d.is_floating_point for d in dtypes) else torch.int64


def _fits(dtype: torch.dtype, number: float) -> bool:
    """A float may be rounded or cut as in any cast, but no number may wrap around."""
    if isinstance(number, int):
        return holds(dtype, number)
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return True
    return math.isfinite(number) and holds(dtype, int(number))


def _slowly(
    lists: list[Any], owners: Sequence[int], field: Field, dtype: torch.dtype | None
) -> tuple[NumberArray, torch.dtype]:
    """For other numbers than Python's own and integers past int64, and to name one at fault."""
    for row, values in zip(owners, lists, strict=True):
        for value in itertools.filterfalse(is_element, values):
            if isinstance(value, (list, tuple)):
                raise MismatchError(
                    f"{field.at(row)}: expected a number, got a list: ranks differ."
                )
            raise UnsupportedError(f"{field.at(row)}: expected a number, got {type_name(value)}.")
    natural = _natural_dtype(list(itertools.chain.from_iterable(lists)))
    wanted, numbers = dtype or natural, []
    for row, values in zip(owners, lists, strict=True):
        for number in (value.item() if hasattr(value, "item") else value for value in values):
            if not _fits(wanted, number):
                shown = "an integer this large" if 2**128 < abs(number) < math.inf else number
                raise RangeError(f"{field.at(row)}: {wanted} cannot hold {shown}.")
            numbers.append(number)
    if any(kind.is_floating_point or kind.is_complex for kind in (natural, wanted)):
        return np.array(numbers, np.float64), natural
    return np.array(numbers, np.uint64 if wanted is torch.uint64 else np.int64), natural


def read(
    lists: list[object], owners: Sequence[int], field: Field, dtype: torch.dtype | None
) -> tuple[NumberArray, torch.dtype]:
    """The numbers of flat lists end to end, and the dtype that ``torch.tensor`` would give them.

    Raises where `dtype` would wrap one around. `owners` has each list's row.
    """
    values = _core.read_numbers(lists)
    if values is None:
        return _slowly(lists, owners, field, dtype)
    if dtype is not None and values.size and values.dtype != bool:
        ends = values.min().item(), values.max().item()
        if not all(math.isfinite(end) and holds(dtype, int(end)) for end in ends):
            return _slowly(lists, owners, field, dtype)
    natural = {"b": torch.bool, "i": torch.int64}.get(values.dtype.kind)
    return values, natural or torch.get_default_dtype()


def to_arrays(
    column: Column, rows: Sequence[int], field: Field, dtype: torch.dtype | None
) -> tuple[list[NumberArray | Uneven], torch.dtype]:
    """Those rows of the column, which are lists or tuples, and their natural dtype."""
    items = [column[row] for row in rows]
    rank = column_rank(items) or 1
    if rank == 1:
        values, natural = read(items, rows, field, dtype)
        ends = list(itertools.accumulate(map(len, items), initial=0))
        return [values[start:end] for start, end in itertools.pairwise(ends)], natural

    samples = [list(_levels(column[row], rank, row, field)) for row in rows]
    innermost = [values for levels in samples for values in levels[-1]]
    owners = [row for row, levels in zip(rows, samples, strict=True) for _ in levels[-1]]
    values, natural = read(innermost, owners, field, dtype)
    arrays: list[NumberArray | Uneven] = []
    for item, levels in zip(items, samples, strict=True):
        lengths = [set(map(len, level)) for level in levels]
        shape = tuple(max(found, default=0) for found in lengths)
        own, values = np.split(values, [sum(map(len, levels[-1]))])
        even = all(len(found) < 2 for found in lengths)
        arrays.append(own.reshape(shape) if even else Uneven(item, shape, own))
    return arrays, natural
