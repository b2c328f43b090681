"""Describes the steps that timm's ``create_transform`` builds, by their exact classes.

They draw from Python's and NumPy's generators, which their own code does as it runs in a shadow.
"""

import itertools
import random
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._compat import transforms
from .._errors import Declined
from .._guards import Guards, defining_module
from .._images.deferred import Deferred, realized, recipe_of
from .._images.executor import write_bytes
from .._images.kinds import Pillow
from .._images.patches import guard_pillow
from .._images.recipe import Table
from .._images.shadow import Rebinder, Shadow
from .._images.steps import Container, KnownStep, Recorder, Step, mapping_recorder
from .torchvision import patches, twins

_MAPPING = {"MaybeToTensor": (), "MaybePILToTensor": (), "ToTensor": ("dtype",)}
_SHADOWED = (
    *("RandomResizedCropAndInterpolation", "ResizeKeepRatio", "CenterCropOrPad", "RandomCropOrPad"),
    *("TrimBorder", "AugmentOp", "RandomErasing"),
)
_METHODS = "__call__", "forward", "get_params", transforms.TIMM_ERASE


def _shadow_of(step: Any, guards: Guards, rehearses: bool = False, **overrides: object) -> Any:
    def substitute(value: object) -> object:
        return random.Random(0) if rehearses and value is random else twins.substitute(value)

    rebind = Rebinder(substitute, guards)
    if type(step).__name__ == "AugmentOp":
        function, level = (guards.item(vars(step), name) for name in ("aug_fn", "level_fn"))
        for each in (function, getattr(level, "func", level) or function):
            if not defining_module(each).startswith("timm."):
                raise Declined("has a function of yours")
            patches.guard_calls(each, guards, set())
        overrides["aug_fn"] = rebind(function)
        if isinstance(level, types.FunctionType):  # which may draw a sign
            overrides["level_fn"] = rebind(level)
    if rehearses:
        overrides |= {"prob": 1.0, "probability": 1.0}
    is_module = isinstance(step, torch.nn.Module)
    shadow = Shadow(step, rebind, _METHODS[is_module:], **overrides)
    return vars(shadow)[_METHODS[is_module]]


def _listed(value: object, guards: Guards) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        raise Declined("does not hold its operations in a list")
    guards.contents(value)
    return value


def _describe_policies(step: Any, guards: Guards) -> Container:
    policies = [_listed(each, guards) for each in _listed(guards.attribute(step, "policy"), guards)]

    def shadow(steps: Sequence[Step]) -> Any:
        remaining = iter(steps)
        nested = [list(itertools.islice(remaining, len(each))) for each in policies]
        return _shadow_of(step, guards, policy=nested)

    return Container([operation for policy in policies for operation in policy], shadow)


def _to_numpy(step: Any) -> Step:
    """Returns the shadow of ``ToNumpy``, whose (C, H, W) array is a view of an (H, W, C) one."""

    def shadow(image: object) -> object:
        recipe = recipe_of(image) if isinstance(image, Deferred) else None
        if recipe is None or recipe.table.kind.form is not Pillow:
            return step(realized(image))
        pixels = np.empty((*recipe.size, recipe.table.kind.channels), np.uint8)
        write_bytes(recipe, pixels.transpose(2, 0, 1))
        return step(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    return shadow


def _draws_nothing(step: object, guards: Guards) -> bool:
    if type(step).__name__ != "ResizeKeepRatio":
        return type(step).__name__ in ("CenterCropOrPad", "TrimBorder")
    chances = (guards.attribute(step, f"random_{name}_prob") for name in ("scale", "aspect"))
    return not (any(chances) or isinstance(guards.attribute(step, "interpolation"), (list, tuple)))


def describe_step(step: Any, guards: Guards) -> KnownStep | Container | None:
    """Returns how to record a step, or None for one that we do not know."""
    name, module = type(step).__name__, type(step).__module__
    is_listed = name in (*_MAPPING, *_SHADOWED, "ToNumpy", "RandAugment", "AutoAugment")
    if not (is_listed and module.startswith("timm.data.")):
        return None
    methods = patches.guard_code(step, guards, transforms.TIMM_ERASE)
    if name == "RandAugment":
        operations = _listed(guards.attribute(step, "ops"), guards)
        return Container(operations, lambda steps: _shadow_of(step, guards, ops=steps))
    if name == "AutoAugment":
        return _describe_policies(step, guards)
    if name == "ToNumpy":
        return KnownStep(shadow=_to_numpy(step), rehearsal=lambda: lambda image: image)
    if name in _MAPPING:
        settings = [
            patches.guard_setting(guards.item(vars(step), n), guards) for n in _MAPPING[name]
        ]

        def bind(table: Table) -> Recorder:
            return mapping_recorder(step, table, attributes=_MAPPING[name])

        return KnownStep(bind, (module, name, methods, *settings), _MAPPING[name])
    guard_pillow(guards)
    return KnownStep(
        shadow=_shadow_of(step, guards),
        rehearsal=lambda: _shadow_of(step, Guards(), True),
        in_place=name == "RandomErasing",
        is_fixed=_draws_nothing(step, guards),
    )
