"""A user's program. It must run, and pass strict mypy: see test_typing.py."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastcollate
from fastcollate import Collate, Concat, Keep, Pad, Stack, Transform, WindowDataset

ONE, TWO = np.int64(1), np.int32(2)


def rules() -> None:
    images = [torch.ones(3, 4, 5)] * 2
    Stack(mean=torch.ones(3), std=np.ones(3), scale=np.float32(2))(images)
    Stack(mean=[0.5, 0.5, 0.5], std=(1, 2, 3), scale=torch.tensor(2.0))(images)
    Stack(mean=np.float32(1), std=[np.float32(1)] * 3)(tuple(images))
    Stack(permute=[TWO, 0, ONE], mean=torch.ones(3), channel_dim=ONE)(images)
    Pad(np.int64(-1), multiple_of=TWO, length=np.int64(4), mean=torch.ones(3))(images)
    Pad(torch.tensor(0.5), dims=[ONE, TWO], length=torch.Size([6, 6]))(images)
    Concat(dim=ONE, with_offsets=True)(iter(images))


def collate_functions() -> None:
    samples = [{"ids": [1], "name": "a", "image": torch.ones(2)}] * 2
    fields = {"ids": Pad(), "name": Keep(), "image": Transform(torch.neg)}
    Collate(fields, threads=TWO)(samples)
    Collate({"image": torch.stack, "ids": lambda column: column}, default=Keep())(samples)
    fastcollate.stack((np.ones(2), np.ones(2)), out=torch.empty(2, 2, dtype=torch.float64))
    fastcollate.configure(threads=TWO, memory_limit=np.int64(1 << 30))
    fastcollate.configure()


def datasets() -> None:
    fastcollate.BatchDataset([1, 2], threads=TWO)[[0, 1]]
    fastcollate.ArrayDataset(x=np.ones(2), y=torch.ones(2))[np.arange(2)]
    WindowDataset(np.arange(9), {"x": np.arange(2), "y": TWO}, stride=TWO, lengths=[ONE, 8])
    WindowDataset([1.0, 2.0, 3.0], {"x": (0, 1)}, lengths=np.array([3]))
    WindowDataset([torch.ones(4), torch.ones(5)], {"x": torch.arange(2)})
    WindowDataset({"a": [[1, 2], [3, 4]], "b": [np.ones(2)] * 2}, {"x": ("a", range(2)), "b": 0})


def tables() -> None:
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table({"a": [1.0], "b": [2.0]}), path := Path("table.parquet"))
    fastcollate.TableDataset(path, ("a", "b"))
    fastcollate.TableDataset([path], {"x": ["a", "b"], "y": "a"})


def loaders() -> None:
    list(fastcollate.DataLoader([1, 2], 2, num_workers=np.int64(0), worker_init_fn=print))
    list(fastcollate.DataLoader(np.ones((2, 3)), batch_sampler=[(0, 1)], device="cpu"))
    list(fastcollate.DataLoader(range(2), worker_init_fn=torch.manual_seed))
    loader = DataLoader(TensorDataset(torch.ones(2)), collate_fn=fastcollate.pad)
    fast = fastcollate.optimize(loader)
    fast.load_state_dict(fast.state_dict())
    loader = fastcollate.optimize(loader=fast, explain=False)
    dataset: TensorDataset = fastcollate.optimize(TensorDataset(torch.ones(2)))
    list(DataLoader(dataset))
    fastcollate.optimize([1, 2]).append(3)


if TYPE_CHECKING:
    fastcollate.tune(fastcollate.DataLoader([1]), memory_limit=np.int64(1 << 30)).best.keys()

    # Mistakes must still be found. Strict mypy reports an ignore that is not needed.
    fastcollate.optimize(3)  # type: ignore[call-overload]
    Stack(mean="0.5")  # type: ignore[arg-type]
    Pad(length=2.5)  # type: ignore[arg-type]
    Pad(side="top")  # type: ignore[arg-type]
    Collate({"x": 1})  # type: ignore[dict-item]
    WindowDataset(np.ones(2), {"x": 0.5})  # type: ignore[dict-item]
    fastcollate.DataLoader([1], num_workers="many")  # type: ignore[arg-type]
    fastcollate.DataLoader({1, 2})  # type: ignore[arg-type]
