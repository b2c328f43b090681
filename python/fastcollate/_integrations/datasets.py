"""Hugging Face's ``Dataset``."""

from collections.abc import Collection

from datasets import Dataset

from .._batch.columns import Indices
from .._batch.picked import Form, TypedColumn
from .._batch.skeleton import BatchSkeleton
from .._collate.request import BatchRequest
from .._compat import libraries
from .._errors import Declined
from .._guards import Guards
from .._readers.columns import GATHERED
from .._readers.protocol import Finding, Reader
from .._tables.hugging_face import HuggingFaceTable, is_transformed


class _Reader(Reader):
    def __init__(self, dataset: Dataset) -> None:
        self._table = HuggingFaceTable(dataset)

    def __len__(self) -> int:
        return len(self._table)

    def read(self, indices: Indices, request: BatchRequest | None) -> BatchSkeleton:
        return BatchSkeleton.of_fields(self._table.read(indices), len(indices))

    def read_singly(self, indices: Indices, request: BatchRequest | None) -> BatchSkeleton:
        skeleton = self.read(indices, request)
        for column in skeleton.columns.values():
            if isinstance(column, TypedColumn):
                is_alike = column.kind.form is not Form.NUMPY
            else:
                is_alike = set(map(type, column)) == {str}
            if not is_alike:
                raise Declined("datasets gives a single row other types than a batch")
        return skeleton

    def findings(self) -> list[Finding]:
        return [GATHERED]


def reader_for(dataset: object, guards: Guards) -> Reader | None:
    if not isinstance(dataset, Dataset):
        return None
    methods = "__getitem__", "__getitems__", *libraries.HUGGING_FACE_INDEXING
    if not guards.keeps_methods(type(dataset), Dataset, *methods):
        raise Declined("its class has its own way to load")
    transformed = is_transformed(dataset)
    guards.condition(lambda: is_transformed(dataset) == transformed)
    if transformed:
        raise Declined(
            "its transform or format runs for each batch",
            "If the transform draws no random numbers, Dataset.map would do its work once.",
        )
    return _Reader(dataset)


def copying_methods(dataset: object) -> Collection[str]:
    """Returns the method with which the Trainer drops the columns that its model does not take."""
    return ("remove_columns",)
