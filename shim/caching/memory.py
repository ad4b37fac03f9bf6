"""The memory behind the option `cache`: a hash table of bytes that all workers share.

Note [The cache's file]
The file has a header, a table of buckets, and then the entries, which are only ever appended. A
writer links an entry into its bucket with one aligned store, after writing all its bytes, so a
writer that dies leaves no half-written entry visible. Writers hold a POSIX lock, which the system
releases if they die. Readers take no lock. Emptying the cache first advances its generation, so a
reader checks the generation once it has finished with an entry's bytes. The file is made only when
it is first needed. Until then, the header is in this process's own memory.
"""

import contextlib
import functools
import mmap
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any, TypeVar

from shim.memory import arena, limits

T = TypeVar("T")
_WORD = 8  # The header and the table are made of words of this many bytes.
# These are the indices of the header's words.
_GENERATION = 0  # It advances each time that the cache is emptied.
_SIGNATURE = 1  # It is a hash of the signature that the entries belong to, or 0.
_END = 2  # It is the offset at which the last entry ends, or 0.
_ENTRIES = 3  # It is the number of entries.
_IS_REFUSED = 4  # It is 1 once an audit has failed, after which nothing is cached.
_REFUSES_SAMPLES = 5  # It is 1 once whole samples have been found not to be worth holding.
_NEXT_MEMORY_CHECK = 6  # Free memory is read again when the entries pass this offset.
_FIRST_BUCKET = 7  # The table starts here. A bucket holds the offset of its newest entry, or 0.

# An entry starts with the offset of its bucket's next entry, its key's length and its value's.
_ENTRY_HEADER = struct.Struct("QQQ")
# The table takes at most a sixteenth of the cache.
_TABLE_DIVISOR = 16
# Filling stops while the free memory is below a reserve, which is a third of what was free when the
# cache was made.
_RESERVE_DIVISOR = 3
_MIN_RESERVE_BYTES = 256 << 20
_BYTES_BETWEEN_MEMORY_CHECKS = 8 << 20
_MAX_PIECES = 512  # One write takes no more than 1,024 pieces.
_DEFAULT_ROWS = 1 << 19  # This is for a dataset whose length is not known.
_BUCKETS_FOR_A_ROW = 2  # A sample often makes several calls.


def safe_share() -> int:
    """Return the default size of a cache: half of this rank's part of the available memory."""
    return limits.available_bytes() // limits.local_ranks() // 2


