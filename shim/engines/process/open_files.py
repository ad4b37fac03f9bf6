"""Giving a forked worker its own offset in each file that it may read.

A dataset often keeps a file open, and seeks in it. Forks share one offset, so each would read from
where another has just sought, without any error.
"""

import contextlib
import io
import os
import stat
import sys
import warnings
from typing import NamedTuple

from shim.introspection import find_reachable

DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    descriptor: int
    inode: tuple[int, int]
    offset: int
    flags: int


def being_read(*holders: object) -> list[OpenFile]:
    """List the files that are open only for reading, and the read-write ones that `holders` hold.

    Any other file may be a log, whose writers rely on sharing the offset.
    """
    if not os.path.isdir(DESCRIPTORS):
        return []
    import fcntl

    held = _descriptors([file for _, file in find_reachable(_is_file, holders, "")])
    held -= {1, 2, *_descriptors([sys.stdout, sys.stderr])}
    found = []
    for descriptor in map(int, os.listdir(DESCRIPTORS)):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            mode = flags & os.O_ACCMODE
            is_read = mode == os.O_RDONLY or (mode == os.O_RDWR and descriptor in held)
            if stat.S_ISREG(status.st_mode) and is_read:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                kept_flags = flags & (os.O_APPEND | os.O_DIRECT | os.O_SYNC)
                inode = (status.st_dev, status.st_ino)
                found.append(OpenFile(descriptor, inode, offset, mode | kept_flags))
    return found


def _is_file(node: object) -> bool:
    return issubclass(type(node), io.IOBase)


def _descriptors(files: list[object]) -> set[int]:
    found = set()
    for file in files:
        # A file that is closed or in memory has no descriptor.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            found.add(file.fileno())  # type: ignore[attr-defined]
    return found


def reopen(files: list[OpenFile]) -> None:
    """In the worker, open each file again under its old descriptor, and at its old offset."""
    for descriptor, inode, offset, flags in files:
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue  # Another thread closed it before the fork.
        if (status.st_dev, status.st_ino) != inode:
            continue
        path = f"{DESCRIPTORS}/{descriptor}"
        try:
            reopened = os.open(path, flags)
        except OSError as error:
            warnings.warn(
                f"{os.readlink(path)} cannot be opened again ({error.strerror}), so the workers "
                "share their offset in it. If the dataset reads it, open it in each worker.",
                stacklevel=1,
            )
            continue
        os.lseek(reopened, offset, os.SEEK_SET)
        os.dup2(reopened, descriptor, os.get_inheritable(descriptor))
        os.close(reopened)
