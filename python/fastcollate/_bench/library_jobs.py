"""Jobs like those in `jobs` that need another library. Each runs where that is installed."""

import dataclasses
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .._batch.columns import Indices
from .._datasets.table import TableDataset
from .jobs import EXPERT, Loader, by_hand, one_line, over, shuffled
from .workload import OURS, Trial, Workload, worker_options

_COLUMNS = [f"feature {number}" for number in range(30)]
_PATCH = (1, 96, 96, 96)


def _token_table(chunks: int) -> object:
    """Returns a Hugging Face dataset with that many chunks of 1,000 rows."""
    datasets, pa = import_module("datasets"), import_module("pyarrow")
    draw = np.random.default_rng(0)

    def chunk() -> object:
        offsets = np.cumsum([0, *draw.integers(16, 1025, 1000)], dtype=np.int32)
        ids = draw.integers(1, 50_000, offsets[-1])
        columns = {
            "input_ids": ids.astype("i4"),
            "attention_mask": np.ones_like(ids, "i1"),
            "labels": ids,
        }
        return pa.table({k: pa.ListArray.from_arrays(offsets, v) for k, v in columns.items()})

    return datasets.Dataset(pa.concat_tables(chunk() for _ in range(chunks)), fingerprint="tokens")


def _seq2seq(chunks: int, batch_size: int) -> Loader:
    tokenizers, transformers = import_module("tokenizers"), import_module("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return shuffled(_token_table(chunks), batch_size, collate_fn=collator)


def _flattening(batch_size: int) -> Loader:
    collator = import_module("transformers").DataCollatorWithFlattening()
    return shuffled(_token_table(4), batch_size, collate_fn=collator)


def graph_loader(in_memory: bool, batch_size: int) -> Loader:
    pyg = import_module("torch_geometric")
    graphs: Any = [
        pyg.data.Data(
            x=torch.rand(nodes, 9),
            edge_index=torch.randint(nodes, (2, 2 * nodes)),
            edge_attr=torch.rand(2 * nodes, 3),
            y=torch.rand(1),
        )
        for nodes in np.random.default_rng(0).integers(10, 41, 40 * batch_size).tolist()
    ]
    if in_memory:
        listed, graphs = graphs, pyg.data.InMemoryDataset()
        graphs.data, graphs.slices = graphs.collate(listed)
    loader: Loader = pyg.loader.DataLoader(graphs, batch_size, shuffle=True)
    return loader


class _Frame(Dataset[object]):
    """Reads arrays taken from a DataFrame once. ``frame.iloc[index]`` would be much slower."""

    def __init__(self, rows: int) -> None:
        columns = {name: np.random.default_rng(0).random(rows, np.float32) for name in _COLUMNS}
        self.frame = import_module("pandas").DataFrame(columns | {"label": np.arange(rows) % 10})
        self.x, self.y = self.frame[_COLUMNS].to_numpy(copy=True), self.frame["label"].to_numpy()

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> dict[str, object]:
        return {"x": self.x[index], "y": self.y[index]}

    def batch(self, indices: Indices) -> dict[str, torch.Tensor]:
        return {"x": torch.from_numpy(self.x[indices]), "y": torch.from_numpy(self.y[indices])}


def _frame(batch_size: int) -> Loader:
    return shuffled(_Frame(200_000), batch_size)


def _table_dataset(loader: Any) -> Trial:
    return over(TableDataset(loader.dataset.frame, {"x": _COLUMNS, "y": "label"}), loader)


def _patches(batch_size: int) -> Loader:
    monai = import_module("monai.data")
    samples = [
        [
            {key: monai.MetaTensor(torch.rand(_PATCH)) for key in ("image", "label")}
            for _ in range(4)
        ]
        for _ in range(2 * batch_size)
    ]
    loader: Loader = monai.DataLoader(
        samples * 8, 2, batch_size=batch_size, shuffle=True, **worker_options(2)
    )
    return loader


def workloads() -> list[Workload]:
    tokens = "optimize, three Arrow columns of 16 to 1,024 tokens"
    graphs = "graphs of 10 to 40 nodes, batch {n}"
    by_libraries = {
        ("datasets", "transformers"): [
            one_line(
                "job-seq2seq",
                f"{tokens}, DataCollatorForSeq2Seq, batch {{n}}",
                32,
                24_000,
                partial(_seq2seq, 4),
                40,
            ),
            one_line(
                "job-seq2seq-tenfold",
                "the same, with ten times the rows and chunks",
                32,
                24_000,
                partial(_seq2seq, 40),
                40,
            ),
            one_line(
                "job-flattening",
                f"{tokens}, DataCollatorWithFlattening, batch {{n}}",
                32,
                12_000,
                _flattening,
                20,
            ),
        ],
        ("torch_geometric",): [
            one_line(
                "job-graphs",
                f"optimize, an InMemoryDataset of {graphs}",
                128,
                2500,
                partial(graph_loader, True),
                15,
            ),
            one_line(
                "job-graph-list",
                f"optimize, a list of {graphs}",
                128,
                2500,
                partial(graph_loader, False),
                1,
            ),
        ],
        ("pandas", "pyarrow"): [
            one_line(
                "job-frame",
                "TableDataset, 30 float columns of a DataFrame and a label, batch {n}",
                1024,
                128,
                _frame,
                15,
                others={OURS: _table_dataset, EXPERT: by_hand},
            ),
        ],
        ("monai",): [
            one_line(
                "job-patches",
                "optimize, four 96³ MetaTensor images and labels a sample, batch {n}, 2 workers",
                4,
                8 * 4 * 96**3,
                _patches,
                4,
                footprint=14,
            ),
        ],
    }
    return [
        dataclasses.replace(workload, needs=names)
        for names, listed in by_libraries.items()
        for workload in listed
    ]
