"""What an iterator takes its batches from."""

import enum
import traceback
from typing import Any, Final, NoReturn, Protocol

GRACE_SECONDS = 1.0  # that an abrupt close gives workers to finish


class _End(enum.Enum):  # which keeps its identity through a pickle
    END = enum.auto()


END: Final = _End.END


class Failure:
    """An error of the dataset or the collate function, in its batch's place in the epoch."""

    def __init__(self, error: object) -> None:
        """Takes an exception, or a worker process's ``ExceptionWrapper``."""
        self._errors: list[Any] = [error]

    def throw(self) -> NoReturn:
        """Raises the error. It leaves no reference cycle, which would keep workers running."""
        if isinstance(self._errors[0], BaseException):
            raise self._errors.pop()
        try:
            self._errors[0].reraise()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        raise AssertionError("reraise returned")


class Source(Protocol):
    """Gives an iterator its batches. Its first epoch starts when it is made.

    After it has raised, only `close` may be called.
    """

    def take(self) -> object:
        """Returns the next batch, a `Failure`, or `END`."""

    def restart(self) -> None:
        """Drops what is left of this epoch, and starts another."""

    def alive(self) -> bool:
        """Returns whether all its workers are still running."""

    def close(self, *, abruptly: bool = False) -> None:
        """Stops the workers. `abruptly`: some may be dead or stuck, so do not wait long."""
