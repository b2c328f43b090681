"""Workloads for memory, and for the cost of a field when there are very many."""

import importlib
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as stock

from .. import _dataloader
from .._collate.api import pad, stack
from .._tuning.reading import read
from .workload import (
    OURS,
    TORCH,
    CollateFunction,
    Contender,
    Goal,
    Trial,
    Workload,
    bare_call,
    worker_options,
)

_MIB = 1 << 20
_FIELD = 1 << 14  # float32 elements in the smallest field that takes a buffer
_IDLE_SECONDS = 10
_MakeLoader = Callable[..., stock.DataLoader[object]]
_Contenders = dict[str, Contender]


def _ones(count: int) -> torch.Tensor:
    """Returns ones that take no memory, so that only the batches are measured."""
    return torch.ones(()).expand(count)


def _loader(
    samples: object,
    size: int | None,
    workers: int,
    kind: _MakeLoader = stock.DataLoader,
    **more: object,
) -> stock.DataLoader[object]:
    return kind(samples, size, num_workers=workers, **{**worker_options(workers), **more})


def _epochs(
    loaders: int, collate: CollateFunction | None, data: tuple[list[torch.Tensor], int]
) -> Trial:
    sources = [_loader(*data, 4, collate_fn=collate) for _ in range(loaders)]

    def step() -> None:
        for source in sources:
            for batch in source:
                read(batch)

    return Trial(step, sum(map(len, sources)), has_workers=True)


def _heavy_tailed(size: int) -> tuple[list[torch.Tensor], int]:
    lengths = (np.random.default_rng(0).pareto(1.1, 400 * size) + 1) * 10_000
    return [_ones(int(length)) for length in np.minimum(lengths, 2e6)], size


def _equal(size: int) -> tuple[list[torch.Tensor], int]:
    return [_ones(_MIB)] * (32 * size), size


def _measured(
    name: str,
    title: str,
    size: int,
    sample_bytes: int,
    data: Callable[[int], object],
    contenders: _Contenders,
) -> Workload:
    goals = Goal(0.67, (TORCH,), "peak_bytes"), Goal(1, (TORCH,), "idle_bytes")
    return Workload(
        f"memory-{name}",
        title,
        size,
        sample_bytes,
        data,
        contenders,
        goals,
        footprint=40,
        runs_ahead=tuple(contenders),
        idle_seconds=_IDLE_SECONDS,
    )


def _collating(loaders: int, ours: CollateFunction, theirs: CollateFunction | None) -> _Contenders:
    return {OURS: partial(_epochs, loaders, ours), TORCH: partial(_epochs, loaders, theirs)}


class _Masked(stock.Dataset[dict[str, torch.Tensor]]):
    def __init__(self, _: int) -> None:
        pass

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"image": torch.ones(2 * _MIB + index), "mask": torch.ones(_FIELD)}


def _keep_masks(kind: _MakeLoader, dataset: _Masked) -> Trial:
    source = _loader(dataset, None, 2, kind, persistent_workers=False)
    kept: list[torch.Tensor] = []

    def step() -> None:
        kept.clear()
        kept.extend(item["mask"] for item in source)

    return Trial(step, len(dataset), has_workers=True)


def _allow_descriptors(fields: int) -> None:
    """Raises the descriptor limit, since torch needs several a field, or has it use named files."""
    if sys.platform == "linux":
        resource = importlib.import_module("resource")
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        if most < 8 * fields:
            torch.multiprocessing.set_sharing_strategy("file_system")


def _wide(collate: CollateFunction, count: int) -> Trial:
    _allow_descriptors(count)
    samples = [dict.fromkeys(range(count), _ones(_FIELD))] * max(3, 3000 // count)
    source = _loader(samples, 1, 1, collate_fn=collate, prefetch_factor=1)
    return Trial(lambda: sum(map(len, source)), len(samples) * count, has_workers=True)


def _held(collate: CollateFunction, count: int) -> Trial:
    _allow_descriptors(count)
    samples = [dict.fromkeys(range(10), _ones(_FIELD))] * 50
    source = _loader(samples, 1, 2, collate_fn=collate)
    kept: list[object] = []
    while len(kept) < count // 10:
        kept += list(source)[: count // 10 - len(kept)]
    return Trial(lambda: (kept, sum(map(len, source))), 500, has_workers=True)


def _idle(collate: CollateFunction, count: int) -> Trial:
    samples = [torch.ones(_FIELD)]
    kept = [collate(samples) for _ in range(count)]
    kept.clear()
    return bare_call(collate, samples)


def _fields(
    name: str, title: str, run: Callable[[CollateFunction, int], Trial], count: int
) -> Workload:
    contenders: _Contenders = {
        OURS: partial(run, stack),
        TORCH: partial(run, stock.default_collate),
    }
    title = f"time for each field of 64 KiB, {title}"
    return Workload(
        f"fields-{name}-{count}", title, count, 4 * _FIELD, int, contenders, (Goal(1, (TORCH,)),)
    )


def workloads() -> list[Workload]:
    padded = _collating(1, pad, partial(pad_sequence, batch_first=True))
    kinds = {OURS: _dataloader.DataLoader, TORCH: stock.DataLoader}
    masks: _Contenders = {name: partial(_keep_masks, kind) for name, kind in kinds.items()}
    counted = (
        ("wide", "{n} in one sample, from a worker", _wide),
        ("held", "from workers, with {n} held", _held),
        ("idle", "after {n} were kept and dropped", _idle),
    )
    return [
        _measured(
            "ragged",
            "heavy-tailed lengths padded, batch {n}, 4 workers",
            8,
            870_000,
            _heavy_tailed,
            padded,
        ),
        _measured(
            "equal",
            "batches of {n} x 4 MiB, 4 workers",
            8,
            4 * _MIB,
            _equal,
            _collating(1, stack, None),
        ),
        _measured(
            "loaders",
            "three loaders in turn, batches of {n} x 4 MiB, 4 workers each",
            8,
            4 * _MIB,
            _equal,
            _collating(3, stack, None),
        ),
        _measured(
            "masks",
            "keeping the 64 KiB masks of 100 items of 8 MiB, batch_size=None",
            1,
            8 * _MIB,
            _Masked,
            masks,
        ),
        *(_fields(*kind, count) for kind in counted for count in (10, 1000, 10_000)),
    ]
