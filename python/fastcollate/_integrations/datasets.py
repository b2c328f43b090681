"""Hugging Face's ``Dataset``."""

from collections.abc import Collection

from datasets import Dataset

from .._compat import libraries
from .._errors import Declined
from .._guards import Guards
from .._readers.protocol import Reader
from .._tables.hugging_face import HuggingFaceReader, is_transformed
from .transformed_datasets import TransformedReader


def reader_for(dataset: object, guards: Guards) -> Reader | None:
    if not isinstance(dataset, Dataset):
        return None
    methods = "__getitem__", "__getitems__", *libraries.HUGGING_FACE_INDEXING
    keeps = guards.keeps_methods(type(dataset), Dataset, *methods)
    if not keeps or any(guards.item(vars(dataset), name) for name in methods):
        raise Declined("its class has its own way to load")
    if is_transformed(dataset):
        return TransformedReader(dataset, guards)
    return HuggingFaceReader(dataset, None, guards)


def copying_methods(dataset: object) -> Collection[str]:
    """Returns the method with which the Trainer drops the columns that its model does not take."""
    return ("remove_columns",)
