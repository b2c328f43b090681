"""A PIL image that holds a recipe in place of pixels. Importing this module imports Pillow."""

import contextlib
import functools
import math
import types
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from .._errors import Declined
from .._memory import fallbacks
from . import pillow_kernels as kernels
from .deferred import ONE_BY_ONE, Deferred, makers, realized, recipe_of
from .executor import execute
from .kinds import CHANNELS, LONGEST_SIDE, MODES, Pillow
from .recipe import Operation, Recipe
from .resizing import Resizer

_Way = Image.Transpose
_FLIPS = {_Way.FLIP_LEFT_RIGHT: "flip_across", _Way.FLIP_TOP_BOTTOM: "flip_down"}
_FLIP_CALLS = {way: lambda image, _, way=way: image.transpose(way) for way in _FLIPS}
# For each way to turn an image: whether rows and columns swap, and the flips that follow.
_TURNS = {
    _Way.FLIP_LEFT_RIGHT: (False, [_Way.FLIP_LEFT_RIGHT]),
    _Way.FLIP_TOP_BOTTOM: (False, [_Way.FLIP_TOP_BOTTOM]),
    _Way.ROTATE_180: (False, list(_FLIPS)),
    _Way.TRANSPOSE: (True, []),
    _Way.ROTATE_90: (True, [_Way.FLIP_TOP_BOTTOM]),
    _Way.ROTATE_270: (True, [_Way.FLIP_LEFT_RIGHT]),
    _Way.TRANSVERSE: (True, list(_FLIPS)),
}
_INTEGERS, _FLOATS = {int, np.int32, np.int64}, {float, np.float32, np.float64}
_FILTER_NAMES = {int(each): each.name.lower() for each in Image.Resampling}


def _copy(image: Image.Image, _: Operation) -> Image.Image:
    return image.copy()


def _copied(recipe: Recipe) -> Recipe:
    recipe.add_mapping(recipe.table, _copy)
    return recipe


def _crop(image: Image.Image, operation: Operation) -> Image.Image:
    (top, left), (height, width) = operation.arguments, operation.size
    return image.crop((left, top, left + width, top + height))


def _resize(image: Image.Image, operation: Operation) -> Image.Image:
    return image.resize(operation.size[::-1], Image.Resampling[operation.arguments[0].upper()])


def _integers(values: Any, count: int) -> Any:
    is_sequence = type(values) in (tuple, list) and len(values) == count
    if not (is_sequence and _INTEGERS.issuperset(map(type, values))):
        raise Declined("gets something other than integers")
    return tuple(map(int, values))


def _rounded(box: Any) -> Any:
    """Returns a box with its floats rounded, as ``crop`` rounds them."""
    if type(box) not in (tuple, list):
        return box
    return [round(each) if type(each) in _FLOATS and math.isfinite(each) else each for each in box]


def _recording(record: Callable[..., Recipe]) -> Any:
    """Makes a method from a function that extends a recipe. If that declines, Pillow's own runs."""
    name = record.__name__.removeprefix("_record_")

    def method(self: "DeferredImage", /, *arguments: object, **options: object) -> object:
        assert self.recipe is not None
        try:
            return DeferredImage(record(self.recipe.copy(), *arguments, **options))
        except Declined as declined:
            fallbacks.count(ONE_BY_ONE, f"Pillow's {name} {declined}")
        return getattr(self.realized(), name)(*arguments, **options)

    return method


def _refuse(*unusual: object) -> None:
    if any(unusual):
        raise Declined("gets unusual arguments")


def _record_copy(recipe: Recipe, /, *others: object, **options: object) -> Recipe:
    _refuse(others, options)
    return _copied(recipe)


def _record_crop(recipe: Recipe, /, box: Any = None, *others: object, **options: object) -> Recipe:
    (left, top, right, bottom), (height, width) = _integers(_rounded(box), 4), recipe.size
    _refuse(others, options, not (0 <= left < right <= width and 0 <= top < bottom <= height))
    recipe.add("crop", (bottom - top, right - left), (top, left), _crop)
    return recipe


def _record_transpose(
    recipe: Recipe, /, method: Any = None, *others: object, **options: object
) -> Recipe:
    _refuse(others, options, not isinstance(method, int) or method not in _TURNS)
    swaps, flips = _TURNS[method]
    if swaps:
        kernels.TRANSPOSE.record(recipe)
    for way in flips:
        recipe.add(_FLIPS[way], recipe.size, (), _FLIP_CALLS[way])
    return recipe


def _record_resize(
    recipe: Recipe,
    /,
    size: Any = None,
    resample: Any = None,
    box: object = None,
    reducing_gap: object = None,
    *others: object,
    **options: object,
) -> Recipe:
    width, height = _integers(size, 2)
    method = Image.Resampling.BICUBIC if resample is None else resample
    _refuse(others, options, box is not None, reducing_gap is not None)
    _refuse(not isinstance(method, int) or method not in _FILTER_NAMES)
    _refuse(not 0 < min(width, height) <= max(width, height) <= LONGEST_SIDE)
    if (height, width) == recipe.size:
        return _copied(recipe)
    kind, least = recipe.table.kind, min(height, width)
    resizer = Resizer.checked(kind, (least, least), _FILTER_NAMES[method], _resize)
    resizer.record(recipe, (height, width))
    return recipe


