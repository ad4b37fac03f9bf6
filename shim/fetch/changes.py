"""Noticing that a dataset has been changed, which makes its cached samples stale.

Note [Whose change it is]
A dataset may count its calls, or open a file on first use. What changes while it loads is taken to
be its own bookkeeping, and any other change to be the caller's. Attributes, globals and small
containers are quick to compare, so that is done for each batch. Large ones have a checksum, which
is compared between epochs. A dataset that leads to anything else cannot be watched: watchable.py
says what it may hold and call.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from shim import interrupts, introspection
from shim.fetch import checksums, references, watchable
from shim.fetch.checksums import BUFFERS, SEQUENCES, Checksummer, Unwatchable, stored_items
from shim.introspection import Parts
from shim.patches import tokenizers, torch_data
from shim.sampling import generators

_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers")
# A container or a buffer of up to this size is compared for each batch.
_SMALL_ITEMS = 4096
_SMALL_BYTES = 64 << 10
# A dataset that leads to more objects than this leads to much of the program.
_MAX_OBJECTS = 5000
# What these methods read decides no sample, unless the dataset builds objects of their class.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")

_MEMOIZED = type(functools.cache(len))

# A reader returns the present values of some of the things that an object refers to, by name.
_Reader = Callable[[], dict[str, object]]


@dataclasses.dataclass(slots=True)
class _Snapshot:
    """Some of one object's contents as they were last seen, and a way to read them again."""

    path: str
    read: Callable[[], Sequence[object]]
    labels: Sequence[str]  # These name the values that `read` returns, if they have names.
    node: object
    seen: Sequence[object]

    def change(self) -> str | None:
        """Return the path of the first value that is not as it was seen, if there is one."""
        now = self.read()
        if len(now) != len(self.seen):
            return self.path
        if all(map(operator.is_, now, self.seen)):
            return None
        for new, old, label in itertools.zip_longest(now, self.seen, self.labels, fillvalue=""):
            is_equal = type(new) is type(old) and _is_value(type(new)) and new == old
            if not (new is old or is_equal):
                return self.path + label
        return None


