"""Noticing that a dataset has been changed, which makes its cached samples stale.

Note [Whose change it is]
A dataset may count its calls, or open a file on first use. What changes while it loads is taken to
be its own bookkeeping, and any other change to be the caller's. Attributes, globals and small
containers are quick to compare, so that is done for each batch. Large ones have a checksum, which
is compared between epochs.
"""

import array
import contextlib
import copy
import ctypes
import dataclasses
import functools
import itertools
import multiprocessing.synchronize
import operator
import os
import pathlib
import pickle
import threading
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Sized
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch

from shim import interrupts, introspection
from shim.introspection import Parts
from shim.patches import torch_data
from shim.sampling import generators

_VALUES = (str, bytes, int, float, complex, types.NoneType, np.generic, range, pathlib.PurePath)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_CTYPES = (ctypes.Array, ctypes.c_int.__mro__[1])
_BUFFERS = (np.ndarray, torch.Tensor, bytearray, array.array, *_CTYPES)
_EVENTS = (threading.Event, multiprocessing.synchronize.Event)
# Their objects change by themselves, and decide no sample.
_PLUMBING = ("asyncio", "concurrent", "http", "logging", "queue", "socket", "ssl", "threading")
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers")
_SMALL_ITEMS, _SMALL_BYTES = 4096, 64 << 10
_HUGE_BYTES = 1 << 30  # Such an array takes seconds to read, and may well be a file.
_CHUNK_ITEMS = 4096


@dataclasses.dataclass(slots=True)
class _Place:
    """Some of one object's contents."""

    path: str
    read: Callable[[], Sequence[Any]]
    labels: Sequence[str]
    node: object
    is_shared: bool
    seen: Sequence[Any]

    def change(self) -> str | None:
        now = self.read()
        if len(now) != len(self.seen):
            return self.path
        if all(map(operator.is_, now, self.seen)):
            return None
        for new, old, label in zip(now, self.seen, [*self.labels, *[""] * len(now)], strict=False):
            is_equal = type(new) is type(old) and issubclass(type(new), _VALUES) and new == old
            if not (new is old or is_equal):
                return self.path + label
        return None


