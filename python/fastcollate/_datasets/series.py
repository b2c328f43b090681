"""Finds the series in what a `WindowDataset` is given, and makes a storage of each column's."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._batch.columns import Array, Indices
from .._batch.selection import Form, ValueType, rows_of
from .._collate.field import type_name
from .._errors import ArgumentError, ArgumentTypeError, MissingKeyError
from .._pickling import stored_as
from .disk_arrays import ChannelArray, DiskArray, read_rows, wrap_if_on_disk

Series = tuple[Array | DiskArray, ...]


@stored_as("Channels")
@dataclasses.dataclass(frozen=True)
class Channels:
    """Several columns that form one field, with a channel for each."""

    names: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return repr(list(self.names))


def _column_names(table: Any) -> list[Hashable] | None:
    """Returns those of a mapping, a DataFrame, an Arrow table or a group of arrays."""
    if hasattr(type(table), "dtype"):  # an array. A pandas Series has keys too
        return None
    if hasattr(table, "keys"):
        return list(table.keys())
    names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    return None if names is None else list(names)


def _is_frame(table: object) -> bool:
    """Whether this has named columns, and can also be read as one matrix."""
    return not isinstance(table, Mapping) and hasattr(type(table), "columns")


class SeriesSource:
    """The ``source`` of a `WindowDataset`: one or several series, with or without named columns.

    Attributes:
        names: The columns of the first series, or None if it has none.
        fields_name_columns: Whether a field that names no column means the column of its own name.
            Otherwise it means whole steps.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._is_list = isinstance(source, (list, tuple)) and bool(source)
        first = source[0] if self._is_list else source
        self.names = _column_names(first)
        self.fields_name_columns = hasattr(first, "keys") and self.names is not None
        if self._is_list and _is_frame(first):
            self.fields_name_columns = False

    def series(self, column: Hashable) -> Series:
        """Returns each series of a column or of `Channels`. None stands for whole steps."""
        if column is None and not self.fields_name_columns:
            return _as_series("source", self._source)
        if isinstance(column, Channels):
            return _as_channels({name: self.series(name) for name in column.names}, column)
        if not self._is_list:
            return _as_series(f"column {column!r}", self._source[column])
        for number, table in enumerate(self._source):
            if not _has_column(table, column):
                raise MissingKeyError(f"source, series {number}: there is no column {column!r}")
        return _as_series(f"column {column!r}", [table[column] for table in self._source])


def _has_column(table: Any, column: Hashable) -> bool:
    return column in (table if hasattr(table, "keys") else _column_names(table) or ())


def _as_series(name: str, source: Any) -> Series:
    several = isinstance(source, (list, tuple)) and not (source and np.isscalar(source[0]))
    given = list(source) if several else [source]
    if not given:
        raise ArgumentError(f"{name}: expected at least one series, got none")
    order = next((_column_names(each) for each in given if _is_frame(each)), None)
    arrays = []
    for number, each in enumerate(given):
        where = f"{name}, series {number}" if several else name
        array = wrap_if_on_disk(each)
        if order is not None and _is_frame(each):
            array = _frame_as_matrix(where, each, order)
        elif not isinstance(array, (torch.Tensor, np.ndarray, DiskArray)):
            array = np.asarray(each)
        if array.ndim == 0:
            raise ArgumentTypeError(f"{where}: expected an array of steps, got {type_name(each)}")
        arrays.append(array)
    return tuple(arrays)


def _frame_as_matrix(where: str, frame: Any, order: list[Hashable]) -> NDArray[Any]:
    """Returns the frame's values, with its columns in that order."""
    names = _column_names(frame) or []
    if names == order:
        return np.asarray(frame)
    positions = {name: position for position, name in enumerate(names)}
    if not len(names) == len(positions) == len(order) or positions.keys() != set(order):
        raise ArgumentError(
            f"{where}: expected the columns {order} as in the first frame, got {names}.\n"
            "To use only some columns, name them: {'x': (['a', 'b'], offsets)}."
        )
    return np.asarray(frame)[:, [positions[name] for name in order]]


