"""Every private name of torch, CPython and other libraries that we touch.

A private name is looked up with `private`, so that its absence breaks neither the import nor
`stack`. The feature that needs it either does without, or raises an error that names it.
tests/compat holds each name to the behaviour that we rely on.
"""

import pkgutil
from typing import Any, NoReturn

from .._errors import CompatibilityError

NAMES: list[str] = []


class Missing:
    """Stands for a name that was not found. It is false, and raises when it is used."""

    def __init__(self, name: str, feature: str) -> None:
        self._message = (
            f"{feature} needs {name}, which the installed version lacks.\n"
            "Upgrade fastcollate, or use a version of torch and Python that its manual lists."
        )

    def __bool__(self) -> bool:
        return False

    def __call__(self, *arguments: object, **options: object) -> NoReturn:
        raise CompatibilityError(self._message)


def private(name: str, feature: str) -> Any:
    """The object with that name, given as "module:attribute", or else a `Missing`."""
    NAMES.append(name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name.replace(":", "."), feature)
    return found


def is_missing(*found: object) -> bool:
    return any(isinstance(each, Missing) for each in found)


def require(*found: object) -> None:
    """Raises the error of the first that is `Missing`."""
    for each in found:
        if isinstance(each, Missing):
            each()


def attribute(owner: object, name: str, feature: str) -> Any:
    """A private attribute of an instance, which cannot be looked up ahead."""
    try:
        return getattr(owner, name)
    except AttributeError:
        pass
    Missing(f"{type(owner).__name__}.{name}", feature)()
    return None
