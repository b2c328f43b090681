"""How far the loop has come in an epoch, and that as a part of the loader's state."""

import hashlib
import weakref
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from ..._errors import ArgumentError
from ..config import LoaderConfig
from . import random_states
from .objects import Budget, Frozen, load_into
from .order import Order
from .random_states import GLOBAL, Name, Path, States
from .readers import Snapshot, State, WorkerRecord
from .recorder import MapRecorder
from .stream_recorder import StreamRecorder, state_between_epochs
from .variables import DATA_ROOTS, Counters, Variables


def variables_of(config: LoaderConfig, counters: dict[Path, Counters]) -> Variables:
    """Returns the variables of all the loader's parts, as they are in its own process."""
    return Variables(
        counters,
        generator=config.generator,
        sampler=None if config.is_iterable else config.index_sampler,
        dataset=config.dataset,
        collate_fn=config.collate_fn,
    )


def dataset_state(config: LoaderConfig) -> Frozen:
    """Returns the state of the loader's own dataset, unless workers read copies of it instead."""
    if config.processes:
        return Frozen()
    return (state_between_epochs if config.is_iterable else Frozen.of)(config.dataset)


class _Position(NamedTuple):
    received: int  # batches, up to the first that has not been
    later: list[int]  # those beyond it that have
    turn: int
    readers: list[WorkerRecord]
    dataset: Frozen
    random: States  # before a batch that this process has loaded ahead of the loop


