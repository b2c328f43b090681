"""Fails a workload whose first batches from fastcollate differ from torch's.

Each side loads in a fresh process, from the same seeds, and both have ended before any timing
begins. They iterate the very loaders that the trials time. ``optimize(check=N)`` would not do: it
leaves our loader and its workers out, and only warns if a dataset does not repeat itself.
"""

import itertools
import pickle
import random
from multiprocessing.connection import Connection

import numpy as np
import torch

from .._tuning.snapshots import Snapshot, difference_between, snapshot_of
from .runner import BenchmarkError, ContenderProcess
from .workload import OURS, Entry, Workload

_BATCHES = 6  # several from each of two workers, and two from the cache where an epoch has four


def _send_first_batches(workload: Workload, entry: Entry, pipe: Connection) -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    data = workload.data(workload.batch_size)
    loader = workload.contenders[entry.contender](data).loader
    if loader is None:
        raise TypeError("expected a trial with a loader, whose batches can be checked")
    epochs = itertools.chain(loader, loader)
    batches = [snapshot_of(batch) for batch in itertools.islice(epochs, _BATCHES)]
    pipe.send(pickle.dumps(batches))  # The pipe's own pickler would put tensors in shared memory.
    pipe.recv()


def _first_batches(workload: Workload, contender: str, threads: int | None) -> list[Snapshot]:
    with ContenderProcess(_send_first_batches, workload, Entry(contender), threads) as process:
        batches: list[Snapshot] = pickle.loads(process.answer())
    return batches


def check_batches(workload: Workload, threads: int | None = None) -> None:
    """Raises `BenchmarkError` unless our first batches equal those of the first goal's baseline."""
    baseline = workload.goals[0].baselines[0]
    ours, theirs = (_first_batches(workload, each, threads) for each in (OURS, baseline))
    pairs = itertools.zip_longest(ours, theirs, fillvalue=snapshot_of("<no batch>"))
    for number, pair in enumerate(pairs):
        if found := difference_between(*pair):
            raise BenchmarkError(
                f"{workload.name}: the batches of {OURS} differ from those of {baseline}. In batch "
                f"{number}, field {list(found.path)}: expected {found.theirs}, got {found.ours}."
            )
