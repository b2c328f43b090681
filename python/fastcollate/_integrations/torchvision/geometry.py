"""Recorders for torchvision's commonest geometric steps, which also have native planners."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._compat import transforms
from ..._errors import Declined
from ..._images.deferred_image import DeferredImage
from ..._images.kinds import Kind, Size
from ..._images.planner import PlannerStep
from ..._images.recipe import Recipe
from ..._images.resizing import Resizer
from ..._images.steps import Recorder, draw
from .functions import functions_of
from .moves import Moves, Padding, integers, scaled_size

_CROP_ATTEMPTS = 10


class Geometry(Moves):
    """The moves of one step, for one kind of image."""

    def __init__(self, step: Any, kind: Kind) -> None:
        super().__init__(functions_of(step), kind)
        self.step = step

    @functools.cached_property
    def size(self) -> Size:
        height, width = integers(self.step.size, 2, least=1)
        return height, width

    def step_resizer(self) -> Resizer:
        return self.resizer(self.size, self.step.interpolation, self.step.antialias)

    def step_padding(self) -> Padding:
        fill = getattr(self.step, transforms.FILL if self.is_v2 else "fill", {})
        return Padding(self, {"unknown": 0} if fill == {} else fill, self.step.padding_mode)


def _flip(name: str, geometry: Geometry) -> Recorder:
    if not isinstance(geometry.step.p, (int, float)):
        raise Declined("has a probability that is not a number")
    probability = float(np.float32(geometry.step.p))  # Torch compares in the tensor's precision.

    def record(recipe: Recipe) -> None:
        if draw.fraction() < probability:
            geometry.flip(recipe, name)

    return Recorder(record, PlannerStep(name, probability=probability))


def _pad(geometry: Geometry) -> Recorder:
    padding, sides = geometry.step_padding(), integers(geometry.step.padding, 4)

    def record(recipe: Recipe) -> None:
        padding.check(recipe.size, sides)
        padding.record(recipe, sides)

    shortcut = PlannerStep("pad", padding=sides, border=padding.mode, fill=padding.colour)
    return Recorder(record, shortcut, max(sides))


def _center_crop(geometry: Geometry) -> Recorder:
    size, padding = geometry.size, Padding(geometry, 0, "constant")

    def record(recipe: Recipe) -> None:
        rows, cols = max(size[0] - recipe.size[0], 0), max(size[1] - recipe.size[1], 0)
        if (rows or cols) and geometry.kind.is_tensor and geometry.is_v2:
            raise Declined("gets a tensor that is smaller than the crop")  # It has its own padding.
        if rows or cols:
            padding.record(recipe, (cols // 2, rows // 2, cols - cols // 2, rows - rows // 2))
        geometry.crop_centre(recipe, size)

    return Recorder(record, PlannerStep("center_crop", size), max(size))


def _random_crop(geometry: Geometry) -> Recorder:
    step, size, padding = geometry.step, geometry.size, geometry.step_padding()
    sides, if_needed = integers(step.padding or 0, 4), bool(step.pad_if_needed)
    if geometry.is_v2:  # It keeps them as left, right, top and bottom.
        sides = sides[0::2] + sides[1::2]

    def lacking(recipe: Recipe) -> Size:
        (height, width), (left, top, right, bottom) = recipe.size, sides
        rows, cols = max(size[0] - top - height - bottom, 0), max(size[1] - left - width - right, 0)
        if (rows or cols) and not if_needed:
            raise Declined("gets an image that is smaller than the crop")
        padding.check(recipe.size, (left + cols, top + rows, right + cols, bottom + rows))
        return rows, cols

    def record_v1(recipe: Recipe) -> None:
        rows, cols = lacking(recipe)
        if step.padding is not None:
            padding.record(recipe, sides)
        if cols:
            padding.record(recipe, (cols, 0, cols, 0))
        if rows:
            padding.record(recipe, (0, rows, 0, rows))
        top = left = 0
        if recipe.size != size:  # On a small image, `get_params` would cost more than the pixels.
            top = draw.below(recipe.size[0] - size[0] + 1)
            left = draw.below(recipe.size[1] - size[1] + 1)
        geometry.crop(recipe, top, left, size)

    def record_v2(recipe: Recipe) -> None:
        lacking(recipe)
        drawn = transforms.parameter_function(step)([DeferredImage(recipe)])
        if drawn["needs_pad"]:
            padding.record(recipe, drawn["padding"])
        if drawn["needs_crop"]:
            geometry.crop(recipe, drawn["top"], drawn["left"], size)

    name, record = ("random_crop_v2", record_v2) if geometry.is_v2 else ("random_crop", record_v1)
    shortcut = PlannerStep(name, size, "", "", sides, if_needed, padding.mode, padding.colour)
    return Recorder(record, shortcut, max(*size, *sides))


def _resize(geometry: Geometry) -> Recorder | None:
    step = geometry.step
    if step.size is None:
        return None
    size, resizer = geometry.size, geometry.step_resizer()
    (most,) = integers(step.max_size or 0, 1)
    is_fixed = isinstance(step.size, (list, tuple)) and len(step.size) == 2
    if step.max_size is not None and (is_fixed or most <= size[0]):
        raise Declined("has a max_size that torchvision refuses")

    def record(recipe: Recipe) -> None:
        resizer.record(recipe, size if is_fixed else scaled_size(recipe.size, size[0], most))

    name, given = ("resize", size) if is_fixed else ("resize_short", (size[0], most))
    return Recorder(record, None if resizer.cause else PlannerStep(name, given, *resizer.arguments))


def _random_resized_crop(geometry: Geometry) -> Recorder:
    step, size, resizer = geometry.step, geometry.size, geometry.step_resizer()
    numbers = *step.scale, *step.ratio
    if len(numbers) != 4 or not all(isinstance(n, (int, float)) and n >= 0 for n in numbers):
        raise Declined("has an unusual scale or ratio")
    ratio = float(min(step.ratio)), float(max(step.ratio))

    logarithms = getattr(step, transforms.LOG_RATIO, torch.log(torch.tensor(step.ratio)))
    bounds = *map(float, step.scale), *logarithms.tolist()

    def rectangle(rows: int, cols: int) -> tuple[int, int, Size]:
        """Makes the library's draws, in a quarter of the time of its own function."""
        for _ in range(_CROP_ATTEMPTS):
            area = rows * cols * draw.between(*bounds[:2]).item()
            aspect = draw.between(*bounds[2:]).exp_().item()
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= rows and 0 < width <= cols:
                return draw.below(rows - height + 1), draw.below(cols - width + 1), (height, width)
        height = round(cols / ratio[0]) if cols / rows < ratio[0] else rows
        width = round(rows * ratio[1]) if cols / rows > ratio[1] else cols
        return (rows - height) // 2, (cols - width) // 2, (height, width)

    def record(recipe: Recipe) -> None:
        if min(recipe.size[1] / ratio[0], recipe.size[0] * ratio[1]) <= 0.5:
            raise Declined("may cut an empty crop from so small an image")
        geometry.crop(recipe, *rectangle(*recipe.size))
        resizer.record(recipe, size)

    name, arguments = "random_resized_crop", resizer.arguments
    shortcut = PlannerStep(name, size, *arguments, ratio=ratio, bounds=bounds)
    return Recorder(record, None if resizer.cause else shortcut)


_RESIZING = "size", "interpolation", "antialias"
_PADDING = "padding", "fill", transforms.FILL, "padding_mode"
# By the name of the class, each with the attributes that decide what the step does.
RECORDERS: dict[str, tuple[Callable[[Geometry], Recorder | None], tuple[str, ...]]] = {
    "Resize": (_resize, (*_RESIZING, "max_size")),
    "CenterCrop": (_center_crop, ("size",)),
    "RandomCrop": (_random_crop, ("size", "pad_if_needed", *_PADDING)),
    "RandomResizedCrop": (
        _random_resized_crop,
        (*_RESIZING, "scale", "ratio", transforms.LOG_RATIO),
    ),
    "RandomHorizontalFlip": (functools.partial(_flip, "flip_across"), ("p",)),
    "RandomVerticalFlip": (functools.partial(_flip, "flip_down"), ("p",)),
    "Pad": (_pad, _PADDING),
}
