"""Does the work that several views of one image have in common, once for all of them."""

import numpy as np

from . import executor, pillow
from .kinds import Pillow
from .recipe import Operation, Recipe, Source


def _common_start(recipes: list[Recipe]) -> list[Operation]:
    """Returns the first operations of all the recipes, as far as they give PIL images natively."""
    common = []
    for first, *others in zip(*(recipe.operations for recipe in recipes), strict=False):
        is_native = first.kernel is not None and first.table.kind.form is Pillow
        if not (is_native and all(each is first for each in others)):
            break
        common.append(first)
    return common


def _source_after(source: Source, run: list[Operation]) -> Source:
    kind, size = (run[-1].table.kind, run[-1].size) if run else (source.kind, source.size)
    pixels = np.empty((*size, 1 if kind.channels == 1 else 4), np.uint8)
    executor.render([executor.Job(source, run, pixels.transpose(2, 0, 1))])
    info = source.info if all(each.keeps_info for each in run) else dict
    return Source(
        kind,
        size,
        pixels,
        lambda: pillow.image_from(pixels, info()),
        info,
        True,
        pixels.nbytes,
        True,
    )


def with_shared_work_done(recipes: list[Recipe]) -> list[Recipe]:
    """Returns equivalent recipes. Those that shared a PIL source start from what they share."""
    places: dict[int, list[int]] = {}
    for place, recipe in enumerate(recipes):
        if recipe.operations and recipe.origin is None and recipe.source.kind.form is Pillow:
            places.setdefault(id(recipe.source), []).append(place)
    result = recipes.copy()
    for group in places.values():
        source = recipes[group[0]].source
        if len(group) == 1 or "transparency" in source.info():
            continue
        common = _common_start([recipes[place] for place in group])
        if not common and isinstance(source.pixels, np.ndarray):
            continue
        start = _source_after(source, common)
        for place in group:
            result[place] = rest = recipes[place].copy()
            rest.source, rest.operations = start, rest.operations[len(common) :]
    return result
