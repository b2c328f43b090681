"""``MetaTensor`` and ``list_data_collate``. A batch has each sample's metadata."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.data import MetaTensor, get_track_meta
from monai.data.utils import collate_meta_tensor, list_data_collate
from monai.utils import TraceKeys
from torch.utils.data import default_collate

from .. import _core
from .._batch.columns import Column
from .._batch.skeleton import BatchSkeleton, as_samples
from .._collate.adapters import TensorAdapter
from .._collate.replacement import Replacement
from .._collate.walk import Walk
from .._compat import modes
from .._compat.libraries import meta_of, operations_of, spatial_ranks
from .._errors import CollateError, Declined
from .._pickling import stored_as
from .._trust import FirstUseCheck, by_library


def _collate_metadata(
    metas: list[dict[object, object]], collate: Callable[[Column], Any]
) -> object:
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
        if not (get_track_meta() and _CHECK.passes(None)):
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


def _agrees_with_library() -> bool:
    def described(batch: MetaTensor) -> str:
        attributes = {name: value for name, value in vars(batch).items() if value is not batch.meta}
        return repr([type(batch), sorted(batch.meta.items()), sorted(attributes.items())])

    with modes.unwatched():
        data = torch.zeros(2, 1, 2, device="cpu")
    meta = {"name": "a", "only here": 1}
    samples = [
        by_library(MetaTensor, data[0], meta=meta, applied_operations=[{"id": 1}]),
        by_library(MetaTensor, data[1], meta={"name": "b"}),
    ]
    by_library(meta_of, samples[0])  # Another version may lack the private names that we read.
    by_library(operations_of, samples[0])
    ours = _ADAPTER.wrap(data, samples, lambda metas: default_collate(list(metas)), True)
    return described(ours) == described(by_library(collate_meta_tensor, samples))


_CHECK = FirstUseCheck("collating MetaTensors", _agrees_with_library, subclasses=True)


@stored_as("MonaiCollate")
class ListCollate(Replacement):
    library = "monai"

    def _natively(self, samples: list[object] | BatchSkeleton, target: _core.Target) -> Any:
        given, walk = as_samples(samples), Walk(target)
        first = given[0]
        try:
            if isinstance(first, list):  # of the patches that one sample was cut into
                return walk.collate([patch for sample in given for patch in sample])
            if isinstance(first, Mapping):
                return {key: walk.collate([sample[key] for sample in given]) for key in first}
            return walk.collate(given)
        except CollateError as error:  # MONAI's own has its hints
            raise Declined(type(error).__name__) from None


def replacement_for(function: Callable[..., object]) -> Replacement | None:
    return ListCollate(function) if function is list_data_collate else None


def adapter_for(kind: Any) -> TensorAdapter | None:
    if not issubclass(kind, MetaTensor):
        return None
    unchanged = kind.__torch_function__.__func__ is MetaTensor.__torch_function__.__func__
    return _ADAPTER if unchanged else None
