"""Memory follows the work of the whole rank. Files count by the pages that they really have."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import fastcollate
from fastcollate import Collate, DataLoader, Keep, Pad, stack, stats
from support import (
    UNFORKED,
    Counts,
    Forked,
    Numbered,
    eventually,
    frees_at_once,
    intact,
    linux_only,
    loader,
    modes,
    row,
    rows,
    slab_mappings,
)

MIB = 1 << 20
WIDE = Numbered(128, MIB // 4)  # a batch of four has 4 MiB


def slab_bytes():
    """In the files that this process and its workers have open. Only Linux lists those."""
    if sys.platform != "linux":
        return stats()["bytes_idle"] + stats()["bytes_in_use"]
    sizes = {}
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(path).startswith("/memfd:fastcollate"):
                        status = path.stat()
                        sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def drain(source):
    assert all(map(intact, source))


@frees_at_once
@pytest.mark.parametrize("method", [pytest.param("fork", marks=linux_only), UNFORKED])
def test_one_limit_covers_all_loaders_and_this_process(method):
    fastcollate.configure(memory_limit=24 * MIB)
    stack(rows(width=MIB // 2))
    sources = [loader(WIDE, persistent_workers=True, multiprocessing_context=method) for _ in "abc"]
    for _ in range(2):
        assert all(all(map(intact, batches)) for batches in zip(*sources, strict=True))
    assert eventually(lambda: stats()["bytes_idle"] <= 24 * MIB and slab_bytes() <= 25 * MIB, 2)


def test_limit_of_dead_workers_goes_to_the_next():
    fastcollate.configure(memory_limit=48 * MIB)
    counted = Counts()
    for _ in range(5):
        drain(loader(WIDE))
    assert counted.unkept == 0


@frees_at_once
def test_loader_that_takes_over_gets_the_memory_of_the_last():
    first, second = (loader(WIDE, persistent_workers=True) for _ in range(2))
    drain(first)
    assert slab_bytes() >= 8 * MIB
    batches = iter(second)
    assert intact(next(batches))
    assert eventually(lambda: slab_bytes() <= 21 * MIB, 2)  # its five batches, well before any ages


def test_loaders_that_take_turns_keep_their_slabs():
    counted = Counts()
    for batches in zip(loader(Numbered(1600)), loader(Numbered(1600)), strict=True):
        assert all(map(intact, batches))
    assert counted.allocated <= 24


@pytest.mark.slow
@modes("inline", "processes", "split")
def test_idle_loader_gives_everything_back(mode):
    source = DataLoader(WIDE, 4, persistent_workers=bool(mode), **mode)
    kept = next(iter(source))
    drain(source)
    assert stats()["bytes_idle"] > 0
    assert eventually(lambda: stats()["bytes_idle"] == 0 and slab_bytes() <= 5 * MIB, 10)
    assert intact(kept)
    drain(source)


def test_rare_huge_batch_does_not_leave_its_buffer():
    for step in range(300):
        stack(rows(count=400 if step == 100 else 4 + step % 20))
    assert stats()["bytes_idle"] < 2 * MIB


def test_batches_whose_sizes_span_several_octaves_reuse_their_buffers():
    lengths = np.exp(np.random.default_rng(0).normal(9.5, 0.6, (600, 8))).max(axis=1)
    counted = Counts()
    for length in lengths:
        batch = stack([torch.ones(()).expand(int(length))] * 8)
    assert batch.all()
    assert counted.reused > 0.95 * 600


def test_large_buffer_outlasts_small_calls_between_its_uses():
    counted = Counts()
    for _ in range(30):
        stack(rows(count=400))
        for _ in range(10):
            stack(rows())
    assert counted.allocated == 2


class Masked(Numbered):
    def __getitem__(self, index):
        return {"image": row(index, MIB // 4 + index), "mask": row(index, self.width)}


@pytest.mark.parametrize("width", [2048, 1 << 14])
@pytest.mark.parametrize("split", [False, True])
def test_kept_field_holds_at_most_twice_its_size(split, width):
    rules = Collate({"image": Pad(), "mask": Keep()})
    options = {"batch_size": 8, "split_batches": True, "collate_fn": rules} if split else {}
    source = DataLoader(Masked(32, width), **{"batch_size": None, "num_workers": 2} | options)
    masks = [item["mask"] for item in source]
    masks = [mask for batch in masks for mask in batch] if split else masks
    assert stats()["bytes_in_use"] <= 2 * sum(mask.nbytes for mask in masks)
    assert intact((torch.stack(masks), range(32)))


class ManyFields(Numbered):
    def __getitem__(self, index):
        return [row(1000 * index + field, 1 << 14) for field in range(400)]


def fields_intact(batch, index):
    return intact((torch.cat(batch), range(1000 * index, 1000 * index + 400)))


def test_wide_samples_share_files_and_are_recycled():
    counted = Counts()
    source = loader(ManyFields(12), batch_size=1, num_workers=1, persistent_workers=True)
    assert all(fields_intact(batch, index) for index, batch in enumerate(source))
    assert counted.unkept == 0
    assert counted.allocated <= 5 * 400
    assert slab_mappings() < 60


def resident_bytes_of_file(tensor):
    """Of the whole mapping that it lies in."""
    for region in psutil.Process().memory_maps(grouped=False):
        low, high = (int(bound, 16) for bound in region.addr.split("-"))
        if low <= tensor.data_ptr() < high:
            return region.rss
    raise LookupError


@linux_only
@pytest.mark.parametrize("persistent", [False, True])
@frees_at_once
def test_one_field_of_a_wide_sample_does_not_keep_its_neighbours(persistent):
    fastcollate.configure(memory_limit=0 if persistent else 1 << 30)
    source = loader(ManyFields(3), batch_size=1, num_workers=1, persistent_workers=persistent)
    kept = [batch[399] for batch in source][-1]
    assert eventually(lambda: stats() and resident_bytes_of_file(kept) <= 2 * kept.nbytes, 4)
    assert intact((kept, [2399]))


@linux_only
@pytest.mark.parametrize("limit", [0, 1 << 30])
def test_forked_child_keeps_the_fields_of_a_wide_sample(limit):
    fastcollate.configure(memory_limit=limit)
    held = list(loader(ManyFields(2), batch_size=1, num_workers=1))
    child = Forked(lambda: all(field[0, 0] == 1000 + at for at, field in enumerate(held[1])))
    held.clear()
    fastcollate.empty_cache()
    assert child.finish()


@linux_only
@pytest.mark.slow
def test_child_of_a_worker_keeps_its_fields_after_that_worker_has_ended():
    (wait, go), (verdict, tell) = os.pipe(), os.pipe()
    forever = []

    def collate_and_fork(samples):
        held = [stack([field]) for field in samples[0]]
        if os.fork() == 0:
            os.read(wait, 1)
            os.write(tell, bytes([all(field[0, 0] == at for at, field in enumerate(held))]))
            os._exit(0)
        forever.append(held)  # so that the worker ends without having let go
        return held[-1]

    (kept,) = loader(ManyFields(1), batch_size=1, num_workers=1, collate_fn=collate_and_fork)
    fastcollate.empty_cache()
    os.write(go, b"!")
    assert os.read(verdict, 1) == b"\1"
    assert kept[0, 0] == 399
    for end in (wait, go, verdict, tell):
        os.close(end)
