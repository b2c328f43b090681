"""The shared memory behind ``cache=``: its size, its way to workers, and its counters."""

import numbers
import re
import weakref

from .. import _core, _system
from .._errors import ArgumentError, ArgumentTypeError
from .._pickling import stored_as

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_Address = tuple[int, int, int]
is_paused = False  # in the process of a trial, which must leave the real caches as they are
_open = weakref.WeakValueDictionary[_Address, "Store"]()


def parse_size(text: str) -> int | None:
    """Returns the bytes that a text such as "8GB" or "512 MiB" stands for, or None."""
    found = re.fullmatch(
        r"(\d{1,30}\.?\d*(?:e\+?\d\d?)?) ?(?:([kmgt])(i)?)?b?", text.lower().strip()
    )
    return found and int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])


def size_argument(name: str, value: object) -> int:
    """Returns the size of a cache in bytes, from a number or a text."""
    expected = f'{name}: expected a number of bytes, or a size such as "8GB", got {value!r}'
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise ArgumentTypeError(expected)
    if (nbytes := parse_size(str(value))) is None:
        raise ArgumentError(expected)
    if nbytes < _core.SharedStore.LEAST_BYTES:
        raise ArgumentError(f'{name}: {value!r} is only {nbytes} bytes. Give a unit, as in "8GB".')
    return nbytes


def size_in_words(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


class Store:
    """A `_core.SharedStore`. A pickle of it leads to the same memory, while that exists."""

    def __init__(self, nbytes: int, address: _Address | None = None) -> None:
        self.nbytes, self.native = nbytes, _core.SharedStore(nbytes, address)
        _open[self.native.address] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (self.nbytes, self.native.address)


def require_room(nbytes: int) -> None:
    """Refuses a size that the machine or the cgroup cannot give."""
    available = _system.available_memory() or _system.total_memory()
    promised = sum(each.nbytes - each.native.counts()[2] for each in list(_open.values()))
    if nbytes > (room := max(min(available, _system.address_space_left()) - promised, 0)):
        beside = " beside the other caches" if promised else ""
        raise ArgumentError(
            f"cache: {size_in_words(nbytes)} were asked for, but only {size_in_words(room)} of "
            f"memory are free{beside}. A smaller cache gains in proportion."
        )


def new_store(nbytes: int) -> Store:
    require_room(nbytes)
    return Store(nbytes)


@stored_as("reopened_cache")
def _reopened(nbytes: int, address: _Address) -> Store | None:
    """Returns the same store, or an empty one if its owner has gone, or None if that cannot fit."""
    try:
        return _open.get(address) or Store(nbytes, address)
    except (RuntimeError, MemoryError):
        try:
            return new_store(nbytes)
        except ArgumentError:
            return None


def totals() -> tuple[int, int, int]:
    """Returns the hits, misses and bytes of all the stores that this process has open."""
    counts = [each.native.counts() for each in list(_open.values())]
    hits, misses, nbytes = map(sum, zip((0, 0, 0), *counts, strict=True))
    return hits, misses, nbytes
