"""The cast, permutation and normalisation that `Stack` and `Pad` do during their copy."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray

from ..._errors import ArgumentError, ArgumentTypeError, MismatchError, integer_argument
from ..._pickling import stored_as
from ..field import Field
from .base import ArrayRule, dtype_argument
from .reading import Reading

Numbers = SupportsFloat | Sequence[SupportsFloat] | NDArray[Any] | torch.Tensor
_RESULTS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LOWEST_DIM = -64


@stored_as("DefaultDim")
class _DefaultDim(int):
    """A dimension that the user has not named."""


FIRST_DIM: int = _DefaultDim(0)


class Normalization(NamedTuple):
    scale: float
    mean: tuple[float, ...]  # one, or one for each channel
    std: tuple[float, ...]
    channel_dim: int


class Conversion(NamedTuple):
    """For one column."""

    order: list[int]
    dtype: torch.dtype
    via: torch.dtype | None  # in which the normalisation is computed
    normalization: Normalization | None

    def in_torch(self, sample: torch.Tensor) -> torch.Tensor:
        result = sample.permute(self.order).to(self.via or self.dtype)
        if self.normalization and result.numel():
            scale, mean, std, dim = self.normalization
            shape = [-1] + [1] * (result.ndim - 1 - dim) if len(mean) > 1 else []
            shift, divisor = (result.new_tensor(x).view(shape) for x in (mean, std))
            result = (result * scale - shift) / divisor
        return result.to(self.dtype)


class ConvertingRule(ArrayRule):
    """Subclasses declare these as their fields."""

    dtype: torch.dtype | None
    permute: Sequence[SupportsIndex] | None
    scale: SupportsFloat | None
    mean: Numbers | None
    std: Numbers | None
    channel_dim: SupportsIndex

    def _derived_attributes(self) -> set[str]:
        left_out = {"channel_dim"} if isinstance(self.channel_dim, _DefaultDim) else set()
        return super()._derived_attributes() | left_out

    def _check_conversion(self) -> None:
        dtype_argument(self.dtype)
        if self.permute is not None:
            self._set(permute=_permutation(self.permute))
        if self.scale is not None:
            scale, *more = _numbers("scale", self.scale)
            if more:
                raise ArgumentError(f"scale: expected one number, got {self.scale!r}")
            self._set(scale=scale)
        for name in ("mean", "std"):
            if getattr(self, name) is not None:
                self._set(**{name: _numbers(name, getattr(self, name))})
        if not isinstance(self.channel_dim, _DefaultDim):
            dim = integer_argument("channel_dim", self.channel_dim, least=_LOWEST_DIM)
            self._set(channel_dim=dim)
        mean, std = self._statistics
        if len({len(mean), len(std), 1}) > 2:
            raise ArgumentError(
                f"mean and std: expected one length, got {len(mean)} and {len(std)}"
            )
        if min(map(abs, std)) < (math.ulp(0) if self.dtype is torch.float64 else 2.0**-149):
            raise ArgumentError(f"std: cannot divide by zero, got {std}")
        if self._normalizes and self.dtype not in (None, *_RESULTS):
            raise ArgumentError(f"dtype: normalising needs one of {_RESULTS}, got {self.dtype}")

    @property
    def _normalizes(self) -> bool:
        return (self.scale, self.mean, self.std) != (None, None, None)

    @property
    def _statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        mean, std = self.mean, self.std
        return mean if isinstance(mean, tuple) else (0.0,), std if isinstance(std, tuple) else (
            1.0,
        )

    def _conversion(self, reading: Reading, field: Field) -> Conversion:
        rank = reading.shapes.shape[1]
        if self.permute is not None:
            reading.require_rank(len(self.permute), f"permute={self.permute}")
        order, dtype = list(map(int, self.permute or range(rank))), self.dtype or reading.dtype
        if not self._normalizes:
            return Conversion(order, dtype, None, None)
        if reading.dtype.is_complex:
            raise MismatchError(f"{field.at(0)}: cannot normalise {reading.dtype}.")
        dtype = dtype if dtype in _RESULTS else torch.get_default_dtype()
        via = torch.float64 if torch.float64 in (dtype, reading.dtype) else torch.float32
        mean, std = self._statistics
        count = max(len(mean), len(std))
        dim = self._channels(reading.shapes[:, order], count, field) if count > 1 else 0
        scale = 1.0 if self.scale is None else float(self.scale)
        mean, std = mean * (count // len(mean)), std * (count // len(std))
        return Conversion(order, dtype, via, Normalization(scale, mean, std, dim))

    def _channels(self, shapes: NDArray[np.int64], count: int, field: Field) -> int:
        """The dimension that has `count` channels in every sample that has any element."""
        dim, rank = int(self.channel_dim), shapes.shape[1]
        fits = (shapes == count) | (shapes == 0).any(axis=1, keepdims=True)
        if not (-rank <= dim < rank and fits[:, dim].all()):
            row = int(fits[:, dim].argmin()) if -rank <= dim < rank else 0
            name = "mean" if len(self._statistics[0]) > 1 else "std"
            raise MismatchError(
                f"{field.at(row)}: {name} has {count} values, one for each channel, but the shape "
                f"is {tuple(shapes[row].tolist())}.\n"
                f"The channel is dimension channel_dim={dim} of a sample, after permute."
            )
        left_out = isinstance(self.channel_dim, _DefaultDim)
        if left_out and (shapes[:, 1:] == count).all(axis=0).any():
            warnings.warn(
                f"fastcollate: {field.at(0)} has the shape {tuple(shapes[0].tolist())}, in which "
                f"several dimensions could be the {count} channels. Normalising along the first. "
                "Pass channel_dim to say which.",
                stacklevel=1,
            )
        return int(dim % rank)


def _numbers(name: str, value: object) -> tuple[float, ...]:
    try:
        array = value.detach().cpu().double() if isinstance(value, torch.Tensor) else value
        numbers = tuple(np.asarray(array).astype(np.float64, casting="safe").ravel().tolist())
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{name}: expected numbers, got {value!r}") from None
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ArgumentError(f"{name}: expected finite numbers, got {value!r}")
    return numbers


def _permutation(value: object) -> tuple[int, ...]:
    if not isinstance(value, Sequence):
        raise ArgumentTypeError(f"permute: expected a sequence of dimensions, got {value!r}")
    rank = len(value)
    order = tuple(
        integer_argument("permute", dim, least=-rank, most=rank - 1) % rank for dim in value
    )
    if len(set(order)) < rank:
        raise ArgumentError(f"permute: expected each dimension once, got {value!r}")
    return order
