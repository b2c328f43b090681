"""What an iterator takes its batches from."""

import enum
import traceback
from typing import Any, NoReturn, Protocol

GRACE_SECONDS = 1.0  # that an abrupt close gives workers to finish


class _End(enum.Enum):  # which keeps its identity through a pickle
    END = enum.auto()


END: Any = _End.END


class Failure:
    """An error of the dataset or the collate function, in its batch's place in the epoch."""

    def __init__(self, error: object) -> None:
        """From an exception, or from a worker process's ``ExceptionWrapper``."""
        self._errors: list[Any] = [error]

    def throw(self) -> NoReturn:
        """Leaves no reference cycle, which would keep an abandoned iterator's workers running."""
        if isinstance(self._errors[0], BaseException):
            raise self._errors.pop()
        try:
            self._errors[0].reraise()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        raise AssertionError("reraise returned")


class Source(Protocol):
    """Starts its first epoch when it is made. After an exception it is good only for `close`."""

    def take(self) -> Any:
        """The next batch, a `Failure`, or `END`."""

    def restart(self) -> None:
        """Drops what is left of this epoch, and starts another."""

    def alive(self) -> bool:
        """Whether all its workers are."""

    def close(self, *, abruptly: bool = False) -> None:
        """Stops the workers. `abruptly`: some may be dead or stuck, so do not wait long."""
