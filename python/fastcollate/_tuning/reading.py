"""Consumes a batch as a measurement should."""

import gc
import types
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from .. import _core

_PAGE = 4096
_DEEPEST = 6
_EMPTY = str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, (torch.Tensor, np.ndarray, *_EMPTY)):
        return ()
    return value.values() if isinstance(value, Mapping) else gc.get_referents(value)


def _read_leaf(value: object) -> int:
    if isinstance(value, torch.Tensor):
        _core.touch(value)
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        value.ravel(order="K")[:: _PAGE // (value.itemsize or 1) or 1].copy()
        return value.nbytes
    return 0


def read(batch: object) -> int:
    """Reads from every page of each array, so that lazy mappings are paid for.

    Returns the bytes that the batch's arrays hold.
    """
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return _read_leaf(batch)
    if isinstance(batch, (list, tuple)):  # without the walk's cost, which would count as loading
        return sum(map(read, batch))
    if isinstance(batch, Mapping):
        return sum(map(read, batch.values()))
    if hasattr(type(batch), "to_data_list"):  # a batch of graphs
        return read(batch.to_dict())  # type: ignore[attr-defined]
    return 0 if isinstance(batch, _EMPTY) else _read_object(batch)


def _read_object(batch: object) -> int:
    """Of a class of the user's. What it refers to is followed only so far, and may be cyclic."""
    total, seen, level = 0, {id(batch)}, [batch]
    for _ in range(_DEEPEST):
        parts = {id(part): part for value in level for part in _parts(value)}
        level = [part for key, part in parts.items() if key not in seen]
        seen.update(parts)
        total += sum(map(_read_leaf, level))
    return total
