"""What happens to a loader that is built in a scope."""

import dataclasses
import functools
import logging
import warnings
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from shim.errors import TakeoverError
from shim.loader import framework, lineage, subclass
from shim.loader.call_site import construction_site
from shim.loader.dataloader import brings_its_seed, is_ours, runtime_of, take_over
from shim.loader.runtime import Runtime
from shim.options import Options, OptionsWithRole
from shim.patches import torch_data
from shim.reporting.report import LoaderReport, ScopeReport
from shim.sampling.series import ScopeEpochs
from shim.scopes.stack import ScopeEntry, open_entries
from shim.stats import Stats

logger = logging.getLogger("shim")


@dataclasses.dataclass
class TakeoverRequest:
    """How a new loader is to be taken over. Integrations may change it."""

    loader: DataLoader[Any]
    entries: list[ScopeEntry]
    settings: OptionsWithRole
    name: str
    reports: list[ScopeReport]
    scope_epochs: ScopeEpochs
    source: object = None  # The loader of which this is a framework's copy.
    then: list[Callable[[Runtime, LoaderReport], None]] = dataclasses.field(default_factory=list)


class ScopedFramework(framework.Framework):
    """A framework that has a say in how a scope takes over a new loader."""

    def on_construct(self, request: TakeoverRequest) -> None:
        """It may change the request, or raise `TakeoverError` to leave the loader alone."""


# The keys of both are loaders. The second has the reports that name one from outside a scope.
_refused = WeakIdKeyDictionary()
_from_outside = WeakIdKeyDictionary()


def refuse(loader: object, reason: str, strict: bool, entries: list[ScopeEntry]) -> None:
    """Make it known that `loader` stays as it is."""
    report = _report(loader, reason, entries)
    _refused[loader] = None
    if strict:
        raise TakeoverError(f"{report}. Pass strict=False to let it run unchanged.")
    warnings.warn(f"{report}. It runs unchanged, without your options.", stacklevel=2)


def _report(loader: object, reason: str, entries: list[ScopeEntry]) -> LoaderReport:
    report = LoaderReport(type(loader).__name__, construction_site(type(loader)), reason=reason)
    logger.debug("%s.", report)
    for entry in entries:
        entry.report.add(report, loader, None)
    watch.time_waits(loader, functools.partial(_note_wait, report.waits))
    return report


def _note_wait(stats: Stats, waited: float, passed: float, has_batch: bool) -> None:
    stats.batches += has_batch
    stats.wait_seconds += waited
    stats.profile.loop_seconds += passed


def _built(loader: DataLoader[Any]) -> None:
    if not (entries := list(open_entries())):
        return
    reports = [entry.report for entry in entries]
    name = type(loader).__name__
    entry = entries[0]
    request = TakeoverRequest(loader, entries, entry.settings, name, reports, entry.scope_epochs)
    is_new = not brings_its_seed(loader)
    try:
        for each in framework.REGISTERED:
            if isinstance(each, ScopedFramework):
                each.on_construct(request)
        source = runtime_of(request.source) if is_ours(request.source) else None
        # A rebuild of one of ours keeps its own settings, whatever scope it happens in.
        own = (
            OptionsWithRole(Options()) if subclass.is_generated(type(loader)) else request.settings
        )
        runtime = take_over(loader, source.settings if source else own)
    except TakeoverError as error:
        refuse(loader, str(error), request.settings.options.strict, entries)
        return
    if source is not None:
        runtime.inherit_from(source)
    report = LoaderReport(request.name, runtime.site, runtime.stats)
    logger.debug("Took over the %s at %s, with %r.", report.name, report.site, runtime.options)
    for callback in request.then:
        callback(runtime, report)
    key = lineage.join(loader, runtime, request.scope_epochs, request.name, source, is_new)
    for scope_report in request.reports:
        scope_report.add(report, loader, key, runtime.options)


def _bypassed(loader: object) -> None:
    if entries := list(open_entries()):
        reason = "its constructor does not call DataLoader.__init__"
        refuse(loader, reason, entries[0].settings.options.strict, entries)


def _read(loader: object) -> None:
    """Report a loader that is read in a scope which did not see it built."""
    entries = list(open_entries())
    if not entries or is_ours(loader):
        return
    for each in framework.REGISTERED:
        each.before_loop(cast(DataLoader[Any], loader))
    if loader in _refused:
        return
    is_first = loader not in _from_outside
    named_in = _from_outside.setdefault(loader, weakref.WeakSet())  # type: ignore[no-untyped-call]
    unaware = [entry for entry in entries if entry.report not in named_in]
    if not unaware:
        return
    named_in.update(entry.report for entry in unaware)
    report = _report(loader, "it is read here, but was built outside the scope", unaware)
    # Under default options its batches are the same, so the report is enough.
    if is_first and entries[0].settings.resolved() != Options():
        warnings.warn(
            f"{report}. It runs without your options. Build it in the scope, or pass it to "
            "shim.adopt.",
            stacklevel=2,
        )


watch = torch_data.ConstructionWatch(_built, _bypassed, _read)
