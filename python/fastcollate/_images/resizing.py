"""Finds which of the engine's ways of resizing gives the installed library's pixels.

Builds of Pillow differ in their rounding and in the order of their two passes. Some ratios hide
that, so the check shrinks and enlarges by awkward ratios, to the size that the user has asked for.
"""

from typing import NamedTuple

import torch

from .._trust import FirstUseCheck, by_library
from .executor import Job, render
from .kinds import Kind, Pillow, Size, pixels_of
from .recipe import LibraryCall, Operation, Recipe, identity, source_of

# Those that have a kernel.
FILTERS = "nearest", "nearest-exact", "bilinear", "bicubic", "lanczos", "box", "hamming"
_MOST_CHECKED_SIZES = 16  # of a kind. Steps that draw their size would otherwise check each image.
_LARGEST_PROBE = 2048  # pixels a side


def _probes(size: Size) -> list[tuple[Size, Size]]:
    """Returns pairs of sizes before and after a resize."""
    height, width = (min(side, _LARGEST_PROBE) for side in size)
    return [
        ((151, 47), (59, 43)),
        ((37, 53), (89, 71)),
        ((2, 2), (88, 41)),  # Builds of torch differ here in nearest-exact.
        ((height * 23 // 10 + 1, 83), (height, 67)),
        ((67, width * 137 // 100 + 1), (89, width)),
        ((height * 61 // 100 + 1, width * 83 // 100 + 1), (height, width)),
    ]


def _agrees(kind: Kind, size: Size, arguments: tuple[str, str], function: LibraryCall) -> bool:
    for before, after in _probes(size):
        source = source_of(kind.noise(before))
        assert source is not None
        operation = Operation("resize", after, arguments, function, identity(kind))
        ours = torch.empty(kind.channels, *after, dtype=torch.uint8)
        render([Job(source, [operation], ours)])
        if not torch.equal(ours, pixels_of(by_library(function, source.load(), operation))):
            return False
    return True


_RESIZING = FirstUseCheck("resizing", _agrees)
_checked_sizes: dict[tuple[Kind, str], list[Size]] = {}


class Resizer(NamedTuple):
    """Records the resizes of one step, for one kind of image."""

    arguments: tuple[str, str]  # the names of the filter and of the arithmetic
    function: LibraryCall
    cause: str = ""  # why the library has to do them

    @classmethod
    def checked(cls, kind: Kind, size: Size, filter_name: str, function: LibraryCall) -> "Resizer":
        """Returns the resizer that agrees with `function`, for results of about that size."""
        if filter_name not in FILTERS or kind.dtype is not torch.uint8:
            return cls((filter_name, ""), function, f"resizing with {filter_name} has no kernel")
        sizes = _checked_sizes.setdefault((kind, filter_name), [])
        if size not in sizes and len(sizes) < _MOST_CHECKED_SIZES:
            sizes.append(size)
        size = size if size in sizes else sizes[-1]
        for name in ("pillow", "pillow_tall_first") if kind.form is Pillow else ("torch",):
            arguments = filter_name, name
            if _RESIZING.passes((kind, size, arguments), kind, size, arguments, function):
                return cls(arguments, function)
        return cls((filter_name, ""), function, "the installed library rounds a resize differently")

    def record(self, recipe: Recipe, size: Size) -> None:
        if size != recipe.size:
            is_tall = self.arguments[1] == "pillow" and recipe.size[0] > 100 * recipe.size[1]
            cause = "Pillow resizes a very tall image in its own way" if is_tall else self.cause
            recipe.add("resize", size, self.arguments, self.function, cause)
