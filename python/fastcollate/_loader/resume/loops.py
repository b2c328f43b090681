"""Tells what has become of each loop over a loader, as far as that matters for resuming.

A loop that was left early is usually meant to go on in the resumed run. A look at one batch is not,
and neither is a validation loop that stops after a few: the unbroken run starts those afresh.
"""

import sys
import weakref

import torch

from ..._compat import callers


class Loop:
    """One call of ``iter`` on a loader. It holds nothing of the loader, its iterator or its data.

    Args:
        loader_keeps_iterator: Whether the loader refers to the iterator, for persistent workers.
    """

    def __init__(self, iterator: object, loader_keeps_iterator: bool) -> None:
        self._iterator = weakref.ref(iterator)
        self._own_references = 2 + loader_keeps_iterator  # with those of `is_left` itself
        self._was_left: bool | None = None  # once its iterator has gone on to another loop
        self.line = callers.iterating_line()
        self.trains = torch.is_grad_enabled()
        self.batches = 0
        self._outer = serving[0]  # the loop that had had a batch just before this one began
        self._took_turns = False

    def take_turn(self) -> None:
        """Notes that this loop gets a batch after another one has."""
        self._took_turns |= self.batches > 0
        if (before := serving[0]) is not None and before._outer is not self:
            before._outer = None  # or each loop would keep all the earlier ones
        serving[0] = self

    def is_left(self) -> bool:
        """Returns whether the program has let go of the iterator."""
        if self._was_left is not None:
            return self._was_left
        iterator = self._iterator()
        return iterator is None or sys.getrefcount(iterator) <= self._own_references

    def hand_over(self) -> None:
        """Notes that the same iterator is about to serve a new loop."""
        self._was_left = self.is_left()

    def is_peek(self) -> bool:
        """Returns whether this was ``next(iter(loader))``."""
        return self.batches == 1 and self.is_left() and bool(self.line and self.line.names("next"))

    def was_left_alone(self) -> bool:
        """Returns whether the loop was left, and no other had a batch while it ran."""
        return not self._took_turns and self.is_left()

    def was_left_inside_another(self) -> bool:
        """Returns whether the loop was left, and a loop around it has gone on since."""
        return self.was_left_alone() and self._outer is not None and serving[0] is self._outer


serving: list[Loop | None] = [None]  # the loop that has had the latest batch in this process
