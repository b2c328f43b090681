"""Workloads for the in-place datasets, each against the plain dataset with the default collate."""

import dataclasses
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from .._collate.api import stack
from .._datasets.array import ArrayDataset
from .._datasets.batch import BatchDataset
from .._datasets.row import RowDataset
from .._tuning.reading import read
from .stacking import DEFAULT, stock_loader
from .workload import OURS, Goal, Trial, Workload, nbytes

FEATURES = (120, 1024)
FEATURE_BYTES = nbytes(FEATURES, torch.float32)
_TABLE_ROWS = 500_000
_SOURCE_BYTES = 1 << 30  # of the array that is gathered from, well past the cache


class Made(Dataset[torch.Tensor]):
    """Each sample is made when it is asked for, after `wait` seconds as if of I/O."""

    def __init__(
        self, shape: tuple[int, ...], batches: int, batch_size: int, wait: float = 0
    ) -> None:
        self.shape, self.batches, self.batch_size, self.wait = shape, batches, batch_size, wait

    def __len__(self) -> int:
        return self.batches * self.batch_size

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.wait:
            time.sleep(self.wait)
        return torch.full(self.shape, index + 1.0)


def in_place(dataset: object, *, workers: int = 0, threads: int = 1, **options: Any) -> Trial:
    wrapped = BatchDataset(dataset, threads=threads)
    return stock_loader(wrapped, workers=workers, collate_fn=stack, **options)


def _made(name: str, size: int, batches: int, workers: int, goals: tuple[Goal, ...]) -> Workload:
    kind = f"{workers} persistent workers" if workers else "no workers"
    return Workload(
        name,
        f"BatchDataset, {kind}, {{n}} x {FEATURES} float32 made in __getitem__",
        size,
        FEATURE_BYTES,
        partial(Made, FEATURES, batches),
        {
            OURS: partial(in_place, workers=workers),
            "stack alone": partial(stock_loader, workers=workers, collate_fn=stack),
            DEFAULT: partial(stock_loader, workers=workers),
        },
        goals,
        footprint=12 if workers else 4,
        also_ours=("stack alone",),
    )


class _File(Dataset[object]):
    """Rows in a file that the page cache holds."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        for index in range(len(self)):
            self.file.write(np.full(FEATURES, index + 1, np.float32).data)
        os.fsync(self.file.fileno())  # or writing it back would compete with the first rounds

    def __len__(self) -> int:
        return 4 * self.batch_size

    def read(self, index: int, row: Any) -> object:
        self.file.seek(index * FEATURE_BYTES)
        self.file.readinto(row)
        return row

    def __getitem__(self, index: int) -> object:
        return self.read(index, np.empty(FEATURES, np.float32))


class _FileRows(RowDataset):
    def __init__(self, source: _File) -> None:
        super().__init__(np.empty(FEATURES, np.float32))
        self.source, self.batch_size = source, source.batch_size

    def __len__(self) -> int:
        return len(self.source)

    def fill(self, index: int, row: object) -> None:
        self.source.read(index, row)


def _file_rows(source: _File) -> Trial:
    return stock_loader(_FileRows(source), workers=0, collate_fn=stack)


class Table(TensorDataset):
    def __init__(self, batch_size: int) -> None:
        super().__init__(torch.rand(_TABLE_ROWS, 32) + 1, torch.arange(_TABLE_ROWS) % 10)
        self.batch_size = batch_size

    def columns(self) -> tuple[torch.Tensor, ...]:
        return self.tensors


class _Nothing(Table):
    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def _load_nothing(table: Table) -> Trial:
    """Times torch's sampler and loader by themselves."""
    return stock_loader(_Nothing(table.batch_size), workers=0, shuffle=True, collate_fn=len)


Gathering = tuple[torch.Tensor, list[torch.Tensor]]


def _gathering(row_bytes: int, count: int) -> Gathering:
    """Returns an array, and enough sets of indices that none finds its rows in cache."""
    source = torch.ones(_SOURCE_BYTES // row_bytes, row_bytes // 4)
    sets = max(2, _SOURCE_BYTES // 4 // (count * row_bytes))
    return source, list(torch.randint(len(source), (sets, count)))


def _gather(
    prepare: Callable[[torch.Tensor], Callable[..., object]], as_numpy: bool, data: Gathering
) -> Trial:
    source, sets = data
    take = prepare(source)
    indices = itertools.cycle([each.numpy() for each in sets] if as_numpy else sets)
    return Trial(lambda: read(take(next(indices))))


def _with_array_dataset(source: torch.Tensor) -> Callable[..., object]:
    return ArrayDataset(source).__getitem__


def _with_index_select(source: torch.Tensor) -> Callable[..., object]:
    return partial(source.index_select, 0)


def _with_take(source: torch.Tensor) -> Callable[..., object]:
    return partial(np.take, source.numpy(), axis=0)


def _gather_workload(label: str, row_bytes: int, count: int, ratio: float) -> Workload:
    contenders = {
        OURS: partial(_gather, _with_array_dataset, True),
        "index_select": partial(_gather, _with_index_select, False),
        "np.take": partial(_gather, _with_take, True),
    }
    return Workload(
        f"gather-{label}" + "-large" * (ratio > 1),
        f"gather of {{n}} rows of {label} from a 1 GiB array",
        count,
        row_bytes,
        partial(_gathering, row_bytes),
        contenders,
        (Goal(ratio, ("index_select", "np.take")),),
        resident_bytes=_SOURCE_BYTES,
    )


def workloads() -> list[Workload]:
    plain = partial(stock_loader, workers=0)
    peak = _made("made-peak", 4096, 3, 0, ())
    rows = {"128B": 128, "4kB": 4096, "64kB": 65536, "600kB": 602_112}
    return [
        _made("made", 1024, 4, 0, (Goal(4, (DEFAULT,)),)),
        _made("made-workers", 1024, 12, 2, (Goal(7, (DEFAULT,)),)),
        dataclasses.replace(peak, contenders={k: peak.contenders[k] for k in (OURS, DEFAULT)}),
        Workload(
            "file-rows",
            f"RowDataset, {{n}} x {FEATURES} float32 read from a cached file",
            512,
            FEATURE_BYTES,
            _File,
            {OURS: _file_rows, "BatchDataset": in_place, DEFAULT: plain},
            (Goal(1.1, ("BatchDataset",)),),
            footprint=8,
            also_ours=("BatchDataset",),
        ),
        Workload(
            "table",
            "TensorDataset of 500,000 x 32 float32 with labels, shuffled, batch {n}",
            1024,
            32 * 4 + 8,
            Table,
            {
                OURS: partial(in_place, shuffle=True),
                DEFAULT: partial(plain, shuffle=True),
                "loading nothing (the limit)": _load_nothing,
            },
            (Goal(25, (DEFAULT,)),),
        ),
        *(_gather_workload(k, size, min(1024, (8 << 20) // size), 1) for k, size in rows.items()),
        *(_gather_workload(k, size, (256 << 20) // size, 3) for k, size in rows.items()),
        Workload(
            "waiting",
            "BatchDataset(threads=8), {n} x (3, 64, 64) float32, each waiting 2 ms",
            128,
            nbytes((3, 64, 64), torch.float32),
            partial(Made, (3, 64, 64), 4, wait=0.002),
            {OURS: partial(in_place, threads=8), "threads=1": in_place},
            (Goal(6, ("threads=1",)),),
            also_ours=("threads=1",),
        ),
    ]
