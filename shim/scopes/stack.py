"""Which scopes are open in this thread or task, and what happens to a loader built there."""

import contextvars
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from shim.errors import TakeoverError
from shim.loader import lineage, subclass
from shim.loader.call_site import construction_site
from shim.loader.dataloader import brings_its_seed, is_ours, link, runtime_of, take_over
from shim.loader.runtime import Runtime
from shim.options import Options, Settings
from shim.patches import accelerate, torch_data
from shim.reporting.report import LoaderReport, ScopeReport
from shim.sampling.series import ScopeEpochs
from shim.scopes import preparing


def is_disabled() -> bool:
    return os.environ.get("SHIM_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


class ScopeEntry:
    """One entry into a scope."""

    def __init__(
        self,
        settings: Settings,
        record: ScopeReport,
        scope_epochs: ScopeEpochs | None,
        method: str | None = None,
    ) -> None:
        """With no `scope_epochs`, epochs are counted together with the enclosing scope's."""
        self.own = settings
        self.method = method  # The name of the decorated function, if it is one.
        self.cleanups: list[Callable[[ScopeEntry], None]] = []
        self.parent = parent = next(open_entries(), None)
        self.settings: Settings = (
            settings if parent is None else parent.settings.merged_with(settings)
        )
        self.record = record
        self.scope_epochs: ScopeEpochs = scope_epochs or (
            ScopeEpochs() if parent is None else parent.scope_epochs
        )
        self.is_open = True
        self.pid = os.getpid()

    def close(self) -> None:
        self.is_open = False
        while self.cleanups:
            self.cleanups.pop()(self)


@dataclasses.dataclass
class TakeoverRequest:
    """How a new loader is to be taken over. Integrations may change it."""

    entries: list[ScopeEntry]
    settings: Settings
    name: str
    records: list[ScopeReport]
    scope_epochs: ScopeEpochs
    then: Callable[[Runtime], None] | None = None


# Each is called for every loader that is built in a scope.
integrations: list[Callable[[TakeoverRequest], None]] = []


innermost: contextvars.ContextVar[ScopeEntry | None] = contextvars.ContextVar("shim", default=None)
_of_the_process: ScopeEntry | None = None


def cover_the_process(settings: Settings, record: ScopeReport) -> None:
    """Open a scope that reaches every thread, and never ends."""
    global _of_the_process
    watch.hold()
    _of_the_process = ScopeEntry(settings, record, None)


def open_entries() -> Iterator[ScopeEntry]:
    """Yield the open entries, innermost first.

    A task can outlive the scope whose context it copied, and a forked worker inherits one.
    """
    entry = innermost.get() or _of_the_process
    while entry is not None:
        if entry.is_open and entry.pid == os.getpid():
            yield entry
        entry = entry.parent


def refuse(loader: Any, reason: str, strict: bool, entries: list[ScopeEntry]) -> None:
    """Make it known that `loader` stays as it is."""
    report = LoaderReport(type(loader).__name__, construction_site(type(loader)), reason=reason)
    for entry in entries:
        entry.record.add(report, loader, None)
    if strict:
        raise TakeoverError(f"{report}. Pass strict=False to let it run unchanged.")
    warnings.warn(f"{report}. It runs unchanged, without your options.", stacklevel=2)


def _built(loader: Any) -> None:
    entries = list(open_entries())
    if not entries:
        return
    records = [entry.record for entry in entries]
    request = TakeoverRequest(
        entries, entries[0].settings, type(loader).__name__, records, entries[0].scope_epochs
    )
    is_new = not brings_its_seed(loader)
    try:
        for integration in integrations:
            integration(request)
        prepared, source, shard = building = accelerate.building()
        # A rebuild of one of ours keeps its own settings, whatever scope it happens in.
        if is_ours(source):
            runtime = take_over(loader, runtime_of(source).settings)
            runtime.inherit_from(runtime_of(source))
        elif subclass.is_generated(type(loader)):
            runtime = take_over(loader, Settings(Options()))
        else:
            runtime = take_over(loader, request.settings)
    except TakeoverError as error:
        refuse(loader, str(error), request.settings.options.strict, entries)
        return
    if prepared is not None:
        link(loader, prepared, shard)
        preparing.warn_of_losses(building)
    elif source is None:
        runtime.had_generator = preparing.has_callers_generator(loader)
    if request.then is not None:
        request.then(runtime)
    origin = runtime_of(source) if is_ours(source) else None
    place = lineage.join(loader, runtime, request.scope_epochs, request.name, origin, is_new)
    for record in request.records:
        record.add(
            LoaderReport(request.name, runtime.site, runtime.stats), loader, place, runtime.options
        )


def _bypassed(loader: Any) -> None:
    if entries := list(open_entries()):
        reason = "its constructor does not call DataLoader.__init__"
        refuse(loader, reason, entries[0].settings.options.strict, entries)


watch = torch_data.ConstructionWatch(_built, _bypassed)
