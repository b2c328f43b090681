"""Executes recipes. It draws no random number, and never touches a generator.

Consecutive operations that have kernels form a *run*, which the engine does in one pass. The
library's functions do the others. Whatever the user's code or the library gets to see has the
strides that the library would have given it, since noise and convolutions depend on those.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._memory import fallbacks
from . import pillow
from .kinds import Kind, Pillow, Size, pixels_of
from .recipe import LOOK_UP, Operation, Recipe, Source, identity, source_of

ONE_THREAD = _core.Target(1)
_MOST_LAYOUTS = 1024
_MOST_TINY_PIXELS = 96 * 96  # Pillow resizes such an image faster than we can hand it back.
_MOVES = {"crop", "flip_across", "flip_down", "pad"}
_MOVES_AND_RESIZES = _MOVES | {"resize", LOOK_UP}
# Whether the library's result is interleaved, by `_layout_key`. None: it is a view, or has gaps.
_layouts: dict[Hashable, bool | None] = {}


class Job(NamedTuple):
    """A run, and the (C, H, W) array that gets its result."""

    source: Source
    run: Sequence[Operation]
    destination: object


def _for_engine(job: Job) -> tuple[object, ...]:
    source, run, destination = job
    table = run[-1].table if run else identity(source.kind)
    operations = [each for each in run if each.kernel != LOOK_UP]
    if source.cached is not None:
        source, operations = source.cached.resolve(source, operations, _render_bytes)
    pixels, kind = source.pixels, source.kind
    if pixels is None:  # Copy only what a leading crop keeps.
        crop = operations.pop(0) if operations and operations[0].kernel == "crop" else None
        corner, size = (crop.arguments, crop.size) if crop else ((0, 0), source.size)
        pixels = pillow.export(source.load(), corner, size)
    return pixels, kind.is_tensor, kind.channels, operations, table.entries, destination


def _render_bytes(source: Source, run: list[Operation], destination: NDArray[np.uint8]) -> None:
    """Does a run's kernels, and leaves out its table."""
    if run:
        run = [*run[:-1], run[-1]._replace(table=identity(Kind(Pillow, len(destination))))]
    render([Job(source, run, destination)])


def render(
    jobs: Sequence[Job],
    target: _core.Target = ONE_THREAD,
    batch_bytes: int = 0,
) -> None:
    """Does the jobs in the engine, on the target's threads."""
    for index in _core.render_images(tuple(map(_for_engine, jobs)), batch_bytes, target):
        source, run, destination = jobs[index]
        render([Job(with_pillows_pixels(source), run, destination)])


def with_pillows_pixels(source: Source) -> Source:
    """Returns the source as Pillow decodes it. That takes JPEGs in which we find damage."""
    fallbacks.count("image decoded by Pillow", "it is damaged")
    loaded = source_of(source.load())
    if loaded is None or (loaded.kind, loaded.size) != (source.kind, source.size):
        raise OSError("an image file changed while it was being read")
    return loaded


def strides_of(channels: int, size: Size, interleaved: bool) -> tuple[int, int, int]:
    height, width = size
    return (1, width * channels, channels) if interleaved else (height * width, width, 1)


def _layout_of(pixels: torch.Tensor) -> bool | None:
    """Returns whether the channels are interleaved, or None if the strides are unusual."""
    (channels, height, width), strides = pixels.shape, pixels.stride()
    for interleaved in (False, True):
        if strides == strides_of(channels, (height, width), interleaved):
            return interleaved
    return None


def _layout_key(source: Source, run: Sequence[Operation]) -> Hashable | None:
    """Returns all that the library's strides depend on, or None if that is unclear."""
    pixels, layout = source.pixels, None
    if source.kind.form is not Pillow:
        if isinstance(pixels, torch.Tensor):
            layout = _layout_of(pixels)
        elif np.asarray(pixels).flags.c_contiguous:
            layout = True
        if layout is None:
            return None
    key: list[object] = [source.kind, layout]
    before = source.size
    for operation in run:
        size = operation.size
        if operation.table.kind.form is not Pillow:
            key += operation.function, size[0] == 1, size[1] == 1
            if size != before:
                key += size[0] == before[0], size[1] == before[1], before[0] == 1, before[1] == 1
        before = size
    return tuple(key)


