"""Brings an error from a worker process to the consumer, with its type."""

import contextlib
import pickle
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from ..._compat.loaders import ExceptionWrapper
from ..._errors import add_context
from ..source import Failure


def _pickled(value: object) -> bytes:
    try:
        return bytes(ForkingPickler.dumps(value))
    except Exception:
        return b""


def _unpickled(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data)
    return None


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


class _RemoteError:
    """As torch's wrapper, also for a class that is local, or that takes more than a message."""

    def __init__(self, wrapper: Any, error: BaseException | None) -> None:
        self._where, self._traceback = wrapper.where, wrapper.exc_msg
        self._kinds = [(_pickled(k), id(k), k.__qualname__) for k in wrapper.exc_type.__mro__]
        self._fields = _pickled((error.args, vars(error))) if error is not None else b""

    def _kind(self) -> Any:
        """Returns the error's class or its nearest base. A local one is found by its address."""
        local = {(id(kind), kind.__qualname__): kind for kind in _subclasses(BaseException)}
        found = (_unpickled(data) or local.get((at, name)) for data, at, name in self._kinds)
        return next(kind for kind in found if kind and issubclass(kind, BaseException))

    def _rebuilt(self, kind: Any) -> Any:
        """Returns the error, made without its own constructor, which may take other arguments."""
        with contextlib.suppress(Exception):
            arguments, attributes = _unpickled(self._fields)
            error = kind.__new__(kind, *arguments)
            built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            built_in.__init__(error, *arguments)
            vars(error).update(attributes)
            return error
        return None

    def reraise(self) -> NoReturn:
        kind = self._kind()
        wrapper = ExceptionWrapper((kind, None, None), self._where)
        wrapper.exc_msg = self._traceback
        try:
            wrapper.reraise()
        except Exception as error:
            if isinstance(error, kind) or (original := self._rebuilt(kind)) is None:
                raise
        add_context(original, f"Caught {self._where}.\nOriginal {self._traceback}")
        raise original


def from_wrapper(wrapper: Any) -> Failure:
    return Failure(_RemoteError(wrapper, None))


def from_error(error: Exception, where: str | None = None) -> Failure:
    worker = get_worker_info()
    where = where or f"in DataLoader worker process {worker.id if worker else 0}"
    wrapper = ExceptionWrapper((type(error), error, error.__traceback__), where)
    return Failure(_RemoteError(wrapper, error))
