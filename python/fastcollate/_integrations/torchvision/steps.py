"""Describes torchvision's transforms, v1 and v2, which are known by their exact classes.

To add a step, list it in `_SHADOWED`. The functions that it calls need twins, in `twins`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image

from ..._compat import transforms
from ..._errors import Declined
from ..._guards import Guards
from ..._images.patches import guard_geometry, guard_pillow
from ..._images.recipe import Table
from ..._images.shadow import Rebinder, Shadow
from ..._images.steps import Container, KnownStep, Recorder, Step, mapping_recorder
from . import augment, erasing, geometry, patches, twins

_CONTAINERS = "Compose", "RandomApply", "RandomChoice", "RandomOrder"
_LAMBDA_TYPES = object, Image.Image, torch.Tensor
# These only map values. Each is listed with the attributes that decide what it does.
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
_SHADOWED = {
    *("ColorJitter", "RandomPhotometricDistort", "Grayscale", "RandomGrayscale", "RGB"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "RandomAdjustSharpness"),
    *("RandomAutocontrast", "RandomEqualize", "GaussianBlur", "RandomErasing", "Identity"),
    *("RandomRotation", "RandomAffine", "RandomPerspective", "FiveCrop", "TenCrop"),
    *("RandomZoomOut", "RandomResize", "RandomShortestSize", "ScaleJitter"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide"),
    *("ImageClassification", "SemanticSegmentation"),
}
# These draw nothing, so a cache may keep their results.
_FIXED = {
    *("Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "Identity"),
    *("ImageClassification", "SemanticSegmentation"),
}
# The methods that may call a function of an image.
_SHADOW_METHODS = "forward", "transform", *transforms.OLD_METHODS[1:], transforms.APPLY


def shadow_of(step: Any, guards: Guards, **overrides: object) -> Shadow:
    """Returns the object on which the step's methods run with twins."""
    overrides[transforms.CALL_KERNEL] = functools.partial(twins.call_kernel, step)
    if hasattr(step, transforms.SPACE):  # Making its table takes longer than the rest of a call.
        overrides[transforms.SPACE] = functools.lru_cache(64)(getattr(step, transforms.SPACE))
    elif type(step).__name__ == "ColorJitter" and ".v2." not in step.__module__:
        overrides["get_params"] = functools.partial(_with_plain_order, step.get_params)
    elif type(step).__name__ == "ColorJitter":
        overrides[transforms.parameter_function(step).__name__] = _with_plain_order_v2(step)
    is_module = isinstance(step, torch.nn.Module)
    rebind = Rebinder(twins.substitute, guards)
    shadow = Shadow(step, rebind, _SHADOW_METHODS if is_module else ("__call__",), **overrides)
    if not is_module:
        vars(shadow)["forward"] = vars(shadow)["__call__"]
    return shadow


# A jitter compares each entry of its order with four numbers, which is slow on a tensor.
def _with_plain_order(get_params: Callable[..., Any], *ranges: object) -> tuple[object, ...]:
    order, *factors = get_params(*ranges)
    return order.tolist(), *factors


def _with_plain_order_v2(step: object) -> Callable[[list[object]], dict[str, Any]]:
    def make_params(inputs: list[object]) -> dict[str, Any]:
        drawn = transforms.parameter_function(step)(inputs)
        return drawn | {"fn_idx": drawn["fn_idx"].tolist()}

    return make_params


def _describe_container(step: Any, guards: Guards) -> Container:
    inner = guards.attribute(step, "transforms")
    if type(inner) is torch.nn.ModuleList:
        modules = list(inner)
        guards.condition(lambda: list(inner) == modules)
    elif isinstance(inner, (list, tuple)):
        guards.contents(inner)
    else:
        raise Declined("does not hold its steps in a list")

    def shadow(steps: Sequence[Step]) -> Any:
        return shadow_of(step, guards, transforms=steps).forward

    return Container(list(inner), shadow, type(step).__name__ == "Compose")


def _describe_lambda(step: Any, guards: Guards) -> Container:
    """Describes v2's ``Lambda``, which passes each part of a sample to the user's function."""
    patches.guard_code(step, guards)
    if any(each not in _LAMBDA_TYPES for each in guards.attribute(step, "types")):
        raise Declined("chooses its inputs by a class that a deferred image may lack")

    def shadow(steps: Sequence[Step]) -> Any:
        return shadow_of(step, guards, lambd=steps[0]).forward

    return Container([guards.attribute(step, "lambd")], shadow)


def _with_recorders(step: Any, name: str) -> tuple[Any, tuple[str, ...]]:
    """Returns the step's `KnownStep.bind` or None, and the attributes on which it relies."""
    if name in _MAPPING:

        def bind(table: Table) -> Recorder | None:
            in_place = bool(getattr(step, "inplace", False))
            return mapping_recorder(step, table, in_place, _MAPPING[name])

        return bind, _MAPPING[name]
    if name in geometry.RECORDERS:
        make, attributes = geometry.RECORDERS[name]
        return lambda table: make(geometry.Geometry(step, table.kind)), attributes
    if name == "AugMix":
        return functools.partial(augment.mixing_recorder, step), augment.SETTINGS
    return None, ()


def describe_step(step: Any, guards: Guards) -> KnownStep | Container | None:
    """Returns how to record a step, or None for one that we do not know."""
    name, module = type(step).__name__, type(step).__module__
    if not module.startswith("torchvision.transforms."):
        return None
    if name == "Lambda" and ".v2." in module:
        return _describe_lambda(step, guards)
    bind, attributes = _with_recorders(step, name)
    if not (bind or name in _SHADOWED or name in _CONTAINERS):
        return None
    methods = patches.guard_code(step, guards)
    if name in _CONTAINERS:
        return _describe_container(step, guards)
    patches.guard_return_type(guards)
    if name in geometry.RECORDERS:
        guard_geometry(guards)
    elif name in _SHADOWED:
        guard_pillow(guards)
    if name in (*augment.CHOOSERS, "AugMix"):
        augment.guard_space(step, guards)
    has_shadow = name in _SHADOWED or (".v2." in module and name != "AugMix")
    shadow, plan = shadow_of(step, guards) if has_shadow else None, None
    planned: tuple[str, ...] = ()
    if name == "RandomErasing":
        plan, planned = functools.partial(erasing.planner_steps, step), erasing.SETTINGS
    elif name in augment.CHOOSERS:
        plan, planned = functools.partial(augment.planner_steps, step, shadow), augment.SETTINGS
    if plan is not None:
        guard_geometry(guards)
    settings = [
        patches.guard_setting(guards.item(vars(step), each), guards)
        for each in (*attributes, *planned)
    ]
    return KnownStep(
        bind,
        (module, name, methods, *settings),
        attributes,
        None if shadow is None else shadow.forward,
        (lambda: shadow_of(step, Guards(), p=1.0).forward) if has_shadow else None,
        plan,
        bool(guards.item(vars(step), "inplace")),
        name in _MAPPING or name in _FIXED,
    )


def refuses_lists(step: object) -> bool:
    """Returns whether this is a step of v1, other than those that pass their input to the user."""
    passes_on = type(step).__name__ in ("Lambda", *_CONTAINERS)
    module = type(step).__module__
    return module.startswith("torchvision.transforms.") and ".v2." not in module and not passes_on
