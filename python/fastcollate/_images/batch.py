"""Takes a batch of images through their pipelines, and writes the results to the batch's tensor.

Images are opened ahead into a *window*, which holds a bounded number of bytes. The window is then
recorded in sample order, and its recipes are executed on all threads.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices
from .._batch.row_threads import RowThreadPool
from .._errors import add_context
from .._memory import fallbacks
from . import executor, pillow, planner
from .deferred import ONE_BY_ONE, realized
from .kinds import Kind, Size, inspect
from .pipeline import Pipeline, unusual_settings
from .recipe import Erasure, Recipe, Source
from .sources import Images, Resources

_BYTES_FOR_A_THREAD = 8 << 20  # of files and decoded images that wait
_MOST_PLANNED_PIXELS = 128 * 128  # of a PIL image, which the planner needs a whole copy of
_LEAST_EARLY_VALUES = 16 << 10  # of a result that is worth copying to its row at once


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
        rows: The tensor of all results that are like the first, if the engine has written any.
        kind: The kind of those results.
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
        self.rows: _core.Rows | None = None
        self.kind = Kind(torch.Tensor, 0)
        self._layout: tuple[Kind, Size, bool] | None = None
        self._others: dict[int, object] = {}  # the results that are not in `rows`
        self._causes: dict[str, str] = {}
        self._obstacle = unusual_settings()
        self._may_plan = after_row is None and not self._obstacle
        try:
            if not (self._may_plan and self._plan_blocks()):
                self._run_windows()
        except BaseException:
            vars(self).clear()  # Otherwise the traceback would keep the batch's buffer.
            raise
        for name, why in self._causes.items():
            fallbacks.count(ONE_BY_ONE, f"{name} {why}")
        for group in groups:
            group.pipeline.count_hand_overs()

    @property
    def is_whole(self) -> bool:
        """Whether `rows` has every result."""
        return not self._others

    def stacks_to_plain_tensor(self) -> bool:
        """Returns whether ``torch.stack`` drops the samples' class, as it does by default."""
        if self.kind.form is torch.Tensor:
            return True
        return type(torch.stack([torch.empty(0).as_subclass(self.kind.form)])) is torch.Tensor

    def samples(self) -> list[object]:
        others = self._others
        return [
            others[row] if row in others else self.kind.wrap(self._images[row])
            for row in range(self._count)
        ]

    def _fits(self, kind: Kind, size: Size, interleaved: bool) -> bool:
        """Returns whether such a result can go into `rows`, which the first one allocates."""
        if self._layout is None:
            shape = (*size, kind.channels) if interleaved else (kind.channels, *size)
            self.rows = _core.Rows(self._count, shape, kind.dtype, self._target)
            self._layout, self.kind, tensor = (kind, size, interleaved), kind, self.rows.tensor
            self._images: torch.Tensor = tensor.permute(0, 3, 1, 2) if interleaved else tensor
        return self._layout == (kind, size, interleaved)

    def _run_windows(self) -> None:
        groups, owners = self._groups, np.empty(self._count, np.int64)
        for number, group in enumerate(groups):
            owners[group.rows] = number
            if group.images.obstacle:
                self._causes["loading:"] = group.images.obstacle
        self._owners: list[int] = owners.tolist()
        self._threads = RowThreadPool(min(self._target.threads, self._count))
        budget = _BYTES_FOR_A_THREAD * self._target.threads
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
        waiting: dict[int, Recipe] = {}
        exposed = self._exposed_to_edits(start, window)
        for row, value in enumerate(window, start):
            pipeline = self._groups[self._owners[row]].pipeline
            try:
                if self._obstacle:
                    self._others[row] = pipeline.run_as_it_is(value)
                elif (
                    (recipe := self._record(row, pipeline, value))
                    and recipe.source is value
                    and row not in exposed
                ):
                    waiting[row] = recipe
                elif recipe and recipe.may_be_a_view:
                    self._others[row] = executor.execute(recipe)
                elif recipe:  # The user's code may yet change its source.
                    self._execute({row: recipe})
                recipe = None
                if row in self._others and not (self._is_shown or self._obstacle):
                    self._move_to_row(row)
            except Exception as error:
                self._add_context(error, row)
                raise
            if self._after_row is not None:
                self._after_row(row)
        if waiting:
            self._execute(waiting)

    def _exposed_to_edits(self, start: int, window: list[object]) -> set[int]:
        """Returns the rows whose image comes again, in a row whose steps may edit it in place."""
        exposed, last_rows = set[int](), dict[int, int]()
        for row, source in enumerate(window, start):
            if type(source) is not Source or not source.is_loaded:
                continue
            if isinstance(source.pixels, torch.Tensor):
                address = source.pixels.data_ptr()
            elif isinstance(source.pixels, np.ndarray):
                address = source.pixels.ctypes.data
            elif self._groups[self._owners[row]].pipeline.is_known:
                continue  # No step that we know edits a PIL image.
            else:
                address = id(source.load())
            if address in last_rows:
                exposed.add(last_rows[address])
            last_rows[address] = row
        return exposed

    def _record(self, row: int, pipeline: Pipeline, value: object) -> Recipe | None:
        """Returns the row's recipe, or keeps its result if that is real already."""
        result = pipeline.record(value)
        if isinstance(result, Recipe):
            return result
        self._others[row] = realized(result) if pipeline.has_shadows else result
        return None

    def _move_to_row(self, row: int) -> None:
        """Copies a large result while it is in the cache, so that the next can reuse its memory.

        If anything else refers to that memory, it may change before torch would have stacked it.
        The result then stays as it is.
        """
        result = self._others[row]
        if type(result) is not torch.Tensor or result.numel() < _LEAST_EARLY_VALUES:
            return
        # Memory that cannot be resized is borrowed, such as from NumPy.
        found = inspect(result)
        if not (found and result.untyped_storage().resizable() and self._fits(*found, False)):
            return
        self._images[row].copy_(result)
        memory, dtype = weakref.ref(result.untyped_storage()), result.dtype
        place = result.storage_offset(), result.shape, result.stride()
        del result, self._others[row]
        if (storage := memory()) is not None:
            self._others[row] = torch.empty(0, dtype=dtype).set_(storage, *place)

    def _execute(self, recipes: dict[int, Recipe]) -> None:
        jobs, rest, erasures = [], [], list[tuple[Erasure, torch.Tensor]]()
        fitting: dict[int, bool] = {}  # whether the library's result can be copied to its row
        for row, recipe in recipes.items():
            source, run, kind = recipe.source, recipe.operations, recipe.table.kind
            layout = None
            if executor.is_one_run(recipe):
                layout = self._is_shown and executor.known_layout(source, run)
            if layout is not None and self._fits(kind, recipe.size, layout):
                jobs.append(executor.Job(source, run, image := self._images[row]))
                erasures += ((each, image) for each in recipe.erasures)
            else:
                rest.append(row)
                if not (self._is_shown or recipe.may_be_a_view) and kind.form is torch.Tensor:
                    fitting[row] = self._fits(kind, recipe.size, False)
        if jobs:
            executor.render_all(jobs, self._target, self._threads, self._images.nbytes)
        for erasure, image in erasures:
            erasure.apply(image)

        def finish(index: int) -> None:
            result: Any = executor.execute(recipes[row := rest[index]])
            if fitting.get(row):
                self._images[row].copy_(result)
            else:
                self._others[row] = result

        if len(rest) > 1:
            self._threads.run(len(rest), finish)
        elif rest:
            finish(0)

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
        if self._fits(kind, plans.size, interleaved) and self.rows is not None:
            batch = self.rows.tensor[start : start + count]
        else:
            shape = (*plans.size, kind.channels) if interleaved else (kind.channels, *plans.size)
            batch = torch.empty(count, *shape, dtype=kind.dtype)
            for row, image in enumerate(batch.permute(0, 3, 1, 2) if interleaved else batch, start):
                self._others[row] = kind.wrap(image)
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
