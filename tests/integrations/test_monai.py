import pytest
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import fastcollate
from fastcollate import Collate, Concat, Pad, Stack, stack
from optimized import assert_equivalent
from support import Counts, assert_same, everywhere

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::monai", "ignore:::torch")]
PLAIN = list(torch.arange(4.0 * 20**3).view(4, 1, 20, 20, 20))


@pytest.fixture
def monai():
    before = dict(default_collate_fn_map)
    yield pytest.importorskip("monai.data")
    for kind in default_collate_fn_map.keys() - before.keys():
        if getattr(kind, "__name__", "") == "MetaTensor":
            del default_collate_fn_map[kind]


@pytest.fixture
def samples(monai):
    return [
        monai.MetaTensor(
            data,
            affine=torch.eye(4) * (i + 1),
            meta={"name": f"scan {i}", f"only in {i}": 1},
            applied_operations=[{"id": i}] * (i % 2),
        )
        for i, data in enumerate(PLAIN)
    ]


def assert_same_metadata(batch, expected):
    assert type(batch) is type(expected)
    assert_same(dict(sorted(batch.meta.items())), dict(sorted(expected.meta.items())))
    assert batch.applied_operations == expected.applied_operations


@everywhere
@pytest.mark.parametrize("registered", [False, True])
def test_batch_is_monais_and_is_copied_natively(monai, samples, run, registered):
    if registered:
        monai.list_data_collate(samples)
    counted = Counts()
    batch = run([{"image": sample} for sample in samples])["image"]
    assert (counted.allocated, fastcollate.stats()["fallbacks"]) == (1, {})
    assert_same_metadata(batch, monai.list_data_collate(samples))
    assert_same(batch.as_tensor(), torch.stack(PLAIN))
    assert (batch[2].meta["name"], batch[2].affine[0, 0]) == ("scan 2", 3)
    assert not samples[0].is_batch


@pytest.mark.parametrize(
    "rule", [Stack(dtype=torch.float16), Pad(length=2, with_mask=True), Concat()]
)
def test_rules_keep_each_samples_metadata(monai, samples, rule):
    batch, expected = Collate(default=rule)(samples), rule(PLAIN)
    if isinstance(rule, Pad):
        batch, expected = batch.data, expected.data
    assert not fastcollate.stats()["fallbacks"]
    assert_same(batch.as_tensor(), expected)
    assert_same_metadata(batch, monai.list_data_collate(samples))
    assert batch.is_batch != isinstance(rule, Concat)


def test_changed_library_batches_them_itself(monai, samples, monkeypatch):
    monkeypatch.setattr("fastcollate._integrations.monai._CHECK.answers", {None: False})
    assert_same_metadata(stack(samples), monai.list_data_collate(samples))
    assert fastcollate.stats()["fallbacks"] == {"left to monai": 1}


def test_users_own_handler_comes_first(monai, samples):
    default_collate_fn_map[monai.MetaTensor] = lambda batch, collate_fn_map: len(batch)
    assert stack(samples) == 4


@pytest.mark.parametrize("values", [[[1], [2, 3]], [torch.int8, torch.int16], [1, "a"]])
def test_metadata_that_cannot_be_batched_is_listed(monai, values):
    batch = stack([monai.MetaTensor(PLAIN[0], meta={"odd": odd, "n": 1}) for odd in values])
    assert (batch.meta["odd"], batch.meta["n"].tolist()) == (values, [1, 1])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("patches", [False, True])
def test_optimize_takes_monais_loader(monai, samples, patches, workers):
    def compare(ours, theirs):
        assert (list(ours), ours["id"]) == (list(theirs), theirs["id"])
        assert_same_metadata(ours["image"], theirs["image"])
        assert_same(ours["image"].as_tensor(), theirs["image"].as_tensor())

    records = [{"image": sample, "id": str(n)} for n, sample in enumerate(samples)]
    dataset = monai.Dataset([records, records[::-1]] * 2 if patches else records * 2)
    counted = Counts()
    assert_equivalent(monai.DataLoader(dataset, workers, batch_size=4, shuffle=True), compare)
    assert counted.allocated >= 1


def test_patches_that_differ_give_monais_hint(monai, samples):
    loader = monai.DataLoader([[samples[0], samples[1][:, 1:]]])
    with pytest.raises(RuntimeError, match="pad_list_data_collate"):
        list(fastcollate.optimize(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_channels_last_volumes_have_monais_strides(monai, workers):
    volumes = [monai.MetaTensor(each.permute(0, 3, 1, 2)) for each in torch.rand(4, 2, 4, 5, 3)]

    def compare(ours, theirs):
        assert_same(ours.as_tensor(), theirs.as_tensor())

    assert_equivalent(monai.DataLoader(volumes, batch_size=2, num_workers=workers), compare)
