"""Picks values from one Arrow column, through views of its buffers."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import DTypeLike, NDArray
from pyarrow import types

from .. import _core
from .._batch.columns import Indices, NativeColumn, ValueColumn
from .._batch.selection import Form, Selection, ValueType, as_array, rows_of
from .._errors import ArgumentError
from .decoding import expand_runs

Chunks = Sequence[pa.Array]  # of one type, none of them empty
# From each row's chunk, or None if there is only one, and its place in that chunk.
Picker = Callable[[Indices | None, Indices], NativeColumn]
Typing = Callable[[torch.dtype, int], ValueType]  # from the stored dtype and the values' rank


@dataclasses.dataclass(frozen=True, slots=True)
class NumberPicker:
    """The picker of a column whose numbers the engine selects with no help."""

    kind: ValueType
    storage: _core.Storage
    select: Callable[[Indices | None, Indices], _core.Sources]

    def __call__(self, parts: Indices | None, rows: Indices) -> Selection:
        return Selection(self.kind, self.select(parts, rows))


def stored_type(form: Form) -> Typing:
    """Returns the typing under which values keep their dtype, as far as their form has it."""

    def typing(dtype: torch.dtype, rank: int) -> ValueType:
        if form is Form.PYTHON and dtype not in (torch.bool, torch.uint64):
            dtype = torch.float64 if dtype.is_floating_point else torch.int64
        return ValueType(form, dtype, rank, checks_range=True)

    return typing


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))


def _view(
    buffer: pa.Buffer | None, dtype: DTypeLike, start: int, count: int
) -> NDArray[np.generic]:
    """Returns a view of an Arrow buffer. NumPy refuses one that does not fit it."""
    size = np.dtype(dtype).itemsize
    return np.frombuffer(buffer or b"", dtype, count, start * size if count else 0)


def _numpy_dtype(kind: pa.DataType) -> str:
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return f"{letter}{kind.bit_width // 8}"


def _numbers(array: pa.Array) -> NDArray[np.generic] | None:
    """Returns a row for each number or fixed-size list of them, or None for nulls and all else."""
    kind = array.type
    if array.null_count:
        return None
    if is_number(kind):
        return _view(array.buffers()[1], _numpy_dtype(kind), array.offset, len(array))
    if isinstance(kind, pa.FixedShapeTensorType):
        flat = _numbers(array.storage)
        return None if flat is None else _as_tensors(flat, kind)
    if not types.is_fixed_size_list(kind) or (inner := _numbers(array.flatten())) is None:
        return None
    return inner.reshape(len(array), kind.list_size, *inner.shape[1:])


def _as_tensors(flat: NDArray[np.generic], kind: pa.DataType) -> NDArray[np.generic]:
    """Returns a view of a tensor column's rows, with their dimensions in the logical order."""
    order = kind.permutation or range(len(kind.shape))
    return flat.reshape(len(flat), *kind.shape).transpose(0, *(dim + 1 for dim in order))


def _storage(arrays: Sequence[NDArray[np.generic]]) -> _core.Storage:
    storage = _core.read_storage(tuple(arrays))
    assert storage is not None
    return storage


def _dtype(array: NDArray[np.generic]) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    return dtype


def _offsets(chunks: Chunks) -> _core.Storage:
    kind = chunks[0].type
    dtype = np.int64 if types.is_large_list(kind) or types.is_large_string(kind) else np.int32
    return _storage([_view(c.buffers()[1], dtype, c.offset, len(c) + 1) for c in chunks])


