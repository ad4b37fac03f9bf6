"""The contract of a remembered call, and the handler that keeps one call's results."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from shim import interrupts
from shim.budget import Budget
from shim.caching import files, store, values
from shim.caching.files import Identity
from shim.caching.store import Entry, Store
from shim.patches import stdlib_warnings

_AUDIT_SHARE = 0.015
# A call is dropped once its uses that gained nothing outnumber the others by this many.
PATIENCE = 32
# A first key may take longer than this, since it reads such as a vocabulary.
_MOST_KEY_SECONDS = 5e-4
_PLAIN = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device, range)
# An argument that is larger than this is not a mere selection of rows.
_MAX_INDEX_ITEMS = 4096
UNREADABLE = object()  # This stands for the value of an entry that cannot be decoded.


class Key(NamedTuple):
    """All that decides a call's result, but for the library's release."""

    arguments: object  # These are plain values.
    files: Sequence[Identity] = ()


def _as_it_is(result: Any, /, *args: Any, **kwargs: Any) -> Any:
    return result


@dataclasses.dataclass(frozen=True)
class Reader:
    """A library's function whose results are worth keeping.

    Each function below is also given the arguments of the call.
    """

    kind: str  # The report groups the calls by this.
    module: str
    path: str  # This is the function's name in its module.
    key: Callable[..., Key | None]  # It returns None, or raises, unless it knows the arguments.
    # These turn the result into a value that `values.encode` takes, and back.
    to_value: Callable[..., Any] = _as_it_is
    from_value: Callable[..., Any] = _as_it_is
    is_copied: bool = True  # If not, `from_value` copies the arrays itself.
    reads_files: bool = True
    # The call is looked for once this module has been imported, if not its own.
    requires: str | None = None
    # These other packages also decide the result.
    packages: tuple[str, ...] = ()
    # This makes the handler, if the call needs more than a `Memo`.
    handler_class: "type[Memo] | None" = None

    @property
    def name(self) -> str:
        return f"{self.module}.{self.path}"


def plain(value: Any) -> object:
    """Return plain values that identify an argument. Raise if its text might not."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, enum.Enum | np.dtype):
        return repr(value)
    if isinstance(value, np.generic) or (kind is np.ndarray and value.size < _MAX_INDEX_ITEMS):
        if value.dtype.hasobject:
            raise TypeError("an array of objects has no fixed bytes")
        return kind.__name__, value.dtype.str, value.shape, value.tobytes()
    if kind is type and (value in (bool, int, float, complex) or issubclass(value, np.generic)):
        return value.__module__, value.__name__
    if kind in (list, tuple):
        return kind.__name__, list(map(plain, value))
    if kind is dict:
        return "dict", [(plain(name), plain(item)) for name, item in value.items()]
    if kind is slice:
        return "slice", plain((value.start, value.stop, value.step))
    raise TypeError(f"a {kind.__name__} cannot be part of a key")


def digest(data: Any) -> str:
    """Return what identifies the bytes of a file that is in memory."""
    return hashlib.sha256(data).hexdigest()


def key_of_path(path: Any, /, *args: Any, **kwargs: Any) -> Key | None:
    """Return the key of a call that reads the one file that its first argument names."""
    if not files.is_path(path):
        return None
    identity = files.identify(path)
    return Key(plain((args, kwargs)), [identity]) if identity.size > 0 else None


@functools.cache
def _release_of(package: str) -> str:
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is not None:
        return str(version)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


