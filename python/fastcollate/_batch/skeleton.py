"""What a dataset hands to one of our collate functions in place of a list of samples.

Nothing else ever gets one: a dataset makes it only for a fetcher that passes it straight on. So the
collate function may return a buffer as the batch, and no sample can be found to share its memory.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _tree
from .columns import Column, NativeColumn


class _Mark(enum.Enum):  # which keeps its identity through a pickle
    IN_COLUMN = enum.auto()


IN_COLUMN = _Mark.IN_COLUMN


class BatchSkeleton(NamedTuple):
    """The samples, with `IN_COLUMN` at the path of each of the columns."""

    samples: list[Any]  # one for each row, or one for all if it has nothing but such marks
    columns: dict[_tree.Path, NativeColumn]
    rows: int

    @classmethod
    def of_fields(cls, fields: Mapping[object, NativeColumn], rows: int) -> "BatchSkeleton":
        """Returns the skeleton of samples that are dicts of those fields."""
        paths = zip(fields)  # Each is a tuple of one key.
        columns: dict[_tree.Path, NativeColumn] = dict(zip(paths, fields.values(), strict=True))
        return cls([dict.fromkeys(fields, IN_COLUMN)], columns, rows)

    def beneath(self, path: _tree.Path) -> dict[_tree.Path, NativeColumn]:
        """Returns the columns at or inside that path, by their paths from there."""
        if path in self.columns:
            return {(): self.columns[path]}
        depth = len(path)
        return {at[depth:]: column for at, column in self.columns.items() if at[:depth] == path}

    def restore(self, part: Column, path: _tree.Path = ()) -> list[object]:
        """Returns the real values for `part`, which is what `samples` have at that path."""
        values = list(part) * (self.rows if len(part) == 1 else 1)
        if not (columns := self.beneath(path)):
            return values
        rows = zip(*(column.for_user() for column in columns.values()), strict=True)
        return [
            _tree.replace(value, dict(zip(columns, row, strict=True)))
            for value, row in zip(values, rows, strict=True)
        ]


def as_samples(samples: object) -> Any:
    """Returns the samples that a skeleton stands for, and anything else as it is."""
    return samples.restore(samples.samples) if type(samples) is BatchSkeleton else samples