class DatasetWatch:
    """Watches all that a dataset leads to: attributes, classes, closures and globals.

    It only reads those objects. `refusal` names the first one whose changes it could not see. The
    search ends there, unless it `is_thorough`.
    """

    def __init__(self, dataset: object, is_thorough: bool = False, name: str = "dataset") -> None:
        self._name = name
        self.dataset = dataset
        self._is_thorough = is_thorough
        self.refusal = ""
        # By id, this has each large object and its checksum. Holding the object reserves its id.
        self._checksums: dict[int, tuple[object, int]] = {}
        self._code_in_data: dict[int, object] = {}  # The checksums have met these.
        self._take_snapshots()

    def _take_snapshots(self) -> None:
        self.generators: list[object] = []
        self._snapshots: list[_Snapshot] = []
        self._large: list[tuple[str, object]] = []  # Each has its path, which may not be unique.
        self._nodes: dict[int, object] = {}
        self._classes: set[int] = set()
        self._watch_all(self.dataset)
        # A checksum passes over these. They must stay the same while more objects are watched.
        self._held = dict(self._nodes)
        self._watch_all(tuple(self._code_in_data.values()))

    def _watch_all(self, root: object) -> None:
        # A refusal is mostly near the dataset, and reading code that lies further off is slow.
        walk = introspection.walk(
            {self._name: root}, self._parts_of, _is_value, self._nodes, np.inf, breadth_first=True
        )
        for _ in walk:  # `_parts_of` records each object as the walk asks for its parts.
            if len(self._nodes) > _MAX_OBJECTS:
                self._refuse(self._name, "leads to too many objects")
                return
            if self.refusal and not self._is_thorough:
                return

    def _refuse(self, path: str, why: object) -> None:
        self.refusal = self.refusal or f"{path} {why}"

    def change(self) -> str | None:
        """Return the path of something small that the caller has changed. This is quick."""
        changes = map(_Snapshot.change, self._snapshots)
        return next(filter(None, changes), None)

    @property
    def has_unchecked_data(self) -> bool:
        return any(id(node) not in self._checksums for _, node in self._large)

    def change_in_data(self, seconds: float, is_only_new: bool = False) -> str | None:
        """Return the path of a large container that has changed since the last call, if any has.

        It is a refusal if that takes more than `seconds`. With `is_only_new`, this only records
        the containers that have no checksum yet.
        """
        checksummer = Checksummer(self._held, seconds)
        before = self._checksums
        self._checksums = {}
        changed = None
        for path, node in self._large:
            _, old = before.get(id(node), (None, None))
            try:
                new = old if is_only_new and old is not None else checksummer.of(node)
            except Exception as error:
                interrupts.pass_on()
                self._refuse(path, error if type(error) is Unwatchable else "cannot be read")
                return None
            self._checksums[id(node)] = (node, new)
            if old not in (None, new):
                changed = path
        new_code = {
            key: each for key, each in checksummer.code.items() if key not in self._code_in_data
        }
        if new_code:
            self._code_in_data |= new_code
            self._watch_all(tuple(new_code.values()))
        return changed

    def accept(self) -> str | None:
        """Take the changes so far to be the dataset's own, and return the path of one, if any."""
        changed = [snapshot for snapshot in self._snapshots if snapshot.change()]
        if not changed:
            return None
        path = changed[0].change()
        for snapshot in changed:
            self._checksums.pop(id(snapshot.node), None)
        self._take_snapshots()
        return path

    def _parts_of(self, node: Any, path: str) -> Parts:
        try:
            return iter(list(self._watch_object(node, path)))
        except Exception as error:
            interrupts.pass_on()
            self._refuse(path, error if type(error) is Unwatchable else "cannot be read")
            return iter(())

    def _watch_object(self, node: Any, path: str) -> Parts:
        """Start to watch the contents of one object, and yield the parts to watch in turn."""
        cls = type(node)
        if watchable.is_inert(cls):
            return
        if cls is references.Unseen:
            raise Unwatchable(f"uses {node.name}")
        if generators.can_be_seeded(node) and generators.is_on_cpu(node):
            self.generators.append(node)
        elif issubclass(cls, BUFFERS):
            self._watch_buffer(node, path)
        elif cls is threading.Event:
            self._add(path, lambda: [node.is_set()], node)
        elif tokenizers.is_added_token(node):
            self._add(path, lambda: [repr(node)], node)
        elif watchable.package_of(cls.__module__) == "pandas" or tokenizers.is_tokenizer(node):
            self._large.append((path, node))
        elif issubclass(cls, types.ModuleType):
            _require_known_module(node)
        elif cls is types.BuiltinFunctionType or cls is np.ufunc or _is_librarys_callable(node):
            yield from _parts_of_native_function(node)
        elif issubclass(cls, type) or (watchable.is_transparent(cls) and not _is_a_trainer(cls)):
            yield from self._watch_holder(node, path)
        else:
            raise Unwatchable(f"is a {cls.__name__}")

    def _watch_holder(self, node: Any, path: str) -> Parts:
        cls = type(node)
        if issubclass(cls, (dict, *SEQUENCES)):
            yield from self._watch_items(node, path)
        if cls is _MEMOIZED:  # What it holds cannot be read, but a miss shows that it has changed.
            self._add(path, lambda: [node.cache_info().misses], node)
        for read in _readers(node):
            yield from self._watch_names(read, path, node)
        # The class of an object that exists is not watched as one that the code may call.
        if not issubclass(cls, type) and id(cls) not in self._classes:
            self._classes.add(id(cls))
            for base in _bases_to_watch(cls):
                yield from self._watch_names(
                    functools.partial(_class_attributes, base, False), path
                )

    def _watch_names(self, read: _Reader, path: str, node: object = None) -> Parts:
        contents = read()
        labels = [f".{label}" for label in contents]
        self._add(path, functools.partial(_values, read), node, labels)
        yield from zip(labels, contents.values(), strict=True)

    def _add(
        self,
        path: str,
        read: Callable[[], Sequence[object]],
        node: object,
        labels: Sequence[str] = (),
    ) -> None:
        self._snapshots.append(_Snapshot(path, read, labels, node, read()))

    def _watch_items(self, node: Any, path: str) -> Parts:
        if not isinstance(node, tuple | frozenset):
            self._add(path, functools.partial(_items, node), node)
        if len(node) > introspection.LONG:
            self._large.append((path, node))
            return
        for index, item in enumerate(list(stored_items(node))):
            yield f"[{index}]", item

    def _watch_buffer(self, node: Any, path: str) -> None:
        data = checksums.as_array(node)
        if isinstance(node, torch.Tensor) and data.size:
            self._add(path, lambda: [torch_data.version(node)], node)
        if data.nbytes > _SMALL_BYTES or data.dtype.hasobject:
            self._large.append((path, node))
        else:
            self._add(path, functools.partial(_bytes, node), node)


