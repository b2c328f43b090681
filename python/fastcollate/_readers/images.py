"""Reads batches from datasets of labelled images, such as torchvision's."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from .._batch.columns import Indices, NativeColumn, ValueColumn
from .._batch.selection import scratch
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.request import BatchRequest
from .._errors import Declined
from .._images.batch import Group, ImageBatch
from .._images.cache_size import FILES_TO_MEASURE, cache_advice, sizes_of
from .._images.kinds import Kind, Pillow
from .._images.pipeline import Pipeline, unusual_settings
from .._images.rehearsal import Rehearsal
from .._images.sources import Files, Frames, Images, decoder_obstacle
from .._tree import Path
from .protocol import Batch, Finding, Reader, Share

LabelledImages = tuple[Images, list[object]]


def step_findings(pipeline: Pipeline, kind: Kind, goes_in_turn: bool = False) -> list[Finding]:
    """Returns what is native in a pipeline, and what is not, for images of that kind."""
    rehearsal, findings = Rehearsal(pipeline, kind), []
    if unrecorded := "; ".join(rehearsal.unrecorded):
        text = f"its images are transformed one by one, because of {unrecorded}"
        findings.append(Finding(False, text))
    findings += (Finding(False, f"the library runs {each}") for each in rehearsal.without_kernel)
    if not (findings or goes_in_turn):
        findings.append(Finding(True, "its images are transformed natively, on all threads"))
    elif rehearsal.native:
        findings.append(Finding(True, "its other steps, where they get grey or RGB bytes"))
    return findings


class ImageReader(Reader):
    """Reads a dataset whose sample is ``(transform(image), target_transform(label))``.

    Args:
        dataset: It has a length and a ``target_transform``.
        select: Returns the images and labels at some indices, and loads nothing.
        pipeline: The steps of the dataset's transform.
    """

    makes_samples = True

    def __init__(
        self, dataset: Any, select: Callable[[Indices], LabelledImages], pipeline: Pipeline
    ) -> None:
        self._dataset, self._select, self._pipeline = dataset, select, pipeline

    def __len__(self) -> int:
        return len(self._dataset)

    def findings(self) -> list[Finding]:
        try:
            images, _ = self._select(np.arange(min(len(self), 1)))
        except Declined as declined:
            return [Finding(False, str(declined))]
        if obstacle := unusual_settings():
            return [Finding(False, f"its images are transformed one by one: {obstacle}")]
        findings = []
        if images.obstacle:
            findings.append(Finding(False, f"its images go one by one, because {images.obstacle}"))
        elif isinstance(images, Files) and (obstacle := decoder_obstacle()):
            findings.append(Finding(False, f"Pillow decodes its files on all threads: {obstacle}"))
        elif isinstance(images, Files):
            findings.append(Finding(True, "its JPEGs are decoded. Pillow decodes any other file"))
        kind = images.kind if isinstance(images, Frames) else Kind(Pillow, 3)
        return findings + step_findings(self._pipeline, kind, bool(images.obstacle))

    def cache_advice(self) -> str:
        spread = np.linspace(0, len(self) - 1, min(len(self), FILES_TO_MEASURE)).astype(np.int64)
        with contextlib.suppress(Declined):
            if isinstance(images := self._select(spread)[0], Files):
                paths = list(map(images.name, range(len(spread))))
                return cache_advice(self._pipeline, len(self), sizes_of(paths))
        return ""

    def read(self, indices: Indices, request: BatchRequest | None) -> Batch:
        return self.read_together([Share(self, indices, np.arange(len(indices)))], request)

    @classmethod
    def read_together(cls, shares: Sequence[Share], request: BatchRequest | None) -> Batch:
        count, groups = sum(len(share.rows) for share in shares), []
        indices = np.empty(count, np.int64)
        labels: list[object] = [None] * count
        label_transforms: dict[int, Callable[[object], object]] = {}
        for share in shares:
            reader, rows = cast(ImageReader, share.reader), share.rows
            images, own_labels = reader._select(share.indices)
            groups.append(Group(reader._pipeline, images, rows))
            indices[rows] = share.indices
            if len(shares) == 1:
                labels = own_labels
            else:
                for row, label in zip(rows.tolist(), own_labels, strict=True):
                    labels[row] = label
            if (function := reader._dataset.target_transform) is not None:
                label_transforms |= dict.fromkeys(rows.tolist(), function)

        def transform_label(row: int) -> None:
            if row in label_transforms:
                labels[row] = label_transforms[row](labels[row])

        def describe_row(row: int, path: str | None) -> str:
            return f"while loading index {indices[row]}" + (f", the image {path}" if path else "")

        target = request.target() if request else scratch()
        is_shown = request is None or request.shows_values
        after_row = transform_label if label_transforms else None
        results = ImageBatch(groups, target, is_shown, describe_row, after_row).results
        if (column := results.column(request)) is None:
            return list(zip(results.samples(), labels, strict=True))
        columns: dict[Path, NativeColumn] = {(0,): column, (1,): ValueColumn(labels)}
        return BatchSkeleton([(IN_COLUMN, IN_COLUMN)], columns, count)
