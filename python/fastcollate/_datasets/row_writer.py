"""The batch of a `RowDataset`, and the views of its rows that `fill` gets."""

import reprlib
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._collate import containers
from .._collate.field import Field, type_name
from .._collate.prefilled import Slot, Tree, can_edit, edited, getter, restore
from .._errors import (
    ArgumentError,
    ArgumentTypeError,
    MismatchError,
    OutOfMemoryError,
    RangeError,
    UnsupportedError,
    UnwrittenError,
)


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
        """A value that `fill` assigned, as a tensor that the field holds without loss."""
        try:
            if not isinstance(value, torch.Tensor):
                array = np.array(value)
                value = torch.from_numpy(array.astype(array.dtype.name, copy=False))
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


def describe(like: Any, field: Field) -> Any:
    """The example with a `FieldSpec` for each leaf."""
    if not can_edit(like):
        return FieldSpec(like, field)
    containers.check_nesting(like, field)
    get, keys = getter(like), containers.keys_of(like)
    return edited(like, {key: describe(get(like, key), field.child(like, key)) for key in keys})


class _Leaf(NamedTuple):
    spec: FieldSpec
    path: tuple[Any, ...]
    slot: Slot

    def within(self, sample: Any) -> Any:
        for key in self.path:
            sample = getter(sample)(sample, key)
        return sample

    def elements(self, row: int) -> torch.Tensor:
        """The row as bytes, an element to a line."""
        return self.slot.batch[row].reshape(-1).view(torch.uint8).view(-1, self.spec.dtype.itemsize)


def _address(array: Any) -> int:
    return int(array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data)


def _check_keys(views: Any, tree: Tree) -> None:
    if type(tree) is Slot:
        return
    keys = containers.keys_of(views) if can_edit(views) else ()
    if len(keys) != len(tree) or any(key not in tree for key in keys):
        raise MismatchError(
            f"fill changed the row's fields to {list(keys)}, but like has {list(tree)}."
        )
    for key, sub in tree.items():
        _check_keys(getter(views)(views, key), sub)


class RowBatch:
    """Uninitialised rows in the form of the example."""

    def __init__(self, described: Any, count: int, target: _core.Target) -> None:
        self.leaves: list[_Leaf] = []
        self.hollow, self.tree = self._allocate(described, (), count, target)

    def _allocate(
        self, node: Any, path: tuple[Any, ...], count: int, target: _core.Target
    ) -> tuple[Any, Tree]:
        if type(node) is FieldSpec:
            try:
                slot = Slot(_core.Rows(count, node.shape, node.dtype, target).tensor, node.kind)
            except MemoryError:
                raise OutOfMemoryError(f"{node.name}: not enough memory for {count} rows") from None
            self.leaves.append(_Leaf(node, path, slot))
            return slot, slot
        get, keys = getter(node), containers.keys_of(node)
        made = {key: self._allocate(get(node, key), (*path, key), count, target) for key in keys}
        hollow = edited(node, {key: value for key, (value, _) in made.items()})
        return hollow, {key: tree for key, (_, tree) in made.items()}

    def views(self, row: int) -> Any:
        return restore(self.hollow, self.tree, row, Slot.view)

    def settle(self, views: Any, returned: Any, row: int) -> None:
        """Sees that what `fill` meant to write is in the row, or raises."""
        _check_keys(views, self.tree)
        for leaf in self.leaves:
            view, value = leaf.slot.view(row), leaf.within(views)
            if view.shape != leaf.spec.shape or (
                leaf.spec.kind is torch.Tensor and not view.is_set_to(leaf.slot.batch[row])
            ):
                raise MismatchError(
                    f"{leaf.spec.name}: fill resized or moved the view, to shape "
                    f"{tuple(view.shape)} from {leaf.spec.shape}.\n"
                    "An out= argument is resized when the result has another shape."
                )
            if value is not view:  # row["label"] = 3 replaces a view and writes nothing
                leaf.slot.batch[row] = leaf.spec.accept(value)
        if returned is not None and returned is not views and self._is_sample(returned, row):
            raise UnwrittenError(
                "fill returned a sample, which would be lost.\n"
                "Write it to the row, as in row[...] = sample, or use BatchDataset."
            )

    def _is_sample(self, value: Any, row: int) -> bool:
        """As against what a call that writes happens to return: a count, or a view of the row."""
        if type(self.tree) is not Slot and (not can_edit(value) or len(self.tree) == 0):
            return False
        try:
            found = [(leaf, leaf.within(value)) for leaf in self.leaves]
        except (LookupError, TypeError, AttributeError):
            return False
        return any(
            isinstance(item, (torch.Tensor, np.ndarray))
            and item.shape == leaf.spec.shape
            and _address(item) != _address(leaf.slot.view(row))
            for leaf, item in found
        )

    def mark(self, row: int, byte: int) -> None:
        for leaf in self.leaves:
            leaf.elements(row).fill_(byte)

    def marked(self, row: int, byte: int) -> list[torch.Tensor]:
        return [(leaf.elements(row) == byte).all(1) for leaf in self.leaves]
