"""`Options`, and how several sets of them combine.

This package also checks each value, reads options files, and knows the names of the backends.
"""

import dataclasses
import difflib
import enum
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from shim.errors import OptionsError, OptionsTypeError
from shim.options import files
from shim.options.backend_names import Named
from shim.options.checks import CHECKS
from shim.options.checks import check_device as check_device
from shim.options.checks import flag as flag
from shim.options.checks import integer as integer
from shim.options.choices import DataLoaderMode as DataLoaderMode
from shim.options.choices import LastBatch as LastBatch
from shim.options.choices import OnError as OnError
from shim.pickling import stored_as

# An error message quotes the bad value, which may be most of a file. A long message is cut down to
# this many characters at each end, because the ends give the cause and the fix.
_MESSAGE_END_LENGTH = 250


@stored_as("Options")
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Options:
    """How a loader behaves. The fields are given as keywords, and are checked at once.

    An `Options` is frozen. It remembers which fields were given, and only those override the
    options of an enclosing scope. Names of choices may have any letter case. docs/options.md has
    the details.

    Args:
        backend: The name of a backend, or a `Backend`. None uses the default device.
        device: An index, a name or a `torch.device`. None uses the device that is current when a
            loop starts.
        seed: Any int. It makes the batches reproducible.
        last_batch: What to do with a short last batch: "keep", "drop" or "pad". None follows the
            loader's `drop_last`.
        drop_last: Another way to set `last_batch`. True means "drop", and False means "keep".
        mask_key: The key under which "pad" puts its mask in a mapping. None adds no mask.
        mode: "sync", "async" or "async_rebatched". See `DataLoaderMode`.
        rebatched_worker_size: How many rows a worker reads from an iterable dataset at a time in
            the mode "async_rebatched".
        num_workers: Overrides the loader's number of workers. "auto" measures and chooses.
        device_iterations: A factor by which the loader's `batch_size` is multiplied.
        replication_factor: A second such factor.
        gradient_accumulation: A third such factor.
        partition: Whether to split the data between the processes of a distributed job.
        process_id: The rank of this process for `partition`, counted from 0.
        num_processes: The number of processes for `partition`.
        prefetch: How many batches from workers are copied to a GPU ahead of their use.
        max_buffer_bytes: The bound on the pool of batch memory. None allows a quarter of the
            available memory.
        device_transform: A function that is called on each batch once it is on the device. Its
            result is delivered.
        max_restarts: How many deaths of workers an epoch survives.
        on_error: "raise" passes on a sample's exception, and "skip" leaves the sample out.
        max_skipped: How many samples an epoch may skip before it raises.
        vendor: The vendor's own options, for XLA or the IPU.
        strict: Whether to raise, instead of warning, if a loader cannot be taken over.
        fast_paths: If False, the dataset, `collate_fn` and the libraries that they use are always
            called themselves.
        cache: True, or a number of bytes, keeps what was read, decoded or tokenized in memory that
            all workers share.
        cache_dir: A folder that keeps those results instead, for later runs too. It implies
            `cache=True`, and a number in `cache` then bounds the folder.
        threads: How many of a batch's samples each process loads at once.
        persistent_workers: Overrides the loader's setting, and also covers workers that an option
            adds.

    Raises:
        OptionsError: A field does not exist, or has a bad value.
    """

    # This pseudo-field lets `dataclasses.replace` keep track of which fields were given. That
    # function passes the caller's changes, then `_replaces`, whose value is the original object,
    # and then all the other fields.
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
    cache_dir: str | None = None
    threads: int = 1
    persistent_workers: bool | None = None

    def __init__(self, /, **fields: Any) -> None:
        original = fields.get("_replaces")
        if isinstance(original, Options):
            changes = itertools.takewhile(lambda item: item[0] != "_replaces", fields.items())
            vars(self).update(vars(original))
            fields = dict(changes)
        # Defaults stay on the class, so the instance's dict is the set of given fields.
        vars(self).update(_checked(fields))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Options":
        """Build options from a mapping. An unknown key or a bad value is an error.

        Args:
            values: The fields, by name. It may also have the key "format", whose value must be 1.
        """
        if not isinstance(values, Mapping):
            raise OptionsTypeError(f"Options are a table of names and values, not {values!r}.")
        fields = {str(name): value for name, value in values.items()}
        return cls(**files.without_format(fields))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Options":
        """Read options from a TOML or JSON file. An error in its contents names the file.

        Args:
            path: The file, of at most 1 MB. If its suffix is neither .toml nor .json, it is read
                as JSON if it starts with "{", and otherwise as TOML.
        """
        try:
            return cls.from_dict(files.read(Path(path)))
        except RecursionError:
            raise OptionsError(f"{path}: The file is nested too deeply for options.") from None
        except ValueError as error:
            # Python itself raises a plain ValueError for a number with thousands of digits.
            error_type = type(error) if isinstance(error, OptionsError) else OptionsError
            text = str(error)
            if len(text) > 2 * _MESSAGE_END_LENGTH:
                text = f"{text[:_MESSAGE_END_LENGTH]} ... {text[-_MESSAGE_END_LENGTH:]}"
            raise error_type(f"{path}: {text}") from None

    def replace(self, /, **fields: Any) -> "Options":
        """Return a copy of these options with some fields changed.

        Args:
            **fields: The new values, which are checked as in `Options(**fields)`.
        """
        return layered(self, Options(**fields))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (dict(vars(self)),)

    def __repr__(self) -> str:
        arguments = []
        for name, value in vars(self).items():
            shown = str(value) if isinstance(value, enum.StrEnum) else value
            arguments.append(f"{name}={shown!r}")
        return f"Options({', '.join(arguments)})"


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
    """Merge a public function's `options` argument with its keyword `fields`, which override it."""
    if options is None:
        return Options(**fields)
    if not isinstance(options, Options):
        raise OptionsTypeError(
            f"options={options!r} is a {type(options).__name__}, not a shim.Options. "
            "Pass shim.Options(...), or its fields as keywords."
        )
    return options.replace(**fields)


