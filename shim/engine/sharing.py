"""What a worker's copy of a dataset would still have in common with the training process."""

import asyncio
import contextlib
import io
import mmap
import multiprocessing
import os
import socket
import stat
import sys
import threading
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shim.sampling import holdings

_DESCRIPTORS = "/proc/self/fd"
# A fork copies the object, but not the threads that do its work.
_WITH_THREADS = (Executor, threading.Thread, Pool, asyncio.AbstractEventLoop)


def _packages(node: object) -> set[str]:
    return {cls.__module__.partition(".")[0].lstrip("_") for cls in type(node).__mro__}


def _is_connection(node: Any) -> bool:
    if issubclass(type(node), io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # Closed, or in memory.
            return bool(node.fileno() > 2 and (node.writable() or not os.path.isdir(_DESCRIPTORS)))
    if issubclass(type(node), socket.socket):
        return bool(node.fileno() >= 0)
    return issubclass(type(node), _WITH_THREADS) or "sqlite3" in _packages(node)


def connection_in(dataset: object, collate_fn: object) -> str | None:
    """The path to a socket, database, thread or writable file, which a fork cannot also use."""
    for root, name in ((dataset, "dataset"), (collate_fn, "collate_fn")):
        for path, _ in holdings.find(_is_connection, root, name, in_code=True):
            return path
    return None


def _is_shared(node: Any) -> bool:
    if issubclass(type(node), torch.Tensor):
        return bool(node.layout is torch.strided and node.is_shared())
    if issubclass(type(node), np.ndarray):
        return bool(node.flags.writeable and _is_shared(node.base))
    if issubclass(type(node), mmap.mmap | memoryview):
        with contextlib.suppress(ValueError):
            return not memoryview(node).readonly
    return _is_connection(node) or not _packages(node).isdisjoint(("multiprocessing", "ctypes"))


def holds_shared_state(*roots: object) -> bool:
    return any(True for _ in holdings.find(_is_shared, roots, "", in_code=True))


def workers_would_run_the_script(context: Any) -> bool:
    """Unless it is forked, a worker imports the script. One that has no workers needs no guard."""
    chosen = (context or multiprocessing).get_start_method(allow_none=True)
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if (chosen or multiprocessing.get_all_start_methods()[0]) == "fork" or path is None:
        return False
    if getattr(main.__spec__, "name", "").rpartition(".")[2] == "__main__":
        return False  # multiprocessing leaves a package's main module alone.
    try:
        return b"__main__" not in Path(path).read_bytes()
    except OSError:
        return False


class OpenFile(NamedTuple):
    descriptor: int
    inode: tuple[int, int]
    offset: int


def files_being_read() -> list[OpenFile]:
    if not os.path.isdir(_DESCRIPTORS):
        return []
    import fcntl

    found = []
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(status.st_mode) and mode == os.O_RDONLY:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                found.append(OpenFile(descriptor, (status.st_dev, status.st_ino), offset))
    return found


def reopen(files: list[OpenFile]) -> None:
    """Give a forked worker its own offset in each file.

    A dataset that was written for no workers often keeps a file open, and seeks in it. Forks share
    one offset, so each would read from where another has just sought, without any error.
    """
    for descriptor, inode, offset in files:
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue  # A spawned worker has not inherited it.
        if (status.st_dev, status.st_ino) == inode:
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", os.O_RDONLY)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)
