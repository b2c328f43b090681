"""Values that pass for images, and hold a recipe in place of pixels.

A library's step can run on a deferred value as it is written, and so make its own draws. Whatever
it does that we cannot record executes the recipe, so it never sees anything but the real pixels.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._compat import transforms
from .._errors import Declined
from .._memory import fallbacks
from .executor import execute
from .kinds import TENSOR_FORMS, Pillow
from .recipe import Erasure, Recipe, source_of
from .sharing import with_shared_work_done

ONE_BY_ONE = "images transformed one by one"


class Deferred:
    """The base of deferred images and tensors. `recipe` is None once there are real pixels."""

    recipe: Recipe | None

    def realized(self) -> object:
        """Returns the real value."""
        raise NotImplementedError


class DeferredTensor(Deferred, torch.Tensor):
    """Knows its shape and dtype. Any function of torch gets the real tensor in its place."""

    _value: torch.Tensor

    def realized(self) -> torch.Tensor:
        if self.recipe is not None:
            value, self.recipe = execute(self.recipe), None
            assert isinstance(value, torch.Tensor)
            self._value = value
        return self._value

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        fallbacks.count(ONE_BY_ONE, f"{getattr(func, '__name__', func)} needs the pixels")
        arguments, options = realized((args, kwargs or {}))
        return func(*arguments, **options)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if (recipe := self.recipe) is None:
            return self._value.shape
        kind = recipe.table.kind
        return torch.Size(recipe.size if kind.is_matrix else (kind.channels, *recipe.size))

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._value.dtype if self.recipe is None else self.recipe.table.kind.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def as_subclass(self, cls: Any) -> Any:  # Torch does not pass this one to the hook above.
        return self.realized().as_subclass(cls)

    def __setitem__(self, index: Any, values: Any) -> None:
        recipe = self.recipe
        is_window = type(index) is tuple and list(map(type, index)) == [slice] * 3
        if recipe is not None and is_window and index[0] == slice(None):
            with contextlib.suppress(Declined):
                record_erasure(recipe, index[1], index[2], values, in_place=True)
                return
        self.realized()[index] = realized(values)


def record_erasure(
    recipe: Recipe, rows: slice, columns: slice, values: object, in_place: bool
) -> None:
    """Adds an erasure with a copy of the values, or raises `Declined` if torch might refuse it."""
    ends = rows.start, rows.stop, columns.start, columns.stop
    if rows.step or columns.step or not all(type(end) is int and end >= 0 for end in ends):
        raise Declined("erases an unusual rectangle")
    if not (type(values) is torch.Tensor and values.ndim == 3 and values.is_floating_point()):
        raise Declined("erases with unusual values")
    (height, width), kind = recipe.size, recipe.table.kind
    shape = kind.channels, len(range(height)[rows]), len(range(width)[columns])
    broadcasts = all(own in (1, side) for own, side in zip(values.shape, shape, strict=True))
    if not (broadcasts and values.is_cpu) or values.requires_grad or kind.is_matrix:
        raise Declined("erases with unusual values")
    recipe.add_erasure(Erasure(rows, columns, values.clone(), in_place))


with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


# By form. `deferred_image` adds Pillow's, so that this module need not import Pillow.
makers: dict[type, Callable[[Recipe], object]] = {}


def _tensor_maker(form: type) -> Callable[[Recipe], object]:
    bases = (DeferredTensor,) if form is torch.Tensor else (DeferredTensor, form)
    kind = type(form.__name__, bases, {})

    def make(recipe: Recipe) -> object:
        tensor: DeferredTensor = _NOTHING.as_subclass(kind)
        tensor.recipe = recipe
        return tensor

    return make


def defer(recipe: Recipe) -> Any:
    """Returns a value that takes over the recipe. An ndarray cannot be deferred, and is real."""
    if (form := recipe.table.kind.form) in TENSOR_FORMS and form not in makers:
        makers[form] = _tensor_maker(form)
    return makers.get(form, execute)(recipe)


def recipe_of(value: object) -> Recipe | None:
    """Returns a new recipe for a deferred or real image, or None for any other value."""
    if isinstance(value, Deferred):
        if value.recipe is not None:
            return value.recipe.copy()
        value = value.realized()
    source = source_of(value)
    return None if source is None else Recipe(source)


def type_of(value: object) -> type:
    """Returns what ``type`` would give for the real value."""
    if not isinstance(value, Deferred):
        return type(value)
    if (recipe := value.recipe) is None:
        return type(value.realized())
    if recipe.table.kind.form is not Pillow:
        return recipe.table.kind.form
    if recipe.operations or recipe.source.is_plain:
        return type(value).__bases__[0]
    return type(recipe.source.load())


def holds_only_private_images(value: object) -> bool:
    """Returns whether this is a sequence of deferred images whose sources nothing else reaches."""
    if not isinstance(value, (tuple, list)):
        return False
    recipes = [each.recipe if isinstance(each, Deferred) else None for each in value]
    return bool(recipes) and all(
        recipe and recipe.source.is_private and recipe.origin is None for recipe in recipes
    )


def realized(value: Any) -> Any:
    """Returns the value with the real images in place of any deferred ones, at any depth."""
    if isinstance(value, Deferred):
        return value.realized()
    if isinstance(value, torch.Tensor) or type(value).__module__.startswith("PIL."):
        return value
    leaves, structure = transforms.flatten(value)
    if not (deferred := [each for each in leaves if isinstance(each, Deferred)]):
        return value
    waiting = [each for each in deferred if each.recipe is not None]
    recipes = with_shared_work_done([each.recipe for each in waiting if each.recipe is not None])
    for each, recipe in zip(waiting, recipes, strict=True):
        each.recipe = recipe
    real = [each.realized() if isinstance(each, Deferred) else each for each in leaves]
    return transforms.unflatten(real, structure)
