"""Shared by the `cuda` tests, which check values on the host: the stand-in runs no kernels."""

import gc

import pytest
import torch

import fastcollate
from support import intact

allow_slower_paths = pytest.mark.filterwarnings("ignore:fastcollate. a large field takes")


def arrived_intact(batch):
    """As `intact`, for a batch on the device, as the current stream sees it."""
    return all(field.is_cuda for field in batch) and intact([field.cpu() for field in batch])


def keep_stream_busy():
    """For about ten milliseconds. The stand-in's streams are always behind."""
    torch.cuda._sleep(20_000_000)


def empty_caches():
    """Ours and torch's, so that no block of an earlier test is counted or reused."""
    gc.collect()
    torch.cuda.synchronize()
    fastcollate.empty_cache()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
