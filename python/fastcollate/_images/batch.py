"""Takes a batch of images through their pipelines, and writes the results to the batch's tensor.

Images are opened ahead into a *window*, which holds a bounded number of bytes. The window is then
recorded in sample order. Helper threads execute its recipes meanwhile, and the caller joins them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices
from .._batch.row_threads import RowThreadPool, TaskQueue
from .._errors import add_context
from .._memory import fallbacks
from . import executor, pillow, planner
from .deferred import ONE_BY_ONE, holds_only_private_images, realized
from .kinds import Kind
from .pipeline import Pipeline, unusual_settings
from .recipe import Recipe, Source
from .rows import ImageRows
from .sources import BYTES_FOR_A_THREAD, Images, Resources

_MOST_PLANNED_PIXELS = 128 * 128  # of a PIL image, which the planner needs a whole copy of


class Group(NamedTuple):
    """The images that one dataset gives to the batch."""

    pipeline: Pipeline
    images: Images
    rows: Indices  # of the batch, in ascending order

    def open(self, resources: Resources) -> Iterator[object]:
        """Returns an iterator over the images, as sources wherever that cannot be noticed.

        A source is decoded, and an unknown first step may rely on an image that is only opened:
        ``draft`` and ``thumbnail`` then decode a JPEG at a smaller scale.
        """
        steps = self.pipeline.steps
        if self.images.are_ours or (steps and steps[0].is_known):
            return self.images.open(resources)
        return self.images.as_they_are()


class _Part(NamedTuple):
    """Images of one kind that have one program."""

    program: planner.Program | None
    kind: Kind
    rows: Indices  # in the window
    sizes: Indices
    pixels: _core.Sources | tuple[object, ...]


class ImageBatch:
    """Transforms the groups' images when it is constructed, and then holds the results.

    Args:
        groups: The images and their pipelines.
        target: Where the batch goes, and how many threads may work.
        is_shown: Whether the user's code gets the samples, which then need the library's strides.
        describe_row: Returns the note for an error, from the row and the path of its image.
        after_row: Is called after each row's draws, and may draw too.

    Attributes:
        results: They have the image of each row.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        target: _core.Target,
        is_shown: bool,
        describe_row: Callable[[int, str | None], str],
        after_row: Callable[[int], None] | None = None,
    ) -> None:
        self._groups, self._target, self._is_shown = groups, target, is_shown
        self._describe_row, self._after_row = describe_row, after_row
        self._count = sum(len(group.rows) for group in groups)
        self._threads = RowThreadPool(min(target.threads, self._count))
        self._causes: dict[str, str] = {}
        self._obstacle = unusual_settings()
        self._may_plan = after_row is None and not self._obstacle
        try:
            with TaskQueue(self._threads) as self._tasks:
                self.results = ImageRows(self._count, target, is_shown, self._tasks)
                if not (self._may_plan and self._plan_blocks()):
                    self._run_windows()
        except BaseException:
            vars(self).clear()  # Otherwise the traceback would keep the batch's buffer.
            raise
        for name, why in self._causes.items():
            fallbacks.count(ONE_BY_ONE, f"{name} {why}")
        for group in groups:
            group.pipeline.count_hand_overs()

    def _run_windows(self) -> None:
        groups, owners = self._groups, np.empty(self._count, np.int64)
        for number, group in enumerate(groups):
            owners[group.rows] = number
            if group.images.obstacle:
                self._causes["loading:"] = group.images.obstacle
        self._owners: list[int] = owners.tolist()
        budget = BYTES_FOR_A_THREAD * self._target.threads
        resources = Resources(self._target, self._threads, budget // len(groups))
        if self._obstacle:
            self._causes["torch:"] = self._obstacle
        streams = [
            each.images.as_they_are() if self._obstacle else each.open(resources) for each in groups
        ]
        is_in_turn, held = bool(self._causes), 0
        window: list[object] = []
        for row, owner in enumerate(self._owners):
            try:
                window.append(next(streams[owner]))
            except Exception as error:
                self._run_window(row - len(window), window)  # for the draws that come before it
                self._add_context(error, row)
                raise
            held += window[-1].held_bytes if isinstance(window[-1], Source) else 0
            if is_in_turn or held > budget or row + 1 == self._count:
                self._run_window(row + 1 - len(window), window)
                window, held = [], 0

    def _add_context(self, error: Exception, row: int) -> None:
        group = self._groups[self._owners[row]]
        name = group.images.name(int(group.rows.searchsorted(row)))
        add_context(error, self._describe_row(row, name))

    def _run_window(self, start: int, window: list[object]) -> None:
        if self._may_plan and len(window) > 1 and self._plan_window(start, window):
            return
        may_be_edited = any(group.pipeline.may_edit_input for group in self._groups)
        for row, value in enumerate(window, start):
            pipeline, images, _ = self._groups[self._owners[row]]
            try:
                if self._obstacle:
                    self.results.others[row] = pipeline.run_as_it_is(value)
                else:
                    self._run_row(row, pipeline, value, images.are_ours or not may_be_edited)
                    self.results.move_to_row(row)
            except Exception as error:
                self._add_context(error, row)
                raise
            if self._after_row is not None:
                self._after_row(row)
        self.results.flush()
        self._tasks.finish()

    def _run_row(self, row: int, pipeline: Pipeline, value: object, may_wait: bool) -> None:
        recipe, results = pipeline.record(value), self.results
        if holds_only_private_images(recipe):
            results.add_views(row, recipe)
        elif not isinstance(recipe, Recipe):
            results.keep(row, realized(recipe) if pipeline.has_shadows else recipe)
        elif recipe.source is value and may_wait:
            results.add(row, recipe)
        else:  # The user's code may yet change its source.
            results.execute_now(row, recipe)

    def _plan_blocks(self) -> bool:
        """Does the whole batch with no Python for each image, if they are all in arrays."""
        parts = []
        for pipeline, images, rows in self._groups:
            if images.block is None:
                return False
            kind, pixels = images.block
            shapes = pixels.shapes()
            if ((shapes[:, 0] if kind.is_tensor else shapes[:, 2:]) != kind.channels).any():
                return False
            sizes = shapes[:, 1:] if kind.is_tensor else shapes[:, :2]
            parts.append(_Part(pipeline.program(kind, sizes), kind, rows, sizes, pixels))
        return self._plan(0, parts, [])

    def _plan_window(self, start: int, window: list[object]) -> bool:
        """Does a window with the native planner, if that takes all of its images."""
        sources = [value for value in window if type(value) is Source]
        members: dict[tuple[int, Kind], list[int]] = {}
        for row, source in enumerate(sources):
            if source.cached is not None:  # The planner would decode it.
                return False
            if source.pixels is None and source.size[0] * source.size[1] > _MOST_PLANNED_PIXELS:
                return False
            members.setdefault((self._owners[start + row], source.kind), []).append(row)
        if len(sources) < len(window):
            return False
        parts = []
        for (owner, kind), rows in members.items():
            sizes = np.array([sources[row].size for row in rows], np.int64)
            if (program := self._groups[owner].pipeline.program(kind, sizes)) is None:
                return False
            pixels = tuple([_whole_pixels(sources[row]) for row in rows])
            parts.append(_Part(program, kind, np.array(rows, np.int64), sizes, pixels))
        return self._plan(start, parts, sources)

    def _plan(self, start: int, parts: list[_Part], sources: list[Source]) -> bool:
        """Plans and renders the rows from `start` on. If it returns False, it has drawn nothing."""
        programs = [part.program for part in parts if part.program is not None]
        results = {(p.table.kind, self._is_shown and p.table.is_interleaved) for p in programs}
        if len(programs) < len(parts) or len(results) > 1:
            return False
        kind, interleaved = results.pop()
        if self._is_shown and any(
            program.moves_tensors or kind.channels == 1 or part.kind.is_tensor
            for program, part in zip(programs, parts, strict=True)
        ):
            return False  # Only the executor knows the library's strides for these.
        count = sum(len(part.rows) for part in parts)
        chosen, sizes = np.empty(count, np.int64), np.empty((count, 2), np.int64)
        for number, part in enumerate(parts):
            chosen[part.rows], sizes[part.rows] = number, part.sizes
        if (plans := planner.plan(programs, chosen, sizes, torch.default_generator)) is None:
            return False
        if self.results.fits(kind, plans.size, interleaved) and self.results.rows is not None:
            batch = self.results.rows.tensor[start : start + count]
        else:
            shape = (*plans.size, kind.channels) if interleaved else (kind.channels, *plans.size)
            batch = torch.empty(count, *shape, dtype=kind.dtype)
            for row, image in enumerate(batch.permute(0, 3, 1, 2) if interleaved else batch, start):
                self.results.others[row] = kind.wrap(image)
        for _, source_kind, rows, _, pixels in parts:
            planar = source_kind.is_tensor
            for index in plans.render(pixels, planar, rows, batch, interleaved, self._target):
                again = (_whole_pixels(executor.with_pillows_pixels(sources[rows[index]])),)
                plans.render(again, False, rows[index:][:1], batch, interleaved, self._target)
        return True


def _whole_pixels(source: Source) -> object:
    if source.pixels is None:
        return pillow.export(source.load(), (0, 0), source.size)
    return source.pixels
