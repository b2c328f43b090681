"""``optimize(check=N)``."""

import collections
import dataclasses
import multiprocessing
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fastcollate
from fastcollate._readers.columns import ArrayReader
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


class Drawing(Dataset):
    def __init__(self):
        self.generator, self.loaded = np.random.default_rng(0), 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.loaded += 1
        draws = random.random(), np.random.rand(), torch.rand(()).item(), self.generator.random()
        return {"draws": torch.tensor(draws), "count": self.loaded, "name": str(index)}


@pytest.mark.parametrize("workers", [0, 1])
def test_checked_run_gives_the_batches_of_an_unchecked_one(workers):
    def batches(check):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return list(
            fastcollate.optimize(DataLoader(Drawing(), 4, True, num_workers=workers), check=check)
        )

    assert_same(batches(2), batches(0))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="The child must inherit the fault.")
@pytest.mark.parametrize("wrap", [lambda rows: DataLoader(rows, 8), lambda rows: rows])
def test_difference_is_named_with_its_field_index_and_values(wrap):
    read, rows = ArrayReader.read, TensorDataset(torch.zeros(20), torch.arange(40).view(20, 2))

    def faulty(self, indices, request):
        return read(self, np.where(indices == 13, 3, indices), request)

    words = r"In batch 1, field \[1\], index 13: expected 26 at \[5, 0\], got 6 at \[5, 0\]"
    with mock.patch.object(ArrayReader, "read", faulty):
        fastcollate.optimize(wrap(rows), check=1)
        with pytest.raises(fastcollate.CollateError, match=words):
            fastcollate.optimize(wrap(rows), check=99)


def in_a_local_class(values, **options):
    # It is pickled by value, as the classes of a script are.
    return dataclasses.make_dataclass("Batch", ["values"], **options)(values)


def in_a_cycle(values):
    (cycle := [values]).append(cycle)
    return cycle


@pytest.mark.skipif(not hasattr(os, "fork"), reason="The child must inherit the fault.")
@pytest.mark.parametrize(
    "wrap",
    [
        in_a_local_class,
        lambda values: in_a_local_class(values, slots=True),
        in_a_cycle,
        collections.deque,
        torch.Tensor.to_sparse,
        lambda values: torch.nested.nested_tensor(list(values)),
        lambda values: np.array([values.numpy(), None], object),
        lambda values: (values, values.to("meta"), (each for each in values)),
    ],
)
@pytest.mark.filterwarnings("error:fastcollate cannot check", "ignore:.*nested tensors")
def test_batches_of_any_type_are_compared(wrap):
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        return wrap(batch[0])

    def faulty(self, indices, request):
        return read(self, indices[::-1].copy(), request)

    read, rows = ArrayReader.read, TensorDataset(torch.arange(16.0).view(8, 2))
    fastcollate.optimize(loader := DataLoader(rows, 4, collate_fn=collate), check=1)
    with (
        mock.patch.object(ArrayReader, "read", faulty),
        pytest.raises(fastcollate.CollateError, match="In batch 0"),
    ):
        fastcollate.optimize(loader, check=1)


class Unrepeatable(Drawing):
    def __getitem__(self, index):
        return np.random.default_rng().random(3)


def test_dataset_that_does_not_repeat_itself_is_reported_as_that():
    with pytest.warns(
        UserWarning, match="Unrepeatable: it does not repeat itself even under torch"
    ):
        assert len(fastcollate.optimize(DataLoader(Unrepeatable(), 4), check=1)) == 3


def test_daemonic_process_gets_a_warning_and_its_batches(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.warns(UserWarning, match="cannot check the loader of list.*daemonic"):
        assert_same(
            list(fastcollate.optimize(DataLoader([1, 2], 2), check=1)), [torch.tensor([1, 2])]
        )


def test_error_that_both_ways_raise_is_left_for_the_real_run():
    fast = fastcollate.optimize(DataLoader([torch.zeros(1), torch.zeros(2)], 2), check=1)
    with pytest.raises(RuntimeError, match="expected shape"):
        list(fast)


@pytest.mark.parametrize(("count", "error"), [(-1, ValueError), ("3", TypeError)])
def test_bad_count_is_refused(count, error):
    with pytest.raises(error, match="check"):
        fastcollate.optimize(DataLoader([1]), check=count)
