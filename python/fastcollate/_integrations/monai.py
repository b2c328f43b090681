"""``MetaTensor``. A batch has each sample's metadata, as from MONAI's ``list_data_collate``."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from monai.data import MetaTensor, get_track_meta
from monai.data.utils import collate_meta_tensor
from monai.utils import TraceKeys
from torch.utils.data import default_collate

from .._batch.columns import Column
from .._collate.adapters import TensorAdapter
from .._compat import modes
from .._compat.libraries import meta_of, operations_of, spatial_ranks
from .._errors import CollateError


def _collate_metadata(metas: list[dict[Any, Any]], collate: Callable[[Column], Any]) -> Any:
    """No rule reaches metadata, so an entry that cannot be batched is left as a list."""
    with contextlib.suppress(CollateError):
        return collate(metas)
    batch = {key: [meta[key] for meta in metas] for key in metas[0]}
    for key, values in batch.items():
        with contextlib.suppress(CollateError):
            batch[key] = collate([{key: value} for value in values])[key]
    return batch


class _Adapter(TensorAdapter):
    library = "monai"

    def takes(self, column: Column) -> bool:
        if not (get_track_meta() and _agrees_with_library()):
            return False
        return set(map(type, column)) == {type(column[0])} and all(map(meta_of, column))

    def wrap(
        self, data: torch.Tensor, column: Column, collate: Callable[[Column], Any], stacked: bool
    ) -> torch.Tensor:
        first, rank, none = column[0], data.ndim - stacked, TraceKeys.NONE
        metas = list(map(meta_of, column))
        if len(set(map(tuple, metas))) > 1:
            shared = [key for key in metas[0] if all(key in meta for meta in metas)]
            metas = [{key: meta[key] for key in shared} for meta in metas]
        batch: Any = data.as_subclass(type(first))
        vars(batch).update(vars(first))
        for name, value in vars(first).items():
            if isinstance(value, (list, dict)):
                vars(batch)[name] = copy.copy(value)
        batch.meta = _collate_metadata(metas, collate)
        batch.applied_operations = [each or none for each in map(operations_of, column)]
        batch.is_batch = stacked  # with which MONAI splits the metadata along the first dimension
        if hasattr(first, "spatial_ndim"):
            batch.spatial_ndim = min(max(rank, 1), *spatial_ranks(column))
        return batch  # type: ignore[no-any-return]

    def collate_in_library(self, column: Column) -> Any:
        return collate_meta_tensor(list(column))


_ADAPTER = _Adapter()


@functools.cache
def _agrees_with_library() -> bool:
    def described(batch: Any) -> str:
        attributes = {name: value for name, value in vars(batch).items() if value is not batch.meta}
        return repr([type(batch), sorted(batch.meta.items()), sorted(attributes.items())])

    with modes.unwatched():
        data = torch.zeros(2, 1, 2, device="cpu")
    try:
        samples = [
            MetaTensor(data[0], meta={"name": "a", "only here": 1}, applied_operations=[{"id": 1}]),
            MetaTensor(data[1], meta={"name": "b"}),
        ]
        ours = _ADAPTER.wrap(data, samples, lambda metas: default_collate(list(metas)), True)
        return described(ours) == described(_ADAPTER.collate_in_library(samples))
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False


def adapter_for(kind: Any) -> TensorAdapter | None:
    if not issubclass(kind, MetaTensor):
        return None
    unchanged = kind.__torch_function__.__func__ is MetaTensor.__torch_function__.__func__
    return _ADAPTER if unchanged else None
