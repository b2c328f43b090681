"""A faster stand-in for a dataset of another library, that passes for the original.

A twin's class is a subclass of the original's, and it shares the original's attributes. So
``isinstance``, every method and later changes to either one work as before. It adds only
``__getitems__``, and the original itself is not changed.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._collate.receiver import receiver_for
from .._compat import fetching
from .._eager import untraced
from .._memory import fallbacks
from . import indices as index_tools
from . import loading
from .selecting import select
from .wrappers import Selector

# Gives a dataset's selector, if it has one. It must be a module's function, so that it pickles.
FindSelector = Callable[[Any], Selector | None]


class _Selectors:
    """Those of the datasets inside a twin, each made when it is first needed."""

    def __init__(self, original: Any, find: FindSelector) -> None:
        self.original, self.find = original, find
        self._made: dict[int, tuple[object, Selector | None]] = {}

    def of(self, dataset: object) -> Selector | None:
        if id(dataset) not in self._made:
            self._made[id(dataset)] = dataset, self.find(dataset)
        return self._made[id(dataset)][1]


def _getitems(self: Any, indices: Any) -> Any:
    if is_dynamo_compiling():
        return untraced(_getitems)(self, indices)
    selectors: _Selectors = self._fastcollate_selectors
    original = selectors.original
    if not receiver_for(*fetching.receiving_collate_fn(self)):
        fallbacks.count("batch not built in place", "collate_fn is not the optimized one itself")
    elif isinstance(indices, list) or index_tools.is_array(indices):
        skeleton = select(original, indices, selectors.of) if len(indices) else None
        if skeleton is not None:
            return skeleton
    if isinstance(indices, index_tools.SampledIndices):
        indices = indices.tolist()
    if loading.loads_whole_batches(original):
        return original.__getitems__(indices)
    return [original[index] for index in indices]


def _reduce(self: Any, _: int) -> tuple[Any, ...]:
    return twin_of, (self._fastcollate_selectors.original, self._fastcollate_selectors.find)


def _copy(self: Any) -> Any:
    selectors = self._fastcollate_selectors
    return twin_of(copy.copy(selectors.original), selectors.find)


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    selectors = self._fastcollate_selectors
    return twin_of(copy.deepcopy(selectors.original, memo), selectors.find)


@functools.cache
def _twin_class(base: type) -> type:
    members = {
        "__slots__": ("_fastcollate_selectors",),
        "__module__": __name__,
        "__getitems__": _getitems,
        "__reduce_ex__": _reduce,
        "__copy__": _copy,
        "__deepcopy__": _deepcopy,
        "__del__": lambda _: None,  # the attributes are the original's to clean up
        "__new__": lambda _, *arguments, **options: base(*arguments, **options),
    }
    made: type = type(base)(base.__name__, (base,), members)
    return made


def twin_of(dataset: object, find: FindSelector) -> Any:
    base: type = type(dataset)
    twin: object = object.__new__(_twin_class(base))
    object.__setattr__(twin, "__dict__", vars(dataset))
    object.__setattr__(twin, "_fastcollate_selectors", _Selectors(dataset, find))
    return twin


def is_twin(dataset: object) -> bool:
    return getattr(type(dataset), "__getitems__", None) is _getitems
