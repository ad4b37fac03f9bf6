"""One loader's cache: where its entries go, whether one is worth keeping, and what they saved."""

import collections
import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from shim.caching import files
from shim.caching.folder import Folder
from shim.caching.memory import SharedCache
from shim.stats import CacheUse

# An entry starts with the seconds that its value took to make.
_SECONDS = struct.Struct("<d")
# A value must take this long to make, and this much longer for each byte, to be worth keeping.
_ENTRY_SECONDS = 50e-6
_BYTE_SECONDS = 0.45e-9


def key_of(*parts: object) -> bytes:
    """Return the key for plain values, whose texts must be the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).digest()


def size_of(parts: Sequence[Any]) -> int:
    return sum(memoryview(part).nbytes for part in parts)


def is_worth_keeping(seconds: float, size: int) -> bool:
    """Whether a value that took this long to make repays its storing by its second hit."""
    return seconds > _ENTRY_SECONDS + size * _BYTE_SECONDS


class Entry(NamedTuple):
    seconds: float  # Its value took this long to make.
    value: memoryview


class Store:
    """The entries of one loader, as one process uses them.

    An entry that `is_lasting` has a key that means the same in any program. It goes to the folder,
    if there is one. Every other entry goes to memory.

    Args:
        size: The option `cache`.
        path: The option `cache_dir`.
        rows: The number of samples in the dataset, if that is known.
    """

    def __init__(self, size: bool | int, path: str | None, rows: int | None) -> None:
        bound = None if size is True else size
        self.memory = SharedCache(bound, rows)
        self.folder = None if path is None else Folder(path, bound)
        # The fetcher takes these, by kind of entry, and passes them on to the report.
        self.use: dict[str, CacheUse] = collections.defaultdict(CacheUse)
        self.is_full = False
        self.difference = ""  # Once an audit in this process has failed, this names what differed.

    def start_epoch(self) -> None:
        self.is_full = False
        if self.folder is not None:
            self.folder.start_epoch()

    @property
    def is_off(self) -> bool:
        return self.memory.is_refused

    def turn_off(self, difference: str) -> None:
        """Stop caching in every process, because a hit was not what the dataset gives."""
        self.difference = difference
        self.memory.refuse()

    @property
    def used_bytes(self) -> int:
        return self.memory.used_bytes + (self.folder.used_bytes if self.folder else 0)

    def has(self, key: bytes) -> bool:
        """Whether there is a lasting entry under `key`."""
        if self.folder is not None:
            return self.folder.has(key)
        return self.memory.find(key) is not None

    def view(self, key: bytes, is_lasting: bool = True) -> Entry | None:
        """Return an entry without a needless copy.

        Its bytes can be trusted only if the memory's generation is the same after they were read.
        """
        place = self.folder if is_lasting and self.folder else self.memory
        data = files.call_unnoted(place.find, key)
        if data is None or len(data) < _SECONDS.size:
            return None
        (seconds,) = _SECONDS.unpack_from(data)
        return Entry(seconds, data[_SECONDS.size :])

    def get(self, key: bytes) -> Entry | None:
        """Return a copy of the lasting entry under `key`, or None if there is none."""
        generation = self.memory.generation
        entry = self.view(key)
        if entry is None or self.folder is not None:
            return entry
        copy = memoryview(bytes(entry.value))
        return Entry(entry.seconds, copy) if generation == self.memory.generation else None

    def put(
        self, kind: str, key: bytes, seconds: float, parts: Sequence[Any], is_lasting: bool = True
    ) -> bool:
        """Store a value that took `seconds` to make, and return whether there was room for it."""
        use = self.use[kind]
        size = size_of(parts)
        place = self.folder if is_lasting and self.folder else self.memory
        if self.is_off or not files.call_unnoted(place.add, key, [_SECONDS.pack(seconds), *parts]):
            self.is_full = not (self.is_off or (self.folder and self.folder.problem))
            use.unstored_bytes += size
            return False
        use.stored_bytes += size
        use.stored_seconds += seconds
        return True

    def count_hit(self, kind: str, entry: Entry, seconds: float) -> None:
        """Count a hit that has taken `seconds`."""
        use = self.use[kind]
        use.hits += 1
        use.hit_bytes += len(entry.value)
        use.saved_seconds += entry.seconds - seconds
