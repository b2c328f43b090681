"""Reads and writes the states of torch's, Python's and NumPy's random number generators.

A state is made of plain values, so it can be compared, and loads under ``torch.load``'s safety.
"""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

Path = tuple[str | int, ...]  # the attributes and keys that lead to an object
Name = str | Path  # a string names a global generator
States = dict[Name, Any]

GLOBAL: dict[Name, object] = {
    "torch": torch.default_generator,
    "python": random,
    "numpy": np.random,
}
KINDS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
)


def _without_arrays(value: object) -> object:
    if type(value) is dict:
        return {key: _without_arrays(each) for key, each in value.items()}
    return (value.dtype.str, value.tobytes()) if type(value) is np.ndarray else value


def _with_arrays(value: object) -> Any:
    if type(value) is dict:
        return {key: _with_arrays(each) for key, each in value.items()}
    return np.frombuffer(value[1], value[0]) if type(value) is tuple else value


def _bits(generator: np.random.Generator | np.random.BitGenerator) -> np.random.BitGenerator:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def state_of(generator: Any) -> object:
    """Returns the generator's state, or None for one that reads the system's entropy."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        return _without_arrays(_bits(generator).state)
    if hasattr(generator, "getstate"):
        try:
            return generator.getstate()
        except NotImplementedError:  # as from ``SystemRandom``
            return None
    return _without_arrays(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    """Gives the generator a state that `state_of` has returned."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        _bits(generator).state = _with_arrays(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(_with_arrays(state))


def new_generator(state: object) -> object:
    """Returns a generator of the kind that this state came from, in that state."""
    generator: object
    if isinstance(state, dict):
        bits = getattr(np.random, state["bit_generator"])()
        generator = (np.random.RandomState if "gauss" in state else np.random.Generator)(bits)
    else:
        generator = torch.Generator() if isinstance(state, bytes) else random.Random()
    set_state(generator, state)
    return generator


def capture(generators: Mapping[Name, object] = GLOBAL) -> States:
    """Returns the state of each generator, under its name."""
    return {name: state_of(generator) for name, generator in generators.items()}


def changed(states: States, others: States) -> States:
    """Returns the entries of `states` that `others` lacks, or has another value for."""
    return {name: state for name, state in states.items() if others.get(name) != state}
