"""Cuts a forked child off from what it would otherwise change for its parent. For Linux.

A fork copies memory, but not a file's offset, a pipe, a socket or a shared mapping.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import stat
import sys
from typing import NamedTuple

from .. import _system

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MOST_COPIED = 64 << 20  # of shared memory that has neither a descriptor nor a name
_SHARED_MEMORY = "/dev/shm/", "/dev/zero", "/memfd:"
CUT_OFF = errno.EBADF, errno.ENOTSOCK  # what the use of a pipe or a socket then raises


class Descriptor(NamedTuple):
    number: int
    path: str
    status: os.stat_result


def open_descriptors() -> list[Descriptor]:
    """All but those for output."""
    output = {1, 2}
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            output.add(stream.fileno())
    found = []
    for number in set(map(int, os.listdir(_system.PROC / "self/fd"))) - output:
        with contextlib.suppress(OSError):  # the listing's own
            path = os.readlink(_system.PROC / f"self/fd/{number}")
            found.append(Descriptor(number, path, os.fstat(number)))
    return found


def _replace(number: int, path: object, flags: int) -> None:
    os.dup2(new := os.open(str(path), flags), number, os.get_inheritable(number))
    os.close(new)


def _open_regular(path: str | os.PathLike[str]) -> int | None:
    """The kernel's name for a mapping follows a rename, and is no file's once that is deleted."""
    with contextlib.suppress(OSError):
        return os.open(path, os.O_RDONLY) if os.path.isfile(path) else None
    return None


def _make_mappings_private(files: list[Descriptor]) -> None:
    # By inode and name, since an overlay file system shows another device in the two places.
    numbers = {(file.status.st_ino, file.path): file.number for file in files}
    remap = ctypes.CDLL(None).mmap
    remap.restype = ctypes.c_void_p
    remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    for line in _system.read(_system.PROC / "self/maps").splitlines():
        bounds, mode, offset, _, inode, *path = line.split(None, 5)
        if mode != "rw-s" or not path or path[0].startswith("/memfd:fastcollate"):
            continue
        low, high = (int(bound, 16) for bound in bounds.split("-"))
        number = numbers.get((int(inode), path[0]))
        file = _open_regular(path[0] if number is None else _system.PROC / f"self/fd/{number}")
        if file is not None:
            remap(low, high - low, access, flags | _MAP_NORESERVE, file, int(offset, 16))
            os.close(file)
        elif high - low <= _MOST_COPIED and path[0].startswith(_SHARED_MEMORY):
            contents = ctypes.string_at(low, high - low)
            remap(low, high - low, access, flags | mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(low, contents, len(contents))


class Detached:
    """Made in the child, from the descriptors that the parent had before the fork.

    A file is opened again, for reading only. What is written to a log goes nowhere. A pipe that
    could be read, and a socket, fail when they are used. Shared memory is copied on write.
    """

    def __init__(self, descriptors: list[Descriptor]) -> None:
        import fcntl

        self._offsets: dict[Descriptor, int] = {}
        files = [each for each in descriptors if stat.S_ISREG(each.status.st_mode)]
        _make_mappings_private(files)
        for each in descriptors:
            number, kind = each.number, stat.S_IFMT(each.status.st_mode)
            with contextlib.suppress(OSError):  # closed since
                if not os.path.samestat(each.status, os.fstat(number)):
                    continue
                only_writes = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
                if kind == stat.S_IFSOCK or (kind == stat.S_IFIFO and not only_writes):
                    _replace(number, os.devnull, os.O_PATH)
                elif kind == stat.S_IFREG and only_writes:
                    _replace(number, os.devnull, os.O_WRONLY)
                elif kind == stat.S_IFREG:
                    self._reopen(each)

    def _reopen(self, file: Descriptor) -> None:
        offset = os.lseek(file.number, 0, os.SEEK_CUR)
        # A tensor in shared memory is sent as its descriptor, which is then mapped for writing.
        flags = os.O_RDWR if file.path.startswith(("/dev/shm/torch_", "/memfd:")) else os.O_RDONLY
        try:
            _replace(file.number, _system.PROC / f"self/fd/{file.number}", flags)
        except PermissionError:
            _replace(file.number, os.devnull, os.O_PATH)
        self._offsets[file] = os.lseek(file.number, offset, os.SEEK_SET)

    def moved(self) -> set[str]:
        """The files whose offset has changed. Forked workers would move it for one another."""
        paths = set()
        for file, offset in self._offsets.items():
            with contextlib.suppress(OSError):
                same = os.path.samestat(file.status, os.fstat(file.number))
                if same and os.lseek(file.number, 0, os.SEEK_CUR) != offset:
                    paths.add(file.path)
        return paths
