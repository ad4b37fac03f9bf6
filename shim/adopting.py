"""`adopt`: taking over an object that already exists."""

from typing import Any, TypeVar

from torch.utils.data import DataLoader

from shim import active
from shim.errors import TakeoverError, TargetError
from shim.loader import take_over
from shim.options import Options, Settings, from_arguments

T = TypeVar("T")


def adopt(target: T, options: Options | None = None, /, **fields: Any) -> T:
    """Take over an existing DataLoader, in place, and return it.

    Adopting it again changes the fields that are given, and keeps the others.
    """
    settings = Settings(from_arguments(options, fields))
    if active.is_disabled():
        return target
    if not issubclass(type(target), DataLoader):
        raise TargetError(
            f"adopt takes a torch DataLoader, not a {type(target).__name__}. For code that builds "
            "its own loaders, use `with shim.to_device_dataloader():` around it."
        )
    try:
        take_over(target, settings)
    except TakeoverError as error:
        active.refuse(target, str(error), settings.options.strict, list(active.open_frames()))
    return target
