"""The format of a loader's state, its migration, and the check that a state fits a loader.

What ``state_dict`` returns has two keys: ``"version"``, and one such as ``"rank 3"``. The value of
that is the state itself, in a tuple. ``torch.distributed.checkpoint`` does not look inside a tuple,
so the keys that it sees are the same for a new loader, and each rank gets its own state back.

The state has what `describe` gives, and:

- ``random``: every variable of the loader's process.
- ``origin``: tells whether another rank was seeded alike. See ``other_rank.py``.
- ``epoch``: the place in an unfinished epoch, from `Progress.state`, or None.
- ``next``: what a new epoch would start from, or None if the loop was still running. With both,
  the loop was left early, and `Checkpointer` decides between them when the run has resumed.
"""

from collections.abc import Mapping, Sized

from torch import distributed

from ..._collate.field import type_name
from ..._errors import ArgumentError, ArgumentTypeError
from ..config import LoaderConfig
from . import version_1
from .objects import nested_samplers
from .readers import State

VERSION = 2
_MUST_AGREE = {
    "stream": "an iterable dataset",
    "length": "the dataset's length",
    "batch_size": "the batch size",
    "replicas": "the sampler's number of replicas",
}


def _group_rank() -> int | None:
    in_group = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if in_group else None


def _sampler_setting(config: LoaderConfig, name: str) -> int | None:
    values = (getattr(sampler, name, None) for sampler in nested_samplers(config.index_sampler))
    return next((value for value in values if type(value) is int), None)


def rank_of(config: LoaderConfig) -> int | None:
    """Returns the rank of this process or of its sampler, or None if there are no ranks."""
    return _sampler_setting(config, "rank") if (rank := _group_rank()) is None else rank


def describe(config: LoaderConfig) -> State:
    """Returns what a state says of the loader that it came from."""
    dataset = config.dataset
    return {
        "stream": config.is_iterable,
        "length": len(dataset) if isinstance(dataset, Sized) and not config.is_iterable else None,
        "batch_size": _sampler_setting(config, "batch_size"),
        "replicas": _sampler_setting(config, "num_replicas"),
        "rank": rank_of(config),
    }


def pack(state: State) -> State:
    """Returns the state in the form that ``state_dict`` gives."""
    return {"version": VERSION, f"rank {_group_rank() or 0}": (state,)}


def unpack(packed: object) -> State:
    """Returns the state inside what ``state_dict`` gave, in this or in an earlier release."""
    if not isinstance(packed, Mapping):
        raise ArgumentTypeError(f"expected a loader's state_dict, got {type_name(packed)}")
    version = packed.get("version")
    if type(version) is int and version > VERSION:
        raise ArgumentError(
            f"this state has format version {version}, and this fastcollate reads up to {VERSION}. "
            "Upgrade fastcollate."
        )
    if version == 1 and packed.keys() >= version_1.KEYS:
        return version_1.migrate(packed)
    ranks = [key for key in packed if str(key).startswith("rank ")]
    if version != VERSION or not ranks:
        raise ArgumentError(
            f"expected the state of a fastcollate.DataLoader, got the keys {list(packed)}"
        )
    state: State = packed.get(f"rank {_group_rank() or 0}", packed[ranks[0]])[0]
    return state


def misfit(state: State, config: LoaderConfig) -> str | None:
    """Returns why the loader cannot go on from the state, or None if it can."""
    own = describe(config)
    for key, words in _MUST_AGREE.items():
        if state[key] != own[key]:
            return (
                f"this state is from another loader: {words} was {state[key]}, and is {own[key]}."
            )
    readers = config.processes or 1
    if own["stream"] and state["epoch"] and (saved := len(state["epoch"]["readers"])) != readers:
        return (
            f"this state is from a stream that had {saved} readers, and it now has {readers}. "
            "Each has its own place in the stream, so keep num_workers as it was."
        )
    return None
