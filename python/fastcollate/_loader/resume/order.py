"""Follows the sampler, so that an epoch's order can be drawn again."""

import copy
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, cast

from torch.utils.data import BatchSampler

from . import random_states
from .objects import Budget, Frozen, Placed, is_stateful, load_into, nested_samplers
from .random_states import GLOBAL, Name, States
from .readers import State
from .search import TORCH_SAMPLERS
from .variables import ORDER_ROOTS, Variables, is_counter


def _digest(indices: Any) -> int | None:
    """Returns a checksum of one batch's indices, or None if they are not numbers or strings."""
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    values = list(values) if isinstance(values, (list, tuple, range)) else [values]
    if not set(map(type, values)) <= {int, str}:
        values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    return zlib.crc32(repr(values).encode()) if set(map(type, values)) <= {int, str} else None


class _Watched:
    """Passes for a ``BatchSampler`` in its ``__iter__``, and shows the iterator that it takes."""

    def __init__(self, batches: BatchSampler, opened: Callable[[object], None]) -> None:
        self._batches, self._opened, self.sampler = batches, opened, self

    def __iter__(self) -> Iterator[int]:
        self._opened(iterator := iter(self._batches.sampler))
        return iterator

    def __getattr__(self, name: str) -> object:
        return getattr(self._batches, name)


class _Snapshot(NamedTuple):
    """The samplers that have a ``state_dict``, after so many batches."""

    at: int
    objects: Frozen  # the samplers, the outermost one's iterator, and that of the one inside it
    random: States  # the generators that the sampler keeps drawing from after its first batch


