"""Ties a library's function to the kernel that gives the same pixels."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._errors import Declined
from .._trust import FirstUseCheck, by_library
from . import pillow
from .executor import Job, render
from .kinds import Kind, Pillow, Size, inspect, pixels_of
from .recipe import Operation, Recipe, identity, source_of

Given = tuple[Any, ...]  # a function's arguments after the image
PROBE_SIZE = 67, 83


class KernelCall(NamedTuple):
    """What the engine does in place of one call of the library."""

    kernel: str
    arguments: tuple[object, ...] = ()
    size: Size | None = None  # of the result, if it differs
    channels: int = 0  # likewise


@functools.cache
def _probe_pixels(channels: int) -> list[torch.Tensor]:
    """Returns noise over all bytes, and noise with an uneven histogram that leaves some out."""
    generator, shape = np.random.default_rng(0), (channels, *PROBE_SIZE)
    uneven = 23 + 14 * np.arange(channels).reshape(-1, 1, 1) + 197 * generator.random(shape) ** 2
    return [
        torch.from_numpy(each.astype(np.uint8))
        for each in (generator.integers(0, 256, shape), uneven)
    ]


class CheckedKernel:
    """Records calls of one function. A kernel does them, once it has agreed with the library.

    Args:
        function: The library's function of an image and further arguments. It draws nothing.
        translate: Returns the `KernelCall` for a recipe and those further arguments.
        probes: Arguments that expose the function's arithmetic on an image of `PROBE_SIZE`.
    """

    def __init__(
        self,
        function: Callable[..., object],
        translate: Callable[..., KernelCall],
        probes: Iterable[Given] = ((),),
    ) -> None:
        self._function, self._translate = function, translate
        self._probes = tuple(probes)
        self._keeps_info = functools.lru_cache(64)(self._find_whether_it_keeps_info)
        self._call = lambda image, operation: function(image, *operation.given)
        self.check = FirstUseCheck("this operation", self._compare, subclasses=True)
        self._acceptance = FirstUseCheck("this operation", self._accepts, subclasses=True)

    def agrees(self, kind: Kind, settings: tuple[Hashable, ...]) -> bool:
        """Returns whether the kernel has given the library's pixels for the probes."""
        return self.check.passes((kind, settings), kind, settings)

    def record(
        self,
        recipe: Recipe,
        *given: object,
        settings: tuple[Hashable, ...] = (),
        is_doubted: bool = False,
    ) -> Recipe:
        """Extends a recipe of bytes and returns it. It declines if the library must run now.

        `settings` follow the arguments, and the probes' too. Each new one is checked. With
        `is_doubted`, the library does the work whatever the check says.
        """
        kind, given = recipe.table.kind, (*given, *settings)
        kernel, arguments, size, channels = self._translate(recipe, *given)
        size, cause = size or recipe.size, ""
        if refusal := _core.refusal_of((kernel, size, arguments), recipe.size):
            raise Declined(refusal)  # The library may raise too.
        if is_doubted or not self.agrees(kind, settings):
            if not self._acceptance.passes((kind, settings), kind, settings):
                raise Declined("refuses this kind of image, or these settings")
            cause = f"the installed library computes {kernel} differently"
        keeps_info = self._keeps_info(kind, settings)
        recipe.add(kernel, size, arguments, self._call, cause, given, keeps_info, channels)
        return recipe

    def _find_whether_it_keeps_info(self, kind: Kind, settings: Given) -> bool:
        return kind.form is Pillow and pillow.keeps_info(
            lambda image: self._function(image, *self._probes[-1], *settings),
            kind.noise(PROBE_SIZE),
        )

    def _accepts(self, kind: Kind, settings: Given) -> bool:
        by_library(self._function, kind.noise(PROBE_SIZE), *self._probes[0], *settings)
        return True

    def _compare(self, kind: Kind, settings: Given) -> bool:
        for pixels in _probe_pixels(kind.channels):
            source = source_of(kind.wrap(pixels))
            assert source is not None
            for probe in self._probes:
                theirs = by_library(self._function, source.load(), *probe, *settings)
                call = self._translate(Recipe(source), *probe, *settings)
                size, channels = call.size or PROBE_SIZE, call.channels or kind.channels
                result = kind._replace(channels=channels)
                operation = Operation(
                    call.kernel, size, call.arguments, self._call, identity(result)
                )
                ours = torch.empty(channels, *size, dtype=torch.uint8)
                render([Job(source, [operation], ours)])
                if inspect(theirs) != (result, size) or not torch.equal(ours, pixels_of(theirs)):
                    return False
        return True


def value_map(function: Callable[..., object], probe: Given = ()) -> CheckedKernel:
    """Returns the kernel of a function that maps each byte on its own, by hashable arguments.

    The function itself computes each table, and so raises its own errors.
    """

    @functools.lru_cache(512, typed=True)
    def entries(kind: Kind, *given: object) -> bytes:
        ramp = torch.arange(256, dtype=torch.uint8).view(1, 16, 16).repeat(kind.channels, 1, 1)
        return pixels_of(function(kind.wrap(ramp), *given)).numpy().tobytes()

    def translate(recipe: Recipe, *given: object) -> KernelCall:
        if not all(type(each) in (int, float) for each in given):
            raise Declined("gets something other than plain numbers")
        return KernelCall("map_bytes", (entries(recipe.table.kind, *given),))

    return CheckedKernel(function, translate, [probe])
