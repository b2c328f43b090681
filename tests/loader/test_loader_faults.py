import functools
import gc
import itertools
import multiprocessing
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch.utils.data.datapipes.map import SequenceWrapper

import fastcollate
from fastcollate import CollateError, DataLoader
from fastcollate._compat.worker_pool import WORKER_LOST
from fastcollate._loader.workers import launcher
from fastcollate._loader.workers.results import Results
from support import (
    FREE_THREADED,
    MODES,
    Forked,
    Numbered,
    descriptors,
    eventually,
    helpers,
    intact,
    linux_only,
    modes,
    run_python,
    slab_mappings,
)

CHUNKS = MODES["processes"] | {"batch_size": None}
with_processes = modes("processes", "split", chunks=CHUNKS)
with_workers = modes("processes", "threads", "split", "split-threads", chunks=CHUNKS)
persistence = pytest.mark.parametrize("persistent", [False, True])


class Faulty(Numbered):
    """Goes wrong at sample 42, while it is armed."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.armed = fault, torch.ones(()).share_memory_()

    def __getitem__(self, index):
        if index == 42 and self.armed:
            if self.fault == "raise":
                raise LookupError("no such file")
            if self.fault == "die":
                psutil.Process().kill()
            if self.fault == "exit":
                os._exit(0)
            if self.fault == "unpicklable":
                return threading.Lock()
            while self.armed:
                time.sleep(0.01)
        return super().__getitem__(index)


def make(dataset, mode, **options):
    return DataLoader(dataset, **{"batch_size": 8} | mode | options)


def check_epoch(source):
    batches = list(source)
    assert all(map(intact, batches))
    assert torch.cat([torch.as_tensor(y).view(-1) for _, y in batches]).tolist() == [*range(96)]


def drain(source):
    for batch in source:
        assert intact(batch)


@pytest.fixture(autouse=True, scope="module")
def _first_use():
    list(DataLoader([1], num_workers=1))  # multiprocessing keeps a descriptor from its first use


@pytest.fixture(autouse=True)
def _nothing_is_left():
    """Without the garbage collector's help."""
    before, had = helpers(), descriptors()
    gc.disable()
    yield
    if FREE_THREADED:
        gc.collect()
    try:
        assert eventually(lambda: helpers() <= before)
    finally:
        gc.enable()
    gc.collect()
    fastcollate.empty_cache()
    assert fastcollate.stats()["buffers"] == slab_mappings() == 0
    # This can fail under Wine, where the main process keeps two handles for each of a dataset's
    # shared tensors. Torch frees such a tensor only once every worker has released it, and our
    # workers exit without finalising the dataset. Torch's own do so only when they are killed.
    assert eventually(lambda: descriptors() <= had + 4)  # and up to four for other start methods


