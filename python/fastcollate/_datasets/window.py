"""`WindowDataset`."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike

from .. import _core
from .._batch.columns import Indices, NativeColumn
from .._batch.selection import Assembled, Selection, ValueType, rows_of
from .._batch.skeleton import BatchSkeleton
from .._errors import ArgumentError, ArgumentTypeError, MissingKeyError, integer_argument
from .._ipc import memmap
from .._pickling import stored_as
from .base import ColumnDataset
from .series import Channels, DiskStorage, Series, SeriesSource, open_storage, series_lengths

Offsets = SupportsIndex | Iterable[SupportsIndex]
_Storage = _core.Storage | DiskStorage
_FARTHEST = 1 << 60  # so that no sum of an offset and a position overflows


@stored_as("Window")
class _Window(NamedTuple):
    column: Hashable
    offsets: Indices  # of rank 0 for a single step
    step: int  # between the offsets, if they rise evenly. Otherwise 0


class WindowDataset(ColumnDataset):
    """Windows over token files, time series or episodes. Each sample is a dict of arrays.

    Samples run through each series in turn, and no window crosses into another series. The index
    takes memory for each series, and none for each window. Memmaps and the arrays of h5py and zarr
    stay on disk, and reach workers as they do in `ArrayDataset`.

    Args:
        source: An array, a list of series, or a mapping from column names to either. The first
            dimension is time. A series may also be a DataFrame or a mapping of columns, which are
            matched by name.
        windows: For each field, its offsets from the sample's step. With named columns it may also
            be ``(column, offsets)``, or ``([column, ...], offsets)`` for a channel from each.
            Offsets may be negative and have gaps. One integer gives that step, with no dimension
            for time.
        lengths: The lengths of the episodes, if they lie end to end in one array.
        stride: The number of steps from one sample to the next.
        edges: With ``"drop"``, there is a sample wherever all the windows fit. With ``"clamp"``,
            there is one for each step: offsets past an edge repeat that edge, and each field gets
            a ``FIELD_mask`` that is True on real steps.

    Examples:
        >>> WindowDataset(np.arange(6), {"past": range(-2, 0), "next": 0}, stride=2)[:]
        {'past': tensor([[0, 1],
                [2, 3]]), 'next': tensor([2, 4])}
    """

    def __init__(
        self,
        source: ArrayLike | Mapping[Any, ArrayLike] | Sequence[Mapping[Any, ArrayLike]],
        windows: Mapping[Any, Offsets | tuple[Hashable | list[Any], Offsets]],
        *,
        lengths: Iterable[SupportsIndex] | None = None,
        stride: SupportsIndex = 1,
        edges: Literal["drop", "clamp"] = "drop",
    ) -> None:
        if edges not in ("drop", "clamp"):
            raise ArgumentError(f"edges: expected 'drop' or 'clamp', got {edges!r}")
        if not isinstance(windows, Mapping) or not windows:
            raise ArgumentTypeError(f"windows: expected a dict of offsets, got {windows!r}")
        self.stride = integer_argument("stride", stride, least=1, most=_FARTHEST)
        self.edges = edges
        found = SeriesSource(source)
        names = None if found.names is None else dict.fromkeys(found.names)
        self._windows = {
            field: _window(
                field, *_column_and_offsets(field, given, names, found.fields_name_columns)
            )
            for field, given in windows.items()
        }
        for field in self._windows if edges == "clamp" else ():
            if f"{field}_mask" in self._windows:
                raise ArgumentError(f"windows: '{field}_mask' is the name of the mask of {field!r}")
        columns = dict.fromkeys(window.column for window in self._windows.values())
        self._series = {column: found.series(column) for column in columns}
        self._lengths = _lengths(self._series, lengths)
        self._starts = self._lengths.cumsum() - self._lengths  # if they lie in one array

        lowest = min(int(window.offsets.min()) for window in self._windows.values())
        highest = max(int(window.offsets.max()) for window in self._windows.values())
        self._first_step = -lowest if edges == "drop" else 0
        places = self._lengths - (highest - lowest if edges == "drop" else 0)
        counts = -(-places.clip(min=0) // self.stride)
        self._bounds = np.concatenate(([0], counts.cumsum()))  # of each series' samples
        self._columns  # noqa: B018  (which checks the dtypes)

    def __len__(self) -> int:
        return int(self._bounds.item(-1))

    @functools.cached_property
    def _columns(self) -> dict[Hashable, tuple[_Storage, ValueType]]:
        return {column: open_storage(column, series) for column, series in self._series.items()}

    def _select(self, indices: Indices) -> BatchSkeleton:
        series: Indices | None = None
        if len(self._lengths) > 1:
            series = self._bounds.searchsorted(indices, "right") - 1
            indices = indices - self._bounds[series]
        steps = indices * self.stride if self.stride > 1 else indices
        columns: dict[Hashable, NativeColumn] = {}
        storages = self._columns
        for field, (column, offsets, step) in self._windows.items():
            storage, kind = storages[column]
            parts = series if len(self._series[column]) > 1 else None
            start = 0 if series is None or parts is not None else self._starts[series]
            if step and self.edges == "drop":
                shift = start + (self._first_step + offsets.item(0))
                first = steps + shift if series is not None or shift else steps
                columns[field] = Selection(kind, storage.runs(parts, first, len(offsets), step))
                continue
            # With a row for each offset, and a column for each sample.
            wanted = np.add.outer(offsets + self._first_step, steps)
            rows = wanted
            if self.edges == "clamp":
                last = self._lengths[0 if series is None else series] - 1
                rows = np.minimum(np.maximum(wanted, 0), last)
            columns[field] = _gathered(storage, kind, parts, np.ascontiguousarray((rows + start).T))
            if self.edges == "clamp":
                mask = ValueType(kind.form, torch.bool, offsets.ndim)
                columns[f"{field}_mask"] = Selection(mask, rows_of((rows == wanted).T))
        return BatchSkeleton.of_fields(columns, len(indices))

    def __getstate__(self) -> dict[str, Any]:
        series = {
            column: tuple(map(memmap.for_pickling, arrays))
            for column, arrays in self._series.items()
        }
        return vars(self) | {"_series": series}

    __copy__ = memmap.shallow_copy


def _gathered(
    storage: _Storage, kind: ValueType, parts: Indices | None, rows: Indices
) -> NativeColumn:
    """Returns the column of those rows, of which each sample has one or several."""
    if rows.ndim == 1:
        return Selection(kind._replace(rank=kind.rank - 1), storage.rows(parts, rows))
    steps = storage.rows(None if parts is None else parts.repeat(rows.shape[1]), rows.ravel())
    return Assembled(kind, len(rows), lambda target: steps.stack_in_groups(target, len(rows)))


def _column_and_offsets(
    field: str, given: Any, names: dict[Hashable, None] | None, fields_name_columns: bool
) -> tuple[Hashable, Any]:
    """Returns the column that a field reads, which is None for whole steps, and its offsets."""
    where = f"windows[{field!r}]"
    is_pair = isinstance(given, tuple) and len(given) == 2
    if is_pair and all(hasattr(each, "__index__") and not np.ndim(each) for each in given):
        # Two integers are offsets, unless the field needs a column and its own name is not one.
        is_pair = names is not None and fields_name_columns and field not in names
    if names is None and is_pair and isinstance(given[0], (str, list)):
        raise ArgumentError(f"{where}: it names a column, but the source has no named columns")
    if names is None or not (is_pair or fields_name_columns):
        return None, given
    column, offsets = given if is_pair else (field, given)
    several = isinstance(column, Iterable) and not isinstance(column, (str, bytes, tuple))
    chosen = tuple(column) if several else (column,)
    if not chosen:
        raise ArgumentError(f"{where}: expected at least one column, got none")
    for name in chosen:
        if name not in names:
            raise MissingKeyError(
                f"{where}: there is no column {name!r}. The columns are {list(names)}."
            )
    return Channels(chosen) if several else column, offsets


def _window(field: str, column: Hashable, given: Any) -> _Window:
    where = f"windows[{field!r}]"
    offsets = np.array(
        given if isinstance(given, Sequence) or not hasattr(given, "__iter__") else _listed(given)
    )
    if offsets.size == 0:
        raise ArgumentError(f"{where}: the window is empty: {given!r} has no offset")
    if offsets.ndim > 1 or offsets.dtype.kind not in "iu" or abs(offsets).max() > _FARTHEST:
        raise ArgumentTypeError(f"{where}: expected an integer or a list of them, got {given!r}")
    offsets = offsets.astype(np.int64)
    gaps = set(np.diff(offsets).tolist() or [1]) if offsets.ndim else set()
    return _Window(column, offsets, max(gaps.pop(), 0) if len(gaps) == 1 else 0)


def _listed(offsets: Any) -> Any:
    return offsets.tolist() if hasattr(offsets, "tolist") else list(offsets)


def _lengths(columns: dict[Hashable, Series], given: Any) -> Indices:
    own = series_lengths(columns)
    if given is None:
        return np.array(own, np.int64)
    episodes = np.array(_listed(given) if hasattr(given, "__iter__") else given)
    if episodes.ndim != 1 or (episodes.size and episodes.dtype.kind not in "iu"):
        raise ArgumentTypeError(f"lengths: expected a list of integers, got {given!r}")
    if (episodes < 0).any():
        raise ArgumentError(f"lengths: expected none below 0, got {episodes.min()}")
    if len(own) > 1 and episodes.tolist() != own:
        raise ArgumentError("lengths: they are not those of the series. For a list, leave them out")
    if (total := sum(episodes.tolist())) != sum(own):
        raise ArgumentError(f"lengths: they add up to {total}, but the source has {sum(own)} steps")
    return episodes.astype(np.int64)
