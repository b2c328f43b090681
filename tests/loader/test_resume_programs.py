"""Programs that have several loaders or ranks, look at one batch, or save in their own way."""

import copy
import gc
import itertools
import pickle
import random
import types
import weakref
from unittest import mock

import pytest
import torch
from torch.utils import data as stock

import fastcollate
from fastcollate import DataLoader
from fastcollate._loader.resume import formats
from fastcollate._loader.resume.search import Search
from resuming import PERSISTENT, seed, stored
from support import assert_same, modes

pytestmark = pytest.mark.slow


class Noise(stock.Dataset):
    def __init__(self, length=12, rng=None):
        self.length, self.rng = length, rng or random.Random(random.random())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, torch.rand(()), self.rng.random()


def forever(loader):
    while True:
        yield from loader


def load_all(loaders, states):
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(stored(state))


@modes("inline", persistent=PERSISTENT)
@pytest.mark.parametrize(("steps", "lets_go"), [(1, False), (3, False), (2, True)])
def test_two_loaders_that_share_generators(mode, steps, lets_go):
    def make(number):
        seed(number)
        rng, generator = random.Random(number), torch.Generator().manual_seed(number)
        loaders = [
            DataLoader(Noise(n, rng), 4, True, generator=generator, **mode) for n in (12, 20)
        ]
        return loaders, zip(*map(forever, loaders), strict=True)

    expected = list(itertools.islice(make(0)[1], steps + 8))[steps:]
    loaders, pairs = make(0)
    list(itertools.islice(pairs, steps))
    if lets_go:
        del pairs
    states = [loader.state_dict() for loader in loaders]
    loaders, pairs = make(1)
    load_all(loaders, states)
    assert_same(list(itertools.islice(pairs, 8)), expected)


def training(mode, number, states=None, first_step=0):
    """Yields each step's batches and states. Every second step, it validates on two batches."""
    seed(number)
    loaders = train, valid = [DataLoader(Noise(n), 2, True, **mode) for n in (10, 16)]
    if states:
        load_all(loaders, states)
    for step, batch in enumerate(forever(train), first_step):
        seen = [batch, *itertools.islice(valid, 2 * (step % 2))]
        yield seen, [loader.state_dict() for loader in loaders]


@modes("inline", "processes", persistent=PERSISTENT)
@pytest.mark.parametrize("step", [1, 2])
def test_validation_loop_that_is_left_early_starts_afresh(mode, step):
    whole = list(itertools.islice(training(mode, 0), 7))
    rest = itertools.islice(training(mode, 1, whole[step][1], step + 1), 6 - step)
    assert_same([seen for seen, _ in rest], [seen for seen, _ in whole[step + 1 :]])


@modes("inline", persistent=PERSISTENT)
def test_loop_that_was_left_goes_on_though_the_resumed_run_validates_first(mode):
    def make(number):
        seed(number)
        return [DataLoader(Noise(), 2, True, **mode), DataLoader(range(4))]

    expected = list(make(0)[0])[2:]
    train, valid = loaders = make(0)
    list(itertools.islice(train, 2)), list(valid)
    states = [loader.state_dict() for loader in loaders]
    train, valid = loaders = make(1)
    load_all(loaders, states)
    with torch.no_grad():
        list(valid)
    assert [batch[0].tolist() for batch in train] == [batch[0].tolist() for batch in expected]


@modes("inline", "processes", persistent=PERSISTENT)
@pytest.mark.parametrize("steps", [2, 7])
def test_peek_after_loading_uses_nothing_up(mode, steps):
    seed(0)
    batches = iter(loader := DataLoader(Noise(), 2, True, **mode))
    list(itertools.islice(batches, steps))
    state = stored(loader.state_dict())
    expected = [*batches, *loader]
    (resumed := DataLoader(Noise(), 2, True, **mode)).load_state_dict(state)
    assert_same(next(iter(resumed)), expected[0])
    next(iter(resumed))
    assert resumed.state_dict() == state
    assert_same([*resumed, *resumed][: len(expected)], expected)


@modes("inline", "processes", persistent=PERSISTENT)
def test_program_that_only_ever_peeks(mode):
    def peeks(loader, count):
        return [next(iter(loader)) for _ in range(count)]

    peeks(loader := DataLoader(Noise(), 2, True, **mode), 2)
    state, expected = stored(loader.state_dict()), peeks(loader, 3)
    (resumed := DataLoader(Noise(), 2, True, **mode)).load_state_dict(state)
    assert_same(peeks(resumed, 3), expected)


