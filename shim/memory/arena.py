"""One long, sparse file. Only the ranges that are reserved use memory, or address space."""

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
CAN_SHARE = os.name == "posix"
_NAME, _MFD_CLOEXEC = "dataloader-shim", 1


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


def _mapped(fd: int | None, offset: int, size: int) -> Any:
    # Not the mmap module: each of its maps holds a descriptor for as long as any batch lives.
    access = mmap.PROT_READ | mmap.PROT_WRITE
    private = (mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    address = _libc().mmap(
        None, size, access, *(private if fd is None else (mmap.MAP_SHARED, fd, offset))
    )
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), "mmap failed")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _unmap, os.getpid(), address, size).atexit = False
    if fd is None:
        _advise(memory, getattr(mmap, "MADV_HUGEPAGE", None))
    return memory


def _unmap(pid: int, address: int, size: int) -> None:
    if pid == os.getpid():  # A fork may not have inherited it, and have other memory there now.
        _libc().munmap(address, size)


def _advise(memory: Any, advice: int | None) -> None:
    if advice is not None:
        _libc().madvise(ctypes.addressof(memory), len(memory), advice)


class Arena:
    """`size` bytes of a file that workers share, or else of private memory.

    Each process maps the ranges that it uses. A range starts at a page, and keeps its size until
    it is discarded.
    """

    def __init__(self, size: int, fd: int | None) -> None:
        self.size = size
        self._fd = fd
        if fd is not None:
            weakref.finalize(self, os.close, fd).atexit = False
        self._maps: dict[tuple[int, int], Any] = {}

    @classmethod
    def create(cls, size: int, shared: bool) -> "Arena | None":
        """Return an arena of at most `size` bytes, or None if this system can give none."""
        while CAN_SHARE and size >= mmap.PAGESIZE:
            # `ulimit -f` counts the whole range, although little of it is used.
            with contextlib.suppress(OSError, OverflowError):
                return cls(size, unnamed_file(size) if shared else None)
            size //= 4
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.size, reduction.DupFd(self.fileno()))

    def fileno(self) -> int:
        assert self._fd is not None
        return self._fd

    def forget_inherited(self) -> None:
        """In a forked worker. A GPU's driver may keep the ranges that it has locked from forks."""
        self._maps = {}

    def _map(self, offset: int, size: int) -> Any:
        if (memory := self._maps.get((offset, size))) is None:
            # A worker does not know when a range is discarded.
            for start, length in list(self._maps):
                if start < offset + size and offset < start + length:
                    del self._maps[start, length]
            memory = self._maps[offset, size] = _mapped(self._fd, offset, size)
            if self._fd is not None and sys.platform == "linux":
                _advise(memory, _MADV_POPULATE_READ)  # Much cheaper than a fault for each page.
        return memory

    def address(self, offset: int, size: int) -> int:
        return ctypes.addressof(self._map(offset, size))

    def view(self, offset: int, size: int) -> Bytes:
        """Return a new array that every array or tensor made from it keeps alive."""
        return np.frombuffer(self._maps.get((offset, size)) or self._map(offset, size), np.uint8)

    def reserve(self, offset: int, size: int) -> bool:
        """Claim the pages now, so that a lack of memory is an answer here and not SIGBUS later."""
        try:
            memory = _mapped(self._fd, offset, size)
            if self._fd is not None and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._fd, offset, size)
        except OSError:
            return False
        self._maps[offset, size] = memory
        return True

    def discard(self, offset: int, size: int) -> None:
        """Give the pages back to the system."""
        name = "MADV_DONTNEED" if self._fd is None else "MADV_REMOVE"
        _advise(self._maps.pop((offset, size)), getattr(mmap, name, None))


def _memfd() -> int | None:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME)
    # Python lacks it if it was built for an old libc, as conda's is.
    create = getattr(_libc(), "memfd_create", None)
    fd = -1 if create is None else int(create(_NAME.encode(), _MFD_CLOEXEC))
    return None if fd < 0 else fd


def unnamed_file(size: int) -> int:
    # Neither kind has a name that could be left behind, and a memfd is not bound by /dev/shm.
    if (fd := _memfd()) is None:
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
