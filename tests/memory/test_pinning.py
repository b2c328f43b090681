"""The decisions, on a CPU through the CUDA seam. test_cuda.py has the real thing."""

import pytest
import torch

import fastcollate
from fastcollate import Collate, stack, stats
from support import Counts, assert_same, intact, loader, rows, slab_mappings


@pytest.mark.parametrize(
    ("pin_memory", "in_use", "pinned"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_when_a_batch_is_pinned(fake_cuda, reader, pin_memory, in_use, pinned):
    fake_cuda.in_use = in_use
    counted = Counts()
    samples = [(sample, i, [1, 2.5][i % 2]) for i, sample in enumerate(rows())]
    batch = Collate(pin_memory=pin_memory)(samples)
    assert intact(batch[:2])
    assert [fake_cuda.is_pinned(field) for field in batch] == [pinned] * 3
    assert counted.allocated == (not pinned)


def test_automatic_pinning_stays_within_the_limit(fake_cuda):
    fake_cuda.in_use = True
    size = torch.stack(rows()).nbytes
    fastcollate.configure(memory_limit=2 * size)
    held = [stack(rows())[1:] for _ in range(3)]
    assert [fake_cuda.is_pinned(batch) for batch in held] == [True, True, False]
    assert stats()["bytes_pinned"] == 2 * size
    assert fake_cuda.is_pinned(Collate(pin_memory=True)(rows()))
    del held
    assert fake_cuda.is_pinned(stack(rows()))


@pytest.mark.parametrize("workers", [0, 2])
def test_without_an_accelerator_warns_once_and_goes_on(workers):
    with pytest.warns(UserWarning, match="needs an accelerator") as caught:
        batches = list(loader(num_workers=workers, collate_fn=Collate(pin_memory=True)))
    assert sum("accelerator" in str(warning.message) for warning in caught) == 1
    assert all(map(intact, batches))


def test_failure_to_pin_falls_back_to_the_pool(fake_cuda):
    fake_cuda.exhausted = True
    with pytest.warns(UserWarning, match="out of pinned memory"):
        assert_same(Collate(pin_memory=True)(rows()), torch.stack(rows()))


def test_consumer_pins_on_arrival_and_frees_the_slab(fake_cuda):
    counted = Counts()
    held = list(loader(collate_fn=Collate(pin_memory=True)))
    assert all(map(intact, held))
    assert all(fake_cuda.is_pinned(field) for batch in held for field in batch)
    assert counted.reused >= 12
    assert slab_mappings() == 0


def test_batches_from_workers_are_not_pinned_unasked(fake_cuda):
    fake_cuda.in_use = True
    assert not any(fake_cuda.is_pinned(field) for batch in loader() for field in batch)
