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
import numpy.typing as npt
import torch

from shim import interrupts, introspection
from shim.introspection import Parts
from shim.patches import torch_data
from shim.sampling import generators

_VALUES = (str, bytes, int, float, complex, types.NoneType, np.generic, range, pathlib.PurePath)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_CTYPES = (ctypes.Array, ctypes.c_int.__mro__[1])  # The second is the base of ctypes' scalars.
_BUFFERS = (np.ndarray, torch.Tensor, bytearray, array.array, *_CTYPES)
_EVENTS = (threading.Event, multiprocessing.synchronize.Event)
# The objects of these packages change by themselves, and decide no sample.
_UNWATCHED = ("asyncio", "concurrent", "http", "logging", "queue", "socket", "ssl", "threading")
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers")
# A container or a buffer of up to this size is compared for each batch.
_SMALL_ITEMS = 4096
_SMALL_BYTES = 64 << 10
_HUGE_BYTES = 1 << 30  # A larger array takes seconds to read, and may well be a file.
_CHUNK_ITEMS = 4096

# A reader returns the present values of some of the things that an object refers to, by name.
_Reader = Callable[[], dict[str, object]]


@dataclasses.dataclass(slots=True)
class _Snapshot:
    """Some of one object's contents as they were last seen, and a way to read them again."""

    path: str
    read: Callable[[], Sequence[object]]
    labels: Sequence[str]  # These name the values that `read` returns, if they have names.
    node: object
    is_shared: bool  # The contents are in shared memory, where a worker can change them.
    seen: Sequence[object]

    def change(self) -> str | None:
        """Return the path of the first value that is not as it was seen, if there is one."""
        now = self.read()
        if len(now) != len(self.seen):
            return self.path
        if all(map(operator.is_, now, self.seen)):
            return None
        for new, old, label in itertools.zip_longest(now, self.seen, self.labels, fillvalue=""):
            is_equal = type(new) is type(old) and issubclass(type(new), _VALUES) and new == old
            if not (new is old or is_equal):
                return self.path + label
        return None


class DatasetWatch:
    """Watches all that a dataset leads to: attributes, classes, closures and globals."""

    def __init__(self, dataset: object) -> None:
        self.dataset = dataset
        # By id, this has each large object and its checksum. Holding the object reserves its id.
        self._checksums: dict[int, tuple[object, int | None]] = {}
        self._has_new_data = False  # The dataset has made or changed something large itself.
        self._take_snapshots()

    def _take_snapshots(self) -> None:
        self._generators: list[object] = []
        self._snapshots: list[_Snapshot] = []
        self._large: dict[str, object] = {}
        self._nodes: dict[int, object] = {}
        roots = {"dataset": self.dataset}
        if introspection.names_any(self.dataset, {"environ", "getenv"}):
            roots["os.environ"] = os.environ
        for _ in introspection.walk(roots, self._watch_object, _is_value, self._nodes):
            pass  # `_watch_object` records each object as the walk asks for its parts.
        # Unlike the walk above, this search also looks at the attributes of libraries' classes.
        searched = generators.reachable(self.dataset, "", in_code=True)
        found = [*self._generators, *searched.values()]
        self.generators = {str(id(each)): each for each in found if generators.is_on_cpu(each)}

    def change(self) -> str | None:
        """Return the path of something small that the caller has changed. This is quick."""
        changes = map(_Snapshot.change, self._snapshots)
        return next(filter(None, changes), None)

    def change_in_data(self) -> str | None:
        """Return the path of a large container that has changed since the last call, if any has."""
        before = self._checksums
        self._checksums = {}
        changed = None
        for path, node in self._large.items():
            checksum = self._checksum(node)
            self._checksums[id(node)] = (node, checksum)
            if id(node) in before:
                _, old_checksum = before[id(node)]
                if checksum != old_checksum:
                    changed = path
        return changed

    def accept(self, shared_only: bool = False) -> None:
        """Take the changes so far to be the dataset's own, because it has been loading.

        With `shared_only`, it was loading in other processes, which can change only shared memory.
        """
        snapshots = self._snapshots
        if shared_only:
            snapshots = [snapshot for snapshot in snapshots if snapshot.is_shared]
        changed = [snapshot for snapshot in snapshots if snapshot.change()]
        for snapshot in changed:
            self._checksums.pop(id(snapshot.node), None)
            snapshot.seen = snapshot.read()
        if changed and not shared_only:
            self._take_snapshots()
            self._has_new_data = True

    def end_epoch(self, has_workers: bool) -> None:
        """Record what the dataset changed during the epoch, before the caller can change more."""
        if has_workers:
            self.accept(shared_only=True)
        if self._has_new_data:
            for node in self._large.values():
                if id(node) not in self._checksums:
                    self._checksums[id(node)] = (node, self._checksum(node))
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
        elif package not in _UNWATCHED and not _is_a_trainer(cls):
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
        read: Callable[[], Sequence[object]],
        node: object,
        labels: Sequence[str] = (),
        is_shared: bool = False,
    ) -> None:
        self._snapshots.append(_Snapshot(path, read, labels, node, is_shared, read()))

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
        data = _as_array(node)
        if data is None:
            return
        if data.nbytes > _SMALL_BYTES or data.dtype.hasobject:
            self._large[path] = node
        else:
            self._add(path, functools.partial(_bytes, node), node, is_shared=_is_shared(node))

    def _checksum(self, node: object) -> int | None:
        """Return a checksum of a large object's contents, or None if they cannot be read."""
        total = _Checksum()
        try:
            if isinstance(node, (dict, *_SEQUENCES)):
                keys = node if isinstance(node, dict) else ()
                items = itertools.chain(_stored_items(node), keys)
                # Each chunk has a new pickler, since one remembers every object that it has met.
                while chunk := list(itertools.islice(items, _CHUNK_ITEMS)):
                    _ChecksumPickler(total, self._nodes).dump(chunk)
            elif isinstance(node, _BUFFERS):
                _ChecksumPickler(total, {}).dump([node])
            elif isinstance(node, BaseProxy):
                _ChecksumPickler(total, {}).dump([_proxy_contents(node)])
            else:
                pickle.dump(node, total, pickle.HIGHEST_PROTOCOL)
        except Exception:
            interrupts.pass_on()
            return None
        return total.value


