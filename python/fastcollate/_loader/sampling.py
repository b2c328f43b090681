"""Torch's usual samplers, with a batch's indices as one array and no Python object for each.

With small rows, making and reading those objects takes longer than the gather.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from .._compat import modes
from .._datasets.indices import SampledIndices
from .._datasets.twin import is_twin
from .._datasets.wrappers import as_ours


class _ArraySampler:
    """Draws the random numbers that the batch sampler would, at the same moments."""

    def __init__(self, batches: BatchSampler) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        sampler: Any = self._batches.sampler
        size, count = self._batches.batch_size, len(sampler.data_source)
        shuffles = type(sampler) is RandomSampler
        if not count or (shuffles and (sampler.replacement or sampler.num_samples != count)):
            yield from self._batches
            return
        given = generator = sampler.generator if shuffles else None
        if shuffles and given is None:
            seed = int(torch.empty((), dtype=torch.int64).random_().item())
            generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(count, generator=generator) if shuffles else torch.arange(count)
        indices, whole = order.cpu().numpy().view(SampledIndices), count - count % size
        for start in range(0, whole, size):
            yield indices[start : start + size]
        if given is not None:
            torch.randperm(count, generator=given)  # torch draws another, of which it uses nothing
        if whole < count and not self._batches.drop_last:
            yield indices[whole:]


@functools.cache
def _agrees_with_torch() -> bool:
    def drawn(wrap: Any, generator: torch.Generator | None) -> object:
        source = generator or torch.default_generator
        batches = BatchSampler(RandomSampler(range(7), generator=generator), 3, False)
        state = source.get_state()
        try:
            return [([*map(int, each)], source.get_state().tolist()) for each in wrap(batches)]
        finally:
            source.set_state(state)

    with modes.unwatched():
        generators = None, torch.Generator()
        return all(drawn(iter, each) == drawn(_ArraySampler, each) for each in generators)


def as_arrays(sampler: Iterable[Any], dataset: object) -> Iterable[Any]:
    """The same indices. They are arrays if the dataset shows them to no code of the user's."""
    if type(sampler) is not BatchSampler:
        return sampler
    ours = as_ours(dataset)
    gathers = is_twin(dataset) or (ours is not None and (ours._gathered_arrays or ours._selector))
    usual = type(sampler.sampler) in (RandomSampler, SequentialSampler)
    return _ArraySampler(sampler) if gathers and usual and _agrees_with_torch() else sampler
