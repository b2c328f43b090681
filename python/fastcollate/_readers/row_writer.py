"""Gives a `RowDataset`'s `fill` the views of a row, and sees that it has written them."""

import reprlib
from typing import Any

import numpy as np
import torch

from .. import _core, _tree
from .._batch.buffer import BatchBuffer
from .._batch.columns import Array, BufferRows
from .._batch.layout import FieldLayout
from .._batch.skeleton import IN_COLUMN
from .._collate.arrays import from_numpy
from .._collate.field import Field, type_name
from .._errors import (
    ArgumentError,
    ArgumentTypeError,
    MismatchError,
    OutOfMemoryError,
    RangeError,
    UnsupportedError,
    UnwrittenError,
    add_context,
)
from .._memory import placement
from .._pickling import stored_as
from . import indices as index_tools

# Bytes to look for after `fill`. Data can match one by chance, but hardly all of them in turn.
_MARKS = (0xA5, 0x5A, 0xC3, 0x3C, 0x96, 0x69)


@stored_as("FieldSpec")
class FieldSpec:
    """Stands for an array or a number in the example sample."""

    def __init__(self, value: Any, field: Field) -> None:
        self.name = f"field {field.name}" if field.trail else "the row"
        if isinstance(value, torch.Tensor) and _core.handles_dtype(value.dtype):
            self.kind: type = torch.Tensor
            self.shape, self.dtype = tuple(value.shape), value.dtype
            return
        numeric = isinstance(value, (np.ndarray, np.generic)) or type(value) in (bool, int, float)
        layout = _core.layout_of(np.asarray(value)) if numeric else None
        if layout is None:
            raise ArgumentTypeError(
                f"like, {self.name}: expected a numeric tensor, ndarray or scalar, got "
                f"{type_name(value)}. For samples with other fields, use BatchDataset."
            )
        if not np.asarray(value).dtype.isnative:
            raise ArgumentError(f"like, {self.name}: a batch has this machine's byte order only")
        self.kind = np.ndarray if isinstance(value, np.ndarray) else type(value)
        self.shape, self.dtype = layout

    def accept(self, value: Any) -> torch.Tensor:
        """Returns a value that `fill` assigned as a tensor, if the field holds it without loss."""
        try:
            if not isinstance(value, torch.Tensor):
                value = from_numpy(np.asanyarray(value), self.name)
        except (TypeError, ValueError):
            got = type_name(value)
            raise UnsupportedError(f"{self.name}: expected numbers, got {got}") from None
        if value.shape != self.shape:
            got = str(tuple(value.shape))
            raise MismatchError(f"{self.name}: expected shape {self.shape}, got {got}")
        if value.dtype == self.dtype:
            return value.detach()  # type: ignore[no-any-return]
        if value.is_complex() and not self.dtype.is_complex:
            raise RangeError(f"{self.name}: {self.dtype} cannot hold a complex number")
        cast: torch.Tensor = value.detach().to(self.dtype)
        if not (cast.is_floating_point() or cast.is_complex() or cast.tolist() == value.tolist()):
            shown = reprlib.repr(value.tolist())
            raise RangeError(f"{self.name}: {self.dtype} cannot hold {shown}")
        return cast


def describe(like: object) -> object:
    """Returns the example sample with a `FieldSpec` in place of each leaf."""

    def spec(path: _tree.Path, value: object) -> FieldSpec:
        trail = tuple((_tree.find(like, path[:depth]), key) for depth, key in enumerate(path))
        return FieldSpec(value, Field(_core.Target(1), trail))

    return _tree.map_leaves(like, spec)


_Cell = tuple[BufferRows, int]  # where one field of one sample goes
_Cells = dict[_tree.Path, _Cell]


def _elements(rows: BufferRows, row: int) -> torch.Tensor:
    """Returns the bytes of one row, with a line for each element."""
    return rows.tensor[row].reshape(-1).view(torch.uint8).view(-1, rows.layout.dtype.itemsize)


def _address(array: Array) -> int:
    return int(array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data)


def _check_keys(views: object, described: object) -> None:
    if type(described) is FieldSpec:
        return
    expected, keys = _tree.keys(described), _tree.keys(views) if _tree.is_editable(views) else ()
    if len(keys) != len(expected) or any(key not in expected for key in keys):
        raise MismatchError(
            f"fill changed the row's fields to {list(keys)}, but like has {list(expected)}."
        )
    for key in keys:
        _check_keys(_tree.child(views, key), _tree.child(described, key))


