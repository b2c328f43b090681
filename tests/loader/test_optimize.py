import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils import data as stock
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

import fastcollate
from fastcollate import optimize
from optimized import assert_equivalent, epochs
from support import Numbered, NumberedStream, assert_same, forbid_calls, modes


def table(rows=50):
    return TensorDataset(torch.arange(rows * 3.0).view(rows, 3), torch.arange(rows))


@pytest.fixture
def no_single_samples(monkeypatch):
    """Call it, and TensorDataset's own loading fails."""
    return lambda: forbid_calls(monkeypatch, TensorDataset.__getitem__)


ARGUMENTS = {
    "plain": lambda: {"batch_size": 8},
    "shuffled": lambda: {"batch_size": 8, "shuffle": True},
    "whole": lambda: {"batch_size": 10, "shuffle": True, "generator": torch.Generator()},
    "dropping": lambda: {
        "batch_size": 8,
        "shuffle": True,
        "drop_last": True,
        "generator": torch.Generator(),
    },
    "replacing": lambda: {"batch_size": 8, "sampler": stock.RandomSampler(range(50), True, 20)},
    "weighted": lambda: {"batch_size": 8, "sampler": stock.WeightedRandomSampler([1.0] * 50, 20)},
    "batch_sampler": lambda: {"batch_sampler": [[3, 1], [-1], np.array([4, 4])]},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "workers": lambda: {"batch_size": 8, "shuffle": True, "num_workers": 2},
    "persistent": lambda: {
        "batch_size": 8,
        "shuffle": True,
        "num_workers": 2,
        "persistent_workers": True,
    },
}
DATASETS = {
    "tensors": table,
    "subset": lambda: Subset(table(100), torch.arange(99, 0, -2)),
    "concatenation": lambda: ConcatDataset([table(20), Subset(table(), range(30))]),
    "mixed": lambda: ConcatDataset([table(20), list(table(30))]),
    "unknown": lambda: Numbered(50, 4),
    "arrays": lambda: fastcollate.ArrayDataset(*table().tensors),
}


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_batches_and_random_draws_are_the_same(dataset, arguments):
    loader = DataLoader(DATASETS[dataset](), **ARGUMENTS[arguments]())
    fast = assert_equivalent(loader, native=dataset != "arrays")
    assert type(fast) is fastcollate.DataLoader
    assert (len(fast), fast.batch_size, fast.drop_last) == (
        len(loader),
        loader.batch_size,
        loader.drop_last,
    )
    assert fast.batch_sampler is loader.batch_sampler


@modes()
def test_our_own_loader_keeps_its_mode(mode):
    fast = assert_equivalent(fastcollate.DataLoader(table(), 8, shuffle=True, **mode))
    assert {name: getattr(fast, name) for name in mode} == mode


