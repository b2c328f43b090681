"""Batches ``tv_tensors`` as ``torch.stack`` does, which by default gives a plain tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision import tv_tensors

from ..._batch.columns import Column
from ..._collate.adapters import TensorAdapter
from ..._compat import modes


class _Adapter(TensorAdapter):
    library = "torchvision"

    def __init__(self) -> None:
        with modes.unwatched():
            self._probe = torch.empty(0, device="cpu").as_subclass(tv_tensors.TVTensor)

    def takes(self, column: Column) -> bool:
        return set(map(type, column)) <= {type(column[0]), torch.Tensor}

    def wrap(
        self, data: torch.Tensor, column: Column, collate: Callable[[Column], Any], stacked: bool
    ) -> torch.Tensor:
        if type(self._probe.contiguous()) is torch.Tensor:  # as set_return_type has it
            return data
        stand_in = torch.empty(0, device="cpu").as_subclass(type(column[0]))
        vars(stand_in).update(vars(column[0]))
        model = torch.stack([stand_in])
        batch = data.as_subclass(type(model))
        vars(batch).update(vars(model))
        return batch

    def collate_in_library(self, column: Column) -> torch.Tensor:
        return torch.stack(list(column))


def adapter_for(kind: Any) -> TensorAdapter | None:
    if not issubclass(kind, tv_tensors.TVTensor):
        return None
    unchanged = kind.__torch_function__.__func__ is tv_tensors.TVTensor.__torch_function__.__func__
    return _Adapter() if unchanged else None
