"""``device=``: copies batches to a CUDA device on a side stream, one ahead of the loop.

A batch on the host is held until its copies' event has passed, which keeps its slabs from their
workers. Every CUDA call is made by the thread that iterates.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .. import _tree
from .._compat import tensors
from .._memory import accelerator, pinning, settings
from .._memory.registry import Registry
from .source import END, Failure, Source

_MOST_IN_FLIGHT = 2
_SWEEP_EVERY = 16  # batches, between looks for slabs to unregister


def _can_move(value: object) -> bool:
    is_record = isinstance(value, Mapping) and _tree.is_editable(value)
    return callable(getattr(value, "to", None)) and not is_record


def _is_leaf(value: object) -> bool:
    return _can_move(value) or not (
        _tree.is_editable(value) or isinstance(value, (Mapping, list, tuple, deque))
    )


def map_movable(batch: object, move: Callable[[Any], object]) -> object:
    """Returns the batch with `move` applied to each object that has a ``to`` method."""
    return _tree.map_leaves(
        batch, lambda _, leaf: move(leaf) if _can_move(leaf) else leaf, _is_leaf
    )


class _Wrapper:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.source, self._device = source, device

    def restart(self) -> None:
        self.source.restart()

    def alive(self) -> bool:
        return self.source.alive()

    def close(self, *, abruptly: bool = False) -> None:
        self.source.close(abruptly=abruptly)


class Moved(_Wrapper):
    """A `Source` for devices other than CUDA's: a plain ``to``."""

    def take(self) -> object:
        return map_movable(self.source.take(), lambda value: value.to(self._device))


class _Copied(NamedTuple):
    batch: object
    event: torch.cuda.Event
    copies: list[torch.Tensor]
    made_for: torch.cuda.Stream


class _Broken(NamedTuple):
    """The source raised while it was being read ahead."""

    failure: Failure


class _Copier:
    def __init__(self, device: torch.device) -> None:
        self.stream = accelerator.copy_stream(device)
        self.pid, self.thread = os.getpid(), threading.get_ident()
        self._registry = Registry(self.stream)
        self._in_flight: deque[tuple[torch.cuda.Event, list[object]]] = deque()  # and their memory
        self._batches = 0

    def start(self, batch: object) -> _Copied:
        if self._batches % _SWEEP_EVERY == 0 and (finished := self._registry.finished()):
            self.reap(0)
            self._registry.release(finished)
        self._batches += 1
        held: list[object] = []
        copies: list[torch.Tensor] = []

        def move(value: Any) -> object:
            plain = type(value) is torch.Tensor and tensors.describe(value) and value.numel()
            if not plain:
                return self.stream.move(value)
            held.extend((value, source := self._readable(value)))
            copies.append(self.stream.start_copy(source))
            held.append(copies[-1])
            return copies[-1]

        try:
            batch = map_movable(batch, move)
        finally:  # copies may have begun even so
            self._in_flight.append((event := self.stream.mark(), held))
        return _Copied(batch, event, copies, self.stream.callers_stream())

    def _readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor in memory that the device can read by itself, if there is room."""
        if (view := self._registry.registered_view(tensor)) is not None:
            return view
        return pinning.pinned_copy(tensor, settings.share().threads)

    def reap(self, most: int) -> None:
        """Lets go of the batches that have been copied, and waits until at most `most` are left."""
        while self._in_flight and (len(self._in_flight) > most or self._in_flight[0][0].query()):
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()[1].clear()

    def finish(self) -> None:
        self.reap(0)
        self._registry.release()


_unfinished: list[_Copier] = []  # of iterators that ended where CUDA must not be called
_inherited: list[object] = []  # by a forked child, which would abort if it freed any of it


def _finish_others() -> None:
    while _unfinished:
        try:
            copier = _unfinished.pop()
        except IndexError:  # another thread was first
            return
        if copier.pid == os.getpid():
            copier.finish()
        else:
            _inherited.append(copier)


class Prefetched(_Wrapper):
    """A `Source` that copies each batch to a CUDA device one step ahead of the loop."""

    _copier: _Copier | None = None
    _ahead: Any = None

    def __init__(
        self, source: Source, device: torch.device, before_reading_ahead: Callable[[], None]
    ) -> None:
        super().__init__(source, device)
        self._hold = before_reading_ahead

    def _fetch(self, copier: _Copier) -> object:
        copier.reap(_MOST_IN_FLIGHT - 1)
        batch = self.source.take()
        return batch if batch is END or type(batch) is Failure else copier.start(batch)

    def take(self) -> object:
        _finish_others()
        copier = self._copier = self._copier or _Copier(self._device)
        copier.thread = threading.get_ident()
        current, self._ahead = self._ahead or self._fetch(copier), None
        if type(current) is _Broken:
            current.failure.throw()
        if current is END:
            copier.reap(0)
        self._hold()
        if type(current) is not _Copied:
            return current
        try:
            self._ahead = self._fetch(copier)
        except Exception as error:
            self._ahead = _Broken(Failure(error))
        copier.stream.hand_over(current.event, current.copies, current.made_for)
        return current.batch

    def restart(self) -> None:
        self._ahead = None
        super().restart()

    def alive(self) -> bool:
        return type(self._ahead) is not _Broken and super().alive()

    def close(self, *, abruptly: bool = False) -> None:
        if self._copier is not None and self._copier.pid != os.getpid():
            _inherited.append(self._ahead)
        copier, self._copier = self._copier, None
        abruptly, self._ahead = abruptly or type(self._ahead) is _Broken, None
        try:
            if copier is not None:
                here = os.getpid(), threading.get_ident()
                if (copier.pid, copier.thread) == here and not copier.stream.capturing():
                    copier.finish()
                    copier = None
        finally:
            if copier is not None:
                _unfinished.append(copier)
            super().close(abruptly=abruptly)
