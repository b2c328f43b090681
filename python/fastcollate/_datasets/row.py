"""`RowDataset`."""

from typing import Any

import torch

from .. import _core
from .._collate.field import Field
from .._collate.prefilled import Hollow, restore
from .._errors import (
    ArgumentError,
    UnwrittenError,
    add_context,
)
from .._memory import placement
from . import indices as index_tools
from .base import InPlaceDataset
from .row_threads import RowThreadPool
from .row_writer import RowBatch, describe

# Bytes to look for after `fill`. Data can match one by chance, but hardly all of them in turn.
_MARKS = (0xA5, 0x5A, 0xC3, 0x3C, 0x96, 0x69)


class RowDataset(InPlaceDataset):
    """A dataset that writes each sample straight into the batch. Implement ``__len__`` and `fill`.

    Args:
        like: An example sample: tensors, ndarrays and numbers, in tuples, lists, dicts and
            dataclasses. Only its structure, shapes and dtypes matter.
        zero: Clear each row before `fill`. Otherwise it holds part of an earlier batch.
        check: Raise an error that names any field that `fill` leaves unwritten, even in part. This
            is slow, and may call `fill` several times for one index.
    """

    def __init__(self, like: Any, *, zero: bool = False, check: bool = False) -> None:
        if zero and check:
            raise ArgumentError("zero=True writes every field, so check=True would find nothing")
        self.__described = describe(like, Field(_core.Target(1)))
        self.__zero, self.__check = zero, check

    def fill(self, index: int, row: Any) -> None:
        """Writes sample `index` to `row`.

        `row` mirrors ``like`` with writable, contiguous views: a tensor for a tensor, an ndarray
        for an ndarray, and a 0-d ndarray for a number. A value assigned to an item of a dict, list
        or dataclass is copied in. Do not keep the views.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement fill(index, row)")

    def _sample(self, index: Any) -> Any:
        index = index_tools.one(index, len(self))
        batch = RowBatch(self.__described, 1, placement.choose(pin_memory=False))
        self.__load(index, batch, 0)
        return restore(batch.hollow, batch.tree, 0)

    def _samples(self, indices: Any, crew: RowThreadPool) -> Any:
        numbers = index_tools.many(indices, len(self)).tolist()
        batch = RowBatch(self.__described, len(numbers), placement.choose())
        crew.run(len(numbers), lambda row: self.__load(numbers[row], batch, row))
        return Hollow([batch.hollow], batch.tree, len(numbers))

    def __load(self, index: int, batch: RowBatch, row: int) -> None:
        if self.__zero or self.__check:
            batch.mark(row, 0 if self.__zero else _MARKS[0])
        self.__fill(index, batch, row)
        if self.__check:
            self.__verify(index, batch.marked(row, _MARKS[0]))

    def __fill(self, index: int, batch: RowBatch, row: int) -> None:
        views = batch.views(row)
        try:
            batch.settle(views, self.fill(index, views), row)  # type: ignore[func-returns-value]
        except Exception as error:
            add_context(error, f"while filling index {index} of {type(self).__name__}")
            raise

    def __verify(self, index: int, suspects: list[torch.Tensor]) -> None:
        scratch = RowBatch(self.__described, 1, _core.Target(1))
        for mark in _MARKS[1:]:
            if not any(suspect.any() for suspect in suspects):
                return
            scratch.mark(0, mark)
            self.__fill(index, scratch, 0)
            suspects = [a & b for a, b in zip(suspects, scratch.marked(0, mark), strict=True)]
        for leaf, suspect in zip(scratch.leaves, suspects, strict=True):
            if suspect.any():
                raise UnwrittenError(
                    f"index {index}, {leaf.spec.name}: fill left {int(suspect.sum())} of "
                    f"{len(suspect)} elements unwritten.\nWrite them, or pass zero=True."
                )
