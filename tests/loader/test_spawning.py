"""Workers under spawn and forkserver."""

import collections
import gc
import multiprocessing
import os
import queue
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from torch.utils import data as stock

from fastcollate import ArrayDataset, CollateError, DataLoader, tune
from fastcollate._loader.workers import results
from fastcollate._tuning import isolation
from support import (
    MODES,
    UNFORKED,
    Numbered,
    assert_same,
    descriptors,
    eventually,
    linux_only,
    modes,
    replaces_mapped_files,
    row,
)


@modes("processes", "split", chunks=MODES["processes"] | {"batch_size": None})
def test_local_classes_and_lambdas(mode):
    Sample = collections.namedtuple("Sample", "data label")

    class OwnError(Exception):
        pass

    class Local(Numbered):
        def __getitem__(self, index):
            if index == 40:
                raise OwnError
            return Sample(*self.transform(*super().__getitem__(index)))

    dataset = Local(41)
    dataset.transform = lambda data, label: (data * 2, label)
    options = {"batch_size": 8, "multiprocessing_context": UNFORKED} | mode
    batches = iter(DataLoader(dataset, worker_init_fn=lambda worker: None, **options))
    for expected in stock.DataLoader(stock.Subset(dataset, range(40)), options["batch_size"]):
        assert_same(next(batches), expected)
    with pytest.raises(OwnError):
        next(batches)


class Pickled(Numbered):
    times = 0

    def __init__(self, context):
        super().__init__(3)
        self.arrivals = context.Barrier(3)

    def __getstate__(self):
        Pickled.times += 1
        return vars(self) | {"bulk": b"x" * (1 << 20)}

    def __setstate__(self, state):
        vars(self).update(state)
        self.arrivals.wait(60)  # passes only if no worker's start waits for another's


@pytest.mark.parametrize("method", sorted({"spawn", UNFORKED}))
@pytest.mark.slow
def test_dataset_is_pickled_once_and_workers_start_side_by_side(method, monkeypatch):
    monkeypatch.setattr(Pickled, "times", 0)
    context = multiprocessing.get_context(method)
    source = DataLoader(Pickled(context), num_workers=3, multiprocessing_context=context)
    assert [int(label) for _, label in source] == [0, 1, 2]
    assert Pickled.times == 1


class Sharing(Numbered):
    def __init__(self, context):
        super().__init__(6)
        self.tensor, self.queue = torch.zeros(6).share_memory_(), context.SimpleQueue()
        self.count = context.Value("i")

    def __getitem__(self, index):
        self.tensor[index] = index
        self.queue.put(index)
        with self.count.get_lock():
            self.count.value += 1
        return index


def test_what_is_shared_stays_shared():
    context = multiprocessing.get_context(UNFORKED)
    list(DataLoader(dataset := Sharing(context), num_workers=2, multiprocessing_context=context))
    assert dataset.tensor.tolist() == sorted(dataset.queue.get() for _ in range(6)) == [*range(6)]
    assert dataset.count.value == 6


def test_more_tensors_than_forkserver_has_descriptors_for():
    samples = [
        (data := row(i, 33), data[1::2], data[:0], torch.tensor(i).half()) for i in range(600)
    ]
    source = DataLoader(samples, 100, num_workers=2, multiprocessing_context=UNFORKED)
    assert_same(list(source), list(stock.DataLoader(samples, 100)))


class Fatal(Numbered):
    """Ends the process that unpickles it, before that has taken its pipes."""

    def __reduce__(self):
        return os._exit, (3,)


@pytest.mark.slow
def test_worker_that_dies_as_it_starts_leaves_no_pipe_open():
    def load():
        with pytest.raises(RuntimeError, match="worker"):
            list(DataLoader(Fatal(), num_workers=1, multiprocessing_context="spawn"))

    load()  # multiprocessing keeps descriptors from its first use
    gc.collect()
    before = descriptors()
    load()
    gc.collect()
    assert eventually(lambda: descriptors() <= before)


@pytest.mark.slow
def test_trial_that_dies_as_it_starts_is_an_error(monkeypatch):
    monkeypatch.setattr(isolation, "CAN_FORK", False)
    with pytest.raises(CollateError, match="trial died"):
        tune(DataLoader(Fatal(), 8))


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_dataset_that_cannot_be_pickled():
    dataset = Numbered()
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        iter(DataLoader(dataset, num_workers=2, multiprocessing_context=UNFORKED))


