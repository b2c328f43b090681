"""A resumed loader against an unbroken run of the same."""

import itertools
import pickle
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data as stock

import fastcollate
from fastcollate import CollateError, DataLoader
from fastcollate._loader.resume import objects
from resuming import PERSISTENT, check, run, seed, stored
from support import MODES, assert_same, modes


class Augmented(stock.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        own = getattr(torch, "thread_safe_generator", lambda: None)()
        if own is not None or isinstance(self, Quiet):
            return index, torch.rand(1, generator=own) if own else 0
        return index, torch.rand(1), random.gauss(0, 1), np.random.randn()


class Quiet(Augmented):
    pass


def test_editing_a_state_changes_no_later_one():
    loader = DataLoader(Augmented(), 2)
    batches = iter(loader)
    next(batches)
    expected = stored(loader.state_dict())
    loader.state_dict()["rank 0"][0]["random"]["numpy"]["state"]["pos"] = -1
    assert loader.state_dict() == expected


def random_dataset(mode):
    return Quiet() if mode.get("worker_method") else Augmented()


@modes(
    persistent=PERSISTENT, persistent_threads=PERSISTENT | MODES["threads"], moved={"device": "cpu"}
)
@pytest.mark.parametrize("own_generator", [False, True])
def test_order_and_augmentations_continue(mode, own_generator):
    def make():
        generator = torch.Generator().manual_seed(torch.initial_seed()) if own_generator else None
        return DataLoader(random_dataset(mode), 4, True, generator=generator, **mode)

    check(make, {1, 4, 6, 7})


@modes("inline", "processes", persistent=PERSISTENT)
def test_single_items(mode):
    check(lambda: DataLoader(Augmented(), None, True, **mode), {3, 21, 23})


@pytest.mark.cuda
@modes("inline", "processes")
def test_batch_that_is_copied_ahead_does_not_count(mode):
    def make():
        return DataLoader(Augmented(), 4, True, device="cuda", **mode)

    seed(0)
    whole = [[field.cpu() for field in batch] for batch in make()]
    for stop in (2, 5, 6):
        seed(0)
        loader, resumed = make(), make()
        list(itertools.islice(loader, stop))
        resumed.load_state_dict(loader.state_dict())
        assert_same([[field.cpu() for field in batch] for batch in resumed], whole[stop:])


@modes("inline", "processes", "threads", persistent=PERSISTENT)
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_state_between_epochs_starts_the_next(mode, epochs_before):
    loader, resumed = (DataLoader(random_dataset(mode), 4, True, **mode) for _ in range(2))
    list(run(loader, epochs_before))
    state = stored(loader.state_dict())
    expected = list(loader)
    resumed.load_state_dict(state)
    assert_same(list(resumed), expected)


@modes("inline", "processes")
def test_state_before_the_first_batch(mode):
    loader, resumed = (DataLoader(Augmented(), 4, True, **mode) for _ in range(2))
    batches = iter(loader)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.state_dict() == loader.state_dict()
    expected = list(batches)
    assert_same(list(resumed), expected)


def test_optimized_loader():
    dataset = stock.TensorDataset(torch.arange(22))
    check(lambda: fastcollate.optimize(stock.DataLoader(dataset, 4, True)), {2, 6, 9})


class Logged(list):
    def __getitem__(self, index):
        self.append(index)
        return index

    def __len__(self):
        return 22


@modes()
def test_worker_count_may_change_and_nothing_skipped_is_loaded(mode):
    loader, resumed = DataLoader(Logged(), 4, True, **mode), DataLoader(Logged(), 4, True)
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    rest = torch.cat(list(batches))
    assert_same(torch.cat(list(resumed)), rest)
    assert list(list.__iter__(resumed.dataset)) == rest.tolist()


class SlowFirst(Logged):
    def __getitem__(self, index):
        time.sleep(0.3 * (index == 0))
        return index


@pytest.mark.skipif("in_order" not in stock.DataLoader.__init__.__annotations__, reason="old torch")
@pytest.mark.parametrize("batch_size", [None, 2])
def test_batches_out_of_order_come_once_each(batch_size):
    got, state = [], {}
    for count in (3, 2, None):
        loader = DataLoader(SlowFirst(), batch_size, num_workers=2, in_order=False)
        loader.load_state_dict(state)
        got += itertools.islice(loader, count)
        state = loader.state_dict()
    assert sorted(np.hstack(got)) == list(range(22))


def test_failed_batch_counts_as_received():
    loader, resumed = (DataLoader([0, 1, None, 3, 4, 5], 2, num_workers=n) for n in (2, 0))
    batches = iter(loader)
    next(batches)
    with pytest.raises(CollateError):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in resumed] == [[4, 5]]


