"""Keeps ``torch.compile`` from tracing our code, which works on addresses and frames."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """``torch.compiler.disable``. That imports the compiler, so call it only while that traces."""
    disabled: Callable[_Arguments, _Result] = torch.compiler.disable(function)
    return disabled


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For each function through which a compiled loop can enter this package."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return (untraced(function) if is_dynamo_compiling() else function)(*arguments, **options)

    return call
