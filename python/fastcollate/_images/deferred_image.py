"""A PIL image that holds a recipe in place of pixels. Importing this module imports Pillow."""

from typing import Any

from PIL import Image

from .executor import execute
from .kinds import MODES
from .recipe import Operation, Recipe
from .resizing import Resizer

_FLIPS = {
    Image.Transpose.FLIP_LEFT_RIGHT: "flip_across",
    Image.Transpose.FLIP_TOP_BOTTOM: "flip_down",
}
_FLIP_CALLS = {way: lambda image, _, way=way: image.transpose(way) for way in _FLIPS}


def _crop(image: Image.Image, operation: Operation) -> Image.Image:
    (top, left), (height, width) = operation.arguments, operation.size
    return image.crop((left, top, left + width, top + height))


def _resize(image: Image.Image, operation: Operation) -> Image.Image:
    return image.resize(operation.size[::-1], Image.Resampling[operation.arguments[0].upper()])


def _are_integers(values: object, count: int) -> bool:
    return type(values) is tuple and list(map(type, values)) == [int] * count


class DeferredImage(Image.Image):
    """Knows its size and mode. Cropping, resizing or flipping it only extends its recipe.

    Anything else executes the recipe, and turns this object into an ordinary image. A library's
    parameter functions also get one in place of a tensor, since they read only its size.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe  # Pillow's own attributes stay missing, so that `__getattr__` runs.

    def __getattr__(self, name: str) -> object:
        image = execute(vars(self).pop("recipe"))
        assert isinstance(image, Image.Image)
        vars(self).update(vars(image.copy()))  # The result may be the recipe's own source.
        object.__setattr__(self, "__class__", Image.Image)
        return getattr(self, name)

    @property
    def size(self) -> tuple[int, int]:
        return self.recipe.size[::-1]

    @property
    def mode(self) -> str:
        return MODES[self.recipe.table.kind.channels]

    def crop(self, box: Any = None) -> Image.Image:
        left, top, right, bottom = box if _are_integers(box, 4) else (0, 0, 0, 0)
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            return super().crop(box)
        recipe = self.recipe.copy()
        recipe.add("crop", (bottom - top, right - left), (top, left), _crop)
        return DeferredImage(recipe)

    def transpose(self, method: Image.Transpose) -> Image.Image:
        if method not in _FLIPS:
            return super().transpose(method)
        recipe = self.recipe.copy()
        recipe.add(_FLIPS[method], recipe.size, (), _FLIP_CALLS[method])
        return DeferredImage(recipe)

    def resize(
        self,
        size: Any,
        resample: int | None = None,
        box: tuple[float, float, float, float] | None = None,
        reducing_gap: float | None = None,
    ) -> Image.Image:
        method = Image.Resampling.BICUBIC if resample is None else resample
        is_usual = box is None and reducing_gap is None and method in list(Image.Resampling)
        if not (is_usual and _are_integers(size, 2) and min(size) > 0):
            self.load()
            return self.resize(size, resample, box, reducing_gap)
        recipe, name = self.recipe.copy(), Image.Resampling(method).name.lower()
        resizer = Resizer.checked(recipe.table.kind, (min(size), min(size)), name, _resize)
        resizer.record(recipe, size[::-1])
        return DeferredImage(recipe)
