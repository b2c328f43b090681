"""Fills these rows of this buffer from these indices, for any map-style dataset.

A `RowDataset` writes to its rows. Any other dataset's sample is stored as soon as it is loaded,
while it is still in cache.
"""

from collections.abc import Callable, Sequence, Sized
from typing import Any

from torch.utils.data import ConcatDataset

from .._batch.buffer import BatchBuffer
from .._batch.layout import Layout
from .._batch.row_threads import RowThreadPool
from .._errors import add_context
from . import indices as index_tools
from .resolver import OurDataset, as_ours, inherits, locate
from .row_writer import RowWriter


def _add_index(error: Exception, dataset: object, index: object) -> None:
    if isinstance(error, IndexError) and isinstance(index, int) and isinstance(dataset, Sized):
        index_tools.one(index, len(dataset))
    add_context(error, f"while loading index {index!r} of {type(dataset).__name__}")


def load(dataset: Any, index: object) -> Any:
    """``dataset[index]``, with the index in any error."""
    try:
        return dataset[index]
    except Exception as error:
        _add_index(error, dataset, index)
        raise


def load_each(dataset: Any, indices: Sequence[Any]) -> list[Any]:
    """As `load` for each index, at the cost of a plain loop."""
    remaining = iter(indices)
    try:
        return [dataset[index] for index in remaining]
    except Exception as error:
        _add_index(error, dataset, indices[-1 - len(list(remaining))])
        raise


def loads_whole_batches(dataset: object) -> bool:
    """Whether it has a ``__getitems__`` of its own, which may treat the indices as a batch."""
    if isinstance(dataset, OurDataset):
        return dataset._subclass_overrides("__getitems__")
    return bool(getattr(dataset, "__getitems__", None))


def load_together(dataset: Any, indices: Sequence[Any]) -> Any:
    try:
        return dataset.__getitems__(indices)
    except Exception as error:
        add_context(error, f"while loading the indices {indices} of {type(dataset).__name__}")
        raise


def _writer_of(dataset: object) -> RowWriter | None:
    ours = as_ours(dataset)
    return None if ours is None else ours._row_writer


def declared_layout(dataset: object, index: object) -> Layout | None:
    """That of the `RowDataset` which has this index, if one has."""
    writer = _writer_of(locate(dataset, index)[0])
    return None if writer is None else writer.layout


def fill_rows(
    dataset: Any,
    indices: Sequence[Any],
    threads: RowThreadPool,
    buffer: BatchBuffer,
    first_row: int = 0,
    before_each: Callable[[], None] | None = None,
) -> list[Any]:
    """What is left of each sample, for `BatchBuffer.finish`. The dataset has been unwrapped."""
    samples: list[Any] = [None] * len(indices)
    concatenated, own_writer = inherits(dataset, ConcatDataset), _writer_of(dataset)

    def fill(row: int) -> None:
        if before_each:
            before_each()
        source, index, writer = dataset, indices[row], own_writer
        if concatenated:
            source, index = locate(dataset, index)
            writer = _writer_of(source)
        if writer is None:
            samples[row] = buffer.store(first_row + row, load(dataset, indices[row]))
        else:
            samples[row] = writer.write(source, index, buffer, first_row + row)

    threads.run(len(indices), fill)
    return samples
