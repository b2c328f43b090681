"""Tells whether a fast path has given what the code that it replaces gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def same(ours: Any, theirs: Any, *, strides: bool = True) -> bool:
    """Returns whether two results agree in types, the order of keys, dtypes and values.

    Tensors must also have the same strides, unless `strides` is false. NaN equals NaN.
    """
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, (torch.Tensor, np.ndarray)):
        if ours.dtype != theirs.dtype or ours.shape != theirs.shape:
            return False
        if strides and isinstance(ours, torch.Tensor) and ours.stride() != theirs.stride():
            return False
        return bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())
    if isinstance(ours, Mapping):
        return list(ours) == list(theirs) and all(
            same(ours[key], theirs[key], strides=strides) for key in ours
        )
    if isinstance(ours, (list, tuple)):
        return len(ours) == len(theirs) and all(
            same(left, right, strides=strides) for left, right in zip(ours, theirs, strict=True)
        )
    return bool(ours == theirs or (ours != ours and theirs != theirs))
