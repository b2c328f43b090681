"""Public objects whose pickles must keep opening.

``python tests/helpers/stored_objects.py FILE`` stores them with the installed release. It works in
the current folder, since some of them are memmaps: `test_compatibility.py` recreates that file.
"""

import contextlib
import io
import os
import pickle
import sys

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import fastcollate
from fastcollate import Collate, Concat, Keep, Pad, Stack, TableDataset, WindowDataset

GRID = np.arange(24, dtype=np.float32).reshape(6, 4)


class Stateful(list):
    epoch = 3

    def state_dict(self):
        return {"epoch": self.epoch}


class Rows(fastcollate.RowDataset):
    def __len__(self):
        return 6

    def fill(self, index, row):
        row["x"][:2] = index
        row["more"][0][...] = -index
        row["more"][1][...] = index


def collate_functions():
    """Each with samples that it takes."""
    images = [np.full((2, 2, 3), value, np.uint8) for value in (1, 200)]
    lists = [[1, 2, 3], [4]]
    rules = {"a": Pad(-1), ("b", 0): Concat(), "c": Keep()}
    return {
        "stack": (fastcollate.stack, images),
        "pad": (fastcollate.pad, lists),
        "Stack": (Stack(permute=(2, 0, 1), scale=0.5, mean=(1, 2, 3), std=2), images),
        "Pad": (Pad(7, side="left", multiple_of=2, dtype=torch.int32, with_mask=True), lists),
        "Concat": (Concat(with_offsets=True), lists),
        "Keep": (Keep(), lists),
        "Collate": (
            Collate(rules, default=Stack(dtype=torch.float16), drop_none=True, threads=1),
            [None, *({"a": x, "b": (x,), "c": x, "d": GRID[0]} for x in lists)],
        ),
    }


def datasets(mapped):
    like = {"x": torch.zeros(3), "more": (np.zeros(2, np.int16), 0)}
    return {
        "ArrayDataset": fastcollate.ArrayDataset(x=GRID, y=torch.arange(6)),
        "memmap": fastcollate.ArrayDataset(mapped[:, 1::2]),
        "BatchDataset": fastcollate.BatchDataset(Stateful(GRID), threads=2),
        "RowDataset": Rows(like, zero=True),
        "Subset": fastcollate.BatchDataset(Subset(Rows(like, zero=True), [5, 4, 3, 2, 1, 0])),
    }


def loaders():
    data = fastcollate.ArrayDataset(GRID)
    return {
        "no workers": fastcollate.DataLoader(data, 4, device="cpu"),
        "split": fastcollate.DataLoader(data, 4, num_workers=2, split_batches=True),
        "threads": fastcollate.DataLoader(data, 4, num_workers=2, worker_method="thread"),
    }


def _tables():
    """An Arrow file is left out: it pickles as its inode, which no checkout has."""
    import datasets
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    from pyarrow import parquet

    columns = {"x": [0.5, None, 2.5], "n": [3, 1, 2], "s": ["a", "é", ""], "t": [[1], [2, 3], []]}
    arrow = pa.table(columns)
    parquet.write_table(arrow, "rows.parquet")
    kinds = {"kind": pd.Categorical(["b", "a", "b"]), "number": pd.Categorical([0, 2, 2])}
    records = [{"a": GRID[n], "t": torch.arange(n), "n": n, "d": {"e": n / 2}} for n in range(3)]
    hub = datasets.Dataset.from_dict(columns | {"x": [0.5, 1.5, 2.5]}).select([2, 0, 1])
    return {
        "Arrow table": (TableDataset(pa.concat_tables([arrow, arrow[1:]])), "pyarrow"),
        "fields": (TableDataset(arrow, {"matrix": ["x", "n"], "text": "s"}), "pyarrow"),
        "Parquet": (TableDataset("rows.parquet"), "pyarrow"),
        "pandas": (TableDataset(pd.DataFrame(columns | kinds)), "pyarrow"),
        "polars": (TableDataset(pl.DataFrame(columns)), "pyarrow"),
        "records": (TableDataset(records), "pyarrow"),
        "Hugging Face": (TableDataset(hub.with_format("torch"), ["x", "t"]), "datasets"),
    }


