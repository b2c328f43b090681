"""Consumes a batch as a measurement should."""

from collections.abc import Mapping

import numpy as np
import torch

from .. import _core, _tree

_PAGE = 4096


def _is_leaf(value: object) -> bool:
    return not (isinstance(value, (list, tuple, Mapping)) or _tree.is_editable(value))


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
    return sum(map(_read_leaf, _tree.flatten(batch, _is_leaf).values()))
