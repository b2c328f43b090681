"""batch_size=None with worker processes."""

import itertools
import time

import numpy as np
import pytest
import torch
from torch.utils import data as stock

from fastcollate import BatchDataset, DataLoader
from fastcollate._loader import chunks
from support import Counts, Numbered, assert_same, descriptors, intact, linux_only, row


class Stream(stock.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items(stock.get_worker_info().id)


def uneven(worker):
    return (("foo", worker, i) for i in range([1500, 0, 7, 2100][worker]))


@pytest.mark.parametrize("persistent", [False, True])
def test_order_is_torchs_when_workers_end_at_different_times(persistent):
    expected = list(stock.DataLoader(Stream(uneven), None, num_workers=4))
    source = DataLoader(Stream(uneven), None, num_workers=4, persistent_workers=persistent)
    assert list(source) == expected
    assert list(source) == expected


@pytest.mark.parametrize("length", [0, 1, 2, 5, 20_000])
def test_map_style_order(length):
    assert list(DataLoader(range(length), None, num_workers=3)) == list(range(length))


class Varying(Numbered):
    def __getitem__(self, index):
        if index % 500 == 499:
            time.sleep(0.03)
        return index, b"x" * (100_000 if 1000 < index < 1100 else 1)


def test_items_whose_size_and_pace_change():
    assert [i for i, _ in DataLoader(Varying(3000), None, num_workers=2)] == list(range(3000))


def test_small_items_share_messages(monkeypatch):
    sizes, make = [], chunks._Chunk.__init__

    def count(chunk, packed, report):
        sizes.append(len(packed))
        make(chunk, packed, report)

    monkeypatch.setattr(chunks._Chunk, "__init__", count)
    list(DataLoader(Stream(lambda _: iter(range(10_000))), None, num_workers=2))
    assert len(sizes) < 5000
    assert max(sizes) <= chunks.MOST_ITEMS


def arrays(worker):
    for width in (0, 3, 100_000):
        data = row(worker, width)
        yield data, data.numpy()[::2], data.bfloat16(), data.view(1, 1, -1).expand(2, 3, -1)
    yield row(1, 24).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    yield torch.tensor(3), torch.tensor([1j]).conj(), torch.nn.Parameter(torch.ones(2))


def test_arrays_arrive_as_they_left():
    def same(item):
        return item

    received = list(DataLoader(Stream(arrays), None, num_workers=1, collate_fn=same))
    for got, sent in zip(received[:3], arrays(0), strict=False):
        assert_same(got, tuple(x.contiguous() if torch.is_tensor(x) else x for x in sent))
        got[0].add_(1).detach_()
    assert received[3].is_contiguous(memory_format=torch.channels_last)
    assert received[3].flatten().tolist() == list(range(1, 25))
    scalar, conjugate, parameter = received[4]
    assert (scalar.shape, scalar.item(), parameter.requires_grad) == ((), 3, True)
    assert conjugate.shape == (1,)


def reusing(worker):
    buffer = np.zeros(20_000, np.int64)
    for i in range(50):
        buffer[:] = i
        yield buffer, buffer[:2]


def test_item_is_read_before_the_stream_goes_on():
    items = list(DataLoader(Stream(reusing), None, num_workers=1))
    assert [torch.cat(item).unique().tolist() for item in items] == [[i] for i in range(50)]


@linux_only
def test_kept_tensors_hold_no_descriptors():
    before = descriptors()
    items = list(DataLoader(torch.arange(3000).view(-1, 1), None, num_workers=2))
    assert torch.cat(items).tolist() == list(range(3000))
    assert descriptors() < before + 8


@linux_only
def test_batches_from_the_dataset_travel_in_recycled_slabs():
    sampler = stock.BatchSampler(range(800), 8, False)
    counted = Counts()
    source = DataLoader(BatchDataset(Numbered(800)), None, sampler=sampler, num_workers=2)
    assert all(map(intact, source))
    assert counted.reused + counted.allocated == 100
    assert counted.reused > 80


def failing(worker):
    yield from range(worker, 300, 2)
    if worker == 1:
        raise OSError("connection lost")
    yield from (-1, -2)


def test_items_before_an_exception_come_before_it():
    items = iter(DataLoader(Stream(failing), None, num_workers=2))
    assert list(itertools.islice(items, 301)) == [*range(300), -1]
    with pytest.raises(OSError, match="connection lost"):
        next(items)
    assert list(items) == [-2]


class Gated(stock.IterableDataset):
    """Each item waits until the one before has been consumed."""

    def __init__(self):
        self.consumed = torch.zeros((), dtype=torch.int64).share_memory_()

    def __iter__(self):
        for i in range(30):
            while self.consumed < i:
                time.sleep(0.001)
            yield i


def test_item_does_not_wait_for_the_next():
    stream = Gated()
    for item in DataLoader(stream, None, num_workers=1, timeout=30):
        stream.consumed.fill_(item + 1)
    assert stream.consumed == 30


class Counted(stock.IterableDataset):
    def __init__(self, size):
        self.size, self.made = size, torch.zeros((), dtype=torch.int64).share_memory_()

    def __iter__(self):
        while True:
            self.made += 1
            yield torch.ones(self.size)


@pytest.mark.parametrize(("size", "most"), [(1 << 20, 3), (1, 3 * chunks.MOST_ITEMS)])
def test_reading_ahead_is_bounded(size, most):
    items = iter(DataLoader(stream := Counted(size), None, num_workers=1))
    next(items)
    time.sleep(0.5)
    assert stream.made <= most


def test_read_only_array_arrives_writable():
    (item,) = DataLoader(
        [np.frombuffer(b"ab", np.uint8)], None, num_workers=1, collate_fn=np.asarray
    )
    assert item.flags.writeable
