"""Decides whether `BatchDataset` copies each sample to its row as it is loaded.

That pays when samples are large and made anew: each is dropped at once, so the next reuses its
memory, which is in cache and needs no page fault. For small samples the Python for each row costs
more than it saves. Samples that stay in memory anyway are copied faster in one go, by all threads.
"""

from collections.abc import Callable, Sequence

from .. import _tree
from .._batch.buffer import BatchBuffer
from .._batch.columns import BufferRows
from .._batch.layout import Layout, infer_layout, overlap
from .._batch.row_threads import RowThreadPool
from .._batch.skeleton import BatchSkeleton
from .._collate.request import BatchRequest

LEAST_ROW_BYTES = 64 << 10
LEAST_FIELD_BYTES = 8 << 20  # of all rows; a smaller field's samples stay in cache anyway
_LONGEST_PAUSE = 256  # batches

# Stores the samples at some indices in a buffer, from a row on. Returns what is left of them.
FillRows = Callable[[Sequence[object], BatchBuffer, int], list[object]]


class EarlyCopy:
    """Remembers whether one dataset's recent batches gained. Threads may safely race for it."""

    def __init__(self) -> None:
        # The rules of the last batch, and its layout if every sample fitted that.
        self._last: tuple[object, Layout] = None, {}
        self._pause = self._to_skip = 0  # batches, after one that gained nothing
        self._rows = 0  # of that batch

    def __reduce__(self) -> tuple[type["EarlyCopy"], tuple[()]]:
        return EarlyCopy, ()

    def skips(self, rows: int) -> bool:
        """Returns whether this batch should just be loaded."""
        if self._to_skip <= 0 or rows > self._rows:
            return False
        self._to_skip -= 1
        return True

    def load(
        self,
        fill_rows: FillRows,
        indices: Sequence[object],
        threads: RowThreadPool,
        request: BatchRequest,
    ) -> BatchSkeleton | list[object]:
        """Returns the batch, with the fields that are worth it copied as their samples came."""
        count = len(indices)
        # The first samples give the layout. Threads would have to wait for the slowest of those.
        rules = request.collate.fields.get((), request.collate)  # a bare rule's Collate is new
        last_rules, layout = self._last
        known = layout if threads.threads > 1 and rules is last_rules else {}
        first = 0 if known else max(2, threads.threads)
        samples = fill_rows(indices[:first], BatchBuffer({}), 0)
        layout = known or _worth_copying(samples, count, request)
        if not layout:
            self._note(False, count)
            return samples + fill_rows(indices[first:], BatchBuffer({}), 0)

        buffer = BatchBuffer.allocate(layout, count, request.target())
        try:
            samples = list(map(buffer.store, range(first), samples))
            samples += fill_rows(indices[first:], buffer, first)
            reused = any(_memory_was_reused(rows, threads) for rows in buffer.fields.values())
            skeleton = buffer.finish(samples)
        finally:
            buffer.close()
        self._pause = self._pause if reused else _LONGEST_PAUSE  # that is no matter of chance
        self._note(reused and bool(skeleton.columns), count)
        fitted = reused and len(skeleton.columns) == len(layout)
        self._last = rules, layout if fitted else {}
        return skeleton

    def _note(self, gained: bool, rows: int) -> None:
        self._pause = 0 if gained else min(4 * self._pause or 1, _LONGEST_PAUSE)
        self._to_skip, self._rows = self._pause, rows


def _memory_was_reused(rows: BufferRows, threads: RowThreadPool) -> bool:
    """Arrays that exist at the same time never start within one row's length of each other."""
    size = rows.layout.row_bytes
    places = {address // size for address in rows.read_from}
    return len(places) <= len(rows.read_from) // 2 + threads.threads


def _worth_copying(samples: list[object], count: int, request: BatchRequest) -> Layout:
    samples = [sample for sample in samples if sample is not None]
    if len(samples) < 2:
        return {}
    layout = infer_layout(samples, max(LEAST_ROW_BYTES, LEAST_FIELD_BYTES // count))
    # A dataset that refills one array has overwritten the first sample by now.
    apart = {
        path: field
        for path, field in layout.items()
        if not overlap(_tree.find(samples[0], path), _tree.find(samples[1], path))
    }
    return apart and request.stacked_fields(apart, samples[0])
