"""A Hugging Face ``Dataset``, with the rows and types that indexing it gives.

Columns of plain numbers, lists and strings are read from its Arrow table, once two rows of that
type have come out the same. The library reads the others, and all of them under ``set_transform``.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from .. import _tree
from .._batch.columns import Indices, NativeColumn, ValueColumn
from .._batch.comparing import same
from .._batch.selection import Form, Selection, ValueType
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.request import BatchRequest
from .._compat import libraries, modes
from .._errors import Declined
from .._guards import Guards
from .._images.sources import FileColumn, Files
from .._memory import fallbacks
from .._pickling import stored_as
from .._readers.columns import column_findings
from .._readers.protocol import Finding, Reader
from .._trust import FirstUseCheck, by_library
from . import columns
from .arrow import ChunkedRows
from .columns import Picker
from .fields import Fields, fields_of
from .names import positions_of

if TYPE_CHECKING:
    from datasets import Dataset

_FORMS = {None: Form.PYTHON, "numpy": Form.NUMPY, "torch": Form.TENSOR}
TRANSFORMED = "its transform or format runs for each batch"


def _typing(form: Form) -> columns.Typing:
    floats = torch.float64 if form is Form.PYTHON else torch.float32

    def typing(dtype: torch.dtype, rank: int) -> ValueType:
        if dtype is not torch.bool:
            dtype = floats if dtype.is_floating_point else torch.int64
        return ValueType(form, dtype, rank)

    return typing


def _is_plain(feature: Any) -> bool:
    """Returns whether its values are stored as they are, and fit the dtypes of `_typing`."""
    kind = type(feature).__name__
    if kind in ("List", "LargeList", "Sequence"):
        return _is_plain(feature.feature)
    return kind == "ClassLabel" or (kind == "Value" and feature.dtype != "uint64")


def _has_empty_nested_list(chunk: pa.Array) -> bool:
    """Returns whether a row is an empty list of lists, which has neither shape nor dtype."""
    nested = columns.is_list(chunk.type) and chunk.type.value_type.num_fields
    return bool(nested and not chunk.value_lengths().to_numpy().all())


def _is_decoded_image(feature: Any) -> bool:
    return type(feature).__module__ == "datasets.features.image" and bool(feature.decode)


def is_transformed(dataset: "Dataset") -> bool:
    """Returns whether the dataset's format leaves no column to us."""
    settings = dataset.format
    unusual = settings["format_kwargs"] or settings["output_all_columns"]
    return settings["type"] not in _FORMS or bool(unusual)


def _showing(dataset: "Dataset", names: Sequence[Hashable]) -> "Dataset":
    """Returns the dataset with only those columns. Hidden ones would slow every batch."""
    return dataset.with_format(dataset.format["type"]).select_columns(names)


def _reads_alike(dataset: "Dataset", name: Hashable, rows: list[int], ours: NativeColumn) -> bool:
    theirs = by_library(lambda: _showing(dataset, [name]).__getitems__(rows))
    return same(list(ours), [sample[name] for sample in theirs])


_CHECK = FirstUseCheck("reading a column", _reads_alike)


