"""Brings a column of tensors, ndarrays, lists and images into the form that the engine takes."""

import array
import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _core, _tensors
from ..._errors import MismatchError
from .. import arrays, lists
from ..field import Column, Field, is_image


def _from_image(image: Any, rank: int | None) -> lists.Array:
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


def _from_sequence(item: Any) -> Any:
    if isinstance(item, array.array):
        return np.asarray(item)
    return list(item) if isinstance(item, range) else item


class Reading:
    """A column of arrays of one rank.

    Attributes:
        dtype: What the samples promote to.
        shapes: A row for each sample.
        uneven: By row, the samples whose inner lists differ in length. Until they are `replace`d,
            their items have only the right shape.
    """

    def __init__(
        self, column: Column, field: Field, dtype: torch.dtype | None, rank: int | None = None
    ) -> None:
        """`dtype` must hold the Python integers. With `rank` 3, a one-band image gets an axis."""
        self._field = field
        self._items = list(column)
        self._tensors: list[torch.Tensor] | None = None
        self.uneven: dict[int, lists.Uneven] = {}
        listed: torch.dtype | None = None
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

    def _read(self) -> _core.Sources | None:
        return None if _tensors.torch_is_watching() else _core.read_sources(tuple(self._items))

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
                self.uneven[row] = made
                made = np.broadcast_to(np.zeros((), made.values.dtype), made.shape)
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
                items[row] = model[:0]
        return natural if len(rows) == len(items) else None

    def _widen_empty_vectors(self) -> None:
        """``torch.tensor([])`` stands for no rows of any shape, as it does in ``torch.cat``."""
        items = self._items
        model = next((item for item in items if getattr(item, "ndim", 0) > 1), None)
        if model is not None:
            items[:] = [model[:0] if getattr(x, "shape", None) == (0,) else x for x in items]

    def replace(self, row: int, tensor: torch.Tensor) -> None:
        """With one of the same shape."""
        self._as_tensors()[row] = tensor
        self._sources = None

    def refuse_uneven(self) -> None:
        for row in self.uneven:
            raise MismatchError(
                f"{self._field.at(row)}: its inner lists differ in length.\n"
                f"To pad them, use {self._field.with_rule('Pad()')}."
            )

    def require_equal(self, dims: Any, fix: str) -> None:
        """Raises, with that advice, unless all samples have the same sizes in those dimensions."""
        sizes = self.shapes[:, dims]
        differs = sizes != sizes[0]
        if differs.any():
            row = int(differs.any(axis=1).argmax())
            raise MismatchError(
                f"{self._field.at(row)}: got shape {tuple(self.shapes[row].tolist())}, which does "
                f"not go with {tuple(self.shapes[0].tolist())} in {self._field.sample(0)}.\n{fix}"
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
