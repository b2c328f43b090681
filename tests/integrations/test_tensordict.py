import pytest
import torch
from torch.utils.data import default_collate

import fastcollate
from fastcollate import Collate, Concat, Keep, Pad, Stack, stack
from support import Counts, assert_same, everywhere, row

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::torch")]


@pytest.fixture
def make():
    return pytest.importorskip("tensordict").TensorDict


def assert_same_tensordict(batch, expected):
    assert (repr(batch), batch.names) == (repr(expected), expected.names)
    assert (batch == expected).all()


@everywhere
@pytest.mark.parametrize("options", [{}, {"batch_size": [2], "names": ["t"], "device": "cpu"}])
def test_batch_is_tensordicts_and_is_copied_natively(make, run, options):
    samples = [
        make({"x": row(i).view(2, -1), "next": {"y": torch.full((2,), i)}}, **options)
        for i in range(4)
    ]
    counted = Counts()
    assert_same_tensordict(run(samples), default_collate(samples))
    assert (counted.allocated, fastcollate.stats()["fallbacks"]) == (1, {})


def test_non_tensor_entries(make):
    samples = [make({"x": row(i), "name": f"n{i}"}) for i in range(4)]
    counted, batch = Counts(), stack(samples)
    assert_same_tensordict(batch, default_collate(samples))
    assert (batch[2]["name"], counted.allocated) == ("n2", 1)


@pytest.mark.parametrize("second", [{"x": torch.ones(3)}, {"x": torch.ones(2), "y": torch.ones(1)}])
def test_samples_that_differ_are_left_to_tensordict(make, second):
    samples = [make({"x": torch.ones(2)}), make(second)]
    assert repr(stack(samples)) == repr(default_collate(samples))
    assert fastcollate.stats()["fallbacks"] == {"left to tensordict": 1}


def test_rules_reach_the_entries(make):
    samples = [make({"x": torch.ones(n, 2), "y": torch.arange(n)}, [n]) for n in (2, 1)]
    expected = {"x": Pad()([s["x"] for s in samples]), "y": torch.tensor([[0, 1], [0, 0]])}
    assert_same_tensordict(fastcollate.pad(samples), make(expected, [2, 2]))
    joined = Collate(default=Concat())(samples)
    assert_same(joined["y"], torch.tensor([0, 1, 0]))
    assert len(Collate({"x": Keep(), "y": Pad()})(samples)["x"]) == 2
    assert Stack(dtype=torch.float16)(samples[:1])["y"].dtype == torch.float16
    assert not fastcollate.stats()["fallbacks"]


def test_sparse_entries_are_left_to_tensordict(make):
    samples = [make({"x": (torch.eye(2) * i).to_sparse()}) for i in (1, 2)]
    assert_same(stack(samples)["x"].to_dense(), default_collate(samples)["x"].to_dense())


@everywhere
def test_channels_last_entries_have_tensordicts_strides(make, run):
    samples = [make({"x": clip.permute(0, 3, 1, 2)}) for clip in torch.rand(3, 2, 4, 5, 3)]
    assert_same(run(samples)["x"], run(samples, default_collate)["x"])
