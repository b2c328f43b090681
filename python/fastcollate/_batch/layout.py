"""Guesses from two samples which fields of a batch can be allocated before the rest are loaded."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._collate import containers
from .._collate.prefilled import can_edit, getter

_ARRAY_TYPES = (torch.Tensor, np.ndarray, np.memmap)  # those for which a row can stand in
_DEEPEST = 16
_LONGEST = 256  # a longer sequence is data, and not worth searching for arrays


class RowLayout(NamedTuple):
    kind: type
    shape: tuple[int, ...]
    dtype: torch.dtype


Layout = RowLayout | dict[Any, "Layout"]  # a dict has some of a container's keys


def has_keys(container: Any, keys: Any) -> bool:
    if type(keys) is range:
        return len(container) == len(keys)
    found = containers.keys_of(container)
    return bool(found == keys or set(found) == set(keys))


def agreed(one: Any, other: Any, count: int, outer: tuple[Any, ...] = ()) -> Layout | None:
    """The fields on which two samples agree, and that are large enough to gain in `count` rows."""
    if type(one) is not type(other):
        return None
    if type(one) in _ARRAY_TYPES:
        layout = _core.layout_of(one)
        if layout is None or layout != _core.layout_of(other):
            return None
        shape, dtype = layout
        has_attributes = type(one) is torch.Tensor and vars(one)
        if has_attributes or count * math.prod(shape) * dtype.itemsize < _core.SMALL_BYTES:
            return None
        return RowLayout(type(one), shape, dtype)
    if not can_edit(one) or len(outer) >= _DEEPEST or any(one is seen for seen in outer):
        return None
    keys, get = containers.keys_of(one), getter(one)
    if len(keys) > _LONGEST or not has_keys(other, keys):
        return None
    nodes = {key: agreed(get(one, key), get(other, key), count, (*outer, one)) for key in keys}
    return {key: node for key, node in nodes.items() if node} or None
