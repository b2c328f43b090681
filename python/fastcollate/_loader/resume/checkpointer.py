"""A loader's ``state_dict`` and ``load_state_dict``."""

import copy
import math
import warnings
import weakref
from collections.abc import Iterable
from typing import ClassVar

from ..._batch.comparing import same
from ..._compat import callers
from ..._errors import ArgumentError
from ..config import LoaderConfig
from . import formats, other_rank
from .loops import Loop
from .objects import Frozen, is_stateful, load_into, nested_samplers
from .order import Order
from .progress import Progress, dataset_state, variables_of
from .random_states import GLOBAL, Name, Path, States
from .readers import State
from .search import Lookup
from .stream_recorder import load_between_epochs
from .variables import Counters, Variables


class _Loaded:
    """A state that has been loaded, and the loop that has started from it, if one has."""

    def __init__(self, state: State, given: State) -> None:
        self.state, self.given = state, given  # `given` may be another rank's
        self.loop: Loop | None = None
        self.peeks: set[callers.Line | None] = set()
        self.checkpoint = _Checkpoint.of(self)


class _Checkpoint:
    """The states that were saved at one moment, and loaded together into several loaders.

    They share the global generators and maybe others, which only the first loop may restore.
    """

    _latest: ClassVar[weakref.WeakSet["_Checkpoint"]] = weakref.WeakSet()

    def __init__(self, random: list[object]) -> None:
        self._random = random
        self._loops: list[tuple[Loop, State, list[object]]] = []

    @classmethod
    def of(cls, loaded: _Loaded) -> "_Checkpoint":
        random = list(map(loaded.given["random"].get, GLOBAL))
        found = (each for each in cls._latest if each._random == random and not each._loops)
        checkpoint = next(found, None) or cls(random)
        cls._latest.add(checkpoint)
        return checkpoint

    def add(self, loop: Loop, state: State, generators: Iterable[object]) -> None:
        self._loops.append((loop, state, list(generators)))

    def generators_in_use(self) -> set[int]:
        """Returns the ids of the generators that a resumed loop has begun to draw from."""
        return {id(each) for loop, _, used in self._loops if not loop.is_peek() for each in used}

    def has_had_a_peek(self) -> bool:
        return any(loop.is_peek() for loop, _, _ in self._loops)

    def has_trained_without(self, state: State) -> bool:
        """Returns whether training has gone on from one of the other states."""
        return any(
            loop.trains and loop.batches and not loop.is_peek() and not same(other, state)
            for loop, other, _ in self._loops
        )


