"""Processes of a trial that are not forked share nothing with the user's dataset."""

import multiprocessing

import pytest
import torch

from fastcollate import CollateError, DataLoader, _system, tune
from fastcollate._ipc.unsharing import nothing_shared
from fastcollate._tuning import isolation
from support import UNFORKED, linux_only

CONTEXT = multiprocessing.get_context(UNFORKED)


class Counting:
    """Each read gives all its counters, and then changes them."""

    def __init__(self):
        self.private = torch.full((1 << 20,), 5)
        self.shared = torch.full((1 << 20,), 5).share_memory_()
        self.parameter = torch.nn.Parameter(torch.tensor([5.0]), requires_grad=False)
        self.array, self.raw = CONTEXT.Array("i", [5]), CONTEXT.RawArray("i", [5])
        self.value, self.event = CONTEXT.Value("i", 5), CONTEXT.Event()
        self.lock, self.context = CONTEXT.Lock(), CONTEXT
        self.event.set()

    def counters(self):
        return self.private, self.shared, self.parameter, self.array, self.raw

    def read(self):
        return [*(int(each[0]) for each in self.counters()), self.value.value, self.event.is_set()]

    def __len__(self):
        return 1

    def __getitem__(self, index):
        before = self.read()
        for counter in self.counters():
            counter[0] += 1
        self.value.value += 1
        self.event.clear()
        self.lock.acquire(False)  # as a trial that is stopped leaves it
        return before


def first_in_worker(dataset):
    with nothing_shared():
        (sample,) = DataLoader(dataset, None, num_workers=1, multiprocessing_context=CONTEXT)
    return sample


def first_in_child(dataset):
    return isolation.Isolation().run(lambda copy: copy[0], dataset, 60)


@pytest.fixture(params=[first_in_worker, pytest.param(first_in_child, marks=pytest.mark.slow)])
def load_first(request, monkeypatch):
    monkeypatch.setattr(isolation, "CAN_FORK", False)
    return request.param


def test_trial_sees_the_datasets_values_and_changes_none(load_first):
    dataset = Counting()
    assert load_first(dataset) == dataset.read() == [5] * 6 + [True]
    assert dataset.lock.acquire(False)
    assert not dataset.private.is_shared()


def test_dataset_that_holds_a_queue_is_refused(load_first):
    with pytest.raises(CollateError, match="holds a SimpleQueue"):
        load_first([CONTEXT.SimpleQueue()])


def test_tensors_that_there_is_no_memory_to_copy_are_refused(load_first, monkeypatch):
    monkeypatch.setattr(_system, "available_memory", lambda: 3 << 20)
    with pytest.raises(CollateError, match="over half of the free memory"):
        load_first([torch.zeros(1 << 20, dtype=torch.uint8) for _ in range(2)])


class Reporting:
    def __init__(self):
        self.queue = CONTEXT.SimpleQueue()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.queue.put(index)
        return index


@linux_only
def test_tune_leaves_out_workers_that_would_share_a_queue():
    source = DataLoader(dataset := Reporting(), 8, num_workers=1, multiprocessing_context=CONTEXT)
    report = tune(source, seconds=3)
    assert report.best["num_workers"] == 0
    assert "holds a SimpleQueue" in str(report)
    assert dataset.queue.empty()
