"""Lets other libraries' sample types take the native copy. `_integrations` has the adapters."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from .._batch.columns import Column, NativeColumn
from .._compat import modes
from .._compat.collation import Handler


class Adapter(abc.ABC):
    library: str  # a handler that this package has registered does what the adapter does

    def collate_natively(self, column: Column, target: _core.Target) -> object:
        """For a type that is batched as a whole, and that no rule reaches into. Or None."""
        return None

    @abc.abstractmethod
    def collate_in_library(self, column: Column) -> object:
        """For a column that the adapter does not take."""


class TensorAdapter(Adapter):
    """For a tensor subclass whose bytes are its values."""

    @abc.abstractmethod
    def takes(self, column: Column) -> bool: ...

    @abc.abstractmethod
    def wrap(
        self, data: torch.Tensor, column: Column, collate: Callable[[Column], Any], stacked: bool
    ) -> torch.Tensor:
        """`data` with the column's type and metadata. `stacked`: it has a row for each sample."""


class RecordAdapter(Adapter):
    """For a container with a batch type of its own."""

    @abc.abstractmethod
    def entries(self, column: Column, *, ragged: bool = False) -> list[dict[str, Any]] | None:
        """A dict for each sample, or None. `ragged`: even if the library would not stack them."""

    @abc.abstractmethod
    def wrap(self, entries: dict[str, Any], column: Column) -> Any: ...


finders: list[Callable[[type], Adapter | None]] = []


@functools.lru_cache(256)
def _for_type(kind: type) -> Adapter | None:
    return next((adapter for find in finders if (adapter := find(kind))), None)


def adapter_for(item: object, handler: Handler | None = None) -> Adapter | None:
    """None also if the user has registered a `handler` of their own for the item."""
    kind: type = type(item)
    adapter = _for_type(kind)
    if adapter is None or handler is None:
        return adapter
    library = str(getattr(handler, "__module__", "")).partition(".")[0]
    return adapter if library == adapter.library else None


class SubclassColumn(NativeColumn):
    """Tensors that a `TensorAdapter` takes, seen as plain ones."""

    def __init__(self, column: Column) -> None:
        self._items = tuple(column)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: Any) -> Any:
        return self._items[row].as_subclass(torch.Tensor)

    def sources(self) -> _core.Sources | None:
        if not modes.subclasses_disabled:
            return None
        with modes.subclasses_disabled():
            return _core.read_sources(self._items, subclasses=True)

    def stacked(self, target: _core.Target) -> torch.Tensor | None:
        if not modes.subclasses_disabled:
            return None
        with modes.subclasses_disabled():
            return _core.stack_subclasses(self._items, target)
