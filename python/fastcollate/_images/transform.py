"""`Transform`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._batch.columns import Column
from .._collate import lists, routing
from .._collate.field import Field
from .._compat import fetching
from .._compat.eager import eager
from .._errors import ArgumentTypeError, add_context
from .._memory import placement
from .batch import Group, render_batch
from .pipeline import Pipeline
from .sources import Images, images_of, is_file, open_rgb, stored_file
from .steps import Wrapper


class Transform(Wrapper, routing.ValueRule):
    """A rule that does what a torchvision transform does, with the same pixels and random draws.

    It takes PIL images, uint8 arrays and tensors, paths, and encoded bytes. A file is loaded as
    ``ImageFolder`` loads it. On a list of images it returns their batch, and on one image that
    image's result, so it can also be a dataset's ``transform``. As a ``collate_fn`` it also takes
    ``(image, label)`` samples.

    Resizing, cropping, padding, flips, conversions and ``Normalize`` are native. If there is no
    other step, the images are decoded and transformed on all threads, straight into the batch.

    Args:
        transform: A v1 or v2 transform. It is read at each call, so later changes to it count.
    """

    def __init__(self, transform: Callable[..., Any]) -> None:
        if not callable(transform) or isinstance(transform, type):
            raise ArgumentTypeError(f"expected a transform, got {transform!r}")
        self.transform = transform

    def __repr__(self) -> str:
        return f"Transform({self.transform!r})"

    @eager
    def __call__(self, sample: Any, *others: Any) -> Any:
        sample = stored_file(sample)
        if others:  # such as boxes and masks
            return self.transform(_opened(sample), *others)
        if not isinstance(sample, list):
            return self._apply_to_one(Pipeline(self), images_of([sample]), 0, sample)
        target = placement.choose(None, None, fetching.loader_pins())
        labelled = bool(sample) and _is_labelled(sample[0])
        return routing.collate(sample, target, {0: self} if labelled else self)

    def _apply_to_one(self, pipeline: Pipeline, images: Images, position: int, sample: Any) -> Any:
        if isinstance(sample, (tuple, list, Mapping)):  # whose images, boxes and masks go together
            if isinstance(sample, (tuple, list)) and sample and is_file(sample[0]):
                sample = open_rgb(sample[0]), *sample[1:]
            return self.transform(sample)
        try:
            return pipeline.apply(images, position)
        except Exception as error:
            if name := images.name(position):
                add_context(error, f"in the image {name}")
            raise

    def _collate(self, column: Column, field: Field, stack: Callable[[Column], Any]) -> Any:
        pipeline, images, count = Pipeline(self), images_of(column), len(column)
        group = Group(pipeline, images, np.arange(count, dtype=np.int64))
        if (done := render_batch([group], field.target)) is not None:
            return done.rows.tensor if done.stacks_to_plain_tensor() else stack(done.samples())
        pipeline.count_as_fallback()
        results = []
        for row in range(count):
            try:
                sample = column[row] if type(images) is Images else None
                results.append(self._apply_to_one(pipeline, images, row, sample))
            except Exception as error:
                add_context(error, f"while transforming {field.at(row)}")
                raise
        return stack(results)


def _opened(image: Any) -> Any:
    return open_rgb(image) if is_file(image) else image


def _is_labelled(sample: object) -> bool:
    """An image, and then only numbers."""
    return type(sample) is tuple and len(sample) > 1 and all(map(lists.is_number, sample[1:]))
