"""A collate function that begins with default_collate gets a batch that is built in place."""

import functools
import importlib
import pickle
import sys
import traceback
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torch.utils.data import default_collate as renamed

import fastcollate
from fastcollate._collate.request import request_for
from optimized import assert_equivalent, epochs
from support import assert_same, forbid_calls

TORCHS = importlib.import_module("torch.utils.data._utils.collate")


def table(width=3):
    return TensorDataset(torch.arange(22.0 * width).view(22, width), torch.arange(22))


def loader_with(function, dataset=None, **options):
    return DataLoader(dataset or table(), 4, shuffle=True, collate_fn=function, **options)


def mixup(x, y):
    share = torch.rand(())
    return x.roll(1, 0).mul_(1 - share).add_(x.mul_(share)), y


def negatives(batch):
    """Has a docstring."""
    users, items = default_collate(batch)
    return users, items, torch.randint(9, (len(batch), 2))


def rebinding(batch):
    batch = torch.utils.data.default_collate(batch)
    batch[0] += 1
    return batch


def importing(samples):
    import torch.utils.data as data
    from torch.utils.data.dataloader import default_collate as join

    count: int = len(samples)
    return join(batch=samples), count, data.__name__


def by_default(batch, scale=2, *, base=default_collate):
    return [each * scale for each in base(batch)]


def second(base, batch):
    return base(batch)[1]


def closing_over(base):
    return lambda batch: mixup(*base(batch))


class Mixing:
    static = staticmethod(default_collate)

    def __init__(self):
        self.base, self.calls = default_collate, 0

    def __call__(self, batch):
        x, y = self.base(batch)
        self.calls += 1
        return mixup(x, y)

    def method(self, batch):
        return mixup(*self.static(batch))

    @classmethod
    def of_class(cls, batch):
        return cls.static(batch)


class Slotted:
    __slots__ = ("parts",)

    def __init__(self):
        self.parts = types.SimpleNamespace(base=default_collate)

    def __call__(self, batch):
        base = self.parts.base
        return base(batch)


FAST = {
    "function": negatives,
    "lambda": lambda batch: mixup(*renamed(batch)),
    "rebinding": rebinding,
    "importing": importing,
    "default": by_default,
    "partial": functools.partial(by_default, scale=3),
    "positional": functools.partial(second, default_collate),
    "closure": closing_over(default_collate),
    "object": Mixing(),
    "method": Mixing().method,
    "class method": Mixing.of_class,
    "slots": Slotted(),
}


@pytest.mark.parametrize("name", FAST)
def test_usual_spelling_needs_no_samples(name, monkeypatch):
    fast = assert_equivalent(loader_with(FAST[name]))
    request = request_for(fast.collate_fn)
    assert (request.shows_values, request.only_stacks) == (False, True)
    forbid_calls(monkeypatch, TensorDataset.__getitem__)
    forbid_calls(monkeypatch, TORCHS.collate_tensor_fn)
    assert len(list(fast)) == 6


def reuses(batch):
    x, _ = default_collate(batch)
    return x, batch[0][1]


def filters(batch):
    batch = [each for each in batch if each[1] % 4]
    return default_collate(batch or [0])


def edits_first(batch):
    batch[0][0].zero_()
    return default_collate(batch)


def in_loop(batch):
    return [default_collate(batch) for _ in range(2)]


def extends(batch):
    result = default_collate(batch)
    batch += [0]
    return result, len(batch)


def captures(batch):
    result = default_collate(batch)
    return result, (lambda: batch[-1])()


def reflects(batch):
    result = default_collate(batch)
    return result, locals()["batch"][0]


def may_rebind(batch):
    result = default_collate(batch)
    if len(batch) > 3:
        batch = result
    return batch[0]


def own_len(batch, len=list):
    result = default_collate(batch)
    return result, len(batch)


def shadows(batch):
    default_collate = list
    return default_collate(batch)


class Computing(Mixing):
    base = property(lambda self: lambda batch: default_collate(batch[:2]), lambda self, _: None)


SLOW = {  # each with the line that is in the way, counted from its first
    reuses: 2,
    filters: 1,
    edits_first: 1,
    in_loop: 1,
    extends: 2,
    captures: 2,
    reflects: 2,
    may_rebind: 4,
    own_len: 0,
    shadows: 2,
}


@pytest.mark.parametrize("function", SLOW)
def test_any_other_use_gets_samples_and_explain_names_its_line(function, capsys):
    fast = fastcollate.optimize(loader_with(function), explain=True)
    line = function.__code__.co_firstlineno + SLOW[function]
    assert f"({__file__}, line {line})" in capsys.readouterr().out
    assert request_for(fast.collate_fn) is None
    assert_same(epochs(fast), epochs(loader_with(function)))


@pytest.mark.parametrize(
    "function", [Computing(), functools.partial(by_default, base=lambda batch: batch[0]), list]
)
def test_name_that_only_looks_like_default_collate_gets_samples(function):
    assert request_for(assert_equivalent(loader_with(function), native=False).collate_fn) is None


def test_explain_says_that_the_batch_is_built_in_place_also_the_second_time(capsys):
    fast = fastcollate.optimize(loader_with(negatives), explain=True)
    text = capsys.readouterr().out
    assert "it begins with default_collate" in text
    assert "its rows are gathered natively" in text
    assert fastcollate.optimize(fast, explain=True).collate_fn is fast.collate_fn
    assert capsys.readouterr().out == text


def reversing(batch, **_):
    return [torch.stack(each[::-1]) for each in zip(*batch, strict=True)]


