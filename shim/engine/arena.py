"""One long, sparse mapping. Only the ranges that are reserved use memory."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# Linux 5.14 has it, but the mmap module has no name for it.
_MADV_POPULATE_READ = 22


def address_of(buffer: Any) -> int:
    """Where a writable, non-empty buffer starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    number = ctypes.c_int
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [*span, number, number, number, ctypes.c_int64]
    libc.munmap.argtypes, libc.madvise.argtypes = span, [*span, number]
    return libc


class Arena:
    """`size` bytes of address space: a file that workers share, or else private memory."""

    def __init__(self, size: int, fd: int | None) -> None:
        self.size = size
        self._fd = fd
        if fd is not None:
            weakref.finalize(self, os.close, fd).atexit = False
        # Not the mmap module: each of its maps holds a descriptor for as long as any batch lives.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if fd is None else mmap.MAP_SHARED
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc().mmap(None, size, access, flags, -1 if fd is None else fd, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "mmap failed")
        self._map: Any = (ctypes.c_uint8 * size).from_address(self.address)
        weakref.finalize(self._map, _libc().munmap, self.address, size).atexit = False
        if fd is None:
            self._advise(getattr(mmap, "MADV_HUGEPAGE", None), 0, size)

    @classmethod
    def create(cls, size: int, shared: bool) -> "Arena | None":
        """Return an arena of at most `size` bytes, or None if this system can give none."""
        while os.name == "posix" and size >= mmap.PAGESIZE:
            # `ulimit -v` and `ulimit -f` count the whole range, although little of it is used.
            with contextlib.suppress(OSError, OverflowError):
                return cls(size, unnamed_file(size) if shared else None)
            size //= 4
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.size, reduction.DupFd(self.fileno()))

    def fileno(self) -> int:
        assert self._fd is not None
        return self._fd

    def view(self, offset: int, size: int) -> Bytes:
        """Return a new array that every array or tensor made from it keeps alive."""
        return np.frombuffer(self._map, np.uint8, size, offset)

    def reserve(self, offset: int, size: int) -> bool:
        """Claim the pages now, so that a lack of memory is an answer here and not SIGBUS later."""
        if self._fd is not None and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._fd, offset, size)
            except OSError:
                return False
        return True

    def populate(self, offset: int, size: int) -> None:
        """Map the pages in one call, which is much cheaper than a fault for each."""
        if sys.platform == "linux":
            self._advise(_MADV_POPULATE_READ, offset, size)

    def discard(self, offset: int, size: int) -> None:
        """Give the pages back to the system."""
        name = "MADV_DONTNEED" if self._fd is None else "MADV_REMOVE"
        self._advise(getattr(mmap, name, None), offset, size)

    def _advise(self, advice: int | None, offset: int, size: int) -> None:
        if advice is not None:
            _libc().madvise(self.address + offset, size, advice)


def unnamed_file(size: int) -> int:
    # Neither kind has a name that could be left behind, and a memfd is not bound by /dev/shm.
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("dataloader-shim")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        os.ftruncate(fd, size)
    except (OSError, OverflowError):
        os.close(fd)
        raise
    return fd


def _attach(size: int, handle: Any) -> Arena:
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return Arena(size, fd)
