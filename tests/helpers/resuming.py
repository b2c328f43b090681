"""Compares a resumed run with an unbroken one."""

import io
import itertools
import random

import numpy as np
import torch

from support import assert_same

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def run(loader, epochs):
    """With a draw for each step, as dropout would make."""
    for _ in range(epochs):
        for batch in loader:
            yield batch, torch.rand(1)


def interrupted(make, stops, epochs, ends=(), limit=None, before_epoch=lambda *_: None):
    """Returns what a run sees that is saved, and goes on in a new loader, at each of these places.

    Each of `stops` is a count of batches, and each of `ends` a count of epochs. With a `limit`, the
    loop leaves each epoch after so many batches.
    """

    def resumed(loader):
        state = stored(loader.state_dict())
        seed(1 + len(got))
        loader = make()
        loader.load_state_dict(state)
        return loader

    seed(0)
    loader, got, epoch, step = make(), [], 0, 0
    while epoch < epochs:
        before_epoch(loader, epoch)
        for batch in itertools.islice(loader, limit and limit - step):
            got.append((batch, torch.rand(1)))
            step += 1
            if len(got) in stops and step != limit:
                loader = resumed(loader)
                break
        else:
            epoch, step = epoch + 1, 0
            loader = resumed(loader) if epoch in ends else loader
    return got


def check(make, stops, epochs=2, ends=(), **options):
    whole = interrupted(make, (), epochs, **options)
    assert_same(interrupted(make, stops, epochs, ends, **options), whole)
    assert len(whole) >= max(stops, default=1)
