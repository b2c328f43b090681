import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import fastcollate
from fastcollate import Collate, _system, stack, stats
from support import FREE_THREADED, Counts, Forked, assert_same, linux_only, rows, run_python

LARGE = 1 << 18  # four such rows are mapped, and shared between threads
widths = pytest.mark.parametrize("width", [8192, LARGE])


def churn(width, times=4):
    for i in range(times):
        stack(rows(100 + i, width=width))


@widths
def test_dropped_batch_is_reused(reader, width):
    counted = Counts()
    assert len({stack(rows(i, width=width)).data_ptr() for i in range(5)}) == 1
    assert (counted.allocated, counted.reused) == (1, 4)


@widths
@pytest.mark.parametrize(
    ("hold", "restore"),
    [
        (lambda batch: batch[1:], lambda held: held),
        (lambda batch: batch.numpy()[1:], torch.from_numpy),
        (lambda batch: batch.detach().data[1:], lambda held: held),
        (lambda batch: torch.utils.dlpack.to_dlpack(batch[1:]), torch.from_dlpack),
        (
            lambda batch: batch.untyped_storage(),
            lambda held: torch.empty(0, dtype=torch.int32).set_(held).view(4, -1)[1:],
        ),
    ],
    ids=["view", "numpy", "data", "dlpack", "storage"],
)
def test_any_reference_keeps_the_buffer_from_reuse(reader, width, hold, restore):
    held = hold(stack(rows(width=width)))
    churn(width)
    assert_same(restore(held), torch.stack(rows(1, 3, width)))


def test_batch_saved_for_backward_is_not_reused():
    weight = torch.ones(4, LARGE, requires_grad=True)
    loss = (stack([torch.ones(LARGE)] * 4) * weight).sum()
    churn(LARGE)
    loss.backward()
    assert (weight.grad == 1).all()


def test_kept_labels_keep_no_buffer():
    counted = Counts()
    labels = [stack([(sample, i) for sample in rows()])[1] for i in range(20)]
    assert (counted.allocated, counted.bytes_in_use) == (1, 0)
    assert [label[0].item() for label in labels] == list(range(20))


def test_short_batch_reuses_a_buffer_but_a_much_shorter_one_does_not():
    stack(rows(count=32))
    counted = Counts()
    stack(rows(count=20))
    assert counted.allocated == 0
    stack(rows(count=4))
    assert counted.allocated == 1


def test_buffers_that_no_longer_fit_are_freed():
    stack(rows(width=LARGE))
    assert stats()["bytes_idle"] >= 16 * LARGE
    churn(8192, 130)
    assert stats()["bytes_idle"] == 16 * 8192


def test_surplus_buffers_are_freed():
    samples = rows()
    assert len([stack(samples) for _ in range(8)]) == stats()["buffers"]
    for _ in range(1100):
        stack(samples)
    assert stats()["buffers"] == 1


def test_growing_batches_leave_no_trail():
    for count in range(4, 60):
        stack(rows(count=count))
    assert stats()["buffers"] == 1


def test_at_the_limit_buffers_are_handed_out_but_not_kept():
    size = torch.stack(rows()).nbytes
    fastcollate.configure(memory_limit=2 * size)
    counted = Counts()
    held = [stack(rows(i)) for i in range(5)]
    assert (counted.unkept, counted.bytes_in_use) == (3, 5 * size)
    assert [batch[0, 0].item() for batch in held] == list(range(5))
    del held
    assert (counted.bytes_in_use, stats()["bytes_idle"]) == (0, 2 * size)


def test_lowering_the_limit_frees_idle_and_returning_buffers():
    held, _ = stack(rows()), stack(rows()).sum()
    fastcollate.configure(memory_limit=0)
    assert stats()["buffers"] == 1
    del held
    assert stats()["buffers"] == 0


def test_empty_cache_frees_only_idle_buffers():
    held = stack(rows(width=LARGE))
    churn(LARGE)
    fastcollate.empty_cache()
    assert (stats()["bytes_idle"], stats()["bytes_in_use"]) == (0, held.nbytes)
    assert_same(held, torch.stack(rows(width=LARGE)))


