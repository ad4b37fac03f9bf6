"""Opening a batch's files, and reading them all at once when storage is slow."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from shim import clock
from shim.fastpaths.base import Context
from shim.fastpaths.images import sources
from shim.fastpaths.images.sources import FilePath
from shim.threads import Threads

T = TypeVar("T")
# Storage is slow once so many opens in a row have each waited this long. A local disk never does.
_SLOW_OPENS = 3
_SLOW_SECONDS = 1e-3
_THREADS = 32


class Files:
    """Does `Image.open` and `convert(mode)` for each path, and reads ahead if storage is slow.

    Reading a file draws no random number, so the order of the reads cannot change a batch.
    """

    def __init__(self, is_opened: bool, mode: str | None, context: Context) -> None:
        self._is_opened = is_opened
        self.mode = mode
        self._context = context
        self._reads: dict[FilePath, Future[bytes]] = {}
        self._wanted: Iterable[FilePath] = ()
        self._slow_opens = 0
        context.summary.reads_files = True
        if context.storage.threads > 1:
            context.threads = Threads(context.storage.threads)

    @contextlib.contextmanager
    def batch(self, paths: Iterable[FilePath]) -> Iterator[None]:
        """Enter a batch that will open `paths`. They are iterated over only to read ahead."""
        self._wanted = paths
        try:
            self._read_ahead()
            yield
        finally:
            for read in self._reads.values():
                read.cancel()
            self._reads = {}
            self._wanted = ()

    def each(self, look: Callable[[FilePath], T], paths: list[FilePath]) -> list[T]:
        """Return what `look` finds out about each file. If storage is slow, they wait together."""
        threads = self._context.threads
        if threads is None:
            return list(map(look, paths))
        return [future.result() for future in threads.start(look, paths)]

    def _read_ahead(self) -> None:
        threads = self._context.threads
        if threads is not None:
            paths = list(dict.fromkeys(self._wanted))
            self._reads = dict(zip(paths, threads.start(_read_file, paths), strict=True))

    def __call__(self, path: FilePath, may_wait: bool) -> Any:
        if self._context.threads is not None:
            read = self._reads.pop(path, None)
            data = None
            if read is not None and read.exception() is None:
                data = read.result()
            return sources.open_file(path, self._is_opened, self.mode, may_wait, data)
        # The exact clock costs more to read, so it is used only after an open has seemed slow.
        asleep = clock.seconds_asleep if self._slow_opens else _seconds_off_the_cpu
        began = asleep()
        image = sources.open_file(path, self._is_opened, self.mode, may_wait)
        waited = asleep() - began
        if waited > _SLOW_SECONDS:
            self._slow_opens += 1
        else:
            self._slow_opens = 0
        if self._slow_opens == _SLOW_OPENS:
            self._context.threads = Threads(_THREADS)
            self._read_ahead()
        return image


def _read_file(path: FilePath) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _seconds_off_the_cpu() -> float:
    return time.perf_counter() - time.thread_time()
