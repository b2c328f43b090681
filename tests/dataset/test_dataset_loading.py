"""All three datasets under the stock DataLoader."""

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler, Subset

from fastcollate import ArrayDataset, BatchDataset, RowDataset
from support import Numbered, assert_same, linux_only, loader, row, rows

LENGTH = 22
PLAIN = [Numbered()[i] for i in range(LENGTH)]


class NumberedRows(RowDataset):
    def __len__(self):
        return LENGTH

    def fill(self, index, out):
        out[0].copy_(row(index))
        out[1][...] = index


@pytest.fixture(params=["batch", "threaded", "row", "array"])
def dataset(request, tmp_path):
    if request.param == "row":
        return NumberedRows(PLAIN[0])
    if request.param == "array":
        np.save(tmp_path / "rows.npy", np.stack(rows(count=LENGTH)))
        return ArrayDataset(np.load(tmp_path / "rows.npy", "r"), torch.arange(LENGTH))
    return BatchDataset(PLAIN, threads=3 if request.param == "threaded" else 1)


def expected(**options):
    return list(loader(PLAIN, num_workers=0, collate_fn=None, **options))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True},
        {"sampler": [3, 3, -1, 0, -LENGTH, 3]},
        {"sampler": DistributedSampler(PLAIN, num_replicas=3, rank=1)},
    ],
    ids=["short last batch", "drop_last", "repeated and negative", "distributed"],
)
def test_same_batches_as_the_plain_dataset(dataset, workers, options):
    assert_same(list(loader(dataset, num_workers=workers, **options)), expected(**options))


@pytest.mark.parametrize("workers", [0, 2])
def test_indexed_by_a_batch_sampler(dataset, workers):
    sampler = BatchSampler(SequentialSampler(dataset), 4, drop_last=False)
    batches = loader(
        dataset, sampler=sampler, batch_size=None, collate_fn=None, num_workers=workers
    )
    assert_same(list(batches), expected())


def test_inside_a_subset_with_torchs_collate(dataset):
    assert_same(list(loader(Subset(dataset, range(LENGTH)), collate_fn=None)), expected())


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=linux_only)])
@pytest.mark.slow
def test_in_a_worker_that_gets_it_pickled(dataset, method):
    assert_same(list(loader(dataset, num_workers=1, multiprocessing_context=method)), expected())


@pytest.mark.parametrize("index", [LENGTH, -LENGTH - 1, 2**70])
def test_index_out_of_range_is_named(dataset, index):
    for asked in (index, [0, 1, 2, index], np.array([0, index])):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            dataset[asked]


def test_index_must_be_an_integer(dataset):
    with pytest.raises(TypeError, match=r"1\.5"):
        dataset[[0, 1.5]]


def test_no_indices(dataset):
    assert dataset.__getitems__([]) == []
    with pytest.raises(IndexError, match="empty batch"):
        dataset[[]]