def cache_size(options: Options) -> bool | int:
    """Return the option `cache`, which `cache_dir` turns on unless it was turned off by name."""
    if "cache" not in vars(options) and options.cache_dir is not None:
        return True
    return options.cache


def batch_factor(options: Options) -> int:
    """Return how many batches of the caller's `batch_size` form one delivered batch."""
    return options.device_iterations * options.replication_factor * options.gradient_accumulation


@stored_as("_OptionsWithRole")
class OptionsWithRole(NamedTuple):
    """Options, together with whether the code that builds the loader does so for training."""

    options: Options
    for_training: bool | None = None

    def merged_with(self, inner: "OptionsWithRole") -> "OptionsWithRole":
        """Return what applies once `inner` has overridden the parts that it sets."""
        role = self.for_training if inner.for_training is None else inner.for_training
        return OptionsWithRole(layered(self.options, inner.options), role)

    @property
    def forces_drop(self) -> bool:
        """Whether a short last batch is dropped only because the loader is for training."""
        return bool(self.for_training) and self.options.last_batch is None

    def resolved(self) -> Options:
        """Return the options, with `last_batch` set to "drop" if the role calls for that."""
        if self.forces_drop:
            return self.options.replace(last_batch="drop")
        return self.options


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    """Check each field and how the fields fit together. Return their normalized values."""
    checked: dict[str, Any] = {}
    for name, value in fields.items():
        if name not in CHECKS:
            raise _unknown_option_error(name)
        accepts_none = name == "mask_key" or getattr(Options, name, None) is None
        if value is None and accepts_none:
            checked[name] = None
        else:
            check = CHECKS[name]
            checked[name] = check(name, value)

    drop = checked.pop("drop_last", None)
    if drop is not None:
        policy = LastBatch.DROP if drop else LastBatch.KEEP
        if checked.get("last_batch") not in (None, policy):
            raise OptionsError(
                f"drop_last={drop} contradicts last_batch='{checked['last_batch']}'. "
                "Pass only one of them."
            )
        checked["last_batch"] = policy

    rank = checked.get("process_id")
    world = checked.get("num_processes")
    if rank is not None and world is not None and rank >= world:
        raise OptionsError(f"process_id={rank} is not one of {world} processes. They count from 0.")
    return checked


def _unknown_option_error(name: str) -> OptionsTypeError:
    similar = difflib.get_close_matches(name, CHECKS, n=1)
    hint = f"Did you mean {similar[0]!r}?" if similar else f"Use any of {', '.join(CHECKS)}."
    return OptionsTypeError(f"{name!r} is not an option. {hint}")
