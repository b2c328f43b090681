"""Keeps a reader for each leaf of a dataset, for as long as its guards hold."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import TensorDataset

from .._batch.columns import Indices
from .._collate.request import BatchRequest
from .._errors import Declined
from .._guards import Guards
from .._memory import fallbacks
from . import resolver
from .columns import ArrayReader
from .indices import as_given, is_array
from .protocol import Batch, OwnDataset, Reader, Share, TakesIndexArrays, loads_as_written
from .samples import SampleReader

# Returns a leaf's reader, or raises `Declined`. It notes in the guards what it has relied on.
FindReader = Callable[[object, Guards], Reader]
NEEDS_SAMPLES = "the collate function needs samples"


class UnknownDataset(Declined):
    """The dataset's class makes its samples in a way of its own."""


def _have_equal_rows(arrays: object) -> bool:
    """Returns whether these are an array and others of its length. A subclass may hold anything."""
    if not (isinstance(arrays, (tuple, list)) and arrays and is_array(arrays[0])):
        return False
    if any(isinstance(each, torch.Tensor) and each.is_nested for each in arrays):
        return False
    return len(set(map(operator.length_hint, arrays))) == 1


def find_reader(dataset: object, guards: Guards) -> Reader:
    """Returns the reader of a ``TensorDataset``, or of one of our own datasets."""
    kind = type(dataset)
    if issubclass(kind, TensorDataset):
        keeps = guards.keeps_methods(kind, TensorDataset, "__getitem__", "__getitems__")
        keeps = keeps and not guards.item(vars(dataset), "__getitems__")
        if keeps and _have_equal_rows(tensors := guards.attribute(dataset, "tensors")):
            if isinstance(tensors, list):
                guards.contents(tensors)
            return ArrayReader(tuple(tensors), copies=False)
    elif issubclass(kind, OwnDataset):
        for name in ("__getitem__", "__getitems__"):
            guards.attribute(kind, name)
        guards.item(vars(dataset), "__getitems__")
        if loads_as_written(dataset):
            if isinstance(arrays := guards.attribute(dataset, "arrays"), dict):
                guards.contents(arrays)
            if not isinstance(reader := cast(OwnDataset, dataset)._reader(), SampleReader):
                return reader
    elif issubclass(kind, list):
        raise Declined(
            "its samples are Python objects",
            "For dicts of numbers, a TableDataset would hold no Python object for each sample.",
        )
    raise UnknownDataset("its own code makes each sample")


def _runs_users_code(reader: Reader | None) -> bool:
    return reader is not None and reader.runs_users_code


class _Choice(NamedTuple):
    leaf: object  # which keeps its id its own
    guards: Guards
    reader: Reader | None
    cause: str = ""  # why there is none
    advice: str = ""


class LeafReaders:
    """Reads a dataset's batches by way of the readers of its leaves. Threads may share it."""

    def __init__(self, dataset: object, find: FindReader = find_reader) -> None:
        self.dataset, self._find = dataset, find
        self._may_wrap = isinstance(dataset, resolver.MAY_WRAP)
        self._choices: dict[int, _Choice] = {}
        self._leaf_count = 1

    def reader_of(self, leaf: object) -> Reader:
        """Returns the reader for the leaf as it is now, or raises `Declined`."""
        choice = self._choices.get(id(leaf))
        if choice is None or not choice.guards.hold():
            choice = self._choose(leaf)
        if choice.reader is None:
            raise Declined(choice.cause, choice.advice)
        return choice.reader

    def _choose(self, leaf: object) -> _Choice:
        if id(leaf) not in self._choices and len(self._choices) >= self._leaf_count:
            present = set(map(id, resolver.leaves(self.dataset)))  # Some may have been replaced.
            present.add(id(leaf))
            self._choices = {key: c for key, c in self._choices.copy().items() if key in present}
            self._leaf_count = len(present)
        guards = Guards()
        guards.attribute(leaf, "__class__")
        try:
            choice = _Choice(leaf, guards, self._find(leaf, guards))
        except Declined as declined:
            choice = _Choice(leaf, guards, None, str(declined), declined.advice)
        before = self._choices.get(id(leaf), choice).reader
        if _runs_users_code(choice.reader) and before is not None and not before.runs_users_code:
            cause = f"{type(leaf).__name__}: its own code makes each sample"
            fallbacks.count("batch not built in place", cause)
        self._choices[id(leaf)] = choice
        return choice

    def read(self, indices: object, request: BatchRequest | None) -> Batch:
        """Returns the batch, or raises `Declined` if the dataset's own code must load it."""
        dataset, shares = self.dataset, []
        places = (
            resolver.map_indices(dataset, indices) if self._may_wrap else [(dataset, indices, None)]
        )
        for leaf, own, rows in places:
            reader = self.reader_of(leaf)
            if reader.runs_users_code and rows is None:
                return reader.read(cast(Indices, own), request)
            if reader.runs_users_code:
                return self._read_by_code(indices, request)
            if request is None and not reader.makes_samples:
                raise Declined(NEEDS_SAMPLES)
            numbers = resolver.checked(own, len(reader))
            if rows is None:
                return reader.read(numbers, request)
            shares.append(Share(reader, numbers, rows))
        kinds = {type(share.reader) for share in shares}
        if len(kinds) == 1:
            return kinds.pop().read_together(shares, request)
        if any(kind.makes_samples for kind in kinds):  # whose draws must come in the batch's order
            return self._read_by_code(indices, request)
        return Reader.read_together(shares, request)

    def _read_by_code(self, indices: Any, request: BatchRequest | None) -> Batch:
        """Reads a concatenation, inside any subsets, through its own ``__getitem__``."""
        inner, own, _ = resolver.unwrap_subsets(self.dataset, as_given(indices))
        return self.reader_of(inner).read(cast(Indices, own), request)


class HasReaders(TakesIndexArrays):
    """The base of a proxy. Its single attribute has a name that no dataset uses."""

    __slots__ = "__readers__", "__weakref__"
    __readers__: LeafReaders
