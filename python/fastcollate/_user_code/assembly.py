"""Makes a batch from samples whose images are still pending, and executes those on all threads."""

from typing import Any

from .. import _tree
from .._batch.columns import NativeColumn
from .._batch.row_threads import RowThreadPool, TaskQueue
from .._batch.selection import scratch
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.request import BatchRequest, has_handler
from .._images.recipe import Recipe
from .._images.rows import ImageRows
from .._images.sharing import with_shared_work_done
from .._images.sources import BYTES_FOR_A_THREAD
from .._readers.protocol import Batch
from .._tree import Path
from .dispatcher import Session
from .large_fields import LargeFields
from .pending import Pending


class Assembly:
    """Takes a batch's samples in order. As a context manager, it leaves no task running.

    Args:
        owns_samples: Whether nothing but the caller's box refers to each sample.

    Attributes:
        has_gained: Whether an image has waited, or a large array has gone to its row early.
        has_copied_early: Whether the latter holds.
    """

    def __init__(self, count: int, request: BatchRequest | None, owns_samples: bool = True) -> None:
        self._count, self._request, self._owns_samples = count, request, owns_samples
        self._target = request.target() if request else scratch()
        self._tasks = TaskQueue(RowThreadPool(min(self._target.threads, count)))
        self._samples: list[object] = []
        self._images: dict[Path, tuple[ImageRows, list[int]]] = {}  # and the rows that have one
        self._large: LargeFields | None = None
        self._held_bytes = 0
        self.has_gained = self.has_copied_early = False

    def __enter__(self) -> "Assembly":
        return self

    def __exit__(self, *exception: object) -> None:
        self._tasks.__exit__(*exception)
        vars(self).update(_samples=[], _images={}, _large=None)  # A traceback may keep this object.

    def add(self, box: list[Any], session: Session) -> None:
        """Takes the next sample out of a box, which has the caller's only reference to it."""
        row, leaves = len(self._samples), session.leaves(box[0])
        waiting = {
            path: leaf.recipe
            for path, leaf in (leaves or {}).items()
            if type(leaf) is Pending and leaf.recipe is not None
        }
        marked = {id(leaves[path]) for path in waiting} if leaves else set()
        box[0] = session.replaced(
            box[0], lambda each: IN_COLUMN if id(each) in marked else each.real()
        )
        paths = set(leaves or ()) - waiting.keys()
        del leaves
        if waiting:
            self._add_images(row, waiting)
        if row == 0 and self._request is not None and self._count > 1 and self._owns_samples:
            self._large = LargeFields(box[0], paths, self._count, self._request)
        if self._large is not None and self._large.paths:
            session.forget()
            self._large.take(row, box, paths, session.borrowed)
        self._samples.append(box.pop())

    def _add_images(self, row: int, waiting: dict[Path, Recipe]) -> None:
        recipes, is_shown = list(waiting.values()), not self._request or self._request.shows_values
        if len(recipes) > 1:
            recipes = with_shared_work_done(recipes)
        for path, recipe in zip(waiting, recipes, strict=True):
            if path not in self._images:
                self._images[path] = ImageRows(self._count, self._target, is_shown, self._tasks), []
            self._images[path][0].add(row, recipe)
            self._images[path][1].append(row)
        self._held_bytes += sum({id(r.source): r.source.held_bytes for r in recipes}.values())
        if self._held_bytes > BYTES_FOR_A_THREAD * self._target.threads:
            self._execute()
        self.has_gained = True

    def _execute(self) -> None:
        for results, _ in self._images.values():
            results.flush()
        self._tasks.finish()
        self._held_bytes = 0

    def finish(self) -> Batch:
        """Returns the batch, once every sample has been added."""
        self._execute()
        samples, columns = self._samples, dict[Path, NativeColumn]()
        for path, (results, rows) in self._images.items():
            is_whole = len(rows) == len(samples) and not has_handler(samples[0], path)
            if is_whole and (column := results.column(self._request)) is not None:
                columns[path] = column
                continue
            for row in rows:
                samples[row] = _tree.replace(samples[row], {path: results.sample(row)})
        if self._large is not None and self._large.buffer.fields:
            rest = self._large.buffer.finish(samples)
            self.has_copied_early = bool(rest.columns)
            self.has_gained |= self.has_copied_early
            samples, columns = rest.samples, columns | rest.columns
        return BatchSkeleton(samples, columns, self._count) if columns else samples
