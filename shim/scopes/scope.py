"""`to_device_dataloader`, the decorator and context manager."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, overload

from shim.backends import registry
from shim.errors import TargetError
from shim.loader.dataloader import DeviceDataLoader
from shim.options import Options, Settings, flag, from_arguments, layered
from shim.reporting.report import Record
from shim.sampling.series import Ledger
from shim.scopes import instance_options, stack
from shim.scopes.decorator import decorate

F = TypeVar("F", bound=Callable[..., Any])


class Scope:
    """What `to_device_dataloader` returns. Use it in a `with` statement, or as a decorator."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._record = Record()
        self._ledger = Ledger()
        self._frames: list[stack.Frame] = []

    @property
    def loaders(self) -> list[DeviceDataLoader[Any]]:
        """The loaders taken over in the `with` block, oldest first.

        One that the program has dropped has a stand-in, until its line has built a newer one.
        """
        return self._record.loaders

    def report(self) -> str:
        """For each loader built in the `with` block: what it did, or why it was left alone."""
        return "dataloader-shim: off (SHIM_DISABLE)" if stack.is_disabled() else str(self._record)

    def __enter__(self) -> Self:
        if not stack.is_disabled():
            # A scope that only refines the one around it goes on with that one's epochs.
            refines = self._settings.options.seed is None and any(stack.open_frames())
            frame = stack.Frame(self._settings, self._record, None if refines else self._ledger)
            stack.watch.hold()
            self._frames.append(frame)
            stack.innermost.set(frame)
        return self

    def __exit__(self, *exception: object) -> None:
        # Threads may share this object, and a generator may be closed from another context.
        here = [frame for frame in stack.open_frames() if frame in self._frames]
        if frames := here or self._frames[-1:]:
            frame = frames[0]
            self._frames.remove(frame)
            frame.close()
            stack.innermost.set(next(stack.open_frames(), None))
            stack.watch.release()

    def __call__(self, function: F) -> F:
        name = getattr(function, "__name__", "")
        new_frame = functools.partial(
            _frame_for_call, self._settings, instance_options.Ledgers(), name
        )
        decorated: F = decorate(function, new_frame)
        return decorated


def _frame_for_call(
    settings: Settings, ledgers: instance_options.Ledgers, name: str, instance: Any
) -> stack.Frame:
    options, role = settings
    if instance is not None:
        options = layered(instance_options.options_of(instance, role), options)
    inherits_seed = options.seed is None and instance is None and any(stack.open_frames())
    ledger = None if inherits_seed else ledgers.of(instance)
    return stack.Frame(Settings(options, role), Record(), ledger, name)


@overload
def to_device_dataloader(
    options: Options | None = None, /, *, for_training: bool | None = None, **fields: Any
) -> Scope: ...


@overload
def to_device_dataloader(
    options: F, /, *, for_training: bool | None = None, **fields: Any
) -> F: ...


def to_device_dataloader(
    options: Any = None, /, *, for_training: bool | None = None, **fields: Any
) -> Any:
    """Take over every DataLoader that is built in a `with` block or by a decorated function.

    Give an `Options`, its fields as keywords, or both. `for_training=True` drops each epoch's
    short last batch, unless `last_batch` says otherwise.
    """
    if callable(options) or isinstance(options, classmethod | property):
        if options is Options:
            raise TargetError("Options is a class. Pass an instance: shim.Options(...).")
        return to_device_dataloader(for_training=for_training, **fields)(options)
    if for_training is not None:
        flag("for_training", for_training)
    settings = Settings(from_arguments(options, fields), for_training)
    if not stack.is_disabled():
        registry.check(settings.options)
    return Scope(settings)


def to_poptorch_dataloader(for_training: bool = False) -> Scope:
    """`to_device_dataloader` for the IPU. `self.opts` or `self.eval_opts` is a poptorch.Options."""
    return to_device_dataloader(backend="ipu", for_training=for_training)
