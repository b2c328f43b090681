"""Readers for datasets of arrays or columns. Each field is a selection, which its rule copies."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from typing import cast

import numpy as np

from .. import _tree
from .._batch.columns import Array, Indices, NativeColumn
from .._batch.selection import select_rows
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.request import BatchRequest
from .protocol import Batch, Finding, Reader, Share

SampleOfArrays = tuple[Array, ...] | dict[str, Array]  # each with a row for every sample
GATHERED = Finding(True, "its rows are gathered natively, with no Python for each sample")
_MOST_NAMED = 12


def column_findings(names: Iterable[Hashable], causes: Mapping[Hashable, str]) -> list[Finding]:
    """Returns a line for the columns that are gathered natively, and one for each cause why not."""
    groups: dict[str, list[Hashable]] = {"": []}
    for name in names:
        groups.setdefault(causes.get(name, ""), []).append(name)
    findings = []
    for cause, group in groups.items():
        more = f" and {len(group) - _MOST_NAMED} more" * (len(group) > _MOST_NAMED)
        named = f"column{'s' * (len(group) > 1)} {', '.join(map(repr, group[:_MOST_NAMED]))}{more}"
        if group:
            how = f"because {cause}" if cause else "gathered with no Python for each sample"
            findings.append(Finding(not cause, f"{named}, {how}"))
    return findings


class ArrayReader(Reader):
    """Reads the rows of arrays.

    Args:
        copies: Whether the user's code gets copies of the rows, and not views.
    """

    def __init__(self, arrays: SampleOfArrays, copies: bool) -> None:
        self._arrays, self._copies = arrays, copies
        self._fields = list(enumerate(arrays) if isinstance(arrays, tuple) else arrays.items())
        is_tuple = isinstance(arrays, tuple)
        self._marks = (IN_COLUMN,) * len(arrays) if is_tuple else dict.fromkeys(arrays, IN_COLUMN)

    def __len__(self) -> int:
        return int(self._fields[0][1].shape[0])

    def read(self, indices: Indices, request: BatchRequest | None) -> BatchSkeleton:
        columns: dict[_tree.Path, NativeColumn] = {}
        for key, array in self._fields:
            columns[key,] = select_rows((array,), None, indices, self._copies)
        return BatchSkeleton([self._marks], columns, len(indices))

    def findings(self) -> list[Finding]:
        return [GATHERED]

    @classmethod
    def read_together(cls, shares: Sequence[Share], request: BatchRequest | None) -> Batch:
        readers = [cast(ArrayReader, share.reader) for share in shares]
        marks, count = readers[0]._marks, sum(len(share.rows) for share in shares)
        if any(_tree.keys(reader._marks) != _tree.keys(marks) for reader in readers):
            return super().read_together(shares, request)
        parts, indices = np.empty(count, np.int64), np.empty(count, np.int64)
        for number, share in enumerate(shares):
            parts[share.rows], indices[share.rows] = number, share.indices
        columns: dict[_tree.Path, NativeColumn] = {}
        for fields in zip(*(reader._fields for reader in readers), strict=True):
            arrays = tuple(array for _, array in fields)
            columns[fields[0][0],] = select_rows(arrays, parts, indices, copies=False)
        return BatchSkeleton([marks], columns, count)


class ColumnReader(Reader):
    """Reads a dataset that can give each field of a batch as a column."""

    def __init__(
        self,
        dataset: Sized,
        select: Callable[[Indices], BatchSkeleton],
        findings: Callable[[], list[Finding]] = lambda: [GATHERED],
    ) -> None:
        self._dataset, self._select, self._findings = dataset, select, findings

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, indices: Indices, request: BatchRequest | None) -> BatchSkeleton:
        return self._select(indices)

    def findings(self) -> list[Finding]:
        return self._findings()
