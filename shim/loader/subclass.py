"""Loader classes that carry their settings.

Lightning and Ignite rebuild a loader with `type(loader)(...)`, often after the scope has ended.
With the settings on the class, the new loader has them too.
"""

import copyreg
import functools
import inspect
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from shim.options import Options, OptionsWithRole
from shim.pickling import stored_as

_BY_VALUE = (int, str, type(None), torch.device)
# A key holds ids, not objects: a device_transform often refers back to the loader, and would keep
# its entry alive. The class holds those objects, so the ids are good for as long as the entry.
_classes: weakref.WeakValueDictionary[Hashable, type] = weakref.WeakValueDictionary()


@stored_as("_loader_class")
def subclass_for(bases: tuple[type, ...], settings: OptionsWithRole, substream: int = 0) -> type:
    """Return the subclass of `bases` that has `settings`, for the scope's loader `substream`."""
    fields = vars(settings.options).items()
    key = (
        tuple(map(id, bases)),
        settings.for_training,
        substream,
        frozenset((name, v if isinstance(v, _BY_VALUE) else id(v)) for name, v in fields),
    )
    cls = _classes.get(key)
    if cls is None:
        cls = _create(bases, settings, substream)
        _classes[key] = cls
    return cls


def settings_of(cls: type) -> OptionsWithRole:
    return getattr(cls, "_shim_settings", None) or OptionsWithRole(Options())


def substream_of(cls: type) -> int:
    return getattr(cls, "_shim_substream", 0)


def arguments_of(cls: type) -> tuple[tuple[type, ...], OptionsWithRole, int]:
    """Return the arguments that `subclass_for` made this class from."""
    return cls.__bases__, settings_of(cls), substream_of(cls)


def is_generated(cls: type) -> bool:
    return "_shim_settings" in vars(cls)


@stored_as("_empty_loader")
def new_empty_loader(bases: tuple[type, ...], settings: OptionsWithRole, substream: int = 0) -> Any:
    """An instance that unpickling can fill in."""
    return object.__new__(subclass_for(bases, settings, substream))


def _create(bases: tuple[type, ...], settings: OptionsWithRole, substream: int) -> type:
    # The class keeps the user's name and signature, whatever we put before it.
    first: Any = next((base for base in bases if base.__module__ != "shim"), bases[0])

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)
        # A subclass that calls DataLoader.__init__ by name has skipped DeviceDataLoader's.
        self.__shim_init__()

    __init__.__signature__ = inspect.signature(first.__init__)  # type: ignore[attr-defined]
    namespace = {
        "__init__": __init__,
        "__module__": first.__module__,
        "__qualname__": first.__qualname__,
        "__doc__": first.__doc__,
        "_shim_settings": settings,
        "_shim_substream": substream,
    }
    metaclass: Any = type(first)
    cls: Any = _picklable(metaclass)(first.__name__, bases, namespace)
    return cls  # type: ignore[no-any-return]


class _ByValue(type):
    """Marks the metaclasses whose classes pickle by value. accelerate pickles the class itself."""


@functools.cache
def _picklable(metaclass: type) -> type:
    if issubclass(metaclass, _ByValue):
        return metaclass
    derived = type("LoaderType", (_ByValue,) if metaclass is type else (_ByValue, metaclass), {})
    copyreg.pickle(derived, _reduce)
    return derived


def _reduce(cls: Any) -> Any:
    return (subclass_for, arguments_of(cls)) if is_generated(cls) else cls.__qualname__