class HuggingFaceReader(Reader):
    """Reads the wanted columns, or all, for as long as the guards hold."""

    def __init__(
        self, dataset: "Dataset", wanted: Sequence[Hashable] | None, guards: Guards
    ) -> None:
        for name in libraries.HUGGING_FACE_STATE:
            if isinstance(value := guards.attribute(dataset, name), (list, dict)):
                guards.contents(value)
        self._length, self._data = len(dataset), dataset.data
        self._pickers: dict[Hashable, Picker] = {}
        self._images: dict[Hashable, Dataset] = {}  # for each, the dataset with that column alone
        self._causes: dict[Hashable, str] = {}  # why datasets has to read a column
        self._rest, self._names = dataset, wanted
        self.is_transformed = is_transformed(dataset)
        if self.is_transformed:
            return
        # These properties make a copy at each use.
        features, stored, settings = dataset.features, dataset.column_names, dataset.format
        visible, mapping = {*settings["columns"]}, libraries.row_mapping(dataset)
        shown = [name for name in stored if name in visible]
        self._names = [shown[position] for position in positions_of(wanted, shown)]
        self._marks = dict.fromkeys(self._names, IN_COLUMN)
        self._paths: list[_tree.Path] = [(name,) for name in self._names]
        self._order = None if mapping is None else mapping.column(0).to_numpy()
        self._rows = ChunkedRows(self._data.table)
        form = _FORMS[settings["type"]]
        with modes.unwatched():
            for name, position in zip(self._names, positions_of(self._names, stored), strict=True):
                if form is Form.PYTHON and _is_decoded_image(features[name]):
                    self._images[name] = _showing(dataset, [name])
                    continue
                try:
                    chunks = self._rows.chunks(position)
                    self._pickers[name] = self._picker(dataset, name, features[name], chunks, form)
                except Declined as cause:
                    self._causes[name] = str(cause)
        self._rest = _showing(dataset, list(self._causes)) if self._causes else None

    def _picker(
        self,
        dataset: "Dataset",
        name: Hashable,
        feature: object,
        chunks: columns.Chunks,
        form: Form,
    ) -> Picker:
        """Returns the column's native picker, or raises `Declined`."""
        if not (chunks and self._length):
            raise Declined("the dataset is empty")
        if not _is_plain(feature):
            raise Declined(f"datasets formats each row of {chunks[0].type}")
        if any(chunk.null_count for chunk in chunks):
            raise Declined("datasets reads a column that has nulls")
        if form is not Form.PYTHON and any(map(_has_empty_nested_list, chunks)):
            raise Declined("datasets types an empty list of lists in its own way")
        if (picker := columns.native_picker(chunks, _typing(form))) is None:
            raise Declined(f"datasets converts each row of {chunks[0].type}")
        ends = [0, self._length - 1]
        rows = np.array(ends) if self._order is None else self._order[ends].astype(np.int64)
        ours = self._rows.read({name: picker}, rows)[name]
        are_empty = tuple(0 in np.shape(value) for value in ours)
        _CHECK.require((form, repr(feature), chunks[0].type, are_empty), dataset, name, ends, ours)
        return picker

    def __len__(self) -> int:
        return self._length

    def findings(self) -> list[Finding]:
        if self.is_transformed:
            return [Finding(False, TRANSFORMED)]
        images = dict.fromkeys(self._images, "datasets decodes each image unless a Transform does")
        return column_findings(self._names or (), self._causes | images)

    def _read_images(self, name: Hashable, indices: Indices, rows: Indices) -> NativeColumn:
        """Returns the images still encoded, for `Transform`. `rows` are those in the table."""
        dataset, column, numbers = self._images[name], self._data.column(name), indices.tolist()
        stored = (column[row].as_py() or {} for row in rows.tolist())
        files = [each.get("bytes") or each.get("path") or b"" for each in stored]
        mode = dataset.features[name].mode
        images = Files(lambda position: dataset[numbers[position]][name], files, mode, turns=True)
        return FileColumn(images, len(files))

    def read(self, indices: Indices, request: BatchRequest | None = None) -> BatchSkeleton:
        found: dict[Hashable, NativeColumn] = {}
        if not self.is_transformed:
            rows = indices if self._order is None else self._order[indices].astype(np.int64)
            found = self._rows.read(self._pickers, rows)
            if not (self._images or self._causes):
                fields = dict(zip(self._paths, found.values(), strict=True))
                return BatchSkeleton([self._marks], fields, len(indices))
            for name in self._images:
                found[name] = self._read_images(name, indices, rows)
        if self._rest is not None:
            samples = self._rest.__getitems__(indices.tolist())
            fallbacks.count("left to datasets", f"the columns {list(samples[0])}")
            found |= {name: ValueColumn([each[name] for each in samples]) for name in samples[0]}
        if self._names is not None and list(found) != self._names:
            positions_of(self._names, list(found))  # which names a column that is missing
            found = {name: found[name] for name in self._names}
        return BatchSkeleton.of_fields(found, len(indices))

    def read_singly(self, indices: Indices, request: BatchRequest | None) -> BatchSkeleton:
        skeleton = self.read(indices)
        for column in skeleton.columns.values():
            if isinstance(column, Selection):
                is_alike = column.kind.form is not Form.NUMPY
            else:
                is_alike = set(map(type, column)) == {str}
            if not is_alike:
                raise Declined("datasets gives a single row other types than a batch")
        return skeleton


@stored_as("HuggingFaceTable")
class HuggingFaceTable:
    """The table of a `TableDataset`. It follows changes to the dataset, such as ``set_format``."""

    def __init__(self, dataset: "Dataset", wanted: Sequence[Hashable] | None = None) -> None:
        self.dataset, self._wanted = dataset, wanted
        self._choice: tuple[HuggingFaceReader, Guards] | None = None
        if not is_transformed(dataset):
            positions_of(wanted, dataset.format["columns"])

    def __len__(self) -> int:
        return len(self.dataset)

    def _reader(self) -> HuggingFaceReader:
        if (choice := self._choice) is None or not choice[1].hold():
            guards = Guards()
            choice = self._choice = HuggingFaceReader(self.dataset, self._wanted, guards), guards
        return choice[0]

    def read(self, indices: Indices, fields: Fields | None) -> dict[Hashable, NativeColumn]:
        found = {name: column for (name,), column in self._reader().read(indices).columns.items()}
        return found if fields is None else fields_of(found, fields)

    def findings(self) -> list[Finding]:
        return self._reader().findings()

    def __reduce__(self) -> tuple[object, ...]:
        return HuggingFaceTable, (self.dataset, self._wanted)
