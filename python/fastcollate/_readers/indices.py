"""Checks indices, and tells one sample's from a batch's."""

import operator
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices
from .._errors import ArgumentTypeError, OutOfRangeError

_MASK_DTYPES = torch.bool, torch.uint8  # torch reads either as a mask


class SampledIndices(np.ndarray[Any, np.dtype[np.int64]]):
    """Stands for the list of Python integers that torch's sampler would have given."""


def as_given(indices: Iterable[object]) -> list[object]:
    """Returns the very index objects of a sampler, for code that may tell their types apart."""
    return indices.tolist() if isinstance(indices, SampledIndices) else list(indices)


def one(index: Any, length: int) -> int:
    """Returns one index counted from the start, or raises if it is out of range."""
    try:
        number = operator.index(index)
    except TypeError:
        raise ArgumentTypeError(f"expected an integer index, got {index!r}") from None
    if not -length <= number < length:
        raise OutOfRangeError(f"index {number} is out of range for a dataset of {length} samples")
    return number + length if number < 0 else number


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, torch.Tensor))


def _holds_integers(value: object, rank: int) -> bool:
    if isinstance(value, torch.Tensor):
        whole = not (value.is_floating_point() or value.is_complex())
        return value.ndim == rank and whole and value.dtype not in _MASK_DTYPES
    if isinstance(value, (np.ndarray, np.generic)):
        return value.ndim == rank and value.dtype.kind in "iu"
    return rank == 0 and type(value) is int


def integers(indices: Any, length: int) -> Indices | None:
    """Returns `one` of each index in a new array, or None unless each is plainly an integer."""
    if (checked := _core.read_indices(indices, length)) is not None:
        return checked
    if isinstance(indices, range) or _holds_integers(indices, 1):
        items = as_list(indices)
    elif not is_array(indices) and all(_holds_integers(each, 0) for each in indices):
        items = list(map(int, indices))
    else:
        return None
    checked = _core.read_indices(items, length)
    return np.array([one(item, length) for item in items], np.int64) if checked is None else checked


def look_up(held: Sequence[object], positions: Sequence[Any]) -> list[object]:
    """Returns what a ``Subset`` that holds these indices has at those positions."""
    try:
        return [held[position] for position in positions]
    except IndexError:
        integers(positions, len(held))  # which names the one that is out of range
        raise


def at(held: Any, positions: Indices) -> Any:
    """Does what `look_up` does, for positions that are in range. An array gives an array."""
    return held[positions] if is_array(held) else look_up(held, positions.tolist())


def _is_flag(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype in _MASK_DTYPES
    return isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_


def of_batch(index: Any, dataset: Sized) -> Any:
    """Returns the indices that a list, range, slice, array or mask stands for, or else None."""
    if isinstance(index, slice):
        return range(len(dataset))[index]
    if isinstance(index, list):
        is_mask = bool(index) and all(map(_is_flag, index))
    elif isinstance(index, (np.ndarray, torch.Tensor)) and index.ndim > 0:
        is_mask = _is_flag(index)
    else:
        return index if isinstance(index, range) else None
    if not is_mask:
        return index
    mask = np.array([each.tolist() if is_array(each) else each for each in as_list(index)])
    if mask.shape != (len(dataset),):
        raise OutOfRangeError(f"expected a mask of length {len(dataset)}, got shape {mask.shape}")
    return np.flatnonzero(mask)


def as_list(indices: Any) -> list[Any]:
    """Returns the indices as a list, with Python's numbers in place of an array's."""
    return indices.tolist() if isinstance(indices, (torch.Tensor, np.ndarray)) else list(indices)


def as_sampled(indices: object) -> list[object] | SampledIndices:
    """Returns what `as_list` does, but makes no Python number for each of a vector of int64."""
    if type(indices) is torch.Tensor and indices.dtype is torch.int64 and indices.is_cpu:
        indices = indices.clone().numpy()  # A NumPy view would keep the user's tensor from growing.
    if type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype == np.int64:
        return indices.view(SampledIndices)
    return as_list(indices)
