"""`Concat`."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch

from ... import _core
from ..._batch.columns import Column
from ..._errors import MismatchError
from ..field import Field
from .base import ArrayRule
from .reading import Reading


class Packed(NamedTuple):
    """Sample i is ``data[offsets[i]:offsets[i + 1]]``."""

    data: torch.Tensor
    offsets: torch.Tensor


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Concat(ArrayRule):
    """Joins the samples along their first dimension, as ``torch.cat`` does.

    >>> Concat(with_offsets=True)([[1, 2], [], [3]])
    Packed(data=tensor([1, 2, 3]), offsets=tensor([0, 2, 2, 3]))

    Args:
        with_offsets: Give a `Packed`, whose int64 offsets say where each sample starts and ends.
    """

    with_offsets: bool = False
    _keeps_rows = False

    def _apply(self, column: Column, field: Field) -> torch.Tensor | Packed:
        reading = Reading(column, field, None)
        reading.refuse_uneven()
        if reading.shapes.shape[1] == 0:
            raise MismatchError(f"{field.at(0)}: Concat needs a dimension to join along, got none.")
        reading.require_equal(slice(1, None), "Concat needs all but the first dimension to agree.")
        sources = reading.sources(reading.dtype)
        if isinstance(sources, list):
            data = torch.cat(sources).to(reading.dtype)
        else:
            data = sources.concat(field.target, reading.dtype)
        if not self.with_offsets:
            return data
        offsets = np.concatenate(([0], reading.all_shapes()[:, 0].cumsum()))
        return Packed(data, _core.copy_array(offsets, field.target))
