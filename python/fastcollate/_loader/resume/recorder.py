"""Takes snapshots of a worker's dataset, and brings it back to one."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from . import random_states
from .objects import Budget, Frozen, load_into
from .random_states import GLOBAL, Name, Path, States
from .readers import Marked, Snapshot, WorkerRecord, can_be_saved
from .variables import Counters, Variables


class Recorder:
    """What the recorders of map-style datasets and of streams have in common.

    Args:
        resumed: For each worker, where its first epoch starts. It is empty for a new run.
        counters: As for `Variables`, if the dataset is the loader's own. None for a worker
            process, which has a copy of the dataset and global generators of its own.
    """

    def __init__(
        self,
        dataset: object,
        collate_fn: object,
        resumed: list[WorkerRecord],
        counters: dict[Path, Counters] | None,
    ) -> None:
        self._dataset, self._collate_fn, self._resumed = dataset, collate_fn, resumed
        self._in_worker_process, self._counters = counters is None, counters
        self._budget = Budget()
        self._known: States = {}  # the variables as the loader's process has them
        self._has_begun = False

    def _begin(self) -> WorkerRecord | None:
        """Starts an epoch. Returns the place to go back to, the first time in a resumed run."""
        self._counters = {} if self._counters is None else self._counters
        self._variables = Variables(
            self._counters, dataset=self._dataset, collate_fn=self._collate_fn
        )
        self._known, self._has_begun = {}, True
        resumed, self._resumed = self._resumed, []
        worker = get_worker_info() if len(resumed) > 1 else None
        return resumed[worker.id if worker else 0] if resumed else None

    def _own_generators(self) -> dict[Name, object]:
        """Returns the generators that only loading draws from."""
        return (GLOBAL if self._in_worker_process else {}) | self._variables.generators()

    def _changes(self, now: States) -> States:
        changes, self._known = random_states.changed(now, self._known), now
        return changes

    def _dataset_state(self) -> Frozen:
        return Frozen.of(self._dataset)

    def between_epochs(self) -> Marked | None:
        """Returns what the dataset takes into the next epoch, unless it has not been read yet."""
        if not self._has_begun:
            return None
        random = self._variables.capture(self._own_generators())
        return Marked(None, [Snapshot(random, self._dataset_state())])


class MapRecorder(Recorder):
    """Records a map-style dataset. Call `begin` before each epoch, and `mark` after each task."""

    def begin(self, load: Callable[[Any], object]) -> None:
        """`load` does a task again, given its indices."""
        is_first, start = not self._has_begun, self._begin()
        if start is not None:
            with self._variables.preserved({} if self._in_worker_process else GLOBAL):
                self._variables.awaken_dataset(start.snapshot.random)
                load_into(self._dataset, start.snapshot.objects.state(0))
                self._variables.restore(start.snapshot.random)
                for indices in start.since:
                    with contextlib.suppress(Exception):  # The loop has had this error already.
                        load(indices)
        elif is_first and self._in_worker_process:  # A resumed worker is seeded to these states.
            self._known = random_states.capture()

    def mark(self, result: object, indices: object) -> object:
        """Returns the task's result, with a snapshot if one is due."""
        if not self._budget.allows_one() and can_be_saved(indices):
            return result
        changes = self._changes(self._variables.capture(self._own_generators()))
        snapshot = Snapshot(changes, self._dataset_state())
        self._budget.charge()
        return Marked(result, [snapshot])
