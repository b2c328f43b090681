"""`tune` against a full sweep: the epoch of the settings that each picks, and the search's time."""

import itertools
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import Dataset

from .._dataloader import DataLoader
from .._tuning.api import measure
from .datasets import Made
from .stacking import IMAGE, Resident
from .workload import OURS, START_METHOD, Goal, Trial, Workload, epoch, nbytes

_SWEEP = "full sweep"
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)


class _Computing(Dataset[int]):
    """Each sample takes `steps` turns of a Python loop."""

    def __init__(self, steps: int, batches: int, batch_size: int) -> None:
        self.steps, self.batches, self.batch_size = steps, batches, batch_size

    def __len__(self) -> int:
        return self.batches * self.batch_size

    def __getitem__(self, index: int) -> int:
        return index + sum(step % 7 for step in range(self.steps))


_Dataset = _Computing | Made | Resident


def _loader(dataset: _Dataset, **options: Any) -> DataLoader[object]:
    options["multiprocessing_context"] = START_METHOD if options["num_workers"] else None
    return DataLoader(dataset, dataset.batch_size, **options)


def _trial(dataset: _Dataset, options: dict[str, object]) -> Trial:
    loader = _loader(dataset, **options)
    return epoch(loader, len(loader), has_workers=True)


def _tuned(dataset: _Dataset) -> Trial:
    return _trial(dataset, measure(_loader(dataset, num_workers=1), 30, None, False, False).best)


def _swept(dataset: _Dataset) -> Trial:
    """Picks the settings by running two epochs of each, of which the second counts."""
    names = "num_workers", "persistent_workers", "prefetch_factor"
    grid = [(0, False, None), *itertools.product(_COUNTS, (False, True), (2, 4))]

    def seconds(options: dict[str, object]) -> float:
        return timeit.repeat(_trial(dataset, options).step, number=1, repeat=2)[-1]

    return _trial(dataset, min((dict(zip(names, row, strict=True)) for row in grid), key=seconds))


def workloads() -> list[Workload]:
    small = (3, 32, 32)
    cases: dict[str, tuple[str, int, int, Callable[[int], _Dataset]]] = {
        "cpu": ("CPU-bound", 32, 8, partial(_Computing, 10_000, 100)),
        "io": (
            "I/O-bound",
            16,
            nbytes(small, torch.float32),
            partial(Made, small, 100, wait=0.002),
        ),
        "copy": (
            "copy-bound",
            64,
            nbytes(IMAGE, torch.float32),
            partial(Resident, torch.float32, 100),
        ),
        "trivial": ("trivial", 32, 8, partial(_Computing, 0, 2000)),
    }
    return [
        Workload(
            f"tune-{name}",
            f"the settings found for a dataset that is {kind}, batch {{n}}",
            size,
            sample_bytes,
            data,
            {OURS: _tuned, _SWEEP: _swept},
            (Goal(0.9, (_SWEEP,)), Goal(5, (_SWEEP,), "setup_seconds")),
            footprint=100,
            also_ours=(_SWEEP,),
        )
        for name, (kind, size, sample_bytes, data) in cases.items()
    ]
