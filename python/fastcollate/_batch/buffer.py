"""The memory of a batch whose rows are filled one by one, by any threads or processes.

A sample that is stored gives up the arrays that fit their fields, and keeps all else. So a wrong
layout costs time, and never a wrong batch.
"""

import contextlib
import enum
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core, _tree
from .._errors import TransportError
from .._memory import fallbacks, placement
from .columns import BufferRows, NativeColumn
from .layout import Layout
from .skeleton import IN_COLUMN, BatchSkeleton


def _looks_like_a_row(array: Any) -> bool:
    if array.ndim > 3 and _core.is_channels_last(array):  # with one channel, it is also contiguous
        return False
    if type(array) is torch.Tensor:
        return array.layout == torch.strided and array.is_contiguous() and not vars(array)
    return type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.isnative


def _is_childless(value: object) -> bool:
    return not (_tree.is_editable(value) and _tree.keys(value))


class Storing(enum.Enum):
    """Which arrays `store` takes. That depends on whether the user's code will see the samples."""

    ALL = enum.auto()
    EXACT = enum.auto()  # only those that a row can pass for
    NOTHING = enum.auto()  # the rows are for a RowDataset


class BatchBuffer:
    """Several threads may store at once, each to its own rows."""

    def __init__(
        self, fields: dict[_tree.Path, BufferRows], storing: Storing = Storing.ALL
    ) -> None:
        self.fields, self.storing = fields, storing
        self._exact = storing is not Storing.ALL
        self.misfits: dict[
            _tree.Path, int
        ] = {}  # after `finish`: the rows of each incomplete field

    @classmethod
    def allocate(
        cls, layout: Layout, count: int, target: _core.Target, storing: Storing = Storing.ALL
    ) -> "BatchBuffer":
        """Leaves out a field for which there is no memory: the collate function will name it."""
        fields = {}
        for path, field in layout.items():
            with contextlib.suppress(MemoryError):
                rows = _core.Rows(count, field.shape, field.dtype, target, field.channels_last)
                fields[path] = BufferRows(field, rows, target)
        return cls(fields, storing)

    def store(self, row: int, sample: object) -> Any:
        """Returns the sample with `IN_COLUMN` in place of each array that went to its row."""
        exact = self._exact
        if exact and self.storing is Storing.NOTHING:
            return sample
        marks = {}
        for path, field in self.fields.items():
            array = _tree.find(sample, path) if path else sample
            fits = type(array) is field.layout.kind and (not exact or _looks_like_a_row(array))
            if fits and (address := field.write(row, array)) is not None:
                field.read_from.append(address)
                marks[path] = IN_COLUMN
        return _tree.replace(sample, marks)

    def finish(self, samples: list[object]) -> BatchSkeleton:
        """For what `store` returned. A field that some did not fit goes back into the samples."""
        count = len(samples)
        if self.fields and all(sample is samples[0] for sample in samples):
            samples = samples[:1]
        columns: dict[_tree.Path, NativeColumn] = {}
        returned: dict[int, dict[_tree.Path, object]] = {}  # by row
        for path, field in self.fields.items():
            stored = [r for r, each in enumerate(samples) if _tree.find(each, path) is IN_COLUMN]
            if len(stored) == len(samples):
                columns[path] = field
                continue
            self.misfits[path] = len(stored)
            if stored:
                fallbacks.count("samples differ", f"field {list(path)} is copied twice")
            for row in stored:
                returned.setdefault(row, {})[path] = field[row]
        for row, values in returned.items():
            samples[row] = _tree.replace(samples[row], values)
        if len(samples) < count and any(
            leaf is not IN_COLUMN for leaf in _tree.flatten(samples[0], _is_childless).values()
        ):
            samples *= count
        return BatchSkeleton(samples, columns, count)

    def share(self) -> "BatchBuffer":
        """Another reference to the same rows, for a thread to `close`."""
        return BatchBuffer(dict(self.fields), self.storing)

    def close(self) -> None:
        """Lets go of the memory, even if a traceback or a finished task still has this object."""
        self.fields = {}

    def lend(self) -> "BufferLoan":
        """For one task. It holds the slabs until a worker has opened and closed it."""
        tickets = {path: _core.lend(field.tensor) for path, field in self.fields.items()}
        layout = {path: field.layout for path, field in self.fields.items()}
        return BufferLoan({p: t for p, t in tickets.items() if t}, layout, self.storing)

    def recall(self) -> None:
        """Gives up the slabs for good: a worker may be writing to them still."""
        for field in self.fields.values():
            _core.recall(field.tensor)
        self.close()


class BufferLoan(NamedTuple):
    """A `BatchBuffer` on its way to another process."""

    tickets: dict[_tree.Path, tuple[int, ...]]
    layout: Layout
    storing: Storing

    def open(self) -> BatchBuffer:
        fields, target = {}, placement.choose()
        for path, ticket in self.tickets.items():
            try:
                data = _core.receive(ticket)
            except (RuntimeError, MemoryError) as error:
                raise TransportError(f"could not map the loader's batch: {error}") from None
            field = self.layout[path]
            rows = _core.Rows.over(data.view(field.dtype).view(-1, *field.shape), target)
            fields[path] = BufferRows(field, rows, target)
        return BatchBuffer(fields, self.storing)
