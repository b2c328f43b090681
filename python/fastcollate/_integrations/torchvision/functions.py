"""Says how each function in torchvision's two ``functional`` modules is recorded.

On PIL images they have Pillow's arithmetic, and kernels. On tensors of bytes, moves, tables and
equalizing have kernels. The rest computes in floating point, where the last bit depends on torch's
back end. So those calls are recorded, and torchvision makes them on our threads.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torchvision.transforms import InterpolationMode

from ..._compat import transforms
from ..._errors import Declined
from ..._guards import Guards
from ..._images.checked import CheckedKernel, KernelCall, value_map
from ..._images.deferred import defer, record_erasure
from ..._images.executor import Job, render
from ..._images.kinds import Kind, pixels_of
from ..._images.pillow_kernels import FACTORS, finite, with_factor
from ..._images.recipe import Operation, Recipe, source_of
from ..._images.steps import Recorder, mapping_recorder, snapshot
from ..._trust import FirstUseCheck, by_library
from . import patches
from .moves import Moves, Padding, integers, scaled_size

MODULES = "torchvision.transforms.functional", "torchvision.transforms.v2.functional"
Given = dict[str, Any]  # a call's arguments after the image, by name and in order
# Extends the recipe and returns None, or returns the call's result. It may decline.
Record = Callable[["Function", Recipe, Given], object]
_moves = functools.cache(Moves)


def functions_of(owner: object) -> ModuleType:
    """Returns the ``functional`` module of the version that a step or a function belongs to."""
    return sys.modules[MODULES[".v2." in owner.__module__]]


class Function:
    """One of those functions. Its methods are equal from call to call, so they can be keys."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.name = function, function.__name__

    def moves(self, recipe: Recipe) -> Moves:
        return _moves(functions_of(self.function), recipe.table.kind)

    def call(self, image: object, operation: Operation) -> object:
        return self.function(image, *operation.given)


def _frozen(given: Given) -> Hashable:
    """Returns a key that is equal for equal arguments."""
    return patches.guard_setting(tuple(given.values()), Guards())


def _copies(given: Given) -> tuple[object, ...]:
    """Returns the arguments as they are now. The caller may edit its own before they are used."""
    return tuple(map(snapshot, given.values()))


def _through_pillow(called: Function, recipe: Recipe, given: Given) -> object:
    """Runs the function itself, which calls only methods of the image."""
    return called.function(defer(recipe), *given.values())


_MOST_MAPPINGS = 256
_mappings: dict[Hashable, Recorder] = {}


def map_values(called: Function, recipe: Recipe, given: Given) -> None:
    if recipe.table.kind.is_subclass and ".v2." not in called.function.__module__:
        raise Declined("is of v1 and gets a tv_tensor, whose class it may drop")
    if (recorder := _mappings.get(key := (called, recipe.table, _frozen(given)))) is None:
        if len(_mappings) >= _MOST_MAPPINGS:
            _mappings.clear()
        arguments, in_place = _copies(given), bool(given.get("inplace"))
        recorder = _mappings[key] = mapping_recorder(
            lambda image: called.function(image, *arguments), recipe.table, in_place
        )
    recorder.record(recipe)


class _ByKernel:
    """Records through a kernel, which is made and checked for each version's function."""

    def __init__(self, make: Callable[[FunctionType], CheckedKernel]) -> None:
        self.kernel_of = functools.cache(make)

    def __call__(self, called: Function, recipe: Recipe, given: Given) -> None:
        self.kernel_of(called.function).record(recipe, *given.values())


def _enhancing(kernel: str) -> Record:
    return _ByKernel(lambda f: CheckedKernel(f, with_factor(kernel), FACTORS))


def _after_histogram(kernel: str) -> Record:
    return _ByKernel(lambda function: CheckedKernel(function, lambda _: KernelCall(kernel)))


def _by_table(*probe: object) -> Record:
    return _ByKernel(lambda function: value_map(function, probe))


def _translate_hue(_: Recipe, factor: float) -> KernelCall:
    return KernelCall("hue", (int(factor * 255) % 256,))


_shift_hue = _ByKernel(lambda f: CheckedKernel(f, _translate_hue, [(0.0,), (0.117,), (-0.303,)]))


def _adjust_hue(called: Function, recipe: Recipe, given: Given) -> None:
    _check(abs(finite(given["hue_factor"])) <= 0.5)
    if recipe.table.kind.channels == 3:
        _shift_hue(called, recipe, given)


@functools.cache
def _greying(function: FunctionType, channels: int) -> CheckedKernel:
    call = KernelCall("to_grey" if channels == 1 else "to_colour", channels=channels)
    return CheckedKernel(lambda image: function(image, channels), lambda _: call)