@with_workers
@persistence
def test_error_takes_its_batchs_place(mode, persistent):
    source = make(dataset := Faulty("raise"), mode, persistent_workers=persistent)
    batches, size = iter(source), source.batch_size or 1
    assert all(intact(next(batches)) for _ in range(42 // size))
    with pytest.raises(LookupError, match="no such file"):
        next(batches)
    assert sum(map(intact, batches)) == 96 // size - 42 // size - 1
    dataset.armed.zero_()
    check_epoch(source)


@with_workers
def test_loop_that_ends_on_an_error_stops_its_workers(mode):
    with pytest.raises(LookupError):
        drain(make(Faulty("raise"), mode))


KILLED = "exit code" if sys.platform == "win32" else r"killed by signal: Killed.* \(SIGKILL\)"


@with_processes
@persistence
@pytest.mark.parametrize(
    ("fault", "cause"), [("die", KILLED), ("exit", "with exit code 0")], ids=["die", "exit"]
)
def test_dead_worker_is_an_error_that_names_the_cause(mode, persistent, fault, cause):
    source = make(dataset := Faulty(fault), mode, persistent_workers=persistent)
    with pytest.raises(CollateError, match=cause):
        drain(source)
    dataset.armed.zero_()
    check_epoch(source)


def kill_unnoticed(worker, name="SIGKILL"):
    """Leaves the exit code uncollected, and has torch's signal handler look for it."""
    os.kill(worker.pid, signal.Signals[name])
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)


@linux_only
@with_processes
def test_workers_that_died_between_epochs_give_one_error_and_are_replaced(mode):
    source = make(Numbered(), mode, persistent_workers=True)
    check_epoch(source)
    for worker in source._iterator._workers:
        kill_unnoticed(worker)
    with pytest.raises(CollateError, match=KILLED):
        iter(source)
    check_epoch(source)


@linux_only
def test_worker_that_ctrl_c_ended_between_epochs_is_replaced_without_an_error():
    source = make(Numbered(), MODES["processes"], persistent_workers=True)
    check_epoch(source)
    kill_unnoticed(source._iterator._workers[0], "SIGINT")
    check_epoch(source)


@linux_only
@pytest.mark.parametrize("taken", [1, 12], ids=["first step", "last step"])
@pytest.mark.parametrize("kind", ["dataset", "DataPipe"])
def test_death_during_a_step_is_raised_once_and_by_the_loader(kind, taken):
    dataset = Numbered() if kind == "dataset" else SequenceWrapper(Numbered())
    batches = iter(make(dataset, MODES["processes"], persistent_workers=True))
    assert all(intact(next(batches)) for _ in range(taken))
    for worker in batches._workers:
        kill_unnoticed(worker)
    with pytest.raises(CollateError, match=KILLED):
        drain(batches)
    signal.raise_signal(signal.SIGCHLD)


def die_slowly(_):
    """Loses its pipe well before it has an exit code, as a process on a busy machine does."""
    launcher._results._writer.close()
    time.sleep(1.2)
    os._exit(7)


def test_exit_code_is_awaited_after_the_pipe_has_ended():
    with pytest.raises(CollateError, match="with exit code 7"):
        list(DataLoader([0], num_workers=1, collate_fn=die_slowly))


def lose_sender(pid):
    threading.Timer(0.1, psutil.Process(pid).kill).start()
    raise ConnectionResetError


class InDyingWorkersMemory:
    def __init__(self, _):
        self.pid = os.getpid()

    def __reduce__(self):
        return lose_sender, (self.pid,)


def test_batch_that_is_lost_with_its_worker_names_the_death():
    with pytest.raises(CollateError, match=KILLED):
        list(DataLoader([0], num_workers=1, collate_fn=InDyingWorkersMemory))


@linux_only
def test_death_that_torch_notices_first_names_the_signal(monkeypatch):
    def nothing_comes(self, timeout):
        raise queue.Empty

    batches = iter(make(Numbered(), MODES["processes"]))
    monkeypatch.setattr(Results, "get", nothing_comes)
    kill_unnoticed(batches._workers[1])
    with pytest.raises(CollateError, match=KILLED):
        next(batches)


@linux_only
def test_death_is_a_message_so_that_a_pin_thread_passes_it_on():
    batches = iter(DataLoader([], num_workers=1))
    (worker,) = batches._workers
    kill_unnoticed(worker)
    key, words = batches._processes.launcher.results.get(timeout=30)
    assert key is WORKER_LOST
    assert re.search(f"pid {worker.pid}.*{KILLED}", words)


def long_text_after_forking(_):
    if os.fork() == 0:
        time.sleep(600)
        os._exit(0)
    return "x" * (1 << 20)


@linux_only
@pytest.mark.parametrize("has_child", [False, True])
def test_worker_killed_in_the_middle_of_a_message_does_not_hang_another_thread(has_child):
    collate = long_text_after_forking if has_child else None
    batches = iter(DataLoader(["x" * (1 << 20)], num_workers=1, collate_fn=collate))
    assert batches._processes.launcher.results._queues[0]._reader.poll(30)
    children, errors = psutil.Process(batches._workers[0].pid).children(), []

    def consume():
        try:
            list(batches)
        except RuntimeError as error:
            errors.append(str(error))

    try:
        kill_unnoticed(batches._workers[0])
        (thread := threading.Thread(target=consume, daemon=True)).start()
        thread.join(30)
        assert len(errors) == 1
    finally:
        for child in children:
            child.kill()
    assert re.search(KILLED, errors[0])


@with_workers
@persistence
@pytest.mark.slow
def test_timeout(mode, persistent):
    source = make(dataset := Faulty("stall"), mode, persistent_workers=persistent, timeout=0.7)
    batches = iter(source)
    with pytest.raises(RuntimeError, match="timed out"):
        drain(batches)
    with pytest.raises(CollateError, match="epoch has failed"):
        next(batches)
    dataset.armed.zero_()
    source.timeout = 60
    check_epoch(source)


@with_processes
def test_result_that_cannot_be_pickled_is_an_error(mode):
    with pytest.raises(TypeError, match="pickle"):
        list(make(Faulty("unpicklable"), mode, collate_fn=lambda samples: samples))


@with_workers
def test_failing_worker_init_fn(mode):
    with pytest.raises(ZeroDivisionError):
        list(make(Numbered(), mode, worker_init_fn=lambda worker: 1 / 0))


@with_workers
@pytest.mark.parametrize("good", [0, 9])
def test_failing_sampler(mode, good):
    class Sampler:
        def __iter__(self):
            yield from range(8 * good)
            raise OSError("index lost")

    with pytest.raises(OSError, match="index lost"):
        drain(make(Numbered(), mode, sampler=Sampler()))


@with_processes
def test_garbage_collector_stops_workers_in_order(mode):
    cycle = [iter(make(Numbered(), mode))]
    cycle.append(cycle)
    workers = list(cycle[0]._workers)
    next(cycle[0])
    del cycle
    terminated = []
    for worker in workers:
        worker.terminate = functools.partial(terminated.append, worker.pid)
    gc.collect()
    assert not terminated


class Owner(Faulty):
    """Holds its loader, as a LightningModule does. It can play any part in that loader."""

    def collate(self, samples):
        if self.armed and 42 in [label for _, label in samples]:
            raise LookupError("no such file")
        return fastcollate.stack(samples)

    def start_worker(self, worker):
        pass

    def make_loader(self, part, mode):
        dataset = self if part == "dataset" else Faulty("raise")
        dataset.armed = self.armed
        parts = {"collate_fn": self.collate, "worker_init_fn": self.start_worker}
        options = {name: method for name, method in parts.items() if name == part}
        self.loader = make(dataset, mode, persistent_workers=True, **options)


@modes("threads", "split-threads", "processes")
@pytest.mark.parametrize("part", ["dataset", "collate_fn", "worker_init_fn"])
@pytest.mark.parametrize("ending", ["whole epoch", "break", "error", "break before an error"])
def test_persistent_workers_end_when_a_loader_in_a_cycle_is_garbage(mode, part, ending):
    before, owner = helpers(), Owner("raise")
    owner.armed.fill_("error" in ending)
    owner.make_loader(part, mode)
    if ending == "whole epoch":
        check_epoch(owner.loader)
        gc.collect()  # which must not end the workers of a loader that is in use
        workers = helpers()
        check_epoch(owner.loader)
        assert helpers() >= workers > before
    elif ending == "error":
        with pytest.raises(LookupError):
            drain(owner.loader)
    else:
        assert all(map(intact, itertools.islice(owner.loader, 5)))  # the sixth batch may fail
    gone = weakref.ref(owner)
    del owner

    def collected():
        gc.collect()
        return gone() is None and helpers() <= before

    assert eventually(collected)


@with_workers
@pytest.mark.parametrize("taken", [0, 1, 4])
def test_break_leaves_nothing(mode, taken):
    before = helpers()
    batches = iter(make(Numbered(), mode))
    assert all(intact(next(batches)) for _ in range(taken))
    del batches
    assert helpers() <= before
    assert fastcollate.stats()["bytes_in_use"] == 0


def test_tasks_that_fill_a_dead_workers_pipe_leave_no_thread():
    indices = [[42] * 200_000] * 8
    with pytest.raises(RuntimeError, match="worker"):
        list(DataLoader(Faulty("die"), batch_sampler=indices, num_workers=1, prefetch_factor=4))


@linux_only
@with_workers
@persistence
@pytest.mark.slow
def test_ctrl_c_stops_the_workers_while_the_traceback_lives(mode, persistent):
    source = make(dataset := Faulty("stall"), mode, persistent_workers=persistent)
    threading.Timer(0.7, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        drain(source)
    assert not multiprocessing.active_children()
    dataset.armed.zero_()
    del caught
    check_epoch(source)


@modes("split", "split-threads")
def test_straggler_never_writes_into_a_reused_buffer(mode):
    source = make(dataset := Faulty("stall"), mode, prefetch_factor=3)
    stalled = iter(source)
    for _ in range(5):
        next(stalled)
    time.sleep(0.2)
    stalled._source._abandon()  # with the workers left running, as for another persistent epoch
    others = list(make(Numbered(), mode, shuffle=True))
    dataset.armed.zero_()
    time.sleep(0.2)
    assert all(map(intact, others))


@linux_only
@with_workers
def test_forked_child_that_drops_the_iterator_leaves_the_workers_alone(mode):
    held = [iter(make(Numbered(), mode))]
    assert Forked(lambda: held.clear() is None).finish()
    check_epoch(held.pop())


@modes("threads", "split-threads")
def test_failure_to_start_a_thread(mode, monkeypatch):
    start, allowed = threading.Thread.start, iter([True])

    def start_one(thread):
        if not next(allowed, False):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_one)
    with pytest.raises(RuntimeError, match="new thread"):
        iter(make(Numbered(), mode))


@linux_only
@with_processes
def test_failure_to_start_a_process(mode, monkeypatch):
    fork, allowed = os.fork, iter([True])

    def fork_once():
        if not next(allowed, False):
            raise BlockingIOError("no more processes")
        return fork()

    monkeypatch.setattr(os, "fork", fork_once)
    with pytest.raises(BlockingIOError):
        iter(make(Numbered(), mode, multiprocessing_context="fork"))


@pytest.mark.slow
def test_exit_in_the_middle_of_every_kind_of_epoch():
    assert (
        run_python("""
        import fastcollate, support
        forks_first = sorted(support.MODES.values(), key=lambda mode: "worker_method" in mode)
        loaders = [fastcollate.DataLoader(support.Numbered(9999), 64, **m) for m in forks_first]
        iterators = [iter(loader) for loader in loaders]
        batches = [next(iterator) for iterator in iterators]
        print(len(batches))
    """)
        == "5"
    )


@linux_only
@pytest.mark.parametrize("place", ["dataset", "item", "worker_init_fn"])
def test_error_of_a_local_class_keeps_its_type(place):
    class BadSampleError(Exception):
        pass

    def fail(_):
        raise BadSampleError("corrupt file")

    options = {"worker_init_fn": fail} if place == "worker_init_fn" else {"collate_fn": fail}
    source = DataLoader(
        range(4), None if place == "item" else 2, num_workers=1, timeout=20, **options
    )
    with pytest.raises(BadSampleError, match="corrupt file"):
        list(source)


def run_decoder(_):
    raise subprocess.CalledProcessError(3, "decoder")


@modes()
def test_error_that_takes_more_than_a_message_keeps_its_type(mode):
    with pytest.raises(subprocess.CalledProcessError) as caught:
        list(DataLoader(range(4), 2, collate_fn=run_decoder, **mode))
    assert caught.value.returncode == 3
    del caught  # a cycle with this frame, which would keep the workers


def in_torchs_memory(samples):
    return torch.ones(100_000)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("collate", [None, in_torchs_memory], ids=["half a message", "descriptor"])
def test_stopped_worker_does_not_outlast_the_timeout(collate):
    data = [[torch.ones(3000)] * 3] * 64  # too small for a slab, and too large for the pipe
    batches = iter(DataLoader(data, 4, num_workers=1, timeout=1, collate_fn=collate))
    next(batches)
    time.sleep(0.5)
    (worker,) = batches._workers
    os.kill(worker.pid, signal.SIGSTOP)
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        list(batches)
    assert not worker.is_alive()


class SlowToArrive:
    def __init__(self, _):
        time.sleep(2)

    def __reduce__(self):
        return time.sleep, (2,)


@linux_only
@pytest.mark.slow
def test_unpickling_does_not_count_against_the_wait():
    assert list(DataLoader([0], num_workers=1, timeout=3, collate_fn=SlowToArrive)) == [None]


def decode(_):
    return b"\xff".decode()


def test_built_in_error_keeps_its_fields():
    with pytest.raises(UnicodeDecodeError, match="byte 0xff in position 0"):
        list(DataLoader([0], num_workers=1, collate_fn=decode))
