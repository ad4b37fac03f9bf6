"""A model of a GPU, in host memory, on which everything happens as late as CUDA allows.

A stream's work runs only when something waits for it. A copy from page-locked memory reads it then,
by address, and keeps nothing alive. Fresh device memory holds a pattern that no test's data has,
and freed memory gets it back at its stream's next use. So a missing wait, or a block that went back
to the pool too soon, shows as a wrong batch. This says nothing about the real CUDA calls.
"""

import contextlib
import ctypes
import functools
import mmap
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import torch

from shim.backends import registry

GPU = torch.device("cuda", 0)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


def spoil(tensor):
    tensor.untyped_storage().fill_(0xA5)
    return tensor


class Stream:
    def __init__(self):
        self.work, self.done, self.freed = [], 0, []
        self.freed_in_use = deque()  # Each has the events of the streams that may still read it.

    def run_until(self, count):
        while self.done < count:
            step, self.work[self.done] = self.work[self.done], None
            self.done += 1
            step()

    def synchronize(self):
        self.run_until(len(self.work))

    def wait_event(self, event):
        self.work.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        event = Event()
        event.record(self)
        return event


class Event:
    def record(self, stream):
        self.stream, self.count = stream, len(stream.work)

    def query(self):
        return self.stream.done >= self.count

    def synchronize(self):
        self.stream.run_until(self.count)


class Model:
    def __init__(self):
        self.current = Stream()
        self.streams = [self.current]
        self.copies = []  # For each copy to the device, its address if that is in a locked block.
        self.locked, self.lock_threads, self.error = {}, set(), 0
        self.pinned, self.most_pinned, self.device_waits = set(), 0, 0
        self.blocks = []
        self.users = {}  # For each piece of device memory, the streams that are known to use it.

    def is_locked(self, address):
        return any(start <= address < start + size for start, size in self.locked.items())

    def register(self, address, size, flags):
        self.lock_threads.add(threading.current_thread())
        if not self.error:
            self.locked[address] = size
            _madvise(address, size, mmap.MADV_DONTFORK)  # As some drivers do.
        return self.error

    def locked_until_freed(self, memory):
        """Make it a block of the pool, which gets another batch as soon as nothing holds it."""
        self.locked[memory.data_ptr()] = memory.nbytes
        tensor = memory.detach()
        weakref.finalize(tensor, spoil, memory).atexit = False
        self.blocks.append(memory)
        return tensor

    def new_stream(self, device):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def synchronize(self):
        self.device_waits += 1
        for stream in self.streams:
            stream.synchronize()

    def allocate(self, memory):
        """Make `memory` the device's. Work refers to it by aliases, which do not keep it in use."""
        tensor, owner = spoil(memory).detach(), self.current
        self.users[memory_of(memory)] = set()
        while owner.freed_in_use and all(use.query() for use in owner.freed_in_use[0][1]):
            owner.freed.append(owner.freed_in_use.popleft()[0])
        freed, owner.freed = owner.freed, []
        for earlier in freed:
            owner.work.append(functools.partial(spoil, earlier))
            if owner is not self.streams[0]:
                owner.synchronize()

        def free():
            # `record_stream` keeps it for the work that those streams have now, and for no later.
            if users := self.users.pop(memory_of(memory), ()):
                owner.freed_in_use.append((memory, [stream.record_event() for stream in users]))
            else:
                owner.freed.append(memory)

        weakref.finalize(tensor, free).atexit = False
        return tensor

    def is_on_device(self, tensor):
        return tensor.layout is torch.strided and memory_of(tensor) in self.users

    def upload(self, source, non_blocking):
        tensor = self.allocate(torch.empty_like(source))
        target, address = tensor.detach(), source.data_ptr()
        self.copies.append(address if self.is_locked(address) else None)
        if non_blocking and self.is_locked(address):
            size, shape, strides = source.nbytes, source.shape, source.stride()

            def copy():
                assert self.is_locked(address), "a copy's source was unlocked"
                data = bytearray(ctypes.string_at(address, size))
                target.copy_(torch.frombuffer(data, dtype=target.dtype).as_strided(shape, strides))

            self.current.work.append(copy)
        else:
            staged = source if memory_of(source) in self.pinned else torch.clone(source)
            self.current.work.append(lambda: target.copy_(staged))
        if not non_blocking:
            self.current.synchronize()
        return tensor

    def download(self, tensor, non_blocking):
        source, target = tensor.detach(), spoil(torch.empty_like(tensor))
        self.current.work.append(lambda: target.copy_(source))
        if not non_blocking:
            self.current.synchronize()
        return target

    def pin(self, tensor):
        if tensor.is_pinned():
            return tensor
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(
            tensor
        )
        self.most_pinned = max(self.most_pinned, pinned.untyped_storage().nbytes())
        self.pinned.add(memory_of(pinned))
        weakref.finalize(pinned, self.pinned.discard, memory_of(pinned))
        return pinned

    def install(self, monkeypatch):
        real = SimpleNamespace(
            to=torch.Tensor.to,
            new=torch.Tensor.new_empty_strided,
            split=torch.split_with_sizes_copy,
        )

        def to(tensor, *args, **arguments):
            if args == ("cpu",) and self.is_on_device(tensor):
                return self.download(tensor, arguments.get("non_blocking"))
            if args != (GPU,):
                return real.to(tensor, *args, **arguments)
            is_there = self.is_on_device(tensor)
            return tensor if is_there else self.upload(tensor, arguments.get("non_blocking"))

        def clone(tensor, **arguments):
            if not self.is_on_device(tensor):
                return torch.clone(tensor, **arguments)
            copy = self.allocate(torch.empty_like(tensor))
            source, target = tensor.detach(), copy.detach()
            self.current.work.append(lambda: target.copy_(source))
            return copy

        def cpu(tensor):
            self.current.synchronize()
            return torch.clone(tensor)

        def split(joined, sizes, out):
            source, targets = joined.detach(), [each.detach() for each in out]
            self.current.work.append(lambda: real.split(source, sizes, out=targets))

        tensors = {
            "to": to,
            "clone": clone,
            "cpu": cpu,
            "new_empty_strided": lambda *args, **kwargs: self.allocate(real.new(*args, **kwargs)),
            "is_cuda": property(self.is_on_device),
            "is_cpu": property(lambda t: t.device.type == "cpu" and not self.is_on_device(t)),
            "is_pinned": lambda t: self.is_locked(t.data_ptr()) or memory_of(t) in self.pinned,
            "pin_memory": lambda tensor: self.pin(tensor),
            "record_stream": lambda tensor, stream: self.users[memory_of(tensor)].add(stream),
        }
        runtime = SimpleNamespace(
            cudaHostRegister=self.register, cudaHostUnregister=self.locked.pop
        )
        cuda = {
            "Event": Event,
            "Stream": self.new_stream,
            "current_stream": lambda device: self.current,
            "stream": self.on,
            "device": contextlib.nullcontext,
            "set_device": lambda device: None,
            "set_sync_debug_mode": lambda mode: None,
            "synchronize": self.synchronize,
            "cudart": lambda: runtime,
            "default_generators": (torch.Generator(),),
        }
        for owner, replacements in ((torch.Tensor, tensors), (torch.cuda, cuda)):
            for name, value in replacements.items():
                monkeypatch.setattr(owner, name, value)
        monkeypatch.setattr(torch, "split_with_sizes_copy", split)
        monkeypatch.setattr(registry, "current_device", lambda *options: GPU)