class RowWriter:
    """Has a `RowDataset` write its rows. It takes what `describe` made of the example sample."""

    def __init__(self, described: object, zero: bool, check: bool) -> None:
        self._described, self._zero, self._check = described, zero, check
        self._specs: dict[_tree.Path, FieldSpec] = _tree.flatten(described)
        self._marks = _tree.map_leaves(described, lambda path, spec: IN_COLUMN)
        outside_tuples = _tree.flatten(described, lambda node: not isinstance(node, tuple)).values()
        self._assignable = any(type(node) is not FieldSpec for node in outside_tuples)
        self.layout = {p: FieldLayout(s.kind, s.shape, s.dtype) for p, s in self._specs.items()}

    def __reduce__(self) -> tuple[type["RowWriter"], tuple[object, bool, bool]]:
        return RowWriter, (self._described, self._zero, self._check)

    def write(self, dataset: Any, index: object, buffer: BatchBuffer, row: int) -> object:
        """Writes a row, and returns what is left of the sample, as `BatchBuffer.store` does."""
        number = index_tools.one(index, len(dataset))
        cells, own = {}, []
        for path, field in self.layout.items():
            if (rows := buffer.fields.get(path)) is not None and rows.layout == field:
                cells[path] = rows, row
            else:
                cells[path] = self._new_cell(path)
                own.append(path)
        if self._zero or self._check:
            _mark(cells, 0 if self._zero else _MARKS[0])
        self._fill(dataset, number, cells)
        if self._check:
            self._verify(dataset, number, _marked(cells, _MARKS[0]))
        if not own:
            return self._marks
        return _tree.replace(self._marks, {path: cells[path][0][0] for path in own})

    def _new_cell(self, path: _tree.Path) -> _Cell:
        target = placement.choose(pin_memory=False)
        fields = BatchBuffer.allocate({path: self.layout[path]}, 1, target).fields
        if not fields:
            raise OutOfMemoryError(f"{self._specs[path].name}: not enough memory for the rows")
        return fields[path], 0

    def _fill(self, dataset: Any, index: int, cells: _Cells) -> None:
        views = {}
        for path, (rows, row) in cells.items():
            views[path] = rows.view(row)
        sample = _tree.replace(self._marks, views)
        try:
            returned = dataset.fill(index, sample)
            if self._assignable:
                _check_keys(sample, self._described)
            for path, view in views.items():
                value = _tree.find(sample, path) if self._assignable else view
                self._settle(self._specs[path], *cells[path], view, value)
            if returned is not None and returned is not sample and _is_sample(returned, views):
                raise UnwrittenError(
                    "fill returned a sample, which would be lost.\n"
                    "Write it to the row, as in row[...] = sample, or use BatchDataset."
                )
        except Exception as error:
            add_context(error, f"while filling index {index} of {type(dataset).__name__}")
            raise

    @staticmethod
    def _settle(spec: FieldSpec, rows: BufferRows, row: int, view: Array, value: object) -> None:
        """Sees that what `fill` meant to write is in the row, or raises."""
        if view.shape != spec.shape or (
            isinstance(view, torch.Tensor) and not view.is_set_to(rows.tensor[row])
        ):
            raise MismatchError(
                f"{spec.name}: fill resized or moved the view, to shape "
                f"{tuple(view.shape)} from {spec.shape}.\n"
                "An out= argument is resized when the result has another shape."
            )
        if value is not view:  # row["label"] = 3 replaces a view and writes nothing
            rows.tensor[row] = spec.accept(value)

    def _verify(self, dataset: Any, index: int, suspects: list[torch.Tensor]) -> None:
        for mark in _MARKS[1:]:
            if not any(suspect.any() for suspect in suspects):
                return
            scratch = {path: self._new_cell(path) for path in self.layout}
            _mark(scratch, mark)
            self._fill(dataset, index, scratch)
            suspects = [a & b for a, b in zip(suspects, _marked(scratch, mark), strict=True)]
        for spec, suspect in zip(self._specs.values(), suspects, strict=True):
            if suspect.any():
                raise UnwrittenError(
                    f"index {index}, {spec.name}: fill left {int(suspect.sum())} of "
                    f"{len(suspect)} elements unwritten.\nWrite them, or pass zero=True."
                )


def _is_sample(value: object, views: dict[_tree.Path, Array]) -> bool:
    """Returns whether `fill` has returned new data, and not a count or a view of the row."""
    found = ((view, _tree.find(value, path)) for path, view in views.items())
    return any(
        isinstance(item, (torch.Tensor, np.ndarray))
        and item.shape == view.shape
        and _address(item) != _address(view)
        for view, item in found
    )


def _mark(cells: _Cells, byte: int) -> None:
    for cell in cells.values():
        _elements(*cell).fill_(byte)


def _marked(cells: _Cells, byte: int) -> list[torch.Tensor]:
    return [(_elements(*cell) == byte).all(1) for cell in cells.values()]
