"""An optimized loader follows its dataset's changes, and the dataset's class cannot notice it."""

import abc
import copy
import dataclasses
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    SequentialSampler,
    Subset,
    TensorDataset,
)

import fastcollate
from fastcollate import optimize
from fastcollate._errors import Declined
from fastcollate._guards import Guards
from fastcollate._trust import FirstUseCheck, by_library
from support import Counts, Numbered, assert_same, forbid_calls


class Table(TensorDataset):
    def __init__(self, first=0):
        super().__init__(torch.arange(first, first + 6))


def nested():
    return Subset(ConcatDataset([Table(), Subset(Table(10), [5, 4, 3])]), [8, 0, 6, 2])


def reversing(function):
    """A patch that passes for the function, but for its code."""

    @functools.wraps(function)
    def patch(self, index):
        return function(self, index[::-1] if isinstance(index, list) else -1 - index)

    return patch


@pytest.mark.parametrize("wrap", [optimize, lambda loader: _in_batch_dataset(loader)])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (TensorDataset, "__getitem__"),
        (Table, "__getitem__"),
        (ConcatDataset, "__getitem__"),
        (Subset, "__getitem__"),
        (Subset, "__getitems__"),
    ],
)
@pytest.mark.parametrize("before_first_batch", [False, True])
def test_patch_counts_for_as_long_as_it_lasts(wrap, owner, name, before_first_batch, monkeypatch):
    loader = DataLoader(nested(), 4)
    fast, plain = wrap(loader), list(loader)
    if not before_first_batch:
        list(fast)
    with mock.patch.object(owner, name, reversing(getattr(owner, name))):
        assert_same(list(fast), patched := list(loader))
        assert not torch.equal(patched[0][0], plain[0][0])
    forbid_calls(monkeypatch, TensorDataset.__getitem__)
    assert_same(list(fast), plain)


def _in_batch_dataset(loader):
    return fastcollate.DataLoader(fastcollate.BatchDataset(loader.dataset), loader.batch_size)


EDITS = {
    "tensors": lambda data: setattr(data.dataset.datasets[0], "tensors", (torch.ones(6).long(),)),
    "member": lambda data: data.dataset.datasets.__setitem__(0, Table(50)),
    "unknown member": lambda data: data.dataset.datasets.__setitem__(0, [(torch.tensor(7),)] * 6),
    "indices": lambda data: data.indices.reverse(),
    "class": lambda data: setattr(data.dataset.datasets[0], "__class__", Negated),
    "values": lambda data: data.dataset.datasets[0].tensors[0].mul_(3),
}


class Negated(Table):
    def __getitem__(self, index):
        return (-super().__getitem__(index)[0],)


@pytest.mark.parametrize("owner", [BatchSampler, SequentialSampler])
def test_patched_sampler_counts(owner):
    loader = DataLoader(Table(), 4)
    list(fast := optimize(loader))
    original = owner.__iter__
    with mock.patch.object(owner, "__iter__", lambda self: reversed(list(original(self)))):
        assert_same(list(fast), list(loader))


@pytest.mark.parametrize("edit", EDITS)
def test_edit_after_the_first_batch_counts(edit):
    loader = DataLoader(nested(), 4)
    before = list(fast := optimize(loader))
    EDITS[edit](loader.dataset)
    assert_same(list(fast), after := list(loader))
    assert not torch.equal(after[0][0], before[0][0])


@pytest.mark.parametrize("make", [Table, nested, lambda: fastcollate.ArrayDataset(torch.arange(6))])
@pytest.mark.parametrize("in_subset", [False, True])
def test_method_that_is_set_on_the_instance_counts(make, in_subset):
    dataset = make()
    loader = DataLoader(Subset(dataset, [2, 1]) if in_subset else dataset, 3)
    list(fast := optimize(loader))
    dataset.__getitems__ = lambda indices: [-index for index in indices]
    assert_same(list(fast), list(loader))


class Holding(TensorDataset):
    def __init__(self, tensors):
        self.tensors = tensors

    def __len__(self):
        return 4


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "tensors",
    [
        lambda: (list("abcd"), torch.arange(4)),
        lambda: torch.arange(8).view(2, 4),
        lambda: (torch.arange(4), torch.arange(6)),
        lambda: (torch.nested.nested_tensor([torch.ones(2)] * 4),),
    ],
)
def test_tensor_dataset_may_hold_anything_that_can_be_indexed(tensors):
    loader = DataLoader(Holding(tensors()), 2, sampler=[0, 1, 2, -1])
    assert_same(list(optimize(loader)), list(loader))


