"""Each image operation alone on one thread, against Pillow and OpenCV.

Every library gets an RGB photograph in its own layout: four bytes a pixel for the engine and for
Pillow, and three for OpenCV. The engine's time includes copying its result to the destination.
Its pixels are Pillow's, bit for bit. OpenCV rounds in its own way.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._images.kinds import Kind, Pillow, Size
from .._images.recipe import identity
from . import peers
from .workload import OURS, Goal, Trial, Workload

PILLOW, OPENCV = "Pillow", "OpenCV"
_SIDE = 224
_SQUARE = _SIDE, _SIDE
_FILL = 124, 116, 104
_FACTOR, _HUE_SHIFT, _SIGMA = 1.3, 20, 1.5
_SOLARIZED = bytes(value if value < 128 else 255 - value for value in range(256))
_COS, _SIN, _MIDDLE = math.cos(0.3), math.sin(0.3), _SIDE / 2
_TURN = _COS, _SIN, _MIDDLE * (1 - _COS - _SIN), -_SIN, _COS, _MIDDLE * (1 + _SIN - _COS)
_SHEAR = 1.0, 0.2, 0.0, 0.0, 1.0, 0.0
_TILT = 1.2, 0.1, -20.0, 0.05, 1.2, -15.0, 0.0005, 0.0003
_OPENCV_FILTERS = {"nearest": "INTER_NEAREST", "bilinear": "INTER_LINEAR", "bicubic": "INTER_CUBIC"}

_Pixels = NDArray[np.uint8]
_Way = Callable[[Any, Any], object]  # takes the library's package and an image of its own


class _Case(NamedTuple):
    """One operation, as each library spells it."""

    text: str
    kernel: str
    arguments: tuple[object, ...]
    by_pillow: _Way
    by_opencv: _Way | None = None  # None if it lacks the operation
    before: Size = _SQUARE
    after: Size = _SQUARE


def _warp(text: str, filter_name: str, matrix: tuple[float, ...]) -> _Case:
    kernel = "affine" if len(matrix) == 6 else "perspective"
    rows = np.array(matrix if kernel == "affine" else (*matrix, 1)).reshape(-1, 3)

    def by_pillow(pil: Any, image: Any) -> object:
        method = pil.Image.Transform[kernel.upper()]
        resample = pil.Image.Resampling[filter_name.upper()]
        return image.transform(_SQUARE, method, matrix, resample, fillcolor=_FILL)

    def by_opencv(cv2: Any, image: _Pixels) -> object:
        warp = cv2.warpAffine if kernel == "affine" else cv2.warpPerspective
        flags = getattr(cv2, _OPENCV_FILTERS[filter_name]) | cv2.WARP_INVERSE_MAP
        return warp(image, rows, _SQUARE, flags=flags, borderValue=_FILL)

    arguments = filter_name, *_FILL, *matrix
    return _Case(f"{filter_name} {text}", kernel, arguments, by_pillow, by_opencv)


def _resize(filter_name: str, before: Size, after: Size) -> _Case:
    """OpenCV only takes part in enlarging, since its filters do not antialias."""

    def by_pillow(pil: Any, image: Any) -> object:
        return image.resize(after[::-1], pil.Image.Resampling[filter_name.upper()])

    def by_opencv(cv2: Any, image: _Pixels) -> object:
        flag = getattr(cv2, _OPENCV_FILTERS[filter_name])
        return cv2.resize(image, after[::-1], interpolation=flag)

    text = f"{filter_name} resize from {before[1]} x {before[0]} to {after[1]} x {after[0]}"
    rival = by_opencv if before[0] < after[0] else None
    return _Case(text, "resize", (filter_name, "pillow"), by_pillow, rival, before, after)


def _enhancement(kernel: str, enhancer: str, by_opencv: _Way) -> _Case:
    def by_pillow(pil: Any, image: Any) -> object:
        return getattr(pil.ImageEnhance, enhancer)(image).enhance(_FACTOR)

    return _Case(f"{kernel} times {_FACTOR}", kernel, (_FACTOR,), by_pillow, by_opencv)


def _contrast_by_opencv(cv2: Any, image: _Pixels) -> object:
    mean = cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]
    return cv2.addWeighted(image, _FACTOR, image, 0, mean * (1 - _FACTOR))


def _saturation_by_opencv(cv2: Any, image: _Pixels) -> object:
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(image, _FACTOR, grey, 1 - _FACTOR, 0)


def _sharpness_by_opencv(cv2: Any, image: _Pixels) -> object:
    weights = np.full((3, 3), (1 - _FACTOR) / 13, np.float32)
    weights[1, 1] = 1 - 8 * weights[0, 0]
    return cv2.filter2D(image, -1, weights)


def _hue_by_pillow(pil: Any, image: Any) -> object:
    hue, *others = image.convert("HSV").split()
    shifted = pil.Image.fromarray(np.asarray(hue) + np.uint8(_HUE_SHIFT))
    return pil.Image.merge("HSV", (shifted, *others)).convert("RGB")


def _hue_by_opencv(cv2: Any, image: _Pixels) -> object:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += _HUE_SHIFT
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


_CASES = {
    "brightness": _enhancement(
        "brightness", "Brightness", lambda cv2, image: cv2.convertScaleAbs(image, alpha=_FACTOR)
    ),
    "contrast": _enhancement("contrast", "Contrast", _contrast_by_opencv),
    "saturation": _enhancement("saturation", "Color", _saturation_by_opencv),
    "sharpness": _enhancement("sharpness", "Sharpness", _sharpness_by_opencv),
    "hue": _Case("shift of hue", "hue", (_HUE_SHIFT,), _hue_by_pillow, _hue_by_opencv),
    "grey": _Case(
        "conversion to grey",
        "to_grey",
        (),
        lambda _, image: image.convert("L"),
        lambda cv2, image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY),
    ),
    "solarize": _Case(
        "solarising by a table",
        "map_bytes",
        (_SOLARIZED,),
        lambda pil, image: pil.ImageOps.solarize(image),
        lambda cv2, image: cv2.LUT(image, np.frombuffer(_SOLARIZED, np.uint8)),
    ),
    "equalize": _Case(
        "equalising each channel",
        "equalize",
        (),
        lambda pil, image: pil.ImageOps.equalize(image),
        lambda cv2, image: cv2.merge([cv2.equalizeHist(each) for each in cv2.split(image)]),
    ),
    "autocontrast": _Case(
        "autocontrast", "autocontrast", (), lambda pil, image: pil.ImageOps.autocontrast(image)
    ),
    "blur": _Case(
        f"Gaussian blur with a sigma of {_SIGMA}",
        "gaussian_blur",
        (_SIGMA, _SIGMA),
        lambda pil, image: image.filter(pil.ImageFilter.GaussianBlur(_SIGMA)),
        lambda cv2, image: cv2.GaussianBlur(image, (0, 0), _SIGMA),
    ),
    "transpose": _Case(
        "transposition",
        "transpose",
        (),
        lambda pil, image: image.transpose(pil.Image.Transpose.TRANSPOSE),
        lambda cv2, image: cv2.transpose(image),
    ),
    **{f"rotate-{name}": _warp("rotation", name, _TURN) for name in _OPENCV_FILTERS},
    "shear-bicubic": _warp("shear", "bicubic", _SHEAR),
    "perspective": _warp("perspective", "bilinear", _TILT),
    **{
        f"resize-{name}": _resize(name, (375, 500), (256, 341))
        for name in ("bilinear", "bicubic", "lanczos")
    },
    **{f"enlarge-{name}": _resize(name, (150, 170), _SQUARE) for name in ("bilinear", "bicubic")},
}


def _photo(size: Size, batch_size: int) -> _Pixels:
    whole = import_module("PIL.Image").fromarray(import_module("skimage.data").chelsea())
    return np.array(whole.resize(size[::-1]))


def _ours(name: str, photo: _Pixels) -> Trial:
    case = _CASES[name]
    channels = 1 if case.kernel == "to_grey" else 3
    pixels = np.pad(photo, ((0, 0), (0, 0), (0, 1)))
    result = torch.empty(*case.after, 1 if channels == 1 else 4, dtype=torch.uint8)
    operations = [(case.kernel, case.after, case.arguments)]
    table, target = identity(Kind(Pillow, channels)).entries, _core.Target(1)
    jobs = ((pixels, False, 3, operations, table, result.permute(2, 0, 1)),)

    def step() -> object:
        _core.render_images(jobs, 0, target)
        return result

    return Trial(step)


def _pillow(name: str, photo: _Pixels) -> Trial:
    for module in "Image", "ImageEnhance", "ImageFilter", "ImageOps":
        import_module(f"PIL.{module}")
    pil = import_module("PIL")
    return Trial(partial(_CASES[name].by_pillow, pil, pil.Image.fromarray(photo)))


def _opencv(name: str, photo: _Pixels) -> Trial:
    cv2, way = import_module("cv2"), _CASES[name].by_opencv
    assert way is not None
    cv2.setNumThreads(1)
    return Trial(partial(way, cv2, photo))


def _workload(name: str, case: _Case) -> Workload:
    size = "" if case.kernel == "resize" else f" at {_SIDE} x {_SIDE}"
    lacks_opencv = bool(peers.missing("cv2"))
    workload = Workload(
        f"operation-{name}",
        f"{case.text}{size}, on one thread",
        1,
        3 * math.prod(case.after),
        partial(_photo, case.before),
        {
            OURS: partial(_ours, name),
            PILLOW: partial(_pillow, name),
            OPENCV: partial(_opencv, name),
        },
        (Goal(3, (PILLOW,)), Goal(1, (OPENCV,))),
        needs=("PIL", "skimage"),
        left_out=(("opencv-python-headless", "not installed"),)
        if case.by_opencv and lacks_opencv
        else (),
    )
    return workload if case.by_opencv and not lacks_opencv else workload.without([OPENCV])


def workloads() -> list[Workload]:
    return [_workload(name, case) for name, case in _CASES.items()]
