"""The one way in which a batch is read from any dataset.

A `Reader` belongs to one dataset that holds samples. It gets that dataset's indices for a batch,
and the `BatchRequest` of the collate function that will receive the result. It returns a skeleton
of columns, of which as little as possible has been copied, or a list of samples. If the dataset's
own code has to load the batch, the reader raises `Declined` before it draws or changes anything.

`resolver` maps indices through ``Subset`` and ``ConcatDataset``, so no reader meets those.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from .._batch.columns import Indices
from .._batch.row_threads import RowThreadPool
from .._batch.selection import merged
from .._batch.skeleton import BatchSkeleton, as_samples
from .._collate.request import BatchRequest

Batch = BatchSkeleton | list[Any]
NO_THREADS = RowThreadPool(1)


class Finding(NamedTuple):
    """One line of ``explain``."""

    is_native: bool
    text: str
    advice: str = ""  # a change that would make it native, and would not change the batches


class Share(NamedTuple):
    """The samples that one reader gives to a batch."""

    reader: "Reader"
    indices: Indices  # in its dataset
    rows: Indices  # in the batch


class Reader(abc.ABC):
    """Reads batches from one dataset."""

    # Whether it is of use to a collate function that needs samples, for which the request is None.
    makes_samples: ClassVar[bool] = False
    # If so, `read` gets the very index objects that the dataset would get, in range or not.
    runs_users_code: ClassVar[bool] = False

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns how many samples can be read."""

    @abc.abstractmethod
    def read(self, indices: Indices, request: BatchRequest | None) -> Batch:
        """Returns the samples at these indices, which are in range."""

    @abc.abstractmethod
    def findings(self) -> list[Finding]:
        """Returns what `read` does natively and what it does not, from the choices that it uses."""

    def findings_for(self, request: BatchRequest | None) -> list[Finding]:
        """As `findings`, for a reader whose choices depend on the collate function."""
        return self.findings()

    def cache_advice(self) -> str:
        """Returns what ``cache=`` would take, or an empty string if it reads no image files."""
        return ""

    def read_singly(self, indices: Indices, request: BatchRequest | None) -> Batch:
        """As `read`, for a ``ConcatDataset``, which would ask for one sample at a time."""
        return self.read(indices, request)

    @classmethod
    def read_together(cls, shares: Sequence[Share], request: BatchRequest | None) -> Batch:
        """Returns a ``ConcatDataset``'s batch. A subclass gets only shares of its own readers."""
        batches = [reader.read_singly(indices, request) for reader, indices, _ in shares]
        order = np.concatenate([share.rows for share in shares]).argsort()
        pieces = [each for each in batches if isinstance(each, BatchSkeleton)]
        fields = [list(piece.columns) for piece in pieces]
        if len(pieces) < len(batches) or not fields[0] or fields.count(fields[0]) < len(fields):
            samples = [sample for batch in batches for sample in as_samples(batch)]
            return [samples[position] for position in order.tolist()]
        columns = {path: merged([p.columns[path] for p in pieces], order) for path in fields[0]}
        return BatchSkeleton(pieces[0].samples, columns, len(order))


class TakesIndexArrays:
    """Marks a dataset that shows a batch's indices to none of the user's code as they come."""

    __slots__ = ()


class OwnDataset(Dataset[Any], TakesIndexArrays):
    """What the readers ask of this package's datasets. Each holds samples, or wraps a dataset."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must implement __len__")

    def _reader(self) -> Reader:
        """Returns a reader for the samples that this dataset holds."""
        raise NotImplementedError

    def _wrapped(self) -> tuple[object, RowThreadPool] | None:
        """Returns the dataset that this one only wraps, and the threads that load its rows."""
        return None

    def _overrides(self, *methods: str) -> bool:
        """Returns whether a subclass has its own version of any, such as to add a transform."""
        raise NotImplementedError


def loads_as_written(dataset: object) -> bool:
    """Returns whether this is a dataset of ours, and no subclass has changed how it loads."""
    return isinstance(dataset, OwnDataset) and not dataset._overrides("__getitem__", "__getitems__")
