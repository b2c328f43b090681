"""Workloads for `stack`: single calls, and the stock DataLoader."""

import dataclasses
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from .._collate.api import Collate, stack
from .._memory import settings
from .._tuning.reading import read
from .workload import (
    CUDA,
    LIMIT,
    OURS,
    Contender,
    Goal,
    Trial,
    Workload,
    bare_call,
    call,
    epoch,
    nbytes,
    tensors,
    worker_options,
)

Samples = list[torch.Tensor]
IMAGE = (3, 224, 224)
DEFAULT = "default_collate"
_REUSED = "torch.stack(out=reused)"
_NUMPY = ("np.stack", "np.array")
_RESIDENT_BYTES = 300 << 20  # well past the cache


def _row_loop(samples: Samples) -> torch.Tensor:
    batch = torch.empty(len(samples), *samples[0].shape, dtype=samples[0].dtype)
    for row, sample in enumerate(samples):
        batch[row] = sample
    return batch


def _stack_into_reused(samples: Samples) -> Trial:
    return call(partial(torch.stack, out=torch.stack(samples)), samples)


def _numpy_stack(samples: Samples) -> Trial:
    return call(np.stack, [sample.numpy() for sample in samples])


def _numpy_array(samples: Samples) -> object:
    return np.array([sample.numpy() for sample in samples])


def _flat_copy(samples: Samples) -> Trial:
    """Times a copy between two reused arrays, by torch, the C library or us: the fastest one."""
    source = np.ones(sum(sample.nbytes for sample in samples), np.uint8)
    target = source.copy()
    source_tensor, target_tensor = torch.from_numpy(source), torch.from_numpy(target)
    threads = settings.share().threads
    pool = ThreadPoolExecutor(threads)
    parts = np.array_split(target, threads), np.array_split(source, threads)
    ways: list[Callable[[], object]] = [
        partial(np.copyto, target, source),
        lambda: list(pool.map(np.copyto, *parts)),
        partial(stack, [source], out=target_tensor[None]),
        partial(target_tensor.copy_, source_tensor),
    ]
    fastest = min(ways, key=lambda way: min(timeit.repeat(way, number=1, repeat=4)))
    return Trial(lambda: (fastest(), read(target)))


def _after_parallel_op(contender: Callable[[Samples], Trial], samples: Samples) -> Trial:
    """Runs a torch operation before each step. Torch's threads then spin, and take our cores."""
    return contender(samples)._replace(before=torch.ones(1 << 20).sin_)


def large(name: str, size: int, shape: Sequence[int], dtype: torch.dtype) -> Workload:
    """Returns a workload that compares every usual way to stack tensors of one shape."""
    contenders: dict[str, Contender] = {
        OURS: partial(call, stack),
        DEFAULT: partial(call, default_collate),
        "torch.stack": partial(call, torch.stack),
        "row loop": partial(call, _row_loop),
        _REUSED: _stack_into_reused,
        _NUMPY[0]: _numpy_stack,
        _NUMPY[1]: partial(call, _numpy_array),
        LIMIT: _flat_copy,
    }
    if not hasattr(np, _dtype_name(dtype)):
        contenders = {key: value for key, value in contenders.items() if key not in _NUMPY}
    description = f"{{n}} x {tuple(shape)} {_dtype_name(dtype)}"
    data = partial(tensors, shape, dtype)
    return Workload(name, description, size, nbytes(shape, dtype), data, contenders)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _large_with_goals(base: Workload) -> list[Workload]:
    goals = Goal(4, ("torch.stack",)), Goal(3.5, _NUMPY), Goal(1.4, (_REUSED,)), Goal(0.9, (LIMIT,))
    busy = dataclasses.replace(
        base,
        name=f"{base.name}-after-op",
        description=f"{base.description}, right after a parallel torch operation",
        contenders={k: partial(_after_parallel_op, base.contenders[k]) for k in (OURS, _REUSED)},
        goals=(Goal(1, (_REUSED,)),),
    )
    return [dataclasses.replace(base, goals=goals), busy]


def _against_default(
    name: str,
    description: str,
    size: int,
    sample_bytes: int,
    data: Callable[[int], object],
    ratio: float = 0.9,
) -> Workload:
    run = call if size * sample_bytes > 1 << 19 else bare_call
    contenders = {OURS: partial(run, stack), DEFAULT: partial(run, default_collate)}
    goals = (Goal(ratio, (DEFAULT,)),)
    return Workload(name, description, size, sample_bytes, data, contenders, goals)


