"""The base of the collate functions that `optimize` puts in place of a user's or a library's.

Every attribute of a stand-in is the original's, whatever its name. So ``self.name`` never reaches
a stand-in's own data or methods: its code finds the data with `state_of`, and the methods on its
class.
"""

import copy
from collections.abc import Callable
from typing import Any

# The names by which Python calls, copies and pickles the stand-in itself.
_OWN_NAMES = frozenset(
    {"__call__", "__class__", "__copy__", "__deepcopy__"}
    | {"__getstate__", "__reduce__", "__reduce_ex__", "__setstate__"}
)


class StandIn:
    """A collate function that passes each read, write and deletion of an attribute on."""

    def __init__(self, original: Callable[..., object]) -> None:
        state_of(self)["original"] = original

    def __getattribute__(self, name: str) -> object:
        if name in _OWN_NAMES:
            return object.__getattribute__(self, name)
        try:
            original = state_of(self)["original"]
        except KeyError:  # it is being unpickled
            raise AttributeError(name) from None
        return getattr(original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(state_of(self)["original"], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(state_of(self)["original"], name)

    def __dir__(self) -> list[str]:
        return dir(state_of(self)["original"])

    def __copy__(self) -> "StandIn":
        return type(self)(copy.copy(state_of(self)["original"]))

    def __getstate__(self) -> dict[str, object]:
        return {"original": state_of(self)["original"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["original"])

    def __repr__(self) -> str:
        return f"optimized({name_of(state_of(self)['original'])})"


# Returns the dict of a stand-in's own data, in which "original" is the function that it replaces.
state_of: Callable[[StandIn], dict[str, Any]] = vars(StandIn)["__dict__"].__get__


def name_of(function: object) -> str:
    """Returns the name of a function, or that of a callable object's class."""
    return str(getattr(function, "__name__", type(function).__name__))