def _bits(chunks: Chunks, buffer: int) -> Callable[[Indices | None, Indices], NDArray[np.bool_]]:
    """Reads that bit-packed buffer of each chunk. One that is absent is all ones."""
    starts = np.array([chunk.offset for chunk in chunks], np.int64)
    sizes = (-(-(chunk.offset + len(chunk)) // 8) for chunk in chunks)
    storage = _storage(
        [
            np.broadcast_to(np.uint8(255), size) if bits is None else _view(bits, "u1", 0, size)
            for bits, size in zip((c.buffers()[buffer] for c in chunks), sizes, strict=True)
        ]
    )

    def read(parts: Indices | None, rows: Indices) -> NDArray[np.bool_]:
        at = rows + starts[0 if parts is None else parts]
        bits: NDArray[np.bool_] = (as_array(storage.rows(parts, at >> 3)) >> (at & 7)) & 1 == 1
        return bits

    return read


def _floats_with_nulls(chunks: Chunks, typing: Typing) -> Picker:
    dtype = _numpy_dtype(chunks[0].type)
    arrays = [_view(chunk.buffers()[1], dtype, chunk.offset, len(chunk)) for chunk in chunks]
    storage, valid, kind = _storage(arrays), _bits(chunks, 0), typing(_dtype(arrays[0]), 0)

    def pick(parts: Indices | None, rows: Indices) -> NativeColumn:
        values = as_array(storage.rows(parts, rows))
        values[~valid(parts, rows)] = np.nan
        return Selection(kind, rows_of(values))

    return pick


def _strings(chunks: Chunks) -> Picker:
    text = _storage([np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in chunks])
    ends = _offsets(chunks)
    if not any(chunk.null_count for chunk in chunks):
        return lambda parts, rows: ValueColumn(text.lists(ends, parts, rows).strings())
    valid = _bits(chunks, 0)

    def pick(parts: Indices | None, rows: Indices) -> NativeColumn:
        values = np.full(len(rows), None)
        if (shown := valid(parts, rows)).any():  # the bytes beneath a null need not be text
            chosen = text.lists(ends, None if parts is None else parts[shown], rows[shown])
            values[shown] = np.array(chosen.strings(), object)
        return ValueColumn(values.tolist())

    return pick


def _decoded(chunks: Chunks, typing: Typing) -> Picker | None:
    codes = native_picker([chunk.indices for chunk in chunks], stored_type(Form.NUMPY))
    values = native_picker([chunk.dictionary for chunk in chunks], typing)
    if codes is None or values is None:
        return None

    def pick(parts: Indices | None, rows: Indices) -> NativeColumn:
        sources = codes(parts, rows).sources()
        assert sources is not None
        return values(parts, as_array(sources).astype(np.int64))

    return pick


def native_picker(chunks: Chunks, typing: Typing) -> Picker | None:
    """Returns the picker, or None if the column needs Python for each row. A null float is NaN."""
    kind = chunks[0].type
    if types.is_string(kind) or types.is_large_string(kind):
        return _strings(chunks)
    if any(chunk.null_count for chunk in chunks):
        return _floats_with_nulls(chunks, typing) if types.is_floating(kind) else None
    if types.is_dictionary(kind):
        return _decoded(chunks, typing)
    if types.is_boolean(kind):
        bits, flags = _bits(chunks, 1), typing(torch.bool, 0)
        return lambda parts, rows: Selection(flags, rows_of(bits(parts, rows)))

    ragged = is_list(kind)
    found = [_numbers(chunk.values if ragged else chunk) for chunk in chunks]
    arrays = [array for array in found if array is not None]
    if len(arrays) < len(found):
        return None
    storage, values = _storage(arrays), typing(_dtype(arrays[0]), arrays[0].ndim - 1 + ragged)
    select = functools.partial(storage.lists, _offsets(chunks)) if ragged else storage.rows
    return NumberPicker(values, storage, select)


def _leaf_type(kind: pa.DataType) -> pa.DataType:
    """Returns the type of the single values inside any lists, tensors and encodings."""
    while hasattr(kind, "value_type"):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return kind


def _null_filler(kind: pa.DataType) -> Callable[[Any], object]:
    """Returns a function that puts NaN for each null float in a Python value of that Arrow type."""
    if isinstance(kind, pa.BaseExtensionType):
        return _null_filler(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _null_filler(kind.value_type)
    if types.is_floating(kind):
        return lambda value: np.nan if value is None else value
    if types.is_map(kind):
        fill = _null_filler(kind.item_type)
        return lambda pairs: [(key, fill(item)) for key, item in pairs]
    if types.is_struct(kind):
        fills = {field.name: _null_filler(field.type) for field in kind}
        if set(fills.values()) - {_unchanged}:
            return lambda members: {key: fills[key](item) for key, item in members.items()}
    if hasattr(kind, "value_field") and (fill := _null_filler(kind.value_type)) is not _unchanged:
        return lambda items: list(map(fill, items))
    return _unchanged


def _unchanged(value: object) -> object:
    return value


def row_picker(name: Hashable, chunks: Chunks, form: Form) -> Picker:
    """Reads any type through Arrow's own conversion to Python. `first_null` must find no null."""
    try:
        for chunk in chunks:
            chunk.validate(full=True)  # Arrow trusts the offsets
    except pa.ArrowException as error:
        raise ArgumentError(f"column {name!r} is damaged: {error}") from None
    kind, leaf = chunks[0].type, _leaf_type(chunks[0].type)
    dtype = _numpy_dtype(leaf) if is_number(leaf) else "?" if types.is_boolean(leaf) else None

    fill_nulls, is_tensor = _null_filler(kind), isinstance(kind, pa.FixedShapeTensorType)

    def value_of(scalar: pa.Scalar) -> object:
        value = fill_nulls(scalar.as_py())
        if is_tensor:
            value = np.ascontiguousarray(_as_tensors(np.array([value]), kind)[0])
        if dtype is not None and form is not Form.PYTHON:
            with contextlib.suppress(ValueError):  # inner lists that differ in length stay lists
                array = np.array(value, dtype)
                return torch.from_numpy(array) if form is Form.TENSOR else array[()]
        return value

    def pick(parts: Indices | None, rows: Indices) -> NativeColumn:
        numbers = [0] * len(rows) if parts is None else parts.tolist()
        pairs = zip(numbers, rows.tolist(), strict=True)
        return ValueColumn([value_of(chunks[part][row]) for part, row in pairs])

    return pick


def path_picker(name: Hashable, chunks: Chunks, kind: type[PurePath]) -> Picker:
    """Reads a column of encoded file names as paths of that class."""
    encoded = row_picker(name, chunks, Form.PYTHON)
    return lambda parts, rows: ValueColumn(
        [None if each is None else kind(os.fsdecode(each)) for each in encoded(parts, rows)]
    )


def first_null(array: pa.Array) -> int | None:
    """Returns the first row with a null that no batch can hold, if there is such a row.

    A null float can be NaN. Text, bytes and dates are batched as a list, which can hold None.
    """
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return first_null(array.storage)
    if types.is_run_end_encoded(kind):
        return first_null(expand_runs(array))
    if types.is_dictionary(kind):
        has_nulls = array.null_count or first_null(array.dictionary) is not None
        return first_null(array.dictionary_decode()) if has_nulls else None
    if not (types.is_integer(kind) or types.is_boolean(kind) or kind.num_fields):
        return None
    if array.null_count:
        return int(array.is_null().index(True).as_py())
    if types.is_struct(kind):
        rows = (first_null(child) for child in array.flatten())
        return min((row for row in rows if row is not None), default=None)
    if types.is_map(kind):
        array = pa.ListArray.from_arrays(array.offsets, array.values)
    if not hasattr(array, "value_lengths") or (inner := first_null(array.flatten())) is None:
        return None
    return int(array.value_lengths().to_numpy().cumsum().searchsorted(inner, "right"))
