"""Python's own functions, on constants and on each sample's values."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..._errors import Declined
from . import frames, objects
from .indexing import CONTAINER_TYPES
from .numbers import each_of, for_each
from .values import (
    ARRAY_TYPES,
    MADE_TYPES,
    NUMPY_DTYPES,
    PLAIN_TYPES,
    MadeDict,
    MadeList,
    MadeTuple,
    Objects,
    Rows,
    attempt,
    is_plain,
    is_varying,
    require,
)

_MOST_ITEMS = 512
_SEQUENCE_TYPES = frozenset({list, tuple, MadeList, MadeTuple, range, torch.Size})
_SIZED_TYPES = CONTAINER_TYPES | ARRAY_TYPES | frozenset(MADE_TYPES)


class Items:
    """What an iterator or a dict's view would yield. It can be looped over once."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items: Iterable[Any] | None = items


def loop_over(value: Any) -> Iterator[Any]:
    """Yields what a loop over the value gets, which must be as many items for each sample."""
    items: Any
    if type(value) is Items:
        items, value.items = value.items, None
        require(items is not None)
    elif type(value) is Objects:
        sequences = list(each_of(value, frozenset({list, tuple})))
        require(len(set(map(len, sequences))) == 1 and len(sequences[0]) <= _MOST_ITEMS)
        items = [Objects(list(column)) for column in zip(*sequences, strict=True)]
    else:
        is_known = type(value) in _SEQUENCE_TYPES or type(value) is MadeDict
        items = value if is_known else objects.entries_of(value)
        require(items is not None)
    # The container's own iterator sees what the loop's body does to it.
    iterator = iter(items)
    for _ in range(_MOST_ITEMS):
        if (item := attempt(next, iterator, objects.ABSENT)) is objects.ABSENT:
            return
        yield item
    raise Declined("it loops over too many items")


def items_of(value: Any) -> list[Any]:
    return list(loop_over(value))


def truth(value: Any) -> bool:
    """Returns what ``if value`` finds."""
    kind = type(value)
    if kind in PLAIN_TYPES or kind in CONTAINER_TYPES or kind in MADE_TYPES:
        return bool(value)
    if is_varying(value):
        raise Declined("it branches on a value that differs between samples")
    if kind is Items or hasattr(kind, "__bool__") or hasattr(kind, "__len__"):
        raise Declined(f"it branches on a {kind.__name__}")
    return True


def type_of(value: Any) -> type:
    """Returns the type that the value has in every sample."""
    kind = type(value)
    if kind is Objects:
        kinds = set(map(type, value.values))
        require(len(kinds) == 1)
        return kinds.pop()
    if kind is not Rows:
        require(kind in MADE_TYPES or kind.__module__.rpartition(".")[0] != __package__)
        return MADE_TYPES.get(kind, kind)
    if value.kind in ("ndarray", "tensor"):
        return np.ndarray if value.kind == "ndarray" else torch.Tensor
    scalar = NUMPY_DTYPES[value.dtype].type
    return type(scalar().item() if value.kind == "number" else scalar())


def is_instance(value: Any, classes: Any, /) -> bool:
    listed = tuple(classes) if type(classes) in (tuple, MadeTuple) else (classes,)
    require(all(type(each) is type or each is torch.Tensor for each in listed))
    kind = type_of(value)
    require(np.memmap not in listed)
    require(objects.class_attribute(kind, "__class__") is vars(object)["__class__"])
    return issubclass(kind, listed)


def is_tensor(value: Any, /) -> bool:
    return is_instance(value, torch.Tensor)


def is_same(left: Any, right: Any, /) -> bool:
    require(right is None or type(right) is bool)
    if type(left) is Objects:
        answers = {each is right for each in left.values}
        require(len(answers) == 1)
        return answers.pop()
    require(right is None or not is_varying(left))
    return left is right


def contains(key: Any, container: Any, /) -> bool:
    require(type(key) in PLAIN_TYPES)
    if type(container) is MadeDict or objects.entries_of(container) is not None:
        return key in container
    require(is_plain(container))
    return attempt(lambda: key in container)


def length(value: Any, /) -> Any:
    if type(value) is Rows:
        require(value.shape)
        return value.shape[0]
    if type(value) is Objects:
        return Objects(attempt(list, map(len, each_of(value, _SIZED_TYPES))))
    is_table = frames.is_pandas(value, "DataFrame", "Series")
    require(type(value) in _SIZED_TYPES or is_table or objects.h5py_class(value) == "Dataset")
    return attempt(len, value)


def size(value: Any, dim: Any = None, /) -> Any:
    shape = torch.Size(value.shape)
    require(dim is None or type(dim) is int)
    return shape if dim is None else attempt(shape.__getitem__, dim)


def make_tuple(items: Any, /) -> MadeTuple:
    return MadeTuple(items_of(items))


def make_list(items: Any, /) -> MadeList:
    return MadeList(items_of(items))


def make_dict(**entries: Any) -> MadeDict:
    return MadeDict(entries)


def zipped(*sequences: Any) -> Items:
    return Items(map(MadeTuple, zip(*map(loop_over, sequences), strict=False)))


def enumerated(sequence: Any, /) -> Items:
    return Items(map(MadeTuple, enumerate(loop_over(sequence))))


def dict_view(name: str, entries: Any, /) -> Items:
    view = getattr(entries, name)()
    return Items(map(MadeTuple, view) if name == "items" else view)


def dict_get(entries: Any, key: Any, default: Any = None, /) -> Any:
    require(type(key) in PLAIN_TYPES)
    return entries.get(key, default)


def append(items: MadeList, item: Any, /) -> None:
    items.append(item)


def pure(function: Callable[..., Any], /, *arguments: Any) -> Any:
    """Calls a function that only computes with strings and numbers."""
    require(arguments)
    return for_each(function, *arguments)


def join_paths(*parts: Any) -> Any:
    """Does what ``os.path.join`` does. Most of that call's time is saved for a folder and names."""
    if len(parts) == 2 and type(parts[0]) is str and type(parts[1]) is Objects and os.sep == "/":
        names = parts[1].values
        if set(map(type, names)) == {str} and "\0/" not in "\0" + "\0".join(names):
            return Objects(list(map(os.path.join(parts[0], "").__add__, names)))
    return pure(os.path.join, *parts)


def string_method(name: str, text: Any, /, *arguments: Any) -> Any:
    return for_each(getattr(str, name), text, *arguments)
