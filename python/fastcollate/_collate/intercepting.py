"""Sends the large copies in a user's collate function to the engine, through a function mode."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import _core
from .._batch.layout import has_row_major_strides, with_dims_in_order
from .._compat import collation, modes
from .._compat import tensors as plain_tensors
from .._compat.eager import eager
from .._memory import fallbacks, placement
from .._pickling import stored_as
from .stand_in import StandIn, state_of

_LEAST_BYTES = 256 << 10  # of a result. The allocator reuses smaller blocks by itself
_BYTES_FOR_A_CALL = 32 << 10  # our copy of that many saves what the mode adds to one torch call
_SHORTEST_RUN = 64  # bytes. Torch interleaves shorter pieces faster
_PATIENCE = 3  # batches in a row that do not pay
_LONGEST_PAUSE = 1024  # batches, after which the mode is tried again
_LEFT_AS_IT_IS = "collate function left as it is"
_DIM = torch.Tensor.dim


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
    target: _core.Target, /, tensors: Any = None, dim: Any = 0, **others: object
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
    target: _core.Target, /, tensors: Any = None, dim: Any = 0, **others: object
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
    **others: object,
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


def _is_large_and_dense(tensor: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.ndim > 1 and _sources([tensor]) is not None
    return is_plain and tensor.nbytes >= _LEAST_BYTES and has_row_major_strides(tensor)


# MixUp and CutMix call these on a whole batch. Their results would otherwise be new memory.


def _roll(
    target: _core.Target, /, tensor: Any = None, shifts: Any = 0, dims: Any = None, **others: object
) -> torch.Tensor | None:
    is_usual = not others and type(shifts) is int and type(dims) is int and dims == 0
    if not (is_usual and _is_large_and_dense(tensor) and (cut := -shifts % len(tensor))):
        return None
    return _cat(target, [tensor[cut:], tensor[:cut]]) if 1 not in tensor.shape else None


def _clone(target: _core.Target, /, tensor: Any = None, **others: object) -> torch.Tensor | None:
    return None if others or not _is_large_and_dense(tensor) else _core.copy_array(tensor, target)


def _scale(
    target: _core.Target, /, tensor: Any = None, factor: Any = None, **others: object
) -> torch.Tensor | None:
    if others or type(factor) is not float or not _is_large_and_dense(tensor):
        return None
    if tensor.dtype is not torch.float32 or 1 in tensor.shape:
        return None
    rows = _core.Rows(len(tensor), tensor.shape[1:], tensor.dtype, target)
    return torch.mul(tensor, factor, out=rows.tensor)


_NATIVE: dict[object, Callable[..., torch.Tensor | None]] = {
    torch.stack: _stack,
    torch.cat: _cat,
    torch.concat: _cat,
    torch.concatenate: _cat,
    collation.pad_sequence: _pad_sequence,
    **dict.fromkeys((torch.roll, torch.Tensor.roll), _roll),
    **dict.fromkeys((torch.clone, torch.Tensor.clone), _clone),
    **dict.fromkeys(
        (torch.mul, torch.Tensor.mul, torch.Tensor.__mul__, torch.Tensor.__rmul__), _scale
    ),
}


class _Mode(TorchFunctionMode):
    """For one call of the user's function. Torch turns it off while it handles an operation."""

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self.calls = self.bytes_copied = 0
        self._scope = scope  # which has entered the mode

    def _end_for_attention(self) -> None:
        """Ends the mode for the rest of the call, unless the user has one of their own too."""
        if modes.own_mode_is_alone():
            self._scope.close()
            fallbacks.count(_LEFT_AS_IT_IS, "from where it runs attention")

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        options = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **options)
        self.calls += 1
        if func is _DIM and modes.caller_checks_for_modes():
            return modes.RankWithCallback(func(*args, **options), self._end_for_attention)
        native = _NATIVE.get(func)
        if native is not None:
            # In a worker, default_collate passes new, row-major memory that nothing else refers to.
            own_out = options.get("out") is not None and collation.called_by_default_collate()
            no_out = own_out or options.get("out") is None
            given = {name: value for name, value in options.items() if name != "out" or not no_out}
            with modes.own_mode_suspended():
                target = placement.choose(False).with_channels_last(not own_out)
                # Torch's own shared memory, which stands in for slabs, could not be resized.
                declines = modes.torch_is_watching() or not (own_out or target.allocate is None)
                batch = None if declines else native(target, *args, **given)
            if batch is not None:
                self.bytes_copied += batch.nbytes
                return batch
        return func(*args, **options)


@stored_as("InterceptingCollate")
class Intercepting(StandIn):
    """Calls a function whose ``torch.stack``, ``torch.cat`` and ``pad_sequence`` are then native.

    The mode slows every torch call a little. So where too little is copied, it pauses.
    """

    def __init__(self, original: Callable[..., object]) -> None:
        super().__init__(original)
        state_of(self).update(misses=0, pause=0)

    @eager
    def __call__(self, *arguments: Any, **options: object) -> object:
        return call_intercepting(self, arguments, options)


def call_intercepting(
    stand_in: Intercepting,
    arguments: Sequence[object],
    options: dict[str, object],
    has_gained: bool = False,
) -> object:
    """Calls the original, under the mode unless that is paused.

    Args:
        has_gained: Whether its main copy is native anyway, so that a pause loses nothing.
    """
    state = state_of(stand_in)  # worker threads may race for it, which only moves a pause
    original = state["original"]
    if state["pause"] > 0:
        state["pause"] -= 1
        return original(*arguments, **options)
    if modes.torch_is_watching() or modes.own_mode_is_alone():
        return original(*arguments, **options)
    if not plain_tensors.growable:
        fallbacks.count(_LEFT_AS_IT_IS, "with this torch, our tensors could not be resized")
        return original(*arguments, **options)
    with contextlib.ExitStack() as scope:
        mode = scope.enter_context(_Mode(scope))
        scope.enter_context(modes.own_mode())
        batch = original(*arguments, **options)
    pays = mode.bytes_copied >= max(_LEAST_BYTES, mode.calls * _BYTES_FOR_A_CALL)
    state["misses"] = misses = 0 if pays else state["misses"] + 1
    if misses >= _PATIENCE:
        state["pause"] = min(_LONGEST_PAUSE, 64 << min(misses - _PATIENCE, 8))
        if not has_gained:
            fallbacks.count(_LEFT_AS_IT_IS, "it copies too little to gain")
    return batch
