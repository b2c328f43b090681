"""``device=``, with torch's CUDA build: on a GPU, or on the stand-in in tests/cuda_runtime."""

import collections
import contextlib
import gc
import json
import threading
import time

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import fastcollate
from fastcollate import BatchDataset, Collate, DataLoader, RowDataset
from gpu import allow_slower_paths, arrived_intact, empty_caches, keep_stream_busy
from stand_in import LOADED, RuntimeCounts, registration_refused, stand_in_only
from support import (
    MODES,
    Numbered,
    intact,
    linux_only,
    loader,
    modes,
    row,
    run_python,
    slab_mappings,
)

pytestmark = pytest.mark.cuda

# The arguments with which a loader comes to use CUDA.
USES = {
    "pin_memory": {"pin_memory": True},
    "device": {"device": "cuda"},
    "both": {"pin_memory": True, "device": "cuda"},
    "Collate": {"collate_fn": Collate(pin_memory=True)},
}
uses = pytest.mark.parametrize("use", USES.values(), ids=list(USES))


@pytest.fixture(autouse=True)
def _nothing_stays_registered():
    empty_caches()
    runtime = RuntimeCounts() if LOADED else None
    yield
    empty_caches()
    assert runtime is None or runtime.registered_ranges <= 0


@contextlib.contextmanager
def graph_capture():
    """Raises if anything has invalidated the capture, or if the graph then replays wrongly."""
    source, destination = row(1).cuda(), row(0).cuda()
    # The outer context restores the stream, which `graph` does not after a failure.
    with torch.cuda.stream(torch.cuda.current_stream()):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            destination.copy_(source)
            yield
        graph.replay()
    assert torch.equal(destination.cpu(), row(1))


@modes()
@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_arrive_intact(mode, pin_memory):
    batches = []
    for batch in DataLoader(Numbered(160), 4, device="cuda", pin_memory=pin_memory, **mode):
        batches.append(batch)
        time.sleep(0.005)  # workers refill whatever has been let go
    assert all(map(arrived_intact, batches))
    assert torch.cat([labels.cpu() for _, labels in batches]).tolist() == list(range(160))


@modes()
def test_loops_stream_waits_for_the_copy(mode):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert sum(map(arrived_intact, DataLoader(Numbered(), 4, device="cuda", **mode))) == 24


@modes()
def test_batch_dropped_before_a_busy_stream_has_read_it(mode):
    clones = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in DataLoader(Numbered(), 4, device="cuda", **mode):
            keep_stream_busy()
            clones.append([field.clone() for field in batch])
        assert all(map(arrived_intact, clones))
        assert torch.cat([labels.cpu() for _, labels in clones]).tolist() == list(range(96))


@modes("inline", "threads", processes={"num_workers": 1})
@pytest.mark.filterwarnings("ignore:fastcollate. starting workers")
def test_reserved_memory_is_flat_over_epochs(mode):
    source, reserved = DataLoader(Numbered(8), 4, device="cuda", **mode), []
    for _ in range(40):
        assert all(map(arrived_intact, source))
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved) == reserved[1]


@stand_in_only
@modes()
def test_no_copy_is_from_pageable_memory(mode):
    runtime = RuntimeCounts()
    assert all(map(arrived_intact, DataLoader(Numbered(), 4, device="cuda", **mode)))
    assert runtime.copies_from_pageable == 0


@stand_in_only
@modes("processes", "split")
def test_each_slab_is_registered_once_and_copied_from_directly(mode):
    runtime = RuntimeCounts()
    source = DataLoader(Numbered(), 4, device="cuda", persistent_workers=True, **mode)
    for _ in range(4):
        assert all(map(arrived_intact, source))
    assert runtime.copies_from_registered == 4 * 24
    assert runtime.registrations <= 14
    del source
    fastcollate.empty_cache()
    assert slab_mappings() == 0


@stand_in_only
@allow_slower_paths
def test_slabs_that_a_worker_has_freed_are_unregistered():
    fastcollate.configure(memory_limit=4 << 20)
    runtime = RuntimeCounts()
    samples = [(row(i, 20_000 + 1000 * i), i) for i in range(300)]
    for batch in DataLoader(samples, 1, num_workers=1, device="cuda"):
        assert arrived_intact(batch)
        assert runtime.registered_ranges <= 24
    assert runtime.registrations > 24


