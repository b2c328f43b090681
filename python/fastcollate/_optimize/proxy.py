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

from .._collate.request import BatchRequest, request_for
from .._compat import fetching
from .._eager import untraced
from .._memory import fallbacks
from .._readers import indices as index_tools
from .._readers import samples as loading
from .._readers.columns import select
from .._readers.images import load_images

# Gives a dataset's `Selector` or `ImageReader`. It must be a module's function, so that it pickles.
Find = Callable[[Any], Any]


class _Source:
    """A twin's original, and what `find` has given for the datasets inside it."""

    def __init__(self, original: Any, find: Find, has_images: bool) -> None:
        self.original, self.find, self.has_images = original, find, has_images
        self._found: dict[int, tuple[object, Any]] = {}

    def _of(self, dataset: object) -> Any:
        if id(dataset) not in self._found:
            self._found[id(dataset)] = dataset, self.find(dataset)
        return self._found[id(dataset)][1]

    def load(self, indices: Any, request: BatchRequest | None) -> Any:
        """None if the original must."""
        if not ((isinstance(indices, list) or index_tools.is_array(indices)) and len(indices)):
            return None
        if self.has_images:
            return load_images(self.original, indices, self._of, request)
        if request is None:
            fallbacks.count(
                "batch not built in place", "collate_fn is not the optimized one itself"
            )
            return None
        return select(self.original, indices, self._of)


def _getitems(self: Any, indices: Any) -> Any:
    if is_dynamo_compiling():
        return untraced(_getitems)(self, indices)
    source: _Source = self._fastcollate_source
    samples = source.load(indices, request_for(*fetching.receiving_collate_fn(self)))
    if samples is not None:
        return samples
    if isinstance(indices, index_tools.SampledIndices):
        indices = indices.tolist()
    if loading.loads_whole_batches(source.original):
        return source.original.__getitems__(indices)
    return [source.original[index] for index in indices]


def _reduce(self: Any, _: int) -> tuple[Any, ...]:
    source = self._fastcollate_source
    return twin_of, (source.original, source.find, source.has_images)


def _copy(self: Any) -> Any:
    original, *rest = _reduce(self, 0)[1]
    return twin_of(copy.copy(original), *rest)


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    original, *rest = _reduce(self, 0)[1]
    return twin_of(copy.deepcopy(original, memo), *rest)


@functools.cache
def _twin_class(base: type) -> type:
    members = {
        "__slots__": ("_fastcollate_source",),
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


def twin_of(dataset: object, find: Find, has_images: bool = False) -> Any:
    base: type = type(dataset)
    twin: object = object.__new__(_twin_class(base))
    object.__setattr__(twin, "__dict__", vars(dataset))
    object.__setattr__(twin, "_fastcollate_source", _Source(dataset, find, has_images))
    return twin


def is_twin(dataset: object) -> bool:
    return getattr(type(dataset), "__getitems__", None) is _getitems
