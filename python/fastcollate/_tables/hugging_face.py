"""A Hugging Face ``Dataset``, with the rows and types that indexing it gives.

Columns of plain numbers, lists and strings are read from its Arrow table, once two rows have shown
that this gives the same. It reads the others itself, and all of them under ``set_transform``.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from .._batch.columns import Indices, NativeColumn, ValueColumn
from .._batch.comparing import same
from .._batch.picked import Form, ValueType
from .._compat import libraries, modes
from .._images.sources import FileColumn, Files
from .._memory import fallbacks
from .._pickling import stored_as
from . import columns
from .arrow import ChunkedRows
from .columns import Picker
from .names import positions_of

_FORMS = {None: Form.PYTHON, "numpy": Form.NUMPY, "torch": Form.TENSOR}


def _typing(form: Form) -> columns.Typing:
    floats = torch.float64 if form is Form.PYTHON else torch.float32

    def typing(dtype: torch.dtype, rank: int) -> ValueType:
        if dtype is not torch.bool:
            dtype = floats if dtype.is_floating_point else torch.int64
        return ValueType(form, dtype, rank)

    return typing


def _is_plain(feature: Any) -> bool:
    """Whether its values are stored as they are, and fit the dtypes of `_typing`."""
    kind = type(feature).__name__
    if kind in ("List", "LargeList", "Sequence"):
        return _is_plain(feature.feature)
    return kind == "ClassLabel" or (kind == "Value" and feature.dtype != "uint64")


def _has_empty_nested_list(chunk: Any) -> bool:
    """Whether a row is an empty list of lists, to which datasets gives neither shape nor dtype."""
    nested = columns.is_list(chunk.type) and chunk.type.value_type.num_fields
    return bool(nested and not chunk.value_lengths().to_numpy().all())


def _is_decoded_image(feature: Any) -> bool:
    return type(feature).__module__ == "datasets.features.image" and bool(feature.decode)


def is_transformed(dataset: Any) -> bool:
    """Whether its format leaves no column to us."""
    settings = dataset.format
    unusual = settings["format_kwargs"] or settings["output_all_columns"]
    return settings["type"] not in _FORMS or bool(unusual)


class _Reader:
    """For the dataset's table, order and format as they are now."""

    def __init__(self, dataset: Any, wanted: Sequence[Hashable] | None) -> None:
        self.data, self.mapping = dataset.data, libraries.row_mapping(dataset)
        self.format = dataset.format | {"columns": list(dataset.format["columns"])}
        self._pickers: dict[Hashable, Picker] = {}
        self._images: dict[Hashable, Any] = {}  # for each, the dataset with that column alone
        self._rest, self._names = dataset, wanted
        if is_transformed(dataset):
            return
        # These properties make a copy at each use.
        features, stored, visible = (
            dataset.features,
            dataset.column_names,
            {*self.format["columns"]},
        )
        shown = [name for name in stored if name in visible]
        self._names = [shown[position] for position in positions_of(wanted, shown)]
        self._order = None if self.mapping is None else self.mapping.column(0).to_numpy()
        self._rows = ChunkedRows(self.data.table)
        form = _FORMS[self.format["type"]]
        for name, position in zip(self._names, positions_of(self._names, stored), strict=True):
            chunks = self._rows.chunks(position)
            if not _is_plain(features[name]) or any(chunk.null_count for chunk in chunks):
                continue
            if form is not Form.PYTHON and any(map(_has_empty_nested_list, chunks)):
                continue
            if picker := columns.native_picker(chunks, _typing(form)):
                self._pickers[name] = picker
        if self._pickers:
            ends = [0, len(dataset) - 1]
            theirs = _by_library(self._showing(dataset, list(self._pickers)), ends)
            for name, ours in self._read_natively(np.array(ends)).items():
                if not same(list(ours), list(theirs[name])):
                    del self._pickers[name]
        self._images = {
            name: self._showing(dataset, [name])
            for name in self._names
            if self.format["type"] is None and _is_decoded_image(features[name])
        }
        taken = {*self._pickers, *self._images}
        left = [name for name in self._names if name not in taken]
        self._rest = self._showing(dataset, left) if left else None

    def _showing(self, dataset: Any, names: Sequence[Hashable]) -> Any:
        """Returns the dataset with only those columns. Hidden ones would slow every batch."""
        return dataset.with_format(self.format["type"]).select_columns(names)

    def _stored_rows(self, indices: Indices) -> Indices:
        return indices if self._order is None else self._order[indices].astype(np.int64)

    def _read_natively(self, indices: Indices) -> dict[Hashable, NativeColumn]:
        return self._rows.read(self._pickers, self._stored_rows(indices))

    def _read_images(self, name: Hashable, indices: Indices) -> NativeColumn:
        """Still encoded, for `Transform`."""
        dataset, column, numbers = self._images[name], self.data.column(name), indices.tolist()
        stored = (column[row].as_py() or {} for row in self._stored_rows(indices).tolist())
        files = [each.get("bytes") or each.get("path") or b"" for each in stored]
        mode = dataset.features[name].mode
        images = Files(lambda position: dataset[numbers[position]][name], files, mode, turns=True)
        return FileColumn(images, len(files))

    def read(self, indices: Indices) -> dict[Hashable, NativeColumn]:
        found = self._read_natively(indices) if self._pickers else {}
        if self._images:
            found |= {name: self._read_images(name, indices) for name in self._images}
        if self._rest is None:
            return {name: found[name] for name in self._names or ()} if self._images else found
        theirs = _by_library(self._rest, indices.tolist())
        fallbacks.count("left to datasets", f"the columns {list(theirs)}")
        found |= theirs
        if self._names is None:
            return found
        positions_of(self._names, list(found))
        return {name: found[name] for name in self._names}


def _by_library(dataset: Any, indices: list[int]) -> dict[Hashable, NativeColumn]:
    samples = dataset.__getitems__(indices)
    return {name: ValueColumn([sample[name] for sample in samples]) for name in samples[0]}


@stored_as("HuggingFaceTable")
class HuggingFaceTable:
    """It follows later changes to the dataset, such as ``set_format``."""

    def __init__(self, dataset: Any, wanted: Sequence[Hashable] | None = None) -> None:
        self.dataset, self._wanted = dataset, wanted
        self._reader: _Reader | None = None
        if not is_transformed(dataset):
            positions_of(wanted, dataset.format["columns"])

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: Indices) -> dict[Hashable, NativeColumn]:
        dataset, reader = self.dataset, self._reader
        if not (
            reader
            and reader.data is dataset.data
            and reader.mapping is libraries.row_mapping(dataset)
            and reader.format == dataset.format
        ):
            with modes.unwatched():
                reader = self._reader = _Reader(dataset, self._wanted)
        return reader.read(indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFaceTable, (self.dataset, self._wanted)
