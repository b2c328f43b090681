"""Every call that can reach CUDA. Tests replace `backend` to check the decisions on a CPU."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from .._compat.accelerator import in_bad_fork
from .._compat.loaders import pin_batch

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class CopyStream:
    """A side stream that copies to one device."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._device = self._stream.device

    def start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._stream):
            return tensor.to(self._device, non_blocking=True)

    def move(self, value: Any) -> Any:
        """By the value's own ``to``, on the caller's stream."""
        return value.to(self._device)

    def mark(self) -> Event:
        """An event that follows the copies started so far."""
        event: Event = self._stream.record_event()
        return event

    def hand_over(self, event: Any, copies: Sequence[torch.Tensor]) -> None:
        """Makes the caller's stream wait for the copies, and the allocator for that stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)
        for copy in copies:
            copy.record_stream(stream)

    def register(self, memory: torch.Tensor) -> bool:
        with torch.cuda.device(self._device):
            runtime = torch.cuda.cudart()
            return self._ok(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE))

    def unregister(self, memory: torch.Tensor) -> None:
        with torch.cuda.device(self._device):
            self._ok(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))

    def _ok(self, status: Any) -> bool:
        if int(status) != 0:
            # The runtime keeps the error for whoever asks next, which would be the user's next
            # kernel launch. Torch has no binding to ask, so launch one here.
            with contextlib.suppress(RuntimeError), torch.cuda.stream(self._stream):
                torch.empty(1, device=self._device).add_(1)
        return int(status) == 0


class Cuda:
    def available(self) -> bool:
        """Whether memory can be pinned. Makes no context."""
        return torch.cuda.is_available() and not in_bad_fork()

    def initialized(self) -> bool:
        """Whether this process already uses CUDA."""
        return bool(torch.cuda.is_initialized())

    def empty_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A block of torch's own, which it does not recycle while a copy from it is in flight."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def pinned(self, batch: Any) -> Any:
        """Torch's own pin step, which leaves alone what is pinned already."""
        return pin_batch(batch)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def set_device(self, index: int) -> None:
        torch.cuda.set_device(index)

    def capturing(self) -> bool:
        """Whether this thread is recording a CUDA graph, which any wait would break."""
        return torch.cuda.is_current_stream_capturing()

    def copy_stream(self, device: torch.device) -> CopyStream:
        return CopyStream(device)


backend = Cuda()
