"""`Options`, and the checks that each field must pass.
Options files and the names of backends are here too.
"""

import dataclasses
import difflib
import enum
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from shim.errors import OptionsError, OptionsTypeError
from shim.options import files
from shim.options.backend_names import Named, canonical_name
from shim.pickling import stored_as

# A message quotes the bad value, which may be most of a file. Its cause and cure are at its ends.
_MESSAGE_ENDS = 250


class _Choice(enum.StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Any:
        return cls.__members__.get(value.upper()) if isinstance(value, str) else None


@stored_as("LastBatch")
class LastBatch(_Choice):
    """What happens to an epoch's short last batch."""

    KEEP = "keep"
    DROP = "drop"
    PAD = "pad"


@stored_as("OnError")
class OnError(_Choice):
    """What happens when a sample raises."""

    RAISE = "raise"
    SKIP = "skip"


@stored_as("DataLoaderMode")
class DataLoaderMode(_Choice):
    """Where batches are made."""

    SYNC = "sync"
    ASYNC = "async"
    ASYNC_REBATCHED = "async_rebatched"


@stored_as("Options")
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Options:
    """How a loader behaves. Give the fields as keywords; docs/options.md describes each.

    An `Options` remembers which fields were given. Only those override an outer scope's.
    """

    # `dataclasses.replace` passes the caller's changes, then this, then all the other fields.
    _replaces: dataclasses.InitVar[object] = dataclasses.field(
        default=property(lambda self: self), kw_only=True
    )
    backend: str | Named | None = None
    device: torch.device | int | None = None
    seed: int | None = None
    last_batch: LastBatch | None = None
    mask_key: str | None = "valid_rows"
    mode: DataLoaderMode = DataLoaderMode.SYNC
    rebatched_worker_size: int | None = None
    num_workers: int | Literal["auto"] | None = None
    device_iterations: int = 1
    replication_factor: int = 1
    gradient_accumulation: int = 1
    partition: bool = False
    process_id: int | None = None
    num_processes: int | None = None
    prefetch: int = 2
    max_buffer_bytes: int | None = None
    device_transform: Callable[[Any], Any] | None = None
    max_restarts: int = 3
    on_error: OnError = OnError.RAISE
    max_skipped: int = 100
    vendor: Any = None
    strict: bool = False
    fast_paths: bool = True
    cache: bool | int = False
    threads: int = 1
    persistent_workers: bool | None = None

    def __init__(self, /, **fields: Any) -> None:
        if isinstance(original := fields.get("_replaces"), Options):
            changes = itertools.takewhile(lambda item: item[0] != "_replaces", fields.items())
            vars(self).update(vars(original))
            fields = dict(changes)
        # Defaults stay on the class, so the instance's dict is the set of given fields.
        vars(self).update(_checked(fields))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Options":
        """Build options from a mapping. An unknown key or a bad value is an error."""
        if not isinstance(values, Mapping):
            raise OptionsTypeError(f"Options are a table of names and values, not {values!r}.")
        return cls(**files.without_format({str(name): v for name, v in values.items()}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Options":
        """Read options from a TOML or JSON file."""
        try:
            return cls.from_dict(files.read(Path(path)))
        except RecursionError:
            raise OptionsError(f"{path}: The file is nested too deeply for options.") from None
        except ValueError as error:  # Python's own is for a number with thousands of digits.
            kind, text = (
                type(error) if isinstance(error, OptionsError) else OptionsError,
                str(error),
            )
            if len(text) > 2 * _MESSAGE_ENDS:
                text = f"{text[:_MESSAGE_ENDS]} ... {text[-_MESSAGE_ENDS:]}"
            raise kind(f"{path}: {text}") from None

    def replace(self, /, **fields: Any) -> "Options":
        """Return a copy with these fields changed."""
        return layered(self, Options(**fields))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (dict(vars(self)),)

    def __repr__(self) -> str:
        shown = {k: str(v) if isinstance(v, enum.StrEnum) else v for k, v in vars(self).items()}
        return f"Options({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


@stored_as("_options")
def _restore(fields: dict[str, Any]) -> Options:
    return Options(**fields)


def layered(*layers: Options) -> Options:
    """Merge options. A field given in a later layer beats the same field in an earlier one."""
    merged = Options()
    for layer in layers:
        vars(merged).update(vars(layer))
    return merged


def from_arguments(options: object, fields: dict[str, Any]) -> Options:
    """Join the two ways in which a public function takes options."""
    if options is None:
        return Options(**fields)
    if not isinstance(options, Options):
        raise OptionsTypeError(
            f"options={options!r} is a {type(options).__name__}, not a shim.Options. "
            "Pass shim.Options(...), or its fields as keywords."
        )
    return options.replace(**fields)


def batch_factor(options: Options) -> int:
    """How many of the caller's batches form one delivered batch."""
    return options.device_iterations * options.replication_factor * options.gradient_accumulation


@stored_as("_OptionsWithRole")
class OptionsWithRole(NamedTuple):
    """Options together with the role of the code that builds the loader."""

    options: Options
    for_training: bool | None = None

    def merged_with(self, inner: "OptionsWithRole") -> "OptionsWithRole":
        """Return what applies once `inner` has overridden the parts that it sets."""
        role = self.for_training if inner.for_training is None else inner.for_training
        return OptionsWithRole(layered(self.options, inner.options), role)

    @property
    def forces_drop(self) -> bool:
        return bool(self.for_training) and self.options.last_batch is None

    def resolved(self) -> Options:
        """Return the options with the role's default filled in."""
        return self.options.replace(last_batch="drop") if self.forces_drop else self.options


def integer(name: str, value: object, least: int | None = None) -> int:
    """Return `value` as a plain int, or raise an error that calls it `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise OptionsTypeError(f"{name}={value!r} is a {type(value).__name__}. Use an int.")
    if least is not None and int(value) < least:
        raise OptionsError(f"{name}={value!r} is too small. Use {least} or more.")
    return int(value)


def flag(name: str, value: object) -> bool:
    """Return `value` if it is a bool, or raise an error that calls it `name`."""
    if not isinstance(value, bool):
        raise OptionsTypeError(f"{name}={value!r} is not a bool. Use True or False.")
    return value


def _one_of(noun: str, choices: Iterable[str]) -> Callable[[str, object], str]:
    by_name = {str(choice): choice for choice in choices}
    *first, last = map(repr, by_name)

    def check(name: str, value: object) -> str:
        if isinstance(value, str) and value.lower() in by_name:
            return by_name[value.lower()]
        raise OptionsError(f"{name}={value!r} is not {noun}. Use {', '.join(first)} or {last}.")

    return check


def check_device(name: str, value: object) -> torch.device | int:
    if not isinstance(value, str | torch.device):
        return integer(name, value, least=0)
    try:
        return torch.device(str(value).lower().replace("gpu", "cuda"))
    except RuntimeError:
        raise OptionsError(
            f"{name}={value!r} is not a device. Use an index, or a name such as 'cuda:1'."
        ) from None


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise OptionsTypeError(f"{name}={value!r} is not a string. Use a string or None.")
    return value


def _function(name: str, value: object) -> object:
    if not callable(value):
        raise OptionsTypeError(f"{name}={value!r} cannot be called. Use a function or None.")
    return value


def _workers(name: str, value: object) -> int | str:
    if not isinstance(value, str):
        return integer(name, value, least=0)
    if value.lower() != "auto":
        raise OptionsError(f"{name}={value!r} is not a number of workers. Use an int, or 'auto'.")
    return "auto"


def _cache(name: str, value: object) -> bool | int:
    fix = "Use True for a safe share of the memory, a number of bytes as an int, or False."
    if not isinstance(value, numbers.Integral):
        raise OptionsTypeError(f"{name}={value!r} is a {type(value).__name__}. {fix}")
    if isinstance(value, bool) or value == 0:
        return bool(value)
    if int(value) <= 1:  # Whoever writes 1 means True, which also compares equal to it.
        raise OptionsError(f"{name}={value!r} is too few bytes to hold anything. {fix}")
    return int(value)


_positive = functools.partial(integer, least=1)
_not_negative = functools.partial(integer, least=0)
_CHECKS: dict[str, Callable[[str, object], object]] = {
    "backend": lambda name, value: value if isinstance(value, Named) else canonical_name(value),
    "device": check_device,
    "seed": integer,
    "last_batch": _one_of("a policy", LastBatch),
    "drop_last": flag,
    "mask_key": _text,
    "mode": _one_of("a mode", DataLoaderMode),
    "rebatched_worker_size": _positive,
    "num_workers": _workers,
    "device_iterations": _positive,
    "replication_factor": _positive,
    "gradient_accumulation": _positive,
    "partition": flag,
    "process_id": _not_negative,
    "num_processes": _positive,
    "prefetch": _not_negative,
    "max_buffer_bytes": _positive,
    "device_transform": _function,
    "max_restarts": _not_negative,
    "on_error": _one_of("a way to handle errors", OnError),
    "max_skipped": _not_negative,
    "vendor": lambda name, value: value,
    "strict": flag,
    "fast_paths": flag,
    "cache": _cache,
    "threads": _positive,
    "persistent_workers": flag,
}


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, value in fields.items():
        if name not in _CHECKS:
            close = difflib.get_close_matches(name, _CHECKS, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use any of {', '.join(_CHECKS)}."
            raise OptionsTypeError(f"{name!r} is not an option. {hint}")
        takes_none = name == "mask_key" or getattr(Options, name, None) is None
        checked[name] = None if value is None and takes_none else _CHECKS[name](name, value)
    if (drop := checked.pop("drop_last", None)) is not None:
        policy = LastBatch.DROP if drop else LastBatch.KEEP
        if checked.get("last_batch") not in (None, policy):
            raise OptionsError(
                f"drop_last={drop} contradicts last_batch='{checked['last_batch']}'. "
                "Pass only one of them."
            )
        checked["last_batch"] = policy
    rank, world = checked.get("process_id"), checked.get("num_processes")
    if rank is not None and world is not None and rank >= world:
        raise OptionsError(f"process_id={rank} is not one of {world} processes. They count from 0.")
    return checked