class Order:
    """Stands in for the sampler, and passes each ``iter``, ``next`` and ``len`` on to it once.

    Args:
        sampler: The user's sampler or batch sampler.
        quicker: Gives the same indices, and is used in its place.
        received: Returns how many batches the loop has had without a gap.
    """

    def __init__(
        self,
        sampler: object,
        quicker: Iterable[object],
        variables: Variables,
        received: Callable[[], int],
    ) -> None:
        self._samplers, self._quicker = nested_samplers(sampler), quicker
        self._variables, self._received = variables, received
        self._are_torchs = all(type(each) in TORCH_SAMPLERS for each in self._samplers)
        self._budget = Budget()
        # Some samplers take a state from an epoch's end for an order to skip all of the next.
        self.may_be_spent = False
        self.restart()

    def restart(self) -> None:
        self._drawn, self._exhausted, self._is_resumed = 0, False, False
        self._opening: States = {}  # the counters before ``iter``, and the generators that it used
        self._drawing: States | None = None  # likewise before the first ``next``
        self._used: list[Name] = []  # the generators that either drew from
        self._steady: list[Name] = []  # the global ones that the second ``next`` drew from
        self._after_first: States = {}
        self._first_digest: int | None = None
        self._last: object = None
        self._snapshots: deque[_Snapshot] = deque()
        self._ahead: deque[object] = deque()  # drawn again for a resumed run, and not yet asked for
        self._is_quiet = False  # whether `next` has nothing to do but to count

    def __len__(self) -> int:
        return len(self._quicker)  # type: ignore[arg-type]

    def __iter__(self) -> "Order":
        if not self._is_resumed:
            before = self._capture()
            objects = Frozen.of(*self._samplers)  # Some have a state only once they are iterated.
            self._open(Frozen() if objects.failure else objects, load=False)
            self._used = []
            self._opening = self._note_use(before, lambda name, state: is_counter(state))
        return self

    def __next__(self) -> object:
        if not self._is_quiet:
            return self._ahead.popleft() if self._ahead else self._draw()
        try:
            self._last = indices = next(self._source)
        except StopIteration:
            self._exhausted = True
            raise
        self._drawn += 1
        return indices

    def _generators(self) -> dict[Name, object]:
        shared: dict[Name, object] = {"torch": GLOBAL["torch"]} if self._are_torchs else GLOBAL
        return shared | self._variables.generators(ORDER_ROOTS)

    def _capture(self) -> States:
        return self._variables.capture(self._generators(), ORDER_ROOTS)

    def _note_use(self, before: States, keeps: Callable[[Name, object], bool]) -> States:
        """Notes which generators have drawn. Returns their earlier states, and those to keep."""
        self._after_first = self._capture()
        used = random_states.changed(before, self._after_first)
        self._used += [name for name, state in used.items() if not is_counter(state)]
        return {name: state for name, state in before.items() if keeps(name, state)} | used

    def _open(self, objects: Frozen, *, load: bool) -> None:
        """Calls ``iter``. The samplers have those states, or with `load` are given them."""
        count, source = len(self._samplers), self._quicker
        states = objects.states() if load else []
        states += [None] * (count + 2 - len(states))
        placed = list(map(Placed, self._samplers, states))
        self._objects = followed = [*self._samplers, None, None]

        def opened(depth: int, iterator: object) -> None:
            placed[depth].iterated(iterator)
            if is_stateful(iterator) and not any(iterator is each for each in followed):
                followed[count + depth] = iterator
                load_into(iterator, states[count + depth])

        inner_is_stateful = type(source) is BatchSampler and is_stateful(source.sampler)
        if inner_is_stateful:
            watched = _Watched(cast(BatchSampler, source), lambda iterator: opened(1, iterator))
            self._source: Iterator[object] = BatchSampler.__iter__(cast(BatchSampler, watched))
        else:
            self._source = iter(source)
            opened(0, self._source)
        # Any other wrapper may read ahead, so the states inside it do not tell its own place.
        self._has_place = inner_is_stateful or is_stateful(source) or is_stateful(self._source)
        self._snapshots = deque([_Snapshot(self._drawn, objects, {})])

    def _draw(self) -> object:
        """Draws one batch's indices, and notes what a later run needs in order to repeat that."""
        tells_steady = self._has_place and self._drawn == 1
        before = random_states.capture() if tells_steady else {}
        try:
            self._last = indices = next(self._source) if self._drawn else self._draw_first()
        except StopIteration:
            self._exhausted = True
            raise
        self._drawn += 1
        if tells_steady:
            self._steady = list(random_states.changed(before, random_states.capture()))
        if self._has_place and self._budget.allows_one():
            self._take_snapshot()
            self._budget.charge()
        self._is_quiet = not (self._has_place or self._ahead)
        return indices

    def _draw_first(self) -> object:
        may_be_spent = self.may_be_spent and any(map(is_stateful, self._samplers))
        before, self.may_be_spent = self._capture(), False
        try:
            indices = next(self._source)
            digest = _digest(indices)
            if may_be_spent and self._first_digest not in (None, digest):
                raise StopIteration
        except StopIteration:
            if not may_be_spent:
                raise
            self._variables.rewind(self._opening, ORDER_ROOTS)
            self._open(Frozen(), load=False)
            self._variables.restore(before)
            digest = _digest(indices := next(self._source))
        self._first_digest = digest
        self._drawing = self._note_use(before, lambda name, _: name not in GLOBAL)
        return indices

    def _has_run_out(self) -> bool:
        """Returns whether the sampler may be past its end, with the state of its next epoch."""
        batches, kind = self._samplers[0], type(self._samplers[0])
        fills = getattr(kind, "__iter__", None) is BatchSampler.__iter__
        fills |= kind.__module__.startswith("torchdata.") and isinstance(batches, BatchSampler)
        return self._exhausted or (fills and len(cast(list[int], self._last)) < batches.batch_size)

    def _take_snapshot(self) -> None:
        # One batch cannot tell a generator that opens the epoch from one that serves every batch.
        if self._drawn <= bool(self._used) or self._last is None or self._has_run_out():
            return
        now = random_states.capture(self._generators())
        drawn = random_states.changed(now, self._after_first)
        steady = {n: state for n, state in drawn.items() if n not in GLOBAL or n in self._steady}
        self._snapshots.append(_Snapshot(self._drawn, Frozen.of(*self._objects), steady))
        # One more may be wanted, by a loader that reads ahead of the loop.
        while len(self._snapshots) > 1 and self._snapshots[1].at < min(
            self._received(), self._drawn
        ):
            self._snapshots.popleft()

    def state(self, received: int) -> State:
        """Returns what `resume` needs for a loop that has had so many batches."""
        if self._has_place and self._drawn == received:  # The loop may have changed the sampler.
            self._take_snapshot()
        return self._state(received)

    def _state(self, received: int) -> State:
        earlier = [each for each in self._snapshots if each.at <= received]
        at, objects, steady = earlier[-1] if earlier else self._snapshots[0]
        return {
            "opening": self._opening,
            "drawing": self._drawing,
            "used": self._used,
            "at": at,
            "states": objects.states(),
            "steady": steady,
            "ran_out": False,
            "drawn": self._drawn,
            "exhausted": self._exhausted,
            "first": self._first_digest,
            "last": None if self._exhausted else _digest(self._last),
        }

    def state_for_leaving(self) -> State:
        """Returns a state with which `resume` draws up to this place, and no further."""
        return self._state(self._drawn - 1)

    def resume(self, state: State, received: int, later: Collection[int], kept: States) -> None:
        """Brings the sampler to where it was, without loading the batches that it gives.

        The caller restores the variables in `kept` afterwards. This takes out those that it has
        rightly moved further.
        """
        self.restart()
        self._is_resumed, self._drawn, self._first_digest = True, state["at"], state["first"]
        self._opening, self._used = state["opening"], list(state["used"])
        self._variables.rewind(self._opening, ORDER_ROOTS)
        self._open(Frozen.holding(state["states"]), load=True)
        self.may_be_spent = not state["at"]
        if state["drawing"] is None:
            return
        drawing, steady = state["drawing"], state["steady"]
        goal = state["drawn"] + state["exhausted"]
        if state["at"]:
            self._drawing, self._steady = drawing, [name for name in steady if name in GLOBAL]
            self._after_first = {n: each for n, each in kept.items() if n not in steady}
            self._snapshots[0] = self._snapshots[0]._replace(random=steady)
            drawing = {name: each for name, each in drawing.items() if not is_counter(each)}
            if goal == state["at"]:  # Its first draw may shuffle, and must meet the same states.
                goal, steady = goal + 1, {n: kept.pop(n, each) for n, each in steady.items()}
        self._variables.restore(drawing | steady)
        if state["ran_out"]:
            self._source = iter(())
        if not self._draw_again(goal, state, received, later):
            warnings.warn(
                f"fastcollate: {type(self._samplers[-1]).__name__} does not repeat its order, so "
                "the rest of this epoch differs from the run that was saved. Give the sampler a "
                "generator of its own, or state_dict and load_state_dict.",
                stacklevel=2,
            )

    def _draw_again(self, goal: int, state: State, received: int, later: Collection[int]) -> bool:
        """Returns whether the batches are those that the saved run drew, as far as is known."""
        repeats = True
        while self._drawn < goal and not self._exhausted:
            try:
                indices = next(self) if self._is_quiet else self._draw()
            except StopIteration:
                break
            if isinstance(indices, Iterator):  # The next batch may begin where this one ends.
                indices = list(indices)
            elif self._drawn == state["drawn"] and state["last"] is not None:
                repeats = _digest(indices) == state["last"]
            if self._drawn > received and self._drawn - 1 not in later:
                self._ahead.append(copy.copy(indices))  # The sampler may refill its list.
            self._is_quiet &= not self._ahead
        return repeats and state["first"] in (None, self._first_digest)