def known_layout(source: Source, run: Sequence[Operation]) -> bool | None:
    """Returns whether the library's result is interleaved, or None if we cannot make its like."""
    return _layouts.get(_layout_key(source, run))


def _by_library(source: Source, run: Sequence[Operation]) -> object:
    image = source.load()
    for operation in run:
        image = operation.function(image, operation)
    return image


def _learn_layout(source: Source, run: Sequence[Operation]) -> object:
    """Has the library do a run, and notes its result's layout for similar runs."""
    image = _by_library(source, run)
    if (key := _layout_key(source, run)) is not None and key not in _layouts:
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        pixels, original = pixels_of(image), source.pixels
        if isinstance(original, torch.Tensor):
            is_view = pixels.untyped_storage() is original.untyped_storage()
        else:  # Only a tensor of bytes can be a view of an ndarray.
            is_view = source.is_loaded and original is not None and run[-1].table.keeps_values
        _layouts[key] = None if is_view else _layout_of(pixels)
    return image


def _execute_run(source: Source, run: Sequence[Operation]) -> object:
    kind, size = (run[-1].table.kind, run[-1].size) if run else (source.kind, source.size)
    # On an image that exists, the library crops and flips as fast as we could copy it.
    kernels = {each.kernel for each in run}
    only_moves = kind == source.kind and kernels <= _MOVES
    is_tiny = kind.form is Pillow and source.size[0] * source.size[1] <= _MOST_TINY_PIXELS
    is_cheap = only_moves or (is_tiny and kernels <= _MOVES_AND_RESIZES)
    if kind.form is np.ndarray or (source.is_loaded and is_cheap):
        return _by_library(source, run)
    if kind.form is Pillow:
        keeps_info = all(each.table.kind.form is Pillow and each.keeps_info for each in run)
        if "transparency" in (info := source.info()):  # Pillow has rules of its own for that.
            return _by_library(source, run)
        pixels = np.empty((*size, 1 if kind.channels == 1 else 4), np.uint8)
        render([Job(source, run, pixels.transpose(2, 0, 1))])
        return pillow.image_from(pixels, info if keeps_info else {})
    if (interleaved := known_layout(source, run)) is None:
        return _learn_layout(source, run)
    strides = strides_of(kind.channels, size, interleaved)
    tensor = torch.empty_strided((kind.channels, *size), strides, dtype=kind.dtype)
    render([Job(source, run, tensor)])
    return kind.wrap(tensor)


def _has_kernel(operation: Operation) -> bool:
    return operation.kernel is not None


def is_one_run(recipe: Recipe) -> bool:
    """Returns whether the engine alone can write the recipe's result to a tensor."""
    kind, run = recipe.table.kind, recipe.operations
    if not (run and kind.is_tensor) or kind.is_matrix:
        return False
    return run[-1].table.entries is not None and all(map(_has_kernel, run))


def write_bytes(recipe: Recipe, destination: NDArray[np.uint8]) -> None:
    """Writes the pixels of a recipe's PIL image to a (C, H, W) array, if possible with no image."""
    if all(map(_has_kernel, recipe.operations)):
        render([Job(recipe.source, recipe.operations, destination)])
    else:
        destination[:] = pixels_of(execute(recipe)).numpy()


def execute(recipe: Recipe) -> object:
    """Returns the real image that the recipe stands for, with the library's type and strides."""
    if recipe.origin is not None:
        return recipe.origin.real()
    image = _execute_operations(recipe.source, recipe.operations)
    for erasure in recipe.erasures:
        image = erasure.as_library_does(image)
    return image


def _execute_operations(source: Source, operations: Sequence[Operation]) -> object:
    if all(map(_has_kernel, operations)):
        if operations or source.is_plain:
            return _execute_run(source, operations)
        is_shared = source.is_private and source.pixels is None  # by other recipes, perhaps
        return source.load().copy() if is_shared else source.load()
    image = None
    for has_kernels, group in itertools.groupby(operations, _has_kernel):
        if has_kernels:
            start = source if image is None else source_of(image)
            assert start is not None  # The operation before it has kept the kind.
            image = _execute_run(start, list(group))
            continue
        image = _execute_operations(source, ()) if image is None else image
        for operation in group:
            fallbacks.count("image operation left to its library", operation.cause)
            image = operation.function(image, operation)
    return image
