"""Looking through the attributes of a user's objects for things of some kind."""

import contextlib
import dis
import functools
import itertools
import logging
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

Wanted = Callable[[object], bool]

_LIBRARIES = ("builtins", "abc", "collections", "typing", "torch")
_INSTALLED = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_ATOMS = (str, bytes, int, float, types.NoneType, np.generic)
_NOT_SEARCHED = (
    *(np.ndarray, torch.Tensor),
    # These lead to the whole program.
    *(type, types.ModuleType, types.FunctionType, logging.Logger, torch.utils.data.DataLoader),
)
# Enough for a transform, in a Compose, in a dataset, in a Subset, in a ConcatDataset, twice over.
MAX_DEPTH = 16
# A longer list or dict is taken to be data, unless its first item holds what is wanted. Reading it
# all would make start-up grow with the dataset, and copy its pages into every forked worker.
LONG = 64


def find_reachable(
    wanted: Wanted, root: object, name: str, avoid: Iterable[object] = (), in_code: bool = False
) -> Iterator[tuple[str, object]]:
    """Yield each find with its path. Seeds and loader states depend on how a path is spelt.

    `in_code` adds the closures, defaults and globals that the user's own functions refer to.
    """
    return _search(wanted, root, name, 0, {id(each): each for each in avoid}, in_code)


def _search(
    wanted: Wanted, node: object, path: str, depth: int, seen: dict[int, object], in_code: bool
) -> Iterator[tuple[str, object]]:
    if issubclass(type(node), _ATOMS) or id(node) in seen or depth > MAX_DEPTH:
        return
    seen[id(node)] = node
    if wanted(node):
        yield path, node
        return
    is_searched = not issubclass(type(node), _NOT_SEARCHED)
    children = attributes(node) if is_searched else ()
    for label, child in itertools.chain(children, code_of(node) if in_code else ()):
        yield from _search(wanted, child, f"{path}.{label}", depth + 1, seen, in_code)
    if is_searched and isinstance(node, list | tuple | dict):
        for index, child in enumerate(node.values() if isinstance(node, dict) else node):
            found = list(_search(wanted, child, f"{path}[{index}]", depth + 1, seen, in_code))
            if index == 0 and len(node) > LONG and not found:
                return
            yield from found


def attributes(node: object) -> Iterator[tuple[str, object]]:
    if isinstance(node, types.MethodType | types.BuiltinMethodType):
        yield "self", node.__self__
        return
    if isinstance(node, functools.partial):
        yield "partial", (node.func, node.args, node.keywords)
    # This route runs none of the object's own attribute hooks.
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(node, "__dict__").items())
    for cls in type(node).__mro__:
        if cls.__module__.partition(".")[0] not in _LIBRARIES:
            for label, value in list(vars(cls).items()):
                if not label.startswith("__") and not hasattr(type(value), "__get__"):
                    yield label, value
    yield from slots(node)


def slots(node: object) -> Iterator[tuple[str, object]]:
    slotted = (vars(cls).items() for cls in type(node).__mro__ if "__slots__" in vars(cls))
    for label, slot in itertools.chain.from_iterable(slotted):
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):
                yield label, slot.__get__(node)


def code_of(node: Any) -> Iterator[tuple[str, object]]:
    """What a function refers to, or else the methods that an object has from the user."""
    if type(node) is types.MethodType:
        yield "function", node.__func__
    elif type(node) is types.FunctionType and not _is_users_function(node):
        if "__wrapped__" in vars(node):  # A library's decorator, such as torch.no_grad.
            yield "wrapped", vars(node)["__wrapped__"]
    elif _is_users_function(node):
        for label, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                yield label, cell.cell_contents
        yield "defaults[0]", node.__defaults__
        yield "defaults[1]", node.__kwdefaults__
        loaded, used = names_in(node.__code__)
        yield from _named(node.__globals__, loaded, used, "")
    else:
        for cls in type(node).__mro__:
            if cls.__module__.partition(".")[0] not in _LIBRARIES:
                methods = list(vars(cls).items())
                yield from (item for item in methods if type(item[1]) is types.FunctionType)


def _named(
    space: dict[str, Any], names: list[str], attributes: list[str], path: str
) -> Iterator[tuple[str, object]]:
    """Those of `names` that it has, and the `attributes` of the user's modules among them."""
    for name in filter(space.__contains__, dict.fromkeys(names)):
        yield path + name, (value := space[name])
        if type(value) is types.ModuleType and is_users(value.__name__) and path.count(".") < 4:
            yield from _named(vars(value), attributes, attributes, f"{path}{name}.")


def _is_users_function(node: object) -> bool:
    return type(node) is types.FunctionType and not node.__code__.co_filename.startswith(_INSTALLED)


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it reads, and every name that it uses, those of attributes too."""
    loaded = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            loaded += names_in(constant)[0]
            names += names_in(constant)[1]
    return loaded, names


def names_any(root: object, names: set[str]) -> bool:
    """Whether any of the user's code that `root` leads to, constructors aside, has such a name."""

    def is_wanted(node: Any) -> bool:
        is_run = _is_users_function(node) and node.__name__ != "__init__"
        return is_run and not names.isdisjoint(names_in(node.__code__)[1])

    return any(True for _ in find_reachable(is_wanted, root, "", in_code=True))


def is_users(module: str) -> bool:
    """Whether the module of this name is the user's own, and not an installed one."""
    space = getattr(sys.modules.get(module), "__dict__", {})
    file = space.get("__file__") or next(iter(space.get("__path__", ())), None)
    return module == "__main__" or (file is not None and not file.startswith(_INSTALLED))
