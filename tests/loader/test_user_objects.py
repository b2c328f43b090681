"""Samplers and streams that log every call get the calls that torch's loader makes."""

import itertools
import multiprocessing
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data as stock

import fastcollate
from support import MODES, assert_same, modes, stock_arguments


class Log:
    """Counts calls across forked workers too, and keeps those of this process in order."""

    NAMES = "iter", "next", "stop", "len"

    def __init__(self):
        self.calls, self.counts = [], multiprocessing.Array("i", len(self.NAMES))

    def __call__(self, name):
        self.calls.append(name)
        with self.counts.get_lock():
            self.counts[self.NAMES.index(name)] += 1


class Generating:
    def __init__(self, items):
        self.items, self.log = items, Log()

    def __iter__(self):
        self.log("iter")
        for item in self.items:
            self.log("next")
            yield item
        self.log("stop")


class Listing(Generating):
    def __iter__(self):
        self.log("iter")
        return iter(list(self.items))


class OwnIterator(Generating):
    def __iter__(self):
        self.log("iter")
        self.rest = list(self.items)
        return self

    def __next__(self):
        self.log("next" if self.rest else "stop")
        if not self.rest:
            raise StopIteration
        return self.rest.pop(0)


class Cursor(OwnIterator):
    """Its iterator is not iterable, which Python allows."""

    def __iter__(self):
        super().__iter__()
        return type("Next", (), {"__next__": lambda _: next(self)})()


class Sized:
    def __len__(self):
        self.log("len")
        return len(self.items)


def epochs(make, role, logged, size, mode):
    if role == "stream":
        loader = make(logged, size, **mode)
    elif role == "sampler":
        loader = make(stock.TensorDataset(torch.arange(20)), size, sampler=logged, **mode)
    else:
        loader = make(stock.TensorDataset(torch.arange(20)), batch_sampler=logged, **mode)
    return [[batch for batch in loader] for _ in range(2)]  # noqa: C416  (which asks for no length)


def optimized(*arguments, **options):
    return fastcollate.optimize(fastcollate.DataLoader(*arguments, **options))


@pytest.mark.parametrize("case", range(60))
def test_batches_and_calls_are_torchs(case):
    rng = random.Random(case)
    role = rng.choice(["sampler", "batch sampler", "stream"])
    name = rng.choice([each for each in MODES if role != "stream" or "split" not in each])
    mode = MODES[name] | {"persistent_workers": name != "inline" and rng.random() < 0.5}
    size = rng.choice([3] if "split" in name else [3, None])
    # Torch's BatchSampler calls `iter` on its sampler's iterator, for each batch.
    more = [] if role == "sampler" and size else [OwnIterator, Cursor]
    mixed = [Sized] * rng.randrange(2) + [stock.IterableDataset] * (role == "stream")
    kind = type("Logged", (rng.choice([Generating, Listing, *more]), *mixed), {})
    items = list(range(rng.randrange(11)))
    if role == "batch sampler":
        items = [[item, 19 - item] for item in items]
    # One thread reads a stream, as if there were no workers.
    torchs_mode = {} if role == "stream" and name == "threads" else stock_arguments(mode)

    ours, theirs = kind(items), kind(items)
    got = epochs(rng.choice([fastcollate.DataLoader, optimized]), role, ours, size, mode)
    assert_same(got, epochs(stock.DataLoader, role, theirs, size, torchs_mode))
    if "split" in name:  # It reads less far ahead, and so asks a finished sampler less often.
        assert ours.log.counts[2] <= theirs.log.counts[2]
        for log in (ours.log, theirs.log):
            log.calls, log.counts[2] = [call for call in log.calls if call != "stop"], 0
    assert ours.log.calls == theirs.log.calls
    assert ours.log.counts[:] == theirs.log.counts[:]


@modes("inline", "processes", "threads")
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_batch_size_that_changes_during_an_epoch(mode, drop_last, shuffle):
    def batches(make, **options):
        generator = torch.Generator().manual_seed(0)
        dataset = stock.TensorDataset(torch.arange(60))
        loader = make(dataset, 2, shuffle, drop_last=drop_last, generator=generator, **options)
        for batch in loader:
            yield batch, generator.get_state()
            loader.batch_sampler.batch_size += 1

    expected = list(batches(stock.DataLoader, **stock_arguments(mode)))
    assert_same(list(batches(optimized, **mode)), expected)


class Drawing(stock.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return index, torch.rand(())


@pytest.mark.parametrize("persistent", [False, True])
def test_single_items_after_an_epoch_that_was_left(persistent):
    def items(make):
        options = {"num_workers": 2, "persistent_workers": persistent}
        generator = torch.Generator().manual_seed(0)
        loader = make(Drawing(), None, True, generator=generator, **options)
        return [list(itertools.islice(loader, 40)) for _ in range(2)]

    assert_same(items(fastcollate.DataLoader), items(stock.DataLoader))


class Refilling(stock.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        array = self.make()
        for number in range(5):
            array[...] = number
            yield {"x": array}


class RefillingMap(stock.Dataset):
    array = np.zeros(2)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.array[:] = index
        return {"x": self.array}


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Refilling(lambda: np.zeros(2)), {"batch_size": None}),
        (Refilling(lambda: torch.zeros(3, 4).T[::2]), {"batch_size": None}),
        (Refilling(lambda: np.zeros((2, 3)).T), {"collate_fn": lambda samples: samples[0]}),
        (RefillingMap(), {"batch_size": None}),
    ],
)
def test_thread_does_not_read_ahead_into_an_array_that_is_refilled(dataset, options):
    def seen(**mode):
        for batch in fastcollate.DataLoader(dataset, **options, **mode):
            time.sleep(0.01 * bool(mode))
            yield batch["x"].tolist(), type(batch["x"]), torch.as_tensor(batch["x"]).stride()

    assert list(seen(num_workers=1, worker_method="thread")) == list(seen())
