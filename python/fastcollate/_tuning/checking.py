"""``check=N``: loads a loader's first batches both ways, and compares them.

Each way runs in a child process, from this process's state. So both start from the same random
states, and the dataset, the sampler and the generators here stay as they were.
"""

import itertools
import multiprocessing
import random
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from .._compat import loaders
from .._errors import ArgumentError, CheckError, UntouchableError
from .._optimize.plan import Plan
from .isolation import Isolation
from .snapshots import Snapshot, difference_between, snapshot_of

_LONGEST_SECONDS = 24 * 3600
_PASSED_ON = "num_workers", "worker_init_fn", "generator", "drop_last", "timeout", "prefetch_factor"


class _Loaded(NamedTuple):
    batches: list[Snapshot]  # The last is the name of an error's class, if there was one.
    indices: list[object]  # of each batch
    draws: tuple[object, ...]  # the next number of each global generator


class _Noting:
    """Passes a sampler's indices on, and keeps them."""

    def __init__(self, sampler: Iterable[object]) -> None:
        self._sampler, self.indices = sampler, list[object]()

    def __iter__(self) -> Iterator[object]:
        return map(self._note, iter(self._sampler))

    def _note(self, indices: object) -> object:
        self.indices.append(indices)
        return indices


class _Job(NamedTuple):
    dataset: object
    sampler: Iterable[object]
    is_batched: bool
    arguments: dict[str, Any]
    states: tuple[Any, Any, torch.Tensor]
    batches: int


def _load(job: _Job) -> _Loaded:
    sampler, batches = _Noting(job.sampler), list[Snapshot]()
    loader = loaders.stock_loader(job.dataset, sampler, job.is_batched, **job.arguments)
    random.setstate(job.states[0])  # A child starts with other states.
    np.random.set_state(job.states[1])
    torch.set_rng_state(job.states[2])
    try:
        batches.extend(map(snapshot_of, itertools.islice(loader, job.batches)))
    except (OSError, UntouchableError):
        raise  # It may come from the child's isolation.
    except Exception as error:
        built_in = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
        batches.append(snapshot_of(f"<{built_in.__name__} raised>"))
    return _Loaded(
        batches, sampler.indices, (random.random(), np.random.rand(), torch.rand(()).item())
    )


def _first_difference(ours: _Loaded, theirs: _Loaded, has_indices: bool) -> str:
    pairs = itertools.zip_longest(ours.batches, theirs.batches, fillvalue=snapshot_of("<no batch>"))
    for number, pair in enumerate(pairs):
        if (found := difference_between(*pair)) is None:
            continue
        where = f"batch {number}" + f", field {list(found.path)}" * bool(found.path)
        if has_indices and number < len(theirs.indices):
            indices: Any = theirs.indices[number]
            is_row = (
                isinstance(indices, list) and found.row is not None and found.row < len(indices)
            )
            where += f", index {indices[found.row]!r}" if is_row else f", indices {indices!r:.200}"
        return f"{where}: expected {found.theirs}, got {found.ours}"
    return "" if ours.draws == theirs.draws else "the random number generators end in other states"


def check_batches(loader: DataLoader[Any], plan: Plan, count: int) -> None:
    """Raises `CheckError` unless the plan gives the loader's own first batches."""
    name = type(loader.dataset).__name__
    if multiprocessing.current_process().daemon:
        warnings.warn(
            f"fastcollate cannot check the loader of {name}: the check needs child processes, "
            "which a daemonic process, such as a worker of a pool, may not start.",
            stacklevel=2,
        )
        return
    arguments = {key: vars(loader)[key] for key in _PASSED_ON if key in vars(loader)}
    if arguments.get("num_workers") in ("auto", 0):
        arguments |= {"num_workers": 0, "prefetch_factor": None, "timeout": 0}
    else:
        arguments["context"] = loader.multiprocessing_context
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    sampler, is_batched = loaders.index_sampler(loader), loader.batch_sampler is not None

    def load(dataset: object, collate_fn: object) -> _Loaded:
        job = _Job(
            dataset, sampler, is_batched, arguments | {"collate_fn": collate_fn}, states, count
        )
        try:
            return Isolation().run(_load, job, _LONGEST_SECONDS)
        except UntouchableError as error:
            cause = str(error).splitlines()[0].replace("tune", "check")
            raise ArgumentError(f"{cause}\nLeave out check.") from None

    has_indices = not isinstance(loader.dataset, IterableDataset)
    theirs, ours = load(loader.dataset, loader.collate_fn), load(plan.dataset, plan.collate_fn)
    if not (difference := _first_difference(ours, theirs, has_indices)):
        return
    if own := _first_difference(load(loader.dataset, loader.collate_fn), theirs, has_indices):
        warnings.warn(
            f"fastcollate cannot check the loader of {name}: it does not repeat itself even under "
            f"torch, from the same random states. Between two such runs, {own}.",
            stacklevel=2,
        )
        return
    raise CheckError(
        f"the optimized loader of {name} differs from torch's. In {difference}.\n"
        "This is a fault of fastcollate. Please report it, and use the original loader until then."
    )
