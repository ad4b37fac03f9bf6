"""`DeviceDataLoader`, and turning any DataLoader into one."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader

from shim.backends import registry
from shim.errors import TakeoverError
from shim.loader import framework, kept_iterators, kept_workers, lineage, overrides, subclass
from shim.loader.call_site import construction_site
from shim.loader.runtime import Runtime
from shim.loader.spec import combined_size
from shim.options import Options, OptionsWithRole, from_arguments, integer
from shim.patches import torch_data, torch_iterators, torchdata
from shim.pickling import stored_as
from shim.reporting.report import LoaderReport
from shim.stats import Stats

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
RUNTIME = "_shim_runtime"
_OWN_SEED = "_shim_has_own_seed"


class _soft_property(Generic[T]):
    """A property that gives way if a subclass assigns an attribute of the same name."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, loader: object, cls: type | None = None) -> T:
        return self if loader is None else self._getter(loader)  # type: ignore[return-value]


@stored_as("DeviceDataLoader")
class DeviceDataLoader(torch_iterators.OwnsItsIterators[T_co]):
    """The loader that a scope makes of torch's. It can also be built directly.

    Args:
        dataset: As for torch's DataLoader. So are `args` and `kwargs`, in torch's order.
        options: How it behaves. The fields that are given beat those of an open scope.
    """

    def __init__(
        self, dataset: Any, *args: Any, options: Options | None = None, **kwargs: Any
    ) -> None:
        own = OptionsWithRole(from_arguments(options, {}))
        if own.options.seed is not None:
            vars(self)[_OWN_SEED] = True
        super().__init__(dataset, *args, **kwargs)
        vars(self).pop(_OWN_SEED, None)
        if options is not None or RUNTIME not in vars(self):
            take_over(self, own)

    def __shim_init__(self) -> None:
        if RUNTIME not in vars(self):
            take_over(self, OptionsWithRole(Options()))

    def __shim_before_takeover__(self) -> None:
        """Any iterator that it has kept is about to be dropped."""

    @_soft_property
    def options(self) -> Options:
        """The options in force."""
        return runtime_of(self).options

    @_soft_property
    def stats(self) -> Stats:
        """Counts of what the loader has done so far."""
        return runtime_of(self).stats

    @_soft_property
    def combined_batch_size(self) -> int | None:
        """The rows in a full batch, or None if a caller's sampler does not say."""
        return combined_size(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch, and pass it to the sampler and the dataset.

        Args:
            epoch: Its number, from 0. A state that was loaded from within that epoch still holds.
        """
        runtime = runtime_of(self)
        runtime.tracker.set_epoch(integer("epoch", epoch, least=0), runtime.spec(self))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, as small, plain data."""
        runtime = runtime_of(self)
        state = runtime.state_dict(runtime.spec(self)) | kept_iterators.state_keys(self, runtime)
        return state | torchdata.COUNTERS if torchdata.NEEDS_COUNTERS in runtime.tags else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved position. If this raises, nothing has changed.

        Args:
            state_dict: What `state_dict()` returned, on a loader that was built as this one is.
        """
        runtime = runtime_of(self)
        runtime.load_state_dict(self, state_dict)
        kept_iterators.restart(self, runtime, state_dict)

    def report(self) -> str:
        """Where this loader's time has gone, and what to do about it."""
        runtime = runtime_of(self)
        return LoaderReport(type(self).__name__, runtime.site, runtime.stats).text()

    def close(self) -> None:
        """End the workers and free the pool. The loader and its batches stay usable."""
        runtime_of(self).close()

    def terminate(self) -> None:
        """The same as `close`."""
        self.close()

    def __iter__(self) -> Any:
        if self.persistent_workers:
            torch_iterators.offer_handle(self)
        return self.__shim_iter__()

    def __shim_iter__(self) -> Any:
        return runtime_of(self).iterate(self)

    def __shim_end_workers__(self) -> None:
        runtime_of(self).end_idle_workers()

    def __len__(self) -> int:
        return runtime_of(self).length(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls = type(self)
        if not subclass.is_generated(cls):
            return super().__reduce_ex__(protocol)
        # dill, which Cerebras uses, would try to pickle the class's own code.
        return subclass.new_empty_loader, subclass.arguments_of(cls), self.__getstate__()

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        own = {RUNTIME: runtime_of(self).copy_for(self)} | torch_iterators.WITHOUT_HANDLE
        return (state[0] | own, state[1]) if isinstance(state, tuple) else state | own  # type: ignore[operator]


def _signature() -> inspect.Signature:
    # Frameworks read the signature to learn which attributes to rebuild a loader from.
    theirs = inspect.signature(DataLoader.__init__)
    ours = inspect.Parameter("options", inspect.Parameter.KEYWORD_ONLY, default=None)
    return theirs.replace(parameters=[*theirs.parameters.values(), ours])


DeviceDataLoader.__init__.__signature__ = _signature()  # type: ignore[attr-defined]


def runtime_of(loader: object) -> Runtime:
    runtime: Runtime = vars(loader)[RUNTIME]
    return runtime


def is_ours(loader: object) -> bool:
    return RUNTIME in getattr(loader, "__dict__", ())


def brings_its_seed(loader: DataLoader[Any]) -> bool:
    """Whether the class or the own options of a loader that is being built have the seed."""
    return _OWN_SEED in vars(loader) or subclass.is_generated(type(loader))


def take_over(loader: DataLoader[Any], settings: OptionsWithRole) -> Runtime:
    """Make `loader` a DeviceDataLoader, with `settings` over those that it has.

    If this raises, the loader is as it was.
    """
    if (reason := torch_data.obstacle(loader)) is not None:
        raise TakeoverError(reason)
    settings = subclass.settings_of(type(loader)).merged_with(settings)
    registry.check(settings.options)
    for each in framework.REGISTERED:
        changed_settings = each.before_takeover(loader, settings)
        if changed_settings is None:
            return runtime_of(loader)
        settings = changed_settings
    runtime: Runtime | None
    if (runtime := vars(loader).get(RUNTIME)) is None:
        runtime = Runtime(construction_site(type(loader)))
        lineage.start(loader, runtime)
        # A framework's rebuild of one of ours may have the attribute from the option.
        if loader.persistent_workers and not subclass.is_generated(type(loader)):
            runtime.tags.add(kept_workers.ASKED_BY_CALLER)

    asked = {name: getattr(loader, name) for name in overrides.ATTRIBUTES}
    for name, (user_value, overridden) in runtime.changed.items():
        if asked[name] is overridden:
            asked[name] = user_value
    attributes = overrides.applied(asked, settings.resolved())

    try:
        cls = subclass.subclass_for(bases_of(type(loader)), settings, runtime.numbering.substream)
        torch_data.become(loader, cls)
    except TypeError as error:
        raise TakeoverError(f"its class cannot be extended ({error})") from error
    loader.__shim_before_takeover__()  # type: ignore[attr-defined]
    torch_data.overwrite(loader, **attributes, **{RUNTIME: runtime})
    changed = {name: (asked[name], v) for name, v in attributes.items() if v is not asked[name]}
    runtime.configure(settings, changed)
    return runtime


def bases_of(cls: type) -> tuple[type, ...]:
    if subclass.is_generated(cls):
        return cls.__bases__
    for each in framework.REGISTERED:
        if bases := each.bases_for(cls):
            return bases
    if issubclass(cls, DeviceDataLoader):
        return (cls,)
    # A subclass comes first, so that its overrides stay and their super() calls reach us.
    return (DeviceDataLoader,) if cls is DataLoader else (cls, DeviceDataLoader)
