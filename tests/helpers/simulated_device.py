"""A CUDA device whose copies finish as late as the protocol allows.

A copy reads its source only when someone waits for it, and by address, as a DMA engine does. So a
buffer that is let go too early delivers a later batch's bytes.
"""

import ctypes
import threading

import torch

from support import FakeCuda

POISON = -7


class Copy:
    def __init__(self, source, device):
        span = 1 + sum((n - 1) * s for n, s in zip(source.shape, source.stride(), strict=True))
        self.address, self.nbytes = source.data_ptr(), span * source.element_size()
        self.strides = source.stride()
        self.registered = device.covers(self.address, self.nbytes)
        assert self.registered or device.is_pinned(source), "a copy from pageable memory"
        self.pinned = None if self.registered else source  # torch keeps its own blocks alive
        self.result = torch.empty_like(source).fill_(POISON)
        self.done = False

    def run(self, device):
        if not self.done:
            assert not self.registered or device.covers(self.address, self.nbytes)
            data = bytearray(ctypes.string_at(self.address, self.nbytes))
            flat = torch.frombuffer(data, dtype=self.result.dtype)
            self.result.copy_(flat.as_strided(self.result.shape, self.strides))
            self.done, self.pinned = True, None


class Event:
    def __init__(self, device):
        self.device, self.copies = device, [copy for copy in device.copies if not copy.done]

    def query(self):
        self.device.note_call()
        return all(copy.done for copy in self.copies)

    def synchronize(self):
        self.device.note_call()
        for copy in self.copies:
            copy.run(self.device)


class SimulatedDevice(FakeCuda):
    """The seam and its stream in one."""

    def __init__(self):
        super().__init__(available=True)
        self.copies, self.ranges, self.handed_over, self.callers = [], {}, {}, set()
        self.registrations = 0
        self.refuses = self.is_capturing = False

    def note_call(self):
        assert not self.is_capturing
        self.callers.add(threading.get_ident())

    def covers(self, address, nbytes):
        return any(at <= address and address + nbytes <= at + n for at, n in self.ranges.items())

    def capturing(self):
        return self.is_capturing

    def copy_stream(self, device):
        return self

    def start_copy(self, tensor):
        self.note_call()
        self.copies.append(Copy(tensor, self))
        return self.copies[-1].result

    def move(self, value):
        return value.to("cpu")

    def mark(self):
        return Event(self)

    def hand_over(self, event, copies):
        self.note_call()
        self.handed_over.update({id(copy): event for copy in copies})

    def register(self, memory):
        self.note_call()
        self.registrations += 1
        assert not self.covers(memory.data_ptr(), 1)
        if not self.refuses:
            self.ranges[memory.data_ptr()] = memory.nbytes
        return not self.refuses

    def unregister(self, memory):
        self.note_call()
        del self.ranges[memory.data_ptr()]

    def use(self, batch):
        """As a kernel on the consumer's stream, which waits only for what it was told to."""
        for tensor in batch:
            self.handed_over[id(tensor)].synchronize()
        return batch
