"""Jobs as people write them, against the same batches from `optimize` or one of our datasets."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from .._batch.columns import Indices
from .._collate.api import Collate
from .._collate.rules.stack import Stack
from .._datasets.window import WindowDataset
from .._optimize_loader import optimize
from .datasets import FEATURE_BYTES, FEATURES, Table
from .workload import (
    OURS,
    TORCH,
    CollateFunction,
    Goal,
    Trial,
    Workload,
    epoch,
    tensors,
    worker_options,
)

EXPERT = "batched indexing, by hand"
Loader = DataLoader[Any]


def shuffled(
    dataset: Any,
    batch_size: int | None,
    workers: int = 0,
    collate_fn: CollateFunction | None = None,
) -> Loader:
    options = worker_options(workers)
    return DataLoader(
        dataset, batch_size, True, num_workers=workers, collate_fn=collate_fn, **options
    )


def as_it_is(loader: Loader) -> Trial:
    return epoch(loader, len(loader), has_workers=loader.num_workers > 0)


def optimized(loader: Loader) -> Trial:
    return as_it_is(optimize(loader))


def one_line(
    name: str,
    description: str,
    batch_size: int,
    sample_bytes: int,
    loader: Callable[[int], Loader],
    ratio: float,
    footprint: int = 4,
    others: Mapping[str, Callable[[Loader], Trial]] | None = None,
) -> Workload:
    """Compares a loader with `optimize` of it. `others` adds contenders, or replaces ours."""
    contenders = {OURS: optimized, TORCH: as_it_is, **(others or {})}
    goals = (Goal(ratio, (TORCH,)),)
    return Workload(
        name, description, batch_size, sample_bytes, loader, contenders, goals, footprint
    )


def over(dataset: object, loader: Loader, collate_fn: CollateFunction | None = None) -> Trial:
    """Times an optimized loader of that dataset, with the other loader's batch size and workers."""
    return optimized(shuffled(dataset, loader.batch_size, loader.num_workers, collate_fn))