class Memo:
    """Keeps the results of one call, for one loader in one process.

    An audit is a hit that is treated as a miss: the caller gets the library's own result, and that
    is compared with the entry. Each epoch's first hit is audited, and later ones within a budget.
    """

    def __init__(self, reader: Reader, entries: Store) -> None:
        self.reader = reader
        self._store = entries
        packages = (reader.module.partition(".")[0], *reader.packages)
        self._prefix = reader.name, [_release_of(package) for package in packages]
        self._audits = Budget(_AUDIT_SHARE)
        # Each use that gained nothing adds one, and each other takes one off.
        self._wasted_uses = 0
        # Each hit needs a key. This is the least time that one has taken.
        self._key_seconds = _MOST_KEY_SECONDS
        self.is_seen = False
        self.is_paused = False

    @property
    def is_dropped(self) -> bool:
        return self._wasted_uses >= PATIENCE

    def start_epoch(self) -> None:
        self._audits.seconds_left = 0.0

    def handle(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        started = perf_counter()
        key = self._key_for(args, kwargs)
        if key is None:
            return original(*args, **kwargs)
        name = self._name_of(key)
        self._key_seconds = min(self._key_seconds, perf_counter() - started)
        entry = self._store.get(name)
        if entry is not None and not self._is_audit_due:
            value = self._decoded(entry)
            if value is not UNREADABLE:
                result = self.reader.from_value(value, *args, **kwargs)
                self._count_hit(entry, perf_counter() - started)
                return result
        made = self._make(functools.partial(original, *args, **kwargs))
        # The file may have been written to while it was being read.
        if not made.has_warned and all(each.is_current for each in key.files):
            to_value = functools.partial(self.reader.to_value, made.result, *args, **kwargs)
            self._keep_or_audit(name, entry, made.seconds, to_value)
        return made.result

    def _key_for(self, args: Any, kwargs: Any) -> Key | None:
        """Return the call's key, or None if it must simply run. Its files are noted either way."""
        is_idle = self.is_dropped or self.is_paused or self._store.is_off
        if is_idle and not (self.reader.reads_files and files.is_noting()):
            return None
        try:
            key = self.reader.key(*args, **kwargs)
        except Exception:
            interrupts.pass_on()
            key = None
        if key is None and self.reader.reads_files and files.is_noting():
            for path in filter(files.is_path, (*args, *kwargs.values())):
                files.identify(path)
        if key is None or is_idle:
            return None
        self.is_seen = True
        return key if all(each.is_settled for each in key.files) else None

    def _name_of(self, key: Key) -> bytes:
        return store.key_of(self._prefix, key.arguments, [each[:4] for each in key.files])

    @property
    def _is_audit_due(self) -> bool:
        return self._audits.seconds_left <= 0

    def _decoded(self, entry: Entry) -> Any:
        try:
            return values.decode(entry.value, self.reader.is_copied)
        except Exception:
            interrupts.pass_on()
            return UNREADABLE

    def _make(self, call: Callable[[], Any]) -> "_Made":
        started = perf_counter()
        result, has_warned = stdlib_warnings.call_and_see(call)
        return _Made(result, perf_counter() - started, has_warned)

    def _count_hit(self, entry: Entry, seconds: float) -> None:
        self._store.count_hit(self.reader.kind, entry, seconds)
        self._audits.seconds_left -= seconds
        self._count_use(has_gained=seconds < entry.seconds)

    def _count_use(self, has_gained: bool) -> None:
        if not self.is_dropped:
            self._wasted_uses = max(self._wasted_uses + (-1 if has_gained else 1), 0)

    def _keep_or_audit(
        self, name: bytes, entry: Entry | None, seconds: float, to_value: Callable[[], Any]
    ) -> None:
        """Store a result that the library has made, or compare it with the `entry` that it has."""
        kind = self.reader.kind
        try:
            parts = values.encode(to_value())
        except Exception:
            interrupts.pass_on()
            self._count_use(has_gained=False)
            return
        if entry is None:
            is_worth_keeping = store.is_worth_keeping(
                seconds - self._key_seconds, store.size_of(parts)
            )
            self._count_use(is_worth_keeping)
            if is_worth_keeping:
                self._store.use[kind].misses += 1
                self._store.put(kind, name, seconds, parts)
        elif b"".join(parts) == entry.value:
            self._audits.charge(seconds)
            self._store.count_hit(kind, entry, entry.seconds)
        else:
            self._store.put(kind, name, seconds, parts)  # Other programs may share the entry.
            self._store.turn_off(f"a result of {self.reader.name}")


class _Made(NamedTuple):
    """What came of calling the library's own function."""

    result: Any
    seconds: float
    has_warned: bool  # Such a result is not kept, so that the warning comes again.