class DatasetWatch:
    """All that can be reached from a dataset: attributes, classes, closures and globals."""

    def __init__(self, dataset: object) -> None:
        self.dataset = dataset
        self._checksums: dict[int, tuple[object, int | None]] = {}
        self._has_new_data = False  # The dataset has made or changed something large itself.
        self._walk()

    def _walk(self) -> None:
        self._generators: list[Any] = []
        self._places: list[_Place] = []
        self._large: dict[str, object] = {}
        self._nodes: dict[int, object] = {}
        roots = {"dataset": self.dataset}
        if introspection.names_any(self.dataset, {"environ", "getenv"}):
            roots["os.environ"] = os.environ
        for _ in introspection.walk(roots, self._watch_object, _is_value, self._nodes):
            pass  # `_watch_object` records each object as the walk asks for its parts.
        # That search also looks at the attributes of other libraries' classes.
        found = [*self._generators, *generators.reachable(self.dataset, "", in_code=True).values()]
        self.generators = {str(id(each)): each for each in found if generators.is_on_cpu(each)}

    def change(self) -> str | None:
        """The path of something that the caller has changed. It is quick."""
        return next(filter(None, map(_Place.change, self._places)), None)

    def change_in_data(self) -> str | None:
        """Likewise for the large containers, since the last call."""
        before, self._checksums, changed = self._checksums, {}, None
        for path, node in self._large.items():
            self._checksums[id(node)] = now = node, self._checksum(node)
            if before.get(id(node), now)[1] != now[1]:
                changed = path
        return changed

    def accept(self, shared_only: bool = False) -> None:
        """The dataset has been loading. With `shared_only`, in other processes."""
        changed = [p for p in self._places if (p.is_shared or not shared_only) and p.change()]
        for place in changed:
            self._checksums.pop(id(place.node), None)
            place.seen = place.read()
        if changed and not shared_only:
            self._walk()
            self._has_new_data = True

    def end_epoch(self, has_workers: bool) -> None:
        if has_workers:
            self.accept(shared_only=True)
        for node in self._large.values() if self._has_new_data else ():
            if id(node) not in self._checksums:
                self._checksums[id(node)] = node, self._checksum(node)
        self._has_new_data = False

    def _watch_object(self, node: Any, path: str) -> Parts:
        """Start to watch the contents of one object, and yield the parts to watch in turn."""
        cls = type(node)
        package = str(cls.__module__).partition(".")[0]
        if generators.can_be_seeded(node):
            self._generators.append(node)
        elif issubclass(cls, _BUFFERS):
            self._watch_buffer(node, path)
        elif issubclass(cls, _EVENTS):
            self._add(path, lambda: [node.is_set()], node)
        elif package == "pandas" or issubclass(cls, BaseProxy):
            self._large[path] = node
        elif package not in _PLUMBING and not _is_a_trainer(cls):
            if issubclass(cls, (dict, *_SEQUENCES)):
                yield from self._watch_items(node, path)
            for read in _readers(node):
                contents = read()
                labels = [f".{label}" for label in contents]
                self._add(path, functools.partial(_values, read), node, labels)
                yield from zip(labels, contents.values(), strict=True)
            yield "", cls

    def _add(
        self,
        path: str,
        read: Callable[[], Sequence[Any]],
        node: object,
        labels: Sequence[str] = (),
        is_shared: bool = False,
    ) -> None:
        self._places.append(_Place(path, read, labels, node, is_shared, read()))

    def _watch_items(self, node: Any, path: str) -> Parts:
        if not isinstance(node, tuple | frozenset):
            self._add(path, functools.partial(_items, node), node)
        if len(node) > introspection.LONG:
            self._large[path] = node
            # The checksum covers the contents of the items, but not the code of their classes.
            first_items = itertools.islice(_stored_items(node), _SMALL_ITEMS)
            for cls in set(map(type, first_items)):
                yield "[0]", cls
            first_item = next(iter(_stored_items(node)), None)
            if not generators.reachable(first_item, ""):
                return
        for index, item in enumerate(list(_stored_items(node))):
            yield f"[{index}]", item

    def _watch_buffer(self, node: Any, path: str) -> None:
        if torch.nn.parameter.is_lazy(node):
            return
        if isinstance(node, torch.Tensor):
            self._add(path, lambda: [torch_data.version(node)], node)
        if (data := _as_array(node)) is None:
            return
        if data.nbytes > _SMALL_BYTES or data.dtype.hasobject:
            self._large[path] = node
        else:
            self._add(path, functools.partial(_bytes, node), node, (), _is_shared(node))

    def _checksum(self, node: Any) -> int | None:
        total = _Checksum()
        try:
            if isinstance(node, (dict, *_SEQUENCES)):
                # In chunks, since a pickler remembers every object that it has met.
                items = itertools.chain(_stored_items(node), node if isinstance(node, dict) else ())
                while chunk := list(itertools.islice(items, _CHUNK_ITEMS)):
                    _Contents(total, self._nodes).dump(chunk)
            elif isinstance(node, _BUFFERS):
                _Contents(total, {}).dump([node])
            elif isinstance(node, BaseProxy):
                _Contents(total, {}).dump([_fetched(node)])
            else:
                pickle.dump(node, total, pickle.HIGHEST_PROTOCOL)
        except Exception:
            interrupts.pass_on()
            return None
        return total.value


def _fetched(proxy: Any) -> object:
    """What a manager holds for it. Of a long container, which may be gigabytes, only the length."""
    if isinstance(proxy, Sized) and len(proxy) > introspection.LONG:
        return len(proxy)
    return proxy.is_set() if hasattr(type(proxy), "is_set") else copy.deepcopy(proxy)


def _is_value(cls: type) -> bool:
    return issubclass(cls, _VALUES)


def _stored_items(node: Any) -> Iterable[Any]:
    """Past any override, which might load something."""
    if isinstance(node, dict):
        return dict.values(node)
    return next(kind for kind in _SEQUENCES if isinstance(node, kind)).__iter__(node)


def _items(node: Any) -> Sequence[Any]:
    if len(node) > _SMALL_ITEMS:
        return [len(node)]
    return [*_stored_items(node), *(node if isinstance(node, dict) else ())]


def _values(read: Callable[[], dict[str, Any]]) -> Sequence[Any]:
    return list(read().values())


