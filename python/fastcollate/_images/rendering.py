"""Runs stretches of steps on images: plans them in order, then does the pixel work on threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices
from .._batch.row_threads import RowThreadPool
from . import draws
from .kinds import MODES, Kind, export
from .sources import Load, Part
from .steps import Step

_ONE_THREAD = _core.Target(1)


class Stretch(NamedTuple):
    """Consecutive steps that the engine does in one go, for images of one kind."""

    length: int
    steps: tuple[Step, ...]  # the geometric ones
    program: _core.ImageProgram
    result: Kind
    maps_values: bool
    moves_tensors: bool  # if so, torch's layout of the result depends on the sizes and the draws


class Work(NamedTuple):
    stretch: Stretch
    part: Part
    rows: Indices  # of the batch, for each of the part's images
    load: Load


class NotAsPlanned(Exception):
    """An image is not what its header said."""


def plan(
    works: Sequence[Work],
    generator: torch.Generator,
    after_row: Callable[[int], None] | None = None,
) -> _core.ImagePlans | None:
    """None, with nothing drawn, unless the results have one size. `after_row` may draw too."""
    count = sum(len(work.rows) for work in works)
    chosen, sizes = np.empty(count, np.int64), np.empty((count, 2), np.int64)
    for number, work in enumerate(works):
        chosen[work.rows], sizes[work.rows] = number, work.part.sizes
    programs = [work.stretch.program for work in works]
    steps = [work.stretch.steps for work in works]
    words = max(program.most_words for program in programs)
    plans = _core.ImagePlans(programs, chosen, sizes)
    if after_row is None:
        return plans if draws.draw(plans, count, steps, words, generator) else None
    if plan(works, torch.Generator().set_state(generator.get_state())) is None:
        return None
    for row in range(count):
        if not draws.draw(plans, 1, steps, words, generator):
            raise NotAsPlanned
        after_row(row)
    return plans


def render(
    works: Sequence[Work],
    plans: _core.ImagePlans,
    batch: torch.Tensor,
    channels_last: bool,
    target: _core.Target,
) -> None:
    """An error of Pillow's comes through."""

    def load_and_render(work: Work, index: int) -> None:
        image = work.load(int(work.part.positions[index]))
        size = tuple(work.part.sizes[index, ::-1])
        if (image.mode, image.size) != (MODES[work.part.kind.channels], size):
            raise NotAsPlanned
        pixels = _core.read_sources((export(image),))
        assert pixels is not None
        row = work.rows[index : index + 1]
        if plans.render(pixels, False, row, batch, channels_last, _ONE_THREAD):
            raise MemoryError

    def render_natively(work: Work) -> None:
        pixels, planar = work.part.pixels, work.part.kind.is_tensor
        assert pixels is not None
        for index in plans.render(pixels, planar, work.rows, batch, channels_last, target):
            if not isinstance(pixels, tuple):
                raise MemoryError
            load_and_render(work, index)  # a JPEG that is damaged, which Pillow may still take

    native = [work for work in works if work.part.pixels is not None]
    if len(native) == len(works):
        for work in works:
            render_natively(work)
        return
    tasks = [functools.partial(render_natively, work) for work in native] + [
        functools.partial(load_and_render, work, index)
        for work in works
        if work.part.pixels is None
        for index in range(len(work.rows))
    ]
    RowThreadPool(min(target.threads, len(tasks))).run(len(tasks), lambda number: tasks[number]())


def rewind(generator: torch.Generator, state: torch.Tensor, planned: torch.Tensor) -> None:
    """Unless another thread has drawn since the plans were made."""
    if torch.equal(generator.get_state(), planned):
        generator.set_state(state)


def render_one(stretch: Stretch, part: Part, load: Load, generator: torch.Generator) -> Any:
    """The image after those steps. None, with nothing drawn, if the engine cannot plan them."""
    works = [Work(stretch, part, np.zeros(1, np.int64), load)]
    state = generator.get_state()
    if (plans := plan(works, generator)) is None:
        return None
    memory, pixels = stretch.result.empty(*plans.size)
    planned = generator.get_state()
    try:
        render(works, plans, memory, stretch.result.channels_last, _ONE_THREAD)
    except Exception:  # a damaged file, at which the user's code would have drawn nothing yet
        rewind(generator, state, planned)
        raise
    return stretch.result.of(pixels)
