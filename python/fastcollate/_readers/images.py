"""Batches from datasets of labelled images, such as torchvision's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from .._batch.columns import BufferRows, Indices, NativeColumn, ValueColumn
from .._batch.layout import FieldLayout
from .._batch.picked import scratch
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.request import BatchRequest
from .._compat import collation
from .._errors import add_context
from .._images.batch import Group, render_batch
from .._images.pipeline import Pipeline
from .._images.sources import Images
from .._tree import Path
from .columns import by_member, inside, mapped
from .resolver import inherits


class LabelledImages(NamedTuple):
    """Sample i is ``(transform(image i), target_transform(labels[i]))``, in that order."""

    images: Images
    labels: list[Any]
    transform: Any
    target_transform: Any


# From indices that are in range. None if the dataset must load them itself.
ImageReader = Callable[[Indices], LabelledImages | None]


def _leaves(dataset: Any, indices: Any, rows: Indices) -> Iterator[tuple[Any, Any, Indices]]:
    """Each dataset inside, its own indices or None if they are not integers, and their rows."""
    dataset, subsets = inside(dataset)
    own = mapped(indices, subsets, len(dataset))
    if own is None or not inherits(dataset, ConcatDataset):
        yield dataset, own, rows
        return
    for member, chosen, within in by_member(dataset, own):
        yield from _leaves(member, within, rows[chosen])


def load_images(
    dataset: object,
    indices: Any,
    reader_of: Callable[[object], ImageReader | None],
    request: BatchRequest | None,
) -> BatchSkeleton | list[Any] | None:
    """A skeleton only if there is a request. None if the dataset must load the samples itself."""
    count, groups, found = len(indices), [], []
    for leaf, own, rows in _leaves(dataset, indices, np.arange(count, dtype=np.int64)):
        reader = None if own is None else reader_of(leaf)
        if reader is None or (read := reader(own)) is None:
            return None
        groups.append(Group(Pipeline(read.transform), read.images, rows))
        found.append(read)
    owners, positions = np.empty(count, np.int64), np.empty(count, np.int64)
    for number, group in enumerate(groups):
        owners[group.rows], positions[group.rows] = number, np.arange(len(group.rows))

    def label(row: int) -> Any:
        read = found[owners[row]]
        given = read.labels[positions[row]]
        return given if read.target_transform is None else read.target_transform(given)

    labels: list[Any] = []
    transforms_labels = any(read.target_transform is not None for read in found)
    target = request.target() if request else scratch()
    as_samples = request is None or request.shows_values
    after_row = (lambda row: labels.append(label(row))) if transforms_labels else None
    if (done := render_batch(groups, target, after_row, as_samples)) is None:
        groups[0].pipeline.count_as_fallback()
        places = zip(indices, owners.tolist(), positions.tolist(), strict=True)
        return [
            (_one_image(groups[owner], position, index), label(row))
            for row, (index, owner, position) in enumerate(places)
        ]
    if not transforms_labels:
        labels = found[0].labels if len(found) == 1 else list(map(label, range(count)))

    only_stacks = request and request.only_stacks and not collation.anything_registered()
    is_plain = done.kind.form is torch.Tensor or (only_stacks and done.stacks_to_plain_tensor())
    if as_samples or not is_plain:
        return list(zip(done.samples(), labels, strict=True))
    layout = FieldLayout(torch.Tensor, tuple(done.rows.tensor.shape[1:]), done.kind.dtype)
    columns: dict[Path, NativeColumn] = {
        (0,): BufferRows(layout, done.rows, target),
        (1,): ValueColumn(labels),
    }
    return BatchSkeleton([(IN_COLUMN, IN_COLUMN)], columns, count)


def _one_image(group: Group, position: int, index: int) -> Any:
    try:
        return group.pipeline.apply(group.images, position)
    except Exception as error:
        name = group.images.name(position)
        add_context(error, f"while loading index {index}" + (f", the image {name}" if name else ""))
        raise
