"""A faster stand-in for a user's dataset, which passes for the original.

A proxy reads, writes and calls everything on the original, and adds only ``__getitems__``. Its
``__class__`` is the original's, so ``isinstance`` holds. But its real class does not derive from
that one, and no method ever gets it as ``self``: the user's class cannot notice it.
"""

import copy
import functools
from collections.abc import Callable, Sized
from typing import Any

from .. import _integrations
from .._collate.request import request_for
from .._compat import fetching, modes
from .._compat.eager import eager
from .._errors import Declined
from .._guards import Guards
from .._images import cache
from .._memory import fallbacks
from .._memory.stores import Store
from .._pickling import stored_as
from .._readers import leaves
from .._readers.indices import SampledIndices
from .._readers.leaves import HasReaders, LeafReaders
from .._readers.protocol import Reader
from .._user_code.reader import CodeReader
from .foreign_collate import ForeignCollates

# Python looks these up on the real class. A proxy has those that the original has.
_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_SPECIAL_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *("__neg__", "__pos__", "__invert__", "__lt__", "__le__", "__gt__", "__ge__", "__ne__"),
    *("__call__", "__enter__", "__exit__", "__next__", "__format__", "__fspath__"),
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__", "__reversed__"),
    *("__len__", "__bool__", "__eq__", "__hash__", "__repr__", "__str__"),
)


def find_reader(dataset: object, guards: Guards) -> Reader:
    """Returns the reader of any dataset that `optimize` knows, or raises `Declined`."""
    if isinstance(dataset, Proxy):  # which the user has since put inside another dataset
        dataset = dataset.__readers__.dataset
        guards.attribute(dataset, "__class__")
    try:
        return _integrations.reader_for(dataset, guards) or leaves.find_reader(dataset, guards)
    except leaves.UnknownDataset:
        return CodeReader(dataset, guards)


class Proxy(HasReaders):
    """Passes everything on to the dataset of its readers."""

    __slots__ = "__collates__", "__store__"
    __collates__: ForeignCollates
    __store__: Store | None  # its cache of decoded images

    @eager
    def __getitems__(self, indices: Any) -> Any:
        readers, receiver = self.__readers__, fetching.receiving_collate_fn(self)
        ours = request_for(*receiver)
        request = ours or self.__collates__.request_for(*receiver)
        dataset: Any = readers.dataset
        try:
            if not (isinstance(indices, Sized) and len(indices)):
                raise Declined("the indices are not a list")
            if (store := self.__store__) is None:
                batch = readers.read(indices, request)
            else:
                with cache.using(store):
                    batch = readers.read(indices, request)
            return batch if request is ours else self.__collates__.handed_over(batch, *receiver)
        except Declined as cause:
            watched = request is None and modes.torch_is_watching()
            detail = f"{type(dataset).__name__}: {modes.WATCHED if watched else cause}"
            fallbacks.count("batch not built in place", detail)
        if type(indices) is SampledIndices:
            indices = indices.tolist()
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__readers__.dataset)

    def __getattr__(self, name: str) -> Any:
        dataset = self.__readers__.dataset
        value = getattr(dataset, name)
        if callable(value) and name in _integrations.copying_methods(dataset):
            return functools.partial(_call_for_a_proxy, value, self.__store__)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__readers__.dataset, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__readers__.dataset, name)

    def __dir__(self) -> list[str]:
        return dir(self.__readers__.dataset)

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., object], tuple[object, ...]]:
        return proxy_of, (self.__readers__.dataset, None, self.__store__)

    def __copy__(self) -> object:
        return proxy_of(copy.copy(self.__readers__.dataset), None, self.__store__)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return proxy_of(copy.deepcopy(self.__readers__.dataset, memo), None, self.__store__)


def _call_for_a_proxy(
    method: Callable[..., object], store: Store | None, /, *arguments: object, **options: object
) -> object:
    return proxy_of(method(*arguments, **options), None, store)


def _passing_on(name: str) -> Callable[..., object]:
    def method(self: Proxy, *arguments: object, **options: object) -> object:
        return getattr(self.__readers__.dataset, name)(*arguments, **options)

    return method


class _ProxyType(type):
    """Makes ``type(proxy)`` build objects of the original's class, and show its attributes."""

    __original__: type

    def __call__(cls, *arguments: object, **options: object) -> object:
        return cls.__original__(*arguments, **options)

    def __getattr__(cls, name: str) -> object:
        return getattr(vars(cls)["__original__"], name)


@functools.lru_cache(64)
def _proxy_class(kind: type, special_methods: tuple[str, ...]) -> type:
    members: dict[str, object] = {  # A class sets one to None in order to forbid it.
        name: None if getattr(kind, name) is None else _passing_on(name) for name in special_methods
    }
    members["__dict__"] = property(lambda self: vars(self.__readers__.dataset))
    members |= {"__slots__": (), "__original__": kind, "__doc__": kind.__doc__}
    return _ProxyType(kind.__name__, (Proxy,), members)


@stored_as("optimized_dataset")
def proxy_of(
    dataset: object, readers: LeafReaders | None = None, store: Store | None = None
) -> Any:
    """Returns a proxy of the dataset. `readers` are those that a plan has found for it already."""
    kind: type = type(dataset)
    special = (name for name in _SPECIAL_METHODS if _defines(kind, name))
    proxy: object = object.__new__(_proxy_class(kind, tuple(special)))
    object.__setattr__(proxy, "__readers__", readers or LeafReaders(dataset, find_reader))
    object.__setattr__(proxy, "__collates__", ForeignCollates())
    object.__setattr__(proxy, "__store__", store)
    return proxy


def _defines(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__[:-1])
