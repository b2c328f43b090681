"""The public `Transform`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._batch.columns import Column
from .._collate import lists, routing
from .._collate.field import Field
from .._compat import fetching
from .._compat.eager import eager
from .._errors import ArgumentTypeError, add_context
from .._guards import Guards
from .._memory import placement
from . import steps
from .batch import Group, ImageBatch
from .deferred import realized
from .pipeline import Pipeline, unusual_settings
from .sources import FOR_ONE_IMAGE, images_of, is_file, opened, stored_file


class _Planned(NamedTuple):
    transform: object
    guards: Guards
    pipeline: Pipeline


# These serve code that wraps one transform anew for each image. They hold none of the user's steps.
_recent: dict[int, _Planned] = {}
_MOST_RECENT = 16


class Transform(routing.ValueRule):
    """A rule that does what a torchvision transform does, with the same pixels and random draws.

    As a rule or as the ``collate_fn``, it makes a batch of images or of ``(image, label)`` samples.
    A direct call does what the wrapped transform does, so it can be a dataset's ``transform`` too.
    It also takes paths and encoded bytes, and loads those as ``ImageFolder`` does. A list that the
    wrapped transform cannot take, because it holds files or the transform is v1's, gives a batch.

    The usual steps of torchvision and timm are native. If there is no
    other step, the images are decoded and transformed on all threads, straight into the batch.

    Args:
        transform: A v1 or v2 transform. Later changes to it count.
    """

    _planned: _Planned | None = None

    def __init__(self, transform: Callable[..., object]) -> None:
        if not callable(transform) or isinstance(transform, type):
            raise ArgumentTypeError(f"expected a transform, got {transform!r}")
        self.transform = transform

    def __repr__(self) -> str:
        return f"Transform({self.transform!r})"

    def _derived_attributes(self) -> set[str]:
        return {*super()._derived_attributes(), "_planned"}

    def _pipeline(self) -> Pipeline:
        transform = self.transform
        planned = self._planned or _recent.get(id(transform))
        if planned is None or planned.transform is not transform or not planned.guards.hold():
            guards = Guards()
            planned = _Planned(transform, guards, Pipeline(transform, guards))
            if len(_recent) >= _MOST_RECENT:
                _recent.clear()
            if planned.pipeline.is_known:
                _recent[id(transform)] = planned
        self._planned = planned
        return planned.pipeline

    @eager
    def __call__(self, /, *inputs: object, **keywords: object) -> Any:
        if keywords or not inputs:
            return self.transform(*inputs, **keywords)
        sample = stored_file(inputs[0])
        if len(inputs) > 1:  # such as boxes and masks, which share the image's draws
            return self._apply(opened(sample) if is_file(sample) else sample, *inputs[1:])
        if isinstance(sample, list) and (fetching.caller_is_loader() or self._refuses(sample)):
            target = placement.choose(None, None, fetching.loader_pins())
            labelled = bool(sample) and _is_labelled(sample[0])
            return routing.collate(sample, target, {0: self} if labelled else self)
        if not is_file(sample) or unusual_settings():
            return self._apply(opened(sample))
        images = images_of([sample])
        try:
            return self._apply(next(images.open(FOR_ONE_IMAGE)))
        except Exception as error:
            if name := images.name(0):
                add_context(error, f"in the image {name}")
            raise

    def _refuses(self, samples: list[object]) -> bool:
        """Returns whether the wrapped transform has no meaning for this list."""
        firsts = [each[0] if type(each) is tuple and each else each for each in samples]
        if firsts and all(is_file(stored_file(each)) for each in firsts):
            return True
        first_steps = self._pipeline().steps[:1]
        return any(refuses(s.function) for s in first_steps for refuses in steps.list_refusals)

    def _apply(self, *inputs: object) -> object:
        if unusual_settings():
            return self.transform(*inputs)
        pipeline = self._pipeline()
        result = realized(pipeline(*inputs))
        pipeline.count_hand_overs()
        return result

    def _collate(self, column: Column, field: Field, stack: Callable[[Column], object]) -> object:
        def describe_row(row: int, path: str | None) -> str:
            where = f"in the image {path}, " if path else ""
            return f"{where}while transforming {field.at(row)}"

        group = Group(self._pipeline(), images_of(column), np.arange(len(column), dtype=np.int64))
        results = ImageBatch([group], field.target, False, describe_row).results
        return stack(results.samples()) if (batch := results.stacked()) is None else batch


def _describe_wrapper(step: object, guards: Guards) -> steps.Container | None:
    """Returns the transform inside a `Transform` that is a step of another pipeline."""
    if type(step) is not Transform:
        return None
    # With several inputs, it may have a file to open first.
    return steps.Container([guards.attribute(step, "transform")], lambda _: _for_real(step), True)


def _for_real(step: steps.Step) -> steps.Step:
    return lambda *inputs: step(*realized(inputs))


steps.finders.append(_describe_wrapper)


def _is_labelled(sample: object) -> bool:
    """Returns whether the sample is an image, followed only by numbers."""
    return type(sample) is tuple and len(sample) > 1 and all(map(lists.is_number, sample[1:]))
