"""The data collators of Transformers, for batches of token ids and labels.

The library's result depends on the types of a sample's values, in ways that change between its
versions. So a batch is taken natively only once a few rows with just its types have come out as
they do from the installed library.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import BatchEncoding, PreTrainedTokenizerBase

from .. import _core
from .._batch.columns import Column, Indices
from .._batch.comparing import same
from .._batch.layout import with_dims_in_order
from .._batch.picked import Form, TypedColumn, lengths_of, runs_of
from .._batch.skeleton import BatchSkeleton
from .._collate.field import type_name
from .._collate.replacement import Replacement, as_samples
from .._collate.stand_in import state_of
from .._compat import libraries
from .._errors import Declined
from .._pickling import stored_as

Columns = dict[Any, Column]
_IGNORED = -100  # the label that a loss skips
_CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError, OverflowError)


class _Tokens(NamedTuple):
    """A column of vectors of integers."""

    sources: _core.Sources
    lengths: Indices
    form: Form

    def padded(self, target: _core.Target, width: int, value: int, left: bool) -> torch.Tensor:
        fill = np.int64(value).tobytes()
        return self.sources.pad(target, torch.int64, (0,), None, (width,), fill, left)

    def joined(self, target: _core.Target) -> torch.Tensor:
        return self.sources.concat(target, torch.int64, (0,), 0)


def _columns(samples: list[Any] | BatchSkeleton) -> Columns:
    if isinstance(samples, BatchSkeleton) and len(samples.samples) == 1:
        columns = samples.columns
        if type(samples.samples[0]) is dict and list(columns) == [(k,) for k in samples.samples[0]]:
            return {
                key: column if isinstance(column, TypedColumn) else list(column)
                for (key,), column in columns.items()
            }
    records = as_samples(samples)
    first = records[0]
    if not isinstance(first, Mapping) or not all(
        isinstance(each, Mapping) and each.keys() == first.keys() for each in records
    ):
        raise Declined("the samples are not dicts with the same keys")
    return {key: [record[key] for record in records] for key in first}


def _vectors(column: Column) -> tuple[_core.Sources, Form] | None:
    """None unless the values are vectors of one type."""
    if isinstance(column, TypedColumn):
        sources = column.sources() if column.kind.rank == 1 else None
        return None if sources is None else (sources, column.kind.form)
    values = list(column)
    kinds = set(map(type, values))
    if kinds == {list}:
        flat = _core.read_numbers(values)
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        return None if flat is None or not len(flat) else (runs_of(flat, lengths), Form.PYTHON)
    if kinds in ({torch.Tensor}, {np.ndarray}) and values[0].ndim == 1:
        sources = _core.read_sources(tuple(values))
        form = Form.TENSOR if torch.Tensor in kinds else Form.NUMPY
        return None if sources is None else (sources, form)
    return None


def _tokens(columns: Columns, key: str) -> _Tokens:
    found = _vectors(columns[key]) if key in columns else None
    if found is None or not _is_integer(found[0].dtype):
        raise Declined(f"{key!r} is not a list of integers in each sample")
    sources, form = found
    return _Tokens(sources, lengths_of(sources), form)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype in (torch.bool, torch.uint64))


def _python_numbers(key: Hashable, column: Column, target: _core.Target) -> torch.Tensor:
    """``torch.tensor`` of the values, once they are Python numbers or lists of those."""
    sources, _ = _vectors(column) or (None, None)
    if sources is not None and sources.shapes().all():
        dtype = torch.int64 if _is_integer(sources.dtype) else sources.dtype
        dtype = torch.get_default_dtype() if dtype.is_floating_point else dtype
        known = dtype.is_floating_point or dtype in (torch.int64, torch.bool)
        if known and (batch := sources.stack_unless_ragged(target, dtype)) is not None:
            return batch
    values = list(column)
    kinds = set(map(type, values))
    if kinds == {torch.Tensor} and not any(value.ndim for value in values):
        values = [value.item() for value in values]
    elif not (
        kinds <= {int, float, bool}
        or kinds in ({np.int64}, {np.bool_})
        or _are_default_floats(kinds)
    ):
        raise Declined(f"{key!r} is neither a number nor a list of one length")
    return _tensor(key, values, target)


def _are_default_floats(kinds: set[type]) -> bool:
    return kinds == {np.float32} and torch.get_default_dtype() is torch.float32


def _tensor(
    key: Hashable, values: list[Any], target: _core.Target, dtype: torch.dtype | None = None
) -> torch.Tensor:
    try:
        return _core.copy_array(torch.tensor(values, dtype=dtype, device="cpu"), target)
    except _CONVERSION_ERRORS:
        raise Declined(f"{key!r} does not make a tensor") from None


def _width(longest: int, collator: Any, key: str) -> int:
    """That of the padded batch."""
    padding, most = getattr(collator, "padding", True), getattr(collator, "max_length", None)
    if padding == "max_length" and most is not None and most >= longest:
        longest = most
    elif not (padding == "longest" or (padding is True and most is None)):
        raise Declined(f"padding={padding!r}, max_length={most} for {key!r}")
    multiple = collator.pad_to_multiple_of or 1
    return int(-(-longest // multiple) * multiple)


def _is_left(tokenizer: Any) -> bool:
    if tokenizer.padding_side not in ("left", "right"):
        raise Declined("padding_side")
    return bool(tokenizer.padding_side == "left")


def _pad(collator: Any, columns: Columns, target: _core.Target) -> Any:
    """What the tokenizer's ``pad`` gives."""
    tokenizer = collator.tokenizer
    names, pad_id, left = tokenizer.model_input_names, tokenizer.pad_token_id, _is_left(tokenizer)
    if names[0] != "input_ids" or pad_id is None or pad_id < 0:
        raise Declined("the tokenizer has no pad token, or pads other inputs")
    ids = _tokens(columns, "input_ids")
    width = _width(int(ids.lengths.max()), collator, "input_ids")
    fills = {"token_type_ids": tokenizer.pad_token_type_id, "special_tokens_mask": 1}
    if "attention_mask" in names:
        fills["attention_mask"] = 0
    batch = {}
    for key, column in columns.items():
        if key == "input_ids":
            batch[key] = ids.padded(target, width, pad_id, left)
        elif key in fills:
            tokens = _tokens(columns, key)
            if tokens.form is not ids.form or tokens.lengths.tobytes() != ids.lengths.tobytes():
                raise Declined(f"{key!r} differs from 'input_ids' in length or type")
            batch[key] = tokens.padded(target, width, fills[key], left)
        elif ids.form is Form.PYTHON and isinstance(_first(column), np.ndarray):
            raise Declined(f"{key!r} differs from 'input_ids' in type")
        elif ids.form is Form.PYTHON and isinstance(_first(column), torch.Tensor):
            batch[key] = _tensor(key, list(column), target)  # only arrays of ids make lists of it
        else:
            batch[key] = _python_numbers(key, column, target)
    if "attention_mask" in fills and "attention_mask" not in batch:
        ones = _core.read_storage((np.broadcast_to(np.int64(1), width),))
        assert ones is not None
        real = ids._replace(sources=ones.runs(None, np.zeros_like(ids.lengths), ids.lengths, 1))
        batch["attention_mask"] = real.padded(target, width, 0, left)
    return BatchEncoding(batch)


