"""How we pickle a tensor: its storage or its bytes, a layout, and its attributes."""

import pickle
from collections.abc import Callable

import numpy as np
import torch

from .._compat import tensors

Reduced = tuple[Callable[..., torch.Tensor], tuple[object, ...]]


def is_plain(value: object) -> bool:
    """Returns whether the value is a tensor that `by_storage` and `by_value` keep in full."""
    return type(value) is torch.Tensor and not value.requires_grad and bool(tensors.describe(value))


def by_storage(tensor: torch.Tensor) -> Reduced:
    """Reduces a tensor to a view of its storage, which the pickler then deals with."""
    return _reduced(tensor.untyped_storage(), int(tensor.storage_offset()), tensor, tensor)


def by_value(tensor: torch.Tensor) -> Reduced:
    """Reduces a tensor, which must not be empty, to a buffer of its elements alone."""
    dense = tensor if tensor.is_contiguous() else tensor.clone()
    data = pickle.PickleBuffer(np.asarray(_Bytes(dense)))  # type: ignore[arg-type]
    return _reduced(data, 0, dense, tensor)


def _reduced(data: object, offset: int, view: torch.Tensor, original: torch.Tensor) -> Reduced:
    layout = tuple(view.shape), view.stride(), offset
    return _rebuild, (data, view.dtype, layout, vars(original) or None)


def _rebuild(
    data: object,
    dtype: torch.dtype,
    layout: tuple[tuple[int, ...], tuple[int, ...], int],
    attributes: dict[str, object] | None,
) -> torch.Tensor:
    shape, strides, offset = layout
    if isinstance(data, torch.UntypedStorage):
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(data, offset, shape, strides)
    else:
        tensor = torch.frombuffer(data, dtype=dtype).as_strided_(shape, strides)
    if attributes:
        vars(tensor).update(attributes)
    return tensor


class _Bytes:
    """Shows NumPy a dense tensor's memory. ``Tensor.numpy`` would make the tensor unresizable."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        data = tensor.data_ptr(), False
        self.__array_interface__ = {"data": data, "shape": (tensor.nbytes,), "typestr": "|u1"}
