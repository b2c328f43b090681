"""Any kind of dataset, sampler and mode, stopped anywhere, resumes to the unbroken run."""

import random
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import data as stock

from fastcollate import DataLoader
from fastcollate._loader.resume import objects
from resuming import PERSISTENT, check, interrupted
from support import MODES, assert_same

pytestmark = pytest.mark.slow

LENGTH = 14
MODULE_GENERATOR = np.random.default_rng(0)


def worker_number():
    return getattr(stock.get_worker_info(), "id", 0)


class Plain(stock.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return index, self.noise()

    def noise(self):
        return 0.0


class GlobalNoise(Plain):
    def noise(self):
        return torch.rand(()).item() + random.gauss(0, 1) + np.random.randn()


class OwnGenerators(Plain):
    def __init__(self):
        rng = np.random.default_rng(random.randrange(99))
        self.steps = [{"python": random.Random(1)}, lambda: rng.random()]
        self.generator = torch.Generator().manual_seed(random.randrange(99))

    def noise(self):
        drawn = torch.rand((), generator=self.generator).item()
        return self.steps[0]["python"].gauss(0, 1) + self.steps[1]() + drawn


class LateGenerator(Plain):
    rng = None

    def noise(self):
        if self.rng is None:
            self.rng, self.scale = np.random.RandomState(worker_number()), 2
        return self.rng.randn() * self.scale


class ModuleGenerator(Plain):
    def __init__(self):
        MODULE_GENERATOR.bit_generator.state = np.random.PCG64(random.randrange(99)).state

    def noise(self):
        return MODULE_GENERATOR.random()


class Counting(Plain):
    calls = 0

    def noise(self):
        self.calls += 1
        return self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Failing(OwnGenerators):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index % 5 == 2:
            raise KeyError(index)
        return sample


def share():
    return list(range(100 * worker_number(), 100 * worker_number() + LENGTH - 5 * worker_number()))


class Shuffled(stock.IterableDataset):
    def __init__(self):
        self.rng = random.Random(random.randrange(99))

    def __iter__(self):
        for item in self.rng.sample(share(), len(share())):
            yield item + self.rng.random()


class CountsEpochs(stock.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(share(), len(share())))


class KeepsPlace(stock.IterableDataset):
    """It shuffles from a generator that its state leaves out."""

    place = 0

    def __init__(self):
        self.rng, self.noise = random.Random(random.randrange(99)), np.random.default_rng(0)

    def __iter__(self):
        for item in self.rng.sample(share(), len(share()))[self.place :]:
            self.place += 1
            yield item + self.noise.random()
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Rewinds(KeepsPlace):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == len(share()):
            raise StopIteration
        self.place += 1
        return share()[self.place - 1] + self.noise.random()


class RewindsLate(KeepsPlace):
    def __iter__(self):
        for self.place, item in enumerate(share(), 1):
            yield item + self.noise.random()


class SkipsOnce(KeepsPlace):
    """As torchdata's samplers: a loaded state says how much of the next epoch to skip."""

    skip = 0

    def __iter__(self):
        self.place, self.skip = self.skip, 0
        for item in share()[self.place :]:
            self.place += 1
            yield item

    def load_state_dict(self, state):
        self.skip = self.place = state["place"]


class OpensFile(stock.IterableDataset):
    file = None

    def __iter__(self):
        self.close()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.write(bytes(share())), self.file.seek(0)
        return (byte[0] for byte in iter(lambda: self.file.read(1), b""))

    def close(self):
        if self.file:
            self.file.close()

    __del__ = close

    def state_dict(self):
        return {"offset": self.file.tell()}

    def load_state_dict(self, state):
        self.file.seek(state["offset"])


class CountingSampler(stock.Sampler):
    calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(random.Random(self.calls).sample(range(LENGTH), LENGTH))


class LateCountingSampler(stock.Sampler):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(LENGTH), LENGTH)
        self.epoch += 1


class DrawingSampler(stock.Sampler):
    def __init__(self):
        self.parts = [np.random.default_rng(random.randrange(99))]

    def __iter__(self):
        return (int(self.parts[0].integers(LENGTH)) for _ in range(LENGTH))


class OwnIterator(DrawingSampler):
    def __iter__(self):
        self.rest = iter(self.parts[0].permutation(LENGTH).reshape(-1, 2).tolist())
        return self

    def __next__(self):
        return next(self.rest)


