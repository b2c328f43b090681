"""A loader's arguments, fixed for the life of one iterator."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, MapDataPipe

# A subclass's own attributes stay out: one of them may be its last iterator.
_ARGUMENTS = [n for n in vars(DataLoader[Any](Dataset())) if "__" not in n and n != "_iterator"]
_PROPERTIES = ["multiprocessing_context", "_auto_collation", "_index_sampler"]
_OURS = ["worker_method", "split_batches", "device"]


class Plan(DataLoader[Any]):
    """Torch's iterators take this for a loader. It checks nothing, so any argument can differ."""

    worker_method = "multiprocessing"
    split_batches = False
    device: torch.device | None = None
    chunked = True  # whether single items may travel in chunks
    in_order = True  # which torch before 2.6 lacks

    # Plain attributes, in place of torch's properties.
    multiprocessing_context: Any = None
    _auto_collation: bool = False
    _index_sampler: Any = None

    def __init__(self, loader: DataLoader[Any], **changes: Any) -> None:
        if type(loader) is Plan:
            vars(self).update(vars(loader), **changes)
            return
        source = getattr(loader, "base_dataloader", loader)  # Accelerate's wrapper
        names = _ARGUMENTS + _PROPERTIES + _OURS * hasattr(source, "_ledger")
        vars(self).update({n: getattr(source, n) for n in names if n not in changes}, **changes)
        if self.device is not None:
            self.device = torch.device(self.device)

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_datapipe(self) -> bool:
        return isinstance(self.dataset, (IterDataPipe, MapDataPipe))

    @property
    def depth(self) -> int:
        return self.prefetch_factor or 2
