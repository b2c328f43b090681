"""Datasets and optimized loaders that have been used, and so hold cached helpers.

``python tests/helpers/stored_used.py FILE`` stores them with the installed release, each beside
its batches. It works in the current folder.
"""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import fastcollate
import stored_objects
from stored_objects import GRID

TOKENS = [{"input_ids": [2, 3, 4][:n], "label": n} for n in (1, 3, 2, 2)]


def write_files():
    np.save("grid.npy", GRID)
    with contextlib.suppress(ImportError):
        from PIL import Image

        for label in range(2):
            Path(f"images/{label}").mkdir(parents=True)
            pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3) + label
            Image.fromarray(pixels).save(f"images/{label}/image.png")


def _optimized(dataset, collate_fn=None):
    return fastcollate.optimize(DataLoader(dataset, 2, collate_fn=collate_fn))


def _torch():
    mapped = np.load("grid.npy", "r")
    yield from stored_objects.datasets(mapped).values()
    yield fastcollate.WindowDataset(mapped, {"past": range(-2, 0)})
    yield _optimized(torch.utils.data.Subset(fastcollate.ArrayDataset(GRID), [3, 1, 2]))
    yield _optimized(list(GRID), np.stack)


def _pyarrow():
    import pyarrow as pa

    yield fastcollate.TableDataset(pa.table({"x": [0.5, 1.5], "t": [[1], [2, 3]]}))


def _torchvision():
    from torchvision import datasets, transforms

    steps = transforms.Compose([transforms.CenterCrop(2), transforms.ToTensor()])
    yield _optimized(datasets.ImageFolder("images", steps))
    yield DataLoader(datasets.ImageFolder("images", fastcollate.Transform(steps)), 2)


def _datasets():
    import datasets

    hub = datasets.Dataset.from_dict({"x": [0.5, 1.5, 2.5]}).with_format("torch")
    yield _optimized(hub)
    yield fastcollate.TableDataset(hub)


def _transformers():
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({"[PAD]": 0}, unk_token="[PAD]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="[PAD]"
    )
    yield _optimized(TOKENS[2:], transformers.default_data_collator)
    yield _optimized(TOKENS, transformers.DataCollatorWithPadding(tokenizer))


def _torch_geometric():
    from torch_geometric import data, loader

    edges = torch.tensor([[0], [1]])
    graphs = [data.Data(x=torch.tensor(GRID[:n]), edge_index=edges) for n in (2, 3, 4)]
    stored = data.InMemoryDataset()
    stored.data, stored.slices = stored.collate(graphs)
    yield fastcollate.optimize(loader.DataLoader(stored, 2))


def _monai():
    from monai.data import list_data_collate

    yield _optimized([{"x": row} for row in torch.tensor(GRID)], list_data_collate)


# Each function yields the objects that need one library.
SOURCES = {
    make.__name__[1:]: make
    for make in (_torch, _pyarrow, _torchvision, _datasets, _transformers, _torch_geometric, _monai)
}


def epoch(source):
    """Returns all the batches, with those of a library's own mapping class as dicts."""
    batches = stored_objects.epoch(source)
    return [{key: b[key] for key in sorted(b.keys())} if hasattr(b, "keys") else b for b in batches]


def store(path):
    write_files()
    folder, stored = os.getcwdb(), {}
    for library, make in SOURCES.items():
        used = [(source, epoch(source)) for source in make()]
        stored[library] = pickle.dumps(used, 4).replace(folder, b".".ljust(len(folder), b"/"))
    public = {name: getattr(fastcollate, name) for name in fastcollate.__all__}
    errors = [kind("message") for kind in fastcollate.CollateError.__subclasses__()]
    stored |= {"public": pickle.dumps(public, 4), "errors": pickle.dumps(errors, 4)}
    Path(path).write_bytes(pickle.dumps(stored, 4))


if __name__ == "__main__":
    store(sys.argv[1])