@modes("inline", "processes")
@pytest.mark.parametrize("rank", [0, 1])
def test_distributed_sampler_gets_its_epoch_back_on_any_rank(mode, rank):
    def make(rank):
        return DataLoader(
            range(22), 2, sampler=stock.DistributedSampler(range(22), 2, rank), **mode
        )

    first, unbroken, resumed = make(0), make(rank), make(rank)
    for each in (first, unbroken):
        each.sampler.set_epoch(3)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert_same(list(resumed), list(unbroken)[1:])


class Shuffling(stock.Sampler):
    """It keeps its place, and an order that only its state can tell."""

    def __init__(self):
        self.order, self.place = random.sample(range(22), 22), 0

    def __iter__(self):
        while self.place < 22:
            self.place += 1
            yield self.order[self.place - 1]
        self.order, self.place = self.order[::-1], 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Drawing(stock.Sampler):
    def __init__(self, own):
        self.generator = np.random.default_rng(random.randrange(99)) if own else None

    def __iter__(self):
        return iter((self.generator or np.random).permutation(22).tolist())


@pytest.fixture(params=["every batch", "seldom"])
def snapshots(request, monkeypatch):
    if request.param == "seldom":
        monkeypatch.setattr(objects.Budget, "FREE_SNAPSHOTS", 0)


@modes("inline", "processes")
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(
    "sampler",
    [
        Shuffling,
        lambda: Drawing(True),
        lambda: Drawing(False),
        lambda: stock.WeightedRandomSampler([1] * 22, 22),
    ],
)
def test_other_samplers(mode, sampler, batch_size):
    check(lambda: DataLoader(range(22), batch_size, sampler=sampler(), **mode), {2, 5, 8})


def test_stateful_sampler_whose_snapshots_are_rationed(snapshots):
    check(lambda: DataLoader(range(22), 4, sampler=Shuffling(), **MODES["threads"]), {3, 6, 8})


def test_sampler_that_cannot_be_repeated_is_named():
    class Unrepeatable:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(999), 999))

    loader = DataLoader(range(999), 9, sampler=Unrepeatable())
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="Unrepeatable does not repeat its order"):
        assert len(list(loader)) == 110


def share():
    worker = stock.get_worker_info()
    return range(100 * worker.id, 100 * worker.id + 5 + 9 * worker.id) if worker else range(19)


class Stream(stock.IterableDataset):
    def __iter__(self):
        items = list(share())
        if stock.get_worker_info():
            random.shuffle(items)
        return iter(items)


class StatefulStream(stock.IterableDataset):
    place = reads = 0

    def __iter__(self):
        for item in share()[self.place :]:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield item + (random.random() if stock.get_worker_info() else 0)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Cursor(StatefulStream):
    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(share()):
            raise StopIteration
        self.place += 1
        return share()[self.place - 1]


class WithCursor(stock.IterableDataset):
    def __iter__(self):
        return Cursor()


