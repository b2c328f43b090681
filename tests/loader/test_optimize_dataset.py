"""``optimize(dataset)``, in loaders that other code builds."""

import importlib
import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

import fastcollate
from fastcollate import optimize
from optimized import epochs
from support import NumberedStream, assert_same, forbid_calls

TORCHS = importlib.import_module("torch.utils.data._utils.collate")


def table():
    return TensorDataset(torch.arange(66.0).view(22, 3), torch.arange(22))


def batches(dataset, **options):
    return epochs(DataLoader(dataset, 4, shuffle=True, **options))


def negatives(batch):
    users, items = default_collate(batch)
    return users.neg_(), items, torch.randint(9, (len(batch), 2))


def reversing(batch, **_):
    return [torch.stack(each[::-1]) for each in zip(*batch, strict=True)]


class Batched(TensorDataset):
    def __getitems__(self, indices):
        return indices


WAYS = {
    "alone": lambda optimize: optimize(table()),
    "split after": lambda optimize: Subset(optimize(table()), range(3, 20)),
    "split before": lambda optimize: optimize(Subset(table(), range(3, 20))),
    "joined before": lambda optimize: optimize(ConcatDataset([table(), table()])),
    "joined after": lambda optimize: optimize(ConcatDataset([optimize(table()), table()])),
    "pickled": lambda optimize: pickle.loads(pickle.dumps(optimize(table()))),
    "ours": lambda optimize: optimize(fastcollate.ArrayDataset(x=table().tensors[0].numpy())),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loader_gives_the_same_batches_and_makes_no_sample(way, workers, monkeypatch):
    expected = batches(WAYS[way](lambda each: each), num_workers=workers)
    forbid_calls(monkeypatch, TensorDataset.__getitem__)
    forbid_calls(monkeypatch, TORCHS.collate_tensor_fn)
    assert_same(batches(WAYS[way](optimize), num_workers=workers), expected)


@pytest.mark.parametrize("collate_fn", [negatives, fastcollate.stack])
def test_function_that_only_stacks_its_samples_needs_none(collate_fn, monkeypatch):
    expected = batches(table(), collate_fn=collate_fn)
    forbid_calls(monkeypatch, TensorDataset.__getitem__)
    assert_same(batches(optimize(table()), collate_fn=collate_fn), expected)


@pytest.mark.parametrize("collate_fn", [reversing, list, lambda batch: default_collate(batch[1:])])
def test_any_other_function_gets_samples(collate_fn):
    expected = batches(table(), collate_fn=collate_fn)
    assert_same(batches(optimize(table()), collate_fn=collate_fn), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("collate_fn", [None, negatives])
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned_if_the_loader_pins(collate_fn, workers):
    options = {"collate_fn": collate_fn, "num_workers": workers, "pin_memory": True}
    actual = batches(optimize(table()), **options)
    assert all(field.is_pinned() for batch, _ in actual for field in batch)
    assert_same(actual, batches(table(), **options))


def test_patch_that_the_datasets_own_code_makes_sees_real_samples(monkeypatch):
    class Patching(torch.utils.data.Dataset):
        def __getitem__(self, index):
            monkeypatch.setattr(TORCHS, "collate", reversing)
            return (torch.tensor(index),)

    batch = next(iter(DataLoader(optimize(Patching()), batch_sampler=[[1, 2]])))
    assert_same(batch, [torch.tensor([2, 1])])


def test_direct_call_gets_samples():
    assert_same(optimize(table()).__getitems__([2, 1]), [table()[2], table()[1]])


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setattr(TORCHS, "collate", reversing),
        lambda patch: patch.setattr(TORCHS, "default_collate_fn_map", {tuple: reversing}),
        lambda patch: patch.setitem(TORCHS.default_collate_fn_map, tuple, reversing),
        lambda patch: patch.setitem(TORCHS.default_collate_fn_map, str, reversing),
    ],
)
def test_patch_to_default_collate_sees_real_samples(patch, monkeypatch):
    fast = optimize(table())
    batches(fast)
    with monkeypatch.context() as patches:
        patch(patches)
        assert_same(batches(fast), batches(table()))
    forbid_calls(monkeypatch, TensorDataset.__getitem__)
    assert len(batches(fast)) == 12


@pytest.mark.slow
def test_compiled_loop_gets_the_same_batches():
    def total(loader):
        return sum(x.sum() * y.sum() for x, y in loader)

    compiled = torch.compile(total, backend="eager")
    assert_same(compiled(DataLoader(optimize(table()), 11)), total(DataLoader(table(), 11)))


@pytest.mark.parametrize("dataset", [NumberedStream(), Batched(), [1, 2], [], {0: "a"}])
def test_stream_or_dataset_with_nothing_to_gain_comes_back(dataset):
    assert optimize(dataset) is dataset


def test_optimizing_draws_nothing_and_twice_is_once():
    dataset, state = table(), torch.get_rng_state()
    fast = optimize(dataset)
    assert isinstance(fast, TensorDataset)
    assert optimize(fast) is fast is optimize(DataLoader(fast)).dataset
    assert torch.equal(torch.get_rng_state(), state)


def test_explain_prints_only_the_datasets_part(capsys):
    optimize(table(), explain=True)
    part = capsys.readouterr().out
    optimize(DataLoader(table()), explain=True)
    assert part.startswith("dataset: TensorDataset\n  native:")
    assert capsys.readouterr().out.startswith(f"{part}collate_fn:")


def test_loader_may_be_passed_by_name():
    assert type(optimize(loader=DataLoader(table()), explain=False)) is fastcollate.DataLoader


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("data/train", "got str"),
        ([DataLoader([1])], "each of its members"),
        ({"train": table()}, "each of its members"),
        (
            type("Trainer", (), {"get_train_dataloader": None})(),
            r"fastcollate\.optimize\(dataset\)",
        ),
    ],
)
def test_anything_else_is_refused_with_advice(value, advice):
    with pytest.raises(TypeError, match=advice):
        optimize(value)


@pytest.fixture
def folder(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    pictures = importlib.import_module("pictures")
    (tmp_path / "a").mkdir()
    for number in range(6):
        pictures.picture(40, 50, number).save(tmp_path / "a" / f"{number}.jpg")
    return lambda: torchvision.datasets.ImageFolder(tmp_path)


def test_transform_that_is_set_afterwards_runs_natively(folder):
    original = folder()
    fast = optimize(original)
    fast.transform = transform = importlib.import_module("pictures").training()
    before = fastcollate.stats()["fallbacks"]
    assert (fast is not original, original.transform) == (True, transform)
    assert_same(batches(fast), batches(original))
    assert fastcollate.stats()["fallbacks"] == before


@pytest.mark.slow
@pytest.mark.parametrize("prefetcher", [False, True])
def test_timms_create_loader_gives_the_same_batches(folder, prefetcher):
    timm_data = pytest.importorskip("timm.data")
    options = {"num_workers": 1, "use_prefetcher": prefetcher, "device": torch.device("cpu")}

    def first_epoch(dataset):
        torch.manual_seed(0)
        return list(timm_data.create_loader(dataset, 24, 3, is_training=True, **options))

    assert_same(first_epoch(optimize(folder())), first_epoch(folder()))
