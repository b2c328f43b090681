"""How our objects are pickled, so that no pickle depends on the file that defines a class.

A pickle names a public class or function as ``fastcollate.NAME``. It names everything else of ours
as ``fastcollate._stored_names.NAME``, where `stored_as` gives the name.

A public object's state is its arguments, in the form that the constructor gave them, and whatever
attributes a subclass or the user has added. The constructor does not run again, so a subclass may
have its own, reference cycles work, and no source is kept alive or read a second time.
"""

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

_Named = TypeVar("_Named", bound=Callable[..., object])

by_stored_name: dict[str, Callable[..., object]] = {}


def stored_as(name: str) -> Callable[[_Named], _Named]:
    """Returns a decorator that gives a private class or function its permanent name in pickles."""

    def register(named: _Named) -> _Named:
        named.__module__, named.__qualname__ = f"{__package__}._stored_names", name
        by_stored_name[name] = named
        return named

    return register


@functools.cache
def _cached_properties(our_class: type) -> frozenset[str]:
    members = vars(our_class).items()
    return frozenset(name for name, each in members if isinstance(each, functools.cached_property))


class PicklesAsArguments:
    """Leaves our classes' cached properties out of pickles, which then hold no helper objects."""

    def _derived_attributes(self) -> set[str]:
        """Returns the names of the attributes that an unpickled object works out for itself."""
        ours = (base for base in type(self).__mro__ if base.__module__.split(".")[0] == __package__)
        return {name for base in ours for name in _cached_properties(base)}

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        reduced = super().__reduce_ex__(protocol)
        if isinstance(reduced, str) or len(reduced) < 3:
            return reduced
        state, derived = reduced[2], self._derived_attributes()
        if type(state) is tuple and len(state) == 2:  # a subclass has __slots__
            return *reduced[:2], (_without(state[0], derived), state[1]), *reduced[3:]
        return *reduced[:2], _without(state, derived), *reduced[3:]


def _without(state: object, names: set[str]) -> object:
    if type(state) is not dict or names.isdisjoint(state):
        return state
    return {name: value for name, value in state.items() if name not in names}
