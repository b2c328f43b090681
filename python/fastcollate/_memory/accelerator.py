"""Every call that can reach an accelerator. Pinning works with any; side streams are CUDA's."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator, Sequence
from typing import Any, SupportsInt

import torch

from .._compat.accelerator import in_bad_fork

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


def can_pin() -> bool:
    """Returns whether torch's loader would pin memory, without making a CUDA context."""
    if in_bad_fork():
        return False
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return torch.cuda.is_available()
    if not torch.accelerator.is_available():
        return False
    kind = torch.accelerator.current_accelerator()
    return kind is not None and kind.type != "mps"


def has_cuda() -> bool:
    return torch.cuda.is_available() and not in_bad_fork()


@functools.cache
def _spare_forked_children() -> None:
    """Stops forked children from collecting the garbage that they inherit.

    A child that frees an event, or a tensor that another stream has used, calls the driver and
    aborts.
    """
    was_enabled: list[bool] = []

    def pause() -> None:  # the child's other handlers run before ours, and may allocate
        was_enabled.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if was_enabled and was_enabled.pop():
            gc.enable()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
        os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=resume)


def empty_pinned(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns pinned memory from torch, which does not recycle it while a copy reads from it."""
    _spare_forked_children()
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def chosen_device() -> int:
    """This thread's CUDA device. A new one starts on 0, and setting that would make a context."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


class CopyStream:
    """A side stream that copies to one device.

    Each call runs with that device current: leaving a stream's context on another device's behalf
    would make a context there.
    """

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        with torch.cuda.device(self.device):
            self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def callers_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts to copy a tensor to the device. Hold the result until the copy is done.

        It belongs to the caller's stream, where it will be used and freed. So torch's allocator
        needs no ``record_stream``, and keeps no separate cache for the side stream.
        """
        with torch.cuda.device(self.device), torch.inference_mode(False):
            copy = torch.empty_like(tensor, device=self.device)
            self._stream.wait_stream(self.callers_stream())  # for the block's earlier use
            with torch.cuda.stream(self._stream):
                return copy.copy_(tensor, non_blocking=True)

    def move(self, value: Any) -> Any:
        """Moves a value to the device with its own ``to``, on the caller's stream."""
        with torch.cuda.device(self.device):
            return value.to(self.device)

    def mark(self) -> torch.cuda.Event:
        """Returns an event that follows the copies started so far."""
        with torch.cuda.device(self.device):
            event: torch.cuda.Event = self._stream.record_event()
        return event

    def hand_over(
        self, event: torch.cuda.Event, copies: Sequence[torch.Tensor], made_for: torch.cuda.Stream
    ) -> None:
        """Makes the caller's stream wait for the copies, which were started from `made_for`."""
        with torch.cuda.device(self.device):
            stream = self.callers_stream()
            stream.wait_event(event)
            for copy in copies if stream != made_for else ():
                copy.record_stream(stream)

    def capturing(self) -> bool:
        """Returns whether this thread is recording a CUDA graph, which any wait would break."""
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def register(self, memory: torch.Tensor) -> bool:
        with torch.cuda.device(self.device):
            runtime = torch.cuda.cudart()
            return self._ok(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE))

    def unregister(self, memory: torch.Tensor) -> None:
        with torch.cuda.device(self.device):
            self._ok(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))

    def _ok(self, status: SupportsInt) -> bool:
        if int(status) != 0:
            # The runtime keeps the error for whoever asks next, which would be the user's next
            # kernel launch. Torch has no binding to ask, so launch one here.
            with contextlib.suppress(RuntimeError), self._on_side_stream():
                torch.empty(1, device=self.device).add_(1)
        return int(status) == 0


_copy_streams: dict[int, CopyStream] = {}


def finish_copies() -> None:
    """Waits for the CUDA devices that have been used. Asking any other would make a context."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)


def copy_stream(device: torch.device) -> CopyStream:
    """Returns the device's one copy stream. Torch has only 32 streams, and then reuses them."""
    _spare_forked_children()
    index: int | None = device.index
    index = torch.cuda.current_device() if index is None else index
    return _copy_streams.get(index) or _copy_streams.setdefault(index, CopyStream(index))
