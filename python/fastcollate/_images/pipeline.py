"""A transform as a list of steps, which is built once and records each image."""

import torch

from .._batch.columns import Indices
from .._collate.stand_in import name_of
from .._compat import modes
from .._errors import Declined
from .._guards import Guards
from .._memory import fallbacks
from . import steps
from .deferred import ONE_BY_ONE, Deferred, defer, realized, recipe_of
from .executor import execute
from .kinds import Kind, Size
from .planner import PlannerStep, Program
from .recipe import Recipe, Source, Table, identity
from .steps import Container, KnownStep, PipelineStep, Step

_MOST_PROGRAMS = 16


def unusual_settings() -> str:
    """Returns why every step has to run as it is just now, or an empty string."""
    if modes.torch_is_watching():
        return modes.WATCHED
    if torch.is_autocast_enabled("cpu"):  # A blur, for one, then changes the dtype.
        return "autocast is on for the CPU"
    return "" if torch.get_default_dtype() is torch.float32 else "the default dtype is not float32"


def _describe(step: Step, guards: Guards) -> KnownStep | Container | str:
    try:
        answers = (finder(step, guards) for finder in steps.finders)
        found = next((each for each in answers if each is not None), "is not a step that we know")
    except Declined as declined:
        return str(declined)
    if isinstance(found, Container) and not all(map(callable, found.steps)):
        return "holds something that cannot be called"
    return found


class Pipeline:
    """The steps of a transform. They are valid for as long as their guards hold.

    Attributes:
        steps: They run in this order. A container that draws is one step, with pipelines inside.
        inside: The pipelines of each such container.
        may_edit_input: Whether a step may write to the image that it gets.
        has_shadows: Whether a result other than a recipe may hold deferred images.
    """

    def __init__(
        self, transform: Step | None, guards: Guards, causes: dict[str, str] | None = None
    ) -> None:
        self.steps: list[PipelineStep] = []
        self._causes = {} if causes is None else causes  # why steps have got real images, by name
        self._programs: dict[tuple[Kind, Size | None], Program | None] = {}
        self.inside: dict[PipelineStep, list[Pipeline]] = {}
        self._for_several: Step | None = None
        if transform is not None:
            self._add(transform, guards)
        self.may_edit_input = any(step.may_edit_input for step in self.steps)
        self.has_shadows = any(step.shadow for step in self.steps)

    def _add(self, transform: Step, guards: Guards) -> None:
        found, name = _describe(transform, guards), name_of(transform)
        if not isinstance(found, Container):
            self.steps.append(step := PipelineStep(transform, name, found))
            self._for_several = step.shadow
            return
        inside = [Pipeline(each, guards, self._causes) for each in found.steps]
        self._for_several = found.shadow(inside)
        if found.is_sequence:
            for each in inside:
                self.steps += each.steps
                self.inside |= each.inside
        else:
            self.steps.append(step := PipelineStep(transform, name, KnownStep()))
            step.shadow, self.inside[step] = self._for_several, inside
            step.is_known = all(each.is_known for each in inside)
            step.may_edit_input = any(each.may_edit_input for each in inside)

    @property
    def is_known(self) -> bool:
        """Whether none of the user's code runs in any step."""
        return all(step.is_known for step in self.steps)

    def __call__(self, *inputs: object) -> object:
        """Does what the transform does, but takes and may return deferred images."""
        if len(inputs) == 1:
            result = self.record(inputs[0], may_hold_deferred=True)
            return defer(result) if type(result) is Recipe else result
        if self._for_several is not None:
            return self._for_several(*inputs)
        (step,) = self.steps
        self._causes[step.name] = str(step.recorder(None))
        return step.function(*realized(inputs))

    def record(self, value: object, may_hold_deferred: bool = False) -> object:
        """Takes a `Source` or any other input through the steps, and makes all their draws.

        A step that cannot be recorded gets a real image in its turn. Returns a `Recipe` that is
        still to be executed, or else the result. Deferred images may lie inside that.
        """
        recipe = Recipe(value) if type(value) is Source else None
        for step in self.steps:
            if recipe is None and (step.has_recorders or isinstance(value, Deferred)):
                recipe = recipe_of(value)
            recorder, count = step.recorder(None if recipe is None else recipe.table), -1
            if recipe is not None and recipe.is_fixed:
                # The user's own steps mark their operations call by call.
                recipe.is_fixed = step.known.is_fixed or step.known.obstacle is not None
                count = len(recipe.operations) if step.known.is_fixed else -1
            if recipe is not None and not isinstance(recorder, str):
                try:
                    recipe = recorder.record(recipe) or recipe
                    if count >= 0:
                        recipe.mark_fixed(count)
                    continue
                except Declined as declined:
                    recorder = str(declined)
            if recorder or step.shadow is None:
                self._causes[step.name] = str(recorder)
                if recipe is not None:
                    value = execute(recipe)
                elif may_hold_deferred:
                    value = realized(value)
                value, recipe, may_hold_deferred = step.function(value), None, False
            else:
                value = step.shadow(value if recipe is None else defer(recipe))
                recipe = recipe_of(value) if isinstance(value, Deferred) else None
                may_hold_deferred = True
                if recipe is not None and count >= 0:
                    recipe.mark_fixed(count)
        return value if recipe is None else recipe

    def count_hand_overs(self) -> None:
        """Counts a fallback if steps have had to get real images since the last call."""
        if causes := self._causes.copy():
            self._causes.clear()
            fallbacks.count(ONE_BY_ONE, "; ".join(f"{name} {why}" for name, why in causes.items()))

    def run_as_it_is(self, value: object) -> object:
        """Returns the result of calling each step, with nothing recorded."""
        for step in self.steps:
            value = step.function(value)
        return value

    def program(self, kind: Kind, sizes: Indices) -> Program | None:
        """Returns the native planner's program, or None unless that makes the finished tensor."""
        program = self._program(kind, None)
        if program is None and len(self._programs) < _MOST_PROGRAMS and (sizes == sizes[0]).all():
            return self._program(kind, (int(sizes[0, 0]), int(sizes[0, 1])))
        return program

    def _program(self, kind: Kind, size: Size | None) -> Program | None:
        if (kind, size) not in self._programs:
            self._programs[kind, size] = self._compile(kind, size)
        return self._programs[kind, size]

    def _compile(self, kind: Kind, size: Size | None) -> Program | None:
        table, shortcuts, moves_tensors = identity(kind), list[PlannerStep](), False
        if not all(step.has_recorders or step.known.plan for step in self.steps):
            return None
        for step in self.steps:
            has_erased = bool(shortcuts) and shortcuts[-1].name == "erase"
            recorder = step.recorder(table)
            if not isinstance(recorder, str) and recorder.table is not None:
                if has_erased and not _is_renaming(table, recorder.table):
                    return None
                table = recorder.table
                continue
            if (planned := step.planner_steps(table, size)) is None:
                return None
            for each in planned:
                if each.name != "erase" and has_erased:
                    return None
                size = each.size_after(size)
                moves_tensors |= table.kind.is_tensor and each.name != "erase"
            shortcuts += planned
        is_whole = self.steps and table.entries and table.kind.is_tensor and not kind.is_mask
        return Program(shortcuts, table, moves_tensors) if is_whole else None


def _is_renaming(before: Table, after: Table) -> bool:
    """Returns whether the second table has the first one's values, as after ``ToPureTensor``."""
    return before.data == after.data and before.kind.dtype == after.kind.dtype
