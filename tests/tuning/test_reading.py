"""The consumer of the benchmarks and of `tune`'s trials."""

import mmap

import numpy as np
import psutil
import pytest
import torch

from fastcollate._tuning.reading import read
from support import linux_only

SIZE = 32 << 20


@linux_only
@pytest.mark.parametrize(
    "view",
    [
        np.asarray,
        lambda array: array.view("S8"),
        torch.from_numpy,
        lambda array: torch.from_numpy(array).T,
        lambda array: torch.from_numpy(array)[:, :-1],
    ],
)
def test_every_page_is_faulted_in(view):
    untouched = view(np.frombuffer(mmap.mmap(-1, SIZE), np.uint8).reshape(1024, -1))
    before = psutil.Process().memory_info().shared
    assert read({"x": [untouched], "name": "a"}) == untouched.nbytes
    assert psutil.Process().memory_info().shared - before > 0.95 * SIZE


def test_arrays_with_little_or_no_memory_are_only_counted():
    assert read(torch.empty(0, 1 << 40)) == 0
    assert read(torch.ones(1).expand(1 << 40)) == 4 << 40
    assert read(torch.empty(5000, device="meta")) == 20_000
    assert read(np.array(["abc"])) == 12