def _to_grey(called: Function, recipe: Recipe, given: Given) -> object:
    (channels,) = given.values()
    _check(type(channels) is int and channels in (1, 3))
    if channels == recipe.table.kind.channels == 1:
        return _through_pillow(called, recipe, given)
    if recipe.table.kind.channels == 3:
        _greying(called.function, 1).record(recipe)
    if channels == 3:
        _greying(called.function, 3).record(recipe)
    return None


def _check(is_usual: object) -> None:
    if not is_usual:
        raise Declined("gets an argument that it may refuse")


def _accepts(function: FunctionType, kind: Kind, arguments: tuple[object, ...], side: int) -> bool:
    by_library(function, kind.noise((side, side)), *arguments)
    return True


_ACCEPTANCE = FirstUseCheck("this function", _accepts, subclasses=True)
# The arguments that steps draw. Their values are checked here, and all others by a first call.
_DRAWN: dict[str, Callable[[Any], object]] = {
    **{f"{name}_factor": lambda x: finite(x) >= 0 for name in ("brightness", "contrast")},
    **{f"{name}_factor": lambda x: finite(x) >= 0 for name in ("saturation", "sharpness")},
    "hue_factor": lambda factor: abs(finite(factor)) <= 0.5,
    "gamma": lambda gamma: finite(gamma) >= 0,
    "angle": lambda angle: [finite(angle)],
    "scale": lambda scale: finite(scale) > 0,
    "translate": lambda pair: len(_numbers(pair)) == 2 and type(pair) in (list, tuple),
    "shear": lambda shear: len(_numbers(shear)) in (1, 2),
    "sigma": lambda sigma: sigma is None or _are_widths(_numbers(sigma)),
    "coefficients": lambda numbers: numbers is None or len(_numbers(numbers)) == 8,
    "endpoints": lambda corners: True,
    "startpoints": lambda corners: True,
}


def _numbers(value: Any) -> list[float]:
    return list(map(finite, value if type(value) in (list, tuple) else [value]))


def _are_widths(numbers: list[float]) -> bool:
    return len(numbers) in (1, 2) and min(numbers) > 0


def _by_library(called: Function, recipe: Recipe, given: Given, channels: int = 0) -> None:
    """Records a call that keeps the size, for the library to make. It must be sure not to raise."""
    kind, settings = recipe.table.kind, {}
    for name, value in given.items():
        if name in _DRAWN:
            _check(_DRAWN[name](value))
        settings[name] = type(value) if name in _DRAWN else value
    reach = max(integers(given.get("kernel_size", 1), 2)) // 2  # of a mirrored border
    _check(reach < min(recipe.size) and not given.get("expand"))
    if given.get("endpoints") is not None:
        try:
            transforms.solve_perspective(given["startpoints"], given["endpoints"])
        except (ValueError, TypeError, RuntimeError):
            _check(False)
    arguments = _copies(given)
    key = called, kind, _frozen(settings)
    _check(_ACCEPTANCE.passes(key, called.function, kind, arguments, reach + 8))
    cause = f"{called.name} is torch's floating-point arithmetic"
    recipe.add("", recipe.size, (), called.call, cause, arguments, channels=channels)


def _grey_by_library(called: Function, recipe: Recipe, given: Given) -> None:
    channels = given.get("num_output_channels", 3)
    _check(type(channels) is int and channels in (1, 3))
    _by_library(called, recipe, given, channels)


def _on_bytes(record: Record) -> Record:
    """Returns a way for tensors that uses a kernel on bytes, and the library on other values."""

    def choose(called: Function, recipe: Recipe, given: Given) -> object:
        # With all 8 bits, v2 returns the very tensor, whose strides may have gaps.
        has_kernel = recipe.table.kind.dtype is torch.uint8 and given.get("bits") != 8
        return (record if has_kernel else _by_library)(called, recipe, given)

    return choose


def _flip(kernel: str) -> Record:
    return lambda called, recipe, _: called.moves(recipe).flip(recipe, kernel)


def _crop(called: Function, recipe: Recipe, given: Given) -> None:
    top, left, height, width = integers([given[n] for n in ("top", "left", "height", "width")], 4)
    _check(0 < height <= recipe.size[0] - top and 0 < width <= recipe.size[1] - left)
    called.moves(recipe).crop(recipe, top, left, (height, width))


def _center_crop(called: Function, recipe: Recipe, given: Given) -> None:
    height, width = integers(given["output_size"], 2, least=1)
    _check(height <= recipe.size[0] and width <= recipe.size[1])
    called.moves(recipe).crop_centre(recipe, (height, width))


