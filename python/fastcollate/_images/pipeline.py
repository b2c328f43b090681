"""A transform as a flat list of steps, which is built once and records each image."""

import contextlib

import torch

from .._collate.stand_in import name_of
from .._compat import modes
from .._errors import Declined
from .._guards import Guards
from . import steps
from .executor import execute
from .kinds import Kind
from .planner import Program
from .recipe import Recipe, Source, identity, source_of
from .steps import KnownStep, PipelineStep, Step

_TYPICAL_SIDE = 1024  # of the image for which `Pipeline.obstacles` answers


def unusual_settings() -> str:
    """Returns why every step has to run as it is just now, or an empty string."""
    if modes.torch_is_watching():
        return modes.WATCHED
    return "" if torch.get_default_dtype() is torch.float32 else "the default dtype is not float32"


class Pipeline:
    """The steps of a transform. They are valid for as long as their guards hold."""

    def __init__(self, transform: Step | None, guards: Guards) -> None:
        self.steps: list[PipelineStep] = []
        self._programs: dict[Kind, Program | None] = {}
        if transform is not None:
            self._add(transform, guards)

    def _add(self, step: Step, guards: Guards) -> None:
        found: KnownStep | list[Step] | str = "is not a step that we know"
        try:
            answers = (finder(step, guards) for finder in steps.finders)
            found = next((answer for answer in answers if answer is not None), found)
        except Declined as declined:
            found = str(declined)
        if isinstance(found, list):
            for inner in found:
                self._add(inner, guards)
        else:
            self.steps.append(PipelineStep(step, name_of(step), found))

    def record(self, value: object, causes: dict[str, str]) -> object:
        """Takes a `Source` or any other input through the steps, and makes all their draws.

        A step that cannot be recorded gets a real image in its turn, and its name and the reason
        go into `causes`. Returns a `Recipe` that is still to be executed, or else the real result.
        """
        recipe = Recipe(value) if type(value) is Source else None
        for step in self.steps:
            if recipe is None and step.is_known and (source := source_of(value)) is not None:
                recipe = Recipe(source)
            recorder = step.recorder(None if recipe is None else recipe.table)
            if recipe is not None and not isinstance(recorder, str):
                try:
                    recipe = recorder.record(recipe) or recipe
                    continue
                except Declined as declined:
                    recorder = str(declined)
            causes[step.name] = str(recorder)
            value, recipe = step.function(value if recipe is None else execute(recipe)), None
        return value if recipe is None else recipe

    def run_as_it_is(self, value: object) -> object:
        """Returns the result of calling each step, with nothing recorded."""
        for step in self.steps:
            value = step.function(value)
        return value

    def program(self, kind: Kind) -> Program | None:
        """Returns the native planner's program, or None unless that makes the finished tensor."""
        if kind not in self._programs:
            self._programs[kind] = self._compile(kind)
        return self._programs[kind]

    def _compile(self, kind: Kind) -> Program | None:
        table, shortcuts, moves_tensors = identity(kind), [], False
        for step in self.steps:
            if isinstance(recorder := step.recorder(table), str):
                return None
            if recorder.table is not None:
                table = recorder.table
            elif (shortcut := step.shortcut(table)) is not None:
                shortcuts.append(shortcut)
                moves_tensors |= table.kind.is_tensor
            else:
                return None
        is_whole = self.steps and table.entries and table.kind.is_tensor
        return Program(shortcuts, table, moves_tensors) if is_whole else None

    def obstacles(self, kind: Kind) -> tuple[list[str], list[str]]:
        """Returns the steps that would run as they are, and those that would have no kernel.

        It records an image of that kind that has no pixels, with a private generator. It runs no
        unknown step, and supposes that such a step keeps the image's kind.
        """
        recipe = Recipe(Source(kind, (_TYPICAL_SIDE, _TYPICAL_SIDE), None, lambda: None))
        unrecorded: list[str] = []
        causes: list[str] = []
        for step in self.steps:
            if isinstance(recorder := step.recorder(recipe.table), str):
                unrecorded.append(f"{step.name}, which {recorder}")
                recipe.table = identity(recipe.table.kind)
                continue
            side = max(_TYPICAL_SIDE, recorder.least_side + 1)
            recipe.size, recipe.operations = (side, side + 1), []
            with steps.DrawingFrom(torch.Generator()), contextlib.suppress(Declined):
                recipe = recorder.record(recipe) or recipe
            causes += (f"{step.name} ({each.cause})" for each in recipe.operations if each.cause)
        return unrecorded, list(dict.fromkeys(causes))
