"""`Pad`."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, SupportsFloat, SupportsIndex, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _core
from ..._batch.columns import Column
from ..._batch.selection import Selection
from ..._compat import modes
from ..._errors import ArgumentError, ArgumentTypeError, MismatchError, RangeError, integer_argument
from ..field import Field
from ..lists import holds
from .conversion import FIRST_DIM, Conversion, ConvertingRule, Normalization, Numbers
from .reading import Reading

_LOWEST_DIM = -64


class Padded(NamedTuple):
    """What ``Pad(with_mask=True)`` returns.

    Attributes:
        data: The padded batch.
        mask: True on real data. It has the batch's dimension and the padded ones.
        lengths: int64. One length for each sample, or a row of them in the order of `dims`.
    """

    data: torch.Tensor
    mask: torch.Tensor
    lengths: torch.Tensor


def _integers(name: str, value: Any, least: int, count: int | None = None) -> object:
    """An int, or a tuple of `count` of them."""
    if not isinstance(value, Sequence):
        return integer_argument(name, value, least=least)
    if not value or len(value) != (count or len(value)):
        raise ArgumentError(f"{name}: expected one for each padded dimension, got {value!r}")
    return tuple(integer_argument(name, item, least=least) for item in value)


def _each(value: Any, count: int) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,) * count


@dataclasses.dataclass(frozen=True, repr=False)
class Pad(ConvertingRule):
    """Pads tensors, ndarrays or lists of numbers to one shape, and stacks them.

    Args:
        value: What to pad with. The dtype must be able to hold it. It is not normalised.
        side: Where the padding goes.
        multiple_of: Round the padded sizes up to a multiple of this.
        length: Pad to this size instead of the largest sample's. A larger sample is an error.
        dims: Which dimensions of a sample to pad, counted after `permute`. The others must agree,
            and `multiple_of` and `length` may have an entry for each. With None, those two and the
            mask apply to the first dimension. If there is no mask, any other ragged dimension is
            then padded to its largest size too.
        dtype: The dtype to cast to. Without it, lists get the dtype that ``torch.tensor`` gives.
        with_mask: Return a `Padded`, which has a mask and the lengths too.
        permute: As for `Stack`.
        scale: As for `Stack`.
        mean: As for `Stack`.
        std: As for `Stack`.
        channel_dim: As for `Stack`.

    Examples:
        >>> Pad(-1, side="left", multiple_of=4)([[1, 2, 3], [4]])
        tensor([[-1,  1,  2,  3],
                [-1, -1, -1,  4]])
    """

    value: complex | SupportsFloat = 0
    _: dataclasses.KW_ONLY
    side: Literal["left", "right"] = "right"
    multiple_of: SupportsIndex | Sequence[SupportsIndex] = 1
    length: SupportsIndex | Sequence[SupportsIndex] | None = None
    dims: SupportsIndex | Sequence[SupportsIndex] | None = None
    dtype: torch.dtype | None = None
    with_mask: bool = False
    permute: Sequence[SupportsIndex] | None = None
    scale: SupportsFloat | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    channel_dim: SupportsIndex = FIRST_DIM

    def __post_init__(self) -> None:
        value: Any = self.value
        if isinstance(value, (np.generic, np.ndarray, torch.Tensor)) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, (int, float, complex)):
            raise ArgumentTypeError(f"value: expected a number, got {value!r}")
        if self.side not in ("left", "right"):
            raise ArgumentError(f"side: expected 'left' or 'right', got {self.side!r}")
        self._check_conversion()
        if self.dtype is not None and not holds(self.dtype, value):
            raise RangeError(f"value: {self.dtype} cannot hold {value!r}")
        if self.dims is not None:
            self._set(dims=_integers("dims", self.dims, _LOWEST_DIM))
        count = len(_each(self.dims, 1))
        if len(set(_each(self.dims, 1))) < count:
            raise ArgumentError(f"dims: expected each dimension once, got {self.dims}")
        self._set(value=value, multiple_of=_integers("multiple_of", self.multiple_of, 1, count))
        if self.length is not None:
            self._set(length=_integers("length", self.length, 0, count))
            pairs = zip(_each(self.length, count), _each(self.multiple_of, count), strict=True)
            if any(length % multiple for length, multiple in pairs):
                raise ArgumentError(
                    f"length: {self.length} is not a multiple of {self.multiple_of}"
                )

    @functools.cached_property
    def _fills(self) -> dict[torch.dtype, bytes]:
        return {}

    @property
    def _number(self) -> complex:
        """`value`, which ``__post_init__`` has made a Python number."""
        return cast(complex, self.value)

    @property
    def _stacks_equal_shapes(self) -> bool:
        return self == _PLAIN

    def _apply(self, column: Column, field: Field) -> torch.Tensor | Padded:
        if _are_empty_lists(column):
            column = [self._nothing()] * len(column)
        left = self.side == "left"
        reading = Reading(
            column, field, self.dtype, len(self.permute or ()), left, computes=self._normalizes
        )
        conversion = self._conversion(reading, field)
        shapes = reading.shapes[:, conversion.order] if self.permute else reading.shapes
        given = self._padded_dims(reading, conversion.order, field)
        box, dims = self._box(shapes, given, field), sorted(given)
        real = {}
        for row, uneven in reading.uneven.items():
            real[row] = inner = uneven.transpose(conversion.order)
            self._check_evenness(inner, dims, field.at(row))

        data = self._copy(reading, conversion, box, field)
        for row, inner in real.items():
            padding = torch.from_numpy(~inner).to(data.device)
            window = data[row][_window(inner.shape, box, left)]
            window.copy_(torch.where(padding, window.new_full((), self._number), window))
        if not self.with_mask:
            return data

        shapes = reading.all_shapes()[:, conversion.order]
        lengths, mask_box = shapes[:, dims], [box[dim] for dim in dims]
        mask = _core.make_mask(lengths, mask_box, left, field.target)
        for row, inner in real.items():
            others = tuple(dim for dim in range(inner.ndim) if dim not in dims)
            mask.numpy()[row][_window(lengths[row], mask_box, left)] = inner.any(others)
        lengths = shapes[:, given if len(given) > 1 else given[0]]
        return Padded(
            data,
            mask if data.is_cpu else mask.to(data.device),
            _core.copy_array(lengths, field.target),
        )

    def _copy(
        self, reading: Reading, conversion: Conversion, box: list[int], field: Field
    ) -> torch.Tensor:
        order, dtype, via, normalization = conversion
        fill, left = self._fills.get(dtype) or self._make_fill(dtype, field), self.side == "left"
        sources = reading.sources(dtype, via)
        if not isinstance(sources, list):
            normalization = normalization and _for_padded_channels(normalization, box)
            return sources.pad(field.target, dtype, order, normalization, box, fill, left)
        data = sources[0].new_full((len(sources), *box), self._number, dtype=dtype)
        for row, tensor in enumerate(map(conversion.in_torch, sources)):
            data[row][_window(tensor.shape, box, left)] = tensor
        return data

    def _nothing(self) -> torch.Tensor:
        """Stands for an empty list where no sample shows the rank or the dtype."""
        rank = max(dim + 1 if dim >= 0 else -dim for dim in _each(self.dims or 0, 1))
        rank = len(self.permute or ()) or rank
        whole = holds(torch.int64, self._number) and isinstance(self._number, int)
        return torch.empty((0,) * rank, dtype=torch.int64 if whole else None, device="cpu")

    def _make_fill(self, dtype: torch.dtype, field: Field) -> bytes:
        if not holds(dtype, self._number):
            raise RangeError(
                f"{field.at(0)}: {dtype} cannot hold the fill value {self._number!r}.\n"
                "Pad with another value, or give Pad a dtype that holds it."
            )
        value = self._number
        if not (dtype.is_floating_point or dtype.is_complex):
            value = int(value.real)
        with modes.unwatched():
            element = torch.tensor([value], dtype=dtype, device="cpu")
            self._fills[dtype] = bytes(element.view(torch.uint8).tolist())
        return self._fills[dtype]

    def _padded_dims(self, reading: Reading, order: list[int], field: Field) -> list[int]:
        """In the order given. Raises if another dimension is ragged and may not be."""
        rank = reading.shapes.shape[1]
        if rank and self._pads_any:
            return [0]
        given = _each(self.dims or 0, 1)
        dims = [dim % rank for dim in given if -rank <= dim < rank]
        if len(set(dims)) < len(given):
            raise MismatchError(
                f"{field.at(0)}: cannot pad dims {given} of samples of rank {rank}."
            )
        if len(dims) < rank and not self._pads_any:
            others = [order[dim] for dim in range(rank) if dim not in dims]
            reading.require_equal(
                others, f"Pad(dims=...) must name each ragged dimension, not just {given}."
            )
        return dims

    @property
    def _pads_any(self) -> bool:
        return self.dims is None and not self.with_mask

    def _check_evenness(self, real: NDArray[np.bool_], dims: list[int], where: str) -> None:
        others = tuple(dim for dim in range(real.ndim) if dim not in dims)
        if not self._pads_any and (real.any(others) != real.all(others)).any():
            raise MismatchError(
                f"{where}: its inner lists differ in length.\n"
                "Pad(dims=...) must name each ragged dimension."
            )

    def _box(self, shapes: NDArray[np.int64], dims: list[int], field: Field) -> list[int]:
        """The shape of a padded sample."""
        box: list[int] = np.maximum.reduce(shapes).tolist()
        if self.length is None and self.multiple_of == 1:
            return box
        lengths, multiples = _each(self.length, len(dims)), _each(self.multiple_of, len(dims))
        for dim, length, multiple in zip(dims, lengths, multiples, strict=True):
            if length is not None and box[dim] > length:
                row = int((shapes[:, dim] > length).argmax())
                raise MismatchError(
                    f"{field.at(row)}: expected at most length={length} in dimension {dim}, got "
                    f"{shapes[row, dim]}.\nPad never cuts: shorten the sample, or raise the length."
                )
            box[dim] = -(-box[dim] // multiple) * multiple if length is None else length
        return box


_PLAIN = Pad()


def _are_empty_lists(column: Column) -> bool:
    if isinstance(column, Selection) and not (column.holds_lists and column.sources() is None):
        return False
    kinds = list, tuple
    return type(column[0]) in kinds and all(type(item) in kinds and not item for item in column)


def _for_padded_channels(normalization: Normalization, box: list[int]) -> Normalization:
    """With an entry for each channel of the box, which may have more than a sample."""
    if len(normalization.mean) == 1:
        return normalization
    count = max(box[normalization.channel_dim], 1)
    mean, std = (normalization.mean + (0.0,) * count), (normalization.std + (1.0,) * count)
    return normalization._replace(mean=mean[:count], std=std[:count])


def _window(shape: Iterable[int], box: list[int], left: bool) -> tuple[slice, ...]:
    """Where a sample lies in its box."""
    pairs = zip(shape, box, strict=True)
    return tuple(slice(n - size, n) if left else slice(size) for size, n in pairs)