def _windows(mapped):
    import pandas as pd

    windows = {"past": range(-2, 0), "gaps": [0, 1, -1], "now": 0}
    named = {"a": [-1, 0], "next": ("b", range(2))}
    frame = pd.DataFrame(GRID, columns=list("abcd"))
    return {
        "windows of an array": WindowDataset(GRID, windows, stride=2),
        "windows of a memmap": WindowDataset([mapped[:, 1:], mapped[1:, :3]], windows),
        "windows of tensors": WindowDataset([torch.arange(5), torch.arange(7)], windows),
        "episodes": WindowDataset(
            {"a": GRID, "b": GRID[:, 0]}, named, lengths=[2, 4], edges="clamp"
        ),
        "windows of a frame": WindowDataset(frame, named),
        "windows of frames": WindowDataset([frame, frame[1:]], windows),
    }


def _more_loaders():
    from torchvision import transforms

    rows = TensorDataset(torch.tensor(GRID), torch.arange(6))
    joined = Subset(ConcatDataset([rows, rows]), [11, 0, 7, 2, 3])
    seeded = {"shuffle": True, "generator": torch.Generator().manual_seed(5)}
    used = {
        "iterated": fastcollate.DataLoader(rows, 4, **seeded),
        "iterated with workers": fastcollate.DataLoader(rows, 4, num_workers=2),
        "optimized and iterated": fastcollate.optimize(torch.utils.data.DataLoader(joined, 2)),
    }
    for loader in used.values():
        list(loader)
    next(iter(left := fastcollate.DataLoader(fastcollate.BatchDataset(rows), 2)))
    unused = fastcollate.optimize(torch.utils.data.DataLoader(rows, 4))
    own = fastcollate.optimize(torch.utils.data.DataLoader(list(GRID), 4, collate_fn=np.stack))
    used |= {"left early": left, "optimized": unused, "optimized with a collate function": own}
    images = torch.arange(96, dtype=torch.uint8).reshape(2, 3, 4, 4)
    crop = Collate({0: fastcollate.Transform(transforms.CenterCrop(2))})
    cropped = fastcollate.DataLoader(fastcollate.ArrayDataset(images), 2, collate_fn=crop)
    return {name: (each, "torch") for name, each in used.items()} | {
        "Transform": (cropped, "torchvision")
    }


def epoch(source):
    """Returns all the batches of a loader, or of a dataset with its ragged fields padded."""
    if not isinstance(source, torch.utils.data.DataLoader):
        source = fastcollate.DataLoader(source, 2, collate_fn=fastcollate.pad)
    return list(source)


def _with_their_batches(mapped):
    """Each is a pickle of its own, beside the library that opening it needs."""
    windows = {name: (each, "torch") for name, each in _windows(mapped).items()}
    sources = _tables() | windows | _more_loaders()
    return {
        name: (library, pickle.dumps(source, 4), epoch(source))
        for name, (source, library) in sources.items()
    }


def store(path):
    np.save("grid.npy", GRID)
    mapped = np.load("grid.npy", "r")
    functions = {name: function for name, (function, _) in collate_functions().items()}
    batches = {name: functions[name](samples) for name, (_, samples) in collate_functions().items()}
    with contextlib.redirect_stdout(io.StringIO()):
        report = fastcollate.tune(loaders()["no workers"], seconds=5)
    try:
        fastcollate.stack([GRID, GRID[1:]])
    except fastcollate.CollateError as caught:
        error = caught
    stored = {"functions": functions, "batches": batches, "datasets": datasets(mapped)}
    stored |= {"loaders": loaders(), "report": (report, str(report)), "error": error}
    stored["sources"] = _with_their_batches(mapped)
    # A memmap pickles as its absolute path. A relative one of the same length opens anywhere.
    folder = os.getcwdb()
    with open(path, "wb") as file:
        file.write(pickle.dumps(stored, 4).replace(folder, b".".ljust(len(folder), b"/")))


if __name__ == "__main__":
    import stored_objects  # so that the classes are stored under this module's name

    stored_objects.store(sys.argv[1])
