"""Pinning, with torch's CUDA build: on a GPU, or on the stand-in in tests/cuda_runtime."""

import functools

import pytest
import torch

import fastcollate
from fastcollate import Collate, DataLoader, Pad, Stack, pad, stack, stats
from gpu import allow_slower_paths, arrived_intact, empty_caches, keep_stream_busy
from stand_in import RuntimeCounts, stand_in_only
from support import MODES, Counts, Numbered, intact, loader, row, rows, run_python

pytestmark = pytest.mark.cuda

MIB = 1 << 20
NO_ROOM = "no room to pin"
LOADERS = {
    "torch-inline": functools.partial(loader, num_workers=0),
    "torch-processes": loader,
} | {name: functools.partial(DataLoader, batch_size=4, **mode) for name, mode in MODES.items()}
COLLATES = {"stack": stack, "pad": pad, "Collate": Collate(), "Stack": Stack(), "Pad": Pad()}

collates = pytest.mark.parametrize("collate", COLLATES.values(), ids=list(COLLATES))


def loaders(*names):
    names = names or list(LOADERS)
    return pytest.mark.parametrize("make_loader", [LOADERS[name] for name in names], ids=names)


def samples_of(nbytes):
    """Four, that make a batch of this size."""
    return rows(width=nbytes // 16)


@pytest.fixture(autouse=True)
def _cuda_in_use():
    torch.empty(1, device="cuda")
    empty_caches()


@loaders()
@collates
@pytest.mark.parametrize("pin_memory", [False, True])
def test_pinned_exactly_when_the_loader_pins(make_loader, collate, pin_memory):
    batches = list(make_loader(Numbered(12), collate_fn=collate, pin_memory=pin_memory))
    assert len(batches) == 3
    assert all(map(intact, batches))
    assert {field.is_pinned() for batch in batches for field in batch} == {pin_memory}
    assert pin_memory or stats()["bytes_pinned"] == 0


@collates
def test_direct_call_does_not_pin(collate):
    assert not collate(rows()).is_pinned()


@loaders("torch-inline", "inline")
def test_one_loaders_request_to_pin_reaches_no_other_batch(make_loader):
    pinning = make_loader(Numbered(12), collate_fn=stack, pin_memory=True)
    for pinned, plain in zip(pinning, make_loader(Numbered(12), collate_fn=stack), strict=True):
        assert pinned[0].is_pinned()
        assert not plain[0].is_pinned()
        assert not stack(rows()).is_pinned()


@loaders()
def test_batch_may_be_edited_after_a_non_blocking_copy(make_loader):
    copies = []
    for batch in make_loader(Numbered(12), collate_fn=stack):
        keep_stream_busy()
        copies.append([field.to("cuda", non_blocking=True) for field in batch])
        batch[0].zero_()
    assert all(map(arrived_intact, copies))


@loaders("torch-inline", "inline")
@collates
def test_without_workers_a_batch_is_built_in_pinned_memory(make_loader, collate):
    counted = Counts()
    for data, _ in make_loader(Numbered(12), collate_fn=collate, pin_memory=True):
        assert stats()["bytes_pinned"] >= data.nbytes
    assert (counted.allocated, counted.reused) == (0, 0)


@loaders()
@pytest.mark.parametrize("pin_memory", [False, True])
def test_collate_that_asks_to_pin_does_so_under_any_loader(make_loader, pin_memory):
    source = make_loader(Numbered(12), collate_fn=Collate(pin_memory=True), pin_memory=pin_memory)
    batches = list(source)
    assert all(map(intact, batches))
    assert {field.is_pinned() for batch in batches for field in batch} == {True}


@loaders("inline", "threads")
def test_field_beside_a_pinned_one_stays_pageable(make_loader):
    def collate(samples):
        data = [sample[0] for sample in samples]
        return Collate(pin_memory=True)(data), stack(data)

    for pinned, plain in make_loader(Numbered(40), collate_fn=collate):
        assert pinned.is_pinned()
        assert not plain.is_pinned()
        assert torch.equal(pinned, plain)


@loaders("inline", "threads")
def test_error_in_a_batchs_own_pin_method_takes_its_place(make_loader):
    class Batch:
        def __init__(self, samples):
            self.first = samples[0]

        def pin_memory(self):
            if self.first == 0:
                raise ValueError("cannot pin")
            return self

    batches = iter(make_loader(range(12), collate_fn=Batch, pin_memory=True))
    with pytest.raises(ValueError, match="cannot pin"):
        next(batches)
    assert [batch.first for batch in batches] == [4, 8]


def test_collecting_an_iterator_in_the_middle_of_pinning_does_not_hang():
    run_python("""
        import gc, time, torch, fastcollate
        from fastcollate._memory import accelerator

        class Slow:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                time.sleep(0.3 * index)
                return torch.ones(4)

        def empty_pinned(shape, dtype, real=accelerator.empty_pinned):
            time.sleep(0.6)  # in which the second batch reaches the pin thread
            gc.collect()  # which joins that thread
            return real(shape, dtype)

        gc.disable()
        options = dict(num_workers=1, pin_memory=True, collate_fn=fastcollate.stack)
        cycle = [iter(torch.utils.data.DataLoader(Slow(), **options))]
        next(cycle[0])
        cycle.append(cycle)
        del cycle
        accelerator.empty_pinned = empty_pinned
        assert fastcollate.Collate(pin_memory=True)([torch.ones(4)]).is_pinned()
    """)


def test_cuda_is_left_alone_until_pinning_is_asked_for():
    printed = run_python("""
        import torch, fastcollate
        samples = [torch.ones(1 << 16)] * 2
        list(fastcollate.DataLoader(samples, 2))
        fastcollate.stack(samples), fastcollate.stats(), fastcollate.empty_cache()
        print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0))
        print(fastcollate.Collate(pin_memory=True)(samples).is_pinned())
    """)
    assert printed.split() == ["False", "False", "True"]


def test_torchs_pin_step_has_nothing_to_do():
    batch = Collate(pin_memory=True)(rows())
    assert batch.pin_memory().data_ptr() == batch.data_ptr()


def test_gpu_samples_are_stacked_by_torch():
    samples = [sample.cuda() for sample in rows()]
    batch, expected = stack(samples), torch.stack(samples)
    assert batch.is_cuda
    assert torch.equal(batch.cpu(), expected.cpu())  # on the stand-in, both are still poison


@loaders("torch-inline", "torch-processes")
@pytest.mark.parametrize("loader_pins", [False, True])
@pytest.mark.parametrize("collate_pins", [None, True])
def test_batch_dropped_right_after_a_copy_on_a_busy_stream(make_loader, loader_pins, collate_pins):
    collate, copies = Collate(pin_memory=collate_pins), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in make_loader(Numbered(), collate_fn=collate, pin_memory=loader_pins):
            keep_stream_busy()  # the copy starts long after the batch is dropped
            copies.append([field.to("cuda", non_blocking=True) for field in batch])
            del batch
        assert all(map(arrived_intact, copies))


def test_pinned_blocks_are_counted_until_the_cache_is_emptied():
    collate = Collate(pin_memory=True)
    kept, dropped = collate(samples_of(MIB)), collate(samples_of(3 * MIB))
    assert stats()["bytes_pinned"] == 5 * MIB  # torch rounds a block up to a power of two
    del dropped
    assert stats()["bytes_pinned"] == 5 * MIB
    fastcollate.empty_cache()
    assert stats()["bytes_pinned"] == MIB
    assert kept.is_pinned()
    assert torch.equal(kept, torch.stack(samples_of(MIB)))


def test_reused_block_is_counted_once():
    for _ in range(10):
        Collate(pin_memory=True)(samples_of(MIB))
    assert stats()["bytes_pinned"] == MIB


def test_others_pinned_memory_is_not_counted():
    theirs = torch.empty(MIB, pin_memory=True)
    assert theirs.is_pinned()
    assert stats()["bytes_pinned"] == 0


@stand_in_only
def test_empty_cache_unlocks_cached_blocks():
    runtime = RuntimeCounts()
    Collate(pin_memory=True)(samples_of(MIB))
    assert runtime.pinned_bytes == MIB
    fastcollate.empty_cache()
    assert runtime.pinned_bytes == 0


@allow_slower_paths
def test_batches_past_the_limit_are_pageable_and_counted():
    fastcollate.configure(memory_limit=4 * MIB)
    counted, collate, samples = Counts(), Collate(pin_memory=True), samples_of(MIB)
    held = [collate(samples) for _ in range(6)]
    assert [batch.is_pinned() for batch in held] == [True] * 4 + [False] * 2
    assert all(torch.equal(batch, torch.stack(samples)) for batch in held)
    assert stats()["bytes_pinned"] == 4 * MIB
    assert counted.fallbacks(NO_ROOM) == 2
    del held
    assert collate(samples).is_pinned()


@allow_slower_paths
def test_batch_whose_rounded_block_would_pass_the_limit_is_pageable():
    fastcollate.configure(memory_limit=6 * MIB)
    counted = Counts()
    assert not Collate(pin_memory=True)(samples_of(5 * MIB)).is_pinned()
    assert stats()["bytes_pinned"] == 0
    assert counted.fallbacks(NO_ROOM) == 1


@allow_slower_paths
@loaders("torch-inline", "inline")
def test_past_the_limit_torchs_own_step_pins(make_loader):
    fastcollate.configure(memory_limit=2 * MIB)
    counted = Counts()
    held = list(make_loader(Numbered(24, width=MIB // 16), collate_fn=stack, pin_memory=True))
    assert all(intact(batch) and batch[0].is_pinned() for batch in held)
    assert 0 < stats()["bytes_pinned"] <= 2 * MIB
    assert counted.fallbacks(NO_ROOM) >= 4


@stand_in_only
@allow_slower_paths
@loaders("inline", "processes", "threads")
@pytest.mark.parametrize(
    "pinning", [{"collate_fn": Collate(pin_memory=True)}, {"device": "cuda"}], ids=["pin", "device"]
)
def test_growing_batches_leave_no_more_locked_than_the_limit(make_loader, pinning):
    fastcollate.configure(memory_limit=2 * MIB)
    runtime = RuntimeCounts()
    samples = [(row(i, 1 << (13 + i // 4)), i) for i in range(24)]  # batches of 1/8 to 4 MiB
    for batch in make_loader(samples, **pinning):
        assert intact([field.cpu() for field in batch])
        assert runtime.pinned_bytes <= stats()["bytes_pinned"] <= 2 * MIB


def test_block_with_a_copy_in_flight_is_unlocked_with_the_others():
    batch = Collate(pin_memory=True)([torch.ones(1 << 18)])
    keep_stream_busy()
    copy = batch.to("cuda", non_blocking=True)
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    del batch
    fastcollate.empty_cache()
    assert before - torch.cuda.host_memory_stats()["allocated_bytes.current"] >= 1 << 20
    assert stats()["bytes_pinned"] == 0
    assert (copy.cpu() == 1).all()
