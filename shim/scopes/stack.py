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
from shim.reporting.report import Entry, Record
from shim.sampling.series import Ledger
from shim.scopes import preparing


def is_disabled() -> bool:
    return os.environ.get("SHIM_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


class Frame:
    """One entry into a scope."""

    def __init__(
        self, settings: Settings, record: Record, ledger: Ledger | None, method: str | None = None
    ) -> None:
        """With no `ledger`, epochs are counted together with the enclosing scope's."""
        self.own = settings
        self.method = method  # The name of the decorated function, if it is one.
        self.cleanups: list[Callable[[Frame], None]] = []
        self.parent = parent = next(open_frames(), None)
        self.settings: Settings = settings if parent is None else parent.settings.under(settings)
        self.record = record
        self.ledger: Ledger = ledger or (Ledger() if parent is None else parent.ledger)
        self.is_open = True
        self.pid = os.getpid()

    def close(self) -> None:
        self.is_open = False
        while self.cleanups:
            self.cleanups.pop()(self)


@dataclasses.dataclass
class Request:
    """How a new loader is to be taken over. Integrations may change it."""

    frames: list[Frame]
    settings: Settings
    name: str
    records: list[Record]
    ledger: Ledger
    then: Callable[[Runtime], None] | None = None


# Each is called for every loader that is built in a scope.
integrations: list[Callable[[Request], None]] = []


innermost: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("shim", default=None)
_of_the_process: Frame | None = None


def cover_the_process(settings: Settings, record: Record) -> None:
    """Open a scope that reaches every thread, and never ends."""
    global _of_the_process
    watch.hold()
    _of_the_process = Frame(settings, record, None)


def open_frames() -> Iterator[Frame]:
    """Yield the open frames, innermost first.

    A task can outlive the scope whose context it copied, and a forked worker inherits one.
    """
    frame = innermost.get() or _of_the_process
    while frame is not None:
        if frame.is_open and frame.pid == os.getpid():
            yield frame
        frame = frame.parent


def refuse(loader: Any, reason: str, strict: bool, frames: list[Frame]) -> None:
    """Make it known that `loader` stays as it is."""
    entry = Entry(type(loader).__name__, construction_site(type(loader)), reason=reason)
    for frame in frames:
        frame.record.add(entry, loader, None)
    if strict:
        raise TakeoverError(f"{entry}. Pass strict=False to let it run unchanged.")
    warnings.warn(f"{entry}. It runs unchanged, without your options.", stacklevel=2)


def _built(loader: Any) -> None:
    frames = list(open_frames())
    if not frames:
        return
    records = [frame.record for frame in frames]
    request = Request(frames, frames[0].settings, type(loader).__name__, records, frames[0].ledger)
    is_new = not brings_its_seed(loader)
    try:
        for integration in integrations:
            integration(request)
        prepared, source, share = building = accelerate.building()
        # A rebuild of one of ours keeps its own settings, whatever scope it happens in.
        if is_ours(source):
            runtime = take_over(loader, runtime_of(source).settings)
            runtime.succeed(runtime_of(source))
        elif subclass.is_variant(type(loader)):
            runtime = take_over(loader, Settings(Options()))
        else:
            runtime = take_over(loader, request.settings)
    except TakeoverError as error:
        refuse(loader, str(error), request.settings.options.strict, frames)
        return
    if prepared is not None:
        link(loader, prepared, share)
        preparing.warn_of_losses(building)
    elif source is None:
        runtime.had_generator = preparing.has_callers_generator(loader)
    if request.then is not None:
        request.then(runtime)
    origin = runtime_of(source) if is_ours(source) else None
    place = lineage.join(loader, runtime, request.ledger, request.name, origin, is_new)
    for record in request.records:
        record.add(Entry(request.name, runtime.site, runtime.stats), loader, place, runtime.options)


def _bypassed(loader: Any) -> None:
    if frames := list(open_frames()):
        reason = "its constructor does not call DataLoader.__init__"
        refuse(loader, reason, frames[0].settings.options.strict, frames)


watch = torch_data.ConstructionWatch(_built, _bypassed)
