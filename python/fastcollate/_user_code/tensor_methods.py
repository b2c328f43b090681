"""Stands for the methods of a pending tensor that need none of its values just yet."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from .._errors import Declined
from .._images.deferred import ONE_BY_ONE, defer
from .._images.recipe import Recipe, Table
from .._images.steps import Recorder, mapping_recorder
from .._memory import fallbacks

# Each rounds once, so a value's result does not depend on its place in a vector register.
OPERATORS = {f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "truediv")}
MEASURES = {"size", "dim"}
_METHODS = {*OPERATORS, *MEASURES, "float"}


def has_tensor_method(recipe: Recipe, name: str) -> bool:
    kind = recipe.table.kind
    is_usual = kind.form is torch.Tensor and kind.dtype in (torch.uint8, torch.float32)
    return is_usual and name in _METHODS


@functools.lru_cache(256, typed=True)
def _recorder(table: Table, method: Callable[..., object], *numbers: float) -> Recorder:
    return mapping_recorder(lambda tensor: method(tensor, *numbers), table)


def call_tensor_method(recipe: Recipe, name: str, /, *arguments: Any, **options: Any) -> object:
    """Returns the method's result. A tensor is deferred, and takes over the recipe."""
    if name in MEASURES:
        like = torch.empty(recipe.table.kind.channels, *recipe.size, device="meta")
        return getattr(like, name)(*arguments, **options)
    if not options and all(type(each) in (int, float) for each in arguments):
        if name == "float" and not arguments and recipe.table.kind.dtype is torch.float32:
            return defer(recipe)  # Torch returns the very tensor.
        with contextlib.suppress(Declined):
            _recorder(recipe.table, getattr(torch.Tensor, name), *arguments).record(recipe)
            return defer(recipe)
    fallbacks.count(ONE_BY_ONE, f"a tensor's {name} gets unusual arguments")
    return getattr(defer(recipe).realized(), name)(*arguments, **options)
