"""Whether we know that a dataset which has been read in this process also works in a fork of it.

A fork has none of the threads that a library started, and shares its connections. Neither can be
seen from Python. So we follow everything that the dataset holds or that its Python code names,
and accept native code only from the allowlist.
"""

import functools
import gc
import io
import math
import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import torch

from shim import introspection
from shim.engines.auto import fork_allowlist
from shim.engines.process import open_files
from shim.introspection import Parts

_ATOMS = frozenset({str, bytes, int, float, bool, types.NoneType})
_CONTAINERS = frozenset({list, tuple, dict})
# The rows of an index are opened this many levels deep at a time.
_LEVELS = 4


def unknown_part(dataset: object, collate_fn: object) -> str | None:
    """Return the path and type of the nearest object that may not work in a fork, if any."""
    reachable = introspection.walk(
        {"dataset": dataset, "collate_fn": collate_fn},
        _parts,
        # A subclass of str or int is no atom here, since its attributes may hold anything.
        is_atom=_ATOMS.__contains__,
        seen={},
        max_depth=math.inf,
        breadth_first=True,
    )
    for path, node in reachable:
        if not _is_known_safe(node):
            return f"{path} ({_type_name(node)})"
    return None


def _type_name(node: Any) -> str:
    """Return the name of an object's class. A module or a class gives its own name."""
    if _is_a(node, types.ModuleType):
        return str(node.__name__)
    named = node if _is_a(node, type) else type(node)
    return f"{named.__module__}.{named.__name__}".removeprefix("builtins.")


def _is_a(node: object, cls: type | types.UnionType | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, this runs none of the object's code."""
    return issubclass(type(node), cls)


def _is_known_safe(node: Any) -> bool:
    """Whether an object is known to work in a fork, provided that its parts do."""
    if _is_a(node, types.ModuleType):
        return fork_allowlist.has_safe_functions(node.__name__)
    if _is_a(node, type):
        return _has_safe_code(node) or _is_python(node.__module__)
    if _is_a(node, torch.Tensor):
        return bool(node.is_cpu)
    if _is_a(node, torch.ScriptObject | torch.utils.data.DataLoader):
        return False
    if _is_a(node, io.FileIO):
        return bool(node.closed or node.fileno() <= 2 or _is_reopened_in_workers(node))
    cls: type = type(node)
    return _has_known_bases(cls)


def _is_reopened_in_workers(file: io.FileIO) -> bool:
    return not file.writable() and os.path.isdir(open_files.DESCRIPTORS)


@functools.lru_cache(1024)
def _has_known_bases(cls: type) -> bool:
    if fork_allowlist.is_data(cls):
        return True
    return all(
        fork_allowlist.has_safe_instances(base) or _needs_inspection(base) for base in cls.__mro__
    )


def _has_safe_code(cls: type) -> bool:
    if cls.__module__ == "builtins":
        return fork_allowlist.has_safe_instances(cls)
    return fork_allowlist.has_safe_functions(cls.__module__)


@functools.lru_cache(1024)
def _needs_inspection(cls: type) -> bool:
    """Whether the methods of a class are Python code that the allowlist does not cover."""
    if _has_safe_code(cls) or not _is_python(cls.__module__):
        return False
    # A native class may name the Python package that exports it.
    native = (types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType)
    return not any(_is_a(value, native) for value in vars(cls).values())


def _is_python(name: str) -> bool:
    """Whether the module of this name is Python code, and not a native extension."""
    module = sys.modules.get(name)
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    return name != "builtins" and not file.endswith(tuple(EXTENSION_SUFFIXES))


def _parts(node: Any, path: str) -> Parts:
    """Yield all that an object holds or names, which must work in a fork if the object is to."""
    if _is_a(node, types.ModuleType | torch.Tensor) or fork_allowlist.is_data(type(node)):
        return
    if _is_a(node, types.FunctionType):
        yield from _function_parts(node)
    elif _is_a(node, types.BuiltinFunctionType):
        # A function of a listed library may be bound to a native object that is not on the list.
        is_listed = node.__module__ and fork_allowlist.has_safe_functions(node.__module__)
        if not is_listed:
            yield "", node.__self__
    elif _is_a(node, type):
        yield from _class_parts(node)
    elif type(node) in _CONTAINERS:
        for item in _items(node):
            yield "[...]", item
    else:
        yield from _instance_parts(node)


def _instance_parts(instance: object) -> Parts:
    for label, part in introspection.attributes(instance):
        yield f".{label}", part
    for label, part in _class_parts(type(instance)):
        # The constructor has run, and will not run again in a worker.
        if label != ".__init__":
            yield label, part
    # The garbage collector finds the parts that have no name, such as an `lru_cache`'s results.
    for part in gc.get_referents(instance):
        if part is not type(instance):
            yield "", part


def _items(container: object) -> Iterator[object]:
    """Yield what a container and those nested in it hold, other than strings and numbers.

    An index may have millions of rows, so all the containers of one level are opened in one call.
    """
    level = [container]
    for _ in range(_LEVELS):
        held = [item for item in gc.get_referents(*level) if type(item) not in _ATOMS]
        yield from (item for item in held if type(item) not in _CONTAINERS)
        containers_by_id = {id(item): item for item in held if type(item) in _CONTAINERS}
        level = list(containers_by_id.values())
    yield from level


@functools.lru_cache(1024)
def _bases_to_inspect(cls: type) -> list[type]:
    return list(filter(_needs_inspection, cls.__mro__))


def _class_parts(cls: type) -> Parts:
    for base in _bases_to_inspect(cls):
        for label, value in list(vars(base).items()):
            is_bookkeeping = label.startswith("__") and not _is_a(value, types.FunctionType)
            if not is_bookkeeping:
                yield f".{label}", value


def _function_parts(function: types.FunctionType) -> Parts:
    for label, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if label != "__class__":  # `super()` adds that one.
            for value in gc.get_referents(cell):
                yield f".{label}", value
    namespace = function.__globals__
    if fork_allowlist.has_safe_functions(namespace.get("__name__", "")):
        return
    yield ".defaults", (function.__defaults__, function.__kwdefaults__)
    global_names, all_names = introspection.names_in(function.__code__)
    named = {name: namespace[name] for name in global_names if name in namespace}
    named |= introspection.imported_by(function)
    attributes = list(dict.fromkeys(all_names))
    for name, value in named.items():
        yield from _through_modules(f".{name}", value, attributes, ())


def _through_modules(
    label: str, value: object, attributes: list[str], outer_modules: tuple[object, ...]
) -> Parts:
    """Yield `value` or, if it is a module of Python code, those of `attributes` that it has."""
    if not _is_module_to_inspect(value):
        yield label, value
    elif value not in outer_modules:
        namespace = vars(value)
        modules = (*outer_modules, value)
        for name in filter(namespace.__contains__, attributes):
            yield from _through_modules(f"{label}.{name}", namespace[name], attributes, modules)


def _is_module_to_inspect(value: object) -> bool:
    if type(value) is not types.ModuleType or "__getattr__" in vars(value):
        return False
    return _is_python(value.__name__) and not fork_allowlist.has_safe_functions(value.__name__)
