"""Estimates the memory that ``cache=`` would take, for ``explain`` and `tune`."""

import contextlib
import statistics
from collections.abc import Sequence
from typing import Any

from .._errors import Declined
from .._memory.stores import size_in_words
from .deferred import defer, recipe_of
from .kinds import Kind, Pillow, Size
from .pipeline import Pipeline
from .recipe import Recipe, Source

_UNLIKE_SIZES = (375, 500), (1500, 1000)
FILES_TO_MEASURE = 8


def _kept_bytes(pipeline: Pipeline, size: Size) -> int:
    """Returns the bytes of an image of that size, after the leading steps that draw nothing."""
    kind = Kind(Pillow, 3)
    recipe = Recipe(Source(kind, size, None, lambda: kind.noise(size), is_plain=True))
    for step in pipeline.steps:
        if not step.known.is_fixed:
            break
        if not isinstance(recorder := step.recorder(recipe.table), str):
            with contextlib.suppress(Declined):
                recipe = recorder.record(recipe) or recipe
        elif step.shadow is not None and not recorder:
            recipe = recipe_of(step.shadow(defer(recipe))) or recipe
    return recipe.size[0] * recipe.size[1] * recipe.table.kind.channels


def sizes_of(files: Sequence[Any]) -> list[Size]:
    """Returns the sizes of those files whose headers Pillow can read."""
    from PIL import Image

    sizes = []
    for file in files:
        with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(file) as image:
            sizes.append(image.size[::-1])
    return sizes


def cache_advice(pipeline: Pipeline | None, count: int, sizes: Sequence[Size] = ()) -> str:
    """Returns a sentence on the cache for so many images, of which some may have those sizes."""
    kept = [_kept_bytes(pipeline, size) for size in sizes or _UNLIKE_SIZES] if pipeline else []
    if kept and count and (sizes or len(set(kept)) == 1):
        size = f"about {size_in_words(count * statistics.mean(kept))} for its {count:,} images"
    else:
        size = "3 bytes for each pixel of its images, after any leading resize"
    return f"With cache=, later epochs would decode nothing. That takes {size}."