def _small(name: str, size: int, shape: Sequence[int], dtype: torch.dtype) -> Workload:
    base = large(name, size, shape, dtype)
    return _against_default(name, base.description, size, base.sample_bytes, base.data)


def _labelled_arrays(count: int) -> list[tuple[object, int]]:
    return [(t.numpy().copy(), i) for i, t in enumerate(tensors((5, 7, 7), torch.float32, count))]


def _permuted_images(count: int) -> Samples:
    return [image.permute(2, 0, 1) for image in tensors((224, 224, 3), torch.uint8, count)]


def _strings(count: int) -> list[str]:
    return [f"sentence {i}" for i in range(count)]


class Resident(Dataset[tuple[torch.Tensor, int]]):
    """Labelled images that are already in memory, repeated to fill the epoch."""

    def __init__(self, dtype: torch.dtype, batches: int, batch_size: int) -> None:
        self.images = tensors(IMAGE, dtype, _RESIDENT_BYTES // nbytes(IMAGE, dtype))
        self.batches, self.batch_size = batches, batch_size

    def __len__(self) -> int:
        return self.batches * self.batch_size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % len(self.images)], index % 1000

    def columns(self) -> tuple[torch.Tensor, ...]:
        return torch.stack(self.images), torch.arange(len(self.images))


def stock_loader(dataset: Any, *, workers: int, persistent: bool = True, **options: Any) -> Trial:
    """Times an epoch of torch's DataLoader over a dataset that has a `batch_size` attribute."""
    options.update(worker_options(workers, persistent=persistent))
    loader = DataLoader(dataset, dataset.batch_size, num_workers=workers, **options)
    return epoch(loader, len(loader), has_workers=workers > 0)


def _loader(
    name: str, size: int, dtype: torch.dtype, batches: int, ratio: float, *, persistent: bool
) -> Workload:
    run = partial(stock_loader, workers=2, persistent=persistent)
    kind = "persistent workers" if persistent else f"workers restarted every {batches} batches"
    return Workload(
        name,
        f"DataLoader, 2 {kind}, {{n}} x {IMAGE} {_dtype_name(dtype)} with labels",
        size,
        nbytes(IMAGE, dtype),
        partial(Resident, dtype, batches),
        {OURS: partial(run, collate_fn=stack), DEFAULT: run},
        (Goal(ratio, (DEFAULT,)),),
        footprint=12,
    )


def _collate_then_pin(samples: Samples) -> object:
    return default_collate(samples).pin_memory()


def _pinned(images: Workload, loader: Workload) -> list[Workload]:
    pinning = Collate(pin_memory=True)
    run = partial(stock_loader, workers=2, pin_memory=True)
    variants: list[tuple[Workload, Contender, Contender]] = [
        (images, partial(call, pinning), partial(call, _collate_then_pin)),
        (loader, partial(run, collate_fn=pinning), run),
    ]
    return [
        dataclasses.replace(
            base,
            name=f"{base.name}-pinned",
            description=f"{base.description}, pinned",
            contenders={OURS: ours, DEFAULT: theirs},
            goals=(),
            needs=(CUDA,),
        )
        for base, ours, theirs in variants
    ]


def workloads() -> list[Workload]:
    images = large("images", 256, IMAGE, torch.float32)
    tenfold = large("images-tenfold", 2560, IMAGE, torch.float32)
    loader = _loader("loader-float32", 256, torch.float32, 20, 4, persistent=True)
    pairs = "{n} x ((5, 7, 7) float32 ndarray, int)"
    permuted = "{n} x (224, 224, 3) uint8, permuted to CHW"
    return [
        *_large_with_goals(large("features", 4096, (120, 1024), torch.float32)),
        *_large_with_goals(large("frames", 4096, (3, 120, 1024), torch.uint8)),
        *_large_with_goals(images),
        dataclasses.replace(tenfold, contenders={k: tenfold.contenders[k] for k in (OURS, LIMIT)}),
        _against_default("permuted", permuted, 256, 224 * 224 * 3, _permuted_images),
        _against_default("pairs", pairs, 1024, 988, _labelled_arrays, ratio=8),
        _small("cached", 16, (3, 64, 64), torch.float32),
        _small("medium", 32, IMAGE, torch.uint8),
        _small("tokens", 32, (512,), torch.int64),
        _small("tiny", 256, (1,), torch.float32),
        _small("single", 1, (8,), torch.float32),
        _against_default("strings", "{n} strings", 32, 11, _strings),
        loader,
        _loader("loader-uint8", 64, torch.uint8, 200, 4, persistent=True),
        _loader("loader-restarted", 256, torch.float32, 40, 2, persistent=False),
        *_pinned(images, loader),
    ]
