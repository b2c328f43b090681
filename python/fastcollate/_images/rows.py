"""Executes the recipes of one field of a batch, and keeps the results in the batch's tensor."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from .. import _core
from .._batch.columns import BufferRows
from .._batch.layout import FieldLayout
from .._batch.row_threads import TaskQueue
from .._collate.request import BatchRequest
from .._compat import collation
from . import executor
from .deferred import realized
from .kinds import Kind, Size, inspect
from .recipe import Erasure, Recipe

_LEAST_TASK_PIXELS = 1 << 17  # of the sources of the jobs that are worth waking a helper for
_LEAST_EARLY_VALUES = 16 << 10  # of a result that is worth copying to its row at once
_Job = tuple[executor.Job, Sequence[Erasure]]


class ImageRows:
    """The images of one field. Those that are like the first go into one tensor.

    Args:
        count: How many rows the batch has.
        target: Where the batch goes, and how many threads may work.
        is_shown: Whether the user's code gets the samples, which then need the library's strides.
        tasks: Its helpers execute recipes while the caller records the next ones.

    Attributes:
        rows: The tensor, once a result has been given a row in it.
        kind: The kind of the results in there.
        others: The results that are not in there, by row.
    """

    def __init__(self, count: int, target: _core.Target, is_shown: bool, tasks: TaskQueue) -> None:
        self._count, self._target, self._is_shown, self._tasks = count, target, is_shown, tasks
        self.rows: _core.Rows | None = None
        self.kind = Kind(torch.Tensor, 0)
        self.others: dict[int, object] = {}
        self._layout: tuple[Kind, Size, bool] | None = None
        self._jobs: list[_Job] = []
        self._pixels = 0  # of their sources
        self._kept = -1  # the last row that `keep` has taken

    def fits(self, kind: Kind, size: Size, interleaved: bool) -> bool:
        """Returns whether such a result can go into `rows`, which the first one allocates."""
        if self._layout is None:
            shape = (*size, kind.channels) if interleaved else (kind.channels, *size)
            self.rows = _core.Rows(self._count, shape, kind.dtype, self._target)
            self._layout, self.kind, tensor = (kind, size, interleaved), kind, self.rows.tensor
            self._images: torch.Tensor = tensor.permute(0, 3, 1, 2) if interleaved else tensor
        return self._layout == (kind, size, interleaved)

    def add(self, row: int, recipe: Recipe) -> None:
        """Has the recipe executed, by the time that `flush` and the tasks have finished."""
        if not isinstance(job := self._job_for(row, recipe), tuple):
            self._tasks.add(job)
            return
        self._jobs.append(job)
        size = recipe.source.size
        self._pixels += max(size[0] * size[1], recipe.size[0] * recipe.size[1])
        if self._pixels >= _LEAST_TASK_PIXELS:
            self._tasks.add(functools.partial(self._render, self._jobs, executor.ONE_THREAD))
            self._jobs, self._pixels = [], 0

    def add_views(self, row: int, views: object) -> None:
        """Has a task make the deferred images of one sample real."""
        self._tasks.add(lambda: self.others.__setitem__(row, realized(views)))

    def execute_now(self, row: int, recipe: Recipe) -> None:
        """Executes a recipe whose source may change. A view of that source stays one."""
        if recipe.may_be_a_view:
            self.keep(row, executor.execute(recipe))
        elif isinstance(job := self._job_for(row, recipe), tuple):
            self._render([job], executor.ONE_THREAD)
        else:
            job()

    def keep(self, row: int, result: object) -> None:
        """Takes a result that exists already. `move_to_row` may follow."""
        self.others[row], self._kept = result, row

    def _job_for(self, row: int, recipe: Recipe) -> _Job | Callable[[], None]:
        """Returns the engine's job if that alone can write the row, and otherwise a task."""
        source, run, kind = recipe.source, recipe.operations, recipe.table.kind
        layout = None
        if executor.is_one_run(recipe):
            layout = self._is_shown and executor.known_layout(source, run)
        if layout is None or not self.fits(kind, recipe.size, layout):
            is_own = kind.form is torch.Tensor and not (self._is_shown or recipe.may_be_a_view)
            copies = is_own and self.fits(kind, recipe.size, False)
            return functools.partial(self._execute, row, recipe, copies)
        return executor.Job(source, run, self._images[row]), recipe.erasures

    def flush(self) -> None:
        """Does the jobs that were too few for a task."""
        if jobs := self._jobs:
            self._jobs, self._pixels = [], 0
            self._render(jobs, self._target)

    def _render(self, jobs: list[_Job], target: _core.Target) -> None:
        executor.render([job for job, _ in jobs], target, self._images.nbytes)
        for job, erasures in jobs:
            for erasure in erasures:
                erasure.apply(cast(torch.Tensor, job.destination))

    def _execute(self, row: int, recipe: Recipe, copies: bool) -> None:
        result: Any = executor.execute(recipe)
        if copies:
            self._images[row].copy_(result)
        else:
            self.others[row] = result

    def move_to_row(self, row: int) -> None:
        """Copies a large result while it is in the cache, so that the next can reuse its memory.

        If anything else refers to that memory, it may change before torch would have stacked it.
        The result then stays as it is.
        """
        if (
            self._is_shown
            or row != self._kept
            or type(result := self.others[row]) is not torch.Tensor
        ):
            return
        found = result.numel() >= _LEAST_EARLY_VALUES and inspect(result)
        # Memory that cannot be resized is borrowed, such as from NumPy.
        if not (found and result.untyped_storage().resizable() and self.fits(*found, False)):
            return
        self._images[row].copy_(result)
        memory, dtype = weakref.ref(result.untyped_storage()), result.dtype
        place = result.storage_offset(), result.shape, result.stride()
        del result, self.others[row]
        if (storage := memory()) is not None:
            self.others[row] = torch.empty(0, dtype=dtype).set_(storage, *place)

    def stacked(self) -> torch.Tensor | None:
        """Returns what ``torch.stack`` would make of the samples, if `rows` is that."""
        is_whole = self.rows is not None and not (self.others or self._is_shown)
        return self.rows.tensor if self.rows and is_whole and self._stacks_plainly() else None

    def column(self, request: BatchRequest | None) -> BufferRows | None:
        """Returns the rows as a column for that collate function, or None if it needs samples."""
        if request is None or self.rows is None or self.stacked() is None:
            return None
        only_stacks = request.only_stacks and not collation.anything_registered()
        if not (only_stacks or self.kind.form is torch.Tensor):
            return None
        layout = FieldLayout(torch.Tensor, tuple(self.rows.tensor.shape[1:]), self.kind.dtype)
        return BufferRows(layout, self.rows, self._target)

    def _stacks_plainly(self) -> bool:
        """Returns whether ``torch.stack`` drops the samples' class, as it does by default."""
        if self.kind.form is torch.Tensor:
            return True
        return type(torch.stack([torch.empty(0).as_subclass(self.kind.form)])) is torch.Tensor

    def sample(self, row: int) -> object:
        return self.others[row] if row in self.others else self.kind.wrap(self._images[row])

    def samples(self) -> list[object]:
        return list(map(self.sample, range(self._count)))