class Checkpointer:
    """Follows one loader's loops. It does not refer to the loader, which passes its settings in."""

    def __init__(self) -> None:
        self._counters: dict[Path, Counters] = {}
        self._origin: States | None = None
        self._loops: list[tuple[Loop, Progress, float | None]] = []  # with Lightning's length
        self._loaded: _Loaded | None = None
        self._epochs_since_loading = math.inf

    def _variables(self, config: LoaderConfig) -> Variables:
        variables = variables_of(config, self._counters)
        if self._origin is None:
            has_ranks = formats.rank_of(config) is not None
            self._origin = other_rank.fingerprints(variables) if has_ranks else {}
        return variables

    # Saving.

    def waiting_state(self) -> State | None:
        """Returns the loaded state from which the next loop will start, if there is one."""
        if (loaded := self._loaded) is None:
            return None
        if loaded.loop is None:
            return loaded.given
        was_peek = loaded.loop.is_peek() and not loaded.checkpoint.generators_in_use()
        return loaded.given if was_peek else None

    def save(self, config: LoaderConfig, workers: object) -> State:
        """Returns the state, in the form that `formats` describes."""
        if (state := self.waiting_state()) is not None:
            return formats.pack(copy.deepcopy(state))
        variables = self._variables(config)
        state = formats.describe(config) | {"workers": workers, "origin": self._origin}
        state |= {"random": variables.capture(), "epoch": None, "next": None}
        loop, progress, length = self._loop_that_counts()
        is_over = True
        if loop is not None and progress is not None and not progress.finished:
            # Lightning counts the batches, and never asks for one past the last.
            is_over = progress.number(progress.count) == length
            is_over = is_over or loop.is_peek() or loop.was_left_inside_another()
            state["epoch"] = None if is_over else progress.state()
        if is_over and length is not None:
            # A resumed Lightning run asks for its iterator before it sets the sampler's epoch.
            for name in _epochs_set_from_outside(variables, state["random"]):
                if "batch_sampler" in name:  # Only its wrapper knows whether it gets that epoch.
                    del state["random"][name]
                else:
                    state["random"][name] += name[0] == "sampler"
        if is_over or (loop is not None and loop.was_left_alone()):
            state["next"] = _start_of_next_epoch(config, progress)
        return formats.pack(copy.deepcopy(state))

    def _loop_that_counts(self) -> tuple[Loop | None, Progress | None, float | None]:
        """Returns the latest loop, or a running one that the latest has only interrupted."""
        if len(self._loops) > 1:
            (earlier, progress, _), (latest, own, _) = self._loops
            if progress is not own and not earlier.is_left() and latest.is_peek():
                return self._loops[0]
        return self._loops[-1] if self._loops else (None, None, None)

    # Loading.

    def clear(self) -> None:
        """Forgets the loops so far, and any loaded state."""
        self._loops, self._loaded = [], None

    def load(self, config: LoaderConfig, state: State) -> None:
        """Restores the variables, and keeps the rest of the state for the next loop."""
        variables = self._variables(config)
        if (misfit := formats.misfit(state, config)) is not None:
            if not callers.called_by_lightning():
                raise ArgumentError(misfit)
            # Lightning loads the state unasked, and with torch's loader the run would go on.
            warnings.warn(f"fastcollate: {misfit} A new epoch begins.", stacklevel=2)
            state = state | formats.describe(config) | {"rank": state["rank"], "epoch": None}
            state["random"] = {n: each for n, each in state["random"].items() if n in GLOBAL}
            state["next"] = {"workers": None, "dataset": [], "samplers": [], "order": None}
        self.expect(config, copy.deepcopy(state))
        assert self._loaded is not None
        _restore(config, variables, self._loaded.state)

    def expect(self, config: LoaderConfig, state: State) -> None:
        """Has the next loop start from a state whose variables have been restored already."""
        own = state
        if state["rank"] != formats.rank_of(config):
            self._variables(config)
            own = other_rank.adapt(state, self._origin or {}, bool(config.processes))
        self.clear()
        self._loaded = _Loaded(own, state)

    def share_loaded_state(self, other: "Checkpointer") -> None:
        """Has the next loop of another loader over the same objects start as this one's would."""
        if self.waiting_state() is not None:
            other._loaded, other._origin = copy.copy(self._loaded), self._origin
            other._counters = self._counters

    # Iterating.

    def will_resume(self) -> bool:
        """Returns whether the loop that is being started goes on from a loaded state."""
        loaded = self._loaded
        # A line that peeks again and again is the program's way to take batches.
        if loaded and (self.waiting_state() is None or callers.iterating_line() in loaded.peeks):
            self._loaded = None
        if self._loops:
            loop, progress, _ = self._loops[-1]
            if progress.keeps_workers:
                loop.hand_over()
        return self._loaded is not None

    def begin(
        self, config: LoaderConfig, quicker: Iterable[object]
    ) -> tuple[Progress, Iterable[object]]:
        """Returns the progress of a new iterator, and the sampler that it is to use."""
        variables, loaded = self._variables(config), self._loaded if self.will_resume() else None
        self._epochs_since_loading = 0 if loaded else self._epochs_since_loading + 1
        progress = Progress(config, self._counters, may_be_spent=self._epochs_since_loading < 2)
        sampler = progress.follow(quicker)
        if loaded is None:
            return progress, sampler
        state, checkpoint = loaded.state, loaded.checkpoint
        if loaded.loop is not None:  # a peek
            _restore(config, variables, state)
        if state["epoch"] is None:
            if checkpoint.has_had_a_peek():
                _restore_unused(variables, _globals(state["random"]), checkpoint)
        elif state["next"] is not None and checkpoint.has_trained_without(state):
            _load_objects(config, state["next"])
        else:
            # The program may have drawn, or called ``set_epoch``, since it loaded the state.
            _restore_unused(variables, state["random"], checkpoint)
            progress.resume(state["epoch"], state["random"].keys())
            return progress, sampler
        _abandon_order(config, variables, state["next"]["order"])
        if state["next"]["workers"] is not None and config.persistent_workers:
            progress.resume_workers(state["next"]["workers"])
        return progress, sampler

    def follow(self, loop: Loop, progress: Progress, length: float | None) -> None:
        """Notes a loop that has begun. `length`: the batches that Lightning will take from it."""
        interrupted = [self._loop_that_counts()] if self._loops else []
        self._loops = [*interrupted, (loop, progress, length)]  # type: ignore[list-item]
        if (loaded := self._loaded) is not None:
            loaded.loop = loop
            loaded.peeks.add(loop.line)
            generators = GLOBAL | progress.variables.generators()
            loaded.checkpoint.add(loop, loaded.state, generators.values())


