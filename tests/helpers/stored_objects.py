"""Public objects whose pickles must keep opening.

``python tests/stored_objects.py FILE`` stores them with the installed release. It works in the
current folder, since one of them is a memmap: `test_compatibility.py` recreates that file.
"""

import contextlib
import io
import pickle
import sys

import numpy as np
import torch
from torch.utils.data import Subset

import fastcollate
from fastcollate import Collate, Concat, Keep, Pad, Stack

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


def store(path):
    np.save("grid.npy", GRID)
    mapped = np.load("grid.npy", "r")
    mapped.filename = "grid.npy"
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
    with open(path, "wb") as file:
        pickle.dump(stored, file, 4)


if __name__ == "__main__":
    import stored_objects  # so that the classes are stored under this module's name

    stored_objects.store(sys.argv[1])
