"""Calls that wait for the end of the step."""

import contextvars
import dataclasses
import functools
import importlib
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol

import torch

from shim.batches.walk import leaves, map_leaves
from shim.errors import TargetError
from shim.sampling.sharding import this_process

P = ParamSpec("P")


class Writer(Protocol):
    def add_scalar(self, name: str, value: float, step: int, /) -> object: ...

    def add_tensor(self, name: str, tensor: torch.Tensor, step: int, /) -> object: ...


@dataclasses.dataclass
class Run:
    """An executor's loop, as the code inside it sees it."""

    writer: Writer | None = None
    iteration: int = 0
    is_checkpoint_step: bool = False
    is_over: bool = False
    is_flushing: bool = False
    calls: deque["_Call"] = dataclasses.field(default_factory=deque)

    def flush(self, everything: bool) -> None:
        """Run the queued calls in order. This step's may wait one step for their GPU copies."""
        iteration, errors, self.is_flushing = self.iteration, [], True
        try:
            while self.calls and (everything or self.calls[0].is_due(iteration)):
                call = self.calls.popleft()
                self.iteration = call.iteration
                try:
                    call.run()
                except Exception as error:  # One bad call must not cost the others.
                    errors.append(error)
        finally:
            self.iteration, self.is_flushing = iteration, False
        if errors:
            raise errors[0]


runs: contextvars.ContextVar[tuple[Run, ...]] = contextvars.ContextVar("shim.steps", default=())


def current_run() -> Run | None:
    return next((run for run in reversed(runs.get()) if not run.is_over), None)


class _Call:
    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, iteration: int
    ) -> None:
        self.iteration, self._function = iteration, function
        self._copies: list[Any] = []
        # A method acts on its own object, even if that is a dataclass with tensors in it.
        self._owners = [
            arg for arg in args[:1] if hasattr(type(arg), getattr(function, "__name__", ""))
        ]
        self._arguments = map_leaves(self._frozen, (args, kwargs), self._is_opaque)

    def _is_opaque(self, node: object) -> bool:
        """A closure may append to the very list that it was given, if that holds no tensor."""
        if isinstance(node, torch.Tensor) or any(node is owner for owner in self._owners):
            return True
        return not any(isinstance(leaf, torch.Tensor) for leaf in leaves(node))

    def _frozen(self, leaf: object) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not leaf.is_cuda or leaf.is_sparse:
            return leaf.detach().clone()
        # Into pinned memory, in the stream's own order: the host does not wait.
        copy = leaf.detach().to("cpu", non_blocking=True)
        self._copies.append(torch.cuda.current_stream(leaf.device).record_event())
        return copy

    def is_due(self, iteration: int) -> bool:
        return self.iteration < iteration or all(event.query() for event in self._copies)

    def run(self) -> None:
        for event in self._copies:
            event.synchronize()
        args, kwargs = map_leaves(_on_host, self._arguments, self._is_opaque)
        copies = [arg for arg in (*args, *kwargs.values()) if not self._is_opaque(arg)]
        before = list(leaves(copies))
        self._function(*args, **kwargs)
        if list(map(id, leaves(copies))) != list(map(id, before)):
            raise TargetError(
                f"The closure {self._function!r} changed an argument that holds tensors. It was "
                "given a copy, so the change is lost. Reach that object in another way, such as an "
                "attribute or an enclosing variable."
            )


def _on_host(leaf: object) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.device.type == "xla":
        # End the step's graph first, or reading one value would compile a graph of its own.
        importlib.import_module("torch_xla").sync()
    return leaf.cpu()


def step_closure(function: Callable[P, Any]) -> Callable[P, None]:
    """Run `function` when the step ends, on host copies of its tensors as they were at the call.

    Outside an executor it runs at once. On several ranks, only the main one runs it.
    """

    @functools.wraps(function)
    def queue(*args: P.args, **kwargs: P.kwargs) -> None:
        if this_process().rank:
            return
        run = current_run()
        call = _Call(function, args, kwargs, run.iteration if run else 0)
        if run is None or run.is_flushing:
            call.run()
        else:
            run.calls.append(call)

    return queue


def checkpoint_closure(function: Callable[P, Any]) -> Callable[P, None]:
    """A `step_closure` that, inside an executor, runs on checkpoint steps only."""
    queue = step_closure(function)

    @functools.wraps(function)
    def on_checkpoint(*args: P.args, **kwargs: P.kwargs) -> None:
        run = current_run()
        if run is None or run.is_checkpoint_step:
            queue(*args, **kwargs)

    return on_checkpoint
