"""The values that a function's code refers to by name, which a watch must follow."""

import builtins
import contextlib
import dis
import functools
import os
import sys
import types
from collections.abc import Iterator

from shim import introspection
from shim.fetch import watchable
from shim.patches import rebinding

# A name such as `project.data.settings.SIZE` is followed through this many modules at most.
_MAX_MODULE_DEPTH = 4
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
# A write through a memory map need not change the file's times.
_MAPPING_KEYWORDS = {"mmap", "mmap_mode"}


class Unseen:
    """This stands for something that code uses and we cannot watch. There is one for each name."""

    def __init__(self, name: str) -> None:
        self.name = name


_unseen = functools.cache(Unseen)


def of(function: types.FunctionType) -> dict[str, object]:
    """Return a function's closure, defaults, globals and imports, as they are now.

    A module is not among them. In its place are those of its values that the code names.
    """
    code = function.__code__
    named: dict[str, object] = {}
    for label, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if label != "__class__":  # `super()` adds that one.
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                named[label] = cell.cell_contents
    global_names, attributes = _names(code)
    namespace = function.__globals__
    for name in global_names:
        if name in namespace:
            named[name] = namespace[name]
        elif watchable.unseen_name(builtins.__name__, {name}):
            named[name] = _unseen(name)
    for name, module in introspection.imported_by(function).items():
        named[name] = module
        named[watchable.package_of(name)] = sys.modules.get(watchable.package_of(name))
    found: dict[str, object] = {
        "defaults": function.__defaults__,
        "keywords": function.__kwdefaults__,
    }
    for name, value in named.items():
        found.update(_through_modules(name, value, attributes))
    if not attributes.isdisjoint(("environ", "getenv")) or "getenv" in global_names:
        found["environ"] = repr(os.environ)
    if not attributes.isdisjoint(_MAPPING_KEYWORDS):
        found["mmap"] = _unseen("a memory map")
    return found


def _through_modules(
    label: str, value: object, attributes: set[str]
) -> Iterator[tuple[str, object]]:
    if value is os.environ:
        yield label, repr(value)
    elif not issubclass(type(value), types.ModuleType):
        yield label, value
    elif watchable.is_known_library(module := vars(value)["__name__"]):
        if name := watchable.unseen_name(module, attributes):
            yield label, _unseen(f"{module}.{name}")
    elif not watchable.is_python_module(value) or "__getattr__" in vars(value):
        yield label, _unseen(module)
    elif label.count(".") >= _MAX_MODULE_DEPTH or attributes.isdisjoint(vars(value)):
        yield label, _unseen(module)  # Its names may be looked up with `getattr`.
    else:
        for name in sorted(attributes.intersection(vars(value))):
            yield from _through_modules(f"{label}.{name}", vars(value)[name], attributes)


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[list[str], set[str]]:
    """Return the globals and the attributes that `code` reads. `getattr` may take any text."""
    global_names, _ = introspection.names_in(code)
    loads = [step for step in dis.get_instructions(code) if step.opname in _LOADS_OF_ATTRIBUTES]
    attributes = {step.argval for step in loads}
    for step in loads:
        is_a_reader = step.argval in watchable.READERS.values()
        if is_a_reader and not rebinding.is_callee(code, step.offset, step.argval):
            attributes.add(watchable.uncalled(step.argval))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            attributes |= _names(constant)[1]
        elif isinstance(constant, str) and "getattr" in global_names:
            attributes |= {constant, watchable.uncalled(constant)}
        elif isinstance(constant, tuple):  # The names of a call's keywords are in such a tuple.
            attributes |= _MAPPING_KEYWORDS.intersection(constant)
    return list(dict.fromkeys(global_names)), attributes
