"""Walking the objects that a user's dataset, sampler or function refers to.

`walk` is the one traversal. Each caller tells it what the parts of an object are, since a search
for generators, a watch for changes and a check for fork safety must each see different things.
"""

import collections
import contextlib
import dis
import functools
import importlib.util
import logging
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

Wanted = Callable[[object], bool]
# The objects that one object refers to. Each has a label, which says how it is reached.
Parts = Iterator[tuple[str, object]]

# The class attributes and methods that come from these packages are not searched.
_LIBRARIES = ("builtins", "abc", "collections", "typing", "torch")
_STANDARD_LIBRARY = ("<frozen", sysconfig.get_path("stdlib"))
_ATOMS = (str, bytes, int, float, types.NoneType, np.generic)
_NOT_SEARCHED = (
    np.ndarray,
    torch.Tensor,
    # The rest lead to the whole program.
    type,
    types.ModuleType,
    types.FunctionType,
    logging.Logger,
    torch.utils.data.DataLoader,
)
# This is enough for a transform in a Compose in a dataset in a Subset in a ConcatDataset, twice.
MAX_DEPTH = 16
# A longer list or dict is taken to be data, unless its first item holds what is wanted. Reading it
# all would make start-up grow with the dataset, and copy its pages into every forked worker.
LONG = 64
# A name such as `project.data.noise.rng` is followed through this many modules at most.
_MAX_MODULE_DEPTH = 4


def walk(
    roots: Mapping[str, object],
    parts_of: Callable[[object, str], Parts | None],
    is_atom: Callable[[type], bool],
    seen: dict[int, object],
    max_depth: float = MAX_DEPTH,
    breadth_first: bool = False,
) -> Iterator[tuple[str, object]]:
    """Yield each object that can be reached from `roots` once, with the first path that led to it.

    Args:
        roots: The objects to start from, by the name with which their paths begin.
        parts_of: Gives the parts of an object from the object and its path, or None if it has
            none. It is called after the object has been yielded. A part's label, such as ".name"
            or "[0]", is appended to the path. A part with an empty label has the same path and
            depth as its holder.
        is_atom: Says whether objects of a class are plain values, which are passed over.
        seen: The objects to pass over, by id. Each object that is yielded is added, which also
            keeps it alive, so that its id is not reused.
        max_depth: The most labels that a path may have.
        breadth_first: Whether to yield the objects with the shortest paths first. Otherwise, all
            that one part leads to is yielded before `parts_of` is asked for the next part.
    """
    # Each entry has the path and the depth of an object, and the parts that it has left.
    unfinished: collections.deque[tuple[str, int, Parts]] = collections.deque()
    for name, root in roots.items():
        unfinished.append((name, 0, iter([("", root)])))
    while unfinished:
        holder_path, holder_depth, parts = unfinished[0]
        for label, node in parts:
            if is_atom(type(node)) or id(node) in seen:
                continue
            depth = holder_depth + 1 if label else holder_depth
            if depth > max_depth:
                continue
            seen[id(node)] = node
            path = holder_path + label
            yield path, node
            inner_parts = parts_of(node, path)
            if inner_parts is None:
                continue
            if breadth_first:
                unfinished.append((path, depth, inner_parts))
            else:
                unfinished.appendleft((path, depth, inner_parts))
                break
        else:
            unfinished.popleft()


def find_reachable(
    wanted: Wanted, root: object, name: str, avoid: Iterable[object] = (), in_code: bool = False
) -> Iterator[tuple[str, object]]:
    """Yield each wanted object that `root` leads to, with its path, and do not look inside it.

    Seeds and loader states depend on the spelling and the order of the paths, so neither may
    change. A path begins with `name`. The objects in `avoid` are neither yielded nor searched.
    `in_code` adds the closures, defaults and globals that the user's own functions refer to.
    """
    found: set[int] = set()

    def parts_unless_found(node: object, path: str) -> Parts | None:
        return None if id(node) in found else parts_of(node)

    def parts_of(node: object) -> Parts:
        is_searched = not issubclass(type(node), _NOT_SEARCHED)
        if is_searched:
            for label, part in attributes(node):
                yield f".{label}", part
        if in_code:
            for label, part in code_of(node):
                yield f".{label}", part
        if is_searched and isinstance(node, list | tuple | dict):
            items, length = _items_and_length(node)
            found_before = len(found)
            for index, item in enumerate(items):
                yield f"[{index}]", item
                if index == 0 and length > LONG and len(found) == found_before:
                    return

    seen = {id(each): each for each in avoid}
    for path, node in walk({name: root}, parts_unless_found, _is_atom, seen):
        if wanted(node):
            found.add(id(node))
            yield path, node


def _is_atom(cls: type) -> bool:
    return issubclass(cls, _ATOMS)


def _items_and_length(
    container: list[object] | tuple[object, ...] | dict[object, object],
) -> tuple[Iterator[object], int]:
    """Return the items of a list or tuple, or the values of a dict, and how many there are.

    The object may only claim such a class through `__class__`. A proxy that also behaves like one
    is read, since seeds depend on the paths through it. Any other such object has no items.
    """
    try:
        items = container.values() if isinstance(container, dict) else container
        return iter(items), len(container)
    except (AttributeError, LookupError, NotImplementedError, TypeError):
        return iter(()), 0


