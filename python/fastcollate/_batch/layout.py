"""Which fields of a batch have a row of one shape and dtype for each sample."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core, _tree

_ARRAY_TYPES = (torch.Tensor, np.ndarray, np.memmap)  # those for which a row can stand in
_LONGEST = 256  # a longer sequence is data, and not worth searching for arrays


class FieldLayout(NamedTuple):
    kind: type[Any]  # that the field has in a sample: an array's or a number's
    shape: tuple[int, ...]
    dtype: torch.dtype
    # If set, the rows have that format and take only arrays of it. If None, they are row-major.
    channels_last: bool | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Layout = dict[_tree.Path, FieldLayout]


def _is_leaf(value: object) -> bool:
    return not _tree.is_editable(value) or (
        isinstance(value, (list, tuple)) and len(value) > _LONGEST
    )


def _field_layout(value: object) -> FieldLayout | None:
    found = _core.layout_of(value) if type(value) in _ARRAY_TYPES else None
    return found and FieldLayout(type(value), *found)


def infer_layout(samples: Sequence[object], least_row_bytes: int) -> Layout:
    """The arrays of at least that size on which these few samples agree."""
    layout = {}
    for path, value in _tree.flatten(samples[0], _is_leaf).items():
        field = _field_layout(value)
        if (
            field
            and field.row_bytes >= least_row_bytes
            and all(_field_layout(_tree.find(other, path)) == field for other in samples[1:])
        ):
            layout[path] = field
    return layout


def has_row_major_strides(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is contiguous, even by the strides of its dimensions of size 1."""
    dense = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride != dense:
            return False
        dense *= max(size, 1)
    return True


def with_dims_in_order(batch: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Permutes a new tensor's dimensions in place, so that the result is not a view."""
    permuted = batch.permute(tuple(order))
    return batch.as_strided_(permuted.shape, permuted.stride())


def copy_with_strides(dense: torch.Tensor, target: _core.Target) -> torch.Tensor:
    """Copies a tensor that has no gaps to the target, and keeps its strides."""
    copy = _core.copy_array(dense.as_strided((dense.numel(),), (1,)), target)
    return copy.as_strided_(dense.shape, dense.stride())


def overlap(one: object, other: object) -> bool:
    """Whether these are arrays that may share memory."""
    left, right = _core.span_of(one), _core.span_of(other)
    return bool(left and right and left[0] < right[1] and right[0] < left[1])


def without_aliased(layout: Layout, sample: object) -> Layout:
    """Without the fields that would change if another field of the sample were written to."""
    leaves = _tree.flatten(sample, _is_leaf).items()
    spans = [(span, path) for path, leaf in leaves if (span := _core.span_of(leaf))]
    aliased: set[_tree.Path] = set()
    end = 0
    furthest: _tree.Path = ()  # the field that reaches to there
    for (low, high), path in sorted(spans, key=lambda each: each[0]):
        if low < end:
            aliased |= {path, furthest}
        if high > end:
            end, furthest = high, path
    return {path: field for path, field in layout.items() if path not in aliased}
