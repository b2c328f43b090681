"""The twins of torchvision's functions, which `_images.shadow` puts in their place."""

import functools
import inspect
from types import FunctionType, ModuleType
from typing import Any

from PIL import Image

from ..._compat import transforms
from ..._errors import Declined
from ..._images import deferred_image
from ..._images.deferred import ONE_BY_ONE, defer, realized, recipe_of, type_of
from ..._images.kinds import TENSOR_FORMS, Pillow
from ..._images.recipe import Recipe
from ..._images.shadow import ModuleShadow
from ..._memory import fallbacks
from .functions import MODULES, WAYS, Function, Given, map_values

_PILLOW_MODULES = "PIL.ImageOps", "PIL.ImageEnhance"


class Twin(Function):
    """Does what one function does, but only records that wherever it can."""

    def __init__(self, function: FunctionType) -> None:
        super().__init__(function)
        self._ways = WAYS.get(self.name, (None, None))
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._defaults = {each.name: each.default for each in parameters}
        self._required = {each.name for each in parameters if each.default is each.empty}

    def __call__(self, /, *arguments: object, **options: object) -> object:
        if arguments and (recipe := recipe_of(arguments[0])) is not None:
            try:
                result = self._record(recipe, arguments[1:], options)
                return defer(recipe) if result is None else result
            except Declined as declined:
                fallbacks.count(ONE_BY_ONE, f"{self.name} {declined}")
        return self.function(*map(realized, arguments), **options)

    def _record(self, recipe: Recipe, arguments: tuple[object, ...], options: Given) -> object:
        given = dict(zip(self._defaults, arguments, strict=False), **options)
        is_bound = len(given) == len(arguments) + len(options)
        if not (is_bound and self._required <= given.keys() <= self._defaults.keys()):
            raise Declined("gets other arguments than it takes")
        if (record := self._ways[recipe.table.kind.form is not Pillow]) is None:
            raise Declined("cannot be recorded for this kind of image")
        if record is not map_values:
            self.moves(recipe)  # which declines what no other function takes as it is
        return record(self, recipe, self._defaults | given)


twin_of = functools.lru_cache(256)(Twin)


def substitute(value: Any) -> object:
    """Returns the twin of a function or module of torchvision or Pillow, or else the value."""
    if isinstance(value, ModuleType):
        is_ours = value.__name__ in MODULES or value.__name__ in _PILLOW_MODULES
        return ModuleShadow(value, _substitute_member) if is_ours else value
    if not isinstance(value, (FunctionType, type)):
        return value
    if isinstance(value, FunctionType) and value.__module__.startswith(MODULES):
        return twin_of(value) if value.__name__ in WAYS else value
    return deferred_image.TWINS.get(value, value)


def _substitute_member(value: Any) -> object:
    """Also wraps the functions that have no twin, unless they read only the image's size."""
    twin = substitute(value)
    is_plain = twin is value and isinstance(value, FunctionType)
    if is_plain and value.__module__.startswith(MODULES) and not value.__name__.startswith("get_"):
        return twin_of(value)
    return twin


_has_kernel = functools.lru_cache(256)(transforms.has_kernel)


def call_kernel(step: object, twin: Any, value: object, /, *rest: object, **options: object) -> Any:
    """Stands for the method with which a step of v2 applies a function to one part of a sample."""
    function = getattr(twin, "function", twin)
    form = Image.Image if isinstance(value, Image.Image) else type_of(value)
    if (form is Image.Image or form in TENSOR_FORMS) and _has_kernel(function, form):
        return twin_of(function)(value, *rest, **options)
    return getattr(step, transforms.CALL_KERNEL)(function, value, *rest, **options)
