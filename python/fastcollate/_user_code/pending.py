"""The values that stand for images in the user's code, and the containers that hold them."""

import enum
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._images.deferred import Deferred, defer, realized
from .._images.executor import execute
from .._images.kinds import Pillow
from .._images.recipe import Recipe
from .._images.sharing import with_shared_work_done
from .._tree import Path
from .tensor_methods import call_tensor_method, has_tensor_method

_CONTAINERS = list, tuple, dict
_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
_IMAGE_ATTRIBUTES, _TENSOR_ATTRIBUTES = (
    {"size", "width", "height", "mode"},
    {"shape", "ndim", "dtype"},
)
MEASURING_METHODS = {"getbands"}
RECORDED_METHODS = {"convert", "copy", "crop", "filter", "point", "resize", "rotate", "transpose"}


class Pending:
    """An image of which nothing but its recipe exists yet. It has no behaviour of an image.

    Once something needs the real one, that is made and kept, and `recipe` is None.
    """

    __slots__ = "__weakref__", "recipe", "value"

    def __init__(self, recipe: Recipe | None) -> None:
        self.recipe = recipe
        self.value: Any = None

    def real(self) -> Any:
        if self.recipe is not None:
            self.value, self.recipe = execute(self.recipe), None
        return self.value

    def deferred(self) -> Any:
        """Returns a new deferred image for code of ours, or else the real one."""
        if self.recipe is None:
            return self.real()
        recipe = self.recipe.copy()
        recipe.origin = self
        return defer(recipe)

    def released(self) -> Any:
        """Returns a deferred image that takes this one's place for good, or else the real one."""
        return defer(self.recipe) if type(self) is Pending and self.recipe else self.real()

    def note_reading(self) -> None:
        """Is told that the user's code would have read the pixels by now."""

    def measurable(self) -> Any:
        """Returns an object with the image's size and kind, from which nothing else is read."""
        return self.deferred()

    def tells(self, name: str) -> bool:
        """Returns whether that attribute of `measurable` is the real image's."""
        return name in (_IMAGE_ATTRIBUTES if self.is_image else _TENSOR_ATTRIBUTES)

    def has_method(self, name: str) -> bool:
        """Returns whether `method` can stand for that method of the real value."""
        if self.is_image:
            return name in RECORDED_METHODS or name in MEASURING_METHODS
        return self.recipe is not None and has_tensor_method(self.recipe, name)

    def method(self, name: str) -> Any:
        """Returns a function that does what the method does, and may return a deferred image."""
        if not self.is_image:
            return functools.partial(call_tensor_method, self.deferred().recipe, name)
        return getattr(self.measurable() if name in MEASURING_METHODS else self.deferred(), name)

    @property
    def is_image(self) -> bool:
        """Whether it stands for a PIL image that has not been made."""
        return self.recipe is not None and self.recipe.table.kind.form is Pillow


def _members(container: Any) -> Any:
    return container.items() if type(container) is dict else enumerate(container)


def _is_flat(container: Any) -> bool:
    """Returns whether it has only numbers and text. A long list of tokens then costs no Python."""
    return _SCALARS.issuperset(
        map(type, container.values() if type(container) is dict else container)
    )


