"""Shared by the tests. Workers under spawn import their datasets from here."""

import ctypes
import dataclasses
import functools
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import fastcollate
from fastcollate import _core

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or /proc")
replaces_mapped_files = pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids that")
UNFORKED = "spawn" if sys.platform == "win32" else "forkserver"  # the quickest that pickles
# As a string, so that importing this does not initialise CUDA.
without_accelerator = pytest.mark.skipif("torch.cuda.is_available()", reason="has a GPU")
# There, an object that another thread drops lasts until its own thread runs, or a collection.
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
frees_at_once = pytest.mark.skipif(FREE_THREADED, reason="an idle worker frees its last batch late")


def raw_bytes(tensor):
    return (
        tensor.contiguous().reshape(-1).view(torch.uint8)
        if tensor.numel()
        else tensor.new_empty(0, dtype=torch.uint8)
    )


def assert_same(actual, expected):
    """The same containers, dtypes, strides and bits, in plain tensors."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.stride() == expected.stride() or not expected.numel()
        assert not actual.is_conj()
        assert not actual.is_neg()
        assert torch.equal(raw_bytes(actual), raw_bytes(expected.resolve_conj().resolve_neg()))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, Sequence) and not isinstance(expected, str | bytes):
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name))
    else:
        assert actual == expected


def forbid_calls(monkeypatch, function):
    """Makes a library's function raise, though it stays the very object: so it is not patched."""
    failing = (lambda *_, **__: 1 / 0).__code__.replace(co_freevars=function.__code__.co_freevars)
    monkeypatch.setattr(function, "__code__", failing)


def outcome(function, *arguments):
    """Its result, or the type and message of its error."""
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error)


def _collate_pickled(jobs):
    samples, collate = cloudpickle.loads(jobs[0])
    return collate(samples)


class _Echo(Dataset):
    def __getitem__(self, index):
        return index


@functools.cache
def lasting_worker():
    """Spawning takes seconds, so a module's tests share a worker. Its indices are their jobs."""
    options = {"collate_fn": _collate_pickled, "persistent_workers": True, "timeout": 120}
    return DataLoader(_Echo(), batch_sampler=[], num_workers=1, **options)


def in_worker(samples, collate=fastcollate.stack):
    if multiprocessing.get_start_method() != "fork":
        try:
            cloudpickle.loads(job := cloudpickle.dumps((samples, collate)))
        except Exception as error:
            pytest.skip(f"only a forked worker can be given these samples: {error}")
        lasting_worker().batch_sampler[:] = [[job]]
        return next(iter(lasting_worker()))
    source = DataLoader(samples, len(samples), num_workers=1, collate_fn=collate, timeout=60)
    batches = iter(source)
    try:
        return next(batches)
    finally:
        batches._shutdown_workers()  # left to the garbage collector, this takes seconds


def in_main(samples, collate=fastcollate.stack):
    return collate(samples)


everywhere = pytest.mark.parametrize("run", [in_main, in_worker])

WIDTH = 8192  # four rows make a batch large enough for a buffer of its own


def row(index, width=WIDTH):
    return torch.arange(width, dtype=torch.int32) + index


def rows(first=0, count=4, width=WIDTH):
    return [row(first + i, width) for i in range(count)]


class Numbered(Dataset):
    """Each sample can be checked against its label."""

    def __init__(self, length=96, width=WIDTH):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return row(index, self.width), index


@dataclasses.dataclass
class Plain:
    x: object
    name: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: object


class Filled(fastcollate.RowDataset):
    def __init__(self, like, fill, **options):
        super().__init__(like, **options)
        self.fill = fill

    def __len__(self):
        return 10


class NumberedStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return ((row(i), i) for i in range(worker.id, 96, worker.num_workers))


def intact(batch):
    data, labels = batch
    return np.array_equal(data, np.arange(data.shape[-1]) + np.asarray(labels)[..., None])


def loader(dataset=None, **options):
    defaults = {"batch_size": 4, "num_workers": 2, "collate_fn": fastcollate.stack}
    options = defaults | options
    options.setdefault("timeout", 60 if options["num_workers"] else 0)
    return DataLoader(Numbered() if dataset is None else dataset, **options)


def fetch(dataset, indices, collate=fastcollate.stack):
    """One batch through torch's loader, which is how a dataset gets to build it in place."""
    return next(iter(DataLoader(dataset, batch_sampler=[indices], collate_fn=collate)))


MODES = {
    "inline": {},
    "processes": {"num_workers": 2},
    "threads": {"num_workers": 2, "worker_method": "thread"},
    "split": {"num_workers": 3, "split_batches": True},
    "split-threads": {"num_workers": 3, "split_batches": True, "worker_method": "thread"},
}


def modes(*names, **more):
    """Runs a test with `mode`, the arguments of fastcollate.DataLoader for each way of loading."""
    chosen = {name: MODES[name] for name in names or MODES} | more
    return pytest.mark.parametrize("mode", chosen.values(), ids=list(chosen))


def stock_arguments(mode):
    return {k: v for k, v in mode.items() if k not in ("worker_method", "split_batches")}


class Counts:
    """What `stats()` has counted since this was made."""

    def __init__(self):
        self.start = fastcollate.stats()

    def __getattr__(self, name):
        return fastcollate.stats()[name] - self.start[name]

    def fallbacks(self, reason):
        return fastcollate.stats()["fallbacks"].get(reason, 0) - self.start["fallbacks"].get(
            reason, 0
        )


def slab_mappings(pid="self"):
    if sys.platform != "linux":
        assert pid == "self"
        return _core.mapped_files() + _core.pool_stats(True)["buffers"]
    maps = Path(f"/proc/{pid}/maps").read_text()
    return maps.count("memfd:fastcollate") + maps.count("/dev/shm/fastcollate")


def descriptors(pid="self"):
    if sys.platform == "linux":
        return len(os.listdir(f"/proc/{pid}/fd"))
    assert pid == "self"
    if sys.platform != "win32":
        return len(os.listdir("/dev/fd"))
    is_open, flags = ctypes.windll.kernel32.GetHandleInformation, ctypes.byref(ctypes.c_ulong())
    return sum(is_open(handle, flags) != 0 for handle in range(4, 1 << 14, 4))  # Wine has no count


def helpers():
    """The threads and child processes that a loader might have left."""
    return {*threading.enumerate(), *multiprocessing.active_children()}


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


class Forked:
    """A forked child that runs `action` when told to. `finish` tells whether that returned True."""

    def __init__(self, action):
        reading, self.writing = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            code = 2
            try:
                os.close(self.writing)
                os.read(reading, 1)
                code = 0 if action() else 1
            finally:
                os._exit(code)
        os.close(reading)

    def finish(self):
        os.write(self.writing, b"!")
        os.close(self.writing)
        return os.waitpid(self.pid, 0)[1] == 0


def python_command(code):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    if sys.platform == "linux":
        prelude += "import multiprocessing; multiprocessing.set_start_method('fork')\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code)]


def run_python(code, **environment):
    """What the code prints in a fresh interpreter, which must exit cleanly."""
    done = subprocess.run(
        python_command(code),
        capture_output=True,
        text=True,
        timeout=150,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()
