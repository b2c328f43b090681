"""Recorders for torchvision's transforms, v1 and v2, which are known by their exact classes.

To add a step, write a function that returns its `Recorder`, and list it in `_GEOMETRIC` with the
attributes that decide what the step does. A step that only maps values needs just its attributes.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional as v1_functions

from ..._compat import transforms
from ..._errors import Declined
from ..._guards import Guards
from ..._images.deferred_image import DeferredImage
from ..._images.kinds import Kind, Pillow, Size
from ..._images.planner import PlannerStep
from ..._images.recipe import LibraryCall, Operation, Recipe, Table, source_of
from ..._images.resizing import Resizer
from ..._images.steps import KnownStep, Recorder, Step, draw, mapping_recorder
from . import patches

_LONGEST_SIDE = 1 << 24
_BORDERS = "constant", "edge", "reflect", "symmetric"
_Sides = tuple[int, ...]  # left, top, right and bottom


def _integers(value: object, count: int, least: int = 0, most: int = _LONGEST_SIDE) -> _Sides:
    """Returns a number or a short sequence as `count` integers, by repeating it."""
    values = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    usual = all(type(each) is int and least <= each <= most for each in values)
    if not (values and usual) or count % len(values):
        raise Declined(f"has the unusual setting {value!r}")
    return values * (count // len(values))


class _Geometry:
    """Records the parts that torchvision's geometric steps are made of, for one step and input."""

    def __init__(self, step: Any, kind: Kind) -> None:
        if not (kind.is_tensor or kind.form is Pillow):
            raise Declined("gets an ndarray")
        self.step, self.kind, self.is_v2 = step, kind, ".v2." in type(step).__module__
        if not self.is_v2 and kind.form not in (Pillow, torch.Tensor):
            raise Declined("is of v1 and gets a tv_tensor, whose class it may drop")
        self.functions: Any = v1_functions
        if self.is_v2:
            from torchvision.transforms.v2 import functional

            self.functions = functional
        functions = self.functions
        self._crop: LibraryCall = lambda image, op: functions.crop(image, *op.arguments, *op.size)

    @functools.cached_property
    def size(self) -> Size:
        height, width = _integers(self.step.size, 2, least=1)
        return height, width

    def crop(self, recipe: Recipe, top: int, left: int, size: Size) -> None:
        recipe.add("crop", size, (top, left), self._crop)

    def resizer(self) -> Resizer:
        step, functions = self.step, self.functions
        name = getattr(step.interpolation, "value", step.interpolation)
        if type(name) is int or isinstance(name, Image.Resampling):  # such as Image.BICUBIC
            name = {int(each): each.name.lower() for each in Image.Resampling}.get(name, "")
        if self.kind.form is Pillow and step.antialias is False:
            raise Declined("warns of antialias=False")

        def resize(image: object, operation: Operation) -> object:
            size = list(operation.size)
            return functions.resize(image, size, step.interpolation, antialias=step.antialias)

        if self.kind.is_tensor and name != "nearest" and not (self.is_v2 and step.antialias):
            return Resizer((name, ""), resize, "torch resizes these tensors in floating point")
        return Resizer.checked(self.kind, self.size, name, resize)

    def through_pillow(self) -> Recorder:
        """Returns a recorder that runs the step itself. It suits one that only calls methods."""

        def record(recipe: Recipe) -> Recipe:
            result = self.step(DeferredImage(recipe))
            if isinstance(result, DeferredImage):
                return result.recipe
            source = source_of(result)
            assert source is not None
            return Recipe(source)

        return Recorder(record)


