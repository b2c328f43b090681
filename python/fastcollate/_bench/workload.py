"""What a workload is, and the parts that many are built from."""

import dataclasses
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

import torch

from .. import _system
from .._compat.modes import COMPILER_MODULE
from .._tuning.reading import read
from .allocators import DEFAULT_ALLOCATOR

OURS = "fastcollate"
TORCH = "torch's DataLoader"
LIMIT = "flat copy (the limit)"
CUDA, JPEG_DECODER = "a CUDA device", "a build with libjpeg-turbo"
# Python 3.14 moved to forkserver, under which every worker would unpickle the resident data.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_PROCESS_BYTES = 400 << 20

_Samples = TypeVar("_Samples")
CollateFunction = Callable[[Any], object]


class Entry(NamedTuple):
    """A contender under one allocator setting. Each gets a process."""

    contender: str
    allocator: str = DEFAULT_ALLOCATOR

    def __str__(self) -> str:
        suffix = "" if self.allocator == DEFAULT_ALLOCATOR else f" with {self.allocator}"
        return self.contender + suffix


class Training(NamedTuple):
    """What a training run gives besides its time."""

    waiting_share: float  # of that time, spent waiting for a batch
    losses: tuple[float, ...]


class Trial(NamedTuple):
    """A contender, ready to be timed."""

    step: Callable[[], object]  # makes and reads `batches` batches
    batches: int = 1
    before: Callable[[], object] | None = None  # runs ahead of each step, untimed
    after: Callable[[], object] | None = None  # and after it
    has_workers: bool = False
    training: Callable[[], Training] | None = None  # of the last step, if that is a training run
    loader: Iterable[object] | None = None  # if a step is one epoch of it


Contender = Callable[[Any], Trial]  # makes a trial from its workload's data


class Goal(NamedTuple):
    """Our cost is to be at most that of the best of `baselines`, divided by `ratio`."""

    ratio: float
    baselines: tuple[str, ...]
    metric: str = "seconds"


@dataclasses.dataclass(frozen=True)
class Workload:
    """One benchmark. It is pickled for each contender, so its functions must be importable."""

    name: str
    description: str  # with "{n}" for the batch size
    batch_size: int
    sample_bytes: int
    data: Callable[[int], object]  # from the batch size
    contenders: Mapping[str, Contender]
    goals: tuple[Goal, ...] = ()
    footprint: int = 4  # the most memory that a contender needs, in batches
    resident_bytes: int = 0  # that its data takes besides, if that is much
    runs_ahead: tuple[str, ...] = ()  # contenders that go on loading between rounds
    unbounded_under: tuple[str, ...] = ()  # allocators under which a baseline fills the memory
    idle_seconds: float = 0  # if not 0, memory is measured again after a pause this long
    needs: tuple[str, ...] = ()  # modules, `CUDA` or `JPEG_DECODER`
    left_out: tuple[tuple[str, str], ...] = ()  # peers that this machine lacks, and why
    also_ours: tuple[str, ...] = ()  # contenders that use fastcollate under another name
    tunes_ours: bool = False  # where the allocator also changes the time of the consumer

    @property
    def title(self) -> str:
        return self.description.format(n=self.batch_size)

    @property
    def batch_bytes(self) -> int:
        return self.batch_size * self.sample_bytes

    @property
    def checks_batches(self) -> bool:
        """Returns whether our batches must equal those of the first goal's baseline."""
        return self.name.startswith("everyday-")

    @property
    def preload(self) -> tuple[str, ...]:
        """Returns the slow modules that a library or an optimizer would import in any case."""
        imports_it = self.tunes_ours or {"torchvision", "torch_geometric", "monai"} & {*self.needs}
        return (COMPILER_MODULE,) if imports_it else ()

    def fitted(self) -> "Workload":
        """Returns a copy whose batch size is halved until a third of free memory stays free."""
        room = _room() - self.resident_bytes
        size = self.batch_size
        while size > 1 and size * self.sample_bytes * self.footprint > room:
            size //= 2
        return dataclasses.replace(self, batch_size=size)

    def without(self, names: Collection[str]) -> "Workload":
        """Returns a copy without those contenders, or the goals that have no other baseline."""
        contenders = {name: way for name, way in self.contenders.items() if name not in names}
        goals = (
            goal._replace(baselines=tuple(name for name in goal.baselines if name in contenders))
            for goal in self.goals
        )
        kept = tuple(goal for goal in goals if goal.baselines)
        return dataclasses.replace(self, contenders=contenders, goals=kept)

    def is_ours(self, name: str) -> bool:
        """Returns whether that contender uses fastcollate."""
        return name.startswith(OURS) or name in self.also_ours

    def _is_tuned(self, name: str) -> bool:
        if self.is_ours(name):
            return self.tunes_ours
        return not name.endswith("(the limit)")

    def entries(self, allocators: Sequence[str]) -> list[Entry]:
        """Lists each contender with the default allocator, and baselines with the others too."""
        allocators = [each for each in allocators if each not in self.unbounded_under]
        return [
            Entry(name, allocator)
            for name in self.contenders
            for allocator in (DEFAULT_ALLOCATOR, *(allocators if self._is_tuned(name) else ()))
        ]

    def groups(self, allocators: Sequence[str]) -> list[list[Entry]]:
        """Groups the entries that can take turns, and so meet the same swings in machine speed."""
        each = self.batch_bytes * self.footprint + self.resident_bytes + _PROCESS_BYTES
        size = max(1, _room() * 3 // 4 // each)
        entries = self.entries(allocators)
        waiting = [entry for entry in entries if entry.contender not in self.runs_ahead]
        together = [waiting[start : start + size] for start in range(0, len(waiting), size)]
        return together + [[entry] for entry in entries if entry not in waiting]


def _room() -> int:
    return (_system.available_memory() or _system.total_memory() // 2) * 2 // 3


def nbytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def tensors(shape: Sequence[int], dtype: torch.dtype, count: int) -> list[torch.Tensor]:
    """Returns separate non-zero tensors. Untouched memory would be one page, always in cache."""
    pattern = torch.randint(1, 100, tuple(shape), generator=torch.Generator().manual_seed(0))
    first = pattern.to(dtype)
    return [first.clone() for _ in range(count)]


class WorkerOptions(TypedDict, total=False):
    persistent_workers: bool
    multiprocessing_context: str


def worker_options(workers: int, *, persistent: bool = True) -> WorkerOptions:
    """Returns the loader arguments that go with that many worker processes."""
    if not workers:
        return {}
    return {"persistent_workers": persistent, "multiprocessing_context": START_METHOD}


def call(collate: Callable[[_Samples], object], samples: _Samples) -> Trial:
    """Returns a trial that calls a collate function once and reads the batch."""
    return Trial(lambda: read(collate(samples)))


def bare_call(collate: Callable[[_Samples], object], samples: _Samples) -> Trial:
    """Returns a trial that does not read its batch, since that would outlast a small call."""
    return Trial(lambda: collate(samples))


def epoch(loader: Iterable[object], batches: int, *, has_workers: bool) -> Trial:
    """Returns a trial that reads every batch of a loader."""

    def step() -> None:
        for batch in loader:
            read(batch)

    return Trial(step, batches, has_workers=has_workers, loader=loader)