@modes("inline", "processes", "threads", persistent=PERSISTENT)
@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("kind", [Stream, StatefulStream, WithCursor])
def test_streams(mode, kind, batch_size):
    check(
        lambda: DataLoader(kind(), batch_size, **mode),
        {1, 3, 5, 7, 9} if batch_size else {1, 12, 19, 22},
    )


@pytest.mark.parametrize("batch_size", [None, 3])
def test_stream_whose_snapshots_are_rationed(snapshots, batch_size):
    check(lambda: DataLoader(StatefulStream(), batch_size, num_workers=2), {4, 6})


@modes("inline", "threads")
def test_stateful_stream_is_not_read_again(mode):
    loader, resumed = (DataLoader(StatefulStream(), 3, **mode) for _ in range(2))
    list(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == list(range(12, 19))
    assert resumed.dataset.reads == 7


class Counting(stock.Dataset):
    place = 0
    state_dict, load_state_dict = StatefulStream.state_dict, StatefulStream.load_state_dict

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.place += 1
        return index, self.place


@modes(
    "inline",
    "processes",
    "split",
    persistent=PERSISTENT,
    thread=MODES["threads"] | {"num_workers": 1},
)
def test_map_style_dataset_gets_its_state_back_in_each_worker(mode):
    check(lambda: DataLoader(Counting(), 4, **mode), {1, 3, 8})


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipe(workers):
    def make():
        pipe = stock.datapipes.iter.IterableWrapper(range(22)).shuffle().sharding_filter()
        return DataLoader(pipe, 4, num_workers=workers)

    check(make, {2, 8})


def test_auto_takes_the_count_that_was_saved():
    loader, resumed = (DataLoader(Stream(), 3, num_workers=n) for n in (2, "auto"))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))
    assert resumed.num_workers == 2


def test_state_is_small_and_loading_it_twice_gives_the_same():
    loader = DataLoader(range(1_000_000), 8, True, num_workers=2)
    batches = iter(loader)
    next(batches)
    state, firsts = loader.state_dict(), []
    assert len(pickle.dumps(state)) < 30_000
    for _ in range(2):
        loader.load_state_dict(state)
        firsts.append(next(iter(loader)))
    assert_same(*firsts)


def test_broken_state_dict_of_a_dataset_fails_only_the_loaders(monkeypatch):
    monkeypatch.setattr(StatefulStream, "state_dict", lambda _: 1 / 0)
    loader = DataLoader(StatefulStream(), 3, num_workers=1)
    assert len(list(loader)) == 2
    with pytest.raises(CollateError, match=r"StatefulStream\.state_dict failed: ZeroDivisionError"):
        loader.state_dict()


@pytest.mark.parametrize(
    ("other", "change", "message"),
    [
        (DataLoader(range(23), 4), {}, "length was 22, and is 23"),
        (DataLoader(range(22), 5), {}, "batch size was 4, and is 5"),
        (DataLoader(Stream(), 4), {}, "iterable"),
        (DataLoader(range(22), 4), {"version": 3}, "format version 3"),
        (DataLoader(range(22), 4), {"version": None}, "expected the state of"),
    ],
)
def test_state_that_does_not_fit_is_refused(other, change, message):
    with pytest.raises(CollateError, match=message):
        other.load_state_dict(DataLoader(range(22), 4).state_dict() | change)


def test_stream_needs_its_worker_count():
    loader = DataLoader(Stream(), 3, num_workers=2)
    batches = iter(loader)
    next(batches)
    with pytest.raises(CollateError, match="keep num_workers"):
        DataLoader(Stream(), 3).load_state_dict(loader.state_dict())


@pytest.mark.skipif(not hasattr(torch, "thread_safe_generator"), reason="old torch")
@modes("threads", "split-threads")
def test_threads_get_a_generator_for_each_batch(mode):
    def draws(number):
        seed(number)
        loader = DataLoader(Quiet(), 4, persistent_workers=True, **mode)
        return torch.cat([batch[1] for _ in range(2) for batch in loader]).flatten().tolist()

    assert draws(0) == draws(0) != draws(1)
    assert len(set(draws(0))) == 44
    assert torch.thread_safe_generator() is None
    asking = DataLoader([0], collate_fn=lambda _: stock.get_worker_info(), **MODES["threads"])
    assert list(asking) == [None]


