"""A batch's storage grows as that of torch's batch does."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fastcollate
from fastcollate import _core
from fastcollate._compat import tensors
from support import Filled, assert_same, fetch


def test_fields_of_a_storage_are_found():
    assert tensors.growable


def test_fields_are_found_under_a_default_dtype_that_numpy_lacks():
    torch.set_default_dtype(torch.bfloat16)
    try:
        tensors.bind()
        assert tensors.growable
    finally:
        torch.set_default_dtype(torch.float32)
        tensors.bind()


@pytest.mark.parametrize("width", [0, 3, 100_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_grows_and_keeps_its_values(reader, width, dtype):
    samples = [torch.rand(width).to(dtype) for _ in range(2)]
    batch = fastcollate.stack(samples)
    row = batch[1]
    batch.resize_(3, width + 1)
    fastcollate.stack([torch.zeros_like(sample) for sample in samples])
    assert torch.equal(batch.view(-1)[: 2 * width], torch.cat(samples))
    assert torch.equal(row, samples[1])


def test_batch_that_numpy_sees_cannot_grow_as_in_torch():
    batch = fastcollate.stack([torch.ones(3)])
    view = batch.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        batch.resize_(100)
    assert view.all()


def test_batch_that_was_filled_through_numpy_can_grow():
    dataset = Filled(np.zeros(3), lambda index, row: row.fill(index))
    assert fetch(dataset, [4, 5]).resize_(50, 3)[:2].tolist() == [[4] * 3, [5] * 3]


def test_grown_batch_gives_its_buffer_back():
    batch = fastcollate.stack([torch.ones(100_000)] * 2)
    assert not _core.owns(batch.resize_(300_000))
    del batch
    assert fastcollate.stats()["bytes_in_use"] == 0


def appending(samples):
    batch = torch.stack(samples)
    batch.resize_(len(samples) + 1, *batch.shape[1:])[-1] = 7
    return torch.cat([batch, batch], out=torch.stack(samples).resize_(0))


@pytest.mark.parametrize("workers", [0, 1])
def test_collate_function_may_grow_what_it_has_stacked(workers):
    loader = DataLoader(list(torch.rand(8, 50_000)), 4, collate_fn=appending, num_workers=workers)
    assert_same(list(fastcollate.optimize(loader)), list(loader))
