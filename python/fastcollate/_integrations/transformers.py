"""The data collators of Transformers, for batches of token ids and labels.

The library's result depends on the types of a sample's values, in ways that change between its
versions. So a batch is taken natively only once a few rows with just its types have come out as
they do from the installed library.
"""

import contextlib
import copy
import struct
import types
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import transformers
from transformers import BatchEncoding, PreTrainedTokenizerBase
from transformers.data import data_collator

from .. import _core
from .._batch.columns import Column
from .._batch.comparing import same
from .._batch.layout import with_dims_in_order
from .._batch.selection import Form, Selection, ValueType, runs_of
from .._batch.skeleton import BatchSkeleton, as_samples
from .._collate.field import type_name
from .._collate.replacement import Replacement
from .._collate.stand_in import state_of
from .._compat import libraries
from .._errors import Declined
from .._guards import Guards, defining_module
from .._pickling import stored_as
from .._trust import FirstUseCheck, by_library

Columns = dict[Hashable, Column]
Samples = list[Any] | BatchSkeleton
Encoded = MutableMapping[Hashable, Any]  # a finished batch
_INTEGERS = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32),
}
_int64 = struct.Struct("q").pack
_IGNORED = -100  # the label that a loss skips
_CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError, OverflowError)


class _Tokens(dict[Hashable, Selection]):
    """Has each of the batch's `columns` that is vectors of integers, and declines any other.

    Attributes:
        types: The keys and value types of all the columns, on which the library's result depends.
    """

    def __init__(self, samples: Samples) -> None:
        self.columns: Columns = {}
        self.types: list[Hashable] = []
        marks = samples.samples[0] if isinstance(samples, BatchSkeleton) else None
        if not (
            isinstance(samples, BatchSkeleton)
            and len(samples.samples) == 1
            and type(marks) is dict
            and list(samples.columns) == list(zip(marks))
        ):
            self._take_apart(as_samples(samples))
            return
        for (key,), column in samples.columns.items():
            if not (isinstance(column, Selection) and column.views is None):
                self.columns[key] = values = list(column)
                self.types += key, _value_types(values)
                continue
            self.columns[key], kind = column, column.kind
            self.types += key, kind
            if kind.rank == 1 and kind.dtype in _INTEGERS and column.stored.longest():
                self[key] = column

    def _take_apart(self, records: list[object]) -> None:
        dicts = [each for each in records if isinstance(each, Mapping)]
        if len(dicts) < len(records) or not all(each.keys() == dicts[0].keys() for each in dicts):
            raise Declined("the samples are not dicts with the same keys")
        for key in dicts[0]:
            self.columns[key] = values = [each[key] for each in dicts]
            self.types += key, _value_types(values)

    def __missing__(self, key: Hashable) -> Selection:
        found = _vectors(self.columns[key]) if key in self.columns else None
        if found is None or found[0].dtype not in _INTEGERS:
            raise Declined(f"{key!r} is not a list of integers in each sample")
        self[key] = column = Selection(ValueType(found[1], torch.int64, 1), found[0])
        return column


def _vectors(column: Column) -> tuple[_core.Sources, Form] | None:
    """Returns the values and their form, or None unless they are vectors of one type."""
    if isinstance(column, Selection):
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


def _python_numbers(key: Hashable, column: Column, target: _core.Target) -> torch.Tensor:
    """Returns ``torch.tensor`` of the values, once they are Python numbers or lists of those."""
    sources, _ = _vectors(column) or (None, None)
    if sources is not None and sources.shapes().all():
        dtype = torch.int64 if sources.dtype in _INTEGERS else sources.dtype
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
    key: Hashable, values: list[object], target: _core.Target, dtype: torch.dtype | None = None
) -> torch.Tensor:
    try:
        return _core.copy_array(torch.tensor(values, dtype=dtype, device="cpu"), target)
    except _CONVERSION_ERRORS:
        raise Declined(f"{key!r} does not make a tensor") from None


