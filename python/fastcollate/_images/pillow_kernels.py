"""Pillow's operations that have kernels. Importing this module imports Pillow."""

import math
from typing import Any

from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from .._errors import Declined
from .checked import CheckedKernel, Given, KernelCall, value_map
from .kinds import CHANNELS, Size
from .recipe import Recipe

# Products with these often land next to an integer, where a fused multiply-add would show.
FACTORS = [(0.3,), (0.6,), (0.7,), (1.1,), (1.9,)]
_WARP_FILTERS = {
    Image.Resampling.NEAREST: "nearest",
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
}
_WARPS = {Image.Transform.AFFINE: ("affine", 6), Image.Transform.PERSPECTIVE: ("perspective", 8)}


def finite(value: object) -> float:
    """Returns a plain number as a float, or raises `Declined`."""
    if not (isinstance(value, (int, float)) and abs(value) < 1e30 and math.isfinite(value)):
        raise Declined(f"gets the unusual number {value!r}")
    return float(value)


def with_factor(kernel: str) -> Any:
    """Returns the translation for a kernel whose one argument is a factor."""
    return lambda _, factor: KernelCall(kernel, (finite(factor),))


def _enhancer(kind: Any, kernel: str) -> CheckedKernel:
    def enhance(image: Image.Image, factor: float) -> object:
        return kind(image).enhance(factor)

    return CheckedKernel(enhance, with_factor(kernel), FACTORS)


ENHANCERS = {
    ImageEnhance.Brightness: _enhancer(ImageEnhance.Brightness, "brightness"),
    ImageEnhance.Contrast: _enhancer(ImageEnhance.Contrast, "contrast"),
    ImageEnhance.Color: _enhancer(ImageEnhance.Color, "saturation"),
    ImageEnhance.Sharpness: _enhancer(ImageEnhance.Sharpness, "sharpness"),
}
# By name, each with the names of the arguments that it may be given.
IMAGE_OPS = {
    "autocontrast": (
        CheckedKernel(ImageOps.autocontrast, lambda _: KernelCall("autocontrast")),
        (),
    ),
    "equalize": (CheckedKernel(ImageOps.equalize, lambda _: KernelCall("equalize")), ()),
    "invert": (value_map(ImageOps.invert), ()),
    "posterize": (value_map(ImageOps.posterize, (3,)), ("bits",)),
    "solarize": (value_map(ImageOps.solarize, (99,)), ("threshold",)),
}


def _translate_convert(_: Recipe, mode: str) -> KernelCall:
    return KernelCall("to_grey" if mode == "L" else "to_colour", channels=CHANNELS[mode])


CONVERT = CheckedKernel(lambda image, mode: image.convert(mode), _translate_convert)
POINT = CheckedKernel(
    lambda image, entries: image.point(
        list(entries * (len(image.getbands()) * 256 // len(entries)))
    ),
    lambda _, entries: KernelCall("map_bytes", (entries,)),
    [(bytes(range(256))[::-1],)],
)
TRANSPOSE = CheckedKernel(
    lambda image: image.transpose(Image.Transpose.TRANSPOSE),
    lambda recipe: KernelCall("transpose", size=recipe.size[::-1]),
)


def _translate_blur(_: Recipe, radius: Any) -> KernelCall:
    radii = radius if type(radius) is tuple and len(radius) == 2 else (radius, radius)
    return KernelCall("gaussian_blur", tuple(map(finite, radii)))


BLUR = CheckedKernel(
    lambda image, radius: image.filter(ImageFilter.GaussianBlur(radius)),
    _translate_blur,
    [(0.1,), (0.77,), (1.9,), (5.3,)],
)


def _warp(image: Image.Image, size: Size, data: Given, fill: Any, method: Any, how: Any) -> object:
    fill = fill[0] if isinstance(fill, tuple) and image.mode == "L" else fill
    return image.transform(size, method, data[: _WARPS[method][1]], how, fillcolor=fill)


def _translate_warp(
    _: Recipe, size: Size, data: Given, fill: tuple[int, ...], method: Any, how: Any
) -> KernelCall:
    kernel, count = _WARPS[method]
    return KernelCall(kernel, (_WARP_FILTERS[how], *fill, *data[:count]), size[::-1])


_WARP = CheckedKernel(
    _warp,
    _translate_warp,
    [
        ((90, 61), (0.91, 0.37, -9.3, -0.41, 0.87, 21.7, 0.0013, -0.0021), (1, 2, 3)),
        ((83, 67), (0.9, 0.3, -2.1, -0.3, 0.9, 4.7, 0.0, 0.0), (0, 0, 0)),
        ((83, 67), (0.7, 0.1, 0.1, 0.3, 0.9, 0.2, 0.0, 0.0), (0, 0, 0)),
        ((83, 67), (1.0, 0.3, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0), (200, 100, 0)),
        ((83, 67), (1.0, 0.0, -7.7, 0.0, 1.0, 0.0, 0.0, 0.0), (0, 0, 0)),
        ((71, 79), (0.7, 0.0, 3.3, 0.0, 1.1, -4.5, 0.0, 0.0), (0, 0, 0)),
    ],
)


def record_warp(
    recipe: Recipe, size: Size, method: Any, data: Any, resample: Any, fill: Any
) -> Recipe:
    """Records ``Image.transform``, whose size is a width and a height, or raises `Declined`."""
    if not (isinstance(method, int) and isinstance(resample, int)):
        raise Declined("warps in an unusual way")
    if method not in _WARPS or resample not in _WARP_FILTERS:
        raise Declined("warps in an unusual way")
    if type(data) not in (tuple, list) or len(data) != _WARPS[method][1]:  # type: ignore[index]
        raise Declined("warps by an unusual matrix")
    channels = recipe.table.kind.channels
    if fill is None or (type(fill) is int and (channels == 1 or fill == 0)):
        fill = (fill or 0,) * channels
    is_colour = type(fill) is tuple and len(fill) == channels
    if not (is_colour and all(type(each) is int and 0 <= each < 256 for each in fill)):
        raise Declined("warps with an unusual fill")
    given = size, tuple(map(finite, data)), fill * (3 // channels)
    # A build with fused multiply-adds seldom shows that with the bicubic filter.
    bilinear = (method, Image.Resampling.BILINEAR)
    doubts = resample == Image.Resampling.BICUBIC and not _WARP.agrees(recipe.table.kind, bilinear)
    return _WARP.record(recipe, *given, settings=(method, resample), is_doubted=doubts)
