"""The check that each option's value must pass on its own. It returns the normalized value."""

import functools
import numbers
import os
from collections.abc import Callable, Iterable

import torch

from shim.errors import OptionsError, OptionsTypeError
from shim.options.backend_names import Named, canonical_name
from shim.options.choices import DataLoaderMode, LastBatch, OnError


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
    """Return a check that accepts any of `choices`. Its error says that a value is not `noun`."""
    by_name = {str(choice): choice for choice in choices}
    *first, last = map(repr, by_name)

    def check(name: str, value: object) -> str:
        if isinstance(value, str) and value.lower() in by_name:
            return by_name[value.lower()]
        raise OptionsError(f"{name}={value!r} is not {noun}. Use {', '.join(first)} or {last}.")

    return check


def check_device(name: str, value: object) -> torch.device | int:
    """Return `value` as a device or a device's index, or raise an error that calls it `name`."""
    if not isinstance(value, str | torch.device):
        return integer(name, value, least=0)
    try:
        return torch.device(str(value).lower().replace("gpu", "cuda"))
    except RuntimeError:
        raise OptionsError(
            f"{name}={value!r} is not a device. Use an index, or a name such as 'cuda:1'."
        ) from None


def _check_backend(name: str, value: object) -> Named | str:
    if isinstance(value, Named):
        return value
    return canonical_name(value)


def _check_string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise OptionsTypeError(f"{name}={value!r} is not a string. Use a string or None.")
    return value


def _check_callable(name: str, value: object) -> object:
    if not callable(value):
        raise OptionsTypeError(f"{name}={value!r} cannot be called. Use a function or None.")
    return value


def _check_num_workers(name: str, value: object) -> int | str:
    if not isinstance(value, str):
        return integer(name, value, least=0)
    if value.lower() != "auto":
        raise OptionsError(f"{name}={value!r} is not a number of workers. Use an int, or 'auto'.")
    return "auto"


def _check_cache(name: str, value: object) -> bool | int:
    fix = "Use True for a safe share of the memory, a number of bytes as an int, or False."
    if not isinstance(value, numbers.Integral):
        raise OptionsTypeError(f"{name}={value!r} is a {type(value).__name__}. {fix}")
    if isinstance(value, bool) or value == 0:
        return bool(value)
    # A size of 1 is refused: whoever writes it means True, and True also compares equal to 1.
    if int(value) <= 1:
        raise OptionsError(f"{name}={value!r} is too few bytes to hold anything. {fix}")
    return int(value)


def _check_folder(name: str, value: object) -> str:
    """The path is made absolute, since the program may change its directory later."""
    if not isinstance(value, str | os.PathLike):
        raise OptionsTypeError(f"{name}={value!r} is a {type(value).__name__}. Use a path or None.")
    path = os.fsdecode(value)
    if not path.strip() or "\0" in path or "://" in path:
        raise OptionsError(
            f"{name}={value!r} is not a folder's path. Use a mounted folder, or None."
        )
    return os.path.abspath(os.path.expanduser(path))


_positive = functools.partial(integer, least=1)
_not_negative = functools.partial(integer, least=0)
CHECKS: dict[str, Callable[[str, object], object]] = {
    "backend": _check_backend,
    "device": check_device,
    "seed": integer,
    "last_batch": _one_of("a policy", LastBatch),
    "drop_last": flag,
    "mask_key": _check_string,
    "mode": _one_of("a mode", DataLoaderMode),
    "rebatched_worker_size": _positive,
    "num_workers": _check_num_workers,
    "device_iterations": _positive,
    "replication_factor": _positive,
    "gradient_accumulation": _positive,
    "partition": flag,
    "process_id": _not_negative,
    "num_processes": _positive,
    "prefetch": _not_negative,
    "max_buffer_bytes": _positive,
    "device_transform": _check_callable,
    "max_restarts": _not_negative,
    "on_error": _one_of("a way to handle errors", OnError),
    "max_skipped": _not_negative,
    "vendor": lambda name, value: value,
    "strict": flag,
    "fast_paths": flag,
    "cache": _check_cache,
    "cache_dir": _check_folder,
    "threads": _positive,
    "persistent_workers": flag,
}