def _is_value(cls: type) -> bool:
    return issubclass(cls, watchable.VALUES)


def _items(node: Any) -> Sequence[object]:
    """Return a small container's values and keys, or only the length of a larger one."""
    if len(node) > _SMALL_ITEMS:
        return [len(node)]
    keys = node if isinstance(node, dict) else ()
    return [*stored_items(node), *keys]


def _bytes(node: object) -> Sequence[object]:
    try:
        data = checksums.as_array(node)
    except Unwatchable:  # It has been moved to shared memory since.
        return []
    return [data.tobytes(), *data.shape]


def _values(read: _Reader) -> Sequence[object]:
    return list(read().values())


def _is_a_trainer(cls: type) -> bool:
    """Whether this is a trainer or a loader, which leads to the whole, ever-changing program."""
    for base in cls.__mro__:
        if base.__name__ == "Trainer" and watchable.package_of(base.__module__) in _FRAMEWORKS:
            return True
    return issubclass(cls, torch.utils.data.DataLoader)


def _require_known_module(module: types.ModuleType) -> None:
    """Raise for a module that is held as a value, since any of its names might be read."""
    if not watchable.is_known_library(module.__name__) or module.__name__ in ("os", "time"):
        raise Unwatchable(f"is the module {module.__name__}")


def _is_librarys_callable(node: object) -> bool:
    """Whether this is one of the objects that NumPy has in place of functions."""
    cls = type(node)
    is_numpys = watchable.package_of(cls.__module__) == "numpy"
    return is_numpys and callable(node) and not watchable.is_transparent(cls)


def _parts_of_native_function(function: Any) -> Parts:
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, types.ModuleType):
        yield ".self", owner
        return
    module = "numpy" if type(function) is np.ufunc else getattr(function, "__module__", None)
    _require_known_function(str(module), function.__name__)


def _require_known_function(module: str, name: str) -> None:
    if not watchable.is_known_library(module) or watchable.is_unseen_function(module, name):
        raise Unwatchable(f"is {module}.{name}")


def _readers(node: Any) -> list[_Reader]:
    """Return the readers that together give everything that `node` refers to by name."""
    cls = type(node)
    if cls is types.FunctionType:
        return _readers_of_function(node)
    if cls is types.MethodType:
        return [lambda: {"self": node.__self__, "function": node.__func__}]
    if issubclass(cls, property):
        return [lambda: {"function": node.fget}]
    if issubclass(cls, staticmethod | classmethod):
        return [lambda: {"function": node.__func__}]
    if issubclass(cls, functools.partial):
        return [lambda: {"func": node.func, "args": node.args, "keywords": node.keywords}]
    if issubclass(cls, type):
        return [functools.partial(_class_attributes, base, True) for base in _bases_to_watch(node)]
    readers: list[_Reader] = []
    if hasattr(cls, "__slots__"):
        readers.append(lambda: dict(introspection.slots(node)))
    with contextlib.suppress(AttributeError):
        readers.append(object.__getattribute__(node, "__dict__").copy)
    return readers


def _bases_to_watch(cls: type) -> list[type]:
    if watchable.is_known_library(cls.__module__):
        _require_known_function(cls.__module__, cls.__name__)
    bases = [base for base in cls.__mro__ if not watchable.is_known_library(base.__module__)]
    is_data = issubclass(cls, (Exception, *BUFFERS, *watchable.VALUES))
    if bases and not (is_data or watchable.is_transparent(cls)):
        raise Unwatchable(f"is the class {cls.__name__}")
    return bases


def _class_attributes(cls: type, has_constructors: bool) -> dict[str, object]:
    """Special names other than methods are left out, since Python itself adds some of them late."""
    found = {}
    for name, value in vars(cls).items():
        is_method = type(value) is types.FunctionType
        if name[-2:] != "__" or (is_method and (has_constructors or name not in _CONSTRUCTORS)):
            found[name] = value
    return found


def _readers_of_function(function: types.FunctionType) -> list[_Reader]:
    module = str(function.__globals__.get("__name__"))
    if not watchable.is_known_library(module):
        return [functools.partial(references.of, function)]
    _require_known_function(module, function.__name__)
    # A library's decorator, such as `torch.no_grad`, holds the user's function.
    return [lambda: {"wrapped": vars(function).get("__wrapped__")}]
