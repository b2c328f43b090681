"""Torch's function and dispatch modes, tracers and profiler."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch.autograd import forward_ad

from . import is_missing, private

_FEATURE = "copying tensors natively"
_function_modes = private("torch._C:_len_torch_function_stack", _FEATURE)
_dispatch_modes = private("torch._C:_len_torch_dispatch_stack", _FEATURE)
_tracing = private("torch._C:_get_tracing_state", _FEATURE)
_dual_level = private("torch.autograd.forward_ad:_current_level", _FEATURE)
_no_functions = private("torch._C:DisableTorchFunction", _FEATURE)
_no_dispatch = private("torch._C:_DisableTorchDispatch", _FEATURE)
_frame = private("sys:_getframe", _FEATURE)
_profiling = private("torch._C:_autograd._profiler_enabled", "profiling the loader")

# A context in which tensor subclasses behave as plain tensors.
subclasses_disabled = private("torch._C:DisableTorchFunctionSubclass", _FEATURE)

# The module behind `torch.compile`. It is slow to import, and making an optimizer imports it.
COMPILER_MODULE = "torch._dynamo"

_UNKNOWN = is_missing(_function_modes, _dispatch_modes, _tracing, _dual_level, _frame)
WATCHED = "this torch does not tell its modes" if _UNKNOWN else "active mode"  # a fallback's reason
is_profiling: Callable[[], bool] = _profiling or (lambda: False)


class _Own(threading.local):
    modes = 0  # of the active function modes, those that are ours and need to see nothing


_own = _Own()


@contextlib.contextmanager
def own_mode(change: int = 1) -> Iterator[None]:
    """Within one of our own function modes."""
    _own.modes += change
    try:
        yield
    finally:
        _own.modes -= change


def own_mode_suspended() -> contextlib.AbstractContextManager[None]:
    """Within its handler, for which torch takes it off the stack."""
    return own_mode(-1)


def own_mode_is_alone() -> bool:
    """Returns whether one of our function modes is active on this thread, and no other."""
    return bool(_own.modes == 1 and _function_modes() == 1)


def caller_checks_for_modes() -> bool:
    """Tells a function mode's handler whether the code that it serves looks for modes.

    Torch's attention modules do. Under any mode they skip their fused kernels, and give other bits.
    """
    caller = _frame(1).f_back
    return caller is not None and "has_torch_function" in caller.f_code.co_names


class RankWithCallback(int):
    """A result of ``Tensor.dim`` that calls a function when it is compared.

    A mode cannot end within its own handler, since torch puts it back afterwards. But each
    attention module compares its input's rank with 3 before it looks for modes, and the mode can
    end there.
    """

    _callback: Callable[[], None]

    def __new__(cls, rank: int, callback: Callable[[], None]) -> "RankWithCallback":
        self = super().__new__(cls, rank)
        self._callback = callback
        return self

    def __eq__(self, other: object) -> bool:
        self._callback()
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def torch_is_watching() -> bool:
    """Whether a mode, a tracer or forward-mode autograd may have to see each operation."""
    return bool(
        _UNKNOWN
        or (_function_modes() and _function_modes() > _own.modes)
        or _dispatch_modes()
        or forward_ad._current_level >= 0
        or _tracing()
    )


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hides operations from function and dispatch modes."""
    with (_no_functions or contextlib.nullcontext)(), (_no_dispatch or contextlib.nullcontext)():
        yield
