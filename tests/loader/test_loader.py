"""fastcollate.DataLoader against torch's, in every mode."""

import collections
import contextlib
import copy
import inspect
import multiprocessing
import pickle
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data as stock
from torch.utils.data.datapipes.iter import IterableWrapper

import fastcollate
from fastcollate import BatchDataset, CollateError, DataLoader, _dataloader
from support import (
    MODES,
    Numbered,
    NumberedStream,
    assert_same,
    intact,
    linux_only,
    modes,
    outcome,
    row,
    stock_arguments,
    without_accelerator,
)

Pair = collections.namedtuple("Pair", "array name")
unordered = pytest.mark.skipif(not _dataloader._TORCH_HAS_IN_ORDER, reason="needs torch 2.6")


class Nested(Numbered):
    def __getitem__(self, index):
        return {"x": row(index), "pair": Pair(row(-index).numpy(), f"n{index}"), "y": index / 2}


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def test_takes_torchs_arguments_with_their_defaults():
    theirs = inspect.signature(stock.DataLoader.__init__).parameters.values()
    ours = inspect.signature(DataLoader.__init__).parameters.values()
    for left, right in zip(theirs, ours, strict=False):
        assert (left.name, left.kind, left.default) == (right.name, right.kind, right.default)
    assert isinstance(DataLoader([1]), stock.DataLoader)
    assert DataLoader([1]).collate_fn is fastcollate.stack
    assert DataLoader([1], batch_size=None).collate_fn is stock.default_convert


@modes()
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_epochs_are_torchs(mode, persistent, drop_last):
    mode = mode | {"persistent_workers": persistent and bool(mode), "drop_last": drop_last}
    ours = DataLoader(Nested(43), 8, True, generator=seeded(), **mode)
    theirs = stock.DataLoader(Nested(43), 8, True, generator=seeded(), **stock_arguments(mode))
    assert_same([list(ours) for _ in range(3)], [list(theirs) for _ in range(3)])
    assert len(ours) == len(iter(ours)) == len(theirs)


@modes()
def test_draws_from_the_global_generator_as_torch_does(mode):
    def labels_and_next_draw(kind, options):
        torch.manual_seed(1)
        return [y for _, y in kind(Numbered(20), 4, True, **options)], torch.rand(1)

    expected = labels_and_next_draw(stock.DataLoader, stock_arguments(mode))
    assert_same(labels_and_next_draw(DataLoader, mode), expected)


@modes()
@pytest.mark.parametrize("batches", [[], [[3], [9, 1, 1, -2, 7], torch.tensor([0, 5]), (4, 2)]])
def test_batch_sampler(mode, batches):
    expected = [stock.default_collate([Numbered()[int(i)] for i in each]) for each in batches]
    assert_same(list(DataLoader(Numbered(), batch_sampler=batches, **mode)), expected)


@modes()
def test_every_batch_that_is_kept_stays_intact(mode):
    source = DataLoader(Numbered(), 8, True, persistent_workers=bool(mode), **mode)
    kept = [batch for _ in range(4) for number, batch in enumerate(source) if number % 3 == 0]
    assert len(kept) == 16
    assert all(map(intact, kept))


@modes(
    "processes",
    "threads",
    "split",
    "split-threads",
    chunks=MODES["processes"] | {"batch_size": None},
)
def test_persistent_workers_start_over_after_a_break(mode):
    source = DataLoader(Numbered(), persistent_workers=True, **{"batch_size": 8} | mode)
    expected = list(stock.DataLoader(Numbered(), source.batch_size))
    for taken in (0, 1, 5):
        batches = iter(source)
        assert_same([next(batches) for _ in range(taken)], expected[:taken])
    assert_same(list(source), expected)


class Augmented(Numbered):
    def __getitem__(self, index):
        info = stock.get_worker_info()
        assert info.dataset is self
        return torch.rand(1), random.random(), np.random.rand(), info.id, self.mark


def mark_dataset(worker_id):
    stock.get_worker_info().dataset.mark = worker_id + 10


@pytest.mark.parametrize("batch_size", [4, None])
def test_processes_have_torchs_random_streams(batch_size):
    options = {"num_workers": 3, "worker_init_fn": mark_dataset}
    ours = DataLoader(Augmented(200), batch_size, generator=seeded(), **options)
    theirs = stock.DataLoader(Augmented(200), batch_size, generator=seeded(), **options)
    assert_same(list(ours), list(theirs))


def test_split_batches_repeat_for_a_seed():
    def epoch():
        options = MODES["split"] | {"worker_init_fn": mark_dataset}
        return list(DataLoader(Augmented(), 8, generator=seeded(), **options))

    assert_same(epoch(), epoch())


