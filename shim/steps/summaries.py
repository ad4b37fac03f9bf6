"""Writing summaries from inside a step, and reading them back."""

import importlib
import numbers
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from shim.backends.base import require_sdk
from shim.backends.current import backend
from shim.errors import BackendError, BatchError, MissingError, TargetError
from shim.sampling.sharding import this_process
from shim.steps import closures, tensor_files

INSTALL = "Run `pip install tensorboard`."
_warned: set[str] = set()


def check_tensor(name: object, tensor: object) -> None:
    """Raise unless a summary has a string for its name and a tensor for its value."""
    if not isinstance(name, str):
        raise TargetError(f"A summary's name is a string, not {name!r}.")
    if not isinstance(tensor, torch.Tensor):
        raise TargetError(f"The summary {name!r} is a {type(tensor).__name__}. Pass a tensor.")


def summarize_scalar(name: str, value: float | torch.Tensor) -> None:
    """Write a number to the executor's writer when the step ends.

    It is written at the writer's `base_step` plus the executor's `iteration`. If there is no
    writer, nothing is written, and one warning says so.

    Args:
        name: The summary's name, which may be any string.
        value: A number, or a tensor of one element. On a backend that traces the step only once, it
            must be a tensor.
    """
    is_number = isinstance(value, numbers.Real)
    tensor = torch.tensor(float(value), dtype=torch.float64, device="cpu") if is_number else value
    check_tensor(name, tensor)
    assert isinstance(tensor, torch.Tensor)
    if tensor.numel() != 1:
        raise BatchError(
            f"The scalar {name!r} has shape {tuple(tensor.shape)}. Reduce it to one element, or "
            "use summarize_tensor."
        )
    current = backend() if is_number else None
    if current is not None and not current.retrace_every_iteration:
        raise BackendError(
            f"The scalar {name!r} is a Python number, but the '{current.name}' backend traces the "
            "step once, so it would never change. Pass a tensor."
        )
    destination = _writer_and_step()
    if destination is not None:
        writer, step = destination
        _write_scalar(writer, step, name, tensor)


def summarize_tensor(name: str, tensor: torch.Tensor) -> None:
    """Write a whole tensor to the executor's writer when the step ends.

    It is written at the writer's `base_step` plus the executor's `iteration`. If there is no
    writer, nothing is written, and one warning says so.

    Args:
        name: The summary's name, which may be any string.
        tensor: The tensor, whose values are taken as they are at this call.
    """
    check_tensor(name, tensor)
    destination = _writer_and_step()
    if destination is not None:
        writer, step = destination
        _write_tensor(writer, step, name, tensor)


def _writer_and_step() -> tuple[closures.Writer, int] | None:
    """Return the writer and the step for a summary. With no writer, warn once and return None."""
    run = closures.current_run()
    if run is not None and run.writer is not None:
        base_step = getattr(run.writer, "base_step", 0)
        return run.writer, base_step + run.iteration
    if "no writer" not in _warned and not this_process().rank:
        _warned.add("no writer")
        warnings.warn(
            "Summaries are not being written. Make them inside a loop over "
            "shim.DataExecutor(loader, writer=shim.SummaryWriter(log_dir)).",
            stacklevel=3,
        )
    return None


@closures.step_closure
def _write_scalar(writer: closures.Writer, step: int, name: str, tensor: torch.Tensor) -> None:
    writer.add_scalar(name, float(tensor.item()), step)


@closures.step_closure
def _write_tensor(writer: closures.Writer, step: int, name: str, tensor: torch.Tensor) -> None:
    writer.add_tensor(name, tensor, step)


class SummaryReader:
    """Reads what a `SummaryWriter` has written. If a step was written twice, the newest wins.

    Args:
        log_dir: The folder that the writer was given. It must exist.
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self._folder = Path(log_dir)
        if not self._folder.is_dir():
            raise MissingError(f"{self._folder} is not a folder. Pass the writer's log_dir.")
        self._events: Any = None

    def _reload_events(self) -> Any:
        """Return TensorBoard's EventAccumulator for the folder, with the latest events read in."""
        if self._events is None:
            require_sdk("tensorboard", "Reading scalars", INSTALL)
            module = importlib.import_module(
                "tensorboard.backend.event_processing.event_accumulator"
            )
            size_guidance = {module.SCALARS: 0}  # A size of 0 keeps every scalar.
            self._events = module.EventAccumulator(
                str(self._folder), size_guidance, purge_orphaned_data=False
            )
        return self._events.Reload()

    def scalar_names(self) -> list[str]:
        """Return the names of the scalars that have been written, in sorted order."""
        tags = self._reload_events().Tags()
        return sorted(tags["scalars"])

    def read_scalar(self, name: str) -> dict[int, float]:
        """Return a scalar's value at each step, in the order of the steps.

        Args:
            name: The name that the scalar was written under.

        Raises:
            KeyError: There is no scalar of that name.
        """
        names = self.scalar_names()
        if name not in names:
            raise MissingError(f"There is no scalar {name!r} in {self._folder}, only {names}.")
        values = {event.step: event.value for event in self._events.Scalars(name)}
        return dict(sorted(values.items()))

    def tensor_names(self) -> list[str]:
        """Return the names of the tensors that have been written, in sorted order."""
        names = []
        for folder in tensor_files.folders(self._folder):
            files = tensor_files.latest(folder)
            if files:
                # The folder is named for a hash, so the name has to be read from one of its files.
                first_step = min(files)
                record = tensor_files.read(files[first_step])
                names.append(record["name"])
        return sorted(names)

    def tensor_steps(self, name: str) -> list[int]:
        """Return the steps at which a tensor has been written, in order.

        Args:
            name: The name that the tensor was written under. An unknown name has no steps.
        """
        return list(tensor_files.latest(tensor_files.folder_of(self._folder, name)))

    def read_tensor(self, name: str, step: int) -> torch.Tensor:
        """Return a tensor as it was written at one step, on the CPU.

        Args:
            name: The name that the tensor was written under.
            step: One of the steps that `tensor_steps(name)` returns.

        Raises:
            KeyError: There is no tensor of that name at that step.
        """
        files = tensor_files.latest(tensor_files.folder_of(self._folder, name))
        if step not in files:
            raise MissingError(
                f"There is no tensor {name!r} at step {step} in {self._folder}. Its steps are "
                f"{list(files)}."
            )
        tensor: torch.Tensor = tensor_files.read(files[step])["tensor"]
        return tensor
