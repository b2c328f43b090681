"""Rewrites the Arrow types that no tensor has, decimals and run-end encoding, as plain ones."""

from collections.abc import Callable, Hashable

import pyarrow as pa
from pyarrow import types

from .._errors import RangeError


def decode(name: Hashable, column: pa.ChunkedArray, converts_decimals: bool) -> pa.ChunkedArray:
    """Returns the column with the same logical values. Any other column is returned as it is.

    A decimal becomes the nearest float64, or an int64 if it has no digits after the point.
    """
    if types.is_run_end_encoded(column.type):
        column = expand_runs(column)
    plain = _with_decimals_as(column.type, lambda kind: pa.float64() if kind.scale else pa.int64())
    if not converts_decimals or plain == column.type:
        return column
    # Arrow's direct cast can miss the nearest float: it makes 2.6750000000000003 of 2.675.
    text = _with_decimals_as(column.type, lambda kind: pa.large_string() if kind.scale else kind)
    try:
        return column.cast(text).cast(plain)
    except pa.ArrowInvalid:
        raise RangeError(f"column {name!r}: it has a decimal that int64 cannot hold") from None


def expand_runs(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Returns a run-end-encoded column with a value for each row."""
    from pyarrow import compute  # importing it takes a while

    return compute.run_end_decode(column)


def _with_decimals_as(
    kind: pa.DataType, replace: Callable[[pa.DataType], pa.DataType]
) -> pa.DataType:
    """Returns the Arrow type with each decimal in it replaced, at any depth."""

    def inside(field: pa.Field) -> pa.Field:
        return field.with_type(_with_decimals_as(field.type, replace))

    if types.is_decimal(kind):
        return replace(kind)
    if types.is_dictionary(kind) and types.is_decimal(kind.value_type):
        return replace(kind.value_type)
    if types.is_struct(kind):
        return pa.struct(map(inside, kind))
    if types.is_fixed_size_list(kind):
        return pa.list_(inside(kind.value_field), kind.list_size)
    if types.is_list(kind):
        return pa.list_(inside(kind.value_field))
    return pa.large_list(inside(kind.value_field)) if types.is_large_list(kind) else kind
