"""Runs a library's step as it is written, but with its image functions replaced by *twins*.

A twin takes a real or deferred image, records what the function would do, and returns a deferred
one. The step's own code makes the draws and the choices, so none of them is written twice. Nothing
is patched: a copy of each function is given other globals.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from .._guards import Guards
from .deferred import type_of

# Returns what a function should find in place of one of its globals. That may be the value itself.
Substitute = Callable[[object], object]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names(each)


class Rebinder:
    """Copies functions with their globals substituted, and relies on the originals of those."""

    def __init__(self, substitute: Substitute, guards: Guards) -> None:
        self._substitute, self._guards = substitute, guards
        self._copies: dict[types.FunctionType, types.FunctionType] = {}

    def __call__(self, function: types.FunctionType) -> types.FunctionType:
        """Returns the copy. It calls copies of the other functions of its module."""
        if function in self._copies:
            return self._copies[function]
        original, code = function.__globals__, function.__code__
        space = {**original, "type": type_of}
        copy = types.FunctionType(code, space, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__, self._copies[function] = function.__kwdefaults__, copy
        for name in original.keys() & _names(code):
            space[name] = value = self._substitute(self._guards.item(original, name))
            if type(value) is types.FunctionType and value.__globals__ is original:
                space[name] = self(value)
        return copy


class ModuleShadow:
    """Stands for a module, and substitutes each of its members."""

    def __init__(self, module: object, substitute: Substitute) -> None:
        self.__module, self.__substitute = module, substitute

    def __getattr__(self, name: str) -> object:
        vars(self)[name] = value = self.__substitute(getattr(self.__module, name))
        return value


class Shadow:
    """Stands for a step as ``self``. It reads the step's settings as they are at each moment.

    Args:
        step: The library's object.
        rebind: It copies the methods.
        methods: The names of those that are to run on this object, as far as the class has them.
        overrides: Attributes that take the place of the step's.
    """

    def __init__(
        self, step: object, rebind: Rebinder, methods: tuple[str, ...], **overrides: object
    ) -> None:
        self.__read = functools.partial(getattr, step)
        for name in methods:
            method: Any = getattr(step, name, None)
            if isinstance(method, types.MethodType):
                vars(self)[name] = types.MethodType(rebind(method.__func__), self)  # type: ignore[arg-type]
            elif isinstance(method, types.FunctionType):  # a static method
                vars(self)[name] = rebind(method)
        vars(self).update(overrides)

    def __getattr__(self, name: str) -> Any:
        return self.__read(name)
