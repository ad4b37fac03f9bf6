"""Finding the state that a worker's copy of a dataset would share with the training process."""

import asyncio
import contextlib
import io
import mmap
import os
import socket
import threading
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from typing import Any

import numpy as np
import torch

from shim.engines.process import open_files
from shim.introspection import find_reachable

# A fork copies the object, but not the threads that do its work.
_WITH_THREADS = (Executor, threading.Thread, Pool, asyncio.AbstractEventLoop)


def _packages(node: object) -> set[str]:
    """Return the packages that define an object's class and its bases."""
    return {cls.__module__.partition(".")[0].lstrip("_") for cls in type(node).__mro__}


def _is_connection(node: Any) -> bool:
    if issubclass(type(node), io.IOBase):
        # A file that is closed or in memory has no descriptor.
        with contextlib.suppress(OSError, ValueError):
            if node.fileno() <= 2:
                return False
            # Where descriptors can be listed, a worker reopens each file that it only reads.
            return bool(node.writable() or not os.path.isdir(open_files.DESCRIPTORS))
    if issubclass(type(node), socket.socket):
        return bool(node.fileno() >= 0)
    return issubclass(type(node), _WITH_THREADS) or "sqlite3" in _packages(node)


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
    return any(True for _ in find_reachable(_is_shared, roots, "", in_code=True))
