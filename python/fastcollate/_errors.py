"""What fastcollate raises.

Each class is also the built-in type that torch raises for the same input, so existing handlers keep
working. Each takes just a message, which is how a DataLoader rebuilds the error of a worker.
"""

import contextlib
import operator
import sys
from typing import Any

from ._pickling import stored_as


class CollateError(Exception):
    """The base class of the errors that fastcollate raises.

    Each is also the built-in type that torch raises for the same input, so existing handlers keep
    working. An error in a batch names the sample and the field. An error from your own dataset
    keeps its type, and our datasets add the index to it.
    """

    def __reduce__(self) -> str | tuple[object, ...]:
        kind, reduced = type(self), super().__reduce__()
        if kind.__module__ != __name__:
            return reduced
        return _unpickle_error, (kind.__name__, *self.args), *reduced[2:]


@stored_as("error")  # A stored name on the classes themselves would show in tracebacks.
def _unpickle_error(name: str, *arguments: object) -> object:
    return globals()[name](*arguments)


class ArgumentError(CollateError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(CollateError, TypeError):
    """An argument has the wrong type."""


class UntouchableError(ArgumentError):
    """A trial cannot run without changing something of the user's, or using it up."""


class EmptyBatchError(CollateError, IndexError, RuntimeError):
    """There are no samples."""


class MismatchError(CollateError, RuntimeError):
    """Samples differ in shape, length or dtype, or from ``out``."""


class MissingKeyError(CollateError, KeyError):
    """A sample lacks a key."""

    __str__ = Exception.__str__  # KeyError would quote the message and escape its line breaks


class UnsupportedError(CollateError, TypeError, RuntimeError):
    """A value cannot be batched, or not together with the first sample's."""


class RangeError(CollateError, ValueError, RuntimeError):
    """A number does not fit its dtype."""


class OutOfRangeError(CollateError, IndexError):
    """An index lies outside the dataset."""


class UnwrittenError(CollateError, RuntimeError):
    """``fill`` left part of a row as it found it."""


class NestingError(CollateError, RecursionError):
    """A sample contains itself, or is nested absurdly deep."""


class OutOfMemoryError(CollateError, MemoryError, RuntimeError):
    """There is no memory for the batch."""


class TransportError(CollateError, RuntimeError):
    """A batch did not get from its worker to this process."""


class WorkerError(CollateError, RuntimeError):
    """A loader's workers did not answer in time, or have been stopped."""


class OutOfTimeError(WorkerError):
    """A trial of `tune` did not end in the time that it had."""


class CheckError(CollateError, AssertionError):
    """``check=`` has found a batch that differs from torch's."""


class CompatibilityError(CollateError, RuntimeError):
    """A feature needs a private name that this version of torch or Python lacks."""


class Declined(Exception):
    """A fast path does not apply, so the code that it replaces must run. Users never see this.

    The message is the cause. `advice` names a change that would let the path apply, and that would
    not change the batches.
    """

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.advice = advice


def add_context(error: BaseException, context: str) -> None:
    """Adds a line to an error of the user's, whose type and traceback stay."""
    if sys.version_info >= (3, 11):
        with contextlib.suppress(AttributeError, TypeError):  # A frozen dataclass takes no note.
            error.add_note(context)
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{context}",)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({context})"
    else:
        error.args = (*error.args, context)


def integer_argument(name: str, value: Any, *, least: int, most: int = sys.maxsize) -> int:
    """Returns ``value`` as an int, or raises an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name}: expected an integer, got {value!r}")
    number = operator.index(value)
    if number < least:
        raise ArgumentError(f"{name}: expected at least {least}, got {number}")
    if number > most:
        raise ArgumentError(f"{name}: expected at most {most}, got {number}")
    return number


def threads_argument(value: Any) -> int:
    return integer_argument("threads", value, least=1, most=1024)
