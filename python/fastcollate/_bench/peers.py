"""Other loading libraries, set up for speed. Each is a contender only where it is installed.

Every pipeline works a batch at a time, which spares it a hand-over for each sample.
"""

import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from .. import _tree
from .._tuning.reading import read
from .workload import START_METHOD, CollateFunction, Trial, epoch, worker_options

WIDTH = 2  # threads or processes
_BUFFERED = 2


class Case(NamedTuple):
    dataset: Any  # which knows its `batch_size`
    collate: CollateFunction

    @property
    def sampler(self) -> BatchSampler:
        return BatchSampler(RandomSampler(self.dataset), self.dataset.batch_size, False)

    def fetch(self, indices: list[int]) -> Any:
        if isinstance(self.dataset, TensorDataset):
            return self.dataset[torch.as_tensor(indices)]
        return self.collate([self.dataset[index] for index in indices])

    def trial(self, batches: Iterable[object]) -> Trial:
        return epoch(batches, len(self.sampler), has_workers=True)


def _spdl_builder(case: Case) -> Any:
    builder = importlib.import_module("spdl.pipeline").PipelineBuilder()
    stages = builder.add_source(case.sampler, continuous=True).pipe(case.fetch, concurrency=WIDTH)
    return stages.add_sink(_BUFFERED)


def _spdl_threads(case: Case) -> Trial:
    pipeline = _spdl_builder(case).build(num_threads=WIDTH)
    pipeline.start()
    return case.trial(pipeline)


def _spdl_arena(case: Case) -> Trial:
    spdl = importlib.import_module("spdl.pipeline")
    largest = 2 * read(case.fetch(next(iter(case.sampler)))) + (1 << 20)
    arena = spdl.SharedMemorySegmentPool(largest, _BUFFERED + 2)
    options = {"arena": arena, "buffer_size": _BUFFERED, "mp_context": START_METHOD, "daemon": True}
    config = _spdl_builder(case).get_config()
    return case.trial(spdl.run_pipeline_in_subprocess(config, num_threads=WIDTH, **options))


def _nodes(case: Case) -> Trial:
    nodes = importlib.import_module("torchdata.nodes")
    mapper = nodes.ParallelMapper(nodes.SamplerWrapper(case.sampler), case.fetch, WIDTH)
    return case.trial(nodes.Loader(nodes.Prefetcher(mapper, _BUFFERED)))


class _InNumpy:
    """Grain's own batching stacks ndarrays, and its processes share them without pickling."""

    def __init__(self, case: Case) -> None:
        self._case = case

    def __len__(self) -> int:
        return len(self._case.dataset)

    def __getitem__(self, index: int) -> object:
        sample = self._case.dataset[index]
        if isinstance(sample, tuple):
            return tuple(map(np.asarray, sample))
        return sample.numpy()

    def gather(self, indices: list[int]) -> object:
        return tuple(field.numpy() for field in self._case.fetch(indices))

    def collate(self, arrays: list[object]) -> object:
        batch = self._case.collate(list(map(torch.from_numpy, arrays)))
        return _tree.map_leaves(batch, lambda _, x: x.numpy() if torch.is_tensor(x) else x)


def _grain(processes: bool, case: Case) -> Trial:
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
    grain, source = importlib.import_module("grain"), _InNumpy(case)
    pads = case.collate is not torch.utils.data.default_collate
    size = case.dataset.batch_size
    if isinstance(case.dataset, TensorDataset):
        indices = grain.MapDataset.range(len(source)).shuffle(0).repeat()
        batches = indices.batch(size, batch_fn=source.gather)
    else:
        samples = grain.MapDataset.source(source).shuffle(0).repeat()
        batches = samples.batch(size, batch_fn=source.collate if pads else None)
    threads = 0 if processes else WIDTH
    stream = batches.to_iter_dataset(grain.ReadOptions(threads, threads and _BUFFERED))
    if processes:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(WIDTH, _BUFFERED))
    endless, count = iter(stream), len(case.sampler)
    return Trial(lambda: sum(map(read, itertools.islice(endless, count))), count, has_workers=True)


def _as_it_is(batch: object) -> object:
    return batch


def _tensordict(workers: int, case: Case) -> Trial:
    """Times a TensorDict of the dataset's `columns`, which are arrays that hold every sample."""
    columns = case.dataset.columns()
    rows = len(columns[0])
    data = importlib.import_module("tensordict").TensorDict(
        dict(zip("xy", columns, strict=True)), [rows]
    )
    sampler = RandomSampler(range(rows), num_samples=len(case.dataset))
    loader = DataLoader(
        data,
        case.dataset.batch_size,
        sampler=sampler,
        num_workers=workers,
        collate_fn=_as_it_is,
        **worker_options(workers),
    )
    return case.trial(loader)


def missing(*packages: str) -> tuple[tuple[str, str], ...]:
    """Returns the packages that are not installed, in the form of `Workload.left_out`."""
    return tuple((name, "not installed") for name in packages if not importlib.util.find_spec(name))


def by_package(*, has_columns: bool) -> dict[str, dict[str, Callable[[Case], Trial]]]:
    """Returns each library's contenders, whether it is installed or not."""
    every: dict[str, dict[str, Callable[[Case], Trial]]] = {
        "spdl": {"SPDL, threads": _spdl_threads, "SPDL, subprocess with arena": _spdl_arena},
        "torchdata": {"torchdata nodes, threads": _nodes},
        "grain": {
            "Grain, threads": partial(_grain, False),
            "Grain, processes": partial(_grain, True),
        },
    }
    if has_columns:
        every["tensordict"] = {
            "tensordict": partial(_tensordict, 0),
            "tensordict, 2 workers": partial(_tensordict, WIDTH),
        }
    return every
