"""Looks for an iterator, an open file or a queue that reading the loader would use up."""

import contextlib
import functools
import io
import logging
import multiprocessing.connection
import multiprocessing.queues
import queue
import socket
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from .._collate.field import type_name
from .._loader.config import LoaderConfig

_DEEPEST, _WIDEST, _MOST_OBJECTS = 6, 32, 20_000
_OPAQUE = (type, types.ModuleType, logging.Logger, str, bytes, int, float, torch.Tensor, np.ndarray)
_CHANNELS = (
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.connection.Connection,
    socket.socket,
)


def _attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(islice(dict.values(value), _WIDEST))
    if type(value) in (list, tuple, deque):
        return list(islice(value, _WIDEST))
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # an empty cell
            return [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return list(_attributes(value).values())


def _reachable(root: Any, avoiding: Any) -> Iterator[Any]:
    """The objects near the root, through attributes, closures and the heads of containers."""
    seen, waiting = {id(avoiding)}, deque([(root, 0)])
    while waiting and len(seen) < _MOST_OBJECTS:
        value, depth = waiting.popleft()
        if id(value) not in seen and not isinstance(value, _OPAQUE):
            seen.add(id(value))
            yield value
            yield from _named_by_iter(value)
            if depth < _DEEPEST:
                waiting.extend((part, depth + 1) for part in _parts(value))


def _named_by_iter(value: Any) -> list[Any]:
    method = getattr(type(value), "__iter__", None)
    if not isinstance(method, types.FunctionType):
        return []
    names = {"stdin": sys.stdin} | method.__globals__
    return [names[name] for name in method.__code__.co_names if name in names]


def _is_one_shot(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    return isinstance(value, _CHANNELS) or hasattr(type(value), "__next__")


def why_untouchable(config: LoaderConfig) -> str | None:
    """What a trial might use up, if anything. A forked child shares files, pipes and sockets."""
    if config.is_iterable:
        name, near = "dataset", _reachable(config.dataset, None)
    else:
        name, near = "sampler", _reachable(config.index_sampler, config.dataset)
    for found in filter(_is_one_shot, near):
        return f"the {name} is or uses a {type_name(found)}, which can be read only once"
    return None
