"""accelerate's prepared loaders, which wrap a `base_dataloader`. accelerate >= 1.0, < 2."""

import sys
import weakref
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from shim.patches import call_stack, versions

_MODULE = "accelerate.data_loader"
_BUILDERS = ("__init__", "prepare_data_loader", "skip_first_batches")


def _is(obj: object, name: str) -> bool:
    # A prepared loader claims the class of its base, so isinstance would mislead.
    return issubclass(type(obj), getattr(sys.modules.get(_MODULE), name, ()))


def check_version() -> None:
    versions.require("accelerate", (1, 0), 2)


def is_prepared(loader: object) -> bool:
    return _is(loader, "DataLoaderAdapter") or _is(loader, "DataLoaderStateMixin")


def base_of(loader: Any) -> Any:
    return loader.base_dataloader if _is(loader, "DataLoaderAdapter") else loader


class Rebuild(NamedTuple):
    """What accelerate is doing with a new loader. Any of these may be None."""

    wrapper: Any = None  # The prepared loader that it is to be the base of.
    source: Any = None  # The loader that it is a copy of.
    shard: tuple[int, int] | None = None  # The data-parallel rank and size.
    device: Any = None  # Where the wrapper is going to put batches.
    has_made_generator: bool = False  # It has just given the sampler one.
    sources_epoch: int | None = None  # If the source has been prepared, it is at this epoch.


def rebuild_of(loader: DataLoader[Any]) -> Rebuild:
    """For a loader that is being built. The stack only suggests, and the objects must agree."""
    wrapper = None
    for frame in call_stack.calls_to(_BUILDERS, _MODULE) if _MODULE in sys.modules else ():
        check_version()
        given = call_stack.arguments(frame)
        if frame.f_code.co_name == "__init__":
            is_its_base = is_prepared(given.get("self")) and given.get("dataset") is loader.dataset
            wrapper = given["self"] if is_its_base else wrapper
            continue
        # These are the public function's documented arguments.
        source = base_of(given.get("dataloader"))
        size = given.get("num_processes")
        if wrapper is not None or getattr(source, "dataset", None) is loader.dataset:
            device = given.get("device") if given.get("put_on_device") else None
            shard = size and (given["process_index"], size)
            # It sets this variable only when it draws a seed for a generator of its own.
            has_made_generator = "seed" in frame.f_locals
            epoch = attribute(given.get("dataloader"), "iteration")
            return Rebuild(wrapper, source, shard, device, has_made_generator, epoch)
        break
    return Rebuild(wrapper)


def preparing_accelerator() -> Any:
    """Return the Accelerator that is preparing a loader now, or None."""
    frames = call_stack.calls_to(["prepare_data_loader"], "accelerate.accelerator")
    return next(map(call_stack.first_argument, frames), None)


def prepared_by(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def forget(accelerator: Any, loader: object) -> None:
    """An Accelerator holds every loader that it has prepared, for as long as it lives."""
    accelerator._dataloaders[:] = [each for each in accelerator._dataloaders if each is not loader]


def is_dispatcher(loader: object) -> bool:
    return _is(loader, "DataLoaderDispatcher")


def is_shard(loader: object) -> bool:
    return _is(loader, "DataLoaderShard")


def is_on_xla() -> bool:
    return hasattr(sys.modules[_MODULE], "MpDeviceLoaderWrapper")


def attribute(prepared: object, name: str) -> Any:
    """None if it has none. Its own __getattr__ would pass the name on to the base loader."""
    return getattr(prepared, "__dict__", {}).get(name)


def set_epoch(prepared: object, epoch: int) -> None:
    """Unlike its own method, this does not reach the sampler."""
    if attribute(prepared, "iteration") is not None:
        vars(prepared)["iteration"] = epoch


def never_go_back(prepared: Any) -> None:
    """Have its `set_epoch` ignore an epoch that is earlier than the one that it has reached."""
    watched = weakref.ref(prepared)

    def set_epoch(epoch: int) -> None:
        this: Any = watched()
        # Naming the epoch that it is at would make an empty pass of one that has nothing left.
        type(this).set_epoch(this, epoch if epoch > this.iteration else this.iteration)

    vars(prepared)["set_epoch"] = set_epoch


def set_state(prepared: object, state: dict[str, Any]) -> None:
    """Set what its `state_dict` returns until its next batch."""
    vars(prepared)["dl_state_dict"] = state
