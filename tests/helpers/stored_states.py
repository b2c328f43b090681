"""Loaders whose saved states must keep loading.

``python tests/helpers/stored_states.py FILE`` stores those of the installed release.
"""

import itertools
import random
import sys

import torch
from torch.utils import data as stock

from fastcollate import DataLoader
from resuming import PERSISTENT, seed


class Noisy(stock.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, torch.rand(())


class Counting(Noisy):
    place = 0

    def __getitem__(self, index):
        self.place += 1
        return index, self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Shuffled(stock.IterableDataset):
    def __iter__(self):
        yield from torch.randperm(22).tolist()


class KeepsPlace(stock.IterableDataset):
    place = 0
    state_dict, load_state_dict = Counting.state_dict, Counting.load_state_dict

    def __iter__(self):
        for self.place in range(self.place + 1, 23):  # noqa: B020
            yield self.place - 1
        self.place = 0


class Drawing(stock.Sampler):
    def __init__(self):
        self.rng = random.Random(random.random())

    def __iter__(self):
        return (self.rng.randrange(22) for _ in range(22))


def _distributed():
    (sampler := stock.DistributedSampler(range(22), 1, 0)).set_epoch(torch.initial_seed() ^ 3)
    return DataLoader(range(22), 4, sampler=sampler)


def _seeded():
    return torch.Generator().manual_seed(torch.initial_seed())


# Each with the calls of `next` before its state was taken. The seventh finds an epoch's end.
LOADERS = {
    "inline": (lambda: DataLoader(Noisy(), 4, True), 2),
    "generator": (lambda: DataLoader(Noisy(), 4, True, generator=_seeded(), num_workers=2), 3),
    "between epochs": (lambda: DataLoader(Noisy(), 4, True, **PERSISTENT), 7),
    "dataset's state": (lambda: DataLoader(Counting(), 4), 2),
    "workers' states": (lambda: DataLoader(Counting(), 4, **PERSISTENT), 3),
    "set_epoch": (_distributed, 2),
    "sampler's generator": (lambda: DataLoader(range(22), 4, sampler=Drawing(), num_workers=1), 1),
    "sampler's last batch": (lambda: DataLoader(range(22), 4, sampler=KeepsPlace()), 6),
    "stream": (lambda: DataLoader(Shuffled(), 4), 2),
    "stream's state": (lambda: DataLoader(KeepsPlace(), 4, num_workers=2), 3),
}


def start(name):
    """Returns the loader and its iterator, at the place where the state was taken."""
    make, steps = LOADERS[name]
    seed(0)
    batches = iter(loader := make())
    list(itertools.islice(batches, steps))
    return loader, batches


if __name__ == "__main__":
    torch.save({name: start(name)[0].state_dict() for name in LOADERS}, sys.argv[1])