def _record_transform(
    recipe: Recipe,
    /,
    size: Any = None,
    method: object = None,
    data: object = None,
    resample: object = Image.Resampling.NEAREST,
    fill: object = 1,  # which Pillow ignores
    fillcolor: object = None,
    *others: object,
    **options: object,
) -> Recipe:
    _refuse(others, options)
    return kernels.record_warp(recipe, _integers(size, 2), method, data, resample, fillcolor)


def _record_convert(
    recipe: Recipe, /, mode: Any = None, *others: object, **options: object
) -> Recipe:
    _refuse(others, options, type(mode) is not str or mode not in CHANNELS)
    if CHANNELS[mode] == recipe.table.kind.channels:
        return _copied(recipe)
    return kernels.CONVERT.record(recipe, settings=(mode,))


def _record_point(recipe: Recipe, /, lut: Any = None, *others: object, **options: object) -> Recipe:
    _refuse(others, options, type(lut) is not list)
    _refuse(len(lut) != 256 * recipe.table.kind.channels or not set(map(type, lut)) <= {int, float})
    _refuse(not sum(map(abs, lut)) < 1 << 30)
    return kernels.POINT.record(recipe, np.clip(np.rint(lut), 0, 255).astype(np.uint8).tobytes())


def _record_filter(
    recipe: Recipe, /, filter: Any = None, *others: object, **options: object
) -> Recipe:
    _refuse(others, options, type(filter) is not ImageFilter.GaussianBlur)
    return kernels.BLUR.record(recipe, filter.radius)


class DeferredImage(Image.Image, Deferred):
    """Knows its size and mode. The methods named here only extend its recipe, as ``rotate`` does.

    Anything else executes the recipe, and turns this object into an ordinary image. A library's
    parameter functions also get one in place of a tensor, since they read only its size.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe  # Pillow's own attributes stay missing, so that `__getattr__` runs.

    def realized(self) -> Image.Image:
        recipe = cast(Recipe, self.recipe)
        image = execute(recipe)
        assert isinstance(image, Image.Image)
        if recipe.origin is not None or not (recipe.operations or recipe.source.is_plain):
            return image  # It is the user's own object.
        vars(self).clear()
        vars(self).update(vars(image))
        object.__setattr__(self, "__class__", Image.Image)
        return self

    def __getattr__(self, name: str) -> object:
        fallbacks.count(ONE_BY_ONE, f"Pillow's {name} needs the pixels")
        return getattr(self.realized(), name)

    @property
    def size(self) -> tuple[int, int]:
        return cast(Recipe, self.recipe).size[::-1]

    @property
    def mode(self) -> str:
        return MODES[cast(Recipe, self.recipe).table.kind.channels]

    convert = _recording(_record_convert)
    copy = _recording(_record_copy)
    crop = _recording(_record_crop)
    filter = _recording(_record_filter)
    _point = _recording(_record_point)
    resize = _recording(_record_resize)
    transform = _recording(_record_transform)
    transpose = _recording(_record_transpose)

    def point(self, lut: Any, mode: str | None = None) -> Any:
        if type(lut) is types.FunctionType:  # which must be called once for each value
            lut = [lut(value) for value in range(256)] * len(self.getbands())
        return self._point(lut) if mode is None else self.realized().point(lut, mode)


makers[Pillow] = DeferredImage


def _image_op(name: str) -> Callable[..., object]:
    (kernel, names), original = kernels.IMAGE_OPS[name], getattr(ImageOps, name)

    def twin(image: object, /, *arguments: object, **options: object) -> object:
        count = len(arguments) + len(options)
        if count <= len(names) and (*names[: len(arguments)], *options) == names[:count]:
            recipe = recipe_of(image)
            if recipe is not None and recipe.table.kind.form is Pillow:
                with contextlib.suppress(Declined):
                    return DeferredImage(kernel.record(recipe, *arguments, *options.values()))
        return original(realized(image), *arguments, **options)

    return twin


class _Enhancer:
    """Stands for an object of ``ImageEnhance``."""

    def __init__(self, kind: Any, image: object) -> None:
        self._kind, self._image = kind, image

    def enhance(self, factor: float) -> object:
        recipe = recipe_of(self._image)
        if recipe is not None and recipe.table.kind.form is Pillow:
            with contextlib.suppress(Declined):
                return DeferredImage(kernels.ENHANCERS[self._kind].record(recipe, factor))
        return self._kind(realized(self._image)).enhance(factor)


# Each records what Pillow's function or class would do, and returns a deferred image.
TWINS: dict[object, Callable[..., object]] = {
    **{getattr(ImageOps, name): _image_op(name) for name in kernels.IMAGE_OPS},
    **{kind: functools.partial(_Enhancer, kind) for kind in kernels.ENHANCERS},
}