def _as_channels(columns: dict[Hashable, Series], channels: Channels) -> Series:
    series_lengths(columns)
    for name, series in columns.items():
        for array in series:
            if array.ndim > 1 or _core.layout_of(_in_memory(array)) is None:
                raise ArgumentTypeError(
                    f"columns {channels}: expected a number in each step, but column {name!r} has "
                    f"steps of shape {tuple(array.shape[1:])} and dtype {array.dtype}"
                )
    return tuple(map(_side_by_side, zip(*map(columns.__getitem__, channels.names), strict=True)))


def _side_by_side(columns: Series) -> Array | DiskArray:
    """Returns columns as one matrix. It is a copy only if all of them are in memory."""
    arrays = [each.numpy() if isinstance(each, torch.Tensor) else each for each in columns]
    if any(isinstance(each, (DiskArray, np.memmap)) for each in arrays):
        return ChannelArray(arrays)
    matrix = np.stack(list(map(np.asarray, arrays)), 1)
    return torch.from_numpy(matrix) if isinstance(columns[0], torch.Tensor) else matrix


def series_lengths(columns: dict[Hashable, Series]) -> list[int]:
    """Returns the number of steps in each series, on which all the columns must agree."""
    found = {column: [len(array) for array in series] for column, series in columns.items()}
    (first, own), *others = found.items()
    for column, lengths in others:
        if lengths != own:
            raise ArgumentError(
                f"expected columns of one length, but {first!r} has {sum(own)} steps in "
                f"{len(own)} series, and {column!r} has {sum(lengths)} in {len(lengths)}"
            )
    return own


class DiskStorage:
    """Picks steps as a `_core.Storage` does, from series of which some are on disk."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self._starts = np.cumsum([0, *map(len, series)], dtype=np.int64)

    def rows(self, parts: Indices | None, rows: Indices) -> _core.Sources:
        return rows_of(self._read(parts, rows))

    def runs(self, parts: Indices | None, starts: Indices, length: int, step: int) -> _core.Sources:
        rows = np.add.outer(starts, np.arange(length) * step)
        return rows_of(self._read(None if parts is None else parts[:, None], rows))

    def _read(self, parts: Indices | None, rows: Indices) -> NDArray[Any]:
        """Returns the step for each element of `rows`. A step that windows share is read once."""
        places = rows if parts is None else rows + self._starts[parts]
        distinct, order = np.unique(places, return_inverse=True)
        owners, firsts = np.unique(self._starts.searchsorted(distinct, "right") - 1, True)
        pieces = [
            read_rows(self._series[owner], piece - self._starts[owner])
            for owner, piece in zip(owners.tolist(), np.split(distinct, firsts[1:]), strict=True)
        ]
        steps: NDArray[Any] = np.concatenate(pieces)[order.reshape(rows.shape)]
        return steps


def _in_memory(array: Array | DiskArray) -> Array:
    """Returns the array, or for one on disk a stand-in with its shape and dtype and no memory."""
    if isinstance(array, DiskArray):
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)
    return array


def open_storage(column: Hashable, given: Series) -> tuple[_core.Storage | DiskStorage, ValueType]:
    """Returns what picks steps from a column's series, and the type of a window of them."""
    series = tuple(map(_in_memory, given))
    model = next((array for array in series if len(array)), series[0])
    # An empty series gives no sample, whatever its dtype. Its place must still be filled.
    series = tuple(array if len(array) else model[:0] for array in series)
    storage, layout = _core.read_storage(series), _core.layout_of(model)
    if storage is not None and layout is not None:
        form = Form.TENSOR if isinstance(model, torch.Tensor) else Form.NUMPY
        kind = ValueType(form, layout[1], model.ndim, checks_range=True)
        on_disk = any(isinstance(array, DiskArray) for array in given)
        return DiskStorage(given) if on_disk else storage, kind
    name = "source" if column is None else f"column {column!r}"
    for number, array in enumerate(series):
        if _core.layout_of(array) is None:
            raise ArgumentTypeError(
                f"{name}: expected plain numbers on the CPU, with no mask or gradient, but series "
                f"{number} is a {type_name(array)} of {array.dtype}"
            )
    number, array = next(
        pair for pair in enumerate(series) if _core.read_storage((model, pair[1])) is None
    )
    raise ArgumentError(
        f"{name}: expected steps of shape {tuple(model.shape[1:])} and dtype {model.dtype} in "
        f"every series, but series {number} has {tuple(array.shape[1:])} and {array.dtype}"
    )
