"""On a Python without the GIL. .ci/free-threaded runs these."""

import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import fastcollate
from fastcollate._memory import accelerator, pinning
from support import assert_same, run_python

pytestmark = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python"
)

THREADS = 4


def on_threads(check, rounds, meanwhile=None):
    """Calls `check` that often on each thread, and `meanwhile` on another until they are done."""
    start, done = threading.Barrier(THREADS), threading.Event()

    def repeat():
        start.wait()
        for _ in range(rounds):
            check()

    def disturb():
        while meanwhile and not done.is_set():
            meanwhile()

    with ThreadPoolExecutor(THREADS + 1) as pool:
        disturber = pool.submit(disturb)
        try:
            for future in [pool.submit(repeat) for _ in range(THREADS)]:
                future.result()
        finally:
            done.set()
        disturber.result()


def test_import_leaves_the_gil_off():
    # An empty PYTHON_GIL lets a module turn it on.
    code = "import sys, fastcollate; print(sys._is_gil_enabled())"
    assert run_python(code, PYTHON_GIL="") == "False"


def test_threads_collate_the_same_samples():
    samples = [
        {
            "image": torch.rand(3, 64, 64),
            "mask": np.full((5, 7), n, np.int16).T,
            "pair": [n, np.float32(n)],
            "name": str(n),
        }
        for n in range(16)
    ]
    expected = default_collate(samples)
    on_threads(lambda: assert_same(fastcollate.stack(samples), expected), 200)


@pytest.mark.parametrize(
    "kind", [list, lambda values: dict(enumerate(values))], ids=["list", "dict"]
)
def test_samples_may_be_refilled_while_they_are_collated(kind):
    sample = kind([n + 0.5 for n in range(16)])
    samples = [sample] * 256
    expected = default_collate(samples)

    def refill():
        for n in range(16):
            sample[n] = n + 0.5  # a new object, so that the old one is freed

    on_threads(lambda: assert_same(fastcollate.stack(samples), expected), 300, refill)


def test_lists_may_be_refilled_while_they_are_padded():
    numbers = list(range(1000, 3000))
    samples = [numbers] * 16
    expected = torch.tensor(samples)

    def refill():
        numbers[:] = range(1000, 3000)

    on_threads(lambda: assert_same(fastcollate.pad(samples), expected), 100, refill)


def test_indices_may_be_refilled_while_they_are_read():
    data, indices = torch.arange(3000), list(range(1000, 3000))
    dataset = fastcollate.ArrayDataset(data)
    loader = DataLoader(dataset, batch_sampler=[indices], collate_fn=fastcollate.stack)
    expected = default_collate([dataset[index] for index in indices])

    def refill():
        indices[:] = range(1000, 3000)

    on_threads(lambda: assert_same(next(iter(loader)), expected), 300, refill)


def test_optimized_function_changes_no_global_hook_from_a_thread():
    samples = [torch.rand(300, 100) for _ in range(4)]

    def collate(samples):
        assert not torch.nn.modules.module._global_forward_pre_hooks
        return torch.stack(samples)

    function = fastcollate.optimize(DataLoader([], collate_fn=collate)).collate_fn
    on_threads(lambda: assert_same(function(samples), torch.stack(samples)), 2)


def test_threads_may_ask_about_pinning_while_another_pins_a_new_size(monkeypatch):
    blocks = {size: set() for size in range(1, 100)}
    monkeypatch.setattr(pinning, "_blocks", blocks)
    monkeypatch.setattr(accelerator, "can_pin", lambda: True)

    def add_size():
        blocks[0] = set()
        del blocks[0]

    on_threads(pinning.possible, 20_000, add_size)
