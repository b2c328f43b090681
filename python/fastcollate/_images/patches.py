"""Notices patches of the functions that kernels stand for. Importing this module imports Pillow."""

import types

import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from .._errors import Declined
from .._guards import Guards, defining_module

_LIBRARIES = "torchvision", "timm", "torch", "PIL", "numpy", "typing", "collections"
# The engine does the work of these, so it would bypass a patch.
_MOVING = (ImageOps, "expand"), *((Image.Image, n) for n in ("crop", "resize", "transpose"))
_ENHANCERS = "Brightness", "Color", "Contrast", "Sharpness"
_COMPUTING = (
    *((Image.Image, n) for n in ("convert", "copy", "filter", "histogram", "point", "transform")),
    *((ImageOps, n) for n in ("autocontrast", "equalize", "invert", "posterize", "solarize")),
    *((getattr(ImageEnhance, n), method) for n in _ENHANCERS for method in ("__init__", "enhance")),
    *((Image.Image, "rotate"), (Image.Image, "split"), (Image, "blend")),
    *((Image, "merge"), (ImageFilter.GaussianBlur, "filter")),
)


def is_patch(value: object) -> bool:
    if not callable(value) or isinstance(value, (type, types.BuiltinFunctionType)):
        return False
    if not isinstance(value, types.FunctionType):  # A mock is one, and a generic alias is not.
        return type(value).__module__.partition(".")[0] not in (*_LIBRARIES, "types")
    return defining_module(value).partition(".")[0] not in _LIBRARIES


def guard_geometry(guards: Guards) -> None:
    """Raises `Declined` if a function that moves pixels or draws numbers has been patched."""
    for owner, name in *_MOVING, (torch, "rand"), (torch, "randint"):
        if is_patch(guards.attribute(owner, name)):
            raise Declined(f"may call {name}, which has been patched")


def guard_pillow(guards: Guards) -> None:
    """Raises `Declined` if anything of Pillow's that a kernel stands for has been patched."""
    for owner, name in *_MOVING, *_COMPUTING:
        if is_patch(guards.attribute(owner, name)):
            raise Declined(f"may call {name}, which has been patched")
    for name in _ENHANCERS:
        if guards.attribute(ImageEnhance, name).__module__ != ImageEnhance.__name__:
            raise Declined(f"may call {name}, which has been patched")