class Unsharded(stock.IterableDataset):
    def __iter__(self):
        return ((row(i), i) for i in range(30))


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("persistent", [False, True])
def test_threads_never_duplicate_an_iterable(batch_size, persistent):
    ours = DataLoader(Unsharded(), batch_size, persistent_workers=persistent, **MODES["threads"])
    next(iter(ours))
    for _ in range(2):
        assert_same(list(ours), list(stock.DataLoader(Unsharded(), batch_size)))


def test_processes_shard_an_iterable_as_torchs_do():
    expected = list(stock.DataLoader(NumberedStream(), 5, num_workers=3))
    assert_same(list(DataLoader(NumberedStream(), 5, num_workers=3)), expected)


@pytest.mark.parametrize("batch_size", [4, None])
def test_datapipe(batch_size):
    def epoch(kind):
        pipe = IterableWrapper(range(40)).shuffle().sharding_filter()
        return list(kind(pipe, batch_size, num_workers=2, generator=seeded()))

    assert_same(epoch(DataLoader), epoch(stock.DataLoader))


def test_threads_share_the_dataset_and_load_side_by_side():
    class Meeting:
        barrier, seen = threading.Barrier(3, timeout=30), collections.deque()

        def __len__(self):
            return 6

        def __getitem__(self, index):
            self.barrier.wait()
            return index

    options = {"num_workers": 3, "worker_method": "thread", "worker_init_fn": Meeting.seen.append}
    assert torch.cat(list(DataLoader(Meeting(), **options))).tolist() == list(range(6))
    assert sorted(Meeting.seen) == [0, 1, 2]


class SlowStart(Numbered):
    def __getitem__(self, index):
        time.sleep(1 if index == 0 else 0)
        return index


@unordered
@modes("processes", "threads", chunks=MODES["processes"] | {"batch_size": None})
def test_out_of_order_does_not_wait_for_a_slow_sample(mode):
    order = [int(index) for index in DataLoader(SlowStart(50), in_order=False, **mode)]
    assert order[0] != 0
    assert sorted(order) == list(range(50))


