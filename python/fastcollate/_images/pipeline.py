"""Cuts a transform into native stretches and steps that run as they are.

A stretch is some geometry and then a table of 256 values for each channel. The user's own steps
make that table, so it has their very bits. Before a stretch is first used, it is compared with
those steps on made-up images.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .. import _core
from .._batch.comparing import same
from .._batch.picked import scratch
from .._collate.stand_in import name_of
from .._compat import modes
from .._memory import fallbacks
from . import steps as torchvision_steps
from .kinds import Kind, Pillow, kind_of, pixels_of
from .rendering import Stretch, render_one
from .sources import Files, Images, Part, images_of

_MOST_CACHED = 256
_LARGEST_PROBE = 4096  # pixels a side
_stretches: dict[tuple[Hashable, Kind], Stretch | None] = {}


def _made_up(kind: Kind, values: torch.Tensor) -> Any:
    pixels = kind.empty(*values.shape[1:])[1]
    return kind.of(pixels.copy_(values))


def _compile(steps: Sequence[Any], kind: Kind) -> Stretch | None:
    """As many of the steps as make a stretch."""
    ramp = torch.arange(256, dtype=torch.uint8).view(16, 16).expand(kind.channels, 16, 16)
    probe, table, length, maps_values = _made_up(kind, ramp), ramp, 0, False
    geometry, moves_tensors = [], False
    for step in steps:
        try:
            if torchvision_steps.is_geometric(step):
                described = torchvision_steps.describe(step, kind)
                if maps_values and not described.only_moves_pixels:
                    break
                geometry.append(described)
                moves_tensors |= kind.is_tensor
            else:
                after = kind_of(probe := step(probe))
                if after is None or (values := pixels_of(probe, after)).shape != ramp.shape:
                    break
                if after.dtype.is_complex or values.requires_grad:
                    break
                kind, table, maps_values = (
                    after,
                    values.clone(),
                    not same(values, ramp, strides=False),
                )
        except Exception:  # the step will raise it for the real image too, if it matters
            break
        length += 1
    if not length:
        return None
    entries = table.contiguous().view(torch.uint8).numpy().tobytes()
    program = _core.ImageProgram(geometry, entries, kind.channels)
    return Stretch(length, tuple(geometry), program, kind, maps_values, moves_tensors)


class _DrawingFrom(TorchFunctionMode):
    """Unlike saving and restoring the global generator, this disturbs no other thread."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        draws = func in (torch.rand, torch.randint, torch.Tensor.uniform_)
        return func(*args, **(kwargs or {}) | ({"generator": self._generator} if draws else {}))


def _verified(stretch: Stretch, steps: Sequence[Any], kind: Kind) -> Stretch | None:
    """With the layout that the steps gave."""
    side = max([16, *(max(step.size + step.padding) for step in stretch.steps)])
    side, noise = min(side, _LARGEST_PROBE), np.random.default_rng(0)
    verified = None
    for seed, size in enumerate([(side + 5, side + 18), (side * 3 // 2 + 21, side + 3)]):
        image = _made_up(
            kind, torch.from_numpy(noise.integers(0, 256, (kind.channels, *size), np.uint8))
        )
        ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
        images = images_of([image])
        part = _only_part(images, 0)
        if part is None or (result := render_one(stretch, part, images.load, ours)) is None:
            continue
        with _DrawingFrom(theirs):
            for step in steps:
                image = step(image)
        found = kind_of(image)
        if not (
            found is not None
            and found.form is stretch.result.form
            and same(pixels_of(result, found), pixels_of(image, found), strides=False)
            and torch.equal(ours.get_state(), theirs.get_state())
        ):
            return None
        verified = stretch._replace(result=found)
    return verified


def _checked(steps: Sequence[Any], kind: Kind) -> Stretch | None:
    stretch = _compile(steps, kind)
    try:
        return stretch and _verified(stretch, steps[: stretch.length], kind)
    except Exception:
        return None


def _only_part(images: Images, position: int) -> Part | None:
    parts = images.parts(np.array([position], np.int64), scratch())
    return parts[0] if parts else None


class Pipeline:
    """A transform's steps, with the settings that they have now."""

    def __init__(self, transform: Any) -> None:
        self.steps = list(torchvision_steps.flatten(transform))
        usual = not modes.torch_is_watching() and torch.get_default_dtype() is torch.float32
        self._settings = [torchvision_steps.settings_of(s) if usual else None for s in self.steps]

    @property
    def unknown_steps(self) -> list[str]:
        pairs = zip(self.steps, self._settings, strict=True)
        return [name_of(step) for step, settings in pairs if settings is None]

    def stretch(self, start: int, kind: Kind) -> Stretch | None:
        known = tuple(itertools.takewhile(bool, self._settings[start:]))
        if not known or kind.dtype is not torch.uint8:
            return None
        try:
            return _stretches[known, kind]
        except KeyError:
            if len(_stretches) >= _MOST_CACHED:
                _stretches.clear()
            stretch = _stretches[known, kind] = _checked(self.steps[start:][: len(known)], kind)
            return stretch

    def apply(self, images: Images, position: int) -> Any:
        """That image's result."""
        done, image = 0, None
        if isinstance(images, Files) and any(self._settings[:1]):
            done, image = self._natively(0, images, position)
        if not done:
            image = images.load(position)
        while done < len(self.steps):
            length, kind = 0, self._settings[done] and kind_of(image)
            stretch = self.stretch(done, kind) if isinstance(kind, Kind) else None
            # Crops and flips alone are as fast in the library.
            if stretch and (stretch.maps_values or any(step.resizes for step in stretch.steps)):
                length, result = self._natively(done, images_of([image]), 0)
            image = result if length else self.steps[done](image)
            done += length or 1
        return image

    def _natively(self, start: int, images: Images, position: int) -> tuple[int, Any]:
        """How many steps were done, and the image after them."""
        try:
            part = _only_part(images, position)
        except Exception:
            images.load(position)  # which raises the right one
            return 0, None
        if part is None or (stretch := self.stretch(start, part.kind)) is None:
            return 0, None
        if stretch.moves_tensors and start + stretch.length < len(self.steps):
            return 0, None  # the steps that follow may depend on the layout, as noise does
        if part.pixels is None:  # which may fail, and must do so before anything is drawn
            images, position = images_of([images.load(position)]), 0
            if (
                part := _only_part(images, 0)
            ) is None or part.kind.channels != stretch.result.channels:
                return 0, None
        result = render_one(stretch, part, images.load, torch.default_generator)
        if result is None:
            return 0, None
        keeps_info = part.kind.form is stretch.result.form is Pillow
        if keeps_info and not any(step.pads for step in stretch.steps):  # such as EXIF
            result.info = images.info(position)
        return stretch.length, result

    def count_as_fallback(self) -> None:
        cause = ", ".join(self.unknown_steps) or "their settings, modes or sizes are unusual"
        fallbacks.count("images transformed one by one", cause)
