"""`adopt`: taking over an object that already exists."""

from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader

from shim.backends import registry
from shim.errors import TakeoverError, TargetError
from shim.integrations import hf_trainer
from shim.integrations.accelerate import attach
from shim.loader.dataloader import take_over
from shim.options import Options, OptionsWithRole, from_arguments
from shim.patches import accelerate, transformers
from shim.scopes import on_construct, stack

T = TypeVar("T")


def adopt(target: T, options: Options | None = None, /, **fields: Any) -> T:
    """Take over an existing DataLoader or Hugging Face Trainer, in place, and return it.

    Args:
        target: The loader or trainer. If it is ours already, only the given fields change.
        options: How its loaders are to behave.
        **fields: Fields of `Options`. They beat those of `options`.
    """
    settings = OptionsWithRole(from_arguments(options, fields))
    if stack.is_disabled():
        return target
    if transformers.is_trainer(target):
        registry.check(settings.options)
        hf_trainer.adopt(target, settings)
        return cast(T, target)
    is_prepared = accelerate.is_prepared(target)
    if is_prepared:
        accelerate.check_version()
    loader: Any = accelerate.base_of(target)
    if not isinstance(loader, DataLoader):
        raise TargetError(
            "adopt takes a torch DataLoader or a Hugging Face Trainer, not a "
            f"{type(target).__name__}. For other code that builds its own loaders, use "
            "`with shim.to_device_dataloader():` around it."
        )
    try:
        _adopt_loader(loader, target if is_prepared else None, settings)
    except TakeoverError as error:
        on_construct.refuse(loader, str(error), settings.options.strict, list(stack.open_entries()))
    return target


def base_loader(target: object) -> object:
    """Return the loader inside a framework's wrapper, or else `target` itself."""
    return accelerate.base_of(target)


def _adopt_loader(loader: DataLoader[Any], prepared: object, settings: OptionsWithRole) -> None:
    runtime = take_over(loader, settings)
    if settings.options.seed is not None and runtime.numbering.substream:
        runtime.numbering.leave()
        take_over(loader, settings)  # Its class has the number too.
    if prepared is not None:
        attach(runtime, prepared)
        runtime.adapter.on_state_loaded(lambda: runtime.state_dict(runtime.spec(loader)))
