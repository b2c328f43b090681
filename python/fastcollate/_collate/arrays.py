"""Columns of tensors and ndarrays that the extension does not take as they come."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .. import _core
from .._batch.columns import Column
from .._batch.layout import copy_with_strides
from .._compat import modes
from .._compat import tensors as plain_tensors
from .._errors import MismatchError, UnsupportedError
from .._memory import fallbacks
from .field import Field, type_name
from .scalars import is_listed_array

# Without the DLPack exchange API, reading a smaller tensor costs more than our copy saves.
_WORTH_DESCRIBING_BYTES = 16 << 10


def total_bytes(column: Column) -> int:
    """About, and 0 unless the items are arrays."""
    first = column[0]
    if isinstance(first, torch.Tensor):
        return len(column) * first.numel() * first.element_size()
    return len(column) * first.nbytes if isinstance(first, np.ndarray) else 0


def from_numpy(array: np.ndarray[Any, Any], where: str) -> torch.Tensor:
    """`where` names the array in a warning."""
    if hasattr(array, "mask") and np.ma.is_masked(array):
        warnings.warn(
            f"fastcollate: {where} has masked elements. A tensor has no mask, so the batch holds "
            "whatever lies under it. Return array.filled(value) from the dataset.",
            stacklevel=1,
        )
    plain = np.dtype(array.dtype.name)
    # Torch refuses, or warns of, anything else.
    array = np.asarray(array)
    odd_strides = any(stride < 0 or stride % plain.itemsize for stride in array.strides)
    if odd_strides or array.dtype != plain or not array.flags.writeable:
        array = array.astype(plain, order="K")
    return torch.as_tensor(array.view(plain))


def to_tensors(column: Column, field: Field) -> list[torch.Tensor]:
    """The items as tensors. As in torch, lists and numbers may follow an ndarray."""
    tensors = []
    for row, item in enumerate(column):
        try:
            if isinstance(item, np.ndarray):
                item = from_numpy(item, f"field {field.name}" if field.trail else "a sample")
            elif isinstance(column[0], np.ndarray):
                item = torch.as_tensor(item)
        except (TypeError, ValueError, RuntimeError):
            if not isinstance(item, np.ndarray):
                raise field.unsupported(column, row) from None
            raise UnsupportedError(
                f"{field.at(row)}: torch has no dtype for an array of {item.dtype}.\n"
                f"Convert it, or to get this field as a list use {field.with_rule('Keep()')}."
            ) from None
        if not isinstance(item, torch.Tensor):
            raise field.unsupported(column, row)
        if item.is_nested or item.layout != torch.strided:
            raise UnsupportedError(
                f"{field.at(row)}: sparse and nested tensors cannot be batched.\n"
                f"To get this field as a list, use {field.with_rule('Keep()')}."
            )
        tensors.append(item)
    return tensors


def common_dtype(tensors: list[torch.Tensor], field: Field) -> torch.dtype:
    """The dtype that torch.stack promotes them to."""
    dtype = tensors[0].dtype
    for row, tensor in enumerate(tensors):
        if tensor.dtype != dtype:
            try:
                dtype = torch.promote_types(dtype, tensor.dtype)
            except RuntimeError:
                raise MismatchError(
                    f"{field.at(row)}: expected dtype {dtype} as in the samples before it, got "
                    f"{tensor.dtype}, and torch has no dtype for both."
                ) from None
    return dtype


def needs_torch(tensors: list[torch.Tensor], field: Field) -> bool:
    """Whether torch must do the batching. Raises where it would crash or hang instead."""
    reason, detail = modes.WATCHED if modes.torch_is_watching() else None, ""
    for row, tensor in enumerate(tensors):
        if tensor.requires_grad and torch.is_grad_enabled() and get_worker_info() is not None:
            raise UnsupportedError(
                f"{field.at(row)}: the tensor requires grad, and autograd cannot leave a worker.\n"
                "Call detach() on it, or use num_workers=0."
            )
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            cause: str | None = "tensor subclass"
            detail = detail if reason else type_name(tensor)
        elif not (cause := plain_tensors.why_not_plain(tensor)) and plain_tensors.lacks_storage(
            tensor
        ):
            raise UnsupportedError(f"{field.at(row)}: the tensor's storage has been freed.")
        reason = reason or cause
    if reason:
        # Nobody could copy these faster than torch does.
        unavoidable = reason in ("not on the CPU", "autograd", "function transform")
        fallbacks.count(reason, detail, 0 if unavoidable else total_bytes(tensors))
    return reason is not None


def resolved(tensors: list[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Plain tensors of one dtype, whose bytes are their values."""
    return tuple(tensor.detach().resolve_conj().resolve_neg().to(dtype) for tensor in tensors)


def check_shapes(tensors: Column, field: Field) -> None:
    expected = tuple(tensors[0].shape)
    for row, tensor in enumerate(tensors):
        if tensor.shape != expected:
            raise MismatchError(
                f"{field.at(row)}: expected shape {expected} as in {field.sample(0)}, got "
                f"{tuple(tensor.shape)}.\n{field.advice_on_shapes(expected, tensor.shape)}"
            )


def _stack_in_torch(tensors: Sequence[torch.Tensor], field: Field) -> torch.Tensor:
    batch = torch.stack(tuple(tensors))
    if field.target.keeps_channels_last or batch.ndim < 5:
        return batch
    return batch.contiguous().view(-1).view(batch.shape)  # which resets the strides of size 1 too


def _stack_small_in_torch(column: Column, field: Field) -> torch.Tensor | None:
    first = column[0]
    if plain_tensors.direct or type(first) is not torch.Tensor or not field.target.ordinary:
        return None
    try:
        if first.nbytes >= _WORTH_DESCRIBING_BYTES or first.is_nested:
            return None
        batch = _stack_in_torch(tuple(column), field)
    except (TypeError, RuntimeError):
        return None  # the long way round words the error
    fallbacks.count("small tensors without the DLPack exchange API")
    return batch


def _stack_as_the_first(tensors: list[torch.Tensor], field: Field) -> torch.Tensor:
    """Returns what torch's workers make of mixed dtypes: a batch of the first sample's."""
    fallbacks.count("mixed dtypes in a worker")
    out = tensors[0].new_empty((len(tensors), *tensors[0].shape))
    return _core.copy_array(torch.stack(tensors, out=out), field.target)


def stack(column: Column, field: Field, narrows: bool = False) -> Any:
    """Returns the batch of a column that starts with a tensor or an ndarray.

    With `narrows`, mixed dtypes are cast to the first sample's, and otherwise they are promoted.
    """
    if not modes.torch_is_watching():
        batch = None if narrows else _stack_small_in_torch(column, field)
        if batch is None:
            batch = _core.stack_arrays(tuple(column), field.target, None)
        if batch is not None:
            return batch
    if isinstance(column[0], np.ndarray) and is_listed_array(column[0]):
        return list(column)
    if all(isinstance(item, np.ndarray) for item in column):
        check_shapes(column, field)  # before anything is converted
    tensors = to_tensors(column, field)
    check_shapes(tensors, field)
    if needs_torch(tensors, field):
        return _stack_in_torch(tensors, field)
    dtype = common_dtype(tensors, field)
    if narrows and dtype != tensors[0].dtype:
        return _stack_as_the_first(tensors, field)
    if field.target.keeps_channels_last and tensors[0].ndim in (4, 5):
        # The samples' own strides decide the batch's, and a cast could change those.
        return copy_with_strides(torch.stack(tensors).detach(), field.target)
    return _core.stack_arrays(resolved(tensors, dtype), field.target, None)
