"""`to_device_dataloader`, the decorator and context manager."""

import functools
import html
import sys
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar, overload

from shim.backends import default_device, registry
from shim.errors import TargetError
from shim.loader.call_site import construction_site
from shim.loader.dataloader import DeviceDataLoader
from shim.options import Options, OptionsWithRole, flag, from_arguments, layered
from shim.reporting.report import ScopeReport
from shim.sampling.series import ScopeEpochs
from shim.scopes import instance_options, on_construct, stack
from shim.scopes.decorator import decorate

F = TypeVar("F", bound=Callable[..., Any])
_UNUSED = (
    "to_device_dataloader(...) does nothing by itself. Use it in a `with` statement or as a "
    "decorator, or call shim.install(...) for the whole process."
)
_DISABLED = "dataloader-shim: off (SHIM_DISABLE)"
_NO_SCOPE = (
    "dataloader-shim: no scope is open. Call shim.report() inside one, or use scope.report() or "
    "loader.report()."
)
_installed: list[stack.ScopeEntry] = []  # This holds the entry of `install`, if there is one.


class Scope:
    """What `to_device_dataloader` returns. Use it in a `with` statement, or as a decorator."""

    def __init__(self, settings: OptionsWithRole, site: str | None = None) -> None:
        """If `site` says where the scope was made, the scope warns if it is dropped unused."""
        self._settings = settings
        self._report = ScopeReport()
        self._scope_epochs = ScopeEpochs()
        self._entries: list[stack.ScopeEntry] = []
        self._unused_at = site

    @property
    def loaders(self) -> list[DeviceDataLoader[Any]]:
        """The loaders taken over in the `with` block, oldest first.

        If the program drops a loader, this list keeps its statistics but not its dataset, until the
        same line of code builds a newer loader.
        """
        return self._report.loaders

    def report(self) -> str:
        """Return what each loader built in the `with` block did, or why it was not taken over."""
        if stack.is_disabled():
            return _DISABLED
        return self._report.text()

    def _repr_html_(self) -> str:
        if self._unused_at:
            return html.escape(_UNUSED)
        return self._report.text()._repr_html_()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._unused_at and not is_exiting():
            warnings.warn(f"At {self._unused_at}: {_UNUSED}", stacklevel=1)

    def __enter__(self) -> Self:
        self._unused_at = None
        if not stack.is_disabled():
            # A nested scope with no seed of its own only refines the scope around it, so it goes on
            # with that scope's count of epochs.
            refines = self._settings.options.seed is None and any(stack.open_entries())
            scope_epochs = None if refines else self._scope_epochs
            entry = stack.ScopeEntry(self._settings, self._report, scope_epochs)
            on_construct.watch.hold()
            self._entries.append(entry)
            stack.innermost.set(entry)
        return self

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        open_here = [entry for entry in stack.open_entries() if entry in self._entries]
        if open_here:
            # Threads may share this object, so the entry to close is the one in this context.
            entry = open_here[0]
        elif self._entries:
            # A generator may be closed from another context than the one that it entered in.
            entry = self._entries[-1]
        else:
            return
        self._entries.remove(entry)
        entry.close()
        stack.innermost.set(next(stack.open_entries(), None))
        on_construct.watch.release()
        default_device.explain(error, since=entry.opened_at)

    def __call__(self, function: F) -> F:
        """Decorate a function, so that the loaders which it builds are taken over.

        Args:
            function: A function, method, class or static method, generator or coroutine function.
        """
        self._unused_at = None
        name = getattr(function, "__name__", "")
        by_instance = instance_options.InstanceEpochs()
        new_entry = functools.partial(_entry_for_call, self._settings, by_instance, name)
        decorated: F = decorate(function, new_entry)
        return decorated


def _entry_for_call(
    settings: OptionsWithRole,
    by_instance: instance_options.InstanceEpochs,
    name: str,
    instance: object,
) -> stack.ScopeEntry:
    """Open the scope for one call of the decorated function `name`, on `instance` if it has one."""
    options, role = settings
    if instance is not None:
        options = layered(instance_options.options_of(instance, role), options)
    inherits_seed = options.seed is None and instance is None and any(stack.open_entries())
    scope_epochs = None if inherits_seed else by_instance.of(instance)
    return stack.ScopeEntry(OptionsWithRole(options, role), ScopeReport(), scope_epochs, name)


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

    Args:
        options: An `Options` that says how the loaders are to behave. When this is used as a bare
            decorator, it is the function to decorate.
        for_training: If True, an epoch's short last batch is dropped, unless `last_batch` is set.
            On a method, True also reads options from `self.opts` instead of `self.eval_opts`.
        **fields: Fields of `Options`. They override those of `options`.

    Returns:
        A scope, to use in a `with` statement or as a decorator. It has `loaders` and `report()`. If
        `options` is a function, the result is the decorated function instead.
    """
    if callable(options) or isinstance(options, classmethod | property):
        if options is Options:
            raise TargetError("Options is a class. Pass an instance: shim.Options(...).")
        return to_device_dataloader(for_training=for_training, **fields)(options)
    if for_training is not None:
        flag("for_training", for_training)
    settings = OptionsWithRole(from_arguments(options, fields), for_training)
    if not stack.is_disabled():
        registry.check(settings.options)
    return Scope(settings, construction_site(Scope))


def install(options: Options | None = None, /, **fields: Any) -> Scope:
    """Take over every DataLoader that this process builds from now on, in any thread.

    It replaces an earlier `install`, and starts afresh: a rerun gets the same batches.

    Args:
        options: How the loaders are to behave.
        **fields: Fields of `Options`. They override those of `options`.

    Returns:
        The scope, which has `loaders` and `report()`. `uninstall` ends it.
    """
    settings = OptionsWithRole(from_arguments(options, fields))
    scope = Scope(settings)
    if not stack.is_disabled():
        registry.check(settings.options)
        on_construct.watch.hold()
        uninstall()
        entry = stack.cover_the_process(settings, scope._report)  # noqa: SLF001
        _installed.append(entry)
    return scope


def uninstall() -> None:
    """End the scope of `install`, if there is one. Loaders built in it keep working."""
    while _installed:
        _installed.pop().close()
        on_construct.watch.release()


def report() -> str:
    """Return the report of the innermost open scope, or else of the one that `install` opened."""
    if stack.is_disabled():
        return _DISABLED
    entry = next(stack.open_entries(), None)
    return _NO_SCOPE if entry is None else entry.report.text()


def to_poptorch_dataloader(for_training: bool = False) -> Scope:
    """Return a scope for the IPU. It is `to_device_dataloader` with `backend="ipu"`.

    Args:
        for_training: If True, a decorated method's poptorch.Options is `self.opts`, and a short
            last batch is dropped by default. If False, it is `self.eval_opts`.
    """
    return to_device_dataloader(backend="ipu", for_training=for_training)
