"""Records a whole batch in the engine, as a shortcut for the usual steps on small images.

Recording a step in Python takes several times as long as executing it on a CIFAR image. The native
planner makes the same draws with no torch call for each. Each draw takes one word of the generator.
So a copy of the generator is read ahead, and the generator is then moved on by the words used.
A step needs no planner to be native, and each one's planner is checked before its first use.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from .._batch.columns import Indices
from .kinds import Size
from .recipe import Operation, Table


class Choice(NamedTuple):
    """A node in the tree of all that a step may do. A leaf has operations, and no branches."""

    operations: Sequence[Operation] = ()
    branches: Sequence["Choice"] = ()
    bound: float | None = None  # If set, a fraction below it takes the first of two branches.


class Draws:
    """Gives the draws that lead down one path of a tree, and stops where that path ends."""

    class Unfinished(Exception):
        """Its arguments are the number of branches and the bound of the next draw."""

    def __init__(self, path: tuple[int, ...]) -> None:
        self._path = iter(path)

    def below(self, stop: int, bound: float | None = None) -> int:
        """Stands for ``torch.randint(stop, ())``."""
        if (branch := next(self._path, None)) is None:
            raise self.Unfinished(stop, bound)
        return branch

    def at_most(self, probability: float) -> bool:
        """Stands for ``torch.rand(()) <= probability``, which torch compares as float32."""
        return not self.below(2, float(np.nextafter(np.float32(probability), np.float32(2))))


def tree_of(choose: Callable[[Draws], Sequence[Operation]], path: tuple[int, ...] = ()) -> Choice:
    """Returns every outcome of a function that makes a few draws, and returns operations."""
    try:
        return Choice(choose(Draws(path)))
    except Draws.Unfinished as unfinished:
        count, bound = unfinished.args
    return Choice((), [tree_of(choose, (*path, branch)) for branch in range(count)], bound)


class PlannerStep(NamedTuple):
    """A step, as csrc/core/image/planner.h describes it."""

    name: str
    size: tuple[int, ...] = (0, 0)
    filter: str = ""
    resizer: str = ""
    padding: tuple[int, ...] = (0, 0, 0, 0)  # left, top, right, bottom
    pad_if_needed: bool = False
    border: str = "constant"
    fill: tuple[int, ...] = (0, 0, 0)
    probability: float = 0
    ratio: tuple[float, ...] = (0, 0)  # the least and the greatest
    # The bounds between which a random rectangle draws its area and its ratio's logarithm.
    bounds: tuple[float, ...] = ()
    choice: Choice = Choice()
    values: bytes = b""  # that an erased pixel gets, one channel after the other

    def size_after(self, size: Size | None) -> Size | None:
        """Returns the size of the step's results, or None if that is not known."""
        if self.name == "resize_short":
            return None
        if self.size != (0, 0):
            return self.size[0], self.size[1]
        left, top, right, bottom = self.padding
        return size and (top + size[0] + bottom, left + size[1] + right)


class Program:
    """The planner's steps for one kind of image, and the table that follows them."""

    def __init__(self, steps: Sequence[PlannerStep], table: Table, moves_tensors: bool) -> None:
        assert table.entries is not None
        self.steps, self.table, self.native = steps, table, _core.ImageProgram(steps, table.entries)
        # If so, the library's strides depend on the sizes and the draws.
        self.moves_tensors = moves_tensors


_NO_WORDS, _NO_CROPS = np.empty(0, np.uint32), np.empty(0, np.float32)
_lock = threading.Lock()  # or two threads would read the same words


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def _crops(steps: Sequence[PlannerStep], count: int, state: torch.Tensor) -> NDArray[np.float32]:
    """Returns the area and the ratio that each word would give to each random rectangle."""
    bounds = [step.bounds for step in steps if step.bounds]
    if not bounds:
        return _NO_CROPS
    values, ahead = torch.empty(len(bounds), 2, count), torch.Generator()
    for (shares, ratios), (low, high, log_low, log_high) in zip(values, bounds, strict=True):
        shares.uniform_(low, high, generator=ahead.set_state(state))
        ratios.uniform_(log_low, log_high, generator=ahead.set_state(state)).exp_()
    return values.numpy()


def plan(
    programs: Sequence[Program], chosen: Indices, sizes: Indices, generator: torch.Generator
) -> _core.ImagePlans | None:
    """Plans each image with the program chosen for it, and makes the draws of all of them.

    Returns None, and draws nothing, if an image needs special care or the results differ in size.
    """
    plans = _core.ImagePlans([program.native for program in programs], chosen, sizes)
    if not (most_words := max(program.native.most_words for program in programs)):
        return None if plans.draw(_NO_WORDS, [_NO_CROPS] * len(programs)) is None else plans
    with _lock:
        state = generator.get_state()
        pairs = torch.empty(-(-len(chosen) * most_words // 2), dtype=torch.int64)
        pairs.random_(-(1 << 63), None, generator=torch.Generator().set_state(state))
        # The first word of each pair is its high half.
        words = pairs.numpy().astype(">i8").view(">u4").astype(np.uint32)
        used = plans.draw(words, [_crops(each.steps, len(words), state) for each in programs])
        if used:
            torch.empty(used).uniform_(generator=generator)
    return None if used is None else plans