@pytest.mark.parametrize("name", ["tensors", "subset", "concatenation"])
def test_gain_survives_a_loader_that_is_rebuilt_or_pickled(name, no_single_samples):
    loader = DataLoader(DATASETS[name](), 8)
    fast, expected = optimize(loader), list(loader)
    no_single_samples()
    assert_same(list(fast), expected)
    for same in (lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        rebuilt = DataLoader(same(fast.dataset), 8, collate_fn=same(fast.collate_fn))
        assert_same(list(rebuilt), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_gain_survives_accelerate_and_lightning(no_single_samples):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    loader = DataLoader(table(), 8)
    expected = list(loader)
    no_single_samples()
    assert_same(list(accelerator.prepare(optimize(loader))), expected)
    assert_same(list(fabric.setup_dataloaders(optimize(loader))), expected)


def test_original_is_untouched_and_nothing_is_loaded_or_drawn(no_single_samples):
    loader = DataLoader(table(), 8, shuffle=True)
    no_single_samples()
    before, state = (dict(vars(loader)), dict(vars(loader.dataset))), torch.get_rng_state()
    optimize(loader)
    assert (vars(loader), vars(loader.dataset)) == before
    assert (type(loader.dataset), loader.collate_fn) == (TensorDataset, default_collate)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("collate", [None, len])
def test_twice_is_as_once(collate):
    once = optimize(DataLoader(table(), 8, collate_fn=collate))
    twice = optimize(once)
    assert twice.dataset is once.dataset
    assert twice.collate_fn is once.collate_fn


def test_dataset_passes_for_the_original_and_follows_it():
    dataset = table()
    fast = optimize(DataLoader(dataset, 8))
    assert isinstance(fast.dataset, TensorDataset)
    assert_same(fast.dataset[3], dataset[3])
    dataset.tensors = (-dataset.tensors[1],)
    assert_same(next(iter(fast)), [-torch.arange(8)])


def test_set_epoch_reaches_the_sampler():
    sampler = stock.DistributedSampler(table(), 2, 0)
    loader = DataLoader(table(), 8, sampler=sampler)
    fast, first = optimize(loader), list(loader)
    fast.sampler.set_epoch(1)
    assert_same(list(fast), list(loader))
    assert not torch.equal(next(iter(fast))[1], first[0][1])


def test_epoch_that_is_left_draws_no_more_than_torch():
    states = []
    for wrap in (lambda loader: loader, optimize):
        generator = torch.Generator().manual_seed(0)
        next(iter(wrap(DataLoader(table(), 8, shuffle=True, generator=generator))))
        states.append(generator.get_state())
    assert torch.equal(*states)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        assert type(index) is int
        return [2 * value for value in super().__getitem__(index)]


class DoubledArrays(fastcollate.ArrayDataset):
    def __getitem__(self, index):
        assert type(index) is int
        return [2 * value for value in super().__getitem__(index)]


@pytest.mark.parametrize("kind", [Doubled, DoubledArrays])
def test_subclass_with_its_own_loading_is_kept(kind):
    dataset = kind(*table().tensors)
    assert assert_equivalent(DataLoader(dataset, 8, shuffle=True), native=False).dataset is dataset


def test_stream_is_kept():
    assert_equivalent(DataLoader(NumberedStream(), 5, num_workers=2, drop_last=True))


def test_loader_with_its_own_iteration_comes_back(capsys):
    class Repeating(DataLoader):
        def __iter__(self):
            return iter([*super().__iter__()] * 2)

    loader = Repeating(table(), 8)
    assert optimize(loader, explain=True) is loader
    assert "Repeating has its own __iter__" in capsys.readouterr().out


def test_subclass_that_only_sets_arguments_is_optimized():
    class Named(DataLoader):
        def __init__(self):
            super().__init__(table(), 8)
            self.name = "train"

    fast = assert_equivalent(Named())
    assert (type(fast), fast.name) == (fastcollate.DataLoader, "train")


def test_collate_function_that_is_set_later_gets_samples():
    loader = DataLoader(table(), 8, shuffle=True)
    fast = optimize(loader)
    loader.collate_fn = fast.collate_fn = list
    assert_same(epochs(fast), epochs(loader))


def test_explain_gives_each_decision_and_what_would_gain_more(capsys):
    optimize(DataLoader(table(), 8))
    assert capsys.readouterr().out == ""
    optimize(DataLoader(table(), 8), explain=True)
    optimize(DataLoader(Numbered(), 8, collate_fn=len), explain=True)
    printed = capsys.readouterr().out
    for words in (
        "dataset: TensorDataset\n  native: its rows are gathered",
        "fastcollate.stack",
        "dataset: Numbered\n  not native: its own code makes each sample",
        "not native: the rest runs as it is",
    ):
        assert words in printed


def test_anything_but_a_loader_or_a_dataset_is_refused():
    with pytest.raises(TypeError, match="expected a DataLoader or a dataset, got int"):
        optimize(1)


def test_subset_reaches_past_a_length_that_a_subclass_has_cut():
    short = type("Short", (TensorDataset,), {"__len__": lambda _: 4})(*table().tensors)
    assert_equivalent(DataLoader(Subset(short, [-1, 7]), 2))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_mixed_dtypes_are_narrowed_exactly_where_torch_narrows_them(workers, convert):
    samples = [{"x": convert(torch.rand(3, dtype=each))} for each in (torch.half, torch.double)]
    loader = DataLoader(samples, 2, num_workers=workers)
    assert_same(list(fastcollate.optimize(loader)), list(loader))
