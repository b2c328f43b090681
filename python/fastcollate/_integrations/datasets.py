"""Hugging Face's ``Dataset``."""

from typing import Any

from datasets import Dataset

from .._batch.skeleton import BatchSkeleton
from .._compat import libraries
from .._readers.resolver import Selector, inherits
from .._tables.hugging_face import HuggingFaceTable, is_transformed


def why_not_selected(dataset: Any) -> str | None:
    if not isinstance(dataset, Dataset):
        return None
    if not (inherits(dataset, Dataset) and libraries.indexes_like(type(dataset), Dataset)):
        return "its class has its own way to load"
    if is_transformed(dataset):
        return "its transform or format runs for each batch. Dataset.map would do that work once"
    return None


def selector_for(dataset: Any) -> Selector | None:
    if not isinstance(dataset, Dataset) or why_not_selected(dataset):
        return None
    table = HuggingFaceTable(dataset)

    def select(indices: Any) -> BatchSkeleton | None:
        if is_transformed(dataset):  # since it was optimized
            return None
        return BatchSkeleton.of_fields(table.read(indices), len(indices))

    return select