class PrivateContainers:
    """The lists, tuples and dicts that redirected code has built, and that nothing else has seen.

    Only these hold pending values. Each is kept alive, so that its id stays its own.
    """

    def __init__(self) -> None:
        self.by_id: dict[int, Any] = {}
        self._replaced: dict[int, tuple[object, ...]] = {}  # tuples that have been made real
        self._results: list[weakref.ref[Pending]] = []

    def noted(self, pending: Pending) -> Pending:
        """Returns the pending result of some steps, which `execute_tensor_steps` will then find."""
        self._results.append(weakref.ref(pending))
        return pending

    def execute_tensor_steps(self) -> None:
        """Makes real each noted value that torch's settings could affect."""
        for reference in self._results:
            if (pending := reference()) is not None and (recipe := pending.recipe) is not None:
                kinds = recipe.source.kind, *(each.table.kind for each in recipe.operations)
                if any(kind.form is not Pillow for kind in kinds):
                    pending.real()

    def forget(self) -> None:
        """Lets go of the containers, once the code has ended."""
        self.by_id.clear()
        self._replaced.clear()

    def _pending_in(self, value: object, seen: set[int]) -> Iterator[Pending]:
        if isinstance(value, Pending):
            yield value
        elif id(value) in self.by_id and id(value) not in seen and not _is_flat(value):
            seen.add(id(value))
            for _, member in _members(value):
                yield from self._pending_in(member, seen)

    def holds_pending(self, value: object) -> bool:
        if id(value) not in self.by_id:
            return isinstance(value, Pending)
        return any(self._pending_in(value, set()))

    def has_work_waiting(self, value: object) -> bool:
        """Returns whether making the value real would execute a recipe."""
        return any(each.recipe is not None for each in self._pending_in(value, set()))

    def made_real(self, value: object) -> Any:
        """Returns the value with no pending one inside. Its containers are private no longer."""
        waiting = [each for each in self._pending_in(value, set()) if each.recipe is not None]
        if len(waiting) > 1:
            recipes = [each.recipe for each in waiting if each.recipe is not None]
            for each, recipe in zip(waiting, with_shared_work_done(recipes), strict=True):
                each.recipe = recipe
        return self.replaced(value, lambda pending: pending.real())

    def replaced(self, value: Any, replace: Callable[[Pending], object]) -> Any:
        """Returns the value with something else in place of each pending one."""
        if isinstance(value, Pending):
            return replace(value)
        if (key := id(value)) not in self.by_id:
            return value
        if type(value) is not tuple:
            del self.by_id[key]
            for place, member in [] if _is_flat(value) else list(_members(value)):
                value[place] = self.replaced(member, replace)
            return value
        if key not in self._replaced:  # A variable may still have the old tuple.
            members = tuple([self.replaced(member, replace) for member in value])
            is_same = all(new is old for new, old in zip(members, value, strict=True))
            self._replaced.setdefault(key, value if is_same else members)
        return self._replaced[key]

    def adopted(self, value: Any) -> Any:
        """Returns the result of a twin or a pipeline, with pending values for its deferred ones.

        A recipe may wait only if nothing else can reach its source.
        """
        if isinstance(value, Deferred):
            recipe = value.recipe
            if recipe is not None and isinstance(recipe.origin, Pending):
                return recipe.origin
            may_wait = recipe is not None and recipe.source.is_private
            return self.noted(Pending(recipe)) if may_wait else value.realized()
        if type(value) not in _CONTAINERS or not holds_deferred(value):
            return realized(value)
        members = {place: self.adopted(member) for place, member in _members(value)}
        result = members if type(value) is dict else type(value)(members.values())
        self.by_id[id(result)] = result
        return result

    def leaves(self, sample: object) -> dict[Path, object] | None:
        """Returns what tuples and private containers hold, by path, or None if any comes twice."""
        found: dict[Path, object] = {}
        seen: set[int] = set()
        places: list[tuple[Path, object]] = [((), sample)]
        for path, value in places:
            value = self._replaced.get(id(value), value)
            is_private = id(value) in self.by_id
            if is_private or isinstance(value, Pending):
                if id(value) in seen:
                    return None
                seen.add(id(value))
            if (is_private or type(value) is tuple) and not _is_flat(value):
                places += (((*path, place), member) for place, member in _members(value))
            else:
                found[path] = value
        return found


def holds_deferred(value: object) -> bool:
    if type(value) not in _CONTAINERS:
        return isinstance(value, Deferred)
    return not _is_flat(value) and any(holds_deferred(member) for _, member in _members(value))


class Role(enum.Enum):
    OPENS = enum.auto()  # It takes real values, and may return a pending image.
    RECORDS = enum.auto()  # It takes deferred images, and returns new ones.
    MEASURES = enum.auto()  # It reads only an image's size.


class Twin(NamedTuple):
    """What runs in place of a library's function."""

    function: Callable[..., object]
    role: Role
    before_convert: Callable[..., object] | None = None  # if only its ``convert`` sees the result
