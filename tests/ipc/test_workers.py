"""The stock DataLoader, in the loops that people write."""

import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import fastcollate
from fastcollate import _core, stack
from fastcollate._memory import placement
from support import (
    UNFORKED,
    Counts,
    Numbered,
    NumberedStream,
    descriptors,
    eventually,
    intact,
    linux_only,
    loader,
    python_command,
    run_python,
    slab_mappings,
)


def assert_whole_epoch(batches, length=96):
    labels = []
    for batch in batches:
        assert intact(batch)
        labels += batch[1].tolist()
    assert sorted(labels) == list(range(length))


def use_file_system(_):
    torch.multiprocessing.set_sharing_strategy("file_system")


# Torch has a second strategy only on Linux.
each_strategy = pytest.mark.parametrize(
    "start", [None, use_file_system] if sys.platform == "linux" else [None]
)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [Numbered(), NumberedStream()], ids=["map", "iterable"])
@each_strategy
@pytest.mark.parametrize("method", [pytest.param("fork", marks=linux_only), UNFORKED])
def test_batches_are_right_and_slabs_are_recycled(method, start, dataset, persistent):
    batches = loader(
        dataset, multiprocessing_context=method, worker_init_fn=start, persistent_workers=persistent
    )
    counted = Counts()
    for _ in range(2):
        assert_whole_epoch(batches)
    assert counted.reused + counted.allocated == 48
    assert counted.allocated <= (12 if persistent else 24)


@each_strategy
@pytest.mark.slow
def test_spawned_workers(start):
    counted = Counts()
    assert_whole_epoch(loader(multiprocessing_context="spawn", worker_init_fn=start))
    assert counted.reused >= 12


@pytest.mark.parametrize("persistent", [False, True])
def test_held_batches_survive_later_epochs_and_their_workers(persistent):
    batches = loader(shuffle=True, persistent_workers=persistent)
    held = list(batches)
    views = [(data.numpy()[1:], labels[1:]) for data, labels in batches]
    assert_whole_epoch(batches)
    del batches
    fastcollate.empty_cache()
    assert_whole_epoch(held)
    assert all(map(intact, views))


def test_accumulating_and_reading_ahead():
    window = []
    for batch in loader(Numbered(400)):
        window = [*window[-4:], batch]
        assert all(map(intact, window))


def test_kept_labels_keep_no_buffer_and_no_descriptor():
    list(loader())
    gc.collect()
    before = descriptors()
    labels = [batch[1] for batch in loader(Numbered(400))]
    assert torch.cat(labels).tolist() == list(range(400))
    assert slab_mappings() == 0
    assert eventually(lambda: descriptors() <= before)


@pytest.mark.parametrize("persistent", [False, True])
def test_breaking_out_leaks_nothing(persistent):
    batches = loader(persistent_workers=persistent)
    for _ in range(10):
        assert all(map(intact, itertools.islice(batches, 3)))
    assert_whole_epoch(batches)
    assert slab_mappings() <= (12 if persistent else 0)


def test_validation_inside_the_training_loop():
    validation = loader(Numbered(32))
    for step, batch in enumerate(loader()):
        if step % 8 == 4:
            assert_whole_epoch(validation, 32)
        assert intact(batch)


def slice_and_scale(samples):
    data, labels = stack(samples)
    return (
        (data[1:, :100], labels[1:]),
        data.T,
        data * 2,
        torch.from_numpy(data.numpy()[2:]),
        labels,
    )


