"""Loads samples one by one through a dataset's own code, into the rows of a buffer if that pays.

A `RowDataset` writes to its rows. Any other dataset's sample is stored as soon as it is loaded,
while it is still in cache.
"""

from collections.abc import Callable, Sequence, Sized
from typing import Any, cast

from .._batch.buffer import BatchBuffer, Storing
from .._batch.layout import Layout
from .._batch.row_threads import RowThreadPool
from .._batch.skeleton import as_samples
from .._collate.request import BatchRequest
from .._errors import Declined, add_context
from .._memory import placement
from . import indices as index_tools
from . import resolver
from .early_copy import EarlyCopy
from .protocol import NO_THREADS, Batch, Finding, OwnDataset, Reader, loads_as_written
from .row_writer import RowWriter


def _add_index(error: Exception, dataset: object, index: object) -> None:
    if isinstance(error, IndexError) and isinstance(index, int) and isinstance(dataset, Sized):
        index_tools.one(index, len(dataset))
    add_context(error, f"while loading index {index!r} of {type(dataset).__name__}")


def load(dataset: Any, index: object) -> object:
    """Returns ``dataset[index]``, and adds the index to any error."""
    try:
        return dataset[index]
    except Exception as error:
        _add_index(error, dataset, index)
        raise


def load_each(dataset: Any, indices: Sequence[object]) -> list[object]:
    """Does what `load` does for each index, at the cost of a plain loop."""
    remaining = iter(indices)
    try:
        return [dataset[index] for index in remaining]
    except Exception as error:
        _add_index(error, dataset, indices[-1 - len(list(remaining))])
        raise


def loads_whole_batches(dataset: object) -> bool:
    """Returns whether it has its own ``__getitems__``, which may treat the indices as a batch."""
    if isinstance(dataset, OwnDataset):
        return dataset._overrides("__getitems__")
    return bool(getattr(dataset, "__getitems__", None))


def load_together(dataset: Any, indices: Sequence[object]) -> Any:
    """Returns what the dataset's ``__getitems__`` gives, and adds the indices to any error."""
    try:
        return dataset.__getitems__(indices)
    except Exception as error:
        add_context(error, f"while loading the indices {indices} of {type(dataset).__name__}")
        raise


def _own_reader(dataset: object) -> Reader | None:
    is_leaf = loads_as_written(dataset) and cast(OwnDataset, dataset)._wrapped() is None
    return cast(OwnDataset, dataset)._reader() if is_leaf else None


def gathered_samples(dataset: object, indices: object) -> list[object] | None:
    """Returns copies of the rows if this is our dataset of arrays or columns, or else None."""
    if (reader := _own_reader(dataset)) is None or isinstance(reader, SampleReader):
        return None
    numbers = index_tools.integers(indices, len(reader))
    return None if numbers is None else as_samples(reader.read(numbers, None))


_Writing = tuple[RowWriter, object, object]  # and the `RowDataset`, with its own index


def _writers(dataset: object, indices: Sequence[object]) -> dict[int, _Writing]:
    """Returns, for each row that a `RowDataset` writes, how it does so."""
    found: dict[int, _Writing] = {}
    try:
        for leaf, own, rows in resolver.map_indices(dataset, indices):
            if isinstance(reader := _own_reader(leaf), SampleReader) and reader.writer:
                places = range(len(indices)) if rows is None else rows.tolist()
                for row, index in zip(places, cast(Sequence[object], own), strict=True):
                    found[row] = reader.writer, leaf, index
    except Declined:
        return {}
    return found


def declared_layout(dataset: object, index: object) -> Layout | None:
    """Returns the layout of the `RowDataset` that has this index, or None if no such one has it."""
    writing = _writers(dataset, [index]) if isinstance(dataset, resolver.MAY_WRAP) else {}
    return writing[0][0].layout if writing else None


class SampleReader(Reader):
    """Reads any map-style dataset through its ``__getitem__``, with the very indices that it gets.

    Args:
        threads: They load the rows of one batch.
        early_copy: What the dataset's earlier batches have shown.
        writer: That of a `RowDataset`, which then writes its own rows.
    """

    makes_samples = True

    def __init__(
        self,
        dataset: object,
        threads: RowThreadPool = NO_THREADS,
        early_copy: EarlyCopy | None = None,
        writer: RowWriter | None = None,
    ) -> None:
        self._dataset, self._threads = dataset, threads
        self._early_copy, self.writer = early_copy, writer

    def __len__(self) -> int:
        return len(cast(Sized, self._dataset))

    def findings(self) -> list[Finding]:
        return [Finding(False, "its own code makes each sample")]

    def read(self, indices: Any, request: BatchRequest | None) -> Batch:
        dataset, early_copy = self._dataset, self._early_copy
        if type(indices) is not list:
            indices = index_tools.as_given(indices)
        if not indices:
            return []
        if isinstance(dataset, resolver.MAY_WRAP):
            if request is None and (samples := gathered_samples(dataset, indices)) is not None:
                return samples
            if (layout := declared_layout(dataset, indices[0])) is not None:
                return self._write_rows(indices, layout, request)
        if request and early_copy and len(indices) > 1 and not early_copy.skips(len(indices)):
            return early_copy.load(self.fill_rows, indices, self._threads, request)
        if self._threads.threads == 1:
            return load_each(dataset, indices)
        return self.fill_rows(indices, BatchBuffer({}))

    def _write_rows(
        self, indices: list[object], layout: Layout, request: BatchRequest | None
    ) -> Batch:
        target = request.target() if request else placement.choose(pin_memory=False)
        storing = Storing.ALL if request and not request.shows_values else Storing.NOTHING
        buffer = BatchBuffer.allocate(layout, len(indices), target, storing)
        try:
            skeleton = buffer.finish(self.fill_rows(indices, buffer))
        finally:
            buffer.close()
        return skeleton if request else as_samples(skeleton)

    def fill_rows(
        self,
        indices: Sequence[object],
        buffer: BatchBuffer,
        first_row: int = 0,
        before_each: Callable[[], None] | None = None,
    ) -> list[object]:
        """Stores each sample in its row. Returns what is left of them, for `BatchBuffer.finish`."""
        dataset, samples = self._dataset, list[object]([None]) * len(indices)
        writers = _writers(dataset, indices) if isinstance(dataset, resolver.MAY_WRAP) else {}
        if not (writers or buffer.fields or before_each) and self._threads.threads == 1:
            return load_each(dataset, indices)

        def fill(row: int) -> None:
            if before_each:
                before_each()
            if row in writers:
                writer, leaf, index = writers[row]
                samples[row] = writer.write(leaf, index, buffer, first_row + row)
            else:
                samples[row] = buffer.store(first_row + row, load(dataset, indices[row]))

        self._threads.run(len(indices), fill)
        return samples
