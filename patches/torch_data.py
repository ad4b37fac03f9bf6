"""torch.utils.data: its constructor, its guarded attributes and its worker state. torch >= 2.4."""

import os
import random
import threading
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, dataloader
from torch.utils.data._utils import collate, pin_memory, worker

from shim.patches import originals, torch_iterators, torch_waits, torchdata
from shim.patches.hooks import Args, Hook, Kwargs

Listener = Callable[[Any], None]
NN_FUNCTIONS = "torch._C._nn"


class Stack(Protocol):
    """Joins plain tensors into a batch. `arrays` does so for NumPy's, or else returns None."""

    def __call__(self, rows: Any, /) -> torch.Tensor: ...

    def arrays(self, rows: Any, /) -> torch.Tensor | None: ...


class ConstructionWatch:
    """Reports each DataLoader that is built while at least one caller holds the watch.

    `built` gets a loader whose `DataLoader.__init__` has just returned. `bypassed` gets one that
    sets itself up without that call. `read` gets one over which torch's own iterator starts.
    """

    def __init__(self, built: Listener, bypassed: Listener, read: Listener) -> None:
        self._built = built
        self._bypassed = bypassed
        self._read = read
        self._holders = 0
        self._building: set[int] = set()
        self._hooks = (
            Hook(DataLoader, "__init__", self._init),
            Hook(DataLoader, "__setattr__", self._setattr),
            Hook(dataloader._BaseDataLoaderIter, "__init__", self._start),
            Hook(dataloader._BaseDataLoaderIter, "_reset", self._start),
        )
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            # Another thread may hold the lock at the moment of a fork.
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        # Re-entrant, because the garbage collector can close a generator's scope at any point.
        self._lock = threading.RLock()

    def hold(self) -> None:
        with self._lock:
            self._holders += 1
            for hook in self._hooks:
                hook.install()

    def time_waits(self, loader: object, listener: torch_waits.Listener) -> None:
        """Time the waits for a loader that keeps torch's iterator, until the watch is released."""
        with self._lock:
            if self._holders:
                torch_waits.listen(loader, listener)
                torch_waits.hook.install()

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            self._remove_if_unheld()

    def _remove_if_unheld(self) -> None:
        with self._lock:
            if not self._holders:
                for hook in (*self._hooks, torch_waits.hook):
                    hook.remove()

    def _init(
        self, wrapped: Callable[..., Any], loader: DataLoader[Any], args: Args, kwargs: Kwargs
    ) -> None:
        # Somebody may have saved our wrapper, and put it back after the last release.
        self._remove_if_unheld()
        if id(loader) in self._building:
            wrapped(*args, **kwargs)
            return
        self._building.add(id(loader))
        try:
            wrapped(*args, **kwargs)
        finally:
            self._building.discard(id(loader))
        self._built(loader)

    def _setattr(
        self, wrapped: Callable[..., Any], loader: DataLoader[Any], args: Args, kwargs: Kwargs
    ) -> None:
        is_first = args[:1] == (torchdata.LAST_ATTRIBUTE,) and args[0] not in vars(loader)
        wrapped(*args, **kwargs)
        if isinstance(loader, torchdata.loader_class()):
            if is_first:
                self._built(loader)
            return
        # Setting this is the last step of torch's constructor, and of those that copy it.
        sets_length = args[:1] == ("_IterableDataset_len_called",)
        is_last_step = sets_length and "_iterator" not in vars(loader)
        if is_last_step and id(loader) not in self._building:
            self._bypassed(loader)

    def _start(
        self, wrapped: Callable[..., Any], iterator: object, args: Args, kwargs: Kwargs
    ) -> None:
        loader = args[0] if args else kwargs["loader"]
        self._read(loader)
        wrapped(*args, **kwargs)


def obstacle(loader: DataLoader[Any]) -> str | None:
    """Say why our engine cannot stand in for this loader's iterator, if it cannot."""
    if torch_iterators.makes_its_own_iterator(loader):
        return "its class makes its own iterator in _get_iterator"
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "its dataset is a DataPipe, which only torch's iterator shards and seeds"
    return context_obstacle(loader)


