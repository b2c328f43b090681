"""How far the loop has come in an epoch, and that as a ``state_dict``."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..._errors import ArgumentError
from . import random_states
from .order import Order, own_generators
from .random_states import States
from .recorder import Frozen, Marked, Reader, Recorder, Snapshot, is_stateful, load_into


class _Position(NamedTuple):
    received: int  # batches, up to the first that has not been
    later: list[int]  # those beyond it that have
    turn: int
    readers: list[Reader]
    random: States


class Progress:
    """It outlives its iterator, so it must hold no worker.

    Args:
        mode: How batches are loaded. The workers' random states are good only for the same.
        processes: How many have a copy of the dataset. 0 if this process reads it.
    """

    def __init__(
        self, dataset: Any = None, is_stream: bool = False, mode: str = "", processes: int = 0
    ) -> None:
        self._dataset, self._is_stream, self._mode, self._processes = (
            dataset,
            is_stream,
            mode,
            processes,
        )
        self.readers = [Reader() for _ in range(processes or 1)]
        self.order: Order | None = None
        self.inline = False  # whether the loop gets each batch as soon as its indices are drawn
        self.lags = False  # whether the loop uses each batch only when it has asked for the next
        self.live: Callable[[], Snapshot] | None = None  # for a stream that the loop itself reads
        self.resumed_random: States = {}  # to be set once the stream has caught up
        self._generators: dict[str, Any] = random_states.GLOBAL
        self._seeding: Any = None
        self._resumes = self._recorded = False
        self._epoch = -1
        self.restart()

    def restart(self) -> None:
        """For the next epoch of the same workers."""
        self._epoch += 1
        self.count, self.turn, self.finished = 0, 0, False  # `turn`: the worker that is next
        self._beyond: set[int] = set()  # these and `count` number the batches of this iterator
        self._skipped, self._skipped_later = 0, list[int]()  # and these, those of the epoch
        self._held: _Position | None = None
        for reader in self.readers:
            reader.taken, reader.snapshot = 0, _for_next_epoch(reader.snapshot)
        if self.order is not None:
            self.order.restart()

    def follow(self, sampler: Any, quicker: Iterable[Any], generator: object) -> Iterable[Any]:
        """What the iterator is to use as its sampler."""
        self._generators = random_states.GLOBAL | own_generators(sampler, generator)
        if self._is_stream:
            return quicker
        received = None if self.inline else lambda: self.number(self.count)
        self.order = Order(sampler, quicker, generator, received)
        return self.order

    def seed_generator(self, given: torch.Generator | None) -> torch.Generator | None:
        """The one from which the workers' seed is about to be drawn."""
        if not self._resumes:
            self._seeding = random_states.state_of(given or torch.default_generator)
            return given
        self._resumes = False
        random_states.set_state(generator := torch.Generator(), self._seeding)
        return generator

    def seed(self, *place: int) -> int:
        """For a generator that is the same for that place in the epoch, in every run."""
        key = repr((self._epoch, *place)).encode() + (self._seeding or b"")
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")

    def recorder(self, owns_random: bool) -> Recorder:
        self._note_dataset()
        self._recorded = True
        readers = [Reader(reader.taken, reader.snapshot) for reader in self.readers]
        return Recorder(self._dataset, self._is_stream, readers, owns_random)

    def number(self, own: int) -> int:
        """The place in the epoch of this iterator's batch."""
        number = self._skipped + own
        for skipped in self._skipped_later:
            number += skipped <= number
        return number

    def unmarked(self, worker: int, result: Any) -> Any:
        if type(result) is not Marked:
            return result
        self.readers[worker].note(result.snapshot)
        return result.result

    def received(self, own: int) -> None:
        if own != self.count:
            self._beyond.add(own)
            return
        self.count += 1
        while self.count in self._beyond:
            self._beyond.remove(self.count)
            self.count += 1

    def hold(self) -> None:
        """Keeps the state where it is, while a batch is loaded ahead of the loop."""
        self._held = None
        self._held = self._position(with_random=self.inline)

    def finish(self) -> None:
        self.finished, self._held = True, None

    def _note_dataset(self) -> None:
        if not (self._processes or self._is_stream) and is_stateful(self._dataset):
            self.readers[0].note(Snapshot(objects=Frozen.of(self._dataset)))

    def _position(self, with_random: bool = True) -> _Position:
        random = random_states.capture(self._generators) if with_random else {}
        if self._held is not None:
            return self._held._replace(random=random | self._held.random)
        if self.live is not None:
            self.readers[0].note(self.live())
        elif self.finished or not self._recorded:
            self._note_dataset()
        readers = [Reader(reader.taken, reader.snapshot) for reader in self.readers]
        if self.inline and self.order is not None:
            received, beyond = max(self.order.drawn, self._skipped), []
        else:
            received, beyond = self.number(self.count), list(map(self.number, self._beyond))
        later = sorted(number for number in beyond + self._skipped_later if number >= received)
        return _Position(received, later, self.turn, readers, random)

    def state(self, batches: float | None = None) -> dict[str, Any]:
        """The epoch counts as finished if it has that many batches, and all have been received."""
        position, order = self._position(), self.order
        ran_out = self.inline and order is not None and order.exhausted and self._held is None
        finished = self.finished or ran_out or position.received == batches
        samplers = None
        if order is not None:
            samplers = (
                {"states": order.final_states()} if finished else order.state(position.received)
            )
        return position._asdict() | {
            "finished": finished,
            "mode": self._mode,
            "epoch": self._epoch,
            "seeding": self._seeding,
            "samplers": samplers,
            "readers": list(map(_reader_state, position.readers)),
        }

    def resume(self, state: dict[str, Any], same_rank: bool, keeps_workers: bool) -> None:
        """Comes after `follow`, and before any worker starts."""
        finished, same_mode = state["finished"], state.get("mode") == self._mode and same_rank
        if self.order is not None:
            self.order.may_be_spent = finished
        if finished and ((self._processes and not keeps_workers) or not state["readers"]):
            return
        for number in range(len(self.readers)):
            saved = _reader(state["readers"][number % len(state["readers"])])
            if self._is_stream and not (finished or state["mode"] == self._mode):
                _check_movable(saved, state["mode"], self._mode)
            snapshot = saved.snapshot if same_rank else Snapshot()  # another's stream is read again
            if not (same_mode or self._is_stream):
                snapshot = snapshot._replace(random={})
            self.readers[number] = (
                Reader(0, _for_next_epoch(snapshot)) if finished else Reader(saved.taken, snapshot)
            )
        if not (self._processes or self._is_stream):
            load_into(self._dataset, self.readers[0].snapshot.objects.states(), 0)
        if finished and not keeps_workers:
            return
        self._resumes, self._seeding = True, state["seeding"]
        self._epoch = state["epoch"] + finished
        if finished:
            return
        self._skipped, self._skipped_later = state["received"], list(state["later"])
        self.turn = state["turn"] % len(self.readers)
        self.resumed_random = state["random"] if same_rank else random_states.capture()
        random_states.restore(self.resumed_random, self._generators)
        if self.order is not None:
            self.order.resume(state["samplers"], self._skipped, set(state["later"]), same_rank)


def _check_movable(saved: Reader, before: str, now: str) -> None:
    if saved.taken and not (saved.snapshot.at or saved.snapshot.ended):
        raise ArgumentError(
            f"this state is from a stream that is read again to resume, with workers {before!r}, "
            f"and they are now {now!r}. Its order may depend on them, so keep them as they were."
        )


def _for_next_epoch(snapshot: Snapshot) -> Snapshot:
    frozen = snapshot.objects
    objects = frozen if frozen.failure else Frozen.holding(frozen.states()[:1])
    return Snapshot(random=snapshot.random, objects=objects)


def _reader_state(reader: Reader) -> dict[str, Any]:
    snapshot = reader.snapshot
    return snapshot._asdict() | {"objects": snapshot.objects.states(), "taken": reader.taken}


def _reader(state: dict[str, Any]) -> Reader:
    objects = Frozen.holding(state["objects"])
    return Reader(state["taken"], Snapshot(state["at"], state["ended"], state["random"], objects))
