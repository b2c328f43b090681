"""The protocol by which an integration tells us what a library's transform does.

A finder describes a step as a `KnownStep`, or as the list of steps inside it. For each kind of
input, a known step gives a `Recorder`. Before a recorder that draws or moves pixels is first used,
it is compared with the step itself on made-up images.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .._batch.comparing import same
from .._errors import Declined
from .._guards import Guards
from .._trust import FirstUseCheck, by_library
from . import planner
from .executor import ONE_THREAD, execute
from .kinds import Kind, inspect, pixels_of
from .recipe import Recipe, Table, identity, source_of

Step = Callable[[Any], object]
_LARGEST_PROBE = 4096  # pixels a side


class Recorder(NamedTuple):
    """Records one step, for one kind of input."""

    # Makes the step's draws, and extends the recipe or returns another in its place. If the step
    # itself must get this image, it raises `Declined` before it draws or adds anything.
    record: Callable[[Recipe], Recipe | None]
    shortcut: planner.PlannerStep | None = None
    least_side: int = 0  # of an image that the step takes without special care
    table: Table | None = None  # what follows, if the step only maps values


class KnownStep(NamedTuple):
    """A step that an integration can record."""

    bind: Callable[[Table], Recorder]  # from the input's table. It may raise `Declined`.
    settings: Hashable  # equal for steps that do the same
    attributes: tuple[str, ...] = ()  # the names of those settings in the step's ``vars``


# Each returns None for a step of another library, and raises `Declined` for one that it cannot
# record. It notes in the guards what it has relied on.
finders: list[Callable[[object, Guards], KnownStep | list[Step] | None]] = []
# Each returns whether a step is known to take no list of images.
list_refusals: list[Callable[[object], bool]] = []


def mapping_recorder(step: Step, table: Table, in_place: bool = False) -> Recorder:
    """Returns the recorder of a step that draws nothing, and maps each value on its own."""
    after = table.followed_by(step)

    def call(image: object, _: object) -> object:
        return step(image)

    def record(recipe: Recipe) -> None:
        # Recipes are executed in any order, so none may write to a source, which others may share.
        if in_place and recipe.source.kind.dtype == table.kind.dtype:
            raise Declined("may edit the original tensor in place")
        recipe.add_mapping(after, call)

    return Recorder(record, table=after)


class _Scalars(threading.local):
    """Makes torch's own draws in a third of the time, by reusing the tensors that receive them."""

    @functools.cached_property
    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.inference_mode(False):
            return torch.zeros((), dtype=torch.int64), torch.zeros(())

    def below(self, stop: int) -> int:
        """Returns what ``torch.randint(stop, ())`` would."""
        return int(self._tensors[0].random_(stop))

    def fraction(self) -> float:
        """Returns what ``torch.rand(())`` would."""
        return self._tensors[1].uniform_().item()


draw = _Scalars()


class DrawingFrom(TorchFunctionMode):
    """Makes torch draw from a private generator on this thread, and so disturbs no other."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        draws = func in (torch.rand, torch.randint, torch.Tensor.uniform_, torch.Tensor.random_)
        return func(
            *args, **{**(kwargs or {}), **({"generator": self._generator} if draws else {})}
        )


def _recorded(recorder: Recorder, recipe: Recipe, generator: torch.Generator) -> object:
    try:
        with DrawingFrom(generator):
            return execute(recorder.record(recipe) or recipe)
    except Declined:
        return None


def _planned(recorder: Recorder, recipe: Recipe, generator: torch.Generator) -> object:
    assert recorder.shortcut is not None
    kind, row = recipe.source.kind, np.zeros(1, np.int64)
    program = planner.Program([recorder.shortcut], identity(kind), False)
    if (plans := planner.plan([program], row, np.array(recipe.size, np.int64), generator)) is None:
        return None
    result = torch.empty(kind.channels, *plans.size, dtype=torch.uint8)
    plans.render((pixels_of(recipe.source.load()),), True, row, result, False, ONE_THREAD)
    return kind.wrap(result)


def _agrees(step: Step, recorder: Recorder, kind: Kind, planned: bool) -> bool:
    side = min(max(recorder.least_side, 16), _LARGEST_PROBE)
    for seed, size in enumerate([(side + 5, side + 18), (side + 29, side + 3)]):
        source = source_of(image := kind.noise(size))
        assert source is not None
        our_draws, their_draws = (torch.Generator().manual_seed(seed) for _ in range(2))
        with DrawingFrom(their_draws):
            theirs = by_library(step, image)
        ours = (_planned if planned else _recorded)(recorder, Recipe(source), our_draws)
        if ours is not None and not (
            inspect(ours) == inspect(theirs)
            and same(pixels_of(ours), pixels_of(theirs), strides=False)
            and torch.equal(our_draws.get_state(), their_draws.get_state())
        ):
            return False
    return True


_STEPS = FirstUseCheck("this step", _agrees, subclasses=True)


class PipelineStep:
    """One step of a pipeline, with its recorder for each input that it has met."""

    def __init__(self, function: Step, name: str, known: KnownStep | str) -> None:
        """`known` is otherwise the reason why the step cannot be recorded."""
        self.function, self.name, self.is_known = function, name, not isinstance(known, str)
        self._known = known
        self._recorders: dict[Table, Recorder | str] = {}
        self._attributes = {} if isinstance(known, str) else vars(function)
        names = () if isinstance(known, str) else known.attributes
        self._settings = [(name, self._attributes.get(name)) for name in names]

    def recorder(self, table: Table | None) -> Recorder | str:
        """Returns the recorder for an input with that table, or the reason why there is none."""
        if isinstance(known := self._known, str):
            return known
        if table is None:
            return "gets something other than a grey or colour image"
        # The guards are checked between batches, but the user's code also runs between images.
        for name, value in self._settings:
            if self._attributes.get(name) is not value:
                return "has been edited during a batch"
        if (recorder := self._recorders.get(table)) is None:
            recorder = self._recorders[table] = self._bind(known, table)
        return recorder

    def _bind(self, known: KnownStep, table: Table) -> Recorder | str:
        kind = table.kind
        try:
            recorder = known.bind(table)
        except Declined as declined:
            return str(declined)
        key = known.settings, kind
        if recorder.table is None and not _STEPS.passes(key, self.function, recorder, kind, False):
            return "does not do what we expect of it in the installed version"
        return recorder

    def shortcut(self, table: Table) -> planner.PlannerStep | None:
        """Returns the step for the native planner, if that gives the step's draws and pixels."""
        recorder, known, kind = self.recorder(table), self._known, table.kind
        if isinstance(recorder, str) or isinstance(known, str) or recorder.shortcut is None:
            return None
        if not (table.keeps_values or recorder.shortcut.name.startswith("flip")):
            return None
        kind = kind._replace(dtype=torch.uint8)
        passes = _STEPS.passes((known.settings, kind, True), self.function, recorder, kind, True)
        return recorder.shortcut if passes else None