@pytest.mark.slow
def test_scripts_own_globals_are_the_workers_as_with_torch(tmp_path):
    script = """
        import os, fastcollate
        IMPORTED_BY = os.getpid()

        class Data:
            def __len__(self): return 1
            def __getitem__(self, index): return IMPORTED_BY == os.getpid()

        if __name__ == "__main__":
            print(*fastcollate.DataLoader(
                Data(), num_workers=1, multiprocessing_context="spawn", collate_fn=lambda s: s[0]))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    printed = subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True)
    assert printed.strip() == "True"


CELL = """
import dataclasses, torch, fastcollate

@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    label: int

SCALE = 3

class Data(torch.utils.data.Dataset):
    def __init__(self, transform): self.transform = transform
    def __len__(self): return 8
    def __getitem__(self, i): return Sample(self.transform(torch.full((9000,), i)), i)

for split in (False, True):
    loader = fastcollate.DataLoader(Data(lambda x: x * SCALE), 4, num_workers=2, timeout=100,
                                    multiprocessing_context="spawn", split_batches=split)
    print([(type(batch) is Sample, batch.image[:, -1].tolist()) for batch in loader])
"""


@linux_only
@pytest.mark.slow
def test_in_a_jupyter_kernel(tmp_path):
    pytest.importorskip("ipykernel")
    client = """
        import sys, jupyter_client
        manager = jupyter_client.KernelManager(transport="ipc")
        manager.start_kernel()
        try:
            kernel = manager.client()
            kernel.start_channels()
            kernel.wait_for_ready(100)
            reply = kernel.execute_interactive(sys.argv[1], timeout=150, allow_stdin=False)
        finally:
            manager.shutdown_kernel(now=True)
        sys.exit(reply["content"]["status"] != "ok")
    """
    command = [sys.executable, "-c", textwrap.dedent(client), CELL]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    printed = subprocess.check_output(command, text=True, cwd=tmp_path, env=environment)
    assert printed.splitlines() == [str([(True, [0, 3, 6, 9]), (True, [12, 15, 18, 21])])] * 2


def test_results_come_from_more_workers_than_windows_can_wait_for(monkeypatch):
    monkeypatch.setattr(results, "_MOST_AWAITED", 60)
    inbox, context = results.Results(), multiprocessing.get_context()
    monkeypatch.setattr(inbox, "seal", lambda: None)  # this process plays every worker
    queues = [inbox.add_queue(context) for _ in range(130)]
    inbox.processes = [None] * len(queues)
    with pytest.raises(queue.Empty):
        inbox.get(0.01)
    for number in (129, 64, 0):
        queues[number].put(number)
        assert inbox.get(30) == number
    for each in queues:
        each.close()
        each.join_thread()
    inbox.release()


def kind_and_mappings(samples):
    return {type(sample) for sample in samples}, len({id(s.base.base) for s in samples})


@pytest.mark.parametrize("size", [1 << 23, pytest.param(1 << 40, marks=linux_only)])
def test_views_of_a_memmap_share_one_mapping_however_large_it_is(tmp_path, size):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(size)
    mapped = np.memmap(tmp_path / "sparse", np.uint8, "r")
    views = [mapped[at << 20 : (at + 1) << 20] for at in range(8)]
    options = {"collate_fn": kind_and_mappings, "multiprocessing_context": UNFORKED}
    assert list(DataLoader(views, 8, num_workers=1, **options)) == [({np.memmap}, 1)]


class Replacing:
    """Puts another file in the place of one, as a worker unpickles this."""

    def __init__(self, *paths):
        self.paths = paths

    def __reduce__(self):
        return os.replace, self.paths


@replaces_mapped_files
@pytest.mark.slow
@pytest.mark.parametrize("wrap", [list, ArrayDataset])
def test_worker_does_not_map_a_file_that_was_replaced_as_it_started(tmp_path, wrap, capfd):
    for name, value in ("old.npy", 1), ("new.npy", 2):
        np.save(tmp_path / name, np.full((2, 1 << 20), value, np.uint8))
    dataset = Numbered()
    dataset.first = Replacing(tmp_path / "new.npy", tmp_path / "old.npy")
    dataset.second = wrap(np.load(tmp_path / "old.npy", "r"))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    assert "old.npy was replaced" in capfd.readouterr().err