@stand_in_only
@modes("processes", "split")
def test_refused_registration_falls_back_to_a_pinned_copy(mode):
    runtime = RuntimeCounts()
    with registration_refused():
        for batch in DataLoader(Numbered(), 4, device="cuda", **mode):
            torch.ones(3, device="cuda")  # a launch raises any error that was left behind
            assert arrived_intact(batch)
    assert runtime.registrations == 1
    assert runtime.copies_from_pinned == 2 * 24


@stand_in_only
def test_copies_run_one_batch_ahead():
    runtime = RuntimeCounts()
    started = [runtime.copies_from_pinned for _ in DataLoader(Numbered(12), 4, device="cuda")]
    assert started == [4, 6, 6]


class Faulty(Numbered):
    def __getitem__(self, index):
        if index == 9:
            raise OSError("bad file")
        return super().__getitem__(index)


@modes()
def test_error_waits_for_its_turn(mode):
    batches = iter(DataLoader(Faulty(20), 4, device="cuda", **mode))
    assert arrived_intact(next(batches))
    assert arrived_intact(next(batches))
    with pytest.raises(OSError, match="bad file"):
        next(batches)
    assert [labels.cpu()[0] for _, labels in batches] == [12, 16]


def test_persistent_epoch_does_not_begin_with_the_batch_read_ahead():
    source = DataLoader(Numbered(), 4, device="cuda", persistent_workers=True, num_workers=2)
    assert [next(iter(source))[1].cpu()[0] for _ in range(3)] == [0, 0, 0]