def test_lost_fast_path_is_counted_with_its_cause(caplog):
    fast, counts = optimize(DataLoader(Table(), 3)), Counts()
    patch = mock.patch.object(Table, "__getitem__", lambda self, index: index)
    with caplog.at_level("INFO", "fastcollate"), patch:
        list(fast)
    assert counts.fallbacks("batch not built in place") == 1
    assert "Table: its own code makes each sample" in caplog.text


def test_datasets_that_are_swapped_out_are_freed():
    fast, made = optimize(DataLoader(Subset(Table(), [0]))), []
    for first in range(5):
        fast.dataset.dataset = Table(first)
        made.append(weakref.ref(fast.dataset.dataset))
        assert next(iter(fast))[0] == first
    assert [each() is not None for each in made] == [False] * 4 + [True]


@pytest.mark.parametrize("wrap", [optimize, _in_batch_dataset])
def test_dataset_is_freed_with_its_loader_and_without_a_collection(wrap):
    gc.disable()
    try:
        list(fast := wrap(DataLoader(dataset := Table(), 3)))
        freed = weakref.ref(dataset)
        del fast, dataset
        assert freed() is None
    finally:
        gc.enable()


def test_class_notices_nothing():
    events = []

    class Noting(abc.ABCMeta):
        def __init__(cls, *arguments):
            events.append("class")
            super().__init__(*arguments)

    class Watchful(Table, metaclass=Noting):
        def __init_subclass__(cls):
            events.append("subclass")

        def __new__(cls):
            events.append("new")
            return super().__new__(cls)

        def __del__(self):
            events.append("del")

        def who(self):
            return self

        own_type = property(type)

    dataset = Watchful()
    events.clear()
    list(fast := optimize(DataLoader(dataset, 2)))
    proxy = fast.dataset
    assert proxy is not dataset
    assert (isinstance(proxy, Watchful), proxy.__class__) == (True, Watchful)
    assert (proxy.who(), proxy.own_type, Watchful.__subclasses__()) == (dataset, Watchful, [])
    del fast, proxy
    gc.collect()
    assert events == []


def test_type_of_a_proxy_serves_as_the_originals_class():
    @dataclasses.dataclass
    class Named(TensorDataset):
        tensors: tuple
        CLASSES = "cat", "dog"

    proxy = optimize(DataLoader(Named((torch.arange(4),)), 2)).dataset
    assert type(type(proxy)(proxy.tensors)) is type(dataclasses.replace(proxy)) is Named
    assert (type(proxy).CLASSES, proxy.__doc__) == (Named.CLASSES, Named.__doc__)


def test_proxy_has_the_originals_operators():
    class Algebra(Table):
        __iter__ = None
        __or__ = __sub__ = __rmul__ = __format__ = lambda self, other: other

    proxy = optimize(DataLoader(Algebra(), 2)).dataset
    assert (proxy | 1, proxy - 2, 3 * proxy, f"{proxy:x}") == (1, 2, 3, "x")
    with pytest.raises(TypeError, match="not iterable"):
        iter(proxy)


def test_resuming_restores_a_generator_of_the_originals_class():
    class Drawing(Table):
        generator = torch.Generator()

    fast = optimize(DataLoader(Drawing(), 2))
    next(batches := iter(fast))
    torch.rand(1, generator=Drawing.generator)
    state, expected = fast.state_dict(), torch.rand(1, generator=Drawing.generator)
    Drawing.generator = torch.Generator()
    (resumed := optimize(DataLoader(Drawing(), 2))).load_state_dict(state)
    assert_same(list(resumed), list(batches))
    assert torch.rand(1, generator=Drawing.generator) == expected