def context_obstacle(loader: DataLoader[Any]) -> str | None:
    """Say why our engine cannot use this loader's `multiprocessing_context`, if it cannot."""
    worker_class = getattr(loader.multiprocessing_context, "Process", BaseProcess)
    is_other_class = isinstance(worker_class, type) and not issubclass(worker_class, BaseProcess)
    if loader.num_workers and is_other_class:
        return "the workers of its multiprocessing_context are not processes"
    return None


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler that yields one item for each batch."""
    return loader._index_sampler


def is_batched(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def promised_length(loader: DataLoader[Any]) -> int | None:
    """Return what a stream's length was when the caller last asked for the loader's."""
    length: int | None = loader._IterableDataset_len_called
    return length


def promise_length(loader: DataLoader[Any], rows: int) -> None:
    vars(loader)["_IterableDataset_len_called"] = rows


def overwrite(loader: DataLoader[Any], **attributes: Any) -> None:
    """Set attributes past torch's guard, and past Lightning's record of changes to replay."""
    if "multiprocessing_context" in attributes:
        context = attributes.pop("multiprocessing_context")
        attributes["_DataLoader__multiprocessing_context"] = context
    # Dropping torch's iterator ends any persistent workers that it had.
    vars(loader).update(attributes, _iterator=None)


def plain_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a loader of torch's own class, with the same dataset, samplers and other arguments."""
    copy = DataLoader.__new__(DataLoader)
    vars(copy).update(
        {name: value for name, value in vars(loader).items() if not name.startswith("_shim_")}
    )
    return copy


def reset(loader: DataLoader[Any]) -> None:
    """Let `DataLoader.__init__` run on this loader again."""
    vars(loader).pop("_DataLoader__initialized", None)


def become(loader: DataLoader[Any], cls: type) -> None:
    object.__setattr__(loader, "__class__", cls)


def draw_base_seed(generator: torch.Generator | None) -> int:
    """Make the draw that torch makes for each new iterator, whether or not it has workers."""
    seed = torch.empty((), dtype=torch.int64).random_(generator=generator)
    return int(seed.item())


def pinned(batch: object) -> Any:
    """Do to a batch what `pin_memory=True` does."""
    return pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


def enter_worker(worker_id: int, count: int, base_seed: int, dataset: Any) -> None:
    """Seed this process, and fill in `get_worker_info()`, as torch does in its own workers."""
    seed = base_seed + worker_id
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(worker._generate_state(base_seed, worker_id))  # type: ignore[no-untyped-call]
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=count, seed=seed, dataset=dataset
    )


def default_collate_with(stack: Stack) -> Callable[[Any], Any]:
    """Return torch's default collation, with `stack` joining the plain tensors."""
    table = dict(collate.default_collate_fn_map)
    _route_tensors(table, stack)
    return lambda samples: collate.collate(samples, collate_fn_map=table)


def collate_table() -> dict[Any, Any]:
    return collate.default_collate_fn_map


def collates_as_released(kinds: Iterable[type] | None = None) -> bool:
    """Whether nobody has registered their own way to collate one of `kinds`.

    Without `kinds`, a registration for any type counts.
    """
    for registered_type, join in collate.default_collate_fn_map.items():
        if originals.is_original(join, collate.__name__) or originals.is_original(join, __name__):
            continue
        if kinds is None or any(issubclass(kind, registered_type) for kind in kinds):
            return False
    return True


def route_default_collate(stack: Stack) -> None:
    """In a worker, keep `default_collate` from making a new file in /dev/shm for each tensor."""
    _route_tensors(collate.default_collate_fn_map, stack)


def _route_tensors(table: dict[Any, Any], stack: Stack) -> None:
    def join(batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if type(first) is torch.Tensor and is_plain(first):
            return stack(batch)
        if is_plain(first):  # It is of a subclass, which torch would put in /dev/shm in a worker.
            return torch.stack(batch)
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)

    def join_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
        # torch joins arrays with the entry for tensors, which the user may have replaced since.
        has_our_entry = collate_fn_map is not None and collate_fn_map.get(torch.Tensor) is join
        stacked = stack.arrays(batch) if has_our_entry else None
        if stacked is None:
            return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
        return stacked

    # An entry that the user registered stays. One of ours is replaced.
    for kind, theirs, ours in (
        (torch.Tensor, collate.collate_tensor_fn, join),
        (np.ndarray, collate.collate_numpy_array_fn, join_arrays),
    ):
        current = table.get(kind)
        if current is theirs or getattr(current, "__code__", None) is ours.__code__:
            table[kind] = ours


def version(tensor: torch.Tensor) -> int:
    """Return a count that advances each time this process edits the tensor through torch."""
    return 0 if tensor.is_inference() else tensor._version


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is just a strided run of host memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )
