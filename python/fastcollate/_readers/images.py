"""Batches from datasets of labelled images, such as torchvision's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from .._batch.columns import BufferRows, Indices, NativeColumn, ValueColumn
from .._batch.layout import FieldLayout
from .._batch.picked import scratch
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.request import BatchRequest
from .._compat import collation
from .._errors import Declined, add_context
from .._images.batch import Group, render_batch
from .._images.pipeline import Pipeline
from .._images.sources import Images
from .._tree import Path
from .protocol import Batch, Finding, Reader, Share


class LabelledImages(NamedTuple):
    """Sample i is ``(transform(image i), target_transform(labels[i]))``, in that order."""

    images: Images
    labels: list[Any]
    transform: Any
    target_transform: Any


class ImageReader(Reader):
    """Reads a dataset of labelled images. `select` gives those at some indices."""

    makes_samples = True

    def __init__(self, dataset: Any, select: Callable[[Indices], LabelledImages | None]) -> None:
        self._dataset, self.select = dataset, select

    def __len__(self) -> int:
        return len(self._dataset)

    def findings(self) -> list[Finding]:
        if others := ", ".join(dict.fromkeys(Pipeline(self._dataset.transform).unknown_steps)):
            return [Finding(False, f"its images are transformed one by one, because of {others}")]
        return [Finding(True, "its images are decoded and transformed natively, on all threads")]

    def read(self, indices: Indices, request: BatchRequest | None) -> Batch:
        return self.read_together([Share(self, indices, np.arange(len(indices)))], request)

    @classmethod
    def read_together(cls, shares: Sequence[Share], request: BatchRequest | None) -> Batch:
        return _load_images(shares, request)


def _load_images(shares: Sequence[Share], request: BatchRequest | None) -> Batch:
    count, groups, found = sum(len(share.rows) for share in shares), [], []
    indices = np.empty(count, np.int64)
    for reader, own, rows in shares:
        if (read := cast(ImageReader, reader).select(own)) is None:
            raise Declined("its images are stored in an unusual way")
        groups.append(Group(Pipeline(read.transform), read.images, rows))
        found.append(read)
        indices[rows] = own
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
        places = zip(indices.tolist(), owners.tolist(), positions.tolist(), strict=True)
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
