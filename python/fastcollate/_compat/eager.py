"""Keeps ``torch.compile`` from tracing our code, which works on addresses and frames.

``torch.compiler.disable`` would import the compiler, which takes seconds, and would add a call to
every batch. So where torch allows it, the function itself is marked as that decorator marks its
wrapper, and its code is marked to be skipped with all that it calls.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from . import is_missing, private

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_set_strategy, _Strategy, _Action = (
    private(f"torch._C:_dynamo.eval_frame.{name}", "loading in a compiled function")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)


def _wrapped(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        chosen = torch.compiler.disable(function) if is_dynamo_compiling() else function
        return chosen(*arguments, **options)

    return call


WRAPPER_CODE = _wrapped(len).__code__  # Code that looks for its caller must look past this.


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates each function through which a compiled loop can enter this package."""
    if is_missing(_set_strategy, _Strategy, _Action):
        return _wrapped(function)
    _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    vars(function)["_torchdynamo_disable"] = True
    return function