def _width(longest: int, collator: Any, key: str) -> int:
    """Returns the width of the padded batch."""
    padding, most = getattr(collator, "padding", True), getattr(collator, "max_length", None)
    if padding == "max_length" and most is not None and most >= longest:
        longest = most
    elif not (padding == "longest" or (padding is True and most is None)):
        raise Declined(f"padding={padding!r}, max_length={most} for {key!r}")
    multiple = collator.pad_to_multiple_of or 1
    return int(-(-longest // multiple) * multiple)


def _pad(collator: Any, tokens: _Tokens, target: _core.Target, without: str | None = None) -> Any:
    """Returns what the tokenizer's ``pad`` gives for all the columns but that one."""
    tokenizer = collator.tokenizer
    names, pad_id = tokenizer.model_input_names, tokenizer.pad_token_id
    if names[0] != "input_ids" or pad_id is None or pad_id < 0:
        raise Declined("the tokenizer has no pad token, or pads other inputs")
    if (side := tokenizer.padding_side) not in ("left", "right"):
        raise Declined("padding_side")
    ids, left = tokens["input_ids"], side == "left"
    form, lengths = ids.kind.form, ids.stored.lengths(0)
    box = (_width(ids.stored.longest(), collator, "input_ids"),)
    fills = {"input_ids": pad_id, "special_tokens_mask": 1}
    if "token_type_ids" in tokens.columns:
        fills["token_type_ids"] = tokenizer.pad_token_type_id
    if "attention_mask" in names:
        fills["attention_mask"] = 0
    batch: dict[object, torch.Tensor] = {}
    for key, column in tokens.columns.items():
        if key == without:
            continue
        if key in fills:
            each, fill = tokens[key], _int64(fills[key])
            if each.kind.form is not form or each.stored.lengths(0).tobytes() != lengths.tobytes():
                raise Declined(f"{key!r} differs from 'input_ids' in length or type")
            batch[key] = each.stored.pad(target, torch.int64, (0,), None, box, fill, left)
        elif form is Form.PYTHON and isinstance(_first(column), np.ndarray):
            raise Declined(f"{key!r} differs from 'input_ids' in type")
        elif form is Form.PYTHON and isinstance(_first(column), torch.Tensor):
            batch[key] = _tensor(key, list(column), target)  # only arrays of ids make lists of it
        else:
            batch[key] = _python_numbers(key, column, target)
    if "attention_mask" in fills and "attention_mask" not in batch:
        real = runs_of(np.broadcast_to(np.int64(1), lengths.sum()), lengths)
        batch["attention_mask"] = real.pad(target, torch.int64, (0,), None, box, _int64(0), left)
    return BatchEncoding(batch)


def _first(column: Column) -> Any:
    return column.specimen() if isinstance(column, Selection) else column[0]


def _with_padding(collator: object, tokens: _Tokens, target: _core.Target) -> Encoded:
    batch: Encoded = _pad(collator, tokens, target)
    for name in ("label", "label_ids"):
        if name in batch:
            batch["labels"] = batch.pop(name)
    return batch


def _for_seq2seq(
    collator: "transformers.DataCollatorForSeq2Seq", tokens: _Tokens, target: _core.Target
) -> Encoded:
    name = "label" if "label" in tokens.columns else "labels"
    if name == "label" and "labels" in tokens.columns:
        raise Declined("both 'label' and 'labels'")
    batch: Encoded = _pad(collator, tokens, target, name)
    if name not in tokens.columns:
        batch["labels"] = None
        return batch
    labels, left = tokens[name].stored, collator.tokenizer.padding_side == "left"
    box, fill = (_width(labels.longest(), collator, name),), _int64(collator.label_pad_token_id)
    batch["labels"] = labels.pad(target, torch.int64, (0,), None, box, fill, left)
    if shift := getattr(collator.model, "prepare_decoder_input_ids_from_labels", None):
        batch["decoder_input_ids"] = shift(labels=batch["labels"])
    return batch


def _for_token_classification(
    collator: "transformers.DataCollatorForTokenClassification",
    tokens: _Tokens,
    target: _core.Target,
) -> Encoded:
    name = "label" if "label" in tokens.columns else "labels"
    batch: Encoded = _pad(collator, tokens, target, name)
    if name in tokens.columns:
        labels, box = tokens[name].stored, batch["input_ids"].shape[1:]
        if labels.longest() > box[0]:
            raise Declined("more labels than tokens")
        fill, left = _int64(collator.label_pad_token_id), collator.tokenizer.padding_side == "left"
        batch[name] = labels.pad(target, torch.int64, (0,), None, box, fill, left)
    return batch


def _for_language_modeling(
    collator: "transformers.DataCollatorForLanguageModeling", tokens: _Tokens, target: _core.Target
) -> Encoded:
    if "offset_mapping" in tokens.columns:
        raise Declined("the samples have an offset_mapping")
    batch: Encoded = _pad(collator, tokens, target)
    batch.pop("special_tokens_mask", None)
    batch["labels"] = labels = _core.copy_array(batch["input_ids"], target)
    array = labels.numpy()
    np.putmask(array, array == collator.tokenizer.pad_token_id, _IGNORED)
    _core.allow_growth(labels)  # which the NumPy view has forbidden
    return batch


def _with_flattening(
    collator: "transformers.DataCollatorWithFlattening", tokens: _Tokens, target: _core.Target
) -> Encoded:
    ids = tokens["input_ids"].stored
    labels = tokens["labels"].stored if "labels" in tokens.columns else ids
    lengths, label_lengths = ids.lengths(0), labels.lengths(0)
    if np.count_nonzero(lengths) + np.count_nonzero(label_lengths) < 2 * len(lengths):
        raise Declined("an empty sample")
    batch: Encoded = {
        "input_ids": ids.concat(target, torch.int64, (0,), 0),
        "labels": labels.concat(target, torch.int64, (0,), 0),
    }
    _core.mark_segments(batch["labels"], label_lengths, collator.separator_id)
    if collator.return_position_ids:
        first = getattr(collator, "position_ids_start", 0)
        batch["position_ids"] = _core.segment_positions(lengths, first, target)
    if getattr(collator, "return_seq_idx", False):
        numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        batch["seq_idx"] = _core.copy_array(numbers, target)
    for tensor in batch.values():
        tensor.unsqueeze_(0)
    if getattr(collator, "return_flash_attn_kwargs", False):
        bounds = np.zeros(len(lengths) + 1, np.int32)
        bounds[1:] = lengths.cumsum()
        batch.update({f"cu_seq_lens_{side}": _core.copy_array(bounds, target) for side in "qk"})
        batch.update({f"max_length_{side}": ids.longest() for side in "qk"})
    return batch


def _by_default(_: object, tokens: _Tokens, target: _core.Target) -> Encoded:
    batch: Encoded = {}
    columns = tokens.columns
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
        listed = tokens["label_ids"].kind.form is not Form.TENSOR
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
    if isinstance(column, Selection):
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


_Native = Callable[[Any, _Tokens, _core.Target], Encoded]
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
# The functions of the library's module that its collators call.
_HELPERS = (
    "default_data_collator",
    "torch_default_data_collator",
    "pad_without_fast_tokenizer_warning",
)


def _native_for(collator: object) -> _Native | None:
    return _NATIVE.get(collator if isinstance(collator, types.FunctionType) else type(collator))


def _keeps_methods(owner: object, base: type, guards: Guards, *names: str) -> bool:
    """Returns whether neither the object nor its class has replaced one of those methods."""
    guards.attribute(owner, "__class__")
    keeps = guards.keeps_methods(type(owner), base, *names)
    return keeps and not any(guards.item(vars(owner), name) for name in names)


@stored_as("TransformersCollator")
class Collator(Replacement):
    """Stands in for one of the collators of `_BY_NAME`."""

    library = "transformers"

    def __init__(self, original: Callable[..., object]) -> None:
        super().__init__(original)
        check = FirstUseCheck("collating these value types", _agrees_with_library)
        state_of(self).update(check=check, native=_native_for(original))

    @staticmethod
    def check_original(original: object, guards: Guards) -> None:
        helpers = [guards.item(vars(data_collator), name) for name in _HELPERS]
        if any(each and defining_module(each) != data_collator.__name__ for each in helpers):
            raise Declined("a function of transformers has been patched")
        if isinstance(original, types.FunctionType):
            return
        keeps = _keeps_methods(original, type(original), guards, "__call__", "torch_call")
        if not keeps or _native_for(original) is None:
            raise Declined("one of its methods has been replaced")
        if guards.attribute(original, "mlm"):
            raise Declined("masking draws random numbers")
        if guards.attribute(original, "return_tensors", "pt") != "pt":
            raise Declined("it does not return tensors")
        tokenizer, base = guards.attribute(original, "tokenizer"), PreTrainedTokenizerBase
        methods = "pad", *libraries.TOKENIZER_PADDING
        if tokenizer is not None and not (
            isinstance(tokenizer, base) and _keeps_methods(tokenizer, base, guards, *methods)
        ):
            raise Declined("its tokenizer has its own way to pad")

    def _natively(self, samples: Samples, target: _core.Target) -> Encoded:
        state, tokens = state_of(self), _Tokens(samples)
        collator, native, check = state["original"], state["native"], state["check"]
        batch: Encoded = native(collator, tokens, target)
        for value in getattr(batch, "data", batch).values():  # These tell what the lists held.
            tokens.types.append(getattr(value, "dtype", None))
        key = tuple(tokens.types)
        if not (check.answers.get(key) or check.passes(key, collator, native, tokens.columns)):
            raise Declined(f"this version differs from ours on {_described(tokens.columns)}")
        return batch


def _value_type(value: object) -> tuple[object, ...]:
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)


def _value_types(column: list[object]) -> Hashable:
    """Returns the type of the first value, by which the library often goes, and those of all."""
    first = column[0]
    # Longer arrays are taken only if they all have one dtype and rank.
    type_of = _value_type if getattr(first, "ndim", None) == 0 else type
    return _value_type(first), frozenset(map(type_of, column))


def _described(columns: Columns) -> str:
    return ", ".join(f"{key!r} as {type_name(_first(column))}" for key, column in columns.items())


def _shortened(value: Any, length: int) -> object:
    is_vector = type(value) is list or getattr(value, "ndim", None) == 1
    return value[:length] if is_vector and len(value) > 1 else value


def _agrees_with_library(collator: Any, native: _Native, columns: Columns) -> bool:
    """Compares both ways on rows of the batch that show each of its value types.

    The rows are tried as they are, and cut to ragged lengths, since this batch may need no padding.
    """
    rows = {0, min(1, len(next(iter(columns.values()))) - 1)}
    for column in columns.values():
        if not isinstance(column, Selection):
            rows.update({_value_type(value): row for row, value in enumerate(column)}.values())
    real = [{key: column[row] for key, column in columns.items()} for row in sorted(rows)]
    ragged = [
        {key: _shortened(value, 1 + number % 2) for key, value in sample.items()}
        for number, sample in enumerate([*real, real[0]])
    ]

    if hasattr(getattr(collator, "model", None), "prepare_decoder_input_ids_from_labels"):
        collator = copy.copy(collator)  # The user's model must see nothing but the real batches.
        collator.model = types.SimpleNamespace(
            prepare_decoder_input_ids_from_labels=lambda labels: labels + 1
        )
    answers = []
    for samples in (real, ragged):
        with contextlib.suppress(Declined):
            ours = native(collator, _Tokens(samples), _core.Target(1))
            answers.append(same(ours, by_library(collator, samples)))
    if not answers:  # These rows tell nothing, as when their lists are empty.
        raise Declined("the first batch of its value types could not be checked")
    return all(answers)


def replacement_for(collator: Callable[..., object]) -> Replacement | None:
    return None if _native_for(collator) is None else Collator(collator)
