"""Choosing which calls to remember while a loader fetches. See Note [Rebinding]."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shim.caching.store import Store
from shim.calls.remembered import arrays, audio, images, text
from shim.calls.remembered.memo import Memo, Reader
from shim.calls.replacer import LOOK_PERIOD
from shim.patches import rebinding

T = TypeVar("T")
READERS: list[Reader] = [*images.READERS, *audio.READERS, *arrays.READERS, *text.READERS]

# Every reader is looked for in this many batches at the start, and from then on only now and then.
_FIRST_LOOKS = 8


def imported_readers() -> Iterator[tuple[rebinding.Target, Reader]]:
    """Yield the readers of the libraries that the program has imported."""
    for reader in READERS:
        is_imported = (reader.requires or reader.module) in sys.modules
        target = rebinding.find(reader.module, reader.path) if is_imported else None
        if target is not None:
            yield target, reader


class Rememberer:
    """The remembered calls of one loader, in one process. It lasts from epoch to epoch."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.memos: dict[rebinding.Target, Memo] = {}
        self._in_use: rebinding.Handled | None = None
        self._modules = 0  # This many modules had been imported when readers were last added.
        self._batches = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Rememberer, (self._store,)

    @property
    def has_seen_a_call(self) -> bool:
        return any(memo.is_seen and not memo.is_dropped for memo in self.memos.values())

    def start_epoch(self) -> None:
        for memo in self.memos.values():
            memo.start_epoch()

    def pause(self, is_paused: bool) -> None:
        """While they are paused, the calls only have their files noted."""
        for memo in self.memos.values():
            memo.is_paused = is_paused

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, which makes a batch, with the calls that it is known to make."""
        self._batches += 1
        if self._batches > _FIRST_LOOKS and self._batches % LOOK_PERIOD:
            return self._in_use.call(function, *args) if self._in_use else function(*args)
        try:
            return self.call_with_every_reader(function, *args)
        finally:
            wanted = {
                target: memo.handle
                for target, memo in self.memos.items()
                if memo.is_seen and not memo.is_dropped
            }
            self._in_use = rebinding.Handled(wanted) if wanted else None

    def call_with_every_reader(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` so that each file which any reader reads is noted."""
        self.add_readers_of_new_libraries()
        handlers = {target: memo.handle for target, memo in self.memos.items()}
        return rebinding.Handled(handlers).call(function, *args)

    def add_readers_of_new_libraries(self) -> bool:
        """Return whether any was added."""
        if self._modules == len(sys.modules):
            return False
        count = len(self.memos)
        for target, reader in imported_readers():
            if target not in self.memos:
                self.memos[target] = (reader.handler_class or Memo)(reader, self._store)
        self._modules = len(sys.modules)
        return len(self.memos) > count
