"""Trials change nothing that the real loader later sees."""

import logging
import mmap
import multiprocessing
import os
import socket
import time
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data as stock

from fastcollate import CollateError, DataLoader, tune
from fastcollate._tuning import auto, isolation, mappings
from support import Numbered, intact, linux_only

pytestmark = [linux_only, pytest.mark.slow]


class Calling:
    def __init__(self, function, length=500):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_open_file_keeps_its_offset_and_gets_no_forked_workers(tmp_path, caplog, mode):
    np.repeat(np.arange(-1, 500, dtype="i4"), 100).tofile(tmp_path / "records")
    with (tmp_path / "records").open(mode) as file:
        file.read(400)

        def record(index):
            file.seek(400 * (index + 1))
            return int(np.frombuffer(file.read(400), "i4")[-1])

        source = DataLoader(Calling(record), 32, num_workers="auto")
        report = tune(source, seconds=1)
        assert report.best["num_workers"] == 0
        assert "Processes were not tried" in str(report)
        assert torch.cat(list(source)).tolist() == list(range(500))
    assert "offset in" in caplog.text


@pytest.mark.parametrize("reopens", [False, True])
def test_worker_init_fn_gets_workers_only_if_it_opens_the_file_again(tmp_path, reopens, caplog):
    (path := tmp_path / "records").write_bytes(bytes(range(250)))
    with path.open("rb", buffering=0) as file:
        files = [file]

        def record(index):
            files[-1].seek(index)
            time.sleep(0.001)  # so that workers are faster, and would read at a wrong place
            return files[-1].read(1)[0]

        def start(_):
            if reopens:
                files.append(path.open("rb", buffering=0))

        source = DataLoader(Calling(record, 250), 5, num_workers="auto", worker_init_fn=start)
        assert torch.cat(list(source)).tolist() == list(range(250))
    assert ("offset in" in caplog.text) != reopens
    assert reopens or source.num_workers == 0


def test_file_offset_gets_no_workers_that_are_too_slow_to_try(monkeypatch):
    monkeypatch.setattr(auto, "SECONDS", 0.5)
    with open(__file__, "rb", buffering=0) as file:
        dataset = Calling(lambda index: file.seek(1 + index % 99), length=10**9)
        source = DataLoader(dataset, 8, num_workers="auto", worker_init_fn=lambda _: time.sleep(60))
        assert source.num_workers == 0


def test_shared_memory_and_logs_are_not_written_to(tmp_path):
    count, tensor = multiprocessing.Value("i", 0), torch.zeros(1).share_memory_()
    mapped = np.memmap(tmp_path / "mapped", np.uint8, "w+", shape=1 << 22)
    with (tmp_path / "log").open("w") as log:

        def touch(index):
            with count.get_lock():
                count.value += 1
            mapped[index] = tensor[0] = 1
            print(index, file=log, flush=True)
            return index

        report = tune(DataLoader(Calling(touch), 8), seconds=1.5)
    assert max(each["arguments"]["num_workers"] for each in report.trials) > 0
    assert (count.value, tensor.item(), mapped.any()) == (0, 0, False)
    assert not (tmp_path / "log").read_text()


class Receiving(stock.IterableDataset):
    def __init__(self, receive):
        self.receive = receive

    def __iter__(self):
        return (self.receive() for _ in range(9))


@pytest.fixture(params=["queue", "manager", "pipe", "socket"])
def channel(request):
    if request.param == "queue":
        queue = multiprocessing.SimpleQueue()
        yield queue.put, queue.get
        queue.close()
    elif request.param == "manager":
        with multiprocessing.Manager() as manager:
            queue = manager.Queue()
            yield queue.put, queue.get_nowait
    elif request.param == "pipe":
        reading, writing = os.pipe()
        yield lambda n: os.write(writing, bytes([n])), lambda: os.read(reading, 1)[0]
        os.close(reading), os.close(writing)
    else:
        one, other = socket.socketpair()
        yield lambda n: one.send(bytes([n])), lambda: other.recv(1)[0]
        one.close(), other.close()


def test_channel_is_not_drained_and_auto_says_why(channel, caplog):
    send, receive = channel
    for number in range(9):
        send(number)
    source = DataLoader(Receiving(receive), None, num_workers="auto")
    with pytest.raises(CollateError, match="only once"):
        tune(source, seconds=2)
    with caplog.at_level(logging.INFO, "fastcollate"):
        assert list(source) == list(range(9))
    assert "only once" in caplog.text


