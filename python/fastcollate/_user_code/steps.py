"""Follows a step of the user's own in a pipeline, such as a lambda or a class around a filter."""

from typing import Any

import torch

from .._collate.stand_in import name_of
from .._errors import Declined
from .._guards import Guards, defining_module
from .._images.deferred import ONE_BY_ONE, Deferred, realized
from .._images.steps import Container, KnownStep, Step
from .._memory import fallbacks
from . import source
from .callees import Callees, is_called_plainly, is_library_step
from .dispatcher import DISPATCHER, Session, choose, session_for
from .pending import Pending
from .survey import first_need_for_pixels, function_of

_PATIENCE = 4  # calls in a row in which a step has only needed the pixels
_RETRY = 512  # One call in so many is still followed after that.


def _held(session: Session, value: object) -> object:
    if isinstance(value, Deferred) and value.recipe is not None:
        origin = value.recipe.origin
        return session.noted(origin if isinstance(origin, Pending) else Pending(value.recipe))
    return realized(value)


class _UsersStep:
    """Calls a step with its calls redirected, for as long as that gains."""

    def __init__(self, step: Any, callees: Callees) -> None:
        self._step, self._callees = step, callees
        self._misses, self._cause = 0, ""  # Threads may safely race for these.

    def obstacle(self) -> str:
        if self._misses < _PATIENCE:
            return "runs under a debugger" if source.is_watched() else ""
        self._misses += 1
        return self._cause if self._misses % _RETRY else ""

    def __call__(self, *inputs: object) -> object:
        uses = self._callees.uses
        with session_for(self._callees) as session:
            result = choose(self._step, tuple([_held(session, each) for each in inputs]), {})()
            if session.leaves(result) is None:  # One image that comes twice must stay one.
                result = session.made_real(result)
            has_gained = session.has_work_waiting(result) or self._callees.uses != uses
            result = session.replaced(result, Pending.released)
        self._misses = 0 if has_gained else self._misses + 1
        self._cause = session.needs_pixels or "is not a step that we know"
        if session.needs_pixels:
            fallbacks.count(ONE_BY_ONE, f"{name_of(self._step)} {self._cause}")
        return result

    def rehearsal(self) -> Step:
        """Returns a step that does nothing, or declines if this one may need the pixels."""
        if cause := first_need_for_pixels(self._step, self._callees):
            raise Declined(cause)
        return lambda image: image


def _describe_sequential(step: torch.nn.Sequential, guards: Guards) -> Container:
    kind, modules = guards.attribute(step, "__class__"), list(step)
    is_plain = is_called_plainly(step)
    guards.condition(lambda: is_called_plainly(step) == is_plain and list(step) == modules)
    if not (is_plain and guards.keeps_methods(kind, kind, "forward", "__iter__")):
        raise Declined("has hooks, or has been patched")

    def with_several(*inputs: object) -> object:
        return step(*realized(inputs))  # which raises torch's own error

    return Container(modules, lambda _: with_several, is_sequence=True)


def describe_step(step: Any, guards: Guards) -> KnownStep | Container | None:
    """Returns a step whose shadow redirects its calls, or None if we would not follow it."""
    if type(step) is torch.nn.Sequential and is_library_step(step):
        return _describe_sequential(step, guards)
    if (function := function_of(step)) is None:
        return None
    callees = Callees(defining_module(function).partition(".")[0], DISPATCHER, step)
    followed = callees.followed(function)
    if followed is None or isinstance(followed.rewritten(function), str):
        return None
    shadow = _UsersStep(step, callees)
    return KnownStep(shadow=shadow, rehearsal=shadow.rehearsal, obstacle=shadow.obstacle)
