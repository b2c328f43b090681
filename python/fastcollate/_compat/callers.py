"""Tells from Python's stack how a loader is being iterated."""

import dis
import math
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from . import private

_frame = private("sys:_getframe", "resuming under Lightning")
_OURS = __name__.partition(".")[0] + "."
_FARTHEST = 12  # frames, for subclasses and wrappers between the loader and its caller


def _frames() -> Iterator[FrameType]:
    """Yields the nearest frames outside this package, innermost first."""
    frame = _frame(1) if _frame else None
    while frame is not None and _module(frame).startswith(_OURS):
        frame = frame.f_back
    for _ in range(_FARTHEST):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Line(NamedTuple):
    """A line of a program."""

    code: CodeType
    number: int

    def names(self, name: str) -> bool:
        """Returns whether the line reads a global or built-in of that name."""
        spans = [range(start, end) for start, end, at in self.code.co_lines() if at == self.number]
        return any(
            step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval == name
            for step in dis.get_instructions(self.code)
            if any(step.offset in span for span in spans)
        )


def iterating_line() -> Line | None:
    """Returns the line that has asked for a loader's iterator."""
    outside = (frame for frame in _frames() if frame.f_code.co_name != "__iter__")
    return next((Line(frame.f_code, frame.f_lineno) for frame in outside), None)


def _lightning_frame() -> FrameType | None:
    for frame in _frames():
        if "lightning" in (module := _module(frame)) and module.endswith(".combined_loader"):
            return frame
    return None


def called_by_lightning() -> bool:
    """Returns whether Lightning's trainer has called the loader's method that is running."""
    return _lightning_frame() is not None


def lightnings_epoch_length(loader: object) -> float | None:
    """Returns how many batches Lightning will take from the iterator that it is asking for.

    That is infinite if it does not know, and then it takes each batch one step early. It is None
    if the caller is not Lightning.
    """
    frame = _lightning_frame()
    while frame is not None and "self" not in frame.f_locals:  # a comprehension's
        frame = frame.f_back
    mode = frame and frame.f_locals["self"]
    loaders, limits = getattr(mode, "iterables", ()), getattr(mode, "limits", None)
    if not limits or not any(each is loader for each in loaders):
        return None
    if type(mode).__name__ == "_Sequential":
        own = next(limit for each, limit in zip(loaders, limits, strict=True) if each is loader)
        return math.inf if math.inf in limits else float(own)
    return float(min(limits) if type(mode).__name__ == "_MinSize" else max(limits))