def test_wrapped_in_the_users_collate_function():
    for part, transposed, doubled, through_numpy, labels in list(
        loader(collate_fn=slice_and_scale)
    ):
        assert intact(part)
        assert intact((transposed.T, labels))
        assert intact((doubled // 2, labels))
        assert intact((through_numpy, labels[2:]))
        assert part[0].untyped_storage().data_ptr() == transposed.data_ptr()


def test_error_in_one_batch_leaves_the_others_right():
    samples = [Numbered()[i] for i in range(24)]
    samples[9] = (samples[9][0], None)
    batches = iter(loader(samples))
    assert all(intact(next(batches)) for _ in range(2))
    with pytest.raises(fastcollate.CollateError, match=r"sample 1, field \[1\]"):
        next(batches)
    assert [intact(batch) for batch in batches] == [True] * 3


def test_beyond_the_limit_slabs_are_used_once():
    fastcollate.configure(memory_limit=0)
    counted = Counts()
    batches = loader(persistent_workers=True)
    assert_whole_epoch(batches)
    assert (counted.unkept, slab_mappings()) == (24, 0)
    if sys.platform == "linux":
        assert all(slab_mappings(worker.pid) <= 4 for worker in multiprocessing.active_children())


@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_steady_state_is_flat(count):
    """Counts buffers and descriptors, since a timing would mean nothing under an emulator."""
    batches = loader(Numbered(4 * count), persistent_workers=True)
    assert all(map(intact, batches))
    counted, before, mapped = Counts(), descriptors(), _core.mapping_stats()["mapped"]
    assert all(map(intact, batches))
    # Each batch has taken one buffer, which was read where the worker wrote it.
    assert counted.reused + counted.allocated == count
    assert _core.mapping_stats()["mapped"] - mapped <= counted.allocated <= 4
    # On a busy Windows machine an event may appear once, and another handle for a moment.
    assert abs(descriptors() - before) <= (2 if sys.platform == "win32" else 0)
    assert slab_mappings() <= 12


@linux_only
def test_without_slabs_torchs_shared_memory_is_used(monkeypatch):
    monkeypatch.setattr(placement, "can_use_slabs", lambda: False)
    held = list(loader(multiprocessing_context="fork"))
    assert_whole_epoch(held)
    assert fastcollate.stats()["fallbacks"] == {"torch's shared memory": 24}
    assert all(data.is_shared() for data, _ in held)
    assert slab_mappings() == 0


@linux_only
def test_batches_take_no_room_in_dev_shm():
    maps = Path("/proc/self/maps")
    before = maps.read_text().count("/dev/shm/torch_")
    held = list(loader())
    assert maps.read_text().count("/dev/shm/torch_") <= before
    assert slab_mappings() == len(held)


@linux_only
@pytest.mark.slow
def test_more_batches_and_fields_than_descriptors():
    printed = run_python("""
        import resource
        from support import Numbered, intact, loader
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        print(all(map(intact, list(loader(Numbered(1200))))))
        wide = [[Numbered()[i]] * 150 for i in range(12)]
        print(all(intact(field) for batch in loader(wide) for field in batch))
    """)
    assert printed.split() == ["True", "True"]


@pytest.mark.slow
def test_killed_worker_gives_an_error_and_leaves_its_batches():
    printed = run_python("""
        import multiprocessing, signal
        from support import Numbered, intact, loader
        source = loader(Numbered(4000), timeout=0)  # torch then looks at its workers every 5 s
        batches = iter(source)
        held = [next(batches) for _ in range(4)]
        if hasattr(signal, "SIGCHLD"):  # torch's handler raises anywhere
            handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        (victim := multiprocessing.active_children()[0]).kill()
        victim.join()
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, handler)
        try:
            assert all(map(intact, batches))
        except RuntimeError as error:
            print("worker" in str(error))
        del batches
        print(all(map(intact, held)), sum(map(intact, source)))
    """)
    assert printed.split() == ["True", "True", "1000"]


@pytest.mark.parametrize("how", [pytest.param("ctrl-c", marks=linux_only), "kill"])
@pytest.mark.slow
def test_nothing_outlives_an_interrupted_consumer(how):
    command = python_command("""
        from support import Numbered, loader
        for step, batch in enumerate(loader(Numbered(10**8))):
            if step == 10:
                print(flush=True)
    """)
    files = set(Path("/dev/shm").glob("*"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as consumer:
        consumer.stdout.readline()
        workers = psutil.Process(consumer.pid).children(recursive=True)
        consumer.kill() if how == "kill" else os.killpg(consumer.pid, signal.SIGINT)
        consumer.wait(30)

    def gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(workers) >= 2
    assert eventually(lambda: all(map(gone, workers)), 40)
    assert set(Path("/dev/shm").glob("*")) <= files
