"""Cuts a forked child off from what it would otherwise change for its parent. For Linux.

A fork copies memory, but not a file's offset, a pipe, a socket or a shared mapping.
"""

import contextlib
import errno
import os
import stat
import sys
from typing import NamedTuple

from .. import _system
from .._compat import processes
from . import mappings

CUT_OFF = errno.EBADF, errno.ENOTSOCK  # what the use of a pipe or a socket then raises


class Descriptor(NamedTuple):
    number: int
    path: str
    status: os.stat_result


def open_descriptors() -> list[Descriptor]:
    """Returns all of them but the standard output and error, and the resource tracker's pipe."""
    output = {1, 2, processes.resource_tracker_descriptor()}
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            output.add(stream.fileno())
    found = []
    for number in set(map(int, os.listdir(_system.PROC / "self/fd"))).difference(output):
        with contextlib.suppress(OSError):  # the listing's own
            path = os.readlink(_system.PROC / f"self/fd/{number}")
            found.append(Descriptor(number, path, os.fstat(number)))
    return found


def _replace(number: int, path: object, flags: int) -> None:
    os.dup2(new := os.open(str(path), flags), number, os.get_inheritable(number))
    os.close(new)


def _cut_off_managers() -> None:
    """A manager's proxy connects anew after a fork, so closing its socket is not enough."""

    def refuse(event: str, arguments: tuple[object, ...]) -> None:
        if event == "socket.connect" and arguments[1] in addresses:
            raise OSError(errno.EBADF, "a trial cannot use a multiprocessing manager")

    if addresses := processes.manager_addresses():
        sys.addaudithook(refuse)


class Detached:
    """Made in the child, from the descriptors that the parent had before the fork.

    A file is opened again, for reading only. What is written to a log or a pipe goes nowhere. A
    pipe that could be read, a socket and a manager's proxy fail when they are used. Shared memory
    is copied, or else made read-only.

    Attributes:
        has_read_only_memory: Whether there is shared memory that a write would crash on.
    """

    def __init__(self, descriptors: list[Descriptor]) -> None:
        import fcntl

        self._offsets: dict[Descriptor, int] = {}
        files = [each for each in descriptors if stat.S_ISREG(each.status.st_mode)]
        self.has_read_only_memory = mappings.unshare(
            {(file.status.st_ino, file.path): file.number for file in files}
        )
        _cut_off_managers()
        for each in descriptors:
            number, kind = each.number, stat.S_IFMT(each.status.st_mode)
            with contextlib.suppress(OSError):  # closed since
                if not os.path.samestat(each.status, os.fstat(number)):
                    continue
                only_writes = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
                if kind == stat.S_IFSOCK or (kind == stat.S_IFIFO and not only_writes):
                    _replace(number, os.devnull, os.O_PATH)
                elif kind in (stat.S_IFREG, stat.S_IFIFO) and only_writes:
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
