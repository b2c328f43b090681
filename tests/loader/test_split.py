import dataclasses
import os
import time
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils import data as stock
from torch.utils.data._utils.collate import default_collate_fn_map

import fastcollate
from fastcollate import (
    ArrayDataset,
    BatchDataset,
    Collate,
    CollateError,
    DataLoader,
    RowDataset,
    _core,
)
from fastcollate._memory import placement
from support import (
    MODES,
    Counts,
    Filled,
    Numbered,
    assert_same,
    eventually,
    intact,
    linux_only,
    modes,
    row,
    slab_mappings,
)

both = modes("split", "split-threads")


@dataclasses.dataclass
class Record:
    image: np.ndarray
    boxes: list


def ragged(i):
    return {"fixed": row(i), "ragged": row(i, 2000 + 100 * (i % 7)), "ids": [1] * (i % 4 + 1)}


SAMPLES = {
    "bare": row,
    "permuted": lambda i: row(i).view(64, 128).T,
    "dataclass": lambda i: Record(row(i).numpy()[::-1], [torch.tensor(i), "name"]),
    "small": lambda i: (torch.full((3,), i, dtype=torch.bfloat16), np.float32(i), i),
    "ragged": ragged,
    "ragged later": lambda i: (row(i), row(i, 8192 + (i > 20) * i)),
    "another shape each batch": lambda i: row(i, 8192 + i // 12),
    "one of another dtype": lambda i: row(i).double() if i == 29 else row(i),
    "one ndarray": lambda i: [row(i).numpy() if i == 29 else row(i)],
    "some None": lambda i: None if i % 4 == 0 or 12 <= i < 24 else (row(i), i),
    "odd keys": lambda i: {(1, 2): row(i), None: row(-i), 3: row(2 * i)},
}


@both
@pytest.mark.parametrize("kind", SAMPLES)
def test_fields_of_any_layout_come_out_right(mode, kind):
    samples = list(map(SAMPLES[kind], range(50)))
    collate = Collate(default=fastcollate.Pad(), drop_none=True)
    expected = list(stock.DataLoader(samples, 12, collate_fn=collate))
    assert_same(list(DataLoader(samples, 12, collate_fn=collate, **mode)), expected)


def sort_and_edit(samples):
    samples.sort(key=lambda sample: -len(sample["ragged"]))
    samples[0]["fixed"] = samples[0]["fixed"] + 1
    return stock.default_collate([s["fixed"] for s in samples]), [s["ragged"] for s in samples]


@both
def test_any_collate_function_gets_the_samples(mode):
    def epoch(kind, **options):
        return list(kind(list(map(ragged, range(30))), 12, collate_fn=sort_and_edit, **options))

    assert_same(epoch(DataLoader, **mode), epoch(stock.DataLoader))


@both
def test_mismatch_names_the_sample(mode):
    samples = [row(i, 8192 - (i == 19)) for i in range(36)]
    batches = iter(DataLoader(samples, 12, **mode))
    next(batches)
    with pytest.raises(CollateError, match="sample 7"):
        next(batches)
    assert torch.equal(next(batches), torch.stack(samples[24:]))


class Rows(RowDataset):
    def __len__(self):
        return 40

    def fill(self, index, into):
        into[0].copy_(row(index))
        into[1][...] = index


class Together(Numbered):
    def __getitems__(self, indices):
        return [(row(index), index) for index in indices]


DATASETS = {
    "rows": lambda: Rows((row(0), 0)),
    "arrays": lambda: ArrayDataset(torch.stack(list(map(row, range(40)))), np.arange(40)),
    "wrapped": lambda: BatchDataset(stock.Subset(Numbered(), range(95, 5, -2)), threads=2),
    "__getitems__": lambda: stock.Subset(Together(), range(5, 45)),
}


@both
@pytest.mark.parametrize("kind", DATASETS)
def test_datasets_that_load_in_batches(mode, kind):
    dataset = DATASETS[kind]()
    assert_same(list(DataLoader(dataset, 12, **mode)), list(stock.DataLoader(dataset, 12)))


def test_dataset_that_builds_whole_batches_is_refused():
    class Whole(Numbered):
        def __getitems__(self, indices):
            return torch.tensor(indices)

    with pytest.raises(TypeError, match="split_batches=False"):
        list(DataLoader(Whole(), 12, **MODES["split-threads"]))


class Signed(Numbered):
    def __getitem__(self, index):
        return row(index), os.getpid()


def test_every_worker_has_rows_of_every_batch():
    for _, pids in DataLoader(Signed(36), 12, **MODES["split"]):
        assert pids.unique_consecutive(return_counts=True)[1].tolist() == [4, 4, 4]


@linux_only
@pytest.mark.parametrize("workers", [2, 6])
@pytest.mark.parametrize("depth", [1, 3])
def test_buffers_follow_the_prefetch_depth_and_outlive_the_epoch(workers, depth, monkeypatch):
    """Even if the loop is slow to drop its last batch."""
    monkeypatch.setattr("fastcollate._loader.split._RETURN_SECONDS", 5)
    options = {"num_workers": workers, "prefetch_factor": depth, "split_batches": True}
    source = DataLoader(Numbered(240, width=512), 48, **options)

    def epoch():
        for arrived in source:
            time.sleep(0.03)
            batch = arrived
            assert intact(batch)

    counted = Counts()
    for _ in range(3):
        epoch()
    assert counted.allocated == fastcollate.stats()["buffers"] == depth + 1


def test_without_slabs(monkeypatch):
    monkeypatch.setattr(placement, "can_use_slabs", lambda: False)
    assert_same(
        list(DataLoader(Numbered(), 12, **MODES["split"])), list(stock.DataLoader(Numbered(), 12))
    )


def test_batch_sent_to_another_process_is_a_copy():
    batch = next(iter(DataLoader(Numbered(), 12, **MODES["split"])))[0]
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(batch)
    received = queue.get()
    del batch
    assert all(map(intact, DataLoader(Numbered(), 12, True, **MODES["split"])))
    assert intact((received, range(12)))


@both
@pytest.mark.parametrize("kept", [0, 3])
def test_next_batch_is_loaded_during_the_step(mode, kept):
    loaded = torch.zeros(96).share_memory_()

    class Noting(Numbered):
        def __getitem__(self, index):
            loaded[index] = 1
            return super().__getitem__(index)

    batches = iter(DataLoader(Noting(), 12, **mode))
    held = deque(maxlen=kept)
    for taken in (1, 2, 3):
        held.append(next(batches))
        assert eventually(lambda: loaded.sum() == 12 * (taken + 1))  # noqa: B023


@both
def test_loop_that_keeps_its_batches_is_waited_for_only_once(mode, monkeypatch):
    waits, wait = [], _core.wait_for_idle
    monkeypatch.setattr(_core, "wait_for_idle", lambda *a: waits.append(a[-1]) or wait(*a))
    assert all(map(intact, list(DataLoader(Numbered(), 12, **mode))))
    assert sum(seconds > 0 for seconds in waits) == 1


@linux_only
def test_idle_workers_let_go_of_freed_buffers():
    source = DataLoader(Numbered(), 12, persistent_workers=True, **MODES["split"])
    list(source)
    fastcollate.empty_cache()
    assert eventually(lambda: not any(slab_mappings(w.pid) for w in source._iterator._workers))


@both
@pytest.mark.parametrize("first", [0, 5])
def test_collate_function_sees_attributes_and_strides(mode, first):
    class Tagged(Numbered):
        def __getitem__(self, index):
            data, other = row(index), row(index).view(64, 128)
            if index >= first:
                data.tag, other = index, other.T.contiguous().T
            return data, other

    def describe(samples):
        return [(vars(data), other.stride()) for data, other in samples]

    expected = list(stock.DataLoader(Tagged(24), 12, collate_fn=describe))
    assert list(DataLoader(Tagged(24), 12, collate_fn=describe, **mode)) == expected


@both
def test_registered_function_gets_the_samples_own_arrays(mode, monkeypatch):
    def strides(records, collate_fn_map):
        return [record.image.stride() for record in records]

    monkeypatch.setitem(default_collate_fn_map, Record, strides)
    samples = [Record(row(i).view(64, 128).T, []) for i in range(24)]
    assert list(DataLoader(samples, 12, **mode)) == list(stock.DataLoader(samples, 12))


@both
def test_inference_mode_does_not_reach_prefetched_batches(mode):
    dataset = Filled(row(0), lambda index, out: out.fill_(index))
    batches = iter(DataLoader(dataset, 2, **mode))
    with torch.inference_mode():
        next(batches)
    assert [batch.is_inference() for batch in batches] == [False] * 4
