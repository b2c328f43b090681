"""Finds what is not native in a pipeline, for ``explain``, by recording a made-up image."""

import contextlib
from collections.abc import Callable

import torch

from .._compat import transforms
from .._errors import Declined
from .deferred import Deferred, defer
from .kinds import Kind
from .pipeline import Pipeline
from .recipe import Recipe, Source, identity
from .steps import DrawingFrom, PipelineStep, Step

_TYPICAL_SIDE = 1024
_TRIALS = 12  # of a step that may choose among operations


class _NeedsPixels(Exception):
    """A step has asked for the pixels of the made-up image."""


def _refuse_pixels() -> None:
    raise _NeedsPixels


def _outcomes_of(rehearsal: Callable[[], Step], start: Recipe) -> list[Recipe]:
    """Returns what a step's shadow makes of a recipe in several trials, or raises `Declined`."""
    shadow, outcomes = rehearsal(), list[Recipe]()
    for _ in range(_TRIALS):
        try:
            leaves, _structure = transforms.flatten(shadow(defer(start.copy())))
        except _NeedsPixels:
            raise Declined("needs the pixels of this kind of image") from None
        except (TypeError, ValueError, RuntimeError) as error:
            raise Declined(f"raises {type(error).__name__} for this kind of image") from None
        outcomes += (each.recipe for each in leaves if isinstance(each, Deferred) and each.recipe)
    return outcomes or [start]


class Rehearsal:
    """Records an image of some kind when it is constructed, with a private generator.

    It runs no unknown step, and supposes that such a step keeps the image's kind.

    Attributes:
        unrecorded: The steps that would run as they are, with the reasons.
        without_kernel: Those that would be recorded, and then be executed by their library.
        native: How many other steps there are.
    """

    def __init__(self, pipeline: Pipeline, kind: Kind) -> None:
        self.unrecorded: dict[str, None] = {}
        self.without_kernel: dict[str, None] = {}
        self.native = 0
        source = Source(kind, (_TYPICAL_SIDE, _TYPICAL_SIDE), None, _refuse_pixels, is_plain=True)
        with DrawingFrom(torch.Generator()):
            self._go_through(pipeline, Recipe(source))

    def _go_through(self, pipeline: Pipeline, recipe: Recipe) -> Recipe:
        for step in pipeline.steps:
            if step in pipeline.inside:
                inside = pipeline.inside[step]
                recipe = [recipe, *(self._go_through(each, recipe.copy()) for each in inside)][-1]
                continue
            try:
                outcomes = self._record(step, recipe)
            except Declined as declined:
                self.unrecorded[f"{step.name}, which {declined}"] = None
                recipe.table = identity(recipe.table.kind)
                continue
            causes = [op.cause for each in outcomes for op in each.operations if op.cause]
            self.without_kernel |= dict.fromkeys(f"{step.name} ({cause})" for cause in causes[:1])
            self.native += not causes
            recipe = outcomes[-1]
        return recipe

    def _record(self, step: PipelineStep, recipe: Recipe) -> list[Recipe]:
        rehearsal = step.known.rehearsal
        recorder = "" if step.known.obstacle else step.recorder(recipe.table)
        side = max(_TYPICAL_SIDE, 0 if isinstance(recorder, str) else recorder.least_side + 1)
        recipe.size, recipe.operations = (side, side + 1), []
        if not isinstance(recorder, str):
            with contextlib.suppress(Declined):
                return [recorder.record(recipe) or recipe]
            return [recipe]
        if recorder or rehearsal is None:
            raise Declined(recorder or "gets something other than a grey or colour image")
        return _outcomes_of(rehearsal, recipe)
