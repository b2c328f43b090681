"""Large arrays go to the batch as a dataset makes them, unless anything else refers to them."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fastcollate
from fastcollate._user_code import large_fields
from support import assert_same

SHAPE, COUNT = (256, 1024), 12


class Making:
    def __init__(self, make):
        self.make, self.weakly_held = make, weakref.WeakValueDictionary()
        self.array, self.record = np.zeros(SHAPE, np.float32), {}
        self.tensor = torch.zeros(SHAPE)

    def __len__(self):
        return 2 * COUNT

    def __getitem__(self, index):
        value = self.make(self, index)
        return value if isinstance(value, dict) else {"x": value, "y": index}


def fresh_array(index):
    return np.full(SHAPE, index, np.float32)


def kept_and_edited_later(self, index):
    self.array += 1
    self.array = fresh_array(index)
    return self.array


def refilled_record(self, index):
    self.record["x"] = torch.full(SHAPE, index)
    return self.record


def weakly_cached(self, fresh):
    value = self.weakly_held.setdefault("key", fresh)
    value += 1
    return value


OWN = {
    "tensor": lambda self, i: torch.full(SHAPE, i),
    "view of a new tensor": lambda self, i: torch.arange(i, i + 2**18).view(SHAPE[::-1]).T,
    "array": lambda self, i: fresh_array(i).reshape(512, -1),
    "borrowed": lambda self, i: torch.from_numpy(fresh_array(i)),
}
SHARED = {
    "refilled tensor": lambda self, i: self.tensor.fill_(i),
    "view of a refilled tensor": lambda self, i: self.tensor.fill_(i)[:],
    "view of a refilled array": lambda self, i: np.add(self.array, 1, out=self.array)[:],
    "borrowed and refilled": lambda self, i: torch.from_numpy(np.add(self.array, 1, self.array)[:]),
    "kept": kept_and_edited_later,
    "kept and borrowed": lambda self, i: torch.from_numpy(kept_and_edited_later(self, i)),
    "from the middle on": lambda self, i: (
        self.tensor.fill_(i) if i % COUNT > 4 else self.tensor + 1
    ),
    "weakly held array": lambda self, i: weakly_cached(self, fresh_array(i)),
    "weakly held tensor": lambda self, i: weakly_cached(self, torch.full(SHAPE, i)),
    "view of a weakly held array": lambda self, i: weakly_cached(self, fresh_array(i))[:],
    "view of a weakly held tensor": lambda self, i: weakly_cached(self, torch.full(SHAPE, i))[:],
    "weakly held and borrowed": lambda self, i: torch.from_numpy(
        weakly_cached(self, fresh_array(i))
    ),
    "record": refilled_record,
    "ragged": lambda self, i: torch.ones(256 + (i == 5), 1024),
    "other dtype": lambda self, i: torch.full(SHAPE, i if i % 5 else 0.5),
}


def load(make, wrap):
    try:
        return list(wrap(DataLoader(Making(make), COUNT)))
    except RuntimeError:
        return None


@pytest.mark.parametrize("name", OWN | SHARED)
def test_batches_are_torchs(name):
    make = (OWN | SHARED)[name]
    assert_same(load(make, fastcollate.optimize), load(make, lambda loader: loader))


@pytest.mark.parametrize("name", OWN)
def test_own_arrays_are_dropped_at_once(name, monkeypatch):
    unless_alone, dropped = large_fields._unless_alone, []

    def spy(*arguments):
        kept = unless_alone(*arguments)
        dropped.append(kept is None)
        return kept

    monkeypatch.setattr(large_fields, "_unless_alone", spy)
    load(OWN[name], fastcollate.optimize)
    assert dropped == [True] * 2 * COUNT
