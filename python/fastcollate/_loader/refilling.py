"""Keeps a dataset that refills one array from changing the batches that a thread has read ahead."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _core, _tree
from .._batch.columns import Array
from .._collate.request import request_for
from .config import LoaderConfig


def collate_for_thread(config: LoaderConfig) -> Callable[[Any], object]:
    """Returns the collate function, made to copy any memory that a batch shares with its samples.

    A dataset that several threads read must be thread-safe, and so cannot refill anything.
    """
    request = request_for(config.collate_fn)
    always_copies = request is not None and not request.shows_values
    if config.num_workers > 1 or always_copies or (config.batched and not config.is_iterable):
        return config.collate_fn
    return functools.partial(_collate_apart, config.collate_fn, config.batched)


def _collate_apart(collate_fn: Callable[[Any], object], batched: bool, samples: Any) -> Any:
    # A refilled array is the last sample's too, or else the batch is wrong under torch as well.
    leaves = _tree.flatten(samples[-1] if batched else samples).values()
    spans = [span for leaf in leaves if (span := _core.span_of(leaf))]
    batch = collate_fn(samples)
    copies: dict[int, object] = {}

    def apart(_: _tree.Path, leaf: Array) -> object:
        own = _core.span_of(leaf)
        if not (own and any(own[0] < high and low < own[1] for low, high in spans)):
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = _copy(leaf)
        return copies[id(leaf)]

    copied = _tree.map_leaves(batch, apart) if spans else batch
    return copied if copies else batch


def _copy(array: Array) -> object:
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    if type(array) is not torch.Tensor or not array.numel():
        return array.clone()
    # Its strides decide the bits of what is computed from it, so they stay if it has gaps too.
    reach = 1 + sum(
        (size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True)
    )
    if reach < array.numel():  # It overlaps itself.
        return array.as_strided((reach,), (1,)).clone().as_strided(array.shape, array.stride())
    return array.new_empty_strided(array.shape, array.stride()).copy_(array)
