"""What an in-place dataset hands to the collate function.

Torch passes on whatever ``__getitems__`` returns, and any collate function may get it. So it is a
list, of *hollow* samples: each array that is already in its batch has been replaced by that batch's
`Slot`. Our collate functions walk the hollow samples and take each slot's batch. To anyone else who
looks inside, the list first turns into the real samples, with views of their rows as the arrays.

Samples and a batch that has been handed out must not share memory. So a look after that gets copies
of the rows or, where the batch has been written to since, arrays that are loaded again.
"""

import collections
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree

# Where the slots are in a sample: a slot, or a dict from the container's keys to such trees.
Tree = Any

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class Slot:
    """One field of every sample. `kind` is the type that it has in a sample."""

    def __init__(self, batch: torch.Tensor, kind: type) -> None:
        self.batch = batch
        self.kind = kind
        self.is_number = not issubclass(kind, (torch.Tensor, np.ndarray))
        self._views: dict[int, Any] = {}
        self._version = 0

    def view(self, row: int) -> Any:
        """Writable, and the same object each time: a tensor for a tensor, or else an ndarray."""
        if (view := self._views.get(row)) is None:
            is_tensor = self.kind is torch.Tensor
            view = self._views[row] = self.batch[row] if is_tensor else self._array[row, ...]
        return view

    @functools.cached_property
    def _array(self) -> Any:
        return self.batch.numpy()

    def item(self, row: int) -> Any:
        """As it was in the sample."""
        return self.kind(self._array[row]) if self.is_number else self.view(row)

    def copy_of_item(self, row: int) -> Any:
        item = self.item(row)
        return item.clone() if self.kind is torch.Tensor else copy.copy(item)

    @property
    def untouched(self) -> bool:
        """Whether torch is sure not to have written to the batch. Loading does not count."""
        return not self.batch.is_inference() and self.batch._version == self._version

    def note_version(self) -> None:
        self._version = 0 if self.batch.is_inference() else self.batch._version


def can_edit(container: Any) -> bool:
    """Whether `edited` makes a faithful copy that shares no state with the original."""
    kind = type(container)
    if kind in (list, tuple, *_DICTS):
        return True
    if isinstance(container, collections.UserDict):
        # Hugging Face's BatchEncoding and BatchFeature add only other ways to index.
        owners = (getattr(kind, name).__module__ for name in ("__getitem__", "__setitem__"))
        return all(owner.partition(".")[0] in ("collections", "transformers") for owner in owners)
    if isinstance(container, tuple):
        return hasattr(container, "_fields") and not getattr(container, "__dict__", None)
    if isinstance(container, (Mapping, Sequence, type)):
        return False
    return dataclasses.is_dataclass(container)


def getter(container: Any) -> Callable[[Any, Any], Any]:
    """How to read the container by the keys of `containers.keys_of`."""
    return operator.getitem if isinstance(container, (tuple, list, dict, Mapping)) else getattr


def edited(container: Any, changes: dict[Any, Any]) -> Any:
    """A shallow copy with other values at some keys."""
    kind = type(container)
    if kind is dict:
        return container | changes
    if isinstance(container, (tuple, list)):
        values = list(container)
        for position, value in changes.items():
            values[position] = value
        return values if kind is list else tuple.__new__(kind, values)
    result = copy.copy(container)
    for key, value in changes.items():
        if isinstance(container, Mapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def restore(hollow: Any, tree: Tree, row: int, pick: Callable[[Slot, int], Any] = Slot.item) -> Any:
    """The sample of that row. Every slot of the tree must be in `hollow`."""
    if type(tree) is Slot:
        return pick(tree, row)
    get = getter(hollow)
    return edited(
        hollow, {key: restore(get(hollow, key), sub, row, pick) for key, sub in tree.items()}
    )


def slots_of(tree: Tree) -> list[Slot]:
    return [tree] if type(tree) is Slot else [s for sub in tree.values() for s in slots_of(sub)]


def _apart(hollow: Any, tree: Tree, row: int, reloaded: Any) -> Any:
    """As `restore`, sharing no memory with the batch."""
    if type(tree) is Slot:
        return tree.copy_of_item(row) if tree.untouched else reloaded
    get = getter(hollow)
    changes = {
        key: _apart(get(hollow, key), sub, row, None if reloaded is None else get(reloaded, key))
        for key, sub in tree.items()
    }
    return edited(hollow, changes)


class Hollow(NamedTuple):
    distinct: list[Any]  # a sample for each row, or one for all if it has nothing but slots
    tree: Tree
    rows: int

    @property
    def samples(self) -> list[Any]:
        return self.distinct * (self.rows // len(self.distinct))

    def restored(self) -> list[Any]:
        return [restore(sample, self.tree, row) for row, sample in enumerate(self.samples)]


class _Unread:
    def __repr__(self) -> str:
        return "<a fastcollate sample that was read around its list; call list() on the list first>"


class Prefilled(list[Any]):
    """The samples of a batch that has been built already. `reload` gives them all anew."""

    __slots__ = ("_claimed", "_hollow", "_opened", "_reload")

    def __new__(cls, hollow: Any = (), reload: object = None) -> Any:
        return super().__new__(cls) if reload else list(hollow)  # for type(samples)(...)

    def __init__(self, hollow: Hollow, reload: Callable[[], list[Any]]) -> None:
        # torch.stack and its kin read a list's memory directly, and take only bare arrays.
        if type(hollow.tree) is Slot:
            super().__init__(map(hollow.tree.item, range(hollow.rows)))
        else:
            super().__init__([_Unread()] * hollow.rows)
        self._hollow, self._reload = hollow, reload
        self._opened = self._claimed = False

    def open(self) -> None:
        """Turns into the real samples."""
        if self._opened:
            return
        rows, tree = enumerate(self._hollow.samples), self._hollow.tree
        if self._claimed:
            untouched = all(slot.untouched for slot in slots_of(tree))
            again = [None] * len(self) if untouched else self._reload()
            samples = [_apart(sample, tree, row, again[row]) for row, sample in rows]
        else:
            samples = self._hollow.restored()
        list.__setitem__(self, slice(None), samples)
        self._opened = True

    def claim(self) -> Hollow | None:
        """The hollow samples, unless anyone has had the chance to change the real ones.

        Only the first caller gets them: two batches must not share their memory.
        """
        if self._opened or self._claimed:
            return None
        self._claimed = True
        for slot in slots_of(self._hollow.tree):
            slot.note_version()
        return self._hollow

    def __radd__(self, other: Any) -> Any:
        return other + list(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


def _opening(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def opened(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if type(argument) is Prefilled:
                argument.open()
        return method(*arguments, **options)

    return opened


# Wraps every method of a list that reads or changes its items.
_BLIND = {"__new__", "__init__", "__len__", "__sizeof__", "__getattribute__", "__class_getitem__"}
for _name, _method in vars(list).items():
    if callable(_method) and _name not in _BLIND:
        setattr(Prefilled, _name, _opening(_method))

_pytree.register_pytree_node(  # which goes by exact types, and would take this one for a leaf
    Prefilled,
    lambda samples: (list(samples), None),
    lambda samples, _: list(samples),
    flatten_with_keys_fn=lambda samples: (
        [(_pytree.SequenceKey(row), sample) for row, sample in enumerate(samples)],
        None,
    ),
)
