"""Torch's usual samplers, with a batch's indices as one array and no Python object for each.

With small rows, making and reading those objects takes longer than the gather.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from .._guards import defining_module
from .._readers.indices import SampledIndices
from .._readers.protocol import OwnDataset, TakesIndexArrays, loads_as_written
from .._trust import FirstUseCheck, by_library


class _ArraySampler:
    """Draws the random numbers that the batch sampler would, at the same moments."""

    def __init__(self, batches: BatchSampler) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[object]:
        batches = self._batches
        sampler: Any = batches.sampler
        size, count = batches.batch_size, len(sampler.data_source)
        shuffles = type(sampler) is RandomSampler
        if not count or (shuffles and (sampler.replacement or sampler.num_samples != count)):
            yield from batches
            return
        given = generator = sampler.generator if shuffles else None
        if shuffles and given is None:
            seed = int(torch.empty((), dtype=torch.int64).random_().item())
            generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(count, generator=generator) if shuffles else torch.arange(count)
        indices, start = order.cpu().numpy().view(SampledIndices), 0
        drops_last = batches.drop_last
        while start + size <= count:
            yield indices[start : start + size]
            start += size
            if not drops_last:  # Torch then reads the size again for each batch.
                size = batches.batch_size
                if type(size) is not int or size < 1:
                    break
        if given is not None:
            torch.randperm(count, generator=given)  # torch draws another, of which it uses nothing
        if not drops_last:
            rest = iter(indices[start:].tolist())
            while batch := list(itertools.islice(rest, batches.batch_size)):
                yield np.array(batch, np.int64).view(SampledIndices)


def _draws_as_torch(drop_last: bool) -> bool:
    """Compares the indices and the draws with torch's, while the batch size grows."""

    def drawn(
        wrap: Callable[[BatchSampler], Iterable[Any]], generator: torch.Generator | None
    ) -> object:
        source = generator or torch.default_generator
        batches = BatchSampler(RandomSampler(range(11), generator=generator), 2, drop_last)
        state, found = source.get_state(), []
        try:
            for each in wrap(batches):
                found.append(([*map(int, each)], source.get_state().tolist()))
                batches.batch_size += 1
        finally:
            source.set_state(state)
        return found

    generators = None, torch.Generator()
    return all(by_library(drawn, iter, each) == drawn(_ArraySampler, each) for each in generators)


_CHECK = FirstUseCheck("sampling", _draws_as_torch)


def as_arrays(sampler: Iterable[object], dataset: object) -> Iterable[object]:
    """Returns a sampler of the same indices. They are arrays if no user's code sees them."""
    if type(sampler) is not BatchSampler or not issubclass(type(dataset), TakesIndexArrays):
        return sampler
    if issubclass(type(dataset), OwnDataset) and not loads_as_written(dataset):
        return sampler
    inner = type(sampler.sampler)
    is_torchs = defining_module(BatchSampler.__iter__) == BatchSampler.__module__
    usual = is_torchs and inner in (RandomSampler, SequentialSampler)
    usual = usual and defining_module(inner.__iter__) == inner.__module__
    agrees = usual and _CHECK.passes(sampler.drop_last, sampler.drop_last)
    return _ArraySampler(sampler) if agrees else sampler
