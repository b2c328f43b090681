"""The protocol by which an integration tells us what a library's transform does.

A finder describes a step as a `KnownStep`, or as a `Container` of other steps. A known step is
recorded in one of two ways:

- Its *shadow* is the library's own code, run on deferred images (see `shadow`). That suits any step
  and any sample, such as an image with its mask.
- A `Recorder` makes the draws itself, for one image. It is quicker, so common steps have one.
  Before it is first used, it is compared with the step itself on made-up images.
"""

import copy
import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .._batch.comparing import same
from .._compat import transforms
from .._errors import Declined
from .._guards import Guards
from .._trust import FirstUseCheck, by_library
from . import planner
from .executor import ONE_THREAD, execute
from .kinds import Kind, Size, inspect, pixels_of
from .recipe import Recipe, Table, identity, source_of

Step = Callable[..., object]
_LARGEST_PROBE = 4096  # pixels a side
_PLANNER_TRIALS = 16  # of a step that chooses among operations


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

    # From the input's table. It returns None to leave the input to the shadow, or declines.
    bind: Callable[[Table], Recorder | None] | None = None
    settings: Hashable = None  # equal for steps that do the same
    attributes: tuple[str, ...] = ()  # the names of those settings in the step's ``vars``
    shadow: Step | None = None
    # Makes a shadow for ``explain``. That skips no work by chance, and draws only through torch.
    rehearsal: Callable[[], Step] | None = None
    # Returns the planner's steps for an input with that table and size, or raises `Declined`.
    plan: Callable[[Table, Size], list[planner.PlannerStep]] | None = None
    in_place: bool = False  # whether it may edit its input
    is_fixed: bool = False  # whether it draws nothing
    # Only a step of the user's own has this. It returns why the shadow gains nothing, or "".
    obstacle: Callable[[], str] | None = None


class Container(NamedTuple):
    """A step that only passes its input to others."""

    steps: Sequence[Step]
    shadow: Callable[[Sequence[Step]], Step]  # returns its like, with those in place of `steps`
    is_sequence: bool = False  # whether it calls each once, in order, and draws nothing


# Each returns None for a step of another library, and raises `Declined` for one that it cannot
# record. It notes in the guards what it has relied on.
finders: list[Callable[[object, Guards], KnownStep | Container | None]] = []
# Each returns whether a step is known to take no list of images.
list_refusals: list[Callable[[object], bool]] = []


def snapshot(setting: object) -> object:
    """Returns a setting as it is now. The user's code may edit it before a recipe is executed."""
    if isinstance(setting, torch.Tensor):
        return setting.clone()
    if type(setting) is list or type(setting) is tuple:
        return type(setting)(map(snapshot, setting))
    return copy.deepcopy(setting) if isinstance(setting, (list, dict, np.ndarray)) else setting


def mapping_recorder(
    step: Step, table: Table, in_place: bool = False, attributes: Sequence[str] = ()
) -> Recorder:
    """Returns the recorder of a step that draws nothing, and maps each value on its own.

    `attributes` names the step's settings, of which the recorder keeps a `snapshot`.
    """
    step = copy.copy(step)
    for name in vars(step).keys() & attributes:
        vars(step)[name] = snapshot(vars(step)[name])
    after = table.followed_by(step)

    def call(image: object, _: object) -> object:
        return step(image)

    def record(recipe: Recipe) -> None:
        # Recipes are executed in any order, so none may write to a source, which others may share.
        if in_place and recipe.may_be_a_view:
            raise Declined("may edit the original tensor in place")
        if after is not table:  # Otherwise the step returns the very image.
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

    def between(self, low: float, high: float) -> torch.Tensor:
        """Returns a tensor like ``torch.empty(()).uniform_(low, high)``, until the next draw."""
        return self._tensors[1].uniform_(low, high)

    def at_most(self, probability: float) -> bool:
        """Returns what ``torch.rand(()) <= probability`` would."""
        return self.fraction() <= float(np.float32(probability))


draw = _Scalars()


_DRAWING = {
    *(torch.rand, torch.randint, torch.randperm, transforms.sample_dirichlet),
    *(torch.Tensor.uniform_, torch.Tensor.random_, torch.Tensor.normal_),
}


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
        options = dict(kwargs or {})
        if func in _DRAWING and options.get("generator") is None:  # An inner mode's comes first.
            options["generator"] = self._generator
        return func(*args, **options)


def _recorded(recorder: Recorder, recipe: Recipe, generator: torch.Generator) -> object:
    try:
        with DrawingFrom(generator):
            return execute(recorder.record(recipe) or recipe)
    except Declined:
        return None


