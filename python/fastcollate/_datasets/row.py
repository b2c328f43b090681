"""`RowDataset`."""

import functools
from typing import Any

from .._batch.buffer import BatchBuffer
from .._collate.request import BatchRequest
from .._errors import ArgumentError
from .._readers.protocol import Batch, Reader
from .._readers.row_writer import RowWriter, describe
from .._readers.samples import SampleReader
from .base import InPlaceDataset


class RowDataset(InPlaceDataset):
    """A base class for datasets that write each sample straight into the batch.

    Implement ``__len__`` and `fill`.

    Args:
        like: An example sample: tensors, ndarrays and numbers, in tuples, lists, dicts and
            dataclasses. Only its structure, shapes and dtypes matter.
        zero: Clear each row before `fill`. Otherwise it starts with an earlier batch's bytes.
        check: Raise an error that names any field that `fill` leaves unwritten, even in part. This
            is slow, and may call `fill` several times for one index.
    """

    def __init__(self, like: object, *, zero: bool = False, check: bool = False) -> None:
        if zero and check:
            raise ArgumentError("zero=True writes every field, so check=True would find nothing")
        self.__described = describe(like)
        self.__zero, self.__check = zero, check
        vars(self).pop("_row_writer", None)  # of an earlier call

    def fill(self, index: int, row: Any) -> None:
        """Writes one sample into the batch.

        Args:
            index: Which sample.
            row: Has the structure of ``like``, with writable, contiguous views: a tensor for a
                tensor, an ndarray for an ndarray, and a 0-d ndarray for a number. A value that you
                assign to an item of a dict, list or dataclass is copied in. Do not keep the views.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement fill(index, row)")

    @functools.cached_property
    def _row_writer(self) -> RowWriter:
        return RowWriter(self.__described, self.__zero, self.__check)

    def _reader(self) -> Reader:
        return SampleReader(self, writer=self._row_writer)

    def _read(self, indices: Any, request: BatchRequest | None) -> Batch:
        if self._overrides("__getitem__", "__getitems__"):  # which has called ours
            return list(map(self._sample, indices))
        return self._reader().read(indices, request)

    def _sample(self, index: object) -> object:
        return self._row_writer.write(self, index, BatchBuffer({}), 0)
