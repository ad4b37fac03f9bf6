"""The files behind the option `cache_dir`. It is format 1.

Note [The cache's folder]
Each entry is a file, named by its key, that is written under another name and then renamed. So
any number of processes and hosts can share the folder with no lock, and a reader sees a whole file
or none. Nothing is synced: each file has its key, length and checksum, and one that fails them is a
miss. The length of the file `used` counts the blocks that all writers have taken, since appending
needs no lock either. We make only the folder `shim-1` and what is in it, and remove only our own
unfinished files.
"""

import contextlib
import os
import shutil
import struct
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from shim.caching.checksum import checksum

FORMAT = 1
# An entry starts with a mark, its key, its value's length and its value's checksum.
_HEADER = struct.Struct("<8s32sQI")
_MARK = b"shim%04d" % FORMAT
_BLOCK = 4096  # Even the smallest file takes one of these on most disks.
_PRIVATE = 0o700
_FREE_DIVISOR = 5  # With no bound, a fifth of the disk stays free.
_BLOCKS_BETWEEN_DISK_CHECKS = 256
_DELETED = "it was deleted while it was in use, so it is being filled again"
_BINARY = getattr(os, "O_BINARY", 0)


class Folder:
    """The entries in one folder, as one process uses them. No method raises an `OSError`.

    Args:
        path: The folder that the user has named.
        bound: The most bytes that all entries may take, or None to be bound by the disk alone.
    """

    def __init__(self, path: str, bound: int | None) -> None:
        self.path = path
        self._root = os.path.join(path, f"shim-{FORMAT}")
        self._ledger = os.path.join(self._root, "used")
        self._bound = bound
        self.start_epoch()

    def start_epoch(self) -> None:
        """Try writing again, since the user may have made room."""
        self.problem = ""  # This says what has gone wrong, for one warning.
        self._can_write = True
        self._blocks = 0  # The ledger was this long when we last looked.
        self._blocks_to_disk_check = 0

    @property
    def used_bytes(self) -> int:
        try:
            self._note_ledger(os.path.getsize(self._ledger))
        except FileNotFoundError:
            self._note_ledger(0)
        except OSError:
            pass
        return self._blocks * _BLOCK

    def _note_ledger(self, blocks: int) -> None:
        if blocks < self._blocks:  # Writers only ever append to it.
            self.problem = _DELETED
        self._blocks = blocks

    def _file_of(self, key: bytes) -> str:
        name = key.hex()
        return f"{self._root}{os.sep}{name[:2]}{os.sep}{name[2:]}"

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._file_of(key))

    def find(self, key: bytes) -> memoryview | None:
        """Return a copy of the value under `key`, or None if there is no whole one."""
        path = self._file_of(key)
        try:
            with open(path, "rb", buffering=0) as file:
                header = file.read(_HEADER.size)
                size = max(os.fstat(file.fileno()).st_size - _HEADER.size, 0)
                value = np.empty(size, np.uint8).data
                filled = 0
                while filled < size and (count := file.readinto(value[filled:])):
                    filled += count
        except FileNotFoundError:
            return None
        except OSError as error:
            self.problem = f"an entry could not be read ({error})"
            return None
        if filled < size or header != _header(key, value):
            self.problem = f"the entry {path} was damaged, so it was made again"
            return None
        return value

    def add(self, key: bytes, parts: Sequence[Any]) -> bool:
        """Store the joined `parts` under `key`. Return False if they were not stored."""
        if not self._can_write:
            return False
        value = b"".join(parts)
        blocks = -(-(_HEADER.size + len(value)) // _BLOCK)
        try:
            self._make_folder()
            if not self._reserve(blocks):
                return False
            self._write(self._file_of(key), _header(key, value), value)
        except FileNotFoundError:
            self.problem = _DELETED
            return False
        except OSError as error:
            self.problem = f"it cannot be written to ({error})"
            self._can_write = False
            return False
        return True

    def _make_folder(self) -> None:
        if not os.path.isdir(self._root):
            os.makedirs(self.path, _PRIVATE, exist_ok=True)
            os.makedirs(self._root, _PRIVATE, exist_ok=True)

    def _reserve(self, blocks: int) -> bool:
        """Take these blocks from what the folder may use, and return whether they were there."""
        if not self._has_disk_for(blocks):
            return False
        ledger = os.open(self._ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT | _BINARY, 0o600)
        try:
            self._note_ledger(os.fstat(ledger).st_size)
            if not self._is_within_bound(self._blocks + blocks):
                return False
            os.write(ledger, bytes(blocks))
            # Another writer may have appended since the look above.
            return self._is_within_bound(os.lseek(ledger, 0, os.SEEK_CUR))
        finally:
            os.close(ledger)

    def _is_within_bound(self, blocks: int) -> bool:
        return self._bound is None or blocks * _BLOCK <= self._bound

    def _has_disk_for(self, blocks: int) -> bool:
        if self._bound is not None:
            return True
        self._blocks_to_disk_check -= blocks
        if self._blocks_to_disk_check > 0:
            return True
        disk = shutil.disk_usage(self._root)
        if disk.free - blocks * _BLOCK < disk.total // _FREE_DIVISOR:
            return False
        if hasattr(os, "statvfs"):  # Many small entries can use up the inodes first.
            status = os.statvfs(self._root)
            if status.f_favail < status.f_files // _FREE_DIVISOR:
                return False
        self._blocks_to_disk_check = _BLOCKS_BETWEEN_DISK_CHECKS
        return True

    def _write(self, path: str, header: bytes, value: bytes) -> None:
        shard = os.path.dirname(path)
        with contextlib.suppress(FileExistsError):
            os.mkdir(shard, _PRIVATE)
        descriptor, unfinished = tempfile.mkstemp(".part", "", shard)
        try:
            with open(descriptor, "wb") as file:
                file.write(header)
                file.write(value)
            os.replace(unfinished, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(unfinished)
            raise


def _header(key: bytes, value: Any) -> bytes:
    return _HEADER.pack(_MARK, key, len(value), checksum(value))