class _File:
    """The cache's file, as one process has it open."""

    def __init__(self, fd: int, size: int, buckets: int) -> None:
        weakref.finalize(self, os.close, fd).atexit = False
        self.fd = fd
        self.size = size
        self.buckets = buckets
        self.table_end = (_FIRST_BUCKET + buckets) * _WORD
        self.words = memoryview(arena.map_range(fd, 0, self.table_end)).cast("B").cast("Q")

    @classmethod
    def create(cls, bound: int | None, rows: int | None) -> "_File | None":
        """Return a new file, or None if this system has no room or no shared memory for one."""
        if not arena.CAN_SHARE:
            return None
        room = min(limits.available_bytes(), limits.address_space_left() / 4)
        size = int(min(bound or safe_share(), room))
        wanted_buckets = (rows or _DEFAULT_ROWS) * _BUCKETS_FOR_A_ROW
        buckets = min(wanted_buckets, size // _TABLE_DIVISOR // _WORD)
        if size < _TABLE_DIVISOR * _FIRST_BUCKET * _WORD:
            return None
        try:
            file = cls(arena.unnamed_file(size), size, buckets)
            # Writing the table now turns a lack of memory into an error here, not SIGBUS later.
            os.pwrite(file.fd, bytes(file.table_end), 0)
        except OSError:
            return None
        # Other loaders' workers may have inherited the descriptor, and would keep the pages.
        weakref.finalize(file, _free_pages, os.getpid(), file.fd).atexit = False
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (reduction.DupFd(self.fd), self.size, self.buckets)

    @functools.cached_property
    def contents(self) -> memoryview:
        """The whole file, which takes address space only once there is an entry to read."""
        return memoryview(arena.map_range(self.fd, 0, self.size)).cast("B")


class SharedCache:
    """The entries that one loader has in memory. See Note [The cache's file].

    Args:
        bound: The most bytes that the cache may take. None stands for `safe_share()`.
        rows: The number of samples in the dataset, if that is known.
    """

    def __init__(self, bound: int | None, rows: int | None) -> None:
        self.bound = bound
        self._rows = rows
        self._file: _File | None = None
        self._words = _private_header(bytes(_FIRST_BUCKET * _WORD))
        self._reserve = 0
        self.is_unavailable = False  # This system has no room or no shared memory for the file.
        # Each process has a lock of its own, by pid, because a fork may copy a lock that is held.
        self._locks: dict[int, threading.Lock] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_words": bytes(self._words[:_FIRST_BUCKET]), "_locks": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._words = self._file.words if self._file else _private_header(state["_words"])

    def open(self) -> None:
        """Make the file, unless it is there. Workers share only one that was made before them."""
        if self._file is None and not self.is_unavailable:
            self._locked(self._create_file)

    def _create_file(self) -> None:
        file = self._file or _File.create(self.bound, self._rows)
        self.is_unavailable = file is None
        if file is not None and file is not self._file:
            self._reserve = max(limits.available_bytes() // _RESERVE_DIVISOR, _MIN_RESERVE_BYTES)
            file.words[:_FIRST_BUCKET] = self._words
            self._words = file.words
            self._file = file

    def close_if_empty(self) -> None:
        """Give back the file's descriptor. No worker may be using it."""
        if self._file is not None and not self.entries:
            self._words = _private_header(bytes(self._words[:_FIRST_BUCKET]))
            self._file = None

    @property
    def used_bytes(self) -> int:
        return self._words[_END] if self.entries else 0

    @property
    def entries(self) -> int:
        return self._words[_ENTRIES]

    @property
    def generation(self) -> int:
        return self._words[_GENERATION]

    @property
    def is_refused(self) -> bool:
        return bool(self._words[_IS_REFUSED])

    @property
    def refuses_samples(self) -> bool:
        return bool(self._words[_REFUSES_SAMPLES])

    def refuse_samples(self) -> None:
        self._words[_REFUSES_SAMPLES] = 1

    def refuse(self) -> None:
        """Empty the cache, and mark that nothing is to be cached any more."""
        self._words[_IS_REFUSED] = 1
        self._locked(self._empty)

    def _locked(self, work: Callable[..., T], *args: Any) -> T:
        """Call `work` under both locks. Only C code releases them, so Ctrl-C cannot skip that."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            file = self._file
            if file is None:
                return work(*args)
            import fcntl

            try:
                fcntl.lockf(file.fd, fcntl.LOCK_EX)
                return work(*args)
            finally:
                fcntl.lockf(file.fd, fcntl.LOCK_UN)

    def make_room_for(self, signature: bytes) -> None:
        """Empty the cache if it has entries that were made under another signature.

        Those entries only take room. They cannot be served, since each key has its signature.
        """
        number = int.from_bytes(signature[:_WORD]) | 1  # It is never 0, which stands for none.
        if self._words[_SIGNATURE] != number:
            self._locked(self._change_signature, number)

    def _change_signature(self, number: int) -> None:
        if self._words[_SIGNATURE] not in (0, number):
            self._empty()
        self._words[_SIGNATURE] = number

    def _empty(self) -> None:
        words = self._words
        words[_GENERATION] += 1
        file = self._file
        if file is None or not words[_END]:
            return
        # The order is such that a process which dies midway leaves only whole entries linked.
        os.pwrite(file.fd, bytes(file.buckets * _WORD), _FIRST_BUCKET * _WORD)
        words[_ENTRIES] = 0
        words[_END] = 0
        words[_NEXT_MEMORY_CHECK] = 0
        first_page = file.table_end + -file.table_end % mmap.PAGESIZE
        arena.free_pages(file.contents[first_page:])
        # A reader that began since the first step may have found an entry that is now gone.
        words[_GENERATION] += 1

    def find(self, key: bytes) -> memoryview | None:
        """Return the newest value under `key`, or None if there is none.

        Its bytes can be trusted only if `generation` has not changed once they have been read.
        """
        file = self._file
        if file is None:
            return None
        offset = file.words[_bucket(file, key)]
        while offset:
            contents = file.contents
            next_offset, key_size, value_size = _ENTRY_HEADER.unpack_from(contents, offset)
            key_start = offset + _ENTRY_HEADER.size
            value_start = key_start + key_size
            if contents[key_start:value_start] == key:
                return contents[value_start : value_start + value_size]
            if next_offset >= offset:
                return None  # Links only lead backwards, so the cache is being emptied.
            offset = next_offset
        return None

    def add(self, key: bytes, parts: Sequence[Any]) -> bool:
        """Store the joined `parts` under `key`. Return False if there is no room for them."""
        self.open()
        return self._file is not None and self._locked(self._append, self._file, key, parts)

    def _append(self, file: _File, key: bytes, parts: Sequence[Any]) -> bool:
        words = file.words
        bucket = _bucket(file, key)
        value_size = sum(memoryview(part).nbytes for part in parts)
        start = words[_END] or file.table_end
        end = start + _ENTRY_HEADER.size + len(key) + value_size
        if end > file.size or not self._has_memory_for(start, end):
            return False
        header = _ENTRY_HEADER.pack(words[bucket], len(key), value_size)
        pieces = [header, key, *parts]
        if len(pieces) > _MAX_PIECES:
            pieces = [b"".join(pieces)]
        try:
            written = os.pwritev(file.fd, pieces, start)
        except OSError:
            return False
        if written != end - start:
            return False
        words[_END] = end
        words[bucket] = start
        words[_ENTRIES] += 1
        return True

    def _has_memory_for(self, start: int, end: int) -> bool:
        if end > self._words[_NEXT_MEMORY_CHECK]:
            if limits.available_bytes() - (end - start) < self._reserve:
                return False
            self._words[_NEXT_MEMORY_CHECK] = end + _BYTES_BETWEEN_MEMORY_CHECKS
        return True


def _private_header(data: bytes) -> memoryview:
    return memoryview(bytearray(data)).cast("Q")


def _bucket(file: _File, key: bytes) -> int:
    return _FIRST_BUCKET + zlib.crc32(key) % file.buckets


def _free_pages(pid: int, fd: int) -> None:
    """Give the entries' pages back to the system, but only in the process that made the file."""
    if pid == os.getpid():
        with contextlib.suppress(OSError):
            arena.free_pages(memoryview(arena.map_range(fd, 0, os.fstat(fd).st_size)))


def _attach(handle: arena.SentDescriptor, size: int, buckets: int) -> _File:
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return _File(fd, size, buckets)