def test_proxy_reads_and_writes_the_original():
    proxy = optimize(DataLoader(dataset := Table(), 2)).dataset
    proxy.epoch = 3
    assert (dataset.epoch, len(proxy), dir(proxy)) == (3, 6, dir(dataset))
    assert vars(proxy) is vars(dataset)
    del proxy.epoch
    assert not hasattr(dataset, "epoch")
    assert not callable(proxy)
    assert_same([*proxy, *(proxy + dataset)], [*dataset] * 3)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copy_of_a_proxy_has_a_dataset_of_its_own(duplicate):
    other = duplicate(optimize(DataLoader(dataset := Table(), 2)).dataset)
    other.epoch = 3
    assert isinstance(other, Table)
    assert not hasattr(dataset, "epoch")


def test_proxy_of_a_subset_inside_another_wrapper():
    loader = DataLoader(nested(), 2)
    inner = optimize(loader).dataset
    for dataset in (
        Subset(inner, range(4)),
        fastcollate.BatchDataset(inner),
        ConcatDataset([inner]),
    ):
        assert_same(list(optimize(DataLoader(dataset, 2))), list(loader))


def test_wrapper_is_told_what_to_pass_instead():
    class Prefetching:
        def __init__(self):
            self.loader = DataLoader(Table())

    trainer = type("Trainer", (), {"get_train_dataloader": None})()
    module = type("DataModule", (), {"train_dataloader": None})()
    for wrapper, advice in (
        (Prefetching(), r"x\.loader = fastcollate\.optimize\(x\.loader\)"),
        (trainer, r"give it fast\.dataset and fast\.collate_fn"),
        (module, r"train_dataloader\(\) returns"),
    ):
        with pytest.raises(fastcollate.CollateError, match=advice):
            optimize(wrapper)


@pytest.mark.parametrize("dataset", [Table(), Numbered(), ConcatDataset([Table(), Numbered()])])
@pytest.mark.parametrize("collate_fn", [None, len])
def test_explain_gives_one_change_for_each_part_and_none_that_changes_draws(
    dataset, collate_fn, capsys
):
    optimize(DataLoader(dataset, 2, collate_fn=collate_fn, num_workers=1), explain=True)
    lines = capsys.readouterr().out.splitlines()
    kinds = "".join("h" if line[0] != " " else "a" if "to gain" in line else "-" for line in lines)
    assert kinds.count("h") == 3
    assert "aa" not in kinds
    assert not any("persistent_workers" in line for line in lines)
    gathers = isinstance(dataset, Table) and collate_fn is None
    assert lines[1].startswith("  native:") == gathers


class Settings:
    size = 1

    @classmethod
    def make(cls):
        return cls()


GUARDED = {
    "attribute": lambda settings, patch: patch.setattr(settings, "size", 2),
    "absent attribute": lambda settings, patch: patch.setattr(settings, "more", 2, raising=False),
    "class method": lambda _, patch: patch.setattr(Settings, "make", classmethod(len)),
    "item": lambda settings, patch: patch.setitem(vars(settings), "forward", len),
    "list's member": lambda settings, _: settings.steps.reverse(),
    "list's length": lambda settings, _: settings.steps.append(3),
    "dict's value": lambda settings, _: settings.hooks.update(first=2),
    "condition": lambda settings, _: settings.mean.add_(1),
}


@pytest.mark.parametrize("change", GUARDED)
def test_guards_hold_until_what_they_have_read_changes(change, monkeypatch):
    settings, guards = Settings(), Guards()
    settings.steps, settings.hooks, settings.mean = [1, 2], {"first": 1}, torch.zeros(())
    assert (guards.attribute(settings, "size"), guards.attribute(settings, "more", 5)) == (1, 5)
    guards.attribute(Settings, "make"), guards.item(vars(settings), "forward")
    guards.contents(settings.steps), guards.contents(settings.hooks)
    guards.condition(lambda: settings.mean == 0)
    assert guards.hold()
    GUARDED[change](settings, monkeypatch)
    assert not guards.hold()


def test_first_use_check_runs_once_and_hides_only_the_librarys_errors():
    calls = []

    def compare(ours, theirs):
        calls.append(ours)
        return 1 / ours == by_library(lambda: 1 / theirs)

    check = FirstUseCheck("dividing", compare)
    assert [check.passes("a", 1, 1), check.passes("a", 1, 2), calls] == [True, True, [1]]
    with pytest.raises(Declined, match="differs from ours in dividing"):
        check.require("the library raises", 1, 0)
    with pytest.raises(ZeroDivisionError):
        check.passes("we raise", 0, 1)
