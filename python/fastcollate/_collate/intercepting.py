"""Sends the large copies in a user's collate function to the engine, through a function mode."""

import contextlib
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import _core
from .._batch.layout import with_dims_in_order
from .._compat import collation, modes
from .._eager import untraced
from .._memory import fallbacks, placement
from .replacement import StandIn, name_of

_LEAST_BYTES = 256 << 10  # of a result. The allocator reuses smaller blocks by itself
_BYTES_FOR_A_CALL = 32 << 10  # our copy of that many saves what the mode adds to one torch call
_SHORTEST_RUN = 64  # bytes. Torch interleaves shorter pieces faster
_PATIENCE = 3  # batches in a row that do not pay
_LONGEST_PAUSE = 1024  # batches, after which the mode is tried again
_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_ATTENTION = (
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
    torch.nn.MultiheadAttention,
)


def _sources(tensors: Any) -> _core.Sources | None:
    """Returns the tensors for the engine, or None unless they are plain, alike and large."""
    if type(tensors) not in (list, tuple) or set(map(type, tensors)) != {torch.Tensor}:
        return None
    first = tensors[0]
    if first.layout != torch.strided or first.is_nested:
        return None
    if first.nbytes * len(tensors) * 4 < _LEAST_BYTES:  # ragged ones may be larger than the first
        return None
    return _core.read_sources(tuple(tensors))


def _cat(
    target: _core.Target, /, tensors: Any = None, dim: Any = 0, **others: Any
) -> torch.Tensor | None:
    sources = None if others or type(dim) is not int else _sources(tensors)
    rank = 0 if sources is None else tensors[0].ndim
    if sources is None or not -rank <= dim < rank:
        return None
    dim %= rank
    shapes = sources.shapes()
    differs = (shapes != shapes[0]).any(axis=0)
    differs[dim] = False
    order = [0, *range(2, rank), 1] if sources.channels_last else list(range(rank))
    axis = order.index(dim)
    run = shapes[:, order[axis:]].prod(axis=1).mean() * sources.dtype.itemsize
    if differs.any() or (axis and run < _SHORTEST_RUN):
        return None
    batch = sources.concat(target, sources.dtype, order, axis)
    if sources.channels_last:
        return with_dims_in_order(batch, (0, rank - 1, *range(1, rank - 1)))
    return batch


def _stack(
    target: _core.Target, /, tensors: Any = None, dim: Any = 0, **others: Any
) -> torch.Tensor | None:
    sources = None if others or type(dim) is not int else _sources(tensors)
    rank = 0 if sources is None else tensors[0].ndim + 1
    if sources is None or not -rank <= dim < rank:
        return None
    dim %= rank
    if dim == 0:
        return sources.stack_unless_ragged(target, sources.dtype)
    if dim == rank - 1 or len(sources.shapes()) > 1:
        return None
    # As in torch, the tensors are joined along that dimension, which is then split in two.
    joined, shape = _cat(target, tensors, dim), list(tensors[0].shape)
    if joined is None:
        return None
    shape.insert(dim, len(tensors))
    return joined.as_strided_(shape, joined.view(shape).stride())


def _pad_sequence(
    target: _core.Target,
    /,
    tensors: Any,
    batch_first: bool = False,
    value: Any = 0.0,
    side: str = "right",
    **others: Any,
) -> torch.Tensor | None:
    sources = None if others or side not in ("left", "right") else _sources(tensors)
    if sources is None or not tensors[0].ndim or type(value) not in (int, float):
        return None
    shapes, dtype = sources.shapes(), sources.dtype
    if (shapes[:, 1:] != shapes[0, 1:]).any():
        return None
    fill = bytes(tensors[0].new_full((1,), float(value)).view(torch.uint8).tolist())
    box = shapes.max(axis=0).tolist()
    batch = sources.pad(target, dtype, range(len(box)), None, box, fill, side == "left")
    return batch if batch_first else _core.copy_array(batch.transpose(0, 1), target)


_NATIVE: dict[object, Callable[..., torch.Tensor | None]] = {
    torch.stack: _stack,
    torch.cat: _cat,
    torch.concat: _cat,
    torch.concatenate: _cat,
    collation.pad_sequence: _pad_sequence,
}


class _Mode(TorchFunctionMode):
    """For one call of the user's function. Torch turns it off while it handles an operation."""

    def __init__(self) -> None:
        self.calls = self.bytes_copied = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **options)
        self.calls += 1
        native = _NATIVE.get(func)
        if native is not None:
            # In a worker, default_collate passes new, row-major memory that nothing else refers to.
            own_out = options.get("out") is not None and collation.called_by_default_collate()
            no_out = own_out or options.get("out") is None
            given = {name: value for name, value in options.items() if name != "out" or not no_out}
            with modes.own_mode_suspended():
                target = placement.choose(False).with_channels_last(not own_out)
                batch = None if modes.torch_is_watching() else native(target, *args, **given)
            if batch is not None:
                self.bytes_copied += batch.nbytes
                return batch
        return func(*args, **options)


def _may_hook_modules() -> bool:
    """Without a GIL, a change to the global hooks can fail a module call on another thread."""
    if not _FREE_THREADED:
        return True
    workers = (thread.name.startswith("fastcollate-worker") for thread in threading.enumerate())
    return threading.current_thread() is threading.main_thread() and not any(workers)


class Intercepting(StandIn):
    """Calls a function whose ``torch.stack``, ``torch.cat`` and ``pad_sequence`` are then native.

    The mode slows every torch call a little. So where too little is copied, it pauses.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        self._misses = self._pause = 0
        self._attends: bool | None = None  # whether it runs attention, once that is known
        self.original = original

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return untraced(Intercepting.__call__)(self, *arguments, **options)
        state = vars(self)  # worker threads may race for these, which only moves a pause
        if state["_pause"] > 0:
            state["_pause"] -= 1
            return self.original(*arguments, **options)
        if state["_attends"] or modes.torch_is_watching():
            return self.original(*arguments, **options)
        if state["_attends"] is None and not _may_hook_modules():
            fallbacks.count("collate function left as it is", "it runs on threads without a GIL")
            return self.original(*arguments, **options)
        with contextlib.ExitStack() as scope:
            mode = scope.enter_context(_Mode())
            scope.enter_context(modes.own_mode())
            with self._leaving_for_attention(scope):
                batch = self.original(*arguments, **options)
        pays = mode.bytes_copied >= max(_LEAST_BYTES, mode.calls * _BYTES_FOR_A_CALL)
        state["_misses"] = misses = 0 if pays else state["_misses"] + 1
        if misses >= _PATIENCE:
            state["_pause"] = min(_LONGEST_PAUSE, 64 << min(misses - _PATIENCE, 8))
            fallbacks.count("collate function left as it is", "it copies too little to gain")
        return batch

    @contextlib.contextmanager
    def _leaving_for_attention(self, scope: contextlib.ExitStack) -> Iterator[None]:
        """Under any mode it skips its fused path, whose results differ. The first call tells."""
        if self._attends is not None:
            yield
            return
        thread = threading.get_ident()

        def before_forward(module: torch.nn.Module, _: object) -> None:
            if isinstance(module, _ATTENTION) and not is_dynamo_compiling():  # noqa: SIM102
                if threading.get_ident() == thread and not modes.torch_is_watching():
                    self._attends = True
                    scope.close()
                    fallbacks.count("collate function left as it is", "it runs attention")

        with torch.nn.modules.module.register_module_forward_pre_hook(before_forward):
            yield
        self._attends = bool(self._attends)

    def __repr__(self) -> str:
        return f"optimized({name_of(self.original)})"
