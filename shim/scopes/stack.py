"""Which scopes are open in this thread or task."""

import contextvars
import os
import time
from collections.abc import Callable, Iterator

from torch.utils.data import get_worker_info

from shim.options import OptionsWithRole
from shim.reporting.report import ScopeReport
from shim.sampling.series import ScopeEpochs


def is_disabled() -> bool:
    return os.environ.get("SHIM_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


class ScopeEntry:
    """One entry into a scope."""

    def __init__(
        self,
        settings: OptionsWithRole,
        report: ScopeReport,
        scope_epochs: ScopeEpochs | None,
        method: str | None = None,
    ) -> None:
        """With no `scope_epochs`, epochs are counted together with the enclosing scope's."""
        self.own = settings
        self.method = method  # The name of the decorated function, if it is one.
        self.cleanups: list[Callable[[ScopeEntry], None]] = []
        self.parent = parent = next(open_entries(), None)
        self.settings: OptionsWithRole = (
            settings if parent is None else parent.settings.merged_with(settings)
        )
        self.report = report
        self.scope_epochs: ScopeEpochs = scope_epochs or (
            ScopeEpochs() if parent is None else parent.scope_epochs
        )
        self.opened_at = time.monotonic()
        self.is_open = True
        self.covers_the_process = False
        self._pid = os.getpid()

    @property
    def applies(self) -> bool:
        """A forked process is in the scopes that were open, unless it is a loader's worker."""
        return self.is_open and (self._pid == os.getpid() or get_worker_info() is None)

    def close(self) -> None:
        self.is_open = False
        while self.cleanups:
            self.cleanups.pop()(self)


innermost: contextvars.ContextVar[ScopeEntry | None] = contextvars.ContextVar("shim", default=None)
_of_the_process: ScopeEntry | None = None


def cover_the_process(settings: OptionsWithRole, report: ScopeReport) -> ScopeEntry:
    """Open a scope that reaches every thread, inside any other such. The caller holds the watch."""
    global _of_the_process
    _of_the_process = contextvars.Context().run(ScopeEntry, settings, report, ScopeEpochs())
    _of_the_process.covers_the_process = True
    return _of_the_process


def open_entries() -> Iterator[ScopeEntry]:
    """Yield the open entries, innermost first.

    A task can outlive the scope whose context it copied, and a forked worker inherits one.
    """
    entry = innermost.get()
    while entry is not None and not entry.applies:
        entry = entry.parent
    if entry is None or entry.covers_the_process:  # A later one may have replaced that.
        entry = _of_the_process
    while entry is not None:
        if entry.applies:
            yield entry
        entry = entry.parent
