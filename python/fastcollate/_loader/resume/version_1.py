"""Brings a loader's state of format version 1 to today's format."""

from collections.abc import Mapping
from typing import Any

from .random_states import GLOBAL, Name, States
from .readers import Snapshot, State, WorkerRecord

_KEPT = "stream", "length", "batch_size", "replicas", "rank", "workers"
KEYS = {*_KEPT, "finished", "random", "readers", "samplers"}


def _name(old: str) -> Name:
    """A sampler's generator was named by its depth and attribute, as in "1.generator"."""
    if old in GLOBAL:
        return old
    if old == "loader":
        return ("generator",)
    depth, _, attribute = old.partition(".")
    return (*["sampler"] * (int(depth) + 1), attribute)


def _renamed(states: Mapping[str, object]) -> States:
    return {_name(name): state for name, state in states.items() if name != "first read"}


def _reader(old: State, is_stream: bool, finished: bool) -> State:
    snapshot = Snapshot().to_state() | {"random": _renamed(old["random"])}
    if finished or not is_stream:
        return WorkerRecord(is_stream).to_state() | {
            "snapshot": snapshot | {"objects": old["objects"][:1]}
        }
    snapshot |= {key: old[key] for key in ("objects", "at", "ended")}
    has_place = old["at"] or old["ended"]
    if not has_place:
        snapshot["reading"] = old["random"].get("first read", {})
    opening = Snapshot().to_state() if has_place else None
    return WorkerRecord(True).to_state() | {
        "snapshot": snapshot,
        "opening": opening,
        "taken": old["taken"],
    }


def _order(old: State, received: int, later: list[int], has_replicas: bool) -> State:
    opening = _renamed(old.get("opening", {}))
    drawing = _renamed(old["drawing"]) if "drawing" in old else None
    # It did not tell whether the loader's own generator had shuffled.
    used = [n for n in (*opening, *(drawing or ())) if not (has_replicas and n == ("generator",))]
    for depth, epoch in enumerate(old.get("epochs", ()), 1):
        opening |= {} if epoch is None else {(*["sampler"] * depth, "epoch"): epoch}
    return {
        "opening": opening,
        "drawing": drawing,
        "used": used,
        "at": old["at"],
        "states": old["states"],
        "steady": {},
        "ran_out": old.get("last") == old["at"],
        "drawn": max([received, 1, *(number + 1 for number in later)]),
        "exhausted": False,
        "first": old["first"],
        "last": None,
    }


def migrate(old: Mapping[str, Any]) -> State:
    """Returns the state as this version would have saved it, as far as it tells."""
    state = {key: old[key] for key in _KEPT}
    state |= {"random": _renamed(old["random"]), "origin": {}, "epoch": None, "next": None}
    finished, is_stream, samplers = old["finished"], old["stream"], old["samplers"] or {}
    readers = [_reader(reader, is_stream, finished) for reader in old["readers"]]
    count, method = old.get("mode", "0 ").split(" ")[:2]
    in_processes = count != "0" and method != "thread"
    dataset = [] if in_processes or not readers else readers[0]["snapshot"]["objects"]
    workers = None
    if readers:
        workers = {
            "mode": old["mode"],
            "number": old["epoch"] + finished,
            "seeding": old["seeding"],
        }
        workers["readers"] = readers if in_processes or not finished else []
    if finished or workers is None:
        samplers = samplers.get("states", [])
        state["next"] = {
            "workers": workers,
            "dataset": dataset,
            "samplers": samplers,
            "order": None,
        }
        return state
    order = None
    if not is_stream:
        order = _order(samplers, old["received"], old["later"], old["replicas"] is not None)
        # It did not tell how far the sampler had been read ahead, so drawing again sets these.
        moved = (order["drawing"] or order["opening"]).keys() - GLOBAL.keys()
        state["random"] = {n: each for n, each in state["random"].items() if n not in moved}
    state["epoch"] = workers | {key: old[key] for key in ("received", "later", "turn")}
    state["epoch"] |= {"dataset": [] if is_stream else dataset, "random": {}, "order": order}
    return state