def _planned(program: planner.Program, recipe: Recipe, generator: torch.Generator) -> object:
    kind, row = recipe.source.kind, np.zeros(1, np.int64)
    if (plans := planner.plan([program], row, np.array(recipe.size, np.int64), generator)) is None:
        return None
    result = torch.empty(kind.channels, *plans.size, dtype=torch.uint8)
    plans.render((pixels_of(recipe.source.load()),), True, row, result, False, ONE_THREAD)
    return kind.wrap(result)


def _agrees(
    step: Step,
    ours: Callable[[Recipe, torch.Generator], object],
    kind: Kind,
    sizes: Sequence[Size],
) -> bool:
    for seed, size in enumerate(sizes):
        source, again = source_of(kind.noise(size)), kind.noise(size)
        assert source is not None
        our_draws, their_draws = (torch.Generator().manual_seed(seed) for _ in range(2))
        with DrawingFrom(their_draws):
            expected = by_library(step, again)
        result = ours(Recipe(source), our_draws)
        if result is not None and not (
            inspect(result) == inspect(expected)
            and same(pixels_of(result), pixels_of(expected), strides=False)
            and torch.equal(our_draws.get_state(), their_draws.get_state())
        ):
            return False
    return True


_STEPS = FirstUseCheck("this step", _agrees, subclasses=True)


def _probe_sizes(recorder: Recorder) -> list[Size]:
    side = min(max(recorder.least_side, 16), _LARGEST_PROBE)
    return [(side + 5, side + 18), (side + 29, side + 3)]


class PipelineStep:
    """One step of a pipeline, with its recorder for each input that it has met.

    Attributes:
        is_known: Whether none of the user's code runs in it.
        may_edit_input: Whether it may write to the image that it gets.
        has_recorders: Whether `recorder` is worth asking.
    """

    def __init__(self, function: Step, name: str, known: KnownStep | str) -> None:
        """`known` is otherwise the reason why the step cannot be recorded."""
        self.function, self.name = function, name
        self.is_known = not isinstance(known, str) and known.obstacle is None
        self._reason = known if isinstance(known, str) else ""
        self.known = KnownStep() if isinstance(known, str) else known
        self.may_edit_input = self.known.in_place or not self.is_known
        self.shadow, self.has_recorders = self.known.shadow, self.known.bind is not None
        self._recorders: dict[Table, Recorder | str] = {}
        self._attributes = vars(function) if self.known.attributes else {}
        self._settings = [(name, self._attributes.get(name)) for name in self.known.attributes]

    def recorder(self, table: Table | None) -> Recorder | str:
        """Returns the recorder for an input with that table, or the reason why there is none.

        That is an empty string if the step's shadow is to get the input.
        """
        if not self.has_recorders:
            return self._reason if self.known.obstacle is None else self.known.obstacle()
        if table is None or table.kind.is_mask:
            return "" if self.shadow else "gets something other than a grey or colour image"
        # The guards are checked between batches, but the user's code also runs between images.
        for name, value in self._settings:
            if self._attributes.get(name) is not value:
                return "has been edited during a batch"
        if (recorder := self._recorders.get(table)) is None:
            recorder = self._recorders[table] = self._bind(table)
        return recorder

    def _bind(self, table: Table) -> Recorder | str:
        assert self.known.bind is not None
        try:
            recorder = self.known.bind(table)
        except Declined as declined:
            return str(declined)
        if recorder is None:
            return ""
        ours, kind = functools.partial(_recorded, recorder), table.kind
        if recorder.table is None and not _STEPS.passes(
            (self.known.settings, kind), self.function, ours, kind, _probe_sizes(recorder)
        ):
            return "does not do what we expect of it in the installed version"
        return recorder

    def planner_steps(self, table: Table, size: Size | None) -> list[planner.PlannerStep] | None:
        """Returns the steps for the native planner, if those give this step's draws and pixels."""
        recorder, plan = self.recorder(table), self.known.plan
        kind = table.kind._replace(dtype=torch.uint8)  # that of the check
        if isinstance(recorder, Recorder) and recorder.shortcut is not None:
            if not (table.keeps_values or recorder.shortcut.name.startswith("flip")):
                return None
            steps = checked = [recorder.shortcut]
            sizes = _probe_sizes(recorder)
        elif plan is not None and size is not None:
            try:
                steps = plan(table, size)
                checked = steps if kind == table.kind else plan(identity(kind), size)
            except Declined:
                return None
            sizes = [size] * _PLANNER_TRIALS
        else:
            return None
        ours = functools.partial(_planned, planner.Program(checked, identity(kind), False))
        key = self.known.settings, kind, sizes[0]
        return steps if _STEPS.passes(key, self.function, ours, kind, sizes) else None
