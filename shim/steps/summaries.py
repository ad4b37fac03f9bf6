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
    if not isinstance(name, str):
        raise TargetError(f"A summary's name is a string, not {name!r}.")
    if not isinstance(tensor, torch.Tensor):
        raise TargetError(f"The summary {name!r} is a {type(tensor).__name__}. Pass a tensor.")


def summarize_scalar(name: str, value: float | torch.Tensor) -> None:
    """When the step ends, write `value`, a number or a tensor of one element, under `name`."""
    is_number = isinstance(value, numbers.Real)
    tensor = torch.tensor(float(value), dtype=torch.float64, device="cpu") if is_number else value
    check_tensor(name, tensor)
    assert isinstance(tensor, torch.Tensor)
    if tensor.numel() != 1:
        raise BatchError(
            f"The scalar {name!r} has shape {tuple(tensor.shape)}. Reduce it to one element, or "
            "use summarize_tensor."
        )
    if is_number and (current := backend()) and not current.retrace_every_iteration:
        raise BackendError(
            f"The scalar {name!r} is a Python number, but the '{current.name}' backend traces the "
            "step once, so it would never change. Pass a tensor."
        )
    if found := _writer_and_step():
        _write_scalar(*found, name, tensor)


def summarize_tensor(name: str, tensor: torch.Tensor) -> None:
    """When the step ends, write `tensor` under `name` to the executor's writer."""
    check_tensor(name, tensor)
    if found := _writer_and_step():
        _write_tensor(*found, name, tensor)


def _writer_and_step() -> tuple[closures.Writer, int] | None:
    run = closures.current_run()
    if run is not None and run.writer is not None:
        return run.writer, getattr(run.writer, "base_step", 0) + run.iteration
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
    """Reads what a `SummaryWriter` has written. If a step was written twice, the newest wins."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self._folder = Path(log_dir)
        if not self._folder.is_dir():
            raise MissingError(f"{self._folder} is not a folder. Pass the writer's log_dir.")
        self._events: Any = None

    def _scalars(self) -> Any:
        if self._events is None:
            require_sdk("tensorboard", "Reading scalars", INSTALL)
            module = importlib.import_module(
                "tensorboard.backend.event_processing.event_accumulator"
            )
            everything = {module.SCALARS: 0}
            self._events = module.EventAccumulator(
                str(self._folder), everything, purge_orphaned_data=False
            )
        return self._events.Reload()

    def scalar_names(self) -> list[str]:
        return sorted(self._scalars().Tags()["scalars"])

    def read_scalar(self, name: str) -> dict[int, float]:
        """Return the value at each step, in order."""
        if name not in (names := self.scalar_names()):
            raise MissingError(f"There is no scalar {name!r} in {self._folder}, only {names}.")
        values = {event.step: event.value for event in self._events.Scalars(name)}
        return dict(sorted(values.items()))

    def tensor_names(self) -> list[str]:
        steps = map(tensor_files.latest, tensor_files.folders(self._folder))
        return sorted(tensor_files.read(files[min(files)])["name"] for files in steps if files)

    def tensor_steps(self, name: str) -> list[int]:
        return list(tensor_files.latest(tensor_files.folder_of(self._folder, name)))

    def read_tensor(self, name: str, step: int) -> torch.Tensor:
        files = tensor_files.latest(tensor_files.folder_of(self._folder, name))
        if step not in files:
            raise MissingError(
                f"There is no tensor {name!r} at step {step} in {self._folder}. Its steps are "
                f"{list(files)}."
            )
        tensor: torch.Tensor = tensor_files.read(files[step])["tensor"]
        return tensor