def _first(column: Column) -> Any:
    return column.specimen() if isinstance(column, TypedColumn) else column[0]


def _without_labels(columns: Columns) -> tuple[str | None, Columns]:
    name = next((key for key in ("label", "labels") if key in columns), None)
    return name, {key: column for key, column in columns.items() if key != name}


def _with_padding(collator: Any, columns: Columns, target: _core.Target) -> Any:
    batch = _pad(collator, columns, target)
    for name in ("label", "label_ids"):
        if name in batch:
            batch["labels"] = batch.pop(name)
    return batch


def _for_seq2seq(collator: Any, columns: Columns, target: _core.Target) -> Any:
    name, inputs = _without_labels(columns)
    if "labels" in inputs:
        raise Declined("both 'label' and 'labels'")
    batch = _pad(collator, inputs, target)
    if name is None:
        batch["labels"] = None
        return batch
    labels = _tokens(columns, name)
    width, left = _width(int(labels.lengths.max()), collator, name), _is_left(collator.tokenizer)
    batch["labels"] = labels.padded(target, width, collator.label_pad_token_id, left)
    if shift := getattr(collator.model, "prepare_decoder_input_ids_from_labels", None):
        batch["decoder_input_ids"] = shift(labels=batch["labels"])
    return batch


def _for_token_classification(collator: Any, columns: Columns, target: _core.Target) -> Any:
    name, inputs = _without_labels(columns)
    batch = _pad(collator, inputs, target)
    if name is not None:
        labels, width = _tokens(columns, name), batch["input_ids"].shape[1]
        if labels.lengths.max() > width:
            raise Declined("more labels than tokens")
        left = _is_left(collator.tokenizer)
        batch[name] = labels.padded(target, width, collator.label_pad_token_id, left)
    return batch


