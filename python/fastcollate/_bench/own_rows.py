"""Datasets whose own ``__getitem__`` only indexes what they hold, against `optimize` of them."""

import dataclasses
import importlib
import os
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.utils.data import Dataset

from .jobs import Loader, one_line, shuffled
from .workload import Workload

_BATCH_SIZE = 256
_WIDTH = 32


class _Tensors(Dataset[object]):
    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.x = torch.rand(100_000, _WIDTH, generator=generator)
        self.y = torch.randint(10, (len(self.x),), generator=generator)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, idx: int) -> object:
        return self.x[idx], self.y[idx]


class _Arrays(Dataset[object]):
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.x, self.y = random.random((50_000, _WIDTH)), random.integers(10, size=50_000)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, idx: int) -> object:
        x = torch.tensor(self.x[idx], dtype=torch.float32)
        y = torch.tensor(self.y[idx], dtype=torch.long)
        return x, y


class _Frame(Dataset[object]):
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.features = [f"feature_{number}" for number in range(_WIDTH)]
        pandas = importlib.import_module("pandas")
        self.df = pandas.DataFrame(random.random((4096, _WIDTH)), columns=self.features)
        self.df["label"] = random.integers(10, size=len(self.df))

    def __len__(self) -> int:
        return len(self.df)

    def __getitem__(self, idx: int) -> object:
        row = self.df.iloc[idx]
        x = torch.tensor(row[self.features].values, dtype=torch.float32)
        return x, torch.tensor(row["label"], dtype=torch.long)


class _Encodings(Dataset[object]):
    TOKENS = 128

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        ids = random.integers(30_000, size=(8192, self.TOKENS))
        mask = np.arange(self.TOKENS) < random.integers(8, self.TOKENS, (len(ids), 1))
        self.encodings = {
            "input_ids": (ids * mask).tolist(),
            "attention_mask": mask.astype(int).tolist(),
        }
        self.labels = random.integers(2, size=len(ids)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, idx: int) -> object:
        item = {key: torch.tensor(val[idx]) for key, val in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[idx])
        return item


class _Windows(Dataset[object]):
    def __init__(self) -> None:
        self.data = np.random.default_rng(0).random((50_000, 7), np.float32)
        self.seq_len, self.pred_len = 96, 24

    def __len__(self) -> int:
        return len(self.data) - self.seq_len - self.pred_len + 1

    def __getitem__(self, idx: int) -> object:
        end = idx + self.seq_len
        return self.data[idx:end], self.data[end : end + self.pred_len]


class _NpyFiles(Dataset[object]):
    def __init__(self) -> None:
        self.directory = tempfile.TemporaryDirectory()
        self.root, self.names = self.directory.name, [f"{number}.npy" for number in range(4096)]
        random = np.random.default_rng(0)
        for name in self.names:
            np.save(os.path.join(self.root, name), random.random(768, np.float32))
        self.labels = random.integers(10, size=len(self.names)).tolist()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, idx: int) -> object:
        embedding = np.load(os.path.join(self.root, self.names[idx]))
        return torch.from_numpy(embedding), self.labels[idx]


class _Hdf5(Dataset[object]):
    def __init__(self) -> None:
        h5py, random = importlib.import_module("h5py"), np.random.default_rng(0)
        self.directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        path = os.path.join(self.directory.name, "rows.h5")
        with h5py.File(path, "w") as file:
            file["x"] = random.random((20_000, 128), np.float32)
            file["y"] = random.integers(10, size=20_000)
        self.file = h5py.File(path, "r")
        self.x, self.y = self.file["x"], self.file["y"]

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, idx: int) -> object:
        return torch.from_numpy(self.x[idx]), self.y[idx]


def _loader(make: Callable[[], object], batch_size: int) -> Loader:
    return shuffled(make(), batch_size)


def _own(
    name: str, what: str, sample_bytes: int, make: Callable[[], object], ratio: float, *needs: str
) -> Workload:
    description = f"{what}, batch {{n}}"
    loader = partial(_loader, make)
    workload = one_line(f"everyday-{name}", description, _BATCH_SIZE, sample_bytes, loader, ratio)
    return dataclasses.replace(workload, needs=needs)


def workloads() -> list[Workload]:
    row_bytes = 4 * _WIDTH + 8
    return [
        _own("tensors", "x[i], y[i] on tensors", row_bytes, _Tensors, 8),
        _own("cast", "torch.tensor(x[i], dtype=...) on ndarrays", row_bytes, _Arrays, 10),
        _own("iloc", "df.iloc[i]", row_bytes, _Frame, 15, "pandas"),
        _own("encodings", "a tokenizer's lists of 128 tokens", 2056, _Encodings, 8),
        _own("windows", "windows of 96 and 24 steps x 7 float32", 3360, _Windows, 4),
        _own("npy", "a .npy file of 3 kB for each sample", 3080, _NpyFiles, 5),
        _own("hdf5", "rows of a contiguous HDF5 dataset", 520, _Hdf5, 10, "h5py"),
    ]