def test_request_on_a_pipe_is_not_sent():
    """Its answer would be left waiting for the real loader, and so shift every later one."""
    reading, writing = os.pipe()

    def ask_echo(index):
        os.write(writing, bytes([index]))
        return os.read(reading, 1)[0]

    source = DataLoader(Calling(ask_echo, 9), None, sampler=range(1, 9), num_workers="auto")
    assert source.num_workers == 0
    os.write(writing, b"!")
    assert os.read(reading, 99) == b"!"
    os.close(reading), os.close(writing)


def test_without_fork_a_memmap_is_not_read_in(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "CAN_FORK", False)
    monkeypatch.setattr(auto, "SECONDS", 0.5)
    mapped = np.memmap(tmp_path / "large", np.uint8, "w+", shape=(1000, 200_000))
    source = DataLoader(Calling(lambda index: mapped[index, :9].copy()), 8, num_workers="auto")
    tracemalloc.start()
    assert source.num_workers >= 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 10


@pytest.mark.parametrize("kind", ["anonymous", "from_file", "forkserver"])
def test_counter_in_other_shared_memory_is_not_written_to(kind, tmp_path):
    (tmp_path / "counter").write_bytes(bytes(4))
    counter = {
        "anonymous": lambda: np.frombuffer(mmap.mmap(-1, 2 << 20)),
        "from_file": lambda: torch.from_file(str(tmp_path / "counter"), True, 1),
        "forkserver": lambda: torch.zeros(1).share_memory_(),
    }[kind]()

    def count(index):
        counter[0] += 1
        return index

    context = kind if kind == "forkserver" else None
    source = DataLoader(Calling(count), 8, num_workers=1, multiprocessing_context=context)
    assert len(tune(source, seconds=2).trials) > 1
    assert counter[0] == 0


@pytest.fixture(params=["anonymous", "deleted file", "batch from a worker"])
def uncopied(request, tmp_path):
    """Zeros in shared memory that a trial gets no copy of."""
    if request.param == "anonymous":
        return np.frombuffer(mmap.mmap(-1, mappings.MOST_COPIED + mmap.PAGESIZE), np.uint8)
    if request.param == "deleted file":
        (path := tmp_path / "gone").write_bytes(bytes(4096))
        tensor = torch.from_file(str(path), True, 4096, dtype=torch.uint8)
        path.unlink()
        return tensor.numpy()
    (batch,) = DataLoader([torch.zeros(1 << 20, dtype=torch.uint8)], num_workers=1)
    return batch.numpy()[0]


@pytest.mark.parametrize("writer", ["dataset", "system call"])
def test_loader_that_writes_to_uncopied_memory_is_refused(uncopied, writer, caplog, capfd):
    def write(index):
        if writer == "dataset":
            uncopied[0] = 1
        else:
            with open(__file__, "rb", buffering=0) as file:
                file.readinto(uncopied[:8])
        return index

    source = DataLoader(Calling(write), 8, num_workers="auto")
    with pytest.raises(CollateError, match="writes to shared memory"):
        tune(source, seconds=5)
    assert source.num_workers == 0
    assert "writes to shared memory" in caplog.text
    assert not uncopied[:8].any()
    assert "Fatal" not in capfd.readouterr().err


def in_trial_worker(dataset, **options):
    """The first batches, from a forked worker of a trial's process."""
    source = DataLoader(dataset, 8, num_workers=1, **options)
    return isolation.Isolation().run(lambda it: [batch.tolist() for batch in it], source, 60)


def test_worker_of_a_trial_reads_uncopied_memory_and_cannot_write_to_it(uncopied):
    uncopied[:8] = range(8)
    dataset = Calling(lambda index: int(uncopied[index]), 8)
    assert in_trial_worker(dataset) == [[*range(8)]]
    with pytest.raises(CollateError, match="writes to shared memory"):
        in_trial_worker(dataset, worker_init_fn=lambda _: uncopied[:8].fill(9))
    assert uncopied[:8].tolist() == [*range(8)]


def test_many_batches_that_are_held_do_not_disturb_a_trial():
    held = list(DataLoader(Numbered(2400), 4, num_workers=1))  # so many that they share files
    assert in_trial_worker(range(8)) == [[*range(8)]]
    assert all(map(intact, held))
