"""Whole shuffled epochs: our best set-up against torch's and each peer's."""

import importlib
import io
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as stock

from .._collate.api import pad, stack
from .._tuning.reading import read
from . import peers, rules
from .datasets import FEATURE_BYTES, FEATURES, Made, Table, in_place
from .peers import Case
from .stacking import DEFAULT, IMAGE, Resident, stock_loader
from .workload import OURS, CollateFunction, Goal, Trial, Workload, nbytes, worker_options

_Contender = Callable[[Case], Trial]
_STEP_SECONDS = 0.15


class _Clips(stock.Dataset[torch.Tensor]):
    def __init__(self, batch_size: int) -> None:
        self.clips, self.batch_size = rules.audio(4 * batch_size), batch_size

    def __len__(self) -> int:
        return 20 * self.batch_size

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.clips[index % len(self.clips)]


class _Jpegs(stock.Dataset[tuple[torch.Tensor, int]]):
    """Files in memory, each decoded and resized with Pillow."""

    def __init__(self, batch_size: int) -> None:
        image = importlib.import_module("PIL.Image")
        self.batch_size, self.files = batch_size, []
        for noise in np.random.default_rng(0).integers(0, 256, (64, 94, 125, 3), np.uint8):
            image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return 12 * self.batch_size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file = io.BytesIO(self.files[index % len(self.files)])
        picture = importlib.import_module("PIL.Image").open(file).resize(IMAGE[1:])
        return torch.from_numpy(np.array(picture)), index % 1000


def _case(make: Callable[[int], object], collate: CollateFunction, batch_size: int) -> Case:
    return Case(make(batch_size), collate)


def _stock(workers: int, collate: CollateFunction | None, case: Case) -> Trial:
    collate = collate or case.collate
    return stock_loader(case.dataset, workers=workers, shuffle=True, collate_fn=collate)


def _in_place(workers: int, case: Case) -> Trial:
    return in_place(case.dataset, workers=workers, shuffle=True)


def _indexed_by_batch(case: Case) -> Trial:
    """Indexes a TensorDataset with whole batches, which is the known way to make it fast."""
    return case.trial(stock.DataLoader(case.dataset, None, sampler=case.sampler))


def _epochs(
    name: str,
    description: str,
    size: int,
    sample_bytes: int,
    make: Callable[[int], object],
    ours: _Contender,
    *,
    collate: CollateFunction = stock.default_collate,
    ratio: float | None = None,
    needs: tuple[str, ...] = (),
) -> Workload:
    kind = getattr(make, "func", make)
    in_torch: dict[str, _Contender] = {
        "torch, 2 workers": partial(_stock, peers.WIDTH, None),
        "torch, no workers": partial(_stock, 0, None),
    }
    if kind is Table:
        in_torch["torch, indexed by batch"] = _indexed_by_batch
    every = peers.by_package(has_columns=hasattr(kind, "columns"))
    left_out = peers.missing(*every)
    found = (ways for package, ways in every.items() if package not in dict(left_out))
    others = {label: way for ways in found for label, way in ways.items()}
    goals = [Goal(0.95, tuple(in_torch))]
    if ratio:
        goals.append(Goal(ratio, (*in_torch, *others)))
    return Workload(
        f"epoch-{name}",
        f"shuffled epochs of {description}",
        size,
        sample_bytes,
        partial(_case, make, collate),
        {OURS: ours, **in_torch, **others},
        tuple(goals),
        footprint=16,
        runs_ahead=tuple(others),
        unbounded_under=("jemalloc",) * (kind is Made),
        needs=needs,
        left_out=left_out,
    )


def _behind_a_step(collate: CollateFunction | None, dataset: Resident) -> Trial:
    loader = stock.DataLoader(
        dataset, dataset.batch_size, num_workers=2, collate_fn=collate, **worker_options(2)
    )

    def step() -> None:
        for batch in loader:
            read(batch)
            time.sleep(_STEP_SECONDS)

    return Trial(step, len(loader), has_workers=True)


def workloads() -> list[Workload]:
    image_bytes = nbytes(IMAGE, torch.float32)
    images = partial(Resident, torch.float32, 20)
    return [
        _epochs(
            "images",
            f"{{n}} x {IMAGE} float32, resident",
            256,
            image_bytes,
            images,
            partial(_stock, 0, stack),
            ratio=4,
        ),
        _epochs(
            "made",
            f"{{n}} x {FEATURES} float32 made in __getitem__",
            1024,
            FEATURE_BYTES,
            partial(Made, FEATURES, 12),
            partial(_in_place, 2),
            ratio=4,
        ),
        _epochs(
            "table",
            "{n} rows of a table of 500,000 x 32 float32",
            1024,
            136,
            Table,
            partial(_in_place, 0),
        ),
        _epochs(
            "audio",
            "{n} x (200 to 3000, 80) float32, padded",
            128,
            960_000,
            _Clips,
            partial(_stock, 0, pad),
            collate=partial(pad_sequence, batch_first=True),
        ),
        Workload(
            "hidden",
            f"{{n}} x {IMAGE} float32, 2 workers, behind a training step of 150 ms",
            64,
            image_bytes,
            images,
            {OURS: partial(_behind_a_step, stack), DEFAULT: partial(_behind_a_step, None)},
            footprint=12,
        ),
        _epochs(
            "jpeg",
            "{n} JPEGs of 500 x 375, decoded and resized",
            64,
            nbytes(IMAGE, torch.uint8),
            _Jpegs,
            partial(_stock, 2, stack),
            needs=("PIL",),
        ),
    ]
