"""Workloads for fastcollate.DataLoader, each against torch's with the same arguments."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch.utils import data as stock

from .._collate.api import stack
from .._dataloader import DataLoader
from .._tuning.reading import read
from .datasets import FEATURE_BYTES, FEATURES, Made
from .stacking import IMAGE, Resident
from .workload import (
    CUDA,
    OURS,
    START_METHOD,
    TORCH,
    Contender,
    Goal,
    Trial,
    Workload,
    epoch,
    nbytes,
    tensors,
)

_VOLUMES = (4, 512, 512), (3, 1024, 1024)
_TUPLES, _ITEMS = 2_000_000, 100_000
_SAVE_EVERY = 25
_MakeLoader = Callable[..., stock.DataLoader[object]]


def _make(
    kind: _MakeLoader, dataset: object, options: dict[str, object]
) -> stock.DataLoader[object]:
    if options.get("worker_method") != "thread":
        options = {"multiprocessing_context": START_METHOD} | options
    return kind(dataset, **options)


def _epoch(kind: _MakeLoader, dataset: object, **options: object) -> Trial:
    loader = _make(kind, dataset, options)
    return epoch(loader, len(loader), has_workers=True)


def _first_batch(kind: _MakeLoader, dataset: object, **options: object) -> Trial:
    loader, running = _make(kind, dataset, options), []

    def step() -> None:
        running.append(iter(loader))
        next(running[0])

    return Trial(step, after=running.clear, has_workers=True)


def _against_torch(
    run: Callable[..., Trial], ours: Mapping[str, object], **options: object
) -> dict[str, Contender]:
    return {
        OURS: partial(run, DataLoader, **{**options, **ours}),
        TORCH: partial(run, stock.DataLoader, **options),
    }


def _volumes(_: int) -> list[tuple[torch.Tensor, ...]]:
    return list(zip(*(tensors(shape, torch.float32, 161) for shape in _VOLUMES), strict=True))


def _big_samples(persistent: bool) -> Workload:
    kind = "persistent" if persistent else "restarted"
    sample_bytes = sum(nbytes(shape, torch.float32) for shape in _VOLUMES)
    return Workload(
        f"volumes-{kind}",
        f"161 x {_VOLUMES} float32, batch {{n}}, 2 {kind} workers",
        1,
        sample_bytes,
        _volumes,
        _against_torch(_epoch, {}, num_workers=2, persistent_workers=persistent),
        (Goal(3, (TORCH,)),),
        resident_bytes=161 * sample_bytes,
    )


class _Listing(stock.Dataset[tuple[str, int]]):
    def __init__(self, _: int) -> None:
        self.entries = [(f"images/{i:08}.jpg", i % 1000) for i in range(_TUPLES)]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.entries[index]


def _start_up(name: str, description: str, ratio: float, **ours: object) -> Workload:
    options = {"batch_size": 32, "num_workers": 4, "multiprocessing_context": "spawn"}
    contenders = _against_torch(_first_batch, ours, **options)
    title = f"first batch from a list of 2 million tuples, {description}"
    return Workload(
        name, title, 32, 27, _Listing, contenders, (Goal(ratio, (TORCH,)),), resident_bytes=3 << 30
    )


def _batched(
    run: Callable[..., Trial], kind: _MakeLoader, dataset: Made, **options: object
) -> Trial:
    return run(kind, dataset, batch_size=dataset.batch_size, **options)


def _split() -> list[Workload]:
    title = f"split_batches, 4 workers, {{n}} x {FEATURES} float32"
    ours = {"split_batches": True}
    return [
        Workload(
            "split",
            f"{title} made in __getitem__",
            1024,
            FEATURE_BYTES,
            partial(Made, FEATURES, 16),
            _against_torch(partial(_batched, _epoch), ours, num_workers=4, persistent_workers=True),
            (Goal(6, (TORCH,)), Goal(3, (TORCH,), "peak_bytes")),
            footprint=20,
        ),
        Workload(
            "split-first-batch",
            f"first batch, {title}, each waiting 2 ms",
            1024,
            FEATURE_BYTES,
            partial(Made, FEATURES, 16, wait=0.002),
            _against_torch(partial(_batched, _first_batch), ours, num_workers=4),
            (Goal(3, (TORCH,)),),
            footprint=20,
        ),
    ]


class _Stream(stock.IterableDataset[tuple[str, int]]):
    def __init__(self, _: int) -> None:
        pass

    def __len__(self) -> int:
        return _ITEMS

    def __iter__(self) -> Iterator[tuple[str, int]]:
        worker = stock.get_worker_info()
        assert worker is not None
        return (("foo", i) for i in range(worker.id, _ITEMS, worker.num_workers))


def _items(kind: _MakeLoader, dataset: _Stream, **options: object) -> Trial:
    loader = _make(kind, dataset, options)
    return Trial(lambda: sum(i for _, i in loader), _ITEMS, has_workers=True)


class _Augmented(stock.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, batch_size: int) -> None:
        self.batch_size, self._image = batch_size, torch.rand(3, 40, 40)

    def __len__(self) -> int:
        return 4 * _SAVE_EVERY * self.batch_size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = torch.randint(8, (2,)).tolist()
        return self._image[:, top : top + 32, left : left + 32] * 2, index


def _saving(kind: _MakeLoader, workers: int, dataset: _Augmented) -> Trial:
    options = {"num_workers": workers, "persistent_workers": True} if workers else {}
    loader = kind(dataset, dataset.batch_size, shuffle=True, collate_fn=stack, **options)

    def step() -> None:
        for number, batch in enumerate(loader):
            read(batch)
            if type(loader) is DataLoader and number % _SAVE_EVERY == 0:
                loader.state_dict()

    return Trial(step, len(loader), has_workers=workers > 0)


def _state(workers: int) -> Workload:
    stateless = f"{TORCH} with stack"
    return Workload(
        f"state-{workers}",
        f"state_dict every {_SAVE_EVERY} batches of {{n}} random crops, {workers} workers",
        128,
        nbytes((3, 32, 32), torch.float32),
        _Augmented,
        {
            OURS: partial(_saving, DataLoader, workers),
            stateless: partial(_saving, stock.DataLoader, workers),
        },
        (Goal(0.98, (stateless,)),),
        also_ours=(stateless,),
    )


def _to_device(kind: _MakeLoader, dataset: Resident, **options: object) -> Trial:
    loader = _make(kind, dataset, options | {"batch_size": dataset.batch_size})

    def step() -> None:
        for images, _ in loader:
            images.to("cuda", non_blocking=True).sum()
        torch.cuda.synchronize()

    return Trial(step, len(loader), has_workers=True)


def workloads() -> list[Workload]:
    threads = {"worker_method": "thread", "multiprocessing_context": None}
    pinned = {"num_workers": 2, "persistent_workers": True, "pin_memory": True}
    return [
        _big_samples(persistent=False),
        _big_samples(persistent=True),
        _start_up("start-threads", "4 threads against 4 spawned workers", 50, **threads),
        _start_up("start-spawn", "4 spawned workers", 1.5),
        *_split(),
        _state(0),
        _state(2),
        Workload(
            "stream",
            '100,000 ("foo", i) items, 4 workers, batch_size=None',
            1,
            11,
            _Stream,
            _against_torch(_items, {}, batch_size=None, num_workers=4),
            (Goal(10, (TORCH,)),),
        ),
        Workload(
            "transfer",
            f"to the GPU, 2 persistent workers, {{n}} x {IMAGE} float32 with labels",
            256,
            nbytes(IMAGE, torch.float32),
            partial(Resident, torch.float32, 20),
            _against_torch(_to_device, {"device": "cuda"}, **pinned),
            footprint=20,
            needs=(CUDA,),
        ),
    ]
