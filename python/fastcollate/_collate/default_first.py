"""Builds the batch in place for a user's collate function that begins with ``default_collate``.

The user's own function runs. In place of the samples it gets a `PendingBatch`, for which torch's
``default_collate`` returns our batch. That is exact only if the function does nothing else with the
samples, which a subclass finds out from its source.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._batch.skeleton import BatchSkeleton, as_samples
from .._compat import modes
from .._compat import tensors as plain_tensors
from .._compat.eager import eager
from .._compat.pending_batch import PendingBatch
from .._errors import Declined
from .._guards import Guards
from .._memory import fallbacks
from .api import DefaultCollate
from .intercepting import Intercepting, call_intercepting
from .stand_in import state_of

# The user's code gets this batch, and under torch that is never pinned.
UNPINNED = DefaultCollate(pin_memory=False)


class DefaultFirst(Intercepting):
    """Stands in for such a function. While it is no longer one, this is a plain `Intercepting`."""

    @staticmethod
    def check_original(original: object, guards: Guards) -> None:
        """Raises `Declined` unless the original, as it is now, may get a `PendingBatch`."""
        raise NotImplementedError

    @eager
    def __call__(self, *arguments: Any, **options: object) -> object:
        if len(arguments) != 1 or options:
            return call_intercepting(self, arguments, options)
        return collate_default_first(self, arguments[0])


def obstacle_in(stand_in: DefaultFirst) -> str:
    """Returns why the original needs real samples just now, or else an empty string."""
    state = state_of(stand_in)
    guards, obstacle = state.get("choice", (None, ""))
    if guards is None or not guards.hold():
        guards, obstacle = Guards(), ""
        try:
            type(stand_in).check_original(state["original"], guards)
            if not plain_tensors.growable:
                raise Declined("with this torch, our tensors could not be resized")
        except Declined as cause:
            obstacle = str(cause)
        state["choice"] = guards, obstacle
    return str(obstacle)


def pending(collate: Callable[[Any], object], samples: BatchSkeleton | list[Any]) -> PendingBatch:
    """Returns what ``default_collate`` turns into ``collate(samples)``."""
    rows = samples.rows if isinstance(samples, BatchSkeleton) else len(samples)
    return PendingBatch(functools.partial(collate, samples), rows)


def collate_default_first(stand_in: DefaultFirst, samples: Any) -> object:
    """Returns the original's result for those samples, or for that skeleton."""
    if type(samples) is BatchSkeleton or (type(samples) is list and samples):
        obstacle = modes.WATCHED if modes.torch_is_watching() else obstacle_in(stand_in)
        if not obstacle:
            return call_intercepting(stand_in, (pending(UNPINNED, samples),), {}, has_gained=True)
        fallbacks.count("collate function given samples", obstacle)
    return call_intercepting(stand_in, (as_samples(samples),), {})