class Permuted(stock.IterableDataset):
    def __init__(self, lazily):
        self.lazily = lazily

    def __iter__(self):
        items = (item for _ in range(1) for item in torch.randperm(12).tolist())
        return items if self.lazily else iter(list(items))


@modes("inline", "threads")
@pytest.mark.parametrize("lazily", [False, True])
def test_stream_that_shuffles_with_the_global_generator(mode, lazily):
    check(lambda: DataLoader(Permuted(lazily), 2, **mode), {1, 3, 8})


def test_stream_that_starts_after_the_loop_has_drawn():
    batches = iter(loader := DataLoader(Permuted(lazily=True), 2))
    torch.rand(1), next(batches)
    (resumed := DataLoader(loader.dataset, 2)).load_state_dict(stored(loader.state_dict()))
    assert_same(list(resumed), list(batches))
    threaded = DataLoader(loader.dataset, 2, **MODES["threads"])
    batches = iter(loader)
    next(batches)
    threaded.load_state_dict(loader.state_dict())
    with pytest.raises(CollateError, match="keep them as they were"):
        iter(threaded)


class Buffered(stock.IterableDataset):
    def __iter__(self):
        items = list(range(12))
        return (items.pop(random.randrange(len(items))) for _ in range(12))


def test_shuffle_buffer_resumes_or_warns_that_the_loop_shares_its_generator():
    check(lambda: DataLoader(Buffered(), 2), {3})
    batches = iter(loader := DataLoader(Buffered(), 2))
    next(batches), random.random(), next(batches), [random.random() for _ in range(9)]
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="global generator of python"):
        iter(loader)


class Seeded(Shuffling):
    def __init__(self):
        self.generator, self.place = torch.Generator().manual_seed(1), 0

    def __iter__(self):
        while self.place < 22:
            self.place += 1
            yield int(torch.randint(22, (), generator=self.generator))
        self.place = 0

    def state_dict(self):
        return self.generator.get_state(), self.place

    def load_state_dict(self, state):
        self.generator.set_state(state[0])
        self.place = state[1]


class Buckets(Shuffling, stock.BatchSampler):
    def __iter__(self):
        return ([index] * (1 + index % 3) for index in super().__iter__())


@modes("inline", "threads")
def test_sampler_that_restores_its_generator_or_makes_uneven_batches(mode):
    check(lambda: DataLoader(range(22), 2, sampler=Seeded(), **mode), {3, 14})
    check(lambda: DataLoader(range(22), batch_sampler=Buckets(), **mode), set(range(1, 9)))


def distributed_with_state():
    return pytest.importorskip("torchdata.stateful_dataloader.sampler").StatefulDistributedSampler(
        range(22), 1, 0
    )


@modes("inline", "threads")
@pytest.mark.parametrize("sampler", [Shuffling, distributed_with_state])
@pytest.mark.parametrize("moment", ["new", "after an epoch", "after iter"])
def test_stateful_sampler_saved_before_an_epochs_first_batch(mode, sampler, moment):
    loader, resumed = (DataLoader(range(22), 2, sampler=sampler(), **mode) for _ in range(2))
    if moment != "new":
        list(loader)
    rest = iter(loader) if moment == "after iter" else loader
    resumed.load_state_dict(stored(loader.state_dict()))
    assert_same(list(resumed), list(rest))


class Embedded(torch.nn.Embedding):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.weight[index].detach()


def test_weights_of_a_dataset_that_is_a_module_are_not_its_state():
    batches = iter(loader := DataLoader(Embedded(4, 100_000), num_workers=1))
    next(batches)
    assert len(pickle.dumps(loader.state_dict())) < 100_000
