"""An arena is one long, sparse file. Only its reserved ranges use memory or address space."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any, Protocol

import numpy as np

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# A range of memory that this process has mapped. It is unmapped when the array is collected.
_MappedRange = ctypes.Array[ctypes.c_uint8]

# Linux has had this advice since 5.14, but the mmap module has no name for it.
_MADV_POPULATE_READ = 22
CAN_SHARE = os.name == "posix"
_MEMFD_NAME = "dataloader-shim"
_MFD_CLOEXEC = 1


class SentDescriptor(Protocol):
    """A file descriptor on its way to another process, as `reduction.DupFd` wraps it."""

    def detach(self) -> int: ...


def address_of(buffer: Any) -> int:
    """Return the address at which a writable, non-empty buffer starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer = ctypes.c_void_p
    length = ctypes.c_size_t
    integer = ctypes.c_int
    libc.mmap.restype = pointer
    libc.mmap.argtypes = [pointer, length, integer, integer, integer, ctypes.c_int64]
    libc.munmap.argtypes = [pointer, length]
    libc.madvise.argtypes = [pointer, length, integer]
    return libc


def map_range(fd: int | None, offset: int, size: int) -> _MappedRange:
    """Map a range of the file `fd`, or private memory if `fd` is None."""
    # This avoids the mmap module, each of whose maps holds a file descriptor for as long as any
    # batch uses the map.
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if fd is None:
        address = _libc().mmap(None, size, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    else:
        address = _libc().mmap(None, size, access, mmap.MAP_SHARED, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), "mmap failed")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _unmap, os.getpid(), address, size).atexit = False
    if fd is None:
        _advise(memory, getattr(mmap, "MADV_HUGEPAGE", None))
    return memory


def _unmap(pid: int, address: int, size: int) -> None:
    # A forked process may not have inherited the range, and may have other memory at its address.
    if pid == os.getpid():
        _libc().munmap(address, size)


def free_pages(memory: memoryview) -> None:
    """Give back the pages of a mapped range of a file, which then reads as zeros."""
    if memory.nbytes and hasattr(mmap, "MADV_REMOVE"):
        _libc().madvise(address_of(memory), memory.nbytes, mmap.MADV_REMOVE)


def _advise(memory: _MappedRange, advice: int | None) -> None:
    if advice is not None:
        _libc().madvise(ctypes.addressof(memory), len(memory), advice)


class Arena:
    """An arena is `size` bytes of a file that workers share, or of private memory if `fd` is None.

    Each process maps the ranges that it uses. A range starts at a page, and keeps its size until
    it is discarded.
    """

    def __init__(self, size: int, fd: int | None) -> None:
        self.size = size
        self._fd = fd
        if fd is not None:
            weakref.finalize(self, os.close, fd).atexit = False
        self._maps: dict[tuple[int, int], _MappedRange] = {}  # The keys are (offset, size).

    @classmethod
    def create(cls, size: int, shared: bool) -> "Arena | None":
        """Return an arena of at most `size` bytes, or None if this system can give none."""
        while CAN_SHARE and size >= mmap.PAGESIZE:
            # `ulimit -f` counts the file's whole length, although little of it is used. So after a
            # failure, a shorter file may still work.
            with contextlib.suppress(OSError, OverflowError):
                fd = unnamed_file(size) if shared else None
                return cls(size, fd)
            size //= 4
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.size, reduction.DupFd(self.fileno()))

    def fileno(self) -> int:
        assert self._fd is not None
        return self._fd

    def forget_inherited(self) -> None:
        """Forget the parent's maps. A forked worker calls this.

        A GPU's driver may keep a fork from inheriting the ranges that it has page-locked.
        """
        self._maps = {}

    def _map(self, offset: int, size: int) -> _MappedRange:
        memory = self._maps.get((offset, size))
        if memory is None:
            # A worker is not told when a range is discarded, so it drops the maps that overlap.
            for start, length in list(self._maps):
                if start < offset + size and offset < start + length:
                    del self._maps[start, length]
            memory = map_range(self._fd, offset, size)
            self._maps[offset, size] = memory
            if self._fd is not None and sys.platform == "linux":
                # Populating the whole range is much cheaper than taking a fault for each page.
                _advise(memory, _MADV_POPULATE_READ)
        return memory

    def address(self, offset: int, size: int) -> int:
        return ctypes.addressof(self._map(offset, size))

    def view(self, offset: int, size: int) -> Bytes:
        """Return a new array over a range. Every array or tensor made from it keeps it alive."""
        # NumPy's type stubs do not accept a ctypes array as a buffer.
        memory: Any = self._maps.get((offset, size))
        if memory is None:
            memory = self._map(offset, size)
        return np.frombuffer(memory, np.uint8)

    def reserve(self, offset: int, size: int) -> bool:
        """Allocate the pages of a range, and return whether that worked.

        Otherwise a lack of memory would only show later, as SIGBUS.
        """
        try:
            memory = map_range(self._fd, offset, size)
            if self._fd is not None and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._fd, offset, size)
        except OSError:
            return False
        self._maps[offset, size] = memory
        return True

    def discard(self, offset: int, size: int) -> None:
        """Give the pages back to the system."""
        name = "MADV_DONTNEED" if self._fd is None else "MADV_REMOVE"
        memory = self._maps.pop((offset, size))
        _advise(memory, getattr(mmap, name, None))


def _memfd() -> int | None:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_MEMFD_NAME)
    # Python lacks memfd_create if it was built for an old libc, as conda's is.
    create = getattr(_libc(), "memfd_create", None)
    if create is None:
        return None
    fd = int(create(_MEMFD_NAME.encode(), _MFD_CLOEXEC))
    return None if fd < 0 else fd


def unnamed_file(size: int) -> int:
    """Return the descriptor of a new sparse file: a memfd if possible, or else a temporary file.

    Neither kind has a name that could be left behind, and the size of /dev/shm does not bound a
    memfd.
    """
    fd = _memfd()
    if fd is None:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        os.ftruncate(fd, size)
    except (OSError, OverflowError):
        os.close(fd)
        raise
    return fd


def _attach(size: int, handle: SentDescriptor) -> Arena:
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return Arena(size, fd)
