"""The states of torch's, Python's and NumPy's generators, as plain values that can be compared."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._compat.generator_bytes import fingerprint

States = dict[str, Any]
GLOBAL: dict[str, Any] = {"torch": torch.default_generator, "python": random, "numpy": np.random}
KINDS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    return (value.dtype.str, value.tobytes()) if type(value) is np.ndarray else value


def _with_arrays(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_arrays(each) for key, each in value.items()}
    return np.frombuffer(value[1], value[0]) if type(value) is tuple else value


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):  # which has none
        return None
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _plain(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(_with_arrays(state))


def capture(generators: Mapping[str, Any] = GLOBAL) -> States:
    return {name: state_of(generator) for name, generator in generators.items()}


class Watcher:
    """Captures the global generators after every batch. Most datasets leave most of them alone."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, Any]] = {}  # a fingerprint, and the state then

    def capture(self) -> States:
        return {name: self._state(name, generator) for name, generator in GLOBAL.items()}

    def _state(self, name: str, generator: Any) -> Any:
        if (now := fingerprint(generator)) is None:
            return state_of(generator)
        then, state = self._latest.get(name, (None, None))
        if now != then:
            state = state_of(generator)
            if fingerprint(generator) == now:  # or another thread has drawn meanwhile
                self._latest[name] = now, state
        return state


def restore(states: States, generators: Mapping[str, Any] = GLOBAL) -> None:
    for name, generator in generators.items():
        if states.get(name) is not None:
            set_state(generator, states[name])


def changed(states: States, others: States) -> States:
    """Those of `states` that `others` has otherwise."""
    return {name: state for name, state in states.items() if others.get(name) != state}
