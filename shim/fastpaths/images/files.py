"""Opening a batch's files, and reading them all at once when storage is slow."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from shim import clock
from shim.fastpaths.base import Context
from shim.fastpaths.images import sources
from shim.threads import Threads

# Storage is slow once so many opens in a row have each waited this long. A local disk never does.
_SLOW_OPENS, _SLOW_SECONDS = 3, 1e-3
_THREADS = 32


class Files:
    """`Image.open` and `convert(mode)`. Reading draws nothing, so its order cannot matter."""

    def __init__(self, is_opened: bool, mode: str | None, context: Context) -> None:
        self._is_opened, self.mode, self._context = is_opened, mode, context
        self._reads: dict[Any, Future[bytes]] = {}
        self._wanted: Iterable[Any] = ()
        self._slow_opens = 0
        context.summary.reads_files = True
        if context.storage.threads > 1:
            context.threads = Threads(context.storage.threads)

    @contextlib.contextmanager
    def batch(self, paths: Iterable[Any]) -> Iterator[None]:
        """`paths` are those that will be opened. They are looked at only to read ahead."""
        self._wanted = paths
        try:
            self._read_ahead()
            yield
        finally:
            for read in self._reads.values():
                read.cancel()
            self._reads, self._wanted = {}, ()

    def _read_ahead(self) -> None:
        if (threads := self._context.threads) is not None:
            paths = list(dict.fromkeys(self._wanted))
            self._reads = dict(zip(paths, threads.start(_contents, paths), strict=True))

    def __call__(self, path: Any, may_wait: bool) -> Any:
        if self._context.threads is not None:
            read = self._reads.pop(path, None)
            data = read.result() if read is not None and read.exception() is None else None
            return sources.open_file(path, self._is_opened, self.mode, may_wait, data)
        # The exact measure is dearer, so it only confirms a suspicion.
        asleep = clock.seconds_asleep if self._slow_opens else _seconds_off_the_cpu
        began = asleep()
        image = sources.open_file(path, self._is_opened, self.mode, may_wait)
        waited = asleep() - began
        self._slow_opens = self._slow_opens + 1 if waited > _SLOW_SECONDS else 0
        if self._slow_opens == _SLOW_OPENS:
            self._context.threads = Threads(_THREADS)
            self._read_ahead()
        return image


def _contents(path: Any) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _seconds_off_the_cpu() -> float:
    return time.perf_counter() - time.thread_time()