class _Padding:
    """Records a step's borders."""

    def __init__(self, geometry: _Geometry, fill: object, mode: str) -> None:
        if isinstance(fill, dict) and list(fill) == ["others"]:
            fill = fill["others"]
        takes_colour = geometry.kind.form is Pillow or (geometry.is_v2 and mode == "constant")
        if mode not in _BORDERS or (isinstance(fill, (list, tuple)) and not takes_colour):
            raise Declined("has an unusual fill or padding_mode")
        numbers = fill
        if geometry.is_v2 and isinstance(fill, list):  # Its constructor has made them floats.
            numbers = [int(each) if each == int(each) else each for each in fill]
        self.colour = _integers(_integers(numbers or 0, geometry.kind.channels, most=255), 3)
        self.mode, self._fill, self._functions = mode, fill, geometry.functions
        self._call: LibraryCall = self._pad

    @classmethod
    def of_step(cls, geometry: _Geometry) -> "_Padding":
        step = geometry.step
        fill = getattr(step, transforms.FILL if geometry.is_v2 else "fill", {})
        return cls(geometry, {"unknown": 0} if fill == {} else fill, step.padding_mode)

    def _pad(self, image: object, operation: Operation) -> object:
        top, left, *_, right, bottom = operation.arguments
        return self._functions.pad(image, [left, top, right, bottom], self._fill, self.mode)

    def check(self, size: Size, sides: _Sides) -> None:
        """Raises `Declined` for a mirrored border as wide as the image, which has its own rules."""
        if self.mode in _BORDERS[2:] and (
            max(sides[1::2]) >= size[0] or max(sides[::2]) >= size[1]
        ):
            raise Declined("mirrors a border that is as wide as the image")

    def record(self, recipe: Recipe, sides: _Sides) -> None:
        (left, top, right, bottom), (height, width) = sides, recipe.size
        arguments = top, left, self.mode, *self.colour, right, bottom
        recipe.add("pad", (top + height + bottom, left + width + right), arguments, self._call)


def _flip(name: str, function_name: str, geometry: _Geometry) -> Recorder:
    if not isinstance(geometry.step.p, (int, float)):
        raise Declined("has a probability that is not a number")
    probability = float(np.float32(geometry.step.p))  # Torch compares in the tensor's precision.
    function = getattr(geometry.functions, function_name)

    def flip(image: object, _: Operation) -> object:
        return function(image)

    def record(recipe: Recipe) -> None:
        if draw.fraction() < probability:
            recipe.add(name, recipe.size, (), flip)

    return Recorder(record, PlannerStep(name, probability=probability))


def _pad(geometry: _Geometry) -> Recorder:
    padding, sides = _Padding.of_step(geometry), _integers(geometry.step.padding, 4)

    def record(recipe: Recipe) -> None:
        padding.check(recipe.size, sides)
        padding.record(recipe, sides)

    shortcut = PlannerStep("pad", padding=sides, border=padding.mode, fill=padding.colour)
    return Recorder(record, shortcut, max(sides))


