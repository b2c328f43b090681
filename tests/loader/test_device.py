"""The transfer protocol, on a simulated device. test_cuda.py has the real thing."""

import collections
import threading
import time

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import fastcollate
from fastcollate import DataLoader
from fastcollate._loader import device as transfer
from fastcollate._memory import cuda
from simulated_device import SimulatedDevice
from support import MODES, Numbered, intact, linux_only, modes, row, slab_mappings


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(cuda, "backend", simulated := SimulatedDevice())
    yield simulated
    assert not simulated.ranges
    assert all(copy.done for copy in simulated.copies)


def epoch_with_late_copies(source):
    batches = []
    for batch in source:
        batches.append(batch)
        time.sleep(0.005)  # workers refill whatever has been let go
    return batches


@modes()
@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_arrive_intact(device, mode, pin_memory):
    source = DataLoader(Numbered(160), 4, device="cuda", pin_memory=pin_memory, **mode)
    batches = [device.use(batch) for batch in epoch_with_late_copies(source)]
    assert all(map(intact, batches))
    assert torch.cat([labels for _, labels in batches]).tolist() == list(range(160))
    assert device.callers == {threading.get_ident()}


@linux_only
@modes("processes", "split")
def test_the_simulation_notices_an_early_release(device, mode, monkeypatch):
    start = transfer._Copier.start

    def start_and_let_go(copier, batch):
        copied = start(copier, batch)
        copier._in_flight[-1][1].clear()
        time.sleep(0.005)
        return copied

    monkeypatch.setattr(transfer._Copier, "start", start_and_let_go)
    monkeypatch.setattr(transfer, "_MOST_IN_FLIGHT", 8)
    source = DataLoader(Numbered(160), 4, device="cuda", **mode)
    assert not all(intact(device.use(batch)) for batch in epoch_with_late_copies(source))


@linux_only
@modes("processes", "split")
def test_each_slab_is_registered_once_and_copied_from_directly(device, mode):
    source = DataLoader(Numbered(), 4, device="cuda", persistent_workers=True, **mode)
    for _ in range(4):
        assert all(intact(device.use(batch)) for batch in source)
    assert sum(copy.registered for copy in device.copies) == 4 * 24
    assert device.registrations <= 14
    del source
    fastcollate.empty_cache()
    assert slab_mappings() == 0


@linux_only
def test_slabs_that_a_worker_has_freed_are_unregistered(device):
    fastcollate.configure(memory_limit=4 << 20)
    samples = [(row(i, 20_000 + 1000 * i), i) for i in range(300)]
    for batch in DataLoader(samples, 1, num_workers=1, device="cuda"):
        assert intact(device.use(batch))
        assert len(device.ranges) <= 24
    assert device.registrations > 24


@linux_only
def test_refused_registration_falls_back_to_a_pinned_copy(device):
    device.refuses = True
    source = DataLoader(Numbered(), 4, num_workers=2, device="cuda")
    assert all(intact(device.use(batch)) for batch in source)
    assert device.registrations == 1


def test_copies_run_one_batch_ahead(device):
    batches = iter(DataLoader(Numbered(12), 4, device="cuda"))
    assert [(next(batches), len(device.copies))[1] for _ in range(3)] == [4, 6, 6]


class Faulty(Numbered):
    def __getitem__(self, index):
        if index == 9:
            raise OSError("bad file")
        return super().__getitem__(index)


@modes()
def test_error_waits_for_its_turn(device, mode):
    batches = iter(DataLoader(Faulty(20), 4, device="cuda", **mode))
    assert intact(device.use(next(batches)))
    assert intact(device.use(next(batches)))
    with pytest.raises(OSError, match="bad file"):
        next(batches)
    assert [device.use(batch)[1][0] for batch in batches] == [12, 16]


def test_persistent_epoch_does_not_begin_with_the_batch_read_ahead(device):
    source = DataLoader(Numbered(), 4, device="cuda", persistent_workers=True, num_workers=2)
    assert [device.use(next(iter(source)))[1][0] for _ in range(3)] == [0, 0, 0]


@pytest.mark.parametrize("where", ["another thread", "graph capture"])
def test_iterator_dropped_where_cuda_must_not_be_called(device, where):
    held = [iter(DataLoader(Numbered(), 4, device="cuda", **MODES["split"]))]
    batch = next(held[0])
    if where == "graph capture":
        device.is_capturing = True
        held.clear()
        device.is_capturing = False
    else:
        (thread := threading.Thread(target=held.clear)).start()
        thread.join()
    assert all(map(intact, DataLoader(Numbered(), 4, True, **MODES["split"])))
    assert intact(device.use(batch))
    list(DataLoader(Numbered(4), 4, device="cuda"))  # which cleans up
    assert device.callers == {threading.get_ident()}


def test_views_of_a_batch_keep_their_values_and_format(device):
    def views(samples):
        data, _ = fastcollate.stack(samples)
        return (
            data[1:, 5::3],
            data.view(4, 2, 64, 64).permute(0, 3, 1, 2),
            torch.arange(3).expand(4, 3),
        )

    expected = views([Numbered()[i] for i in range(4)])
    for workers in (0, 1):
        (batch,) = DataLoader(Numbered(4), 4, collate_fn=views, num_workers=workers, device="cuda")
        assert all(map(torch.equal, device.use(batch), expected))
        assert batch[1].is_contiguous(memory_format=torch.channels_last)


def test_what_is_moved():
    class Graph:
        def to(self, device):
            return device

    Pair = collections.namedtuple("Pair", "x name")
    batch = {
        "pair": Pair(torch.ones(1), "a"),
        "more": (collections.UserDict(x=torch.ones(1)), collections.deque([torch.ones(1)])),
        "graph": Graph(),
        "packed": pack_sequence([torch.ones(2)]),
    }
    moved = transfer.map_movable(batch, lambda value: value.to("meta"))
    assert (moved["pair"].x.is_meta, moved["pair"].name, moved["graph"]) == (True, "a", "meta")
    assert moved["more"][0]["x"].is_meta
    assert moved["more"][1][0].is_meta
    assert moved["packed"].data.is_meta
    assert moved["packed"].batch_sizes.is_cpu
    assert batch["pair"].x.is_cpu
