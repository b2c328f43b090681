"""Brings a column of tensors, ndarrays, lists and images into the form that the engine takes."""

import array
import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _core
from ..._batch.columns import Column, NativeColumn
from ..._batch.selection import Selection
from ..._compat import modes
from ..._errors import MismatchError, RangeError
from .. import arrays, lists
from ..field import Field, is_image


def _from_image(image: Any, rank: int | None) -> lists.NumberArray:
    pixels = np.asarray(image)
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) != 0  # Pillow stores True as 255
    return pixels[..., None] if pixels.ndim == 2 and rank == 3 else pixels


def _check_modes(items: Column, field: Field) -> None:
    modes = {row: item.mode for row, item in enumerate(items) if is_image(item)}
    for (before, expected), (row, mode) in itertools.pairwise(modes.items()):
        if mode != expected:
            raise MismatchError(
                f"{field.at(row)}: expected an image of mode {expected} as in "
                f"{field.sample(before)}, got {mode}.\nCall convert('RGB') on each in the dataset."
            )


def _from_sequence(item: Any) -> object:
    if isinstance(item, array.array):
        return np.asarray(item)
    return list(item) if isinstance(item, range) else item


def _may_overflow(source: torch.dtype, result: torch.dtype | None) -> bool:
    if result in (None, source, torch.float32, torch.float64):
        return False
    return result is not torch.int64 or source.is_floating_point or source is torch.uint64


@functools.cache
def casts_safely(source: torch.dtype, dtype: torch.dtype) -> bool:
    """Natively, and with no value out of range."""
    return source is dtype or (_core.converts(source, dtype) and not _may_overflow(source, dtype))