def _proxy_contents(proxy: Any) -> object:
    """Fetch what a manager holds for a proxy.

    A long container may take gigabytes, so only its length is fetched.
    """
    if isinstance(proxy, Sized) and len(proxy) > introspection.LONG:
        return len(proxy)
    if hasattr(type(proxy), "is_set"):
        return proxy.is_set()
    return copy.deepcopy(proxy)


def _is_value(cls: type) -> bool:
    return issubclass(cls, _VALUES)


def _stored_items(node: Any) -> Iterable[object]:
    """Return a container's values without a subclass's overrides, which might load something."""
    if isinstance(node, dict):
        return dict.values(node)
    base = next(kind for kind in _SEQUENCES if isinstance(node, kind))
    return base.__iter__(node)


def _items(node: Any) -> Sequence[object]:
    """Return a small container's values and keys, or only the length of a larger one."""
    if len(node) > _SMALL_ITEMS:
        return [len(node)]
    keys = node if isinstance(node, dict) else ()
    return [*_stored_items(node), *keys]


def _values(read: _Reader) -> Sequence[object]:
    return list(read().values())


def _readers(node: object) -> list[_Reader]:
    """Return the readers that together give everything that `node` refers to by name."""
    if isinstance(node, types.FunctionType):
        return [lambda: dict(introspection.code_of(node))]
    if isinstance(node, types.MethodType | types.BuiltinMethodType):
        return [lambda: {"self": node.__self__, "function": getattr(node, "__func__", None)}]
    if isinstance(node, property):
        return [lambda: {"function": node.fget}]
    if isinstance(node, staticmethod | classmethod):
        return [lambda: {"function": node.__func__}]
    if isinstance(node, functools.partial):
        return [lambda: {"func": node.func, "args": node.args, "keywords": node.keywords}]
    if isinstance(node, type):
        users_classes = [cls for cls in node.__mro__ if introspection.is_users(cls.__module__)]
        return [functools.partial(_class_attributes, cls) for cls in users_classes]
    if isinstance(node, types.ModuleType):
        if not introspection.is_users(node.__name__):
            return []
        return [functools.partial(_module_attributes, node)]
    readers: list[_Reader] = []
    if hasattr(type(node), "__slots__"):
        readers.append(lambda: dict(introspection.slots(node)))
    with contextlib.suppress(AttributeError):
        readers.append(object.__getattribute__(node, "__dict__").copy)
    return readers


