"""Keeps a forked child from writing to memory that it shares with its parent. For Linux."""

import contextlib
import ctypes
import faulthandler
import functools
import mmap
import os
from collections.abc import Mapping
from typing import NamedTuple

from .. import _system

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
MOST_COPIED = 64 << 20  # bytes of a mapping whose file can no longer be opened
# Other mappings may be a device's, or reach past the end of their file, so they are not read.
_SHARED_MEMORY = "/dev/shm/", "/dev/zero", "/memfd:", "/SYSV", "[anon_shmem:"
_SLABS = "/memfd:fastcollate (deleted)"
_SLAB_HEADER_SHARE = 64  # a header takes less than this part of its slab. See slab.h


class _Region(NamedTuple):
    start: int
    size: int
    offset: int  # in its file
    inode: int
    path: str


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc


def _writable_shared_regions() -> list[_Region]:
    regions = []
    for line in _system.read(_system.PROC / "self/maps").splitlines():
        bounds, mode, offset, _, inode, *path = line.split(None, 5)
        if mode[1::2] == "ws":
            low, high = (int(bound, 16) for bound in bounds.split("-"))
            regions.append(_Region(low, high - low, int(offset, 16), int(inode), "".join(path)))
    return regions


def _map_privately(start: int, size: int, flags: int, file: int, offset: int) -> bool:
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, flags | mmap.MAP_PRIVATE | _MAP_FIXED
    return bool(_libc().mmap(start, size, access, flags, file, offset) == start)


def _copy_on_write(region: _Region, descriptor: int | None) -> bool:
    """Maps the region's file again, privately. Returns False if that file cannot be opened."""
    # The kernel's name for a mapping follows a rename, and is no file's once that is deleted.
    path = region.path if descriptor is None else _system.PROC / f"self/fd/{descriptor}"
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            start, size, offset, *_ = region
            return _map_privately(start, size, _MAP_NORESERVE, file.fileno(), offset)
    return False


def _copy(start: int, size: int) -> bool:
    contents = ctypes.string_at(start, size)
    if copied := _map_privately(start, size, mmap.MAP_ANONYMOUS, -1, 0):
        ctypes.memmove(start, contents, size)
    return copied


def _bytes_to_copy(region: _Region) -> int:
    """Returns how much of the region's end is worth copying for every trial."""
    if region.path == _SLABS:  # batches from workers, and then their headers, which a fork writes
        pages = region.size // mmap.PAGESIZE
        return min(pages, 2 + pages // _SLAB_HEADER_SHARE) * mmap.PAGESIZE
    return (
        region.size if region.size <= MOST_COPIED and region.path.startswith(_SHARED_MEMORY) else 0
    )


def _make_read_only(start: int, size: int) -> None:
    import resource

    if _libc().mprotect(start, size, mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), "could not protect shared memory from a trial")
    faulthandler.disable()  # the crash is expected, and the parent explains it
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def unshare(descriptors: Mapping[tuple[int, str], int]) -> bool:
    """Makes each shared mapping private, or else read-only. Returns whether any is read-only.

    Args:
        descriptors: The open files, by inode and name. An overlay file system shows one device for
            a descriptor and another for its mapping.
    """
    any_read_only = False
    for region in _writable_shared_regions():
        if _copy_on_write(region, descriptors.get((region.inode, region.path))):
            continue
        size, copied = region.size, _bytes_to_copy(region)
        if copied and _copy(region.start + size - copied, copied):
            size -= copied
        if size:
            _make_read_only(region.start, size)
            any_read_only = True
    return any_read_only
