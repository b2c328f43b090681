"""Reads torchvision's transforms, v1 and v2, by their exact classes and without importing it."""

import enum
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._compat import libraries
from .kinds import Kind, Pillow

# These four have the order of their namesakes in csrc/core/image/geometry.h.
Action = enum.IntEnum(
    "Action",
    "RESIZE RESIZE_SHORT CENTER_CROP RANDOM_CROP RANDOM_CROP_V2 RANDOM_RESIZED_CROP "
    "FLIP_ACROSS FLIP_DOWN PAD",
    start=0,
)
_FILTERS = "nearest", "bilinear", "bicubic"
_PILLOW, _PILLOW_TALL_FIRST, _TORCH = range(3)
_BORDERS = "constant", "edge", "reflect", "symmetric"

_LONGEST_SIDE = 1 << 24
_RESIZING = "size", "interpolation", "antialias"
_PADDING = "padding", "fill", "padding_mode"
# For each class, the attributes that decide what it does.
_GEOMETRIC = {
    "Resize": (*_RESIZING, "max_size"),
    "CenterCrop": ("size",),
    "RandomCrop": ("size", "pad_if_needed", *_PADDING),
    "RandomResizedCrop": (*_RESIZING, "scale", "ratio"),
    "RandomHorizontalFlip": ("p",),
    "RandomVerticalFlip": ("p",),
    "Pad": _PADDING,
}
_POINTWISE = {
    "ToTensor": (),
    "PILToTensor": (),
    "ToImage": (),
    "ToPureTensor": (),
    "ToPILImage": ("mode",),
    "ConvertImageDtype": ("dtype",),
    "ToDtype": ("dtype", "scale"),
    "Normalize": ("mean", "std"),
}


class Step(NamedTuple):
    """A geometric step, as the engine takes it."""

    kind: int
    size: tuple[int, ...] = (0, 0)
    filter: int = 0
    resizer: int = 0
    padding: tuple[int, ...] = (0, 0, 0, 0)  # left, top, right, bottom
    pad_if_needed: bool = False
    border: int = 0
    fill: tuple[int, ...] = (0, 0, 0)
    probability: float = 0
    ratio: tuple[float, ...] = (0, 0)  # the least and the greatest
    # The bounds between which a random resized crop draws its area and its ratio's logarithm.
    bounds: tuple[float, ...] = ()

    @property
    def resizes(self) -> bool:
        return self.kind in (Action.RESIZE, Action.RESIZE_SHORT, Action.RANDOM_RESIZED_CROP)

    @property
    def pads(self) -> bool:
        return any(self.padding) or self.kind == Action.PAD

    @property
    def only_moves_pixels(self) -> bool:
        """Whether it may change places with any step that maps values."""
        return self.kind in (Action.FLIP_ACROSS, Action.FLIP_DOWN)


class Unusual(Exception):
    """The step must run as it is."""


class Wrapper:
    """A transform that does what the one inside it does."""

    transform: Any


def _name(step: object) -> str | None:
    kind = type(step)
    known = kind.__module__.startswith("torchvision.transforms.")
    return kind.__name__ if known and not libraries.is_altered(step) else None


def flatten(transform: Any) -> Iterator[Any]:
    if isinstance(transform, Wrapper):
        yield from flatten(transform.transform)
    elif _name(transform) == "Compose":
        for step in transform.transforms:
            yield from flatten(step)
    elif transform is not None:
        yield transform


def _frozen(value: Any) -> Hashable:
    if isinstance(value, (list, tuple)):
        return type(value), *map(_frozen, value)
    if isinstance(value, dict):
        return dict, *map(_frozen, value.items())
    if isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim <= 1:
        return value.dtype, _frozen(value.tolist())
    if value is None or isinstance(
        value, (int, float, np.number, str, enum.Enum, torch.dtype, type)
    ):
        return type(value), value
    raise Unusual


