"""Transforms a whole batch of images straight into its tensor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .. import _core
from .._batch.columns import Indices
from . import rendering
from .kinds import Kind
from .pipeline import Pipeline
from .rendering import Work
from .sources import Images


class Group(NamedTuple):
    """The images that one dataset gives to the batch."""

    pipeline: Pipeline
    images: Images
    rows: Indices  # of the batch, one for each


class Rendered(NamedTuple):
    rows: _core.Rows
    kind: Kind  # of a sample
    channels_last: bool

    def stacks_to_plain_tensor(self) -> bool:
        """Torchvision can be set to keep its own type."""
        return self.kind.form is torch.Tensor or (
            type(torch.stack([self.kind.of(torch.empty(0))])) is torch.Tensor
        )

    def samples(self) -> list[torch.Tensor]:
        tensor = self.rows.tensor.permute(0, 3, 1, 2) if self.channels_last else self.rows.tensor
        return [self.kind.of(tensor[row]) for row in range(len(tensor))]


def _works(groups: Sequence[Group], target: _core.Target) -> list[Work] | None:
    works = []
    for pipeline, images, rows in groups:
        if pipeline.unknown_steps or not pipeline.steps:
            return None
        if (parts := images.parts(np.arange(len(rows), dtype=np.int64), target)) is None:
            return None
        for part in parts:
            stretch = pipeline.stretch(0, part.kind)
            if not (stretch and stretch.length == len(pipeline.steps) and stretch.result.is_tensor):
                return None
            works.append(Work(stretch, part, rows[part.positions], images.load))
    results = {work.stretch.result._replace(channels_last=False) for work in works}
    return works if len(results) == 1 else None


def render_batch(
    groups: Sequence[Group],
    target: _core.Target,
    after_row: Callable[[int], None] | None = None,
    as_samples: bool = False,
) -> Rendered | None:
    """None, with the generator as it was, if the images must be done one by one.

    That goes for any error too: it then comes again, at its own sample and after the same draws.
    `as_samples`: the user's code gets the rows, so they have the layout that torchvision gives.
    """
    generator, state, planned = torch.default_generator, None, None
    try:
        if (works := _works(groups, target)) is None:
            return None
        state = generator.get_state()
        if (plans := rendering.plan(works, generator, after_row)) is None:
            return None
        planned = generator.get_state()
        kind, count = works[0].stretch.result, sum(len(work.rows) for work in works)
        last = as_samples and kind.channels_last
        shape = (*plans.size, kind.channels) if last else (kind.channels, *plans.size)
        rows = _core.Rows(count, shape, kind.dtype, target)
        rendering.render(works, plans, rows.tensor, last, target)
    except Exception:
        if state is not None:
            rendering.rewind(
                generator, state, generator.get_state() if planned is None else planned
            )
        return None
    return Rendered(rows, kind, last)
