"""`Stack`."""

import dataclasses
from collections.abc import Sequence

import torch

from ..._batch.columns import Column
from ..._batch.picked import TypedColumn
from ..._errors import ArgumentError
from ..field import Field
from .conversion import FIRST_DIM, ConvertingRule, Numbers
from .reading import Reading, casts_safely

# For a format that puts the channels last, the rank of a sample.
_FORMATS = {
    None: None,
    torch.contiguous_format: None,
    torch.channels_last: 3,
    torch.channels_last_3d: 4,
}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Stack(ConvertingRule):
    """Stacks arrays, PIL images or lists of numbers, and converts them in the same copy.

    With `scale`, `mean` or `std`, the result is ``(x * scale - mean) / std``. It is computed in
    float32, or in float64 if the samples or the result are that, and then rounded as torch would.

    >>> Stack(permute=(1, 0), scale=0.5, mean=(0, 1))([np.array([[2, 4], [6, 8], [4, 4]], "u1")])
    tensor([[[1., 3., 2.],
             [1., 3., 1.]]])

    Args:
        dtype: Cast to this. By default, normalised integers get torch's default dtype.
        permute: The new order of each sample's dimensions: (2, 0, 1) makes HWC into CHW.
        scale: One number.
        mean: One number, or one for each channel.
        std: As `mean`.
        channel_dim: The dimension of a sample that has the channels, counted after `permute`. If it
            is left out and another dimension has as many entries, a warning says so.
        memory_format: ``torch.channels_last`` or ``torch.channels_last_3d``.
    """

    dtype: torch.dtype | None = None
    permute: Sequence[int] | None = None
    scale: float | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    channel_dim: int = FIRST_DIM
    memory_format: torch.memory_format | None = None

    def __post_init__(self) -> None:
        self._check_conversion()
        if self.memory_format not in tuple(_FORMATS):
            raise ArgumentError(
                f"memory_format: expected one of {tuple(_FORMATS)}, got {self.memory_format!r}"
            )

    @property
    def _is_plain_stack(self) -> bool:
        arguments = self.dtype, self.permute, self.memory_format
        return arguments == (None, None, None) and not self._normalizes

    @property
    def _stacks_equal_shapes(self) -> bool:
        return self._is_plain_stack

    def _stacked_dtype(self, column: TypedColumn) -> torch.dtype | None:
        if self.permute or self.memory_format or self._normalizes or column.are_numbers:
            return None
        stored, dtype = column.stored().dtype, self.dtype or column.kind.dtype
        return dtype if stored is column.kind.dtype and casts_safely(stored, dtype) else None

    def _apply(self, column: Column, field: Field) -> torch.Tensor:
        rank = len(self.permute) if self.permute else None
        reading = Reading(column, field, self.dtype, rank, computes=self._normalizes)
        reading.refuse_uneven()
        reading.require_equal(slice(None))
        if rank := _FORMATS[self.memory_format]:
            reading.require_rank(rank, str(self.memory_format))
        order, dtype, via, normalization = conversion = self._conversion(reading, field)

        sources = reading.sources(dtype, via)
        if isinstance(sources, list):
            batch = torch.stack(list(map(conversion.in_torch, sources)))
            return batch.contiguous(memory_format=self.memory_format or torch.contiguous_format)
        if not rank:
            return sources.stack(field.target, dtype, order, normalization)
        if normalization:
            normalization = normalization._replace(
                channel_dim=(normalization.channel_dim - 1) % rank
            )
        batch = sources.stack(field.target, dtype, order[1:] + order[:1], normalization)
        moved = batch.movedim(-1, 1)
        return batch.as_strided_(moved.shape, moved.stride())
