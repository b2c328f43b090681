"""What a state says of the loader that it came from, and whether another can take it."""

from collections.abc import Mapping, Sized
from typing import Any

from torch import distributed
from torch.utils.data import DataLoader, IterableDataset

from ..._collate.field import type_name
from ..._errors import ArgumentError, ArgumentTypeError
from .order import nested

VERSION = 1
_MUST_AGREE = {
    "stream": "an iterable dataset",
    "length": "the dataset's length",
    "batch_size": "the batch size",
    "replicas": "the sampler's number of replicas",
}
_KEYS = {*_MUST_AGREE, "rank", "workers", "finished", "random", "readers", "samplers"}


def describe(loader: DataLoader[Any]) -> dict[str, Any]:
    dataset, batches = loader.dataset, loader.batch_sampler
    samplers = nested(loader.sampler if batches is None else batches)

    def first(name: str) -> int | None:
        values = (getattr(sampler, name, None) for sampler in samplers)
        return next((value for value in values if type(value) is int), None)

    in_group = distributed.is_available() and distributed.is_initialized()
    stream = isinstance(dataset, IterableDataset)
    return {
        "version": VERSION,
        "stream": stream,
        "length": len(dataset) if isinstance(dataset, Sized) and not stream else None,
        "batch_size": first("batch_size"),
        "replicas": first("num_replicas"),
        "rank": distributed.get_rank() if in_group else first("rank"),
    }


def check_format(state: object) -> None:
    if not isinstance(state, Mapping):
        raise ArgumentTypeError(f"expected a loader's state_dict, got {type_name(state)}")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ArgumentError(
            f"this state has format version {version}, and this fastcollate reads up to {VERSION}. "
            "Upgrade fastcollate."
        )
    if type(version) is not int or not state.keys() >= _KEYS:
        raise ArgumentError(
            f"expected the state of a fastcollate.DataLoader, got the keys {list(state)}"
        )


def check_fit(state: Mapping[str, Any], loader: DataLoader[Any], readers: int) -> None:
    own = describe(loader)
    for key, words in _MUST_AGREE.items():
        if state[key] != own[key]:
            raise ArgumentError(
                f"this state is from another loader: {words} was {state[key]}, and is {own[key]}."
            )
    if own["stream"] and not state["finished"] and len(state["readers"]) != readers:
        raise ArgumentError(
            f"this state is from a stream that had {len(state['readers'])} readers, and it now has "
            f"{readers}. Each has its own place in the stream, so keep num_workers as it was."
        )