def _resize(called: Function, recipe: Recipe, given: Given) -> None:
    wanted, interpolation, antialias = given["size"], given["interpolation"], given["antialias"]
    (height, width), (most,) = integers(wanted, 2, 1), integers(given.get("max_size") or 0, 1)
    is_fixed = type(wanted) in (list, tuple) and len(wanted) == 2
    _check(given.get("max_size") is None or (not is_fixed and most > height))
    kind, key = recipe.table.kind, _frozen({"filter": interpolation, "antialias": antialias})
    resize = called.moves(recipe).functions.resize
    arguments = [5, 7], interpolation, None, antialias
    _check(_ACCEPTANCE.passes((resize, kind, key), resize, kind, arguments, 9))
    size = (height, width) if is_fixed else scaled_size(recipe.size, height, most)
    called.moves(recipe).resizer((height, width), interpolation, antialias).record(recipe, size)


def _resized_crop(called: Function, recipe: Recipe, given: Given) -> None:
    _crop(called, recipe, given)
    is_mask = recipe.table.kind.is_mask
    _resize(
        called, recipe, given | {"interpolation": InterpolationMode.NEAREST} if is_mask else given
    )


def _pads_alike(padding: Padding, called: Function, kind: Kind, fill: object) -> bool:
    source = source_of(kind.noise((9, 11)))
    assert source is not None
    theirs = by_library(called.function, source.load(), [1, 2, 3, 4], fill, padding.mode)
    padding.record(recipe := Recipe(source), (1, 2, 3, 4))
    if kind.dtype is not torch.uint8:  # The library does it.
        return True
    ours = torch.empty(kind.channels, *recipe.size, dtype=torch.uint8)
    render([Job(source, recipe.operations, ours)])
    return torch.equal(ours, pixels_of(theirs))


_PADDING = FirstUseCheck("padding", _pads_alike, subclasses=True)
_paddings: dict[Hashable, Padding] = {}


def _pad(called: Function, recipe: Recipe, given: Given) -> None:
    kind, sides = recipe.table.kind, integers(given.pop("padding"), 4)
    if (padding := _paddings.get(key := (called, kind, _frozen(given)))) is None:
        fill, mode = _copies(given)
        padding = Padding(called.moves(recipe), fill, str(mode))
        _check(_PADDING.passes(key, padding, called, kind, fill))
        if len(_paddings) >= _MOST_MAPPINGS:
            _paddings.clear()
        _paddings[key] = padding
    padding.check(recipe.size, sides)
    padding.record(recipe, sides)


def _erase(called: Function, recipe: Recipe, given: Given) -> None:
    top, left, height, width = integers([given[name] for name in "ijhw"], 4)
    rows, columns = slice(top, top + height), slice(left, left + width)
    record_erasure(recipe, rows, columns, given["v"], bool(given["inplace"]))


_MAPPINGS = (
    *("to_tensor", "pil_to_tensor", "to_image", "to_pil_image"),
    *("convert_image_dtype", "to_dtype", "normalize"),
)
# By the function's name: how it is recorded for a PIL image, and how for any other.
WAYS: dict[str, tuple[Record | None, Record | None]] = {
    **dict.fromkeys(_MAPPINGS, (map_values, map_values)),
    "adjust_brightness": (_enhancing("brightness"), _on_bytes(_by_table(1.3))),
    "adjust_contrast": (_enhancing("contrast"), _by_library),
    "adjust_saturation": (_enhancing("saturation"), _by_library),
    "adjust_sharpness": (_enhancing("sharpness"), _by_library),
    "adjust_hue": (_adjust_hue, _by_library),
    "adjust_gamma": (_through_pillow, _by_library),
    "autocontrast": (_after_histogram("autocontrast"), _by_library),
    "equalize": (_after_histogram("equalize"), _on_bytes(_after_histogram("equalize"))),
    "invert": (_by_table(), _on_bytes(_by_table())),
    "posterize": (_by_table(3), _on_bytes(_by_table(3))),
    "solarize": (_by_table(99), _on_bytes(_by_table(99))),
    "rgb_to_grayscale": (_to_grey, _grey_by_library),
    "to_grayscale": (_to_grey, None),
    "grayscale_to_rgb": (_through_pillow, _grey_by_library),
    "gaussian_blur": (_by_library, _by_library),
    **dict.fromkeys(("affine", "rotate", "perspective"), (_through_pillow, _by_library)),
    **dict.fromkeys(("hflip", "horizontal_flip"), (_through_pillow, _flip("flip_across"))),
    **dict.fromkeys(("vflip", "vertical_flip"), (_through_pillow, _flip("flip_down"))),
    **dict.fromkeys(("five_crop", "ten_crop"), (_through_pillow, None)),
    "crop": (_through_pillow, _crop),
    "center_crop": (_through_pillow, _center_crop),
    "resize": (_through_pillow, _resize),
    "resized_crop": (_through_pillow, _resized_crop),
    "pad": (_pad, _pad),
    "erase": (None, _erase),
}
