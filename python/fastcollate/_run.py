"""What ``fastcollate run`` does in the script's own processes, and its report.

`_compat/startup` calls this as torch's loaders and their iterators are made. A loader is never
changed. Only its iterators get the faster dataset and collate function.
"""

import atexit
import dataclasses
import json
import multiprocessing
import os
import sys
import textwrap
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ._memory import fallbacks, stores
from ._optimize.plan import Plan
from ._tuning.checking import check_batches
from ._user_code.callees import is_installed

SETTINGS = "FASTCOLLATE_RUN"  # the variable in which the command passes its options
_SMALL_SHARE = 0.05


@dataclasses.dataclass
class Waiting:
    """The time that a script has spent in the loaders which one of its lines has made."""

    explanation: str
    seconds: float = 0
    batches: int = 0


class _Parts:
    """A loader's own dataset and collate function, and the faster ones for its iterators.

    Those may refer to the loader, so a strong reference from a `Run` would keep it and its workers
    for ever. This object refers to itself instead, and so lasts until it is collected as garbage.
    """

    def __init__(self, loader: DataLoader[Any], plan: Plan) -> None:
        self._own = loader.dataset, loader.collate_fn
        self.faster = plan.dataset, plan.collate_fn
        self.itself: _Parts | None = self

    def are_of(self, loader: DataLoader[Any]) -> bool:
        return loader.dataset is self._own[0] and loader.collate_fn is self._own[1]


class _Account:
    """Plans for one loader, and plans again if its parts have changed or have been collected."""

    waiting: Waiting

    def __init__(self, run: "Run", place: str) -> None:
        self._run, self._place = run, place
        self._parts: Callable[[], _Parts | None] = lambda: None
        self._checked: tuple[int, int] | None = None

    def parts_for(self, loader: DataLoader[Any]) -> _Parts:
        """Returns the parts for an iterator of the loader, which should hold on to them."""
        if (parts := self._parts()) is not None and parts.are_of(loader):
            return parts
        self.release()
        plan, run, ids = Plan(loader), self._run, (id(loader.dataset), id(loader.collate_fn))
        if run.check and ids != self._checked:
            check_batches(loader, plan, run.check)
            self._checked = ids
        if run.cache_bytes is not None and plan.can_cache:
            plan.use_cache(run.store())
        explanation = plan.parts_explanation().replace("cache=", "--cache")
        self.waiting = run.places.setdefault((self._place, explanation), Waiting(explanation))
        self._parts = weakref.ref(parts := _Parts(loader, plan))
        run.is_first_rank &= _is_first_rank()
        return parts

    def release(self) -> None:
        """Lets the parts go with their last iterator, without waiting for a collection."""
        if (parts := self._parts()) is not None:
            parts.itself = None


def _place_of(caller: types.FrameType) -> str | None:
    """Returns the user's line that led to a new loader, or None if this package has made it."""
    if str(caller.f_globals.get("__name__")).startswith("fastcollate."):
        return None
    frame: types.FrameType | None = caller
    while frame is not None and is_installed(frame.f_code):
        frame = frame.f_back
    frame = frame or caller
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _is_first_rank() -> bool:
    """Returns whether this process speaks for its machine."""
    if (local := os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID"))) is not None:
        return local == "0"
    is_spawned = multiprocessing.parent_process() is not None
    has_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (is_spawned and has_rank and torch.distributed.get_rank())


class Run:
    """The loaders of one process.

    Args:
        started: When the process began, by ``time.perf_counter``.
    """

    def __init__(self, started: float) -> None:
        settings = json.loads(os.environ.get(SETTINGS, "{}"))
        self.cache_bytes: int | None = settings.get("cache")
        self.check: int = settings.get("check", 0)
        self.places: dict[tuple[str, str], Waiting] = {}
        self.is_first_rank = True
        self._started, self._pid = started, os.getpid()
        self._accounts: dict[int, _Account | None] = {}  # by the id of the loader
        self._store: stores.Store | None = None
        if not settings.get("quiet"):
            atexit.register(self._print_report)

    def store(self) -> stores.Store:
        """Returns the one cache that all loaders share."""
        assert self.cache_bytes is not None
        self._store = self._store or stores.new_store(self.cache_bytes)
        return self._store

    def note_loader(self, loader: object, caller: types.FrameType) -> None:
        self._keep(loader, _place_of(caller))

    def _keep(self, loader: object, place: str | None) -> None:
        self._accounts[id(loader)] = None if place is None else _Account(self, place)
        weakref.finalize(loader, self._forget, id(loader)).atexit = False

    def _forget(self, key: int) -> None:
        if (account := self._accounts.pop(key, None)) is not None:
            account.release()

    def account_of(self, loader: object) -> _Account | None:
        """Returns None for a loader that belongs to this package."""
        if id(loader) not in self._accounts:
            self._keep(loader, "an unknown line, as a copy of another")
        return self._accounts[id(loader)]

    def report(self) -> str:
        total = time.perf_counter() - self._started
        lines = [f"fastcollate: the run took {total:,.1f} s."]
        for (place, _), each in self.places.items():
            lines.append(f"The loader made at {place}:")
            lines.append(textwrap.indent(each.explanation, "  "))
            share = f"{each.seconds:,.1f} s, or {each.seconds / total:.0%} of the run"
            lines.append(f"  Waiting for its {each.batches:,} batches took {share}.")
        lines += (f"A slower path was taken: {cause}." for cause in fallbacks.causes()[:5])
        if self._store is not None:
            hits, misses, nbytes = self._store.native.counts()
            held = stores.size_in_words(nbytes)
            lines.append(f"The cache had {hits:,} hits and {misses:,} misses, and holds {held}.")
        if sum(each.seconds for each in self.places.values()) < _SMALL_SHARE * total:
            lines.append(
                "Loading is not the bottleneck, so a faster loader would gain little more."
            )
        return "\n".join(lines)

    def _print_report(self) -> None:
        if self.places and self.is_first_rank and os.getpid() == self._pid:
            print(self.report(), file=sys.stderr)