class _Batched(Dataset[object]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> object:
        return self.dataset.batch(np.array(indices))


def by_hand(loader: Loader) -> Trial:
    """Times loading through the dataset's `batch` method, which takes an array of indices."""
    return as_it_is(shuffled(_Batched(loader.dataset), loader.batch_size, collate_fn=dict))


class Series(Dataset[object]):
    """Windows sliced one at a time from `count` series, as a forecaster's dataset does."""

    PAST, FUTURE, STEPS, CHANNELS = 96, 24, 300, 7

    def __init__(self, count: int) -> None:
        self.block = np.random.default_rng(0).random((count, self.STEPS, self.CHANNELS), np.float32)
        self.series = list(self.block)
        self.each = self.STEPS - self.PAST - self.FUTURE + 1

    def __len__(self) -> int:
        return len(self.series) * self.each

    def __getitem__(self, index: int) -> dict[str, object]:
        number, start = divmod(index, self.each)
        series, middle = self.series[number], start + self.PAST
        return {"past": series[start:middle], "future": series[middle : middle + self.FUTURE]}

    def batch(self, indices: Indices) -> dict[str, torch.Tensor]:
        numbers, starts = np.divmod(indices, self.each)
        view = np.lib.stride_tricks.sliding_window_view
        past, future = (view(self.block, n, 1).swapaxes(2, 3) for n in (self.PAST, self.FUTURE))
        return {
            "past": torch.from_numpy(past[numbers, starts]),
            "future": torch.from_numpy(future[numbers, starts + self.PAST]),
        }


def _series(count: int, batch_size: int) -> Loader:
    return shuffled(Series(count), batch_size)


def window_loader(loader: Any) -> Loader:
    """Returns a loader of a `WindowDataset` that gives the batches of a loader over `Series`."""
    windows = {"past": range(-Series.PAST, 0), "future": range(Series.FUTURE)}
    return optimize(shuffled(WindowDataset(loader.dataset.series, windows), loader.batch_size))


def _windows(loader: Loader) -> Trial:
    return as_it_is(window_loader(loader))


class _Tokens(Dataset[object]):
    BLOCK, BLOCKS = 1024, 16_384

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        count = self.BLOCK * self.BLOCKS + 1
        self.file.write(np.random.default_rng(0).integers(1, 50_000, count, np.uint16).data)
        self.file.flush()
        self.tokens = np.memmap(self.file, np.uint16, "r")

    def __len__(self) -> int:
        return self.BLOCKS

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = index * self.BLOCK
        block = torch.from_numpy(self.tokens[start : start + self.BLOCK + 1].astype(np.int64))
        return {"x": block[:-1], "y": block[1:]}

    def batch(self, indices: Indices) -> dict[str, torch.Tensor]:
        blocks = np.lib.stride_tricks.sliding_window_view(self.tokens, self.BLOCK + 1)
        rows = blocks[indices * self.BLOCK]
        pairs = {"x": rows[:, :-1], "y": rows[:, 1:]}
        return {name: torch.from_numpy(each.astype(np.int64)) for name, each in pairs.items()}


def _tokens(batch_size: int) -> Loader:
    return shuffled(_Tokens(), batch_size)


def _pairs(loader: Any) -> Trial:
    windows = {"x": range(_Tokens.BLOCK), "y": range(1, _Tokens.BLOCK + 1)}
    dataset = WindowDataset(loader.dataset.tokens, windows, stride=_Tokens.BLOCK)
    return over(dataset, loader, collate_fn=Collate(default=Stack(dtype=torch.int64)))


def _own_collate(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    features, labels = zip(*samples, strict=True)
    return torch.stack(features), torch.tensor(labels)


def _features(batch_size: int) -> Loader:
    samples = [(each, 1) for each in tensors(FEATURES, torch.float32, 2 * batch_size)]
    return shuffled(samples * 4, batch_size, 2, collate_fn=_own_collate)


def _table(batch_size: int) -> Loader:
    return shuffled(Table(batch_size), batch_size)


_USERS, _ITEMS, _INTERACTIONS, _NEGATIVES = 50_000, 20_000, 500_000, 4


def _with_negatives(samples: list[tuple[torch.Tensor, ...]]) -> tuple[torch.Tensor, ...]:
    users, items = default_collate(samples)
    return users, items, torch.randint(_ITEMS, (len(samples), _NEGATIVES))


def _interactions(batch_size: int) -> Loader:
    pairs = (torch.randint(count, (_INTERACTIONS,)) for count in (_USERS, _ITEMS))
    return shuffled(TensorDataset(*pairs), batch_size, collate_fn=_with_negatives)


def _busy_collate(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    return _own_collate([(x.abs().add_(1).sqrt_(), label) for x, label in samples])


def _small(collate: CollateFunction | None, workers: int, batch_size: int) -> Loader:
    samples = [(each, 1) for each in tensors((16,), torch.float32, 256 * batch_size)]
    return shuffled(samples, batch_size, workers, collate_fn=collate)


def workloads() -> list[Workload]:
    unknown = {
        "single": ("a list of 16 floats and a label, batch {n}", 1, None, 0),
        "collate": (
            "the same, with 3 torch calls for each in its collate function, batch {n}",
            32,
            _busy_collate,
            0,
        ),
        "workers": ("the same function, 2 workers, batch {n}", 32, _busy_collate, 2),
    }
    return [
        *(
            one_line(
                name,
                f"WindowDataset, 96 + 24 steps over {count:,} series of 7 channels, batch {{n}}",
                256,
                120 * 7 * 4,
                partial(_series, count),
                8,
                others={OURS: _windows, EXPERT: by_hand},
            )
            for name, count in {"job-windows": 300, "job-windows-tenfold": 3000}.items()
        ),
        one_line(
            "job-pairs",
            "WindowDataset, shifted pairs of 1,024 tokens from a uint16 memmap as int64, batch {n}",
            64,
            2 * 1024 * 8,
            _tokens,
            8,
            others={OURS: _pairs, EXPERT: by_hand},
        ),
        one_line(
            "job-own-collate",
            f"optimize, the user's own torch.stack of {{n}} x {FEATURES} float32, 2 workers",
            512,
            FEATURE_BYTES,
            _features,
            3.5,
            footprint=14,
        ),
        one_line(
            "job-tensors",
            "optimize, TensorDataset of 500,000 x 32 float32 with labels, batch {n}",
            1024,
            32 * 4 + 8,
            _table,
            25,
        ),
        one_line(
            "everyday-negatives",
            "TensorDataset with negative sampling after default_collate, batch {n}",
            1024,
            (2 + _NEGATIVES) * 8,
            _interactions,
            15,
        ),
        *(
            one_line(
                f"unknown-{name}",
                f"optimize, {text}",
                size,
                72,
                partial(_small, collate, workers),
                0.95,
            )
            for name, (text, size, collate, workers) in unknown.items()
        ),
    ]
