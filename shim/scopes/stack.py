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
    """Whether the environment variable SHIM_DISABLE turns the library off."""
    value = os.environ.get("SHIM_DISABLE", "").strip().lower()
    return value not in ("", "0", "false", "no", "off")


class ScopeEntry:
    """One entry into a scope: a `with` block, a call of a decorated function, or an `install`."""

    def __init__(
        self,
        settings: OptionsWithRole,
        report: ScopeReport,
        scope_epochs: ScopeEpochs | None,
        method: str | None = None,
    ) -> None:
        """With no `scope_epochs`, epochs are counted together with the enclosing scope's."""
        self.own = settings
        self.method = method  # This is the decorated function's name, if there is one.
        self.cleanups: list[Callable[[ScopeEntry], None]] = []
        parent = next(open_entries(), None)
        self.parent = parent
        if parent is not None:
            settings = parent.settings.merged_with(settings)
        self.settings: OptionsWithRole = settings
        self.report = report
        if scope_epochs is None:
            scope_epochs = ScopeEpochs() if parent is None else parent.scope_epochs
        self.scope_epochs: ScopeEpochs = scope_epochs
        self.opened_at = time.monotonic()
        self.is_open = True
        self.covers_the_process = False
        self._pid = os.getpid()

    @property
    def applies(self) -> bool:
        """Whether this entry is in force in this process.

        A forked process stays in the scopes that were open, unless it is a loader's worker.
        """
        return self.is_open and (self._pid == os.getpid() or get_worker_info() is None)

    def close(self) -> None:
        self.is_open = False
        while self.cleanups:
            cleanup = self.cleanups.pop()
            cleanup(self)


innermost: contextvars.ContextVar[ScopeEntry | None] = contextvars.ContextVar("shim", default=None)
_process_entry: ScopeEntry | None = None


def cover_the_process(settings: OptionsWithRole, report: ScopeReport) -> ScopeEntry:
    """Open a scope that reaches every thread. It nests inside any other such scope that is open.

    The caller must hold `on_construct.watch` for as long as the scope is open.
    """
    global _process_entry
    # In an empty context, the caller's own `with` blocks do not become the entry's parents.
    empty_context = contextvars.Context()
    _process_entry = empty_context.run(ScopeEntry, settings, report, ScopeEpochs())
    _process_entry.covers_the_process = True
    return _process_entry


def leave_all() -> None:
    """Be outside every scope from now on. This is only for a fork that is to be thrown away."""
    global _process_entry
    _process_entry = None
    innermost.set(None)


def open_entries() -> Iterator[ScopeEntry]:
    """Yield the open entries, innermost first.

    Entries that no longer apply are skipped. There can be such entries because a task can outlive
    the scope whose context it copied, and because a forked worker inherits its parent's context.
    """
    entry = innermost.get()
    while entry is not None and not entry.applies:
        entry = entry.parent
    # If the entry covers the whole process, a later such entry may have replaced it.
    if entry is None or entry.covers_the_process:
        entry = _process_entry
    while entry is not None:
        if entry.applies:
            yield entry
        entry = entry.parent
