"""The memory behind the option `cache`: a hash table of bytes that all workers share.

Note [The cache's file]
The file has a header, a table of buckets, and then the entries, which are only ever appended. A
writer links an entry into its bucket with one aligned store, after writing all its bytes, so a
writer that dies leaves no half-written entry visible. Writers hold a POSIX lock, which the system
releases if they die. Readers take no lock. Emptying the cache first advances its generation, so a
reader checks the generation once it has finished with an entry's bytes.
"""

import contextlib
import hashlib
import mmap
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from multiprocessing import reduction
from typing import Any

from shim.memory import arena, limits

_WORD = 8  # The header and the table are made of words of this many bytes.
# These are the indices of the header's words.
_GENERATION = 0  # It advances each time that the cache is emptied.
_SIGNATURE = 1  # It is a hash of the signature that the entries belong to, or 0.
_END = 2  # It is the offset at which the last entry ends, or 0.
_ENTRIES = 3  # It is the number of entries.
_IS_REFUSED = 4  # It is 1 if nothing is to be cached for this signature.
_NEXT_MEMORY_CHECK = 5  # Free memory is read again when the entries pass this offset.
_FIRST_BUCKET = 6  # The table starts here. A bucket holds the offset of its newest entry, or 0.

# An entry starts with the offset of its bucket's next entry, its key's length and its value's.
_ENTRY_HEADER = struct.Struct("QQQ")
# The table takes at most a sixteenth of the cache.
_TABLE_DIVISOR = 16
# Filling stops while the free memory is below a reserve, which is a third of what was free when the
# cache was made.
_RESERVE_DIVISOR = 3
_MIN_RESERVE_BYTES = 256 << 20
_BYTES_BETWEEN_MEMORY_CHECKS = 8 << 20
_DEFAULT_BUCKETS = 1 << 20  # This is for a dataset whose length is not known.


def safe_share() -> int:
    """Return the default size of a cache: half of this rank's part of the available memory."""
    return limits.available_bytes() // limits.local_ranks() // 2