PATCHES = {
    "global": lambda patch, _: patch.setitem(globals(), "default_collate", reversing),
    "len": lambda patch, _: patch.setitem(globals(), "len", lambda each: each[0][1].item()),
    "code": lambda patch, _: patch.setattr(negatives, "__code__", reuses.__code__),
    "inside torch": lambda patch, _: patch.setattr(TORCHS, "collate", reversing),
    "tuples": lambda patch, _: patch.setitem(TORCHS.default_collate_fn_map, tuple, reversing),
    "attribute": lambda patch, each: patch.setattr(each, "base", reversing),
    "method": lambda patch, _: patch.setattr(Mixing, "__call__", lambda _, batch: batch[0]),
}


@pytest.mark.parametrize("name", PATCHES)
def test_later_patch_counts_from_the_next_batch(name, monkeypatch):
    function = Mixing() if name in ("attribute", "method") else negatives
    fast = assert_equivalent(loader := loader_with(function))
    with monkeypatch.context() as patch:
        PATCHES[name](patch, function)
        assert request_for(fast.collate_fn) is None
        assert_same(epochs(fast), epochs(loader))
    assert request_for(fast.collate_fn) is not None


def test_registered_function_gets_the_values_of_its_type(monkeypatch):
    def summed(values, collate_fn_map):
        return sum(values)

    monkeypatch.setitem(TORCHS.default_collate_fn_map, torch.Tensor, summed)
    assert request_for(assert_equivalent(loader_with(negatives), native=False).collate_fn)


def test_debugger_sees_the_samples():
    fast, seen = fastcollate.optimize(loader_with(negatives)), []

    def trace(frame, event, _):
        if frame.f_code is negatives.__code__:
            seen.append(type(frame.f_locals["batch"]))

    sys.settrace(trace)
    try:
        next(iter(fast))
    finally:
        sys.settrace(None)
    assert seen == [list]


def test_traceback_shows_the_line_that_collates():
    ragged = [(torch.zeros(size), 0) for size in range(4)]
    with pytest.raises(RuntimeError) as caught:
        list(fastcollate.optimize(loader_with(negatives, ragged)))
    lines = [each.line for each in traceback.extract_tb(caught.tb) if each.name == "negatives"]
    assert lines == ["users, items = default_collate(batch)"]


def resizing(batch):
    x, y = default_collate(batch)
    count = len(x)
    x.resize_(2 * count, x.shape[1])[count:] = 1
    return torch.cat([x.neg_(), x]), y


MODES = {
    "inline": {},
    "processes": {"num_workers": 2},
    "threads": {"num_workers": 2, "worker_method": "thread"},
    "split": {"num_workers": 2, "split_batches": True},
    "split threads": {"num_workers": 2, "split_batches": True, "worker_method": "thread"},
}


@pytest.mark.parametrize("mode", MODES)
def test_function_may_edit_and_resize_its_batch(mode):
    dataset = table(width=40_000)
    expected = list(DataLoader(dataset, 4, collate_fn=resizing))
    loader = fastcollate.DataLoader(dataset, 4, collate_fn=resizing, **MODES[mode])
    assert_same(list(fastcollate.optimize(loader)), expected)
    assert_same(dataset.tensors, table(width=40_000).tensors)


def pageable(batch):
    x, y = default_collate(batch)
    assert not x.is_pinned()  # as under torch
    return x.neg_(), y


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "cuda"}])
def test_result_is_pinned_or_moved_after_the_function(mode, option):
    dataset = table(width=40_000)
    function = rebinding if mode == "processes" else pageable  # A forked worker cannot ask CUDA.
    loader = fastcollate.DataLoader(dataset, 4, collate_fn=function, **MODES[mode], **option)
    expected = DataLoader(dataset, 4, collate_fn=function)
    for (x, _), (theirs, _) in zip(fastcollate.optimize(loader), expected, strict=True):
        assert x.is_cuda if "device" in option else x.is_pinned()
        assert_same(x.cpu(), theirs)


@pytest.mark.slow
def test_spawned_worker_gives_the_same_batches():
    assert_equivalent(loader_with(negatives, num_workers=1, multiprocessing_context="spawn"))


def test_worker_narrows_mixed_dtypes_and_draws_as_under_torch():
    samples = [(np.ones(3, np.float64 if row % 2 else np.float32), row) for row in range(8)]
    assert_equivalent(loader_with(negatives, samples, num_workers=1), native=False)


def test_large_copy_in_the_rest_is_native():
    def doubled(batch):
        x, _ = default_collate(batch)
        return torch.cat([x, x])

    batch = next(iter(fastcollate.optimize(loader_with(doubled, table(width=100_000)))))
    assert fastcollate.stats()["bytes_in_use"] >= batch.nbytes


def test_pickle_has_a_permanent_name_and_keeps_the_gain():
    data = pickle.dumps(fastcollate.optimize(loader_with(Mixing())).collate_fn)
    assert b"DefaultFirstCollate" in data
    assert b"_user_code" not in data
    assert request_for(pickle.loads(data)) is not None


def test_images_are_written_straight_to_the_batch(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    import pictures

    (tmp_path / "a").mkdir()
    for number in range(6):
        pictures.picture(40, 50, number).save(tmp_path / "a" / f"{number}.jpg")
    folder = torchvision.datasets.ImageFolder(tmp_path, pictures.training(torchvision.transforms))
    assert request_for(assert_equivalent(loader_with(Mixing(), folder)).collate_fn) is not None
