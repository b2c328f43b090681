"""``TensorDict``. A batch is what ``torch.stack`` makes of them."""

from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection

from .._batch.columns import Column
from .._collate.adapters import RecordAdapter
from .._compat.libraries import tensordict_entries
from .._trust import FirstUseCheck, by_library


def _is_sparse_or_nested(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided)


class _Adapter(RecordAdapter):
    library = "tensordict"

    def entries(self, column: Column, *, ragged: bool = False) -> list[dict[str, Any]] | None:
        if set(map(type, column)) != {TensorDict} or not _CHECK.passes(None):
            return None
        entries = tensordict_entries(column)
        if entries is None or not all(each.keys() == entries[0].keys() for each in entries):
            return [dict(each.items()) for each in column] if ragged else None
        return (
            entries if ragged or not any(map(_is_sparse_or_nested, entries[0].values())) else None
        )

    def wrap(self, entries: dict[str, Any], column: Column) -> Any:
        """A rule may have changed the leading dimensions, or have made what is not a tensor."""
        first = column[0]
        if not all(
            isinstance(x, torch.Tensor) or is_tensor_collection(x) for x in entries.values()
        ):
            return entries
        size = [len(column), *first.batch_size]
        for key, value in entries.items():
            if size and list(value.shape[: len(size)]) != size and key == next(iter(entries)):
                size = list(value.shape[: max(0, first.ndim + value.ndim - first.get(key).ndim)])
            while list(value.shape[: len(size)]) != size:
                size.pop()
        names = [None, *first.names][: len(size)] if any(first.names) else None
        return TensorDict(entries, batch_size=size, device=first.device, names=names or None)

    def collate_in_library(self, column: Column) -> Any:
        return torch.stack(list(column))


_ADAPTER = _Adapter()


def _agrees_with_library() -> bool:
    samples = [by_library(TensorDict, {"x": torch.full((2,), i)}, [2], names=["n"]) for i in (1, 2)]
    if (entries := tensordict_entries(samples)) is None:
        return False
    ours = _ADAPTER.wrap({"x": torch.stack([each["x"] for each in entries])}, samples)
    theirs = by_library(_ADAPTER.collate_in_library, samples)
    same_header = (repr(ours), ours.names) == (repr(theirs), theirs.names)
    return same_header and torch.equal(ours["x"], theirs["x"])


_CHECK = FirstUseCheck("stacking TensorDicts", _agrees_with_library, subclasses=True)


def adapter_for(kind: type) -> RecordAdapter | None:
    return _ADAPTER if is_tensor_collection(kind) else None
