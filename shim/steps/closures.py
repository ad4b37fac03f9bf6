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
    """What summaries need from a `SummaryWriter`."""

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
        """Run the queued calls in order, and then raise the first error of any of them.

        Unless `everything` is true, this step's calls may wait one more step for their GPU copies.
        """
        iteration = self.iteration
        errors = []
        self.is_flushing = True
        try:
            while self.calls and (everything or self.calls[0].is_due(iteration)):
                call = self.calls.popleft()
                self.iteration = call.iteration
                try:
                    call.run()
                except Exception as error:  # One bad call must not keep the others from running.
                    errors.append(error)
        finally:
            self.iteration = iteration
            self.is_flushing = False
        if errors:
            raise errors[0]


runs: contextvars.ContextVar[tuple[Run, ...]] = contextvars.ContextVar("shim.steps", default=())


def current_run() -> Run | None:
    """Return the innermost executor's loop that is in the middle of a step, if there is one."""
    for run in reversed(runs.get()):
        if not run.is_over:
            return run
    return None


class _Call:
    """One call of a closure, with a snapshot of the tensors in its arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        iteration: int,
    ) -> None:
        self.iteration = iteration
        self._function = function
        self._copy_events: list[torch.cuda.Event] = []
        # A method must act on its own object and not on a copy, even if that object is a dataclass
        # with tensors in it.
        self._owner = None
        if args and hasattr(type(args[0]), getattr(function, "__name__", "")):
            self._owner = args[0]
        self._arguments = map_leaves(self._snapshot, (args, kwargs), self._is_leaf)

    def _is_leaf(self, node: object) -> bool:
        """Whether `node` is anything but a container that must be copied because it has tensors.

        So a closure may append to the very list that it was given, if that list holds no tensor.
        """
        if isinstance(node, torch.Tensor) or node is self._owner:
            return True
        return not any(isinstance(leaf, torch.Tensor) for leaf in leaves(node))

    def _snapshot(self, leaf: object) -> object:
        """Return a copy of a tensor with its present values. Any other leaf is unchanged."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not leaf.is_cuda or leaf.is_sparse:
            return leaf.detach().clone()
        # This copies into pinned memory, in the stream's own order, so the host does not wait.
        copy = leaf.detach().to("cpu", non_blocking=True)
        stream = torch.cuda.current_stream(leaf.device)
        self._copy_events.append(stream.record_event())
        return copy

    def is_due(self, iteration: int) -> bool:
        """Whether the call is from an earlier step, or all its copies from the GPU have ended."""
        if self.iteration < iteration:
            return True
        return all(event.query() for event in self._copy_events)  # type: ignore[no-untyped-call]

    def run(self) -> None:
        for event in self._copy_events:
            event.synchronize()
        args, kwargs = map_leaves(_on_host, self._arguments, self._is_leaf)
        containers = [arg for arg in (*args, *kwargs.values()) if not self._is_leaf(arg)]
        before = list(leaves(containers))  # Holding the leaves keeps their ids from being reused.
        self._function(*args, **kwargs)
        if list(map(id, leaves(containers))) != list(map(id, before)):
            raise TargetError(
                f"The closure {self._function!r} changed an argument that holds tensors. It was "
                "given a copy, so the change is lost. Reach that object in another way, such as an "
                "attribute or an enclosing variable."
            )


def _on_host(leaf: object) -> object:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.device.type == "xla":
        # End the step's graph first, or reading one value would compile a graph of its own.
        importlib.import_module("torch_xla").sync()
    return leaf.cpu()


def step_closure(function: Callable[P, Any]) -> Callable[P, None]:
    """Decorate a function so that a call to it runs when the executor's step ends.

    The function gets host copies of its tensors as they were at the call. Outside an executor it
    runs at once. On several ranks only rank 0 runs it, so it must not use collectives.

    Args:
        function: The function to defer. Its result is discarded. It must not change an argument
            that is a container of tensors, since it gets a copy of that container.
    """

    @functools.wraps(function)
    def queue(*args: P.args, **kwargs: P.kwargs) -> None:
        if this_process().rank:
            return
        run = current_run()
        iteration = 0 if run is None else run.iteration
        call = _Call(function, args, kwargs, iteration)
        if run is None or run.is_flushing:
            call.run()
        else:
            run.calls.append(call)

    return queue


def checkpoint_closure(function: Callable[P, Any]) -> Callable[P, None]:
    """Decorate a function as `step_closure` does, but have it run on checkpoint steps only.

    A call on any other step of an executor does nothing. Outside an executor it runs at once.

    Args:
        function: The function to defer, such as one that saves the model. Its result is discarded.
    """
    queue = step_closure(function)

    @functools.wraps(function)
    def on_checkpoint(*args: P.args, **kwargs: P.kwargs) -> None:
        run = current_run()
        if run is None or run.is_checkpoint_step:
            queue(*args, **kwargs)

    return on_checkpoint
