"""The private attributes of optional libraries."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

from . import attribute

_entries = operator.attrgetter("_tensordict")
_header = operator.attrgetter("_batch_size", "_device", "_td_dim_names")

# A MetaTensor's public properties run Python. Its adapter checks these against them.
meta_of = operator.attrgetter("_meta")
operations_of = operator.attrgetter("_applied_operations")


def is_from(value: object, module: str, name: str) -> bool:
    """Whether the value is of that class of an optional library, which this does not import."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def spatial_ranks(tensors: Sequence[Any]) -> list[int]:
    try:
        return list(map(operator.attrgetter("_spatial_ndim"), tensors))
    except AttributeError:  # one that an earlier MONAI stored
        return [tensor.spatial_ndim for tensor in tensors]


def tensordict_entries(tensordicts: Sequence[object]) -> list[dict[str, Any]] | None:
    """The dicts inside them. None unless they agree in batch size, device and names.

    Their public accessors take longer than copying a sample of 100 kB.
    """
    try:
        headers, entries = list(map(_header, tensordicts)), list(map(_entries, tensordicts))
    except AttributeError:
        return None
    if headers.count(headers[0]) < len(headers) or not isinstance(entries[0], dict):
        return None
    return entries if type(entries[0]) is dict else list(map(dict, entries))


def row_mapping(dataset: Any) -> Any:
    """A Hugging Face dataset's table of row numbers after ``shuffle`` or ``select``, or None."""
    return attribute(dataset, "_indices", "reading a Hugging Face dataset natively")


# The private methods through which a Hugging Face dataset gives rows, and a tokenizer pads.
HUGGING_FACE_INDEXING = ("_getitem",)
TOKENIZER_PADDING = "_pad", "_get_padding_truncation_strategies"
# The attributes that hold a Hugging Face dataset's table, its order and its format.
HUGGING_FACE_STATE = (
    *("_data", "_indices"),
    *("_format_type", "_format_kwargs", "_format_columns", "_output_all_columns"),
)
