"""Follows the sampler, so that an epoch's order can be drawn again."""

import copy
import itertools
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils import data

from . import random_states
from .random_states import GLOBAL, States
from .recorder import Budget, Frozen, is_stateful, load_into

_NOTHING: Any = object()
_DRAW_FROM_TORCH = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


def nested(sampler: Any) -> list[Any]:
    """It, and those that it wraps."""
    found: list[Any] = []
    while sampler is not None and not any(sampler is each for each in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def own_generators(sampler: Any, of_loader: object) -> dict[str, Any]:
    found = {"loader": of_loader} if of_loader is not None else {}
    for depth, each in enumerate(nested(sampler)):
        for name, value in getattr(each, "__dict__", {}).items():
            if isinstance(value, random_states.KINDS) and value is not of_loader:
                found[f"{depth}.{name}"] = value
    return found


def states_of(samplers: list[Any]) -> list[Any]:
    return Frozen.of(*samplers).states() if any(map(is_stateful, samplers)) else []


def _digest(indices: Any) -> int | None:
    """None for indices that are not numbers or strings."""
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    values = values if isinstance(values, (list, tuple, range)) else [values]
    values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    return zlib.crc32(repr(values).encode()) if set(map(type, values)) <= {int, str} else None


class _Watched:
    """A sampler that shows the iterator which a batch sampler has taken from it."""

    def __init__(self, sampler: Any, opened: Callable[[Any], None]) -> None:
        self._sampler, self._opened = sampler, opened

    def __iter__(self) -> Any:
        self._opened(iterator := iter(self._sampler))
        return iterator


class Order:
    """Stands in for the sampler, and calls it at the very moments that the loader would.

    Args:
        sampler: The user's.
        quicker: Gives the same indices.
        received: How many batches the loop has had without a gap. None if it gets each at once.
    """

    def __init__(
        self,
        sampler: Any,
        quicker: Iterable[Any],
        generator: object,
        received: Callable[[], int] | None,
    ) -> None:
        self._samplers, self._quicker, self._received = nested(sampler), quicker, received
        self._own = own_generators(sampler, generator)
        known = all(type(each) in _DRAW_FROM_TORCH for each in self._samplers)
        self._generators = ({"torch": GLOBAL["torch"]} if known else GLOBAL) | self._own
        self._resumed: Iterator[Any] | None = None
        self.may_be_spent = False  # it has been given the state that it had at an epoch's end
        self.restart()

    def restart(self) -> None:
        self.drawn, self.exhausted, self._resumed = 0, False, None
        self._start: dict[str, Any] = {}
        self._first: Any = _NOTHING
        self._snapshots: deque[tuple[int, Frozen]] = deque()  # each after so many batches

    def __len__(self) -> int:
        return len(self._quicker)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if self._resumed is not None:
            return self._resumed
        before, epochs = random_states.capture(self._generators), self._epochs()
        self._snapshots.clear()
        source = self._open([])
        self._start = {"epochs": epochs, "opening": self._used(before)}
        return self._from_the_start(source)

    def _epochs(self) -> list[int | None]:
        epochs = (getattr(each, "epoch", None) for each in self._samplers)
        return [epoch if type(epoch) is int else None for epoch in epochs]

    def _used(self, before: States) -> States:
        return random_states.changed(before, random_states.capture(self._generators))

    def _open(self, states: list[Any]) -> Iterator[Any]:
        """The states are those of the samplers, then of their two iterators."""
        count, source = len(self._samplers), self._quicker
        self._objects = objects = [*self._samplers, None, None]

        def opened(iterator: Any, position: int = count + 1) -> None:
            if is_stateful(iterator) and not any(iterator is each for each in objects):
                objects[position] = iterator
                load_into(iterator, states, position)

        for position, sampler in enumerate(self._samplers):
            load_into(sampler, states, position)
        self._after_loading = random_states.capture(self._own) if states else {}
        if type(source) is data.BatchSampler and is_stateful(source.sampler):
            source = copy.copy(source)
            source.sampler = _Watched(source.sampler, opened)
        opened(iterator := iter(source), count)
        self._stateful, self._budget = any(map(is_stateful, objects)), Budget()
        if self._stateful and not self._snapshots:
            self._snapshots.append((0, Frozen.of(*objects)))
        return iterator

    def _from_the_start(self, source: Iterator[Any]) -> Iterator[Any]:
        before, epochs = random_states.capture(self._generators), self._epochs()
        first = list(itertools.islice(source, 1))
        if self.may_be_spent and not first:
            self._snapshots.clear()
            first = list(itertools.islice(source := self._open([]), 1))
        self.may_be_spent = False
        if self._start["opening"] == {} and self._epochs() == epochs:
            self._start["epochs"] = epochs  # it may have been set since `iter`
        self._start["drawing"] = {name: before[name] for name in self._own} | self._used(before)
        self._first = copy.copy(first[0]) if first else _NOTHING
        yield from self._counted(itertools.chain(first, source))

    def _is_short(self, indices: Any) -> bool:
        """The sampler has then run out, and its state may be that of its next epoch."""
        batches = self._samplers[0]
        kind = type(batches)
        fills = getattr(
            kind, "__iter__", None
        ) is data.BatchSampler.__iter__ or kind.__module__.startswith("torchdata.")
        return (
            fills and isinstance(batches, data.BatchSampler) and len(indices) < batches.batch_size
        )

    def _counted(self, source: Iterator[Any]) -> Iterator[Any]:
        stateful = self._stateful
        for indices in source:
            self.drawn += 1
            if stateful and self._is_short(indices):
                self._start["last"] = self.drawn
            if stateful and (frozen := self._budget.spend(lambda: Frozen.of(*self._objects))):
                self._snapshots.append((self.drawn, frozen))
                # One more may be wanted, by a loader that reads ahead of the loop.
                received = (self._received() if self._received else self.drawn) - 1
                while len(self._snapshots) > 1 and self._snapshots[1][0] <= received:
                    self._snapshots.popleft()
            yield indices
        self.exhausted = True

    def state(self, received: int) -> dict[str, Any]:
        at, frozen = 0, Frozen()
        for position, snapshot in self._snapshots:
            at, frozen = (position, snapshot) if position <= received else (at, frozen)
        first = self._start.get("first") if self._first is _NOTHING else _digest(self._first)
        return self._start | {"first": first, "at": at, "states": frozen.states()}

    def final_states(self) -> list[Any]:
        return states_of(self._samplers)

    def resume(self, state: dict[str, Any], skipped: int, later: set[int], same_rank: bool) -> None:
        """Draws the batches that have been received, without loading them."""
        if "opening" not in state:
            return
        now = random_states.capture()
        for sampler, epoch in zip(self._samplers, state["epochs"], strict=False):
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            elif epoch is not None and "epoch" in getattr(sampler, "__dict__", ()):
                sampler.epoch = epoch
        self._start, self.drawn = dict(state), state["at"]
        if state["states"]:
            self._snapshots.append((state["at"], Frozen.holding(state["states"])))
        random_states.restore(state.get("drawing", {}) | state["opening"], self._generators)
        before = random_states.capture(self._generators)
        source = self._open(state["states"])
        if "drawing" not in state:
            random_states.restore(now)
            self._resumed, self.may_be_spent = self._from_the_start(source), True
            return
        source = iter(()) if state.get("last") == self.drawn else source
        # A generator that the sampler has set from its own state is where it should be.
        loaded = random_states.changed(self._after_loading, before) if self.drawn else {}
        rewound = {name: each for name, each in state["drawing"].items() if name not in loaded}
        random_states.restore(rewound, self._generators)
        first = list(itertools.islice(source, 1))
        if not (first or skipped):
            self._snapshots.clear()
            first = list(itertools.islice(source := self._open([]), 1))
        differs = same_rank and first and not self.drawn and _digest(first[0]) != state["first"]
        after_first, source = random_states.capture(), itertools.chain(first, source)
        self.drawn += sum(1 for _ in itertools.islice(source, skipped - self.drawn))
        drawn_since = random_states.changed(after_first, random_states.capture())
        random_states.restore(now)
        if differs or drawn_since:
            warnings.warn(
                f"fastcollate: {type(self._samplers[-1]).__name__} does not repeat its order, so "
                "the rest of this epoch differs from the run that was saved. Give the sampler a "
                "generator of its own, or state_dict and load_state_dict.",
                stacklevel=2,
            )
        rest = self._counted(source)
        self._resumed = (each for each in rest if self.drawn - 1 not in later) if later else rest
