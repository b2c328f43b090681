"""Compares a fast path with the code that it replaces, before its first use in a process.

A library whose behaviour has changed then costs speed, and never a wrong batch. Only the library's
side of a check may raise: an error on our side is a bug of ours, and comes through.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

from ._compat import modes
from ._errors import Declined

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MOST_KEYS = 1024


class _LibraryRaised(Exception):
    """The library has refused a check's input."""


def by_library(
    function: Callable[_Arguments, _Result],
    *arguments: _Arguments.args,
    **options: _Arguments.kwargs,
) -> _Result:
    """Makes a check's call to the library. If that raises, the check fails."""
    try:
        return function(*arguments, **options)
    except Exception as error:
        raise _LibraryRaised from error


class FirstUseCheck(Generic[_Arguments]):
    """Runs one comparison once for each key, and remembers the answers.

    Args:
        operation: What is checked, in the words that a fallback's reason is to use.
        compare: Returns whether both sides give the same. It must not draw from a global generator.
        subclasses: Whether it needs ``__torch_function__``, and so cannot be hidden from modes.
    """

    def __init__(
        self, operation: str, compare: Callable[_Arguments, bool], *, subclasses: bool = False
    ) -> None:
        self.operation, self._compare, self._subclasses = operation, compare, subclasses
        self.answers: dict[Hashable, bool] = {}

    def passes(
        self, key: Hashable, /, *arguments: _Arguments.args, **options: _Arguments.kwargs
    ) -> bool:
        """Returns the answer for the key. Only the first call with that key reads the arguments."""
        if (answer := self.answers.get(key)) is None:
            if len(self.answers) >= _MOST_KEYS:
                self.answers.clear()
            try:
                with contextlib.nullcontext() if self._subclasses else modes.unwatched():
                    answer = self._compare(*arguments, **options)
            except _LibraryRaised:
                answer = False
            self.answers[key] = answer
        return answer

    def require(
        self, key: Hashable, /, *arguments: _Arguments.args, **options: _Arguments.kwargs
    ) -> None:
        """Raises `Declined` unless the check passes."""
        if not (self.answers.get(key) or self.passes(key, *arguments, **options)):
            raise Declined(f"the installed version differs from ours in {self.operation}")