class Reading:
    """A column of arrays of one rank.

    Attributes:
        dtype: What the samples promote to.
        shapes: A row for each sample, or one for all.
        uneven: By row, a mask of the values of each sample whose inner lists differ in length. Its
            array has zeros elsewhere.
    """

    def __init__(
        self,
        column: Column,
        field: Field,
        dtype: torch.dtype | None,
        rank: int | None = None,
        left: bool = False,
        empty_dim: int = 0,
        computes: bool = False,
    ) -> None:
        """`dtype` must hold the Python integers. With `rank` 3, a one-band image gets an axis.
        `left`: the zeros go before the values of uneven lists. `empty_dim`: the dimension in which
        a sample that is an empty list or vector has no elements. `computes`: the rule does more
        than cast.
        """
        self._field, self._column, self._left = field, column, left
        self._empty_dim = empty_dim
        self._list: list[Any] | None = None
        self._tensors: list[torch.Tensor] | None = None
        self.uneven: dict[int, NDArray[np.bool_]] = {}
        listed: torch.dtype | None = None
        self._sources: _core.Sources | None = None
        if type(column) not in (list, tuple):
            if isinstance(column, Selection):
                self._sources, listed = self._read_typed(column, dtype, computes)
            else:
                self._sources = self._read_native(dtype)
        if self._sources is None:
            self._sources = self._read()
        if self._sources is None:
            listed = self._convert_others(dtype, rank)
            self._widen_empty_vectors()
            self._sources = self._read()

        if self._sources is not None:
            self.dtype: torch.dtype = listed or self._sources.dtype
            self.shapes: NDArray[np.int64] = self._sources.shapes()
            return
        tensors = self._as_tensors()
        self.dtype = listed or arrays.common_dtype(tensors, field)
        for row, tensor in enumerate(tensors):
            if tensor.ndim != tensors[0].ndim:
                raise MismatchError(
                    f"{field.at(row)}: expected rank {tensors[0].ndim} as in {field.sample(0)}, "
                    f"got shape {tuple(tensor.shape)}."
                )
        self.shapes = np.array([tensor.shape for tensor in tensors], np.int64)

    @property
    def _items(self) -> list[Any]:
        """Made only when needed: for a native column, that runs Python for each row."""
        if self._list is None:
            self._list = list(self._column)
        return self._list

    def _read_native(self, dtype: torch.dtype | None) -> _core.Sources | None:
        if not isinstance(self._column, NativeColumn) or modes.torch_is_watching():
            return None
        sources = self._column.sources()
        if sources is None or sources.dtype == dtype:
            return sources
        # An array is cast as torch would, or by torch. A number that the dtype cannot hold is an
        # error, and torch takes numbers only once they have been made arrays.
        casts = _core.converts(sources.dtype, dtype or torch.float32)
        if (not casts or _may_overflow(sources.dtype, dtype)) and lists.is_number(self._column[0]):
            return None
        return sources

    def _read_typed(
        self, column: Selection, dtype: torch.dtype | None, computes: bool
    ) -> tuple[_core.Sources | None, torch.dtype | None]:
        """Also the dtype that the values would get. Nothing where they must be made to be sure."""
        sources = None if modes.torch_is_watching() else column.sources()
        if sources is None:
            return None, None
        own, stored = column.kind.dtype, sources.dtype
        if computes and own.is_floating_point and stored is not own:
            return None, None  # the arithmetic has the precision of its source
        if column.holds_lists and own.is_floating_point:
            own = torch.get_default_dtype()
        if dtype is None and column.are_numbers and not _core.converts(stored, torch.float32):
            return None, None  # Torch takes numbers only once they have been made arrays.
        if dtype is None or dtype is stored:
            return sources, own
        overflows, are_arrays = _may_overflow(stored, dtype), not column.are_numbers
        if overflows and are_arrays and column.kind.checks_range:
            self._check_range(column, dtype)
        if are_arrays and stored is own:  # Torch makes any cast that the engine lacks.
            return sources, own
        if _core.converts(stored, dtype) and (are_arrays or not overflows):
            return sources, own
        return None, None

    def _check_range(self, column: Selection, dtype: torch.dtype) -> None:
        if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
            return
        for row, value in column.extremes():
            if not (math.isfinite(value) and lists.holds(dtype, int(value))):
                raise RangeError(
                    f"{self._field.at(row)}: {dtype} cannot hold {value}.\nCast to a wider dtype."
                )

    def _read(self) -> _core.Sources | None:
        return None if modes.torch_is_watching() else _core.read_sources(tuple(self._items))

    def _as_tensors(self) -> list[torch.Tensor]:
        if self._tensors is None:
            self._tensors = arrays.to_tensors(self._items, self._field)
        return self._tensors

    def _convert_others(self, dtype: torch.dtype | None, rank: int | None) -> torch.dtype | None:
        """Makes ndarrays of numbers, images and lists. If all were lists, returns their dtype."""
        items = self._items
        if all(map(lists.is_number, items)):
            typed = isinstance(items[0], np.generic)  # for `stack`, a Python float is a float64
            values, natural = lists.read(
                [[x] for x in items], range(len(items)), self._field, dtype
            )
            if typed and len(set(map(type, items))) == 1:
                values = np.array(items)
            items[:] = [values[row, ...] for row in range(len(items))]
            return natural if typed else None
        items[:] = map(_from_sequence, items)
        rows = [row for row, item in enumerate(items) if isinstance(item, (list, tuple))]
        if len(rows) < len(items):
            _check_modes(items, self._field)
            items[:] = [_from_image(item, rank) if is_image(item) else item for item in items]
        if not rows:
            return None
        empty = [row for row in rows if not items[row]]
        converted, natural = lists.to_arrays(items, rows, self._field, dtype)
        for row, made in zip(rows, converted, strict=True):
            if isinstance(made, lists.Uneven):
                self.uneven[row] = made.real(self._left)
                values, made = made.values, np.zeros(made.shape, made.values.dtype)
                made[self.uneven[row]] = values
            items[row] = made
        if len(rows) < len(items):  # beside arrays, a list counts as torch.tensor would make it
            for row in rows:
                items[row] = torch.tensor(items[row], dtype=dtype or natural)

        # An empty list has neither a dtype nor trailing dimensions of its own.
        model = (
            next((item for row, item in enumerate(items) if row not in empty), None)
            if empty
            else None
        )
        if isinstance(model, (np.ndarray, torch.Tensor)) and model.ndim:
            for row in empty:
                items[row] = self._emptied(model)
        return natural if len(rows) == len(items) else None

    def _widen_empty_vectors(self) -> None:
        """``torch.tensor([])`` stands for no rows of any shape, as it does in ``torch.cat``."""
        items = self._items
        model = next((item for item in items if getattr(item, "ndim", 0) > 1), None)
        if model is not None:
            items[:] = [
                self._emptied(model) if getattr(x, "shape", None) == (0,) else x for x in items
            ]

    def _emptied(self, model: Any) -> object:
        return model[(slice(None),) * (self._empty_dim % model.ndim) + (slice(0),)]

    def refuse_uneven(self) -> None:
        for row in self.uneven:
            raise MismatchError(
                f"{self._field.at(row)}: its inner lists differ in length.\n"
                f"To pad them, use {self._field.with_rule('Pad()')}."
            )

    def all_shapes(self) -> NDArray[np.int64]:
        """A row for each sample."""
        return self.shapes.repeat(len(self._column) // len(self.shapes), axis=0)

    def require_rank(self, rank: int, cause: str) -> None:
        if rank != self.shapes.shape[1]:
            raise MismatchError(
                f"{self._field.at(0)}: {cause} needs samples of rank {rank}, "
                f"got shape {tuple(self.shapes[0].tolist())}."
            )

    def require_equal(self, dims: slice | list[int], fix: str | None = None) -> None:
        """Raises, with that advice, unless all samples have the same sizes in those dimensions."""
        if len(self.shapes) == 1:
            return
        sizes = self.shapes[:, dims]
        differs = sizes != sizes[0]
        if differs.any():
            row, field = int(differs.any(axis=1).argmax()), self._field
            expected, got = (tuple(self.shapes[each].tolist()) for each in (0, row))
            raise MismatchError(
                f"{field.at(row)}: got shape {got}, which does not go with {expected} in "
                f"{field.sample(0)}.\n{fix or field.advice_on_shapes(expected, got)}"
            )

    def sources(
        self, dtype: torch.dtype, via: torch.dtype | None = None
    ) -> _core.Sources | list[torch.Tensor]:
        """What the engine can write as `dtype`, or tensors if the job is torch's.

        Where the engine lacks the cast, torch first makes each sample `via`, or else `dtype`.
        """
        found = self._sources
        if found is not None and (
            _core.converts(found.dtype, dtype) or found.dtype == (via or dtype)
        ):
            return found
        tensors = self._as_tensors()
        if arrays.needs_torch(tensors, self._field):
            return tensors
        found = _core.read_sources(arrays.resolved(tensors, via or dtype))
        assert found is not None
        return found