class Progress:
    """Follows the epochs of one iterator. It outlives that, so it must hold no worker.

    Args:
        counters: As for `Variables`.
        may_be_spent: Whether the sampler or the stream has lately been given a state.
    """

    def __init__(
        self,
        config: LoaderConfig,
        counters: dict[Path, Counters] | None = None,
        may_be_spent: bool = False,
    ) -> None:
        self._config, self._counters = config, {} if counters is None else counters
        self._may_be_spent, self.keeps_workers = may_be_spent, config.persistent_workers
        self.variables = variables_of(config, self._counters)
        self.mode = f"{config.num_workers} {config.worker_method}" + " split" * config.split_batches
        self.readers = [WorkerRecord(config.is_iterable) for _ in range(config.processes or 1)]
        self.order: Order | None = None
        self.live: StreamRecorder | None = None  # for a stream that the loop itself reads
        self.after_next_batch: States = {}  # to restore once the first batch has been loaded again
        self._seeding: object = None  # the generator's state before it drew the workers' seed
        self._repeats_seed = self._resumes_readers = False
        self._held_generators: dict[Name, object] = {}
        self._budget = Budget()
        self.workers_to_ask: list[int] = []  # where they stopped in an epoch that was left early
        self.goes_on = False  # whether the workers stand for those of a saved run
        self._epoch = -1
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._epoch += 1
        self.count, self.turn, self.finished = 0, 0, False  # `turn`: the worker that is next
        self._beyond: set[int] = set()  # these and `count` number the batches of this iterator
        self._skipped, self._skipped_later = 0, list[int]()  # and these, those of the epoch
        self._held: _Position | None = None

    def restart(self) -> None:
        """Begins the next epoch of the same workers."""
        workers = range(0 if self.finished else self._config.processes)
        self.workers_to_ask = [n for n in workers if not self.readers[n].can_reach_its_last_read()]
        self._begin_epoch()
        for reader in self.readers:
            reader.restart()
        if self._config.uses_threads:
            self._note_start_of_thread()
        if self.order is not None:
            self.order.restart()

    def follow(self, quicker: Iterable[object]) -> Iterable[object]:
        """Returns what the iterator is to use as its sampler, in place of `quicker`."""
        if self._config.is_iterable:
            return quicker
        received = weakref.WeakMethod(self._received_in_epoch)
        sampler = self._config.index_sampler
        self.order = Order(sampler, quicker, self.variables, lambda: (received() or int)())
        self.order.may_be_spent = self._may_be_spent
        return self.order

    def _received_in_epoch(self) -> int:
        return self.number(self.count)

    def seed_generator(self, given: torch.Generator | None) -> torch.Generator | None:
        """Returns the generator from which the workers' seed is about to be drawn."""
        if not self._repeats_seed:
            self._seeding = random_states.state_of(given or torch.default_generator)
            return given
        self._repeats_seed = False
        return self.copy_of_seed_generator(given)

    def copy_of_seed_generator(self, given: torch.Generator | None) -> torch.Generator:
        """Returns a generator that gives the workers' seed again."""
        generator = torch.Generator(given.device if given else "cpu")
        random_states.set_state(generator, self._seeding)
        return generator

    def seed(self, *place: int) -> int:
        """Returns a seed that is the same for that place in the epoch, in every run."""
        seeding = self._seeding if isinstance(self._seeding, bytes) else b""
        key = repr((self._epoch, *place)).encode() + seeding
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")

    def _recorder_arguments(
        self,
    ) -> tuple[object, object, list[WorkerRecord], dict[Path, Counters] | None]:
        config = self._config
        resumed = [reader.copy() for reader in self.readers] if self._resumes_readers else []
        if config.uses_threads and not resumed:
            self._note_start_of_thread()
        return (
            config.dataset,
            config.collate_fn,
            resumed,
            None if config.processes else self._counters,
        )

    def map_recorder(self) -> MapRecorder:
        return MapRecorder(*self._recorder_arguments())

    def stream_recorder(self) -> StreamRecorder:
        read_by_loop = not self._config.num_workers
        return StreamRecorder(*self._recorder_arguments(), self._may_be_spent, read_by_loop)

    def _note_start_of_thread(self) -> None:
        """Takes a snapshot of the dataset before a thread reads ahead in it."""
        if self._config.is_iterable or self._config.num_workers == 1:
            random = self.variables.capture(self.variables.generators(DATA_ROOTS), DATA_ROOTS)
            self.readers[0].note([Snapshot(random, dataset_state(self._config))])

    def number(self, own: int) -> int:
        """Returns the place in the epoch of this iterator's batch."""
        number = self._skipped + own
        for skipped in self._skipped_later:
            number += skipped <= number
        return number

    def received(self, own: int) -> None:
        """Counts this iterator's batch as given to the loop."""
        if own != self.count:
            self._beyond.add(own)
            return
        self.count += 1
        while self.count in self._beyond:
            self._beyond.remove(self.count)
            self.count += 1

    def hold(self) -> None:
        """Keeps the state where it is, while a batch is loaded ahead of the loop."""
        random: States = {}
        if not self._config.num_workers:
            if self._budget.allows_one():
                self._held_generators = GLOBAL | self.variables.generators(DATA_ROOTS)
                self._budget.charge()
            random = self.variables.capture(self._held_generators, DATA_ROOTS)
        self._held = self._position(random)

    def finish(self) -> None:
        self.finished, self._held = True, None

    def note_stream(self) -> None:
        """Takes a snapshot of a stream that the loop itself reads."""
        if self.live is not None:
            self.readers[0].note(self.live.news(rationed=False))

    def _position(self, random: States) -> _Position:
        self.note_stream()
        received = self._received_in_epoch()
        beyond = [*map(self.number, self._beyond), *self._skipped_later]
        later = sorted(number for number in beyond if number >= received)
        readers = [reader.copy() for reader in self.readers]
        dataset = Frozen() if self._config.is_iterable else dataset_state(self._config)
        return _Position(received, later, self.turn, readers, dataset, random)

    def _workers_state(self, readers: list[WorkerRecord], epoch: int) -> State:
        return {
            "mode": self.mode,
            "number": epoch,
            "seeding": self._seeding,
            "readers": [reader.to_state() for reader in readers],
        }

    def state(self) -> State:
        """Returns the loop's place in this epoch."""
        position = self._held or self._position({})
        return self._workers_state(position.readers, self._epoch) | {
            "received": position.received,
            "later": position.later,
            "turn": position.turn,
            "dataset": position.dataset.states(),
            "random": position.random,
            "order": None if self.order is None else self.order.state(position.received),
        }

    def state_of_workers(self) -> State | None:
        """Returns what persistent workers would take into the next epoch, if it began now."""
        for reader in self.readers:
            reader.snapshot.objects.states()  # which raises if the dataset could not give one
        if not self._config.persistent_workers:
            return None
        readers = [reader.copy() for reader in self.readers if self._config.processes]
        for reader in readers:
            reader.restart()
        return self._workers_state(readers, self._epoch + 1)

    def resume_workers(self, state: State) -> None:
        """Has the workers go on from a saved state. It comes before any of them starts."""
        config, same_mode = self._config, state["mode"] == self.mode
        self._epoch, self._seeding = state["number"], state["seeding"]
        self._repeats_seed = self._seeding is not None
        saved = [WorkerRecord.from_state(reader, config.is_iterable) for reader in state["readers"]]
        for number in range(len(self.readers) if saved else 0):
            reader = self.readers[number] = saved[number % len(saved)].copy()
            if same_mode:
                continue
            if config.is_iterable and "received" in state:
                _check_movable(reader, state["mode"], self.mode)
            else:  # Only the dataset's own state is of use to other workers.
                objects = reader.snapshot.objects
                reader.opening = reader.snapshot = Snapshot(objects=objects)
                reader.since = reader.since if objects.pickled and config.processes else []
                reader.taken, reader.abandoned = 0, False
                load_into(None if config.processes else config.dataset, objects.state(0))
        self._resumes_readers, self.goes_on = bool(saved), True

    def resume(self, state: State, saved: Collection[Name]) -> None:
        """Goes on from a place in an epoch. It comes after `follow`.

        `saved` names the variables that have been restored. Drawing the order again moves others.
        """
        load_into(self._config.dataset, Frozen.holding(state["dataset"]).state(0))
        self.resume_workers(state)
        self._skipped, self._skipped_later = state["received"], list(state["later"])
        self.turn = state["turn"] % len(self.readers)
        if self.order is not None:
            with self.variables.preserved() as kept:
                for name in kept.keys() - set(saved) - GLOBAL.keys():
                    del kept[name]
                self.order.resume(state["order"], self._skipped, set(state["later"]), kept)
        if state["random"] and not self._config.num_workers:
            now = self.variables.capture()
            self.after_next_batch = {n: now[n] for n in state["random"] if n in now}
            self.variables.restore(state["random"])


def _check_movable(saved: WorkerRecord, before: str, now: str) -> None:
    if saved.taken and not (saved.snapshot.at or saved.snapshot.ended):
        raise ArgumentError(
            f"this state is from a stream that is read again to resume, with workers {before!r}, "
            f"and they are now {now!r}. Its order may depend on them, so keep them as they were."
        )
