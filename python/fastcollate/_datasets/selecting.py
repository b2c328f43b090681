"""Builds a batch from datasets that are only arrays, with one native gather for each field."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core, _tensors
from .._collate.field import Field
from .._collate.prefilled import Hollow, Slot
from .._memory import placement
from .indices import Indices

Arrays = tuple[Any, ...] | Mapping[str, Any]  # in the form of a sample


class Selection(NamedTuple):
    """Row i of the batch is sample ``indices[i]`` of ``tables[parts[i]]``, or of the only table."""

    tables: list[Arrays]
    parts: Indices | None
    indices: Indices


def _item_type(array: Any) -> type | None:
    """That of ``array[i]``, where a row of a batch can stand in for it."""
    if type(array) is torch.Tensor:
        return torch.Tensor
    if type(array) in (np.ndarray, np.memmap):
        return np.ndarray if array.ndim > 1 else array.dtype.type
    return None


def _keys(arrays: Arrays) -> Sequence[Any]:
    return range(len(arrays)) if isinstance(arrays, tuple) else list(arrays)


def _gather_field(key: Any, selection: Selection, target: _core.Target) -> Slot | None:
    """None if the arrays are not plain data, or differ from table to table."""
    tables, parts, indices = selection
    arrays = (tables[0][key],) if parts is None else tuple(table[key] for table in tables)
    kind = _item_type(arrays[0])
    if kind is None or (parts is not None and set(map(_item_type, arrays)) != {kind}):
        return None
    try:
        batch = _core.gather_rows(arrays, parts, indices, target)
    except MemoryError:
        raise Field(target).child(tables[0], key).out_of_memory(len(indices)) from None
    return None if batch is None else Slot(batch, kind)


def gather(selection: Selection) -> Hollow | list[Any] | None:
    """The samples, or None if the tables have different fields."""
    tables, parts, indices = selection
    keys, named = _keys(tables[0]), not isinstance(tables[0], tuple)
    if parts is not None and any(_keys(table) != keys for table in tables):
        return None
    slots = {}
    if not _tensors.torch_is_watching():
        target = placement.choose()
        for key in keys:
            if slot := _gather_field(key, selection, target):
                slots[key] = slot
    if len(slots) == len(keys):
        return Hollow([slots if named else tuple(slots.values())], slots, len(indices))

    samples = []
    for row, index in enumerate(indices.tolist()):
        table = tables[0 if parts is None else parts[row]]
        fields = {key: slots.get(key) or table[key][index] for key in keys}
        samples.append(fields if named else tuple(fields.values()))
    return Hollow(samples, slots, len(samples)) if slots else samples
