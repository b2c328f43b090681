"""A loader's arguments, fixed for the life of one iterator."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from .._compat import loaders

# Torch's arguments that its iterators read as they are.
PASSED_ON = (
    "collate_fn",
    "drop_last",
    "generator",
    "in_order",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


def _has_a_fixed_order(sampler: object) -> bool:
    """Returns whether reading further ahead in the sampler than torch would changes nothing."""
    if type(sampler) is data.RandomSampler:  # It goes on drawing from one that it is given.
        return sampler.generator is None
    at_once = data.DistributedSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
    return type(sampler) in (data.SequentialSampler, range, tuple, *at_once)


class LoaderExtras:
    """The arguments that our loader has besides torch's."""

    worker_method: str
    split_batches: bool
    device: torch.device | None


@dataclasses.dataclass(frozen=True)
class LoaderConfig:
    """Holds a loader's arguments. It checks none, so that the tuner can `replace` any of them."""

    dataset: Any
    index_sampler: Iterable[Any]  # gives the indices for each fetch
    batched: bool  # whether a fetch loads a list of samples, and not one
    collate_fn: Callable[[Any], object]
    drop_last: bool
    generator: torch.Generator | None
    in_order: bool
    multiprocessing_context: Any
    num_workers: int
    persistent_workers: bool
    pin_memory: bool
    pin_memory_device: str
    prefetch_factor: int | None
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    worker_method: str = "multiprocessing"
    split_batches: bool = False
    device: torch.device | None = None
    chunked: bool = True  # whether single items may travel in chunks
    has_fixed_order: bool = False  # whether reading far ahead in the sampler changes nothing

    @classmethod
    def of(cls, loader: DataLoader[object], **changes: Any) -> "LoaderConfig":
        """Returns the loader's arguments with those changes.

        A changed one is not read from the loader, since ``num_workers="auto"`` would run trials.
        """
        loader = getattr(loader, "base_dataloader", loader)  # Accelerate's wrapper
        names = ["dataset", "multiprocessing_context", *PASSED_ON]
        if isinstance(loader, LoaderExtras):
            names += ["worker_method", "split_batches"]
            device = None if loader.device is None else torch.device(loader.device)
            changes = {"device": device} | changes
        if not hasattr(loader, "in_order"):  # before torch 2.6
            changes = {"in_order": True} | changes
        arguments = {name: getattr(loader, name) for name in names if name not in changes}
        arguments["index_sampler"] = sampler = loaders.index_sampler(loader)
        is_stream = isinstance(loader.dataset, IterableDataset)
        arguments["has_fixed_order"] = is_stream or _has_a_fixed_order(sampler)
        return cls(**arguments | changes, batched=loader.batch_sampler is not None)

    def replace(self, **changes: Any) -> "LoaderConfig":
        return dataclasses.replace(self, **changes)

    def torch_loader(self) -> DataLoader[object]:
        """Returns torch's own loader, with those of the arguments that it knows."""
        arguments = {name: getattr(self, name) for name in PASSED_ON}
        context = self.multiprocessing_context if self.num_workers else None
        return loaders.stock_loader(
            self.dataset, self.index_sampler, self.batched, context, **arguments
        )

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_datapipe(self) -> bool:
        return isinstance(self.dataset, (IterDataPipe, MapDataPipe))

    @property
    def uses_threads(self) -> bool:
        return self.worker_method == "thread"

    @property
    def processes(self) -> int:
        """The number of workers that have their own copy of the dataset."""
        return 0 if self.uses_threads else self.num_workers

    @property
    def depth(self) -> int:
        return self.prefetch_factor or 2