class SharedCache:
    """The cache of one loader. See Note [The cache's file].

    `hits` and `misses` count this process's lookups since a caller last collected and reset them.
    """

    def __init__(self, fd: int, size: int, buckets: int, reserve: int) -> None:
        self._fd = fd
        self.size = size
        self._buckets = buckets
        self._reserve = reserve
        weakref.finalize(self, os.close, fd).atexit = False
        self._table_end = (_FIRST_BUCKET + buckets) * _WORD
        self._map = mmap.mmap(fd, size)
        self._bytes = memoryview(self._map).toreadonly()
        self._words = memoryview(self._map)[: self._table_end].cast("Q")
        # Each process has a lock of its own, by pid, because a fork may copy a lock that is held.
        self._locks: dict[int, threading.Lock] = {}
        self.hits = 0
        self.misses = 0

    @classmethod
    def create(cls, bound: int | None, rows: int | None) -> "SharedCache | None":
        """Return a new cache, or None if this system has no room or no shared memory for one.

        Args:
            bound: The most bytes that the cache may take. None stands for `safe_share()`.
            rows: The number of samples in the dataset, if that is known.
        """
        if not arena.CAN_SHARE:
            return None
        free = limits.available_bytes()
        size = min(bound or safe_share(), free, limits.address_space_left() / 4)
        most_buckets = int(size) // _TABLE_DIVISOR // _WORD
        buckets = max(min(rows or _DEFAULT_BUCKETS, most_buckets), 1)
        table_end = (_FIRST_BUCKET + buckets) * _WORD
        if table_end >= size:
            return None
        reserve = max(free // _RESERVE_DIVISOR, _MIN_RESERVE_BYTES)
        try:
            fd = arena.unnamed_file(int(size))
            cache = cls(fd, int(size), buckets, reserve)
            # Writing the table now turns a lack of memory into an error here, not SIGBUS later.
            os.pwrite(fd, bytes(table_end), 0)
        except OSError:
            return None
        # Other loaders' workers may have inherited the descriptor, and would keep the pages.
        weakref.finalize(cache, _free_pages, os.getpid(), cache._map).atexit = False
        return cache

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (reduction.DupFd(self._fd), self.size, self._buckets, self._reserve)

    @property
    def used_bytes(self) -> int:
        return self._words[_END] if self.entries else 0

    @property
    def entries(self) -> int:
        return self._words[_ENTRIES]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl

        with self._locks.setdefault(os.getpid(), threading.Lock()):
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def claim(self, *signature: object) -> "Claim":
        """Return a claim through which to use the cache for the samples that `signature` describes.

        The cache holds the entries of one signature at a time, so a different one empties it.
        """
        digest = hashlib.blake2b(repr(signature).encode(), digest_size=_WORD).digest()
        number = int.from_bytes(digest) | 1  # It is never 0, which stands for no signature.
        with self._locked():
            if self._words[_SIGNATURE] != number:
                self._empty()
                self._words[_SIGNATURE] = number
            return Claim(self, self._words[_GENERATION])

    def refuse(self) -> None:
        """Empty the cache, and mark that nothing is to be cached for its current signature."""
        with self._locked():
            signature = self._words[_SIGNATURE]
            self._empty()
            self._words[_IS_REFUSED] = 1
            self._words[_SIGNATURE] = signature

    @property
    def is_refused(self) -> bool:
        return bool(self._words[_IS_REFUSED])

    def _empty(self) -> None:
        self._words[_SIGNATURE] = 0  # If this process dies midway, the next claim starts over.
        self._words[_GENERATION] += 1
        self._map[_END * _WORD : self._table_end] = bytes(self._table_end - _END * _WORD)
        bytes_to_next_page = -self._table_end % mmap.PAGESIZE
        _free_pages(os.getpid(), self._map, self._table_end + bytes_to_next_page)

    def is_at(self, generation: int) -> bool:
        return self._words[_GENERATION] == generation

    def _bucket(self, key: bytes) -> int:
        return _FIRST_BUCKET + zlib.crc32(key) % self._buckets

    def find(self, key: bytes) -> memoryview | None:
        """Return the value that is stored under `key`, or None if there is none."""
        offset = self._words[self._bucket(key)]
        while offset:
            next_offset, key_size, value_size = _ENTRY_HEADER.unpack_from(self._bytes, offset)
            key_start = offset + _ENTRY_HEADER.size
            value_start = key_start + key_size
            if self._bytes[key_start:value_start] == key:
                return self._bytes[value_start : value_start + value_size]
            if next_offset >= offset:
                return None  # Links only lead backwards, so the cache is being emptied.
            offset = next_offset
        return None

    def add(self, generation: int, key: bytes, parts: Sequence[Any]) -> bool:
        """Store the joined `parts` under `key`. Return False if there is no room for them.

        Nothing is stored if the key is there already, or if the cache has left that `generation`.
        """
        words = self._words
        bucket = self._bucket(key)
        value_size = sum(memoryview(part).nbytes for part in parts)
        with self._locked():
            if not self.is_at(generation) or self.find(key) is not None:
                return True
            start = words[_END] or self._table_end
            end = start + _ENTRY_HEADER.size + len(key) + value_size
            if end > self.size or not self._has_memory_for(start, end):
                return False
            header = _ENTRY_HEADER.pack(words[bucket], len(key), value_size)
            try:
                written = os.pwrite(self._fd, b"".join([header, key, *parts]), start)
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


class Claim:
    """One epoch's use of the cache, in one process. Its lookups miss once the cache is emptied."""

    def __init__(self, cache: SharedCache, generation: int) -> None:
        self.cache = cache
        self._generation = generation
        self.is_full = False

    @property
    def is_current(self) -> bool:
        return self.cache.is_at(self._generation)

    @property
    def has_room(self) -> bool:
        return not self.is_full and self.is_current

    def get(self, key: bytes) -> memoryview | None:
        """Return the value that is stored under `key`, or None.

        The bytes can be trusted only if the claim still `is_current` after they have been read.
        """
        return self.cache.find(key) if self.is_current else None

    def put(self, key: bytes, parts: Sequence[Any]) -> None:
        if not self.cache.add(self._generation, key, parts):
            self.is_full = True


def _free_pages(pid: int, memory: mmap.mmap, start: int = 0) -> None:
    """Give the pages from `start` on back to the system, but only in the process `pid`."""
    if pid == os.getpid() and start < len(memory) and hasattr(mmap, "MADV_REMOVE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_REMOVE, start)


def _attach(handle: arena.SentDescriptor, size: int, buckets: int, reserve: int) -> SharedCache:
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return SharedCache(fd, size, buckets, reserve)