def as_sampler(stream):
    class Sampler(stock.Sampler):
        __init__, state_dict = stream.__init__, stream.state_dict
        load_state_dict, __iter__ = stream.load_state_dict, stream.__iter__
        place = skip = 0

    return lambda: Whole(Sampler())


class Whole(stock.Sampler):
    """Makes indices of a stream's items, and passes its state on."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return map(int, self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def seeded():
    return torch.Generator().manual_seed(random.randrange(99))


SAMPLERS = {
    "none": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": seeded()},
    "replacement": lambda: {"sampler": stock.RandomSampler(range(LENGTH), True, 40, seeded())},
    "weighted": lambda: {"sampler": stock.WeightedRandomSampler([1] * LENGTH, LENGTH)},
    "distributed": lambda: {"sampler": stock.DistributedSampler(range(LENGTH), 1, 0)},
    "counting": lambda: {"sampler": CountingSampler()},
    "late counting": lambda: {"sampler": LateCountingSampler()},
    "drawing": lambda: {"sampler": DrawingSampler()},
    "own iterator": lambda: {"batch_sampler": OwnIterator(), "batch_size": 1},
    "keeps place": lambda: {"sampler": as_sampler(KeepsPlace)()},
    "skips once": lambda: {"sampler": as_sampler(SkipsOnce)()},
}
MAPS = [Plain, GlobalNoise, OwnGenerators, LateGenerator, ModuleGenerator, Counting]
STREAMS = [Shuffled, CountsEpochs, KeepsPlace, Rewinds, RewindsLate, SkipsOnce, OpensFile]
THREAD = {"num_workers": 1, "worker_method": "thread"}
WAYS = {
    "inline": {},
    "processes": MODES["processes"],
    "persistent": PERSISTENT,
    "thread": THREAD,
    "persistent thread": THREAD | {"persistent_workers": True},
    "split": MODES["split"] | PERSISTENT,
}


def set_epoch(loader, epoch):
    if isinstance(loader.sampler, stock.DistributedSampler):
        loader.sampler.set_epoch(epoch)


@pytest.mark.parametrize("case", range(80))
def test_resumed_run_is_the_unbroken_run(case):
    rng = random.Random(case)
    kind = rng.choice(MAPS + STREAMS)
    sampler = rng.choice(list(SAMPLERS)) if kind in MAPS else "none"
    # A thread shares the global generators with the loop, and only a map's batches can be split.
    left_out = "thread" if kind is GlobalNoise else "split" if kind in STREAMS else "?"
    way = rng.choice([name for name in WAYS if left_out not in name])
    size = rng.choice([2, 4] if way == "split" else [2, 4, None])
    stops = set(rng.sample(range(1, 10 if size else 31), rng.choice([1, 2])))
    ends = set(rng.sample([1, 2], 2 - len(stops)))
    # How far a thread has read ahead when the loop is left is a matter of timing.
    limit = rng.choice([None] if "thread" in way else [None, None, 3])
    free = rng.choice([0, objects.Budget.FREE_SNAPSHOTS])
    print(f"{kind.__name__} {sampler=} {way=} {size=} {stops=} {ends=} {limit=} {free=}")

    def make():
        return DataLoader(kind(), **{"batch_size": size} | SAMPLERS[sampler]() | WAYS[way])

    options = {"limit": limit, "before_epoch": set_epoch}
    with mock.patch.object(objects.Budget, "FREE_SNAPSHOTS", free):
        got = interrupted(make, stops, 3, () if limit else ends, **options)
    assert_same(got, interrupted(make, (), 3, **options))


class Forgiving:
    """Gives None for a batch that fails."""

    def __init__(self, loader):
        self.loader = loader
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __iter__(self):
        batches = iter(self.loader)
        while True:
            try:
                yield next(batches)
            except KeyError:
                yield None
            except StopIteration:
                return


@pytest.mark.parametrize("way", WAYS)
def test_draws_continue_just_after_a_failed_batch(way):
    check(lambda: Forgiving(DataLoader(Failing(), 2, **WAYS[way])), {2, 4, 7, 9})


@pytest.mark.parametrize("kind", [GlobalNoise, Shuffled, KeepsPlace])
def test_draws_continue_after_persistent_workers_were_left_early(kind):
    check(lambda: DataLoader(kind(), 2, **PERSISTENT), {3, 5}, epochs=3, limit=2)
