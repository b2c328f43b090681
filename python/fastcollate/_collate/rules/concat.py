"""`Concat`."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch

from ... import _core
from ..._batch.columns import Column
from ..._errors import MismatchError, integer_argument
from ..field import Field
from .base import ArrayRule, dtype_argument
from .reading import Reading


class Packed(NamedTuple):
    """Sample i is ``data[offsets[i]:offsets[i + 1]]``, along the joined dimension."""

    data: torch.Tensor
    offsets: torch.Tensor


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Concat(ArrayRule):
    """Joins the samples along one of their dimensions, as ``torch.cat`` does.

    >>> Concat(with_offsets=True)([[1, 2], [], [3]])
    Packed(data=tensor([1, 2, 3]), offsets=tensor([0, 2, 2, 3]))

    Args:
        with_offsets: Give a `Packed`, whose int64 offsets say where each sample starts and ends.
        dim: The dimension to join along. The others must agree.
        dtype: Cast to this. Lists otherwise get the dtype that ``torch.tensor`` would give them.
    """

    with_offsets: bool = False
    dim: int = 0
    dtype: torch.dtype | None = None
    _keeps_rows = False

    def __post_init__(self) -> None:
        self._set(dim=integer_argument("dim", self.dim, least=-64))
        dtype_argument(self.dtype)

    def _apply(self, column: Column, field: Field) -> torch.Tensor | Packed:
        reading = Reading(column, field, self.dtype, empty_dim=self.dim)
        reading.refuse_uneven()
        rank = reading.shapes.shape[1]
        if not -rank <= self.dim < rank:
            got = f"samples of rank {rank}, which have no dim={self.dim}" if rank else "none"
            raise MismatchError(
                f"{field.at(0)}: Concat needs a dimension to join along, got {got}."
            )
        dim, dtype = self.dim % rank, self.dtype or reading.dtype
        joined = f"dimension {dim}" if dim else "the first dimension"
        reading.require_equal(
            [other for other in range(rank) if other != dim],
            f"Concat needs all but {joined} to agree.",
        )
        sources = reading.sources(dtype)
        if isinstance(sources, list):
            data = torch.cat([tensor.to(dtype) for tensor in sources], dim)
        else:
            data = sources.concat(field.target, dtype, range(rank), dim)
        if not self.with_offsets:
            return data
        offsets = np.concatenate(([0], reading.all_shapes()[:, dim].cumsum()))
        return Packed(data, _core.copy_array(offsets, field.target))
