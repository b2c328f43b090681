"""The counters and switches of the stand-in CUDA runtime, as in tests/cuda_runtime/counters.h."""

import contextlib
import ctypes
import sys

import pytest

_process = ctypes.CDLL(None) if sys.platform == "linux" else None
LOADED = hasattr(_process, "stand_in_counters")

stand_in_only = pytest.mark.skipif(not LOADED, reason="needs tests/cuda_runtime/run")


class Counters(ctypes.Structure):
    _fields_ = (
        ("contexts", ctypes.c_int64 * 2),
        ("calls_off_main_thread", ctypes.c_int64),
        ("pinned_allocations", ctypes.c_int64),
        ("pinned_bytes", ctypes.c_int64),
        ("registrations", ctypes.c_int64),
        ("registered_ranges", ctypes.c_int64),
        ("copies_from_pageable", ctypes.c_int64),
        ("copies_from_pinned", ctypes.c_int64),
        ("copies_from_registered", ctypes.c_int64),
    )


class Switches(ctypes.Structure):
    _fields_ = (("refuse_registration", ctypes.c_bool),)


def counters():
    """Their values now."""
    return Counters.from_buffer_copy(Counters.in_dll(_process, "stand_in_counters"))


class RuntimeCounts:
    """How far each counter has moved since this was made."""

    def __init__(self):
        self.start = counters()

    def __getattr__(self, name):
        return getattr(counters(), name) - getattr(self.start, name)


@contextlib.contextmanager
def registration_refused():
    switches = Switches.in_dll(_process, "stand_in_switches")
    switches.refuse_registration = True
    try:
        yield
    finally:
        switches.refuse_registration = False
