"""Counts each time that a fast path is lost, and tells the user once for each cause.

A worker tells nothing itself. Its counts and causes travel with its next batch, so that they are
told once however many workers and epochs there are.
"""

import logging
import os
import threading
import warnings
from collections import Counter

from torch.utils.data import get_worker_info

LARGE_BYTES = 1 << 20  # of a field whose slower path is worth a warning

_logger = logging.getLogger("fastcollate")


Cause = tuple[str, str, bool]  # the key in stats()["fallbacks"], a detail, and whether to warn

_lock = threading.RLock()
_counts: Counter[Cause] = Counter()
_unsent: Counter[Cause] = Counter()


def count(reason: str, detail: str = "", nbytes: int = 0) -> None:
    """`nbytes` is the size of the field, where the fallback makes it slower than it need be."""
    add((reason, detail, nbytes >= LARGE_BYTES), 1)


def add(cause: Cause, times: int) -> None:
    in_worker = get_worker_info() is not None
    with _lock:
        _counts[cause] = total = _counts[cause] + times
        if in_worker:
            _unsent[cause] += times
    if total == times and not in_worker:
        reason, detail, costly = cause
        text = f"{reason} ({detail})" if detail else reason
        _logger.info("taking a slower path: %s", text)
        if costly:
            warnings.warn(f"fastcollate: a large field takes a slower path: {text}", stacklevel=1)


def take_unsent() -> dict[Cause, int]:
    """What this worker has counted since it was last asked."""
    with _lock:
        unsent = dict(_unsent)
        _unsent.clear()
    return unsent


def causes() -> list[str]:
    """Returns each cause in words, the commonest first."""
    with _lock:
        found = [cause for cause, _ in _counts.most_common()]
    return [f"{reason} ({detail})" if detail else reason for reason, detail, _ in found]


def totals() -> dict[str, int]:
    by_reason: Counter[str] = Counter()
    with _lock:
        for (reason, _, _), times in _counts.items():
            by_reason[reason] += times
    return dict(by_reason)


def _start_over() -> None:
    global _lock
    _lock = threading.RLock()
    _counts.clear()
    _unsent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over)