def _globals(states: States) -> States:
    return {name: state for name, state in states.items() if name in GLOBAL}


def _samplers(config: LoaderConfig) -> list[object]:
    return [] if config.is_iterable else nested_samplers(config.index_sampler)


def _start_of_next_epoch(config: LoaderConfig, progress: Progress | None) -> State:
    samplers, order = _samplers(config), None
    if progress and progress.order is not None and not progress.finished:
        # A state from the middle of an epoch would be taken for the place to go on from.
        stateful = any(map(is_stateful, samplers))
        order = progress.order.state_for_leaving() if stateful else None
    return {
        "workers": progress and progress.state_of_workers(),
        "dataset": dataset_state(config).states(),
        "samplers": [] if order else Frozen.of(*samplers).states(),
        "order": order,
    }


def _load_objects(config: LoaderConfig, following: State) -> None:
    following = copy.deepcopy(following)  # They may keep and change what they are given.
    for sampler, state in zip(_samplers(config), following["samplers"], strict=False):
        load_into(sampler, state)
    for state in following["dataset"]:
        (load_between_epochs if config.is_iterable else load_into)(config.dataset, state)


def _epochs_set_from_outside(variables: Variables, states: States) -> dict[Name, int]:
    """Returns the present value of each of those counters that has a ``set_epoch``."""
    find = Lookup(variables.roots)
    owners = {n: find(n[:-1]) for n in states if isinstance(n, tuple) and n[-1] == "epoch"}
    settable = {name: owner for name, owner in owners.items() if hasattr(owner, "set_epoch")}
    return {name: getattr(owner, "epoch", 0) for name, owner in settable.items()}


def _restore(config: LoaderConfig, variables: Variables, state: State) -> None:
    """Does what must come before the program goes on, and calls ``set_epoch`` for a new epoch."""
    random = dict(state["random"])
    if not config.processes:
        variables.awaken_dataset(random)
    if state["epoch"] is None:
        for name, now in _epochs_set_from_outside(variables, random).items():
            random[name] = max(random[name], now)  # The program may have set the next already.
        _load_objects(config, state["next"])
    variables.rewind(random)


def _restore_unused(variables: Variables, states: States, checkpoint: _Checkpoint) -> None:
    in_use = checkpoint.generators_in_use()
    generators: dict[Name, object] = GLOBAL | variables.generators()
    taken = {name for name, generator in generators.items() if id(generator) in in_use}
    variables.restore({name: state for name, state in states.items() if name not in taken})


def _abandon_order(config: LoaderConfig, variables: Variables, state: State | None) -> None:
    """Leaves samplers that have their own state as a loop did that stopped at that place."""
    if state is not None:
        order = Order(config.index_sampler, config.index_sampler, variables, int)
        with variables.preserved():
            order.resume(state, state["drawn"], (), {})
