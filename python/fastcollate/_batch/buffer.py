"""A split batch: buffers that the consumer owns and lends, and the samples that fill them.

A worker writes each array that fits its field to its row, and returns the sample with a mark in the
array's place. All else stays in the sample, so a wrong guess at the layout costs only time.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import _core
from .._collate import containers
from .._collate.prefilled import Hollow, Slot, can_edit, edited, getter
from .._datasets.layout import Layout, RowLayout, agreed
from .._errors import TransportError
from .._memory import placement, settings

Path = tuple[str | int, ...]
Fields = dict[Path, RowLayout]


class _Written:
    """The class itself is the mark."""


def _leaves(layout: Layout | None, path: Path) -> Iterator[tuple[Path, RowLayout]]:
    if isinstance(layout, RowLayout):
        yield path, layout
    elif layout:
        for key, sub in layout.items():
            if type(key) in (str, int):  # any worker can unpickle these
                yield from _leaves(sub, (*path, key))


def guess_fields(samples: list[Any], count: int) -> Fields | None:
    """The fields that these few samples agree on. None if there is no sample to go by."""
    samples = [sample for sample in samples if sample is not None]
    if not samples:
        return None
    guesses = [dict(_leaves(agreed(samples[0], other, count), ())) for other in samples]
    return {path: row for path, row in guesses[0].items() if all(path in each for each in guesses)}


def _find(sample: Any, path: Path) -> Any:
    for key in path:
        if not can_edit(sample) or key not in containers.keys_of(sample):
            return None
        sample = getter(sample)(sample, key)
    return sample


def _replaced(sample: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    return edited(sample, {path[0]: _replaced(getter(sample)(sample, path[0]), path[1:], value)})


class Destination(NamedTuple):
    path: Path
    kind: type
    rows: _core.Rows

    def open(self) -> "Destination":
        return self


class Loan(NamedTuple):
    """A `Destination` on its way to another process."""

    path: Path
    layout: RowLayout
    rows: int
    ticket: tuple[int, ...]

    def open(self) -> Destination:
        try:
            data = _core.receive(self.ticket)
        except (RuntimeError, MemoryError) as error:
            raise TransportError(f"could not map the loader's batch: {error}") from None
        batch = data.view(self.layout.dtype).view(self.rows, *self.layout.shape)
        return Destination(self.path, self.layout.kind, _core.Rows.over(batch, placement.choose()))


def write_row(sample: Any, row: int, destinations: list[Destination]) -> Any:
    """Returns what is left of the sample."""
    for path, kind, rows in destinations:
        array = _find(sample, path)
        if type(array) is kind and rows.write(row, array):
            sample = _replaced(sample, path, _Written)
    return sample


class Assembly:
    """The consumer's side."""

    def __init__(self, count: int) -> None:
        self.samples: list[Any] = [None] * count
        self.destinations: list[Destination] = []

    def allocate(self, fields: Fields, *, shared: bool) -> None:
        if shared and not placement.can_use_slabs():
            return
        target = _core.Target(settings.share().threads, True) if shared else placement.choose()
        for path, (kind, shape, dtype) in fields.items():
            with contextlib.suppress(MemoryError):  # the collate function will name the field
                rows = _core.Rows(len(self.samples), shape, dtype, target)
                self.destinations.append(Destination(path, kind, rows))

    def loans(self) -> list[Loan]:
        """For one task. Each holds its buffer until a worker has opened and dropped it."""
        loans = []
        for path, kind, rows in self.destinations:
            if ticket := _core.lend(rows.tensor):
                layout = RowLayout(kind, tuple(rows.tensor.shape[1:]), rows.tensor.dtype)
                loans.append(Loan(path, layout, len(self.samples), ticket))
        return loans

    def recall(self) -> None:
        """Gives up the buffers for good: a worker may be writing to them still."""
        for destination in self.destinations:
            _core.recall(destination.rows.tensor)
        self.destinations, self.samples = [], []

    def finish(self) -> tuple[Hollow | list[Any], list[Path]]:
        """The samples, and the fields that most of them did not fit."""
        samples, misfits = self.samples, []
        top: dict[Any, Any] = {}
        for path, kind, rows in self.destinations:
            slot = Slot(rows.tensor, kind)
            written = [row for row, each in enumerate(samples) if _find(each, path) is _Written]
            whole = len(written) == len(samples)
            for row in written:
                samples[row] = _replaced(samples[row], path, slot if whole else slot.item(row))
            if whole:
                *steps, last = "", *path
                node = top
                for step in steps:
                    node = node.setdefault(step, {})
                node[last] = slot
            elif 2 * len(written) < sum(sample is not None for sample in samples):
                misfits.append(path)
        return Hollow(samples, top[""], len(samples)) if top else samples, misfits