@linux_only
def test_steady_state_has_no_faults_and_flat_memory():
    import resource

    samples = [(sample, 1) for sample in rows(width=LARGE // 2)]

    def usage(batches):
        for _ in range(batches):
            batch = stack(samples)
        del batch
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        return faults, psutil.Process().memory_info().rss, stats()["allocated"]

    # The system may reclaim pages at any time, but a leak shows in every stage.
    faults, growth, allocated = np.diff([usage(2500) for _ in range(5)], axis=0).T
    assert not allocated.any()
    if "ASAN_OPTIONS" not in os.environ:  # which holds freed memory back
        assert faults.min() < 25 or FREE_THREADED  # whose allocator keeps giving pages back
        assert growth.min() < 100_000


def test_many_threads_at_once():
    def work(first):
        samples = rows(first, width=LARGE // 4)
        expected = torch.stack(samples).numpy()
        return all((Collate(threads=3)(samples).numpy() == expected).all() for _ in range(50))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(6)))


def test_inputs_are_released():
    samples = [{"x": sample} for sample in rows()]
    before = sys.getrefcount(samples[1]["x"]), sys.getrefcount(samples[0])
    stack(samples)
    assert (sys.getrefcount(samples[1]["x"]), sys.getrefcount(samples[0])) == before


@pytest.mark.skipif((_system.available_memory() or 0) < 8 << 30, reason="needs 8 GiB")
@pytest.mark.slow
def test_batch_over_4_gib():
    line = torch.arange(1 << 20, dtype=torch.int32)
    batch = stack([line.expand(520, -1), (-line).expand(520, -1)])
    assert batch.nbytes > 1 << 32
    assert torch.equal(batch[0, 0], line)
    assert torch.equal(batch[1, -1], -line)
    del batch
    batch = stack([line] * 1039 + [-line])
    assert torch.equal(batch[:, 7], torch.tensor([7] * 1039 + [-7]))


@linux_only
def test_forked_child_starts_its_own_threads_and_pool():
    samples = rows(width=LARGE)
    expected = torch.stack(samples).numpy()
    held, idle = Collate(threads=2)(samples), stack(samples).data_ptr()

    def in_child():
        mapped = f"\n{idle:x}-" in Path("/proc/self/maps").read_text()
        idle_bytes = stats()["bytes_idle"]
        batch = Collate(threads=2)(samples).numpy()
        right = (batch == expected).all() and (held.numpy() == expected).all()
        # Itself, a helper for the copy, and the thread that frees idle buffers.
        return right and not mapped and idle_bytes == 0 and psutil.Process().num_threads() == 3

    assert Forked(in_child).finish()


@linux_only
def test_buffer_that_was_idle_at_one_fork_is_inherited_at_the_next():
    churn(LARGE)
    assert Forked(lambda: True).finish()
    counted, batch = Counts(), stack(rows(width=LARGE))
    assert counted.reused == 1
    assert Forked(lambda: batch.numpy()[3, 0] == 3).finish()


@linux_only
def test_buffer_that_became_copy_on_write_is_not_kept():
    batch = stack(rows(width=LARGE))
    assert Forked(lambda: True).finish()
    del batch
    assert stats()["buffers"] == 0


@linux_only
def test_import_changes_nothing():
    printed = run_python("""
        import os, random, numpy, torch
        from multiprocessing.reduction import ForkingPickler
        from torch.utils.data._utils.collate import default_collate_fn_map
        def state():
            return (
                os.listdir("/proc/self/task"), os.listdir("/proc/self/fd"),
                torch.cuda.is_initialized(), dict(ForkingPickler._extra_reducers),
                dict(default_collate_fn_map), torch.get_rng_state().tolist(), random.getstate(),
                numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2],
            )
        before = state()
        import fastcollate
        print(state() == before)
    """)
    assert printed == "True"


@pytest.mark.slow
def test_exit_with_batches_alive_and_a_thread_still_copying():
    printed = run_python("""
        import threading, time, torch, fastcollate
        samples = [torch.ones(1 << 18)] * 4
        fastcollate.held = [fastcollate.stack(samples) for _ in range(3)]
        def forever():
            while True:
                fastcollate.held.append(fastcollate.stack(samples))
                time.sleep(0.001)
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.05)
        print("done")
    """)
    assert printed == "done"
