"""Makes a state that one rank has saved fit for another, as Lightning's checkpoints need.

The place in the epoch holds for all ranks. A generator's state holds only if both ranks had seeded
that generator alike, which a fingerprint from the start of each run tells.
"""

import warnings
import zlib
from collections.abc import Collection

import torch

from . import random_states
from .objects import Frozen, nested_samplers
from .random_states import GLOBAL, Name, States
from .readers import Snapshot, State, WorkerRecord
from .variables import ORDER_ROOTS, Variables, is_counter

_SAMPLER_STATES = ("sampler", "state_dict")


def fingerprints(variables: Variables) -> States:
    """Returns a number for each generator, and one for the samplers' own states."""
    found: States = {_SAMPLER_STATES: Frozen.of(*nested_samplers(variables.roots["sampler"]))[0]}
    for name, generator in (GLOBAL | variables.generators()).items():
        is_torchs = isinstance(generator, torch.Generator)  # which remembers its seed
        found[name] = generator.initial_seed() if is_torchs else random_states.state_of(generator)  # type: ignore[attr-defined]
    return {name: zlib.crc32(repr(value).encode()) for name, value in found.items()}


def _only(states: States, alike: Collection[Name]) -> States:
    return {name: state for name, state in states.items() if is_counter(state) or name in alike}


def _tells_only_a_place(state: object) -> bool:
    """Returns whether a sampler's state is just some numbers, and so holds no rank's order."""
    if isinstance(state, dict):
        return all(map(_tells_only_a_place, state.values()))
    return state is None or isinstance(state, (int, float, str))


def _can_share(states: list[object], alike: Collection[Name], has_origin: bool) -> bool:
    began_alike = _SAMPLER_STATES in alike or not has_origin
    return not any(states) or (began_alike and all(map(_tells_only_a_place, states)))


def _order(order: State, alike: Collection[Name], has_origin: bool) -> State:
    known = all(name in alike for name in order["used"])
    known = known and _can_share(order["states"], alike, has_origin)
    order = order | {"first": None, "last": None}
    for key in ("opening", "drawing", "steady"):
        order[key] = order[key] and _only(order[key], alike if known else ())
    if known:
        return order
    warnings.warn(
        "fastcollate: the saved state is another rank's, and this rank's order cannot be told from "
        "it. The rest of this epoch has a new order, so some samples will be repeated or skipped. "
        "Save a state for each rank, or use a DistributedSampler.",
        stacklevel=2,
    )
    return order | {"at": 0, "states": [], "ran_out": False}


def _stream_reader(saved: State, unknown: list[Name]) -> State:
    reader, theirs = WorkerRecord(True), WorkerRecord.from_state(saved, True)
    trusted = theirs.opening.random.keys() - unknown
    reader.opening = reader.snapshot = Snapshot(
        _only(theirs.opening.random, trusted), reading=_only(theirs.opening.reading, trusted)
    )
    reader.taken, reader.unknown = 0 if theirs.abandoned else theirs.taken, unknown
    return reader.to_state()


def adapt(state: State, own: States, in_processes: bool) -> State:
    """Returns the state without what holds only for the rank that saved it.

    Args:
        own: This rank's `fingerprints`.
        in_processes: Whether worker processes read the dataset.
    """
    alike = {name for name, value in own.items() if state["origin"].get(name) == value}
    has_origin = bool(state["origin"])
    shared = {name for name in alike if name[0] in ORDER_ROOTS}
    state = state | {"random": _only(state["random"], shared)}
    if (following := state["next"]) is not None:
        samplers = following["samplers"]
        samplers = samplers if _can_share(samplers, alike, has_origin) else []
        state["next"] = {"workers": None, "dataset": [], "samplers": samplers, "order": None}
        if following["order"] is not None:
            state["next"]["samplers"] = []
    if (epoch := state["epoch"]) is not None:
        seeds_alike = (("generator",) if ("generator",) in own else "torch") in alike
        unknown = [name for name in own if name not in alike]
        if in_processes:  # Their global generators all follow from one seed.
            unknown = [n for n in unknown if n not in GLOBAL] + ([] if seeds_alike else [*GLOBAL])
        streams = epoch["readers"] if state["stream"] else []
        state["epoch"] = epoch | {
            "seeding": epoch["seeding"] if seeds_alike else None,
            "readers": [_stream_reader(reader, unknown) for reader in streams],
            "dataset": [],
            "random": {},
            "order": epoch["order"] and _order(epoch["order"], alike, has_origin),
        }
    return state