@pytest.mark.parametrize("where", ["another thread", "graph capture"])
def test_iterator_dropped_where_cuda_must_not_be_called(where):
    runtime = RuntimeCounts() if LOADED else None
    held = [iter(DataLoader(Numbered(), 4, device="cuda", **MODES["split"]))]
    batch = next(held[0])
    if where == "graph capture":
        with graph_capture():
            held.clear()
    else:
        (thread := threading.Thread(target=held.clear)).start()
        thread.join()
    assert all(map(intact, DataLoader(Numbered(), 4, True, **MODES["split"])))
    assert arrived_intact(batch)
    list(DataLoader(Numbered(4), 4, device="cuda"))  # which cleans up
    assert runtime is None or runtime.calls_off_main_thread == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_views_of_a_batch_keep_their_values_and_format(workers):
    def views(samples):
        data, _ = fastcollate.stack(samples)
        return (
            data[1:, 5::3],
            data.view(4, 2, 64, 64).permute(0, 3, 1, 2),
            torch.arange(3).expand(4, 3),
        )

    expected = views([Numbered()[i] for i in range(4)])
    (batch,) = DataLoader(Numbered(4), 4, collate_fn=views, num_workers=workers, device="cuda")
    assert all(map(torch.equal, [field.cpu() for field in batch], expected))
    assert batch[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_what_is_moved(device):
    class Graph:
        def to(self, device):
            return device.type

    Pair = collections.namedtuple("Pair", "x name")
    batch = {
        "pair": Pair(torch.ones(1), "a"),
        "more": (collections.UserDict(x=torch.ones(1)), collections.deque([torch.ones(1)])),
        "graph": Graph(),
        "packed": pack_sequence([torch.ones(2)]),
    }
    (moved,) = DataLoader([0], collate_fn=lambda _: batch, device=device)
    tensors = moved["pair"].x, moved["more"][0]["x"], moved["more"][1][0], moved["packed"].data
    assert {tensor.device.type for tensor in tensors} == {device}
    assert (moved["pair"].name, moved["graph"]) == ("a", device)
    assert moved["packed"].batch_sizes.is_cpu
    assert batch["pair"].x.is_cpu


@pytest.fixture(scope="module")
def stays_on_device_1():
    """By case and mode. Each runs in a child of an interpreter that has yet to use CUDA."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    printed = run_python("""
        import json, traceback
        import torch
        from fastcollate import DataLoader
        from support import MODES, Forked, Numbered, intact

        CASES = {
            "device": (False, {"device": "cuda:1"}),
            "device and pin_memory": (False, {"device": "cuda:1", "pin_memory": True}),
            "set_device and device": (True, {"device": "cuda"}),
            "set_device and pin_memory": (True, {"pin_memory": True}),
        }

        def epoch(sets_device, options):
            try:
                if sets_device:
                    torch.cuda.set_device(1)
                for batch in DataLoader(Numbered(16), 4, **options):
                    assert intact([field.cpu() for field in batch])
                    assert "device" not in options or batch[0].device.index == 1
            except Exception:
                traceback.print_exc()
                raise
            return not torch._C._cuda_hasPrimaryContext(0)

        results = {case: {} for case in CASES}
        for case, (sets_device, options) in CASES.items():
            for name, mode in MODES.items():
                results[case][name] = Forked(lambda: epoch(sets_device, options | mode)).finish()
        print(json.dumps(results))
    """)
    return json.loads(printed)


@linux_only
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "case",
    ["device", "device and pin_memory", "set_device and device", "set_device and pin_memory"],
)
def test_second_device_makes_no_context_on_the_first(stays_on_device_1, case, mode):
    assert stays_on_device_1[case][mode]


class Collecting(Numbered):
    def __getitem__(self, index):
        gc.collect()
        return super().__getitem__(index)


@pytest.fixture
def _no_automatic_collections():
    gc.disable()
    yield
    gc.enable()
    gc.collect()
    list(DataLoader(Numbered(4), 4, device="cuda"))  # which cleans up after dropped iterators


@linux_only
@pytest.mark.usefixtures("_no_automatic_collections")
@pytest.mark.parametrize("garbage", ["batch", "iterator", "iterator with workers"])
@pytest.mark.parametrize("workers", ["torch", "processes", "split"])
def test_forked_worker_may_collect_what_the_device_loader_left(workers, garbage):
    count = int(garbage == "iterator with workers")
    batches = iter(DataLoader(Numbered(), 4, device="cuda", num_workers=count))
    cycle = [next(batches)]
    if garbage == "batch":
        list(batches)
    else:
        cycle[0] = batches
    cycle.append(cycle)
    del batches, cycle

    dataset = Collecting(4)
    source = loader(dataset) if workers == "torch" else DataLoader(dataset, 4, **MODES[workers])
    assert [intact(batch) for batch in source] == [True]


class SlowFirstRow(Numbered):
    """So that the first row to be ready is not that of the thread which asked for the batch."""

    def __getitem__(self, index):
        time.sleep(0.001 if index % 4 else 0.01)
        return super().__getitem__(index)


class WrittenRows(RowDataset):
    def __init__(self):
        super().__init__((row(0), 0))

    def __len__(self):
        return 32

    def fill(self, index, destination):
        destination[0].copy_(SlowFirstRow()[index][0])
        destination[1][...] = index


DATASETS = {
    "plain": lambda: Numbered(32),
    "row-threads": lambda: BatchDataset(SlowFirstRow(32), threads=3),
    "row-threads-writing": lambda: BatchDataset(WrittenRows(), threads=3),
}


@stand_in_only
@uses
@modes("inline", "threads", "split-threads")
@pytest.mark.parametrize("make_dataset", DATASETS.values(), ids=list(DATASETS))
def test_worker_threads_make_no_cuda_call(mode, use, make_dataset):
    runtime = RuntimeCounts()
    for batch in DataLoader(make_dataset(), 4, **mode, **use):
        assert batch[0].is_cuda or batch[0].is_pinned()
        assert intact([field.cpu() for field in batch])
    assert runtime.calls_off_main_thread == 0


@stand_in_only
@modes("processes", "split")
@pytest.mark.parametrize("pin_memory", [False, True])
def test_only_the_loops_thread_transfers_from_worker_processes(mode, pin_memory):
    runtime = RuntimeCounts()
    source = DataLoader(Numbered(), 4, device="cuda", pin_memory=pin_memory, **mode)
    assert all(map(arrived_intact, source))
    assert runtime.calls_off_main_thread == 0


class Gated(Numbered):
    """Every batch after the second waits for the gate to open."""

    def __init__(self):
        super().__init__(24)
        self.gate, self.third_batch_loaded = threading.Event(), threading.Event()

    def __getitem__(self, index):
        if index >= 8:
            assert self.gate.wait(30)
        if index == 11:
            self.third_batch_loaded.set()
        return super().__getitem__(index)


@uses
@modes("threads", "split-threads")
def test_graph_capture_survives_while_threads_load(mode, use):
    dataset = Gated()
    batches = iter(DataLoader(dataset, 4, prefetch_factor=2, **mode, **use))
    taken = [next(batches) for _ in range(1 if "device" in use else 2)]  # `device` reads one ahead
    pinned = row(0).pin_memory()
    pinned.to("cuda", non_blocking=True)
    with graph_capture():
        del pinned  # which leaves an event for torch to query when a thread next pins
        dataset.gate.set()
        assert dataset.third_batch_loaded.wait(30)
        time.sleep(0.1)  # for it to be collated
    taken += batches
    assert [intact([field.cpu() for field in batch]) for batch in taken] == [True] * 6
