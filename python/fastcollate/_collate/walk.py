"""default_collate's recursion.

The extension walks the common structures itself, and calls `Walk.visit` for any column that it does
not know or finds faulty. `visit` is complete on its own: it is all that runs under a torch mode.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import _core, _tree
from .._batch.columns import Column, NativeColumn, ValueColumn
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._compat import collation, modes
from .._errors import MismatchError, NestingError
from .._memory import fallbacks
from . import arrays, containers, scalars
from .adapters import Adapter, RecordAdapter, SubclassColumn, TensorAdapter, adapter_for
from .field import Field, Trail, type_name


def _has_handler(item: object) -> bool:
    return collation.registered_handler(item) is not None


class Walk:
    """One call of a collate function."""

    __slots__ = ("has_handler", "narrows", "native", "numbers", "skeleton", "target")

    def __init__(self, target: _core.Target, narrows: bool = False) -> None:
        self.target, self.narrows = target, narrows  # the second as for `arrays.stack`
        self.skeleton: BatchSkeleton | None = None  # whose samples are being walked
        self.numbers: Sequence[int] | None = None  # as in Field
        self.native = not modes.torch_is_watching()
        self.has_handler = _has_handler if collation.anything_registered() else None

    def collate(self, column: Column, trail: Trail = ()) -> Any:
        if self.native:
            return _core.collate(column, self.target, self.visit, trail, self.has_handler)
        return self.visit(column, trail)

    def native_column(self, trail: Trail) -> NativeColumn:
        """That for which the samples have `IN_COLUMN` there."""
        assert self.skeleton is not None
        return self.skeleton.columns[tuple([key for _, key in trail])]

    def values(self, column: Column, field: Field) -> Column:
        """The column as the samples had it, with no mark of a skeleton inside."""
        if self.skeleton is None or isinstance(column, NativeColumn):
            return column
        if not (self.skeleton.beneath(field.path) or len(column) < self.skeleton.rows):
            return column
        values = self.skeleton.restore(column, field.path)
        return tuple(values) if isinstance(column, tuple) else values

    def visit(self, column: Column, trail: Trail) -> object:
        first = column[0]
        if first is IN_COLUMN:
            return self._visit_native(column, trail)
        field = Field(self.target, trail, self.numbers)
        handler = collation.registered_handler(first) if self.has_handler else None
        if adapter := adapter_for(first, handler):
            return self._visit_adapted(adapter, column, field, handler)
        if handler is not None:
            nbytes = arrays.total_bytes(column)
            fallbacks.count("registered collate function", type_name(first), nbytes)
            return handler(self.values(column, field), collate_fn_map=collation.HANDLERS)
        if isinstance(first, (str, bytes)):
            return column
        try:
            if isinstance(first, (torch.Tensor, np.ndarray)):
                return arrays.stack(column, field, self.narrows)
            if not _tree.is_container(first):
                return scalars.collate(column, field)
        except MemoryError:
            raise field.out_of_memory(len(column)) from None
        return self._visit_container(column, field)

    def _visit_native(self, marks: Column, trail: Trail) -> object:
        column = self.native_column(trail)
        copies = self.native and type(column) is not ValueColumn
        if copies and not (self.has_handler and self.has_handler(column.specimen())):
            try:
                if (batch := column.stacked(self.target)) is not None:
                    return batch
            except MemoryError:
                raise Field(self.target, trail).out_of_memory(len(column)) from None
            fallbacks.count("array read row by row", f"rows of {type_name(column[0])}")
        values = tuple(column) if isinstance(marks, tuple) else list(column)
        return self.without_skeleton().collate(values, trail)

    def without_skeleton(self) -> "Walk":
        """For values that have been restored."""
        walk = Walk(self.target, self.narrows)
        walk.numbers = self.numbers
        return walk

    def _as_torch_stack(self) -> "Walk":
        """Returns a walk that keeps channels-last in workers too, as ``torch.stack`` does."""
        if self.target.keeps_channels_last:
            return self
        walk = Walk(self.target.with_channels_last(True))
        walk.skeleton, walk.numbers = self.skeleton, self.numbers
        return walk

    def _visit_container(self, column: Column, field: Field) -> object:
        first, children = column[0], {}
        try:
            for key, child in containers.split(column, field).items():
                children[key] = self.collate(child, (*field.trail, (first, key)))
        except RecursionError as error:
            if isinstance(error, NestingError):
                raise
            raise NestingError(f"{field.at(0)}: nested too deeply for Python's stack.") from None
        return _tree.rebuild(first, children)

    def _visit_adapted(
        self, adapter: Adapter, column: Column, field: Field, handler: collation.Handler | None
    ) -> Any:
        if isinstance(adapter, TensorAdapter) and adapter.takes(column):
            plain = SubclassColumn(column)
            try:
                data = plain.stacked(self.target) if self.native else None
                if data is None:
                    data = arrays.stack(list(plain), field)
            except MemoryError:
                raise field.out_of_memory(len(column)) from None
            return adapter.wrap(data, column, lambda meta: self.collate(meta, field.trail), True)
        if self.native and (batch := adapter.collate_natively(column, self.target)) is not None:
            return batch
        if isinstance(adapter, RecordAdapter) and (entries := adapter.entries(column)):
            try:
                return adapter.wrap(self._as_torch_stack().collate(entries, field.trail), column)
            except MismatchError:
                if handler is None:  # which would batch ragged samples too
                    raise
        fallbacks.count(f"left to {adapter.library}", type_name(column[0]))
        if handler is not None:
            return handler(column, collate_fn_map=collation.HANDLERS)
        return adapter.collate_in_library(column)
