"""The memory behind the option `cache`: a hash table of bytes that all workers share.

Note [The cache's file]
It has a header, a table of buckets, and then the entries, which are only ever appended. A writer
links an entry in with one aligned store, after all its bytes, so its death leaves nothing half
visible. Writers hold a POSIX lock, which a death releases. Readers take none. Emptying the cache
first advances its generation, so a reader looks at that once it has finished with the bytes.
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

_GENERATION, _SIGNATURE, _END, _ENTRIES, _IS_REFUSED, _CHECKED_AT, _BUCKETS = range(7)  # Words.
_ENTRY = struct.Struct("QQQ")  # The offset of the bucket's next entry, and the two lengths.
_WORD = 8
# The table takes at most this part of the cache.
_TABLE_SHARE = 16
# Filling stops while less than a third of the memory that was free at the start still is.
_RESERVE_SHARE, _LEAST_RESERVE = 3, 256 << 20
_CHECK_BYTES = 8 << 20  # Free memory is read again after so many.


def safe_share() -> int:
    return limits.available_bytes() // limits.local_ranks() // 2


class SharedCache:
    """One loader's. `hits` and `misses` are this process's, until somebody takes them."""

    def __init__(self, fd: int, size: int, buckets: int, reserve: int) -> None:
        self._fd, self.size, self._buckets, self._reserve = fd, size, buckets, reserve
        weakref.finalize(self, os.close, fd).atexit = False
        self._start = (_BUCKETS + buckets) * _WORD
        self._map = mmap.mmap(fd, size)
        self._bytes = memoryview(self._map).toreadonly()
        self._words = memoryview(self._map)[: self._start].cast("Q")
        self._locks: dict[int, threading.Lock] = {}  # By pid, as a fork may copy one that is held.
        self.hits = self.misses = 0

    @classmethod
    def create(cls, bound: int | None, rows: int | None) -> "SharedCache | None":
        """Without a `bound`, it gets the `safe_share`. None if there can be no cache."""
        if not arena.CAN_SHARE:
            return None
        free = limits.available_bytes()
        size = min(bound or safe_share(), free, limits.address_space_left() / 4)
        buckets = max(min(rows or 1 << 20, int(size) // _TABLE_SHARE // _WORD), 1)
        if (table := (_BUCKETS + buckets) * _WORD) >= size:
            return None
        try:
            reserve = max(free // _RESERVE_SHARE, _LEAST_RESERVE)
            cache = cls(fd := arena.unnamed_file(int(size)), int(size), buckets, reserve)
            os.pwrite(fd, bytes(table), 0)  # Or a lack of memory would be SIGBUS.
        except OSError:
            return None
        # Other loaders' workers may have inherited the descriptor, and would keep the pages.
        weakref.finalize(cache, _free, os.getpid(), cache._map).atexit = False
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
        """The cache holds the entries of one signature at a time. Another one empties it."""
        digest = hashlib.blake2b(repr(signature).encode(), digest_size=_WORD).digest()
        number = int.from_bytes(digest) | 1
        with self._locked():
            if self._words[_SIGNATURE] != number:
                self._empty()
                self._words[_SIGNATURE] = number
            return Claim(self, self._words[_GENERATION])

    def refuse(self) -> None:
        """Empty it, and hold nothing for its signature again."""
        with self._locked():
            signature = self._words[_SIGNATURE]
            self._empty()
            self._words[_IS_REFUSED], self._words[_SIGNATURE] = 1, signature

    @property
    def is_refused(self) -> bool:
        return bool(self._words[_IS_REFUSED])

    def _empty(self) -> None:
        self._words[_SIGNATURE] = 0  # If we die now, the next claim starts over.
        self._words[_GENERATION] += 1
        self._map[_END * _WORD : self._start] = bytes(self._start - _END * _WORD)
        _free(os.getpid(), self._map, self._start + -self._start % mmap.PAGESIZE)

    def is_at(self, generation: int) -> bool:
        return self._words[_GENERATION] == generation

    def _bucket(self, key: bytes) -> int:
        return _BUCKETS + zlib.crc32(key) % self._buckets

    def find(self, key: bytes) -> memoryview | None:
        at = self._words[self._bucket(key)]
        while at:
            following, key_size, size = _ENTRY.unpack_from(self._bytes, at)
            start = at + _ENTRY.size + key_size
            if self._bytes[at + _ENTRY.size : start] == key:
                return self._bytes[start : start + size]
            at = following if following < at else 0  # Or else it is being emptied.
        return None

    def add(self, generation: int, key: bytes, parts: Sequence[Any]) -> bool:
        """Return False if there is no room."""
        words, bucket = self._words, self._bucket(key)
        size = sum(memoryview(part).nbytes for part in parts)
        with self._locked():
            if not self.is_at(generation) or self.find(key) is not None:
                return True
            at = words[_END] or self._start
            end = at + _ENTRY.size + len(key) + size
            if end > self.size or not self._has_memory_for(at, end):
                return False
            try:
                pieces = [_ENTRY.pack(words[bucket], len(key), size), key, *parts]
                if os.pwrite(self._fd, b"".join(pieces), at) != end - at:
                    return False
            except OSError:
                return False
            words[_END] = end
            words[bucket] = at
            words[_ENTRIES] += 1
        return True

    def _has_memory_for(self, at: int, end: int) -> bool:
        if end > self._words[_CHECKED_AT]:
            if limits.available_bytes() - (end - at) < self._reserve:
                return False
            self._words[_CHECKED_AT] = end + _CHECK_BYTES
        return True


class Claim:
    """One epoch's use of the cache, in one process. It misses once the cache has been emptied."""

    def __init__(self, cache: SharedCache, generation: int) -> None:
        self.cache, self._generation = cache, generation
        self.is_full = False

    @property
    def is_current(self) -> bool:
        return self.cache.is_at(self._generation)

    @property
    def has_room(self) -> bool:
        return not self.is_full and self.is_current

    def get(self, key: bytes) -> memoryview | None:
        """The bytes can be trusted if the claim `is_current` after they have been read."""
        return self.cache.find(key) if self.is_current else None

    def put(self, key: bytes, parts: Sequence[Any]) -> None:
        self.is_full |= not self.cache.add(self._generation, key, parts)


def _free(pid: int, memory: mmap.mmap, start: int = 0) -> None:
    if pid == os.getpid() and start < len(memory) and hasattr(mmap, "MADV_REMOVE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_REMOVE, start)


def _attach(handle: Any, size: int, buckets: int, reserve: int) -> SharedCache:
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return SharedCache(fd, size, buckets, reserve)
