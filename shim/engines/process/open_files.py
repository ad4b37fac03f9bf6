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
    """Every file that is open for reading alone, and those of `holders` that are for writing too.

    Any other may be a log, whose writers rely on sharing the offset.
    """
    if not os.path.isdir(DESCRIPTORS):
        return []
    import fcntl

    held = _descriptors([file for _, file in find_reachable(_is_file, holders, "")])
    held -= {1, 2, *_descriptors([sys.stdout, sys.stderr])}
    found = []
    for descriptor in map(int, os.listdir(DESCRIPTORS)):
        with contextlib.suppress(OSError):
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            mode = flags & os.O_ACCMODE
            is_read = mode == os.O_RDONLY or (mode == os.O_RDWR and descriptor in held)
            if stat.S_ISREG(status.st_mode) and is_read:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                flags = mode | flags & (os.O_APPEND | os.O_DIRECT | os.O_SYNC)
                found.append(OpenFile(descriptor, (status.st_dev, status.st_ino), offset, flags))
    return found


def _is_file(node: object) -> bool:
    return issubclass(type(node), io.IOBase)


def _descriptors(files: list[object]) -> set[int]:
    found = set()
    for file in files:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # Closed, or in memory.
            found.add(file.fileno())  # type: ignore[attr-defined]
    return found


def reopen(files: list[OpenFile]) -> None:
    """In the worker."""
    for descriptor, inode, offset, flags in files:
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue  # Another thread closed it before the fork.
        if (status.st_dev, status.st_ino) != inode:
            continue
        path = f"{DESCRIPTORS}/{descriptor}"
        try:
            own = os.open(path, flags)
        except OSError as error:
            warnings.warn(
                f"{os.readlink(path)} cannot be opened again ({error.strerror}), so the workers "
                "share their offset in it. If the dataset reads it, open it in each worker.",
                stacklevel=1,
            )
            continue
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
        os.close(own)
