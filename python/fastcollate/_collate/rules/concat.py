"""`Concat`."""

import dataclasses
from typing import NamedTuple, SupportsIndex

import numpy as np
import torch

from ... import _core
from ..._batch.columns import Column
from ..._errors import MismatchError, integer_argument
from ..field import Field
from .base import ArrayRule, dtype_argument
from .reading import Reading


class Packed(NamedTuple):
    """What ``Concat(with_offsets=True)`` returns.

    Attributes:
        data: The joined samples.
        offsets: int64. Along the joined dimension, sample ``i`` runs from ``offsets[i]`` up to
            ``offsets[i + 1]``.
    """

    data: torch.Tensor
    offsets: torch.Tensor


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Concat(ArrayRule):
    """Joins tensors, ndarrays or lists of numbers along one dimension, as ``torch.cat`` does.

    Args:
        with_offsets: Return a `Packed`, which also says where each sample starts and ends.
        dim: The dimension to join along. The others must agree.
        dtype: The dtype to cast to. Without it, lists get the dtype that ``torch.tensor`` gives.

    Examples:
        >>> Concat(with_offsets=True)([[1, 2], [], [3]])
        Packed(data=tensor([1, 2, 3]), offsets=tensor([0, 2, 2, 3]))
    """

    with_offsets: bool = False
    dim: SupportsIndex = 0
    dtype: torch.dtype | None = None
    _keeps_rows = False

    def __post_init__(self) -> None:
        self._set(dim=integer_argument("dim", self.dim, least=-64))
        dtype_argument(self.dtype)

    def _apply(self, column: Column, field: Field) -> torch.Tensor | Packed:
        dim = int(self.dim)
        reading = Reading(column, field, self.dtype, empty_dim=dim)
        reading.refuse_uneven()
        rank = reading.shapes.shape[1]
        if not -rank <= dim < rank:
            got = f"samples of rank {rank}, which have no dim={dim}" if rank else "none"
            raise MismatchError(
                f"{field.at(0)}: Concat needs a dimension to join along, got {got}."
            )
        dim, dtype = dim % rank, self.dtype or reading.dtype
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