def test_peek_during_an_epoch_does_not_move_its_place():
    batches = iter(loader := DataLoader(Noise(), 2, True))
    next(batches), next(batches)
    next(iter(loader))
    state, expected = stored(loader.state_dict()), list(batches)
    (resumed := DataLoader(Noise(), 2, True)).load_state_dict(state)
    assert_same(list(resumed), expected)


@pytest.mark.parametrize(
    "rebuild", [fastcollate.optimize, copy.copy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_loaded_state_survives(rebuild):
    dataset = stock.TensorDataset(torch.arange(20))
    batches = iter(loader := DataLoader(dataset, 4, True))
    next(batches), next(batches)
    (resumed := DataLoader(dataset, 4, True)).load_state_dict(loader.state_dict())
    assert_same(list(rebuild(resumed)), list(batches))


def test_generator_of_a_collate_function_is_found_with_and_without_optimize():
    class Mixing:
        rng = None

        def __call__(self, samples):
            self.rng = self.rng or random.Random(0)
            return self.rng.random()

    batches = iter(loader := fastcollate.optimize(stock.DataLoader(range(4), collate_fn=Mixing())))
    next(batches)
    (resumed := DataLoader(range(4), collate_fn=Mixing())).load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)


def test_generators_are_found_among_many_members_and_not_sought_among_samples():
    class Guarded(dict):
        __slots__ = ()

    def make():
        dataset = stock.ConcatDataset([Noise(2) for _ in range(40)])
        dataset.samples = [Guarded(index=n) for n in range(300)]
        dataset.samples[-1]["unused"] = random.Random()
        return DataLoader(dataset, 8, True)

    batches = iter(loader := make())
    next(batches)
    state, expected = loader.state_dict(), list(batches)
    (resumed := make()).load_state_dict(state)
    assert_same(list(resumed), expected)
    assert len(formats.unpack(state)["random"]) == 3 + 40


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@modes("inline", "processes")
def test_torchs_distributed_checkpoint(mode, tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    batches = iter(loader := DataLoader(Noise(), 2, True, **mode))
    next(batches)
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    expected, resumed = [*batches, *loader], DataLoader(Noise(), 2, True, **mode)
    checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert_same([*resumed, *resumed], expected)


class Shard(stock.IterableDataset):
    def __init__(self, shuffles):
        self.shuffles = shuffles

    def __iter__(self):
        return iter(torch.randperm(20).tolist() if self.shuffles else range(20))


class SharedSeed(stock.Sampler):
    def __init__(self, rank):
        self.rng, self.start = random.Random(5), rank

    def __iter__(self):
        return iter(self.rng.sample(range(40), 40)[self.start :: 2])


@pytest.fixture
def given_rank_0s_state(monkeypatch):
    """Returns what rank 1 has left of its second epoch, unbroken and resumed, and rank 0's rest."""

    def run(make, seeds):
        def start(rank):
            monkeypatch.setattr(formats, "_group_rank", lambda: rank)
            seed(seeds[rank])
            return make(rank)

        states, rests = [], []
        for rank in (0, 1):
            list(loader := start(rank))
            batches = iter(loader)
            next(batches), next(batches)
            states.append(stored(loader.state_dict()))
            rests.append(list(batches))
        (resumed := start(1)).load_state_dict(states[0])
        return rests[1], list(resumed), rests[0]

    return run


@modes("inline", "processes")
@pytest.mark.parametrize(
    ("make", "seeds"),
    [
        (lambda rank, **mode: DataLoader(range(20), 4, True, **mode), (3, 3)),
        (lambda rank, **mode: DataLoader(range(40), 4, sampler=SharedSeed(rank), **mode), (0, 1)),
        (lambda rank, **mode: DataLoader(Shard(shuffles=False), 4, **mode), (0, 1)),
        (lambda rank, **mode: DataLoader(Shard(shuffles=True), 4, **mode), (3, 3)),
    ],
)
def test_other_rank_is_exact_where_its_order_can_be_known(given_rank_0s_state, mode, make, seeds):
    expected, got, _ = given_rank_0s_state(lambda rank: make(rank, **mode), seeds)
    assert_same(got, expected)


@pytest.mark.parametrize(
    "make", [lambda _: DataLoader(range(20), 4, True), lambda _: DataLoader(Shard(True), 4)]
)
def test_other_rank_with_its_own_shuffle_is_warned(given_rank_0s_state, make):
    with pytest.warns(UserWarning, match="another rank's"):
        expected, got, of_rank_0 = given_rank_0s_state(make, (0, 1))
    assert len(got) == len(expected)
    assert not torch.equal(torch.cat(got), torch.cat(of_rank_0))


@modes("inline", "processes")
def test_other_rank_never_gets_the_first_ranks_augmentations(given_rank_0s_state, mode):
    _, got, of_rank_0 = given_rank_0s_state(lambda _: DataLoader(Noise(), 2, **mode), (0, 1))
    for field in (1, 2):
        draws = ({*torch.cat([batch[field] for batch in run]).tolist()} for run in (got, of_rank_0))
        assert set.isdisjoint(*draws)


def assert_resumes(make, steps):
    """Saves in the second epoch, and compares the rest of it and the third."""
    seed(0)
    list(loader := make())
    list(itertools.islice(batches := iter(loader), steps))
    state, expected = stored(loader.state_dict()), [*batches, *loader]
    seed(1)
    (resumed := make()).load_state_dict(state)
    assert_same([*resumed, *resumed], expected)


worker_rng = None


def make_worker_rng(_):
    global worker_rng
    worker_rng = random.Random(stock.get_worker_info().seed)


def two_draws():
    return [worker_rng.random() for _ in range(2)]


class DrawsByHelper(Noise):
    def __getitem__(self, index):
        return two_draws()


def test_global_generator_that_a_worker_makes_and_a_helper_names():
    def make():
        loader = DataLoader(DrawsByHelper(), 2, worker_init_fn=make_worker_rng, num_workers=1)
        loader.state_dict()  # which searches while there is no generator yet
        return loader

    assert_resumes(make, 2)


def test_search_keeps_no_class_alive():
    class Local(Noise):
        pass

    DataLoader(Local()).state_dict()
    reference = weakref.ref(Local)
    del Local
    gc.collect()
    assert reference() is None


def test_samples_that_share_a_generator_are_not_all_searched():
    rng, visited = random.Random(), []
    search = Search(visited.append)
    search.add([types.SimpleNamespace(rng=rng) for _ in range(20_000)], ("dataset",))
    assert list(search.generators.values()) == [rng]
    assert len(visited) < 2000


@modes("inline", "processes")
def test_stream_whose_epoch_and_generator_cannot_be_read(mode):
    class Entropy(random.Random):
        def getstate(self):
            raise NotImplementedError

    class Stream(stock.IterableDataset):
        rng = Entropy()

        @property
        def epoch(self):
            raise RuntimeError("not attached to a trainer")

        def __iter__(self):
            return iter(range(8))

    assert_resumes(lambda: DataLoader(Stream(), 2, **mode), 2)


class CountsEpochs(stock.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(8), 8))


@modes("inline", persistent=PERSISTENT)
@pytest.mark.parametrize("steps", [2, 6])
def test_chained_streams_that_count_their_epochs(mode, steps):
    assert_resumes(lambda: DataLoader(CountsEpochs() + CountsEpochs(), 2, **mode), steps)


@modes("inline", persistent=PERSISTENT)
def test_accelerates_shard_of_a_sampler_that_counts_its_epochs(mode):
    accelerate = pytest.importorskip("accelerate.data_loader")

    def make():
        sampler = accelerate.SeedableRandomSampler(range(40), data_seed=3)
        shard = accelerate.BatchSamplerShard(stock.BatchSampler(sampler, 2, False), 2, 0)
        return DataLoader(Noise(40), batch_sampler=shard, **mode)

    assert_resumes(make, 2)


def test_sampler_that_is_a_mock():
    sampler = mock.MagicMock()
    sampler.__iter__.return_value = [3, 1, 2]
    batches = DataLoader(range(4), 2, sampler=sampler)
    assert [batch.tolist() for batch in batches] == [[3, 1], [2]]


def test_cache_that_changes_during_the_search():
    dataset = Noise()
    dataset.cache = dict.fromkeys(range(200))

    def fill(*_):  # as another thread may, whenever garbage is collected
        dataset.cache[len(dataset.cache)] = None

    loader, thresholds = DataLoader(dataset), gc.get_threshold()
    gc.callbacks.append(fill)
    gc.set_threshold(1)
    try:
        state = loader.state_dict()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(fill)
    assert ("dataset", "rng") in formats.unpack(state)["random"]


@modes("inline", "processes")
def test_dataset_may_hold_an_object_whose_class_cannot_be_hashed(mode):
    class Comparing(type):
        def __eq__(cls, other):
            return cls is other

    dataset = Noise()
    dataset.odd = [Comparing("Odd", (), {})()] * 40
    batches = iter(loader := DataLoader(dataset, 4, **mode))
    next(batches)
    state, expected = loader.state_dict(), list(batches)
    loader.load_state_dict(state)
    assert_same(list(loader), expected)
