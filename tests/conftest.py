import gc
import multiprocessing
import os
import signal
import sys
from collections import Counter

# Torch's idle threads would spin on the cores that workers and our own threads need. OpenMP reads
# this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.multiprocessing.reductions import shared_cache

import fastcollate
from fastcollate import _core
from fastcollate._compat import tensors
from fastcollate._memory import fallbacks, pinning
from fastcollate._readers import early_copy
from fastcollate._user_code import pacing
from support import lasting_worker

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if sys.platform == "linux":  # the default before Python 3.14; tests name any other that they want
    multiprocessing.set_start_method("fork", force=True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
if sys.platform != "win32":
    multiprocessing.set_forkserver_preload(["fastcollate", "pytest"])


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Each test collects garbage, which would search whatever earlier modules have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _stop_lasting_worker():
    yield
    if lasting_worker.cache_info().currsize:
        lasting_worker()._iterator._shutdown_workers()
        lasting_worker.cache_clear()


@pytest.fixture(autouse=True)
def _fresh_pool(monkeypatch):
    monkeypatch.setattr(pinning, "_warned", False)
    monkeypatch.setattr(fallbacks, "_counts", Counter())
    monkeypatch.setattr(early_copy, "LEAST_ROW_BYTES", 1)  # so that small tests fill in place
    monkeypatch.setattr(early_copy, "LEAST_FIELD_BYTES", _core.SMALL_BYTES)
    gc.collect()
    shared_cache.free_dead_references()  # in torch 2.4 these keep a storage's buffer
    fastcollate.configure()
    fastcollate.empty_cache()
    yield
    fastcollate.configure()


@pytest.fixture(params=_core.supported_kernels())
def kernel(request):
    before = _core.kernel()
    _core.use_kernel(request.param)
    yield
    _core.use_kernel(before)


@pytest.fixture(params=["exchange-api", "attributes"])
def reader(request):
    """Both ways to read and make tensors: the second is that of an older torch."""
    tensors.bind(use_exchange_api=request.param == "exchange-api")
    yield
    tensors.bind()


@pytest.fixture(autouse=True)
def untimed_redirecting(monkeypatch):
    """Keeps the clock out of the choice to redirect a dataset's calls, so that tests can see it."""
    monkeypatch.setattr(pacing, "CHEAP_SECONDS", 0)