def _is_a_trainer(cls: type) -> bool:
    """Whether this is a trainer or a loader, which leads to the whole, ever-changing program."""
    for base in cls.__mro__:
        if base.__name__ == "Trainer" and str(base.__module__).partition(".")[0] in _FRAMEWORKS:
            return True
    return issubclass(cls, torch.utils.data.DataLoader)


def _module_attributes(module: types.ModuleType) -> dict[str, object]:
    if module.__name__ == "__main__":
        return {}  # A script's own globals are too many, and count only where its code reads them.
    return {
        name: value
        for name, value in vars(module).items()
        if name[:2] != "__" and not isinstance(value, types.ModuleType)
    }


def _class_attributes(cls: type) -> dict[str, object]:
    # Other special names are left out. Python itself adds some of them late, and the globals that
    # a constructor reads decide nothing any more.
    special = ("__getitem__", "__getitems__", "__call__", "__getattr__")
    return {
        name: value for name, value in vars(cls).items() if name[-2:] != "__" or name in special
    }


def _as_array(node: Any) -> npt.NDArray[Any] | None:
    """Return an array over a buffer's memory, or None if its contents are not to be read."""
    if isinstance(node, torch.Tensor):
        is_lazy = torch.nn.parameter.is_lazy(node)
        if is_lazy or not torch_data.is_plain(node) or node.is_conj() or node.is_neg():
            return None
        # NumPy lacks some of torch's dtypes, so the values are read as integers of their width.
        integer_dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        tensor = torch.Tensor.as_subclass(node.detach(), torch.Tensor)
        dtype = integer_dtypes.get(tensor.itemsize, tensor.dtype)
        # After a call to `Tensor.numpy`, the tensor could no longer be resized.
        data = np.from_dlpack(tensor.view(dtype))
    elif isinstance(node, np.ndarray):
        data = node
    else:
        data = np.frombuffer(node, np.uint8)
    is_file = isinstance(data, np.memmap) or isinstance(data.base, np.memmap)
    if is_file or data.nbytes > _HUGE_BYTES:
        return None
    return data


def _bytes(node: object) -> Sequence[object]:
    data = _as_array(node)
    return [] if data is None else [data.tobytes(), *data.shape]


def _is_shared(node: object) -> bool:
    if isinstance(node, _CTYPES):
        return True
    is_shared = getattr(node, "is_shared", None)
    return is_shared is not None and bool(is_shared())


class _Checksum:
    """A file for a pickler to write to, which keeps only the CRC of what was written."""

    value = 0

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        raw = data.raw() if type(data) is pickle.PickleBuffer else data
        self.value = zlib.crc32(raw, self.value)


class _ChecksumPickler(pickle.Pickler):
    """Writes the contents of objects to a checksum. Its output is never read back.

    It runs none of the objects' own pickling code, which may close a file.
    """

    def __init__(self, total: _Checksum, watched: dict[int, object]) -> None:
        super().__init__(total, pickle.HIGHEST_PROTOCOL)
        self._watched = watched

    def reducer_override(self, obj: Any) -> Any:
        if obj is object or obj is list:
            return NotImplemented
        state: object
        is_watched = id(obj) in self._watched
        if is_watched or isinstance(obj, type | types.FunctionType | types.ModuleType):
            state = id(obj)
        elif isinstance(obj, _VALUES):
            state = repr(obj)
        else:
            data = _as_array(obj) if isinstance(obj, _BUFFERS) else None
            if data is not None:
                contents = data.tolist() if data.dtype.hasobject else _crc(data)
                state = data.shape, contents
            elif issubclass(type(obj), (dict, *_SEQUENCES)):  # `__class__` may be a false claim.
                keys = list(obj) if isinstance(obj, dict) else None
                state = list(_stored_items(obj)), keys
            else:
                state = [read() for read in _readers(obj)] or id(obj)
        return object, (), [state]


def _crc(data: npt.NDArray[Any]) -> int:
    total = 0
    flags = ["buffered", "external_loop", "zerosize_ok"]
    for chunk in np.nditer(data, flags, buffersize=1 << 16):  # type: ignore[arg-type]
        total = zlib.crc32(chunk.tobytes(), total)  # type: ignore[attr-defined]
    return total
