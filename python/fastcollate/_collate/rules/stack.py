"""`Stack`."""

import dataclasses
from collections.abc import Sequence
from typing import SupportsFloat, SupportsIndex

import torch

from ..._batch.columns import Column
from ..._batch.layout import with_dims_in_order
from ..._batch.selection import Selection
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

    With `scale`, `mean` or `std`, the result is ``(x * scale - mean) / std``. The arithmetic is in
    float32, or in float64 if the samples or the result are float64. Casts round as torch's do.

    Args:
        dtype: The dtype to cast to. Without it, normalised integers get torch's default dtype, and
            lists the dtype that ``torch.tensor`` gives.
        permute: The new order of each sample's dimensions: (2, 0, 1) turns HWC into CHW.
        scale: One number to multiply by.
        mean: One number to subtract, or one for each channel, as a sequence, array or tensor.
        std: One number to divide by, or one for each channel.
        channel_dim: Which dimension of a sample has the channels, counted after `permute`: 1 for
            (T, C, H, W) clips. By default the first, with a warning if another has the same size.
        memory_format: ``torch.channels_last`` or ``torch.channels_last_3d``. Without it, the
            batch is contiguous.

    Examples:
        >>> Stack(permute=(1, 0), scale=0.5, mean=(0, 1))([np.uint8([[2, 4], [6, 8], [4, 4]])])
        tensor([[[1., 3., 2.],
                 [1., 3., 1.]]])
    """

    dtype: torch.dtype | None = None
    permute: Sequence[SupportsIndex] | None = None
    scale: SupportsFloat | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    channel_dim: SupportsIndex = FIRST_DIM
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

    def _stacked_dtype(self, column: Selection) -> torch.dtype | None:
        if self.permute or self.memory_format or self._normalizes or column.are_numbers:
            return None
        stored, dtype = column.stored.dtype, self.dtype or column.kind.dtype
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
        return with_dims_in_order(batch, (0, rank, *range(1, rank)))
