"""Records torchvision's functions that crop, flip, resize and pad, for one kind of image."""

import functools
from types import ModuleType
from typing import Any

from PIL import Image

from ..._errors import Declined
from ..._images import pillow
from ..._images.kinds import LONGEST_SIDE, Kind, Pillow, Size
from ..._images.recipe import LibraryCall, Operation, Recipe
from ..._images.resizing import Resizer

_BORDERS = "constant", "edge", "reflect", "symmetric"
Sides = tuple[int, ...]  # left, top, right and bottom


def integers(value: object, count: int, least: int = 0, most: int = LONGEST_SIDE) -> Sides:
    """Returns a number or a short sequence as `count` integers, by repeating it."""
    values = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    usual = all(type(each) is int and least <= each <= most for each in values)
    if not (values and usual) or count % len(values):
        raise Declined(f"has the unusual setting {value!r}")
    return values * (count // len(values))


class Moves:
    """Records the moves of one version's ``functional`` module, or declines that kind of image."""

    def __init__(self, functions: ModuleType, kind: Kind) -> None:
        if not (kind.is_tensor or kind.form is Pillow):
            raise Declined("gets an ndarray")
        self.functions, self.kind, self.is_v2 = functions, kind, ".v2." in functions.__name__
        if not self.is_v2 and kind.is_subclass:
            raise Declined("is of v1 and gets a tv_tensor, whose class it may drop")
        self._crop: LibraryCall = lambda image, op: functions.crop(image, *op.arguments, *op.size)
        self._flips: dict[str, LibraryCall] = {
            "flip_across": lambda image, _: functions.hflip(image),
            "flip_down": lambda image, _: functions.vflip(image),
        }

    def crop(self, recipe: Recipe, top: int, left: int, size: Size) -> None:
        recipe.add("crop", size, (top, left), self._crop)

    def crop_centre(self, recipe: Recipe, size: Size) -> None:
        height, width = recipe.size
        self.crop(recipe, round((height - size[0]) / 2), round((width - size[1]) / 2), size)

    def flip(self, recipe: Recipe, kernel: str) -> None:
        recipe.add(kernel, recipe.size, (), self._flips[kernel])

    def resizer(self, size: Size, interpolation: Any, antialias: object) -> Resizer:
        """Returns the resizer for results of about that size."""
        name, kind = getattr(interpolation, "value", interpolation), self.kind
        if type(name) is int or isinstance(name, Image.Resampling):  # such as Image.BICUBIC
            name = {int(each): each.name.lower() for each in Image.Resampling}.get(name, "")
        if kind.form is Pillow and antialias is False:
            raise Declined("warns of antialias=False")
        if name == "nearest-exact":
            name = name if kind.is_tensor else "nearest"  # Pillow has only that one.
        elif kind.is_mask:
            name = "nearest"
        if kind.is_tensor and name in ("box", "hamming"):
            raise Declined("has a filter that torch lacks")
        resize = _resizing(self.functions, interpolation, antialias)
        if kind.is_tensor and not (name.startswith("nearest") or (self.is_v2 and antialias)):
            return Resizer((name, ""), resize, "torch resizes these tensors in floating point")
        return Resizer.checked(kind, size, name, resize)


@functools.lru_cache(64, typed=True)
def _resizing(functions: ModuleType, interpolation: object, antialias: object) -> LibraryCall:
    def resize(image: object, operation: Operation) -> object:
        return functions.resize(image, list(operation.size), interpolation, antialias=antialias)

    return resize


def scaled_size(size: Size, short_side: int, most: int) -> Size:
    """Returns the size with that shorter side, and with the longer one at most `most` if not 0."""
    height, width = size
    short, long = short_side, int(short_side * max(height, width) / min(height, width))
    if most and long > most:
        short, long = int(most * short / long), most
    if not (short and long <= LONGEST_SIDE):
        raise Declined("gets an image that is too narrow")
    return (long, short) if width <= height else (short, long)


class Padding:
    """Records borders with one fill and mode."""

    def __init__(self, moves: Moves, fill: object, mode: str) -> None:
        if isinstance(fill, dict) and list(fill) == ["others"]:
            fill = fill["others"]
        kind = moves.kind
        takes_colour = kind.form is Pillow or (
            moves.is_v2 and mode == "constant" and not kind.is_mask
        )
        if mode not in _BORDERS or (isinstance(fill, (list, tuple)) and not takes_colour):
            raise Declined("has an unusual fill or padding_mode")
        numbers = fill
        if moves.is_v2 and isinstance(fill, list):  # Its constructor has made them floats.
            numbers = [int(each) if each == int(each) else each for each in fill]
        self.colour = integers(integers(numbers or 0, kind.channels, most=255), 3)
        self.mode, self._fill, self._functions = mode, fill, moves.functions
        self._call: LibraryCall = self._pad
        self._keeps_info = kind.form is Pillow and pillow.keeps_info(
            lambda image: moves.functions.pad(image, 1, 0, mode), kind.noise((2, 2))
        )

    def _pad(self, image: object, operation: Operation) -> object:
        top, left, *_, right, bottom = operation.arguments
        return self._functions.pad(image, [left, top, right, bottom], self._fill, self.mode)

    def check(self, size: Size, sides: Sides) -> None:
        """Raises `Declined` for a mirrored border as wide as the image, which has its own rules."""
        if self.mode in _BORDERS[2:] and (
            max(sides[1::2]) >= size[0] or max(sides[::2]) >= size[1]
        ):
            raise Declined("mirrors a border that is as wide as the image")

    def record(self, recipe: Recipe, sides: Sides) -> None:
        (left, top, right, bottom), (height, width) = sides, recipe.size
        arguments = top, left, self.mode, *self.colour, right, bottom
        size = top + height + bottom, left + width + right
        recipe.add("pad", size, arguments, self._call, keeps_info=self._keeps_info)
