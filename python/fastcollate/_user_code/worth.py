"""Tells the transforms that a library does sooner than we could record and execute them.

An image that the user's code already has cannot wait for its batch. Recording it costs about 100
microseconds, which only a kernel with enough pixels, or a quicker way to draw, can repay.
"""

import numpy as np
import torch

from .._images.kinds import inspect
from .._images.pipeline import Pipeline

_MOST_SMALL_PIXELS = 64 * 64


def _has_no_bytes(value: object) -> bool:
    """Returns whether it is an array of another dtype than the kernels take."""
    if type(value) is np.ndarray:
        return bool(value.dtype != np.uint8)
    return isinstance(value, torch.Tensor) and value.dtype is not torch.uint8


def _is_small(value: object) -> bool:
    found = inspect(value)
    return found is not None and found[1][0] * found[1][1] <= _MOST_SMALL_PIXELS


def function_gains_nothing(value: object) -> bool:
    return _has_no_bytes(value) or _is_small(value)


def pipeline_gains_nothing(pipeline: Pipeline, value: object) -> bool:
    steps = pipeline.steps
    if _has_no_bytes(value):
        return pipeline.is_known and not any(step.name == "ToPILImage" for step in steps)
    return _is_small(value) and all(
        step.has_recorders and not step.name.startswith(("Random", "AugMix")) for step in steps
    )