def _for_language_modeling(collator: Any, columns: Columns, target: _core.Target) -> Any:
    if collator.mlm or "offset_mapping" in columns:
        raise Declined("masking")
    batch = _pad(collator, columns, target)
    batch.pop("special_tokens_mask", None)
    batch["labels"] = labels = _core.copy_array(batch["input_ids"], target)
    array = labels.numpy()
    np.putmask(array, array == collator.tokenizer.pad_token_id, _IGNORED)
    _core.allow_growth(labels)  # which the NumPy view has forbidden
    return batch


def _with_flattening(collator: Any, columns: Columns, target: _core.Target) -> Any:
    ids = _tokens(columns, "input_ids")
    labels = _tokens(columns, "labels") if "labels" in columns else ids
    lengths, ends = ids.lengths, ids.lengths.cumsum()
    if not (lengths.all() and labels.lengths.all()):
        raise Declined("an empty sample")
    batch: dict[str, Any] = {"input_ids": ids.joined(target), "labels": labels.joined(target)}
    batch["labels"].numpy()[labels.lengths.cumsum() - labels.lengths] = collator.separator_id
    _core.allow_growth(batch["labels"])  # which the NumPy view has forbidden
    longest = int(lengths.max())
    if collator.return_position_ids:
        first = getattr(collator, "position_ids_start", 0)
        positions = _core.read_storage((np.arange(first, first + longest, dtype=np.int64),))
        assert positions is not None
        each = positions.runs(None, np.zeros_like(lengths), lengths, 1)
        batch["position_ids"] = ids._replace(sources=each).joined(target)
    if getattr(collator, "return_seq_idx", False):
        numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        batch["seq_idx"] = _core.copy_array(numbers, target)
    for tensor in batch.values():
        tensor.unsqueeze_(0)
    if getattr(collator, "return_flash_attn_kwargs", False):
        bounds = np.zeros(len(ends) + 1, np.int32)
        bounds[1:] = ends
        batch |= {f"cu_seq_lens_{side}": _core.copy_array(bounds, target) for side in "qk"}
        batch |= {f"max_length_{side}": longest for side in "qk"}
    return batch


def _by_default(_: Any, columns: Columns, target: _core.Target) -> Any:
    batch = {}
    if "label" in columns:
        labels = list(columns["label"])
        if isinstance(labels[0], torch.Tensor) and not labels[0].ndim:
            labels = [
                label.item() if isinstance(label, torch.Tensor) else label for label in labels
            ]
        if not isinstance(labels[0], (int, float, np.integer, np.floating)):
            raise Declined("'label' is not a number")
        whole = isinstance(labels[0], (int, np.integer))
        batch["labels"] = _tensor("label", labels, target, torch.int64 if whole else torch.float32)
    elif "label_ids" in columns:
        tokens = _tokens(columns, "label_ids")
        listed = tokens.form is not Form.TENSOR
        ids = _python_numbers if listed else _stacked
        batch["labels"] = ids("label_ids", columns["label_ids"], target)
    for key, column in columns.items():
        first = _first(column)
        if key not in ("label", "label_ids") and first is not None and not isinstance(first, str):
            is_array = isinstance(first, (torch.Tensor, np.ndarray))
            batch[key] = (_stacked if is_array else _python_numbers)(key, column, target)
    return batch


def _stacked(key: Hashable, column: Column, target: _core.Target) -> torch.Tensor:
    """Returns what ``torch.stack`` makes of tensors, or ``np.stack`` of ndarrays."""
    first = _first(column)
    if first.ndim > 3:  # the library passes no `out`, so a worker's batch is no different
        target = target.with_channels_last(isinstance(first, torch.Tensor))
    if isinstance(column, TypedColumn):
        batch = column.stacked(target)
    else:
        alike = set(map(type, column)) in ({torch.Tensor}, {np.ndarray})
        sources = _core.read_sources(tuple(column)) if alike else None
        if sources is None or len(sources.shapes()) > 1:
            batch = None
        elif isinstance(first, np.ndarray) and first.ndim > 1 and not first.flags.c_contiguous:
            order = _numpy_order(key, column)
            batch = sources.stack(target, sources.dtype, order, None)
            with_dims_in_order(batch, (0, *(order.index(dim) + 1 for dim in range(len(order)))))
        else:
            batch = sources.stack_unless_ragged(target, sources.dtype)
    if batch is None:
        raise Declined(f"{key!r} differs in shape or type between the samples")
    return batch