def _readers(node: Any) -> list[Callable[[], dict[str, Any]]]:
    """Each gives some of the things that `node` refers to, by name."""
    if isinstance(node, types.FunctionType):
        return [lambda: dict(introspection.code_of(node))]
    if isinstance(node, types.MethodType | types.BuiltinMethodType):
        return [lambda: {"self": node.__self__, "function": getattr(node, "__func__", None)}]
    if isinstance(node, property | staticmethod | classmethod):
        return [lambda: {"function": node.fget if isinstance(node, property) else node.__func__}]
    if isinstance(node, functools.partial):
        return [lambda: {"func": node.func, "args": node.args, "keywords": node.keywords}]
    if isinstance(node, type):
        own = [cls for cls in node.__mro__ if introspection.is_users(cls.__module__)]
        return [functools.partial(_of_class, cls) for cls in own]
    if isinstance(node, types.ModuleType):
        return [functools.partial(_settings_of, node)] * introspection.is_users(node.__name__)
    readers = [lambda: dict(introspection.slots(node))] if hasattr(type(node), "__slots__") else []
    with contextlib.suppress(AttributeError):
        readers.append(object.__getattribute__(node, "__dict__").copy)
    return readers


def _is_a_trainer(cls: type) -> bool:
    """It leads to the whole program, which changes at every step."""
    is_libraries = (str(base.__module__).partition(".")[0] in _FRAMEWORKS for base in cls.__mro__)
    names = {base.__name__ for base in itertools.compress(cls.__mro__, is_libraries)}
    return "Trainer" in names or issubclass(cls, torch.utils.data.DataLoader)


def _settings_of(module: types.ModuleType) -> dict[str, Any]:
    """A script's own globals are too many, and count only where its code reads them."""
    items = () if module.__name__ == "__main__" else vars(module).items()
    return {n: v for n, v in items if n[:2] != "__" and not isinstance(v, types.ModuleType)}


def _of_class(cls: type) -> dict[str, Any]:
    # Python itself adds some special names late. A constructor's globals decide nothing any more.
    special = ("__getitem__", "__getitems__", "__call__", "__getattr__")
    return {name: v for name, v in vars(cls).items() if name[-2:] != "__" or name in special}


def _as_array(node: Any) -> Any:
    """None if its contents are not to be read."""
    if isinstance(node, torch.Tensor):
        is_lazy = torch.nn.parameter.is_lazy(node)
        if is_lazy or not torch_data.is_plain(node) or node.is_conj() or node.is_neg():
            return None
        stand_in = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        node = torch.Tensor.as_subclass(node.detach(), torch.Tensor)
        # Not `numpy`, after which the tensor can no longer be resized.
        data = np.from_dlpack(node.view(stand_in.get(node.itemsize, node.dtype)))
    else:
        data = node if isinstance(node, np.ndarray) else np.frombuffer(node, np.uint8)
    is_file = isinstance(data, np.memmap) or isinstance(data.base, np.memmap)
    return None if is_file or data.nbytes > _HUGE_BYTES else data


def _bytes(node: Any) -> Sequence[Any]:
    data = _as_array(node)
    return [] if data is None else [data.tobytes(), *data.shape]


def _is_shared(node: Any) -> bool:
    return isinstance(node, _CTYPES) or bool(getattr(node, "is_shared", bool)())


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(
            data.raw() if type(data) is pickle.PickleBuffer else data, self.value
        )


class _Contents(pickle.Pickler):
    """Never read back. It runs none of the objects' own pickling code, which may close a file."""

    def __init__(self, total: _Checksum, watched: dict[int, object]) -> None:
        super().__init__(total, pickle.HIGHEST_PROTOCOL)
        self._watched = watched

    def reducer_override(self, obj: Any) -> Any:
        if obj is object or obj is list:
            return NotImplemented
        state: object
        if id(obj) in self._watched or isinstance(
            obj, type | types.FunctionType | types.ModuleType
        ):
            state = id(obj)
        elif isinstance(obj, _VALUES):
            state = repr(obj)
        elif isinstance(obj, _BUFFERS) and (data := _as_array(obj)) is not None:
            contents = data.tolist() if data.dtype.hasobject else _crc(data)
            state = data.shape, contents
        elif issubclass(type(obj), (dict, *_SEQUENCES)):  # Its `__class__` may be a false claim.
            state = list(_stored_items(obj)), list(obj) if isinstance(obj, dict) else None
        else:
            state = [read() for read in _readers(obj)] or id(obj)
        return object, (), [state]


def _crc(data: Any) -> int:
    total, flags = 0, ["buffered", "external_loop", "zerosize_ok"]
    for chunk in np.nditer(data, flags, buffersize=1 << 16):  # type: ignore[arg-type]
        total = zlib.crc32(chunk.tobytes(), total)  # type: ignore[attr-defined]
    return total
