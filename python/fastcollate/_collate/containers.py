"""Takes a column of containers apart, and says why where they do not match."""

import numbers
import operator
import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _core, _tree
from .._batch.columns import Column
from .._batch.skeleton import IN_COLUMN
from .._errors import MismatchError, MissingKeyError, NestingError
from .field import Field, type_name


def split(column: Column, field: Field) -> dict[object, Column]:
    """For each key of the first item, a column of what every item has there."""
    first = column[0]
    if any(first is outer for outer, _ in field.trail):
        raise NestingError(f"{field.at(0)}: the sample contains itself.")
    if len(field.trail) >= _core.MAX_DEPTH:
        raise NestingError(f"{field.at(0)}: nested more than {_core.MAX_DEPTH} levels deep.")
    keys = _tree.keys(first)
    if isinstance(keys, range):
        _check_lengths(column, field)
        return dict(enumerate(zip(*column, strict=True)))
    get = operator.getitem if isinstance(first, Mapping) else getattr
    try:
        columns: dict[Any, Column] = {key: [get(item, key) for item in column] for key in keys}
    except (LookupError, TypeError, AttributeError):
        _check_keys(column, field, keys, get)
        raise
    if isinstance(first, Mapping):
        _warn_of_extra_keys(column, field)
    return columns


def _warn_of_extra_keys(column: Column, field: Field) -> None:
    """Torch drops them too, so programs may rely on that."""
    first = column[0]
    count = len(first)
    for item in column:
        if isinstance(item, (dict, Mapping)) and len(item) > count:
            extra = reprlib.repr([key for key in item if key not in first])
            where = f" of field {field.name}" if field.trail else ""
            warnings.warn(
                f"fastcollate: the keys {extra}{where} are left out of the batch, because its "
                "first sample lacks them. Give every sample the same keys.",
                stacklevel=1,
            )
            return


def _check_lengths(column: Column, field: Field) -> None:
    expected = len(column[0])
    for row, item in enumerate(column):
        try:
            length = len(item)
        except TypeError:
            raise field.unsupported(column, row) from None
        if length != expected:
            raise MismatchError(
                f"{field.at(row)}: expected length {expected} as in {field.sample(0)}, "
                f"got {length}.\n{_advice_on_lengths(column[0] if expected else item, field)}"
            )


def _advice_on_lengths(example: Any, field: Field) -> str:
    inner = next(iter(example))
    for _ in range(_core.MAX_DEPTH):
        if isinstance(inner, (list, tuple)) and inner:
            inner = inner[0]
    keep = f"To get the items as they are, use {field.with_rule('Keep()')}."
    if isinstance(inner, (numbers.Real, list, tuple)) or getattr(inner, "ndim", None) == 0:
        return f"To pad a list of numbers, use {field.with_rule('Pad()')}. {keep}"
    if hasattr(inner, "ndim") or inner is IN_COLUMN:
        return f"To pad a list of arrays, join them into one in the dataset. {keep}"
    return f"A list of {type_name(inner)} cannot be padded. {keep}"


def _check_keys(
    column: Column, field: Field, keys: Sequence[object], get: Callable[[Any, Any], object]
) -> None:
    for row, item in enumerate(column):
        for key in keys:
            try:
                get(item, key)
            except KeyError:
                raise MissingKeyError(
                    f"{field.at(row)}: expected the key {key!r} as in {field.sample(0)}, "
                    f"got the keys {reprlib.repr(list(item))}."
                ) from None
            except (IndexError, TypeError, AttributeError):
                raise field.unsupported(column, row) from None
