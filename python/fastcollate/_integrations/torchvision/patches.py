"""Notices patches, hooks and edits that change what one of torchvision's steps does."""

import enum
import functools
import sys
import types
from collections.abc import Hashable

import numpy as np
import torch

from ..._compat import transforms
from ..._errors import Declined
from ..._guards import Guards, defining_module
from ..._images.patches import is_patch

_METHODS = (
    *("__call__", "forward", "check_inputs", "get_params", "make_params", "transform"),
    *transforms.OLD_METHODS,
    *transforms.DISPATCH_METHODS,
    *transforms.AUGMENT_METHODS,
)
_PLAIN = int, float, np.number, str, enum.Enum, torch.dtype, type, types.NoneType


def guard_calls(function: object, guards: Guards, seen: set[tuple[int, str]]) -> None:
    """Relies on all that a function of torchvision or timm reaches by name, within those."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        return
    if not defining_module(function).startswith(("torchvision.transforms", "timm.data")):
        return
    names, spaces = function.__code__.co_names, [function.__globals__]
    for space in spaces:
        for name in names:
            value = space.get(name)
            if isinstance(value, types.ModuleType):
                is_new = all(vars(value) is not each for each in spaces)
                if is_new and value.__name__.startswith("torchvision."):
                    spaces.append(vars(value))
            elif callable(value) and not isinstance(value, type) and (id(space), name) not in seen:
                seen.add((id(space), name))
                if is_patch(guards.item(space, name)):
                    raise Declined(f"calls {name}, which has been patched")
                guard_calls(value, guards, seen)


def guard_code(step: object, guards: Guards, *others: str) -> tuple[object, ...]:
    """Returns the step's methods, or raises `Declined` if a call would run anybody else's code."""
    kind, methods = guards.attribute(step, "__class__"), []
    seen: set[tuple[int, str]] = set()
    for name in *_METHODS, *others:
        if hasattr(kind, name):
            methods.append(method := guards.attribute(kind, name))
            if guards.item(vars(step), name) is not None or is_patch(method):
                raise Declined(f"has its {name} patched")
            guard_calls(method, guards, seen)
    if isinstance(step, torch.nn.Module):
        own = [guards.item(vars(step), name) for name in transforms.CALL_ATTRIBUTES]
        for hooks in *own, *transforms.GLOBAL_HOOKS:
            if isinstance(hooks, dict):
                guards.contents(hooks)
            if hooks:
                raise Declined("has hooks, or is compiled")
    return tuple(methods)


def guard_return_type(guards: Guards) -> None:
    """Relies on ``set_return_type``, which decides whether v1's steps keep a tv_tensor's class."""
    module, name = transforms.RETURN_TYPE
    guards.attribute(sys.modules.get(module), name)


def guard_setting(value: object, guards: Guards) -> Hashable:
    """Relies on a setting's contents, and returns a key that is equal for equal settings."""
    if isinstance(value, (list, dict)):
        guards.contents(value)
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *(guard_setting(item, guards) for item in items)
    if isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim <= 3:
        guards.condition(functools.partial(_has_values, value, value.tolist()))
        return value.dtype, repr(value.tolist())
    if not isinstance(value, _PLAIN):
        raise Declined(f"has a setting of the type {type(value).__name__}")
    return type(value), value


def _has_values(array: "torch.Tensor | np.typing.NDArray[np.generic]", values: object) -> bool:
    return bool(array.tolist() == values)