def settings_of(step: Any) -> Hashable | None:
    """Equal for steps that do the same. None for a step that we do not know."""
    name = _name(step) or ""
    if (attributes := _GEOMETRIC.get(name, _POINTWISE.get(name))) is None:
        return None
    try:
        return type(step), *(_frozen(getattr(step, each, None)) for each in attributes)
    except Unusual:
        return None


def is_geometric(step: object) -> bool:
    return type(step).__name__ in _GEOMETRIC


def _integers(value: Any, most: int = _LONGEST_SIDE) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    if not all(type(each) is int and 0 <= each <= most for each in values):
        raise Unusual
    return values


def _repeated(values: tuple[int, ...], count: int) -> tuple[int, ...]:
    if not values or count % len(values):
        raise Unusual
    return values * (count // len(values))


@functools.cache
def _pillows_order() -> int:
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 12), np.uint8))
    across_first = image.resize((9, 40)).resize((9, 9))
    return _PILLOW if image.resize((9, 9)) == across_first else _PILLOW_TALL_FIRST


def _resizing(step: Any, kind: Kind, is_v2: bool) -> dict[str, Any]:
    name = getattr(step.interpolation, "value", step.interpolation)
    if name not in _FILTERS or (step.antialias is False and not kind.is_tensor):  # which warns
        raise Unusual
    if kind.is_tensor and name != "nearest" and not (is_v2 and step.antialias):
        raise Unusual  # v1 resizes tensors in floating point
    resizer = _TORCH if kind.is_tensor else _pillows_order()
    return {"filter": _FILTERS.index(name), "resizer": resizer}


def _padding(step: Any, kind: Kind, is_v2: bool) -> dict[str, Any]:
    if step.padding_mode not in _BORDERS:
        raise Unusual
    takes_colour = not kind.is_tensor or (is_v2 and step.padding_mode == "constant")
    if isinstance(step.fill, (list, tuple)) and not takes_colour:
        raise Unusual
    padding = _repeated(_integers(step.padding or 0), 4)
    if is_v2 and type(step).__name__ == "RandomCrop":  # which has left, right, top, bottom
        padding = padding[0::2] + padding[1::2]
    fill = _repeated(_integers(step.fill or 0, 255), kind.channels)
    return {
        "padding": padding,
        "border": _BORDERS.index(step.padding_mode),
        "fill": _repeated(fill, 3),
    }


def describe(step: Any, kind: Kind) -> Step:
    """What a geometric step does to an image of that kind. Raises `Unusual`."""
    name, is_v2 = type(step).__name__, ".v2." in type(step).__module__
    if not (kind.is_tensor or kind.form is Pillow):
        raise Unusual
    if name.endswith("Flip"):
        action = Action.FLIP_DOWN if "Vertical" in name else Action.FLIP_ACROSS
        return Step(action, probability=float(step.p))
    if name == "Pad":
        return Step(Action.PAD, **_padding(step, kind, is_v2))
    given = _integers(step.size)
    size = _repeated(given, 2)
    if name == "CenterCrop":
        return Step(Action.CENTER_CROP, size)
    if name == "RandomCrop":
        action = Action.RANDOM_CROP_V2 if is_v2 else Action.RANDOM_CROP
        return Step(
            action, size, pad_if_needed=bool(step.pad_if_needed), **_padding(step, kind, is_v2)
        )
    resizing = _resizing(step, kind, is_v2)
    if name == "Resize" and len(given) == 2:
        return Step(Action.RESIZE, size, **resizing)
    if name == "Resize":
        return Step(Action.RESIZE_SHORT, given + _integers(step.max_size or 0), **resizing)
    bounds = *map(float, step.scale), *torch.log(torch.tensor(step.ratio)).tolist()
    ratio = float(min(step.ratio)), float(max(step.ratio))
    return Step(Action.RANDOM_RESIZED_CROP, size, ratio=ratio, bounds=bounds, **resizing)
