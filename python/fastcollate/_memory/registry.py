"""Slabs registered with the driver, so that a device reads a batch where its worker wrote it.

Torch does not track registered memory: whoever copies from it must hold the batch until the copy is
done. csrc/core/memory/alias.h says why the registered address is not the batch's own.
"""

import contextlib
from typing import NamedTuple

import torch

from .. import _core
from .accelerator import CopyStream


class _Registration(NamedTuple):
    alias: _core.Alias
    memory: torch.Tensor  # all of the alias, as bytes


class Registry:
    def __init__(self, stream: CopyStream) -> None:
        self._stream = stream
        self._slabs: dict[tuple[int, int], _Registration] = {}
        self._refused = False  # by the driver, which is then not asked again

    def registered_view(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The same elements at a registered address. None unless they lie in a recycled slab."""
        if (found := _core.find_slab(tensor)) is None:
            return None
        name, offset = found
        if (known := self._slabs.get(name) or self._register(name, tensor)) is None:
            return None
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        start = offset // tensor.element_size()
        return view.set_(known.memory.untyped_storage(), start, tensor.shape, tensor.stride())

    def _register(self, name: tuple[int, int], tensor: torch.Tensor) -> _Registration | None:
        if self._refused:
            return None
        try:
            alias = _core.Alias(tensor)
        except (RuntimeError, MemoryError):  # no address space, or its worker has closed the slab
            return None
        registration = _Registration(alias, torch.frombuffer(alias, dtype=torch.uint8))
        self._slabs[name], self._refused = registration, True
        with contextlib.suppress(RuntimeError):
            self._refused = not self._stream.register(registration.memory)
        if self._refused:
            del self._slabs[name]
        return self._slabs.get(name)

    def finished(self) -> list[tuple[int, int]]:
        """The slabs that will carry no further batch."""
        return [name for name, known in self._slabs.items() if known.alias.finished()]

    def release(self, names: list[tuple[int, int]] | None = None) -> None:
        """Unregisters those slabs, or all. No copy from them may be in flight."""
        for name in list(self._slabs) if names is None else names:
            self._stream.unregister(self._slabs[name].memory)
            del self._slabs[name]