def _numpy_order(key: Hashable, arrays: Column) -> list[int]:
    """Returns the arrays' dimensions from the outermost on, as ``np.stack`` keeps them."""
    shape, strides = arrays[0].shape, arrays[0].strides
    steps = [abs(stride) for stride in strides]
    if min(shape) < 2 or len(set(steps)) < len(steps) or any(a.strides != strides for a in arrays):
        raise Declined(f"the arrays of {key!r} have no one order in memory")
    return sorted(range(len(steps)), key=steps.__getitem__, reverse=True)


_Native = Callable[[Any, Columns, _core.Target], Any]
_BY_NAME: dict[str, _Native] = {
    "default_data_collator": _by_default,
    "DefaultDataCollator": _by_default,
    "DataCollatorWithPadding": _with_padding,
    "DataCollatorForSeq2Seq": _for_seq2seq,
    "DataCollatorForTokenClassification": _for_token_classification,
    "DataCollatorForLanguageModeling": _for_language_modeling,
    "DataCollatorWithFlattening": _with_flattening,
}
_NATIVE = {getattr(transformers, name, None): native for name, native in _BY_NAME.items()}


def _native_for(collator: Any) -> _Native | None:
    is_function = collator is transformers.default_data_collator
    return _NATIVE.get(collator if is_function else type(collator))


@stored_as("TransformersCollator")
class Collator(Replacement):
    library = "transformers"

    def __init__(self, original: Callable[..., Any]) -> None:
        super().__init__(original)
        state_of(self)["checked"] = {}

    def _natively(self, samples: list[Any] | BatchSkeleton, target: _core.Target) -> Any:
        state = state_of(self)
        collator, checked, columns = state["original"], state["checked"], _columns(samples)
        native = _native_for(collator)
        if native is None or getattr(collator, "return_tensors", "pt") != "pt":
            raise Declined("return_tensors")
        batch = native(collator, columns, target)
        # The batch's dtypes tell what the lists held.
        dtypes = [getattr(value, "dtype", None) for value in batch.values()]
        types = (*columns, *map(_value_types, columns.values()), *dtypes)
        if types not in checked:
            checked[types] = _agrees_with_library(collator, native, columns)
        if not checked[types]:
            raise Declined(f"this version differs from ours on {_described(columns)}")
        return batch


def _value_type(value: object) -> tuple[object, ...]:
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)


def _value_types(column: Column) -> Hashable:
    """Returns the type of the first value, by which the library often goes, and those of all."""
    if isinstance(column, TypedColumn):
        return column.kind
    first = column[0]
    # Longer arrays are taken only if they all have one dtype and rank.
    type_of = _value_type if getattr(first, "ndim", None) == 0 else type
    return _value_type(first), frozenset(map(type_of, column))


def _described(columns: Columns) -> str:
    return ", ".join(f"{key!r} as {type_name(_first(column))}" for key, column in columns.items())


def _shortened(value: Any, length: int) -> Any:
    is_vector = type(value) is list or getattr(value, "ndim", None) == 1
    return value[:length] if is_vector and len(value) > 1 else value


def _agrees_with_library(collator: Any, native: _Native, columns: Columns) -> bool:
    """Compares both ways on rows of the batch that show each of its value types.

    The rows are tried as they are, and cut to ragged lengths, since this batch may need no padding.
    """
    rows = {0, min(1, len(next(iter(columns.values()))) - 1)}
    for column in columns.values():
        if not isinstance(column, TypedColumn):
            rows.update({_value_type(value): row for row, value in enumerate(column)}.values())
    real = [{key: column[row] for key, column in columns.items()} for row in sorted(rows)]
    ragged = [
        {key: _shortened(value, 1 + number % 2) for key, value in sample.items()}
        for number, sample in enumerate([*real, real[0]])
    ]

    def agrees(samples: list[dict[Any, Any]]) -> bool | None:
        try:
            ours = native(collator, _columns(samples), _core.Target(1))
        except Exception:  # we decline them, or the user's model refuses labels that we have cut
            return None
        try:
            return same(ours, collator(samples))
        except Exception:
            return False

    results = {agrees(real), agrees(ragged)}
    if results == {None}:  # these rows tell nothing, as when their lists are empty
        raise Declined("the first batch of its value types could not be checked")
    return False not in results


def replacement_for(collator: Any) -> Replacement | str | None:
    if _native_for(collator) is None:
        return None
    if getattr(collator, "mlm", False):
        return "masking draws random numbers"
    tokenizer = getattr(collator, "tokenizer", None)
    if tokenizer is not None and not libraries.pads_like(type(tokenizer), PreTrainedTokenizerBase):
        return "its tokenizer has its own way to pad"
    if getattr(collator, "return_tensors", "pt") != "pt":
        return "it does not return tensors"
    return Collator(collator)
