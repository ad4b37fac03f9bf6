"""Which scopes are open in this thread or task, and what happens to a loader built there."""

import contextvars
import os
import warnings
from collections.abc import Iterator
from typing import Any

from shim import variants
from shim.errors import TakeoverError
from shim.loader import take_over
from shim.options import Options, Settings
from shim.patches import torch_data
from shim.report import Entry, Record
from shim.sampling import samplers
from shim.sampling.epochs import Ledger
from shim.sites import construction_site


def is_disabled() -> bool:
    return os.environ.get("SHIM_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


class Frame:
    """One entry into a scope."""

    def __init__(self, settings: Settings, record: Record, ledger: Ledger | None) -> None:
        """With no `ledger`, epochs are counted together with the enclosing scope's."""
        self.parent = parent = next(open_frames(), None)
        self.settings: Settings = settings if parent is None else parent.settings.under(settings)
        self.record = record
        self.ledger: Ledger = ledger or (Ledger() if parent is None else parent.ledger)
        self.is_open = True
        self.pid = os.getpid()


innermost: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("shim", default=None)


def open_frames() -> Iterator[Frame]:
    """Yield the open frames, innermost first.

    A task can outlive the scope whose context it copied, and a forked worker inherits one.
    """
    frame = innermost.get()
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
    settings, name = frames[0].settings, type(loader).__name__
    try:
        # A rebuild of one of ours keeps its own settings, whatever scope it happens in.
        is_rebuild = variants.is_variant(type(loader))
        runtime = take_over(loader, Settings(Options()) if is_rebuild else settings)
    except TakeoverError as error:
        refuse(loader, str(error), settings.options.strict, frames)
        return
    # One helper often builds both the training and the evaluation loader.
    place = (runtime.site, samplers.is_sequential(torch_data.index_sampler(loader)))
    ledger = frames[0].ledger
    runtime.clock.join(ledger, ledger.keys(place, loader.dataset))
    for frame in frames:
        frame.record.add(Entry(name, runtime.site, runtime.stats), loader, place)


def _bypassed(loader: Any) -> None:
    if frames := list(open_frames()):
        reason = "its constructor does not call DataLoader.__init__"
        refuse(loader, reason, frames[0].settings.options.strict, frames)


watch = torch_data.ConstructionWatch(_built, _bypassed)
