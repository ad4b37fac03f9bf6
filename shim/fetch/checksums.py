"""Checksums of the large containers that a dataset holds, within a limit of time."""

import array
import ctypes
import itertools
import mmap
import pickle
import time
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shim import introspection
from shim.caching.checksum import checksum
from shim.fetch import watchable
from shim.patches import tokenizers, torch_data

SEQUENCES = (list, tuple, set, frozenset, deque)
BUFFERS = (np.ndarray, torch.Tensor, bytearray, array.array)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_CHUNK_ITEMS = 2048
_CHUNK_BYTES = 4 << 20


class Unwatchable(Exception):
    """A change to some object could not be seen. The message follows that object's path."""


def stored_items(node: Any) -> Iterable[object]:
    """Return a container's values without a subclass's overrides, which might load something."""
    if isinstance(node, dict):
        return dict.values(node)
    base = next(kind for kind in SEQUENCES if isinstance(node, kind))
    return base.__iter__(node)


def as_array(node: Any) -> npt.NDArray[Any]:
    """Return a plain array over a buffer's memory. Raise if another process may write to that."""
    if isinstance(node, torch.Tensor):
        return _array_of_tensor(node)
    if not isinstance(node, np.ndarray):
        return np.frombuffer(node, np.uint8)
    owner: Any = node
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    owner = owner.obj if isinstance(owner, memoryview) else owner
    if isinstance(owner, torch.Tensor):
        _array_of_tensor(owner)
    elif isinstance(owner, mmap.mmap | ctypes.Array):
        raise Unwatchable("is a view of a file or of shared memory")
    if type(node) not in (np.ndarray, np.recarray):
        raise Unwatchable(f"is a {type(node).__name__}")
    return np.asarray(node)


def _array_of_tensor(node: torch.Tensor) -> npt.NDArray[Any]:
    if torch.nn.parameter.is_lazy(node):
        return np.empty(0)
    if not torch_data.is_plain(node) or node.is_conj() or node.is_neg():
        raise Unwatchable("is not a plain tensor on the CPU")
    if node.untyped_storage().is_shared():  # type: ignore[no-untyped-call, unused-ignore]
        raise Unwatchable("is in shared memory")
    # NumPy lacks some of torch's dtypes, so the values are read as integers of their width.
    integer_dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    tensor = torch.Tensor.as_subclass(node.detach(), torch.Tensor)
    # After a call to `Tensor.numpy`, the tensor could no longer be resized.
    return np.from_dlpack(tensor.view(integer_dtypes.get(tensor.itemsize, tensor.dtype)))


class Checksummer:
    """Takes checksums until it has used `seconds` of the CPU, and then raises.

    `watched` has the objects that are watched by themselves, by id. `code` collects the classes and
    functions that are met, which must be watched too.
    """

    def __init__(self, watched: dict[int, object], seconds: float) -> None:
        self.watched = watched
        self.code: dict[int, object] = {}
        self._deadline = time.thread_time() + seconds
        self._total = 0

    def of(self, node: object) -> int:
        self._total = 0
        if isinstance(node, (dict, *SEQUENCES)):
            keys = node if isinstance(node, dict) else ()
            self._add_items(itertools.chain(stored_items(node), keys))
        else:
            _Pickler(self, root=node).dump(node)
        return self._total

    def _add_items(self, items: Iterable[object]) -> None:
        iterator = iter(items)
        # Each chunk has a new pickler, since one remembers every object that it has met.
        while chunk := list(itertools.islice(iterator, _CHUNK_ITEMS)):
            _Pickler(self).dump(chunk)

    def write(self, data: Any) -> None:
        """Add some bytes. A pickler calls this, as it would write to a file."""
        self._total = checksum(
            data.raw() if type(data) is pickle.PickleBuffer else data, self._total
        )
        if time.thread_time() > self._deadline:
            raise Unwatchable("takes too long to check for changes")

    def add_array(self, data: npt.NDArray[Any]) -> None:
        if data.dtype.hasobject:
            self._add_items(data.flat)
            return
        flags: Any = ["buffered", "external_loop", "zerosize_ok"]
        items = max(_CHUNK_BYTES // max(data.itemsize, 1), 1)
        chunk: Any
        for chunk in np.nditer(data, flags, buffersize=items):
            self.write(np.ascontiguousarray(chunk).view(np.uint8))


class _Pickler(pickle.Pickler):
    """Writes the contents of objects to a checksum. Its output is never read back.

    It runs none of the user's pickling code, which may close a file.
    """

    def __init__(self, total: Checksummer, root: object = None) -> None:
        super().__init__(total, pickle.HIGHEST_PROTOCOL)
        self._total = total
        self._root = root

    def reducer_override(self, obj: Any) -> Any:
        if obj is object:
            return NotImplemented
        return object, (), [self._state_of(obj)]

    def _state_of(self, obj: Any) -> object:
        total = self._total
        cls = type(obj)
        if issubclass(cls, _CODE):
            total.code[id(obj)] = obj
            return id(obj)
        if (id(obj) in total.watched and obj is not self._root) or watchable.is_inert(cls):
            return id(obj)
        if issubclass(cls, watchable.VALUES) or tokenizers.is_added_token(obj):
            return repr(obj)
        if issubclass(cls, BUFFERS):
            data = as_array(obj)
            total.add_array(data)
            return data.shape, data.dtype.str
        if tokenizers.is_tokenizer(obj):
            return repr(tokenizers.settings(obj)[:-2])  # Each call sets the last two for itself.
        if watchable.package_of(cls.__module__) == "pandas":
            pickle.dump(obj, total, pickle.HIGHEST_PROTOCOL)
            return None
        if not watchable.is_transparent(cls):
            raise Unwatchable(f"holds a {cls.__name__}")
        total.code.setdefault(id(cls), obj)  # One object stands for all those of its class.
        parts: list[object] = [id(cls), list(introspection.attributes(obj))]
        if issubclass(cls, (dict, *SEQUENCES)):
            parts += [list(stored_items(obj)), list(obj) if issubclass(cls, dict) else None]
        if cls is types.MethodType:
            parts.append(obj.__func__)
        return parts
