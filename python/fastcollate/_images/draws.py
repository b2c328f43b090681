"""Gives the engine the numbers that torchvision would draw, without a torch call for each.

Each of its draws takes one word of the generator. So a copy of the generator is read ahead, the
engine plans with as many words as it needs, and the generator itself is then moved on by that many.
"""

import os
import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .steps import Step

_NO_WORDS, _NO_CROPS = np.empty(0, np.uint32), np.empty(0, np.float32)
_lock = threading.Lock()  # or two threads would read the same words


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def _crops(steps: Sequence[Step], count: int, state: torch.Tensor) -> NDArray[np.float32]:
    bounds = [step.bounds for step in steps if step.bounds]
    if not bounds:
        return _NO_CROPS
    values, ahead = torch.empty(len(bounds), 2, count), torch.Generator()
    for (shares, ratios), (low, high, log_low, log_high) in zip(values, bounds, strict=True):
        shares.uniform_(low, high, generator=ahead.set_state(state))
        ratios.uniform_(log_low, log_high, generator=ahead.set_state(state)).exp_()
    return values.numpy()


def draw(
    plans: _core.ImagePlans,
    rows: int,
    programs: Sequence[Sequence[Step]],
    most_words: int,
    generator: torch.Generator,
) -> bool:
    """Plans the next rows, of at most that many words each. If it cannot, nothing is drawn."""
    if not most_words:
        return plans.draw(rows, _NO_WORDS, [_NO_CROPS] * len(programs)) is not None
    with _lock:
        state = generator.get_state()
        pairs = torch.empty(-(-rows * most_words // 2), dtype=torch.int64)
        pairs.random_(-(1 << 63), None, generator=torch.Generator().set_state(state))
        # The first word of each pair is its high half.
        words = pairs.numpy().astype(">i8").view(">u4").astype(np.uint32)
        used = plans.draw(rows, words, [_crops(steps, len(words), state) for steps in programs])
        if used:
            torch.empty(used).uniform_(generator=generator)
    return used is not None