def _center_crop(geometry: _Geometry) -> Recorder:
    size, padding = geometry.size, _Padding(geometry, 0, "constant")

    def record(recipe: Recipe) -> None:
        rows, cols = max(size[0] - recipe.size[0], 0), max(size[1] - recipe.size[1], 0)
        if (rows or cols) and geometry.kind.is_tensor and geometry.is_v2:
            raise Declined("gets a tensor that is smaller than the crop")  # It has its own padding.
        if rows or cols:
            padding.record(recipe, (cols // 2, rows // 2, cols - cols // 2, rows - rows // 2))
        height, width = recipe.size
        geometry.crop(recipe, round((height - size[0]) / 2), round((width - size[1]) / 2), size)

    return Recorder(record, PlannerStep("center_crop", size), max(size))


def _random_crop(geometry: _Geometry) -> Recorder:
    step, size, padding = geometry.step, geometry.size, _Padding.of_step(geometry)
    sides, if_needed = _integers(step.padding or 0, 4), bool(step.pad_if_needed)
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


def _resize(geometry: _Geometry) -> Recorder:
    step = geometry.step
    if geometry.kind.form is Pillow and step.size is None and step.antialias is not False:
        return geometry.through_pillow()
    size, resizer = geometry.size, geometry.resizer()
    (most,) = _integers(step.max_size or 0, 1)
    is_fixed = isinstance(step.size, (list, tuple)) and len(step.size) == 2
    if step.max_size is not None and (is_fixed or most <= size[0]):
        raise Declined("has a max_size that torchvision refuses")

    def record(recipe: Recipe) -> None:
        height, width = recipe.size
        short, long = size[0], int(size[0] * max(height, width) / min(height, width))
        if most and long > most:
            short, long = int(most * short / long), most
        if not is_fixed and not (short and long <= _LONGEST_SIDE):
            raise Declined("gets an image that is too narrow")
        scaled = (long, short) if width <= height else (short, long)
        resizer.record(recipe, size if is_fixed else scaled)

    name, given = ("resize", size) if is_fixed else ("resize_short", (size[0], most))
    return Recorder(record, None if resizer.cause else PlannerStep(name, given, *resizer.arguments))


def _random_resized_crop(geometry: _Geometry) -> Recorder:
    step, size, resizer = geometry.step, geometry.size, geometry.resizer()
    numbers = *step.scale, *step.ratio
    if len(numbers) != 4 or not all(isinstance(n, (int, float)) and n >= 0 for n in numbers):
        raise Declined("has an unusual scale or ratio")
    ratio = float(min(step.ratio)), float(max(step.ratio))

    def record(recipe: Recipe) -> None:
        if min(recipe.size[1] / ratio[0], recipe.size[0] * ratio[1]) <= 0.5:
            raise Declined("may cut an empty crop from so small an image")
        if geometry.is_v2:
            drawn = transforms.parameter_function(step)([DeferredImage(recipe)])
            top, left, height, width = map(drawn.__getitem__, ("top", "left", "height", "width"))
        else:
            top, left, height, width = step.get_params(
                DeferredImage(recipe), step.scale, step.ratio
            )
        geometry.crop(recipe, top, left, (height, width))
        resizer.record(recipe, size)

    logarithms = getattr(step, transforms.LOG_RATIO, torch.log(torch.tensor(step.ratio)))
    bounds = *map(float, step.scale), *logarithms.tolist()
    name, arguments = "random_resized_crop", resizer.arguments
    shortcut = PlannerStep(name, size, *arguments, ratio=ratio, bounds=bounds)
    return Recorder(record, None if resizer.cause else shortcut)


_RESIZING = "size", "interpolation", "antialias"
_PADDING = "padding", "fill", transforms.FILL, "padding_mode"
_GEOMETRIC: dict[str, tuple[Callable[[_Geometry], Recorder], tuple[str, ...]]] = {
    "Resize": (_resize, (*_RESIZING, "max_size")),
    "CenterCrop": (_center_crop, ("size",)),
    "RandomCrop": (_random_crop, ("size", "pad_if_needed", *_PADDING)),
    "RandomResizedCrop": (
        _random_resized_crop,
        (*_RESIZING, "scale", "ratio", transforms.LOG_RATIO),
    ),
    "RandomHorizontalFlip": (functools.partial(_flip, "flip_across", "hflip"), ("p",)),
    "RandomVerticalFlip": (functools.partial(_flip, "flip_down", "vflip"), ("p",)),
    "Pad": (_pad, _PADDING),
}
_MAPPING = {
    "ToTensor": (),
    "PILToTensor": (),
    "ToImage": (),
    "ToPureTensor": (),
    "ToPILImage": ("mode",),
    "ConvertImageDtype": ("dtype",),
    "ToDtype": ("dtype", "scale"),
    "Normalize": ("mean", "std", "inplace"),
}


def describe_step(step: Any, guards: Guards) -> KnownStep | list[Step] | None:
    """Returns how to record a step, the steps of a ``Compose``, or None for any other step."""
    name = type(step).__name__
    make, attributes = _GEOMETRIC.get(name) or (None, _MAPPING.get(name))
    if not type(step).__module__.startswith("torchvision.transforms."):
        return None
    if attributes is None and name != "Compose":
        return None
    methods = patches.guard_code(step, guards)
    if attributes is None:
        if not isinstance(inner := guards.attribute(step, "transforms"), (list, tuple)):
            raise Declined("does not hold its steps in a list")
        guards.contents(inner)
        return list(inner)
    settings = [patches.guard_setting(guards.item(vars(step), n), guards) for n in attributes]
    if make is not None:
        patches.guard_geometry(guards)
    else:
        patches.guard_return_type(guards)

    def bind(table: Table) -> Recorder:
        if make is None:
            return mapping_recorder(step, table, bool(getattr(step, "inplace", False)))
        return make(_Geometry(step, table.kind))

    return KnownStep(bind, (type(step).__module__, name, methods, *settings), attributes)


def refuses_lists(step: object) -> bool:
    """Returns whether this is a step of v1, other than those that pass their input to the user."""
    passes_on = type(step).__name__ in ("Lambda", "RandomApply", "RandomChoice", "RandomOrder")
    module = type(step).__module__
    return module.startswith("torchvision.transforms.") and ".v2." not in module and not passes_on
