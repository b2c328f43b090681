import pytest
import torch
from torch.utils.data import default_collate

import fastcollate
from fastcollate import BatchDataset, Concat, Pad, Stack, stack
from support import Counts, assert_same, fetch, in_main, in_worker

tv_tensors = pytest.importorskip("torchvision.tv_tensors", exc_type=ImportError)
PLAIN = list(torch.arange(4 * 3 * 80 * 90).view(4, 3, 80, 90).byte())


def boxes(i):
    return tv_tensors.BoundingBoxes([[0, 0, i, i]], format="XYWH", canvas_size=(80, 90))


@pytest.mark.parametrize(
    ("run", "return_type"),  # torchvision cannot pickle boxes while it returns TVTensors
    [(in_main, "Tensor"), (in_worker, "Tensor"), (in_main, "TVTensor")],
)
def test_batch_is_torchvisions_and_is_copied_natively(run, reader, return_type):
    samples = [(tv_tensors.Image(x), tv_tensors.Mask(x[0]), boxes(i)) for i, x in enumerate(PLAIN)]
    counted = Counts()
    with tv_tensors.set_return_type(return_type):
        batch, expected = run(samples), default_collate(samples)
    assert_same(batch, expected)
    assert vars(batch[2]) == vars(expected[2])
    assert counted.allocated == 1
    assert not fastcollate.stats()["fallbacks"]


@pytest.mark.parametrize("rule", [Stack(scale=0.5, mean=(1, 2, 3)), Pad(with_mask=True), Concat()])
def test_rules_copy_them_natively(rule):
    images = [*map(tv_tensors.Image, PLAIN[:3]), PLAIN[3]]
    assert_same(fetch(BatchDataset(images), range(4), rule), rule(PLAIN))
    assert not fastcollate.stats()["fallbacks"]


def test_gradients_and_mixed_dtypes():
    leaf = torch.ones(1, 2, 2, requires_grad=True)
    stack([tv_tensors.Image(leaf), tv_tensors.Image(leaf.double())]).sum().backward()
    assert (leaf.grad == 2).all()


def test_subclass_with_its_own_torch_function_is_left_to_it():
    class Doubling(tv_tensors.Image):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * 2 if func is torch.stack else result

    assert_same(stack(list(map(Doubling, PLAIN))), torch.stack(PLAIN) * 2)
