"""Describes ``RandomErasing`` to the native planner."""

from typing import Any

import torch

from ..._compat import transforms
from ..._errors import Declined
from ..._images.kinds import Size
from ..._images.pillow_kernels import finite
from ..._images.planner import PlannerStep
from ..._images.recipe import Table

SETTINGS = "p", "scale", "ratio", "value", "inplace", transforms.LOG_RATIO


def planner_steps(step: Any, table: Table, size: Size) -> list[PlannerStep]:
    """Returns the step for an input with that table. Erasing with noise has none."""
    kind = table.kind
    values = step.value if type(step.value) in (list, tuple) else [step.value]
    if not kind.is_tensor or step.inplace or len(values) not in (1, kind.channels):
        raise Declined("has unusual settings")
    if kind.is_subclass and ".v2." not in step.__module__:
        raise Declined("is of v1 and gets a tv_tensor, whose class it may drop")
    pixel = torch.empty(kind.channels, dtype=kind.dtype)
    pixel[:] = torch.tensor(list(map(finite, values)))
    scale, ratio = [list(map(finite, pair)) for pair in (step.scale, step.ratio)]
    if not (
        len(scale) == len(ratio) == 2 and 0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]
    ):
        raise Declined("has an unusual scale or ratio")
    logarithms = getattr(step, transforms.LOG_RATIO, torch.log(torch.tensor(step.ratio)))
    return [
        PlannerStep(
            "erase",
            probability=finite(step.p),
            bounds=(*scale, *logarithms.tolist()),
            values=pixel.view(torch.uint8).numpy().tobytes(),
        )
    ]