def attributes(node: object) -> Parts:
    """Yield an object's own attributes, the data attributes of its classes, and its slots."""
    if isinstance(node, types.MethodType | types.BuiltinMethodType):
        yield "self", node.__self__
        return
    if isinstance(node, functools.partial):
        yield "partial", (node.func, node.args, node.keywords)
    # This way of reading `__dict__` runs none of the object's own attribute hooks.
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(node, "__dict__").items())
    for cls in type(node).__mro__:
        if cls.__module__.partition(".")[0] not in _LIBRARIES:
            for label, value in list(vars(cls).items()):
                if not label.startswith("__") and not hasattr(type(value), "__get__"):
                    yield label, value
    yield from slots(node)


def slots(node: object) -> Parts:
    """Yield the name and value of each of an object's slots that has been set."""
    for cls in type(node).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for label, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield label, slot.__get__(node)


def code_of(node: object) -> Parts:
    """Yield what a function refers to. For any other object, yield the methods of its classes."""
    if type(node) is types.MethodType:
        yield "function", node.__func__
    elif type(node) is types.FunctionType:
        if _is_users_function(node):
            yield from _references_of(node)
        elif "__wrapped__" in vars(node):  # It is a library's decorator, such as torch.no_grad.
            yield "wrapped", vars(node)["__wrapped__"]
    else:
        for cls in type(node).__mro__:
            if cls.__module__.partition(".")[0] not in _LIBRARIES:
                for label, value in list(vars(cls).items()):
                    if type(value) is types.FunctionType:
                        yield label, value


def _references_of(function: types.FunctionType) -> Parts:
    """Yield the variables of a function's closure, its defaults, and the globals that it reads."""
    cells = function.__closure__ or ()
    for label, cell in zip(function.__code__.co_freevars, cells, strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield label, cell.cell_contents
    yield "defaults[0]", function.__defaults__
    yield "defaults[1]", function.__kwdefaults__
    global_names, all_names = names_in(function.__code__)
    yield from _look_up_names(function.__globals__, global_names, all_names, "")


def _look_up_names(
    namespace: dict[str, object], names: list[str], attribute_names: list[str], prefix: str
) -> Parts:
    """Yield the values of `names`. In a module of the user's, look up `attribute_names` too."""
    for name in dict.fromkeys(names):
        if name not in namespace:
            continue
        value = namespace[name]
        yield prefix + name, value
        if type(value) is not types.ModuleType:
            continue
        if is_users(value.__name__) and prefix.count(".") < _MAX_MODULE_DEPTH:
            inner_prefix = f"{prefix}{name}."
            yield from _look_up_names(vars(value), attribute_names, attribute_names, inner_prefix)


def _is_users_function(function: types.FunctionType) -> bool:
    return not is_installed(function.__code__.co_filename)


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that `code` reads, and all the names that it uses, attributes included."""
    instructions = dis.get_instructions(code)
    global_names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    all_names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_global_names, inner_names = names_in(constant)
            global_names += inner_global_names
            all_names += inner_names
    return global_names, all_names


def imported_by(function: types.FunctionType) -> dict[str, object]:
    """Return the modules that a function's own code imports, or None for one not yet imported."""
    package = function.__globals__.get("__package__")
    names = (name for name in _imports(function.__code__) if package or not name.startswith("."))
    absolute_names = (importlib.util.resolve_name(name, package) for name in names)
    return {name: sys.modules.get(name) for name in absolute_names}


@functools.lru_cache(1024)
def _imports(code: types.CodeType) -> list[str]:
    """Return the names that `code` imports. A relative one starts with its dots."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # The number of dots is loaded two steps before an import.
    pairs = zip(steps, steps[2:], strict=False)
    names = [
        "." * dots.argval + step.argval for dots, step in pairs if step.opname == "IMPORT_NAME"
    ]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _imports(constant)
    return names


def names_any(root: object, names: set[str]) -> bool:
    """Whether the user's code that `root` leads to, constructors aside, uses one of `names`."""

    def uses_a_name(node: object) -> bool:
        if type(node) is not types.FunctionType:
            return False
        if not _is_users_function(node) or node.__name__ == "__init__":
            return False
        _, used = names_in(node.__code__)
        return not names.isdisjoint(used)

    return any(True for _ in find_reachable(uses_a_name, root, "", in_code=True))


def is_users(module: str) -> bool:
    """Whether the module of this name is the user's own, and not an installed one."""
    if module == "__main__":
        return True
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    location = namespace.get("__file__")
    if not location:  # A namespace package has only directories.
        location = next(iter(namespace.get("__path__", ())), None)
    return location is not None and not is_installed(location)


@functools.cache
def is_installed(file: str) -> bool:
    """Return whether the file is Python's own, or in a folder that packages are installed into."""
    if file.startswith(_STANDARD_LIBRARY):
        return True
    for folder in Path(file).parents:
        if folder.name in ("site-packages", "dist-packages"):
            return True
        # `pip install --target` can install packages into a folder of any name.
        if str(folder) in sys.path and any(folder.glob("*.dist-info")):
            return True
    return False
