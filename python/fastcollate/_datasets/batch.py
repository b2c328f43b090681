"""`BatchDataset`."""

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from .._collate.field import type_name
from .._errors import ArgumentTypeError, add_context, threads_argument
from . import indices as index_tools
from .array import ArrayDataset
from .base import InPlaceDataset, inherits
from .copying import load, load_and_copy
from .gather import Selection, gather
from .row_threads import RowThreadPool

_LOADING = "__getitem__", "__getitems__"


def _through_subset(subset: Subset[Any], indices: Any) -> Any:
    positions = index_tools.many(indices, len(subset.indices))
    if isinstance(subset.indices, (np.ndarray, torch.Tensor)):
        return subset.indices[positions]
    return [subset.indices[position] for position in positions.tolist()]


def _select(dataset: Any, indices: Any) -> Selection | None:
    """Where the samples lie, if all of them are just rows of arrays."""
    if inherits(dataset, TensorDataset, *_LOADING) and dataset.tensors:
        return Selection([tuple(dataset.tensors)], None, index_tools.many(indices, len(dataset)))
    if inherits(dataset, ArrayDataset, *_LOADING):
        return Selection([dataset.arrays], None, index_tools.many(indices, len(dataset)))
    if inherits(dataset, BatchDataset, *_LOADING):
        return _select(dataset.dataset, indices)
    if inherits(dataset, Subset, *_LOADING):
        return _select(dataset.dataset, _through_subset(dataset, indices))
    if inherits(dataset, ConcatDataset, *_LOADING):
        return _select_across(dataset, index_tools.many(indices, len(dataset)))
    return None


def _select_across(dataset: ConcatDataset[Any], indices: index_tools.Indices) -> Selection | None:
    starts = np.array([0, *dataset.cumulative_sizes])
    members = np.searchsorted(starts, indices, side="right") - 1
    tables: list[Any] = []
    parts, rows = np.empty_like(indices), np.empty_like(indices)
    for member in np.unique(members).tolist():
        chosen = members == member
        inner = _select(dataset.datasets[member], indices[chosen] - starts[member])
        if inner is None:
            return None
        parts[chosen] = len(tables) + (0 if inner.parts is None else inner.parts)
        rows[chosen] = inner.indices
        tables += inner.tables
    return Selection(tables, parts if len(tables) > 1 else None, rows)


class BatchDataset(InPlaceDataset):
    """Wraps a map-style dataset, and copies each sample into its row of the batch as it is loaded.

    `stack` and `Collate` take that batch as it is. Any other collate function gets the samples.
    Attributes other than ``dataset`` and ``threads`` are those of the wrapped dataset.

    Args:
        dataset: A ``TensorDataset``, also inside a ``Subset`` or a ``ConcatDataset``, is gathered
            as an `ArrayDataset` is.
        threads: How many threads load the rows of one batch. With more than one, the dataset must
            be thread-safe, and which sample gets which draw from a global random stream varies
            from run to run.
    """

    dataset: Any

    def __init__(self, dataset: Any, *, threads: int = 1) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise ArgumentTypeError(
                f"expected a map-style dataset, got {type_name(dataset)}. "
                "For an iterable one, use collate_fn=fastcollate.stack alone."
            )
        vars(self)["_crew"] = RowThreadPool(threads_argument(threads))
        self._wrap(dataset)

    def _wrap(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset
        # From Python 3.12, a check against a protocol, such as torchdata's, skips __getattr__.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(dataset, name) and not hasattr(type(self), name):
                vars(self)[name] = getattr(dataset, name)

    @property
    def threads(self) -> int:
        return self._crew.threads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name in vars(self) or hasattr(type(self), name)
        if not ours and hasattr(self, name):
            setattr(self.dataset, name, value)
        else:
            super().__setattr__(name, value)

    def __copy__(self) -> "BatchDataset":
        """Copies the wrapped dataset too, so that setting an attribute changes only one of them."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        duplicate._wrap(copy.copy(self.dataset))
        return duplicate

    def __len__(self) -> int:
        return len(self.dataset)

    def _sample(self, index: Any) -> Any:
        return load(self.dataset, index)

    def _samples(self, indices: Any, crew: RowThreadPool) -> Any:
        dataset = self.dataset
        while inherits(dataset, Subset, *_LOADING):
            dataset, indices = dataset.dataset, _through_subset(dataset, indices)
        selection = _select(dataset, indices)
        if selection and (samples := gather(selection)):
            return samples
        if inherits(dataset, InPlaceDataset, "__getitems__"):
            return dataset._load(indices, max(crew, dataset._crew, key=lambda c: c.threads))
        indices = index_tools.as_list(indices)
        if not getattr(dataset, "__getitems__", None):
            return load_and_copy(dataset, indices, crew)
        # In one call, since it may treat them as a batch. They then all exist, so copying them here
        # would gain nothing over the collate function's copy.
        try:
            return dataset.__getitems__(indices)
        except Exception as error:
            add_context(error, f"while loading the indices {indices} of {type(dataset).__name__}")
            raise


def beneath_wrappers(dataset: Any, indices: Any) -> tuple[Any, Any, RowThreadPool]:
    """The dataset inside any `Subset` and `BatchDataset`, its indices, and who is to load them."""
    crew = InPlaceDataset._crew
    while True:
        if inherits(dataset, Subset, *_LOADING):
            indices = _through_subset(dataset, indices)
        elif inherits(dataset, BatchDataset, *_LOADING):
            crew = max(crew, dataset._crew, key=lambda each: each.threads)
        else:
            return dataset, indices, crew
        dataset, indices = dataset.dataset, index_tools.as_list(indices)