@modes()
def test_other_devices_get_a_plain_copy(mode):
    batch = next(iter(DataLoader(Nested(), 4, device="meta", **mode)))
    assert batch["x"].is_meta
    assert batch["pair"].array.is_meta
    assert list(batch["pair"].name) == ["n0", "n1", "n2", "n3"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_loader_can_be_copied(duplicate):
    source = DataLoader(Numbered(16), 8, **MODES["split"])
    assert_same(list(source), list(duplicate(source)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_workers": "many"}, "integer or .auto"),
        ({"worker_method": "fibre"}, "worker_method"),
        ({"timeout": 1}, "timeout needs"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor"),
        (MODES["threads"] | {"multiprocessing_context": "spawn"}, "uses none"),
        ({"split_batches": True}, "num_workers > 0"),
        (MODES["split"] | {"dataset": Unsharded()}, "map-style"),
        (MODES["split"] | {"batch_size": None}, "batches to split"),
        (MODES["threads"] | {"dataset": IterableWrapper([1])}, "DataPipe"),
        ({"device": "toaster"}, "device"),
        pytest.param({"device": "cuda"}, "not available", marks=without_accelerator),
    ],
)
def test_conflicts_are_refused_at_construction(options, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        DataLoader(**{"dataset": Numbered()} | options)
    assert isinstance(caught.value, CollateError)


@linux_only
@pytest.mark.slow
def test_one_warning_when_start_up_dominates(monkeypatch):
    monkeypatch.setattr(_dataloader, "_STALL_SECONDS", 0.1)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    source = DataLoader(range(2), **options)
    list(source)
    with pytest.warns(UserWarning, match="persistent_workers=True") as caught:
        list(source)
    assert caught[0].filename == __file__
    list(source)  # any further warning is an error here


@linux_only
@pytest.mark.slow
def test_no_warning_when_loading_dominates(monkeypatch):
    monkeypatch.setattr(_dataloader, "_STALL_SECONDS", 0)
    source = DataLoader(SlowStart(2), num_workers=1, multiprocessing_context="fork")
    assert len(list(source)) == len(list(source)) == 2


@modes("threads", "split-threads")
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_threads_load_in_the_callers_grad_mode(mode, context):
    class Embedded(Numbered):
        def __getitem__(self, index):
            return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), row(index)

    source = DataLoader(Embedded(8), 4, persistent_workers=True, **mode)
    list(source)
    with context():
        assert_same(list(source), list(stock.DataLoader(Embedded(8), 4)))


def test_subclass_that_keeps_its_iterator_and_sets_a_device():
    class Endless(DataLoader):
        def reset(self):
            self.device = "cpu"
            self.iterator = self._get_iterator()

    source = Endless(Numbered(), num_workers=1)
    for _ in range(3):
        source.reset()
    assert intact(next(source.iterator))
    assert len(multiprocessing.active_children()) == 1


@modes()
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_indices_keep_their_type(mode, make):
    class Typed(Numbered):
        def __getitem__(self, index):
            return index.item()

    assert next(iter(DataLoader(Typed(), batch_sampler=[make([5, 2, 7, 1])], **mode))).tolist() == [
        5,
        2,
        7,
        1,
    ]


class Sized(Unsharded):
    def __len__(self):
        return 30


@pytest.mark.parametrize("batch_size", [1, None])
def test_warns_when_workers_repeat_an_iterable(batch_size):
    source = DataLoader(Sized(), batch_size, num_workers=2)
    assert len(source) == 30
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        assert sum(1 for _ in source) == 60


class Uneven(stock.IterableDataset):
    def __iter__(self):
        worker = stock.get_worker_info().id
        return (100 * worker + i for i in range([9, 0, 30, 2][worker]))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("prefetch_factor", [1, 3])
def test_workers_whose_shares_end_early_are_skipped_as_by_torch(drop_last, prefetch_factor):
    options = {"num_workers": 4, "drop_last": drop_last, "prefetch_factor": prefetch_factor}
    ours = DataLoader(Uneven(), 2, persistent_workers=True, **options)
    expected = list(stock.DataLoader(Uneven(), 2, **options))
    assert_same([list(ours), list(ours)], [expected, expected])


class Echo:
    """Tells what it was asked for."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return repr(index)


@modes()
@pytest.mark.parametrize(
    "held",
    [torch.arange(8), np.arange(8), torch.arange(8)[:, None], [slice(1), "a", (1, 2), True] * 2],
    ids=["tensor", "ndarray", "column", "objects"],
)
def test_dataset_gets_the_index_objects_of_its_subset_or_sampler(mode, held):
    for dataset, batches in (
        (stock.Subset(Echo(), held), [[3, 1, 0, 6]]),
        (Echo(), [held[:4], held[4:]]),
    ):
        expected = list(stock.DataLoader(dataset, batch_sampler=batches))
        assert list(DataLoader(BatchDataset(dataset), batch_sampler=batches, **mode)) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@modes("inline", "processes", "split-threads")
@pytest.mark.parametrize(
    "collate", [fastcollate.stack, fastcollate.pad, lambda s: fastcollate.Stack()(s)]
)
def test_loop_inside_a_compiled_function(mode, collate):
    @torch.compile(backend="eager")
    def epoch(source):
        total = 0
        for data, _ in source:
            total = total + data[:, 0].sum()
        return total

    torch.compiler.reset()
    assert epoch(DataLoader(BatchDataset(Numbered()), 8, collate_fn=collate, **mode)) == sum(
        range(96)
    )


@pytest.mark.parametrize("worker_method", ["multiprocessing", "thread"])
@pytest.mark.parametrize("kind", [list, np.array])
def test_batch_sampler_may_refill_its_indices(worker_method, kind):
    class Refills:
        def __iter__(self):
            indices = kind([0, 0])
            for start in range(0, 8, 2):
                indices[:] = start, start + 1
                yield indices

    batches = DataLoader(
        range(8), batch_sampler=Refills(), num_workers=2, worker_method=worker_method
    )
    assert torch.cat(list(batches)).tolist() == list(range(8))


@pytest.mark.parametrize("count", [False, True, 0.0, 1.0])
def test_worker_count_from_a_configuration_file(count):
    assert next(iter(DataLoader([1, 2], 2, num_workers=count))).tolist() == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"batch_size": 0},
        {"shuffle": True, "sampler": [0]},
    ],
)
def test_torchs_argument_errors_keep_their_words(options):
    ours, theirs = (
        outcome(lambda k=k: k([1], **options)) for k in (DataLoader, torch.utils.data.DataLoader)
    )
    assert ours == theirs


@without_accelerator
@modes()
def test_torchs_warning_that_nothing_can_be_pinned(mode):
    with (
        pytest.warns(UserWarning, match="no accelerator is found")
        if hasattr(torch, "accelerator")
        else contextlib.nullcontext()
    ):
        assert len(list(DataLoader([1, 2], pin_memory=True, **mode))) == 2
