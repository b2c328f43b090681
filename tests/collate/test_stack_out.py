import numpy as np
import pytest
import torch

from fastcollate import CollateError, stack
from support import Counts, assert_same, rows


def test_writes_into_out_and_takes_no_buffer(reader):
    expected, counted = torch.stack(rows()), Counts()
    out = torch.empty_like(expected)
    assert stack(rows(), out=out) is out
    assert_same(out, expected)
    assert counted.allocated + counted.reused == 0


@pytest.mark.parametrize("samples", [[1, 2], [np.int8(1), np.int64(2)], [np.array(1), np.array(2)]])
def test_anything_that_makes_one_tensor(samples):
    assert stack(samples, out=torch.zeros(2, dtype=torch.int64)).tolist() == [1, 2]


def test_strided_out_leaves_its_gaps():
    grid = torch.zeros(2, 4)
    stack([torch.ones(2)] * 2, out=grid[:, ::2])
    assert grid.tolist() == [[1, 0, 1, 0]] * 2


def test_out_with_the_conjugate_bit():
    out = torch.zeros(1, 1, dtype=torch.complex64).conj()
    assert stack([torch.tensor([1j])], out=out).item() == 1j


@pytest.mark.parametrize(
    "out",
    [torch.zeros(3, 2), torch.zeros(4), torch.zeros(0), torch.zeros(2, 2, dtype=torch.float64)],
)
def test_wrong_out_is_not_written(out):
    with pytest.raises(RuntimeError, match=r"out: expected shape \(2, 2\) and dtype torch.float32"):
        stack([torch.ones(2)] * 2, out=out)
    assert not out.any()


def test_a_bad_last_sample_leaves_out_unwritten():
    out = torch.zeros(2, 2)
    with pytest.raises(CollateError, match="sample 1"):
        stack([torch.ones(2), torch.ones(3)], out=out)
    assert not out.any()


@pytest.mark.parametrize(("samples", "out"), [([1], np.zeros(1)), ([(1,)], torch.zeros(1))])
def test_out_is_for_tensors(samples, out):
    with pytest.raises(TypeError, match="out: "):
        stack(samples, out=out)


@pytest.mark.parametrize(
    "views",
    [
        lambda memory: list(memory[1:])[::-1],
        lambda memory: list(memory[:-1]),
        lambda memory: list(memory[1:].T),
        lambda memory: (
            [memory.numpy().ravel()[1000 * i + 299 :][:300][::-1] for i in range(30)] * 10
        ),
    ],
)
def test_samples_may_overlap_out(views):
    memory = torch.arange(301 * 300).view(301, 300)
    expected = torch.from_numpy(np.stack([np.array(view.tolist()) for view in views(memory)]))
    assert_same(stack(views(memory), out=memory[1:]), expected)


def test_autograd_notices_the_write():
    out, weight = torch.ones(1, 2), torch.ones(2, requires_grad=True)
    loss = (out * weight).sum()
    stack([torch.zeros(2)], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
