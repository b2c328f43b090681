"""Notes what a decision relied on, so that a cheap check can tell when to make it again.

Code that plans a fast path reads the user's objects through a `Guards`. Before each batch, `hold`
compares what is there now with what was read, by identity and with no Python call for each value.
"""

import itertools
import operator
import types
from collections.abc import Callable, Collection
from typing import Any

_ABSENT = object()


def defining_module(function: object) -> str:
    """Returns the module whose code a function runs. A patch cannot pass for another."""
    function = getattr(function, "__func__", None) or getattr(function, "fget", function)
    return str(getattr(function, "__globals__", {}).get("__name__"))


class Guards:
    """The attributes, items and conditions that one plan has relied on."""

    def __init__(self) -> None:
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._dicts: list[dict[Any, object]] = []
        self._keys: list[object] = []
        self._items: list[object] = []
        self._containers: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._members: list[object] = []
        self._conditions: list[Callable[[], object]] = []

    def attribute(self, owner: object, name: str, default: object = None) -> Any:
        """Returns an attribute, and relies on its staying that very object, or absent."""
        value = getattr(owner, name, _ABSENT)
        if isinstance(value, types.MethodType):  # which is bound anew at each look
            self.condition(lambda: getattr(owner, name, None) == value)
        else:
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(value)
        return default if value is _ABSENT else value

    def item(self, entries: dict[Any, Any], key: object) -> Any:
        """Returns a dict's value or None, and relies on that. It suits ``vars(module)``."""
        self._dicts.append(entries)
        self._keys.append(key)
        self._items.append(value := entries.get(key))
        return value

    def contents(self, container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> None:
        """Relies on a short list or dict keeping the very members that it has."""
        views = (
            (container.keys(), container.values()) if isinstance(container, dict) else [container]
        )
        for view in views:
            self._containers.append(view)
            self._lengths.append(len(view))
            self._members += view

    def condition(self, holds: Callable[[], object]) -> None:
        """Relies on a function that keeps returning True. It costs a call for each batch."""
        self._conditions.append(holds)

    def keeps_methods(self, kind: type, base: type, *names: str) -> bool:
        """Returns whether a class has those methods as the library of `base` wrote them.

        A method that `base` lacks must be missing from the class too.
        """
        package, keeps = base.__module__.partition(".")[0], issubclass(kind, base)
        for name in names:
            own, original = self.attribute(kind, name), self.attribute(base, name)
            by_library = original is None or defining_module(original).partition(".")[0] == package
            keeps = keeps and by_library and own == original
        return keeps

    def hold(self) -> bool:
        """Returns whether everything is as it was."""
        is_ = operator.is_
        attributes = map(getattr, self._owners, self._names, itertools.repeat(_ABSENT))
        if not all(map(is_, attributes, self._values)):
            return False
        if self._dicts and not all(map(is_, map(dict.get, self._dicts, self._keys), self._items)):
            return False
        if (containers := self._containers) and not (
            list(map(len, containers)) == self._lengths
            and all(map(is_, itertools.chain.from_iterable(containers), self._members))
        ):
            return False
        for holds in self._conditions:  # noqa: SIM110  A generator would add a call for each.
            if not holds():
                return False
        return True
