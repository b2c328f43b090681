"""The memory of Python's and NumPy's generators, which shows whether they have drawn.

Asking NumPy for its state takes 30 microseconds or more, which is ten times the cost of a small
sample. Both libraries keep the state inside the object, and nothing here assumes where.
"""

import ctypes
import functools
import random
from typing import Any

import numpy as np


def _body(instance: object) -> bytes:
    """All but its header, which has the reference count."""
    start = object.__basicsize__
    return ctypes.string_at(id(instance) + start, type(instance).__basicsize__ - start)


def _read(generator: Any) -> object:
    if type(generator) is random.Random:
        return _body(generator), vars(generator).get("gauss_next")
    bits = getattr(generator, "_bit_generator", None)
    return (_body(generator), _body(bits)) if type(bits) is np.random.MT19937 else None


@functools.cache
def shows_draws() -> bool:
    """Every second normal draw only takes a value that the one before it has left."""
    python, numpy = random.Random(0), np.random.RandomState(0)
    seen: list[object] = []
    for _ in range(4):
        seen += _read(python), _read(numpy)
        python.gauss(0, 1)
        numpy.standard_normal()
    for seed in (1, 2):  # which leave the position alike
        python.seed(seed)
        numpy.seed(seed)
        seen += _read(python), _read(numpy)
    return len(set(seen)) == len(seen)


def fingerprint(module: object) -> object:
    """For `random` or `numpy.random`, a value that changes whenever its state does. Else None."""
    if module not in (random, np.random) or not shows_draws():
        return None
    state_of = random.getstate if module is random else np.random.get_state
    return _read(getattr(state_of, "__self__", None))
