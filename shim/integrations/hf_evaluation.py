"""Evaluation under the Hugging Face Trainer with one batch size, and the loss of all rows at once.

Note [Exact loss of a padded batch]
No label can mark filler for every loss: -100 suits classification and wrecks regression. So filler
is copies of one real row, and a second pass over a batch of that row alone gives its share of the
loss, which is then taken out. This is exact for any loss that is a mean over rows or tokens.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shim.batches.walk import map_leaves
from shim.errors import BatchError
from shim.patches import transformers as hf

_IGNORED_LABEL = -100


def run(trainer: hf.Trainer, loop: Callable[[], Any], size: int, prefix: str) -> Any:
    """Run the Trainer's `loop`, padding batches to `size`, and correct the loss that it reports."""
    steps = _Steps(trainer, trainer.prediction_step, size)
    with hf.exact_evaluation(trainer, steps.step, steps.count):
        output = loop()
    if f"{prefix}_loss" in output.metrics:
        loss, weight = trainer.accelerator.reduce(steps.totals(), "sum").tolist()
        if weight:
            output.metrics[f"{prefix}_loss"] = loss / weight
    return output


class _Steps:
    def __init__(self, trainer: hf.Trainer, predict: Callable[..., Any], size: int) -> None:
        self._trainer = trainer
        self._predict = predict
        self._size = size
        self._shifts = hf.shifts_labels(trainer)
        self._loss = 0.0
        self._weight = 0.0

    def totals(self) -> torch.Tensor:
        return torch.tensor([self._loss, self._weight], device=self._trainer.args.device)

    def count(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        return self._weights(inputs, self._rows(inputs)).sum()

    def step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        rows = self._rows(inputs)
        real = self._real_rows(rows)
        size = max(self._size, rows)
        weights = self._weights(inputs, rows)
        model_row = int(weights.argmax())  # A row with no labelled token has no loss to measure.
        order = [*range(real), *[model_row] * (size - real)]
        padded = inputs if real == size else _select(inputs, order, rows)
        alone = _select(inputs, [model_row] * size, rows) if self._any_rank(real < size) else None

        loss, logits, labels = self._predict(model, padded, *args, **kwargs)
        if loss is not None:
            own = float(weights[:real].sum())
            extra = float(weights[model_row]) * (size - real)
            total = float(loss) * (own + extra)
            if alone is not None:
                # See Note [Exact loss of a padded batch].
                total -= float(self._predict(model, alone, prediction_loss_only=True)[0]) * extra
            if own:
                self._loss = self._loss + total
                self._weight = self._weight + own
                loss = torch.full_like(loss, total / own)
        if size > rows:
            # The Trainer trims the rows that accelerate repeated, but knows nothing of ours.
            logits, labels = (_select(each, list(range(rows)), size) for each in (logits, labels))
        return loss, logits, labels

    def _rows(self, inputs: Mapping[str, Any]) -> int:
        main = getattr(self._trainer.model, "main_input_name", "input_ids")
        for name in (main, *self._trainer.label_names, *inputs):
            if isinstance(value := inputs.get(name), torch.Tensor) and value.dim():
                return len(value)
        raise BatchError(f"An evaluation batch with the keys {list(inputs)} has no tensor to pad.")

    def _real_rows(self, rows: int) -> int:
        """Leave out what accelerate has repeated so that every rank has a last batch."""
        accelerator = self._trainer.accelerator
        state = accelerator.gradient_state
        if accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return rows
        return int(min(max(state.remainder - accelerator.process_index * rows, 0), rows))

    def _any_rank(self, flag: bool) -> bool:
        """A sharded model's forward pass is a collective, so all ranks make the same passes."""
        accelerator = self._trainer.accelerator
        if accelerator.num_processes == 1:
            return flag
        return bool(accelerator.reduce(torch.tensor(int(flag), device=accelerator.device), "sum"))

    def _weights(self, inputs: Mapping[str, Any], rows: int) -> torch.Tensor:
        """How much each row counts in the mean: its labelled tokens, or else 1."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if (
            not isinstance(labels, torch.Tensor)
            or labels.is_floating_point()
            or len(labels) != rows
        ):
            return torch.ones(rows)
        if self._shifts and labels.dim() > 1 and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return labels.ne(_IGNORED_LABEL).reshape(rows, -1).sum(1).cpu()


def _select(batch: Any, order: list[int], rows: int) -> Any:
    """Take these rows of each part of `batch` that has one entry for each of its `rows`."""

    def is_column(node: Any) -> bool:
        is_list = isinstance(node, list) and len(node) == rows
        return is_list and not any(isinstance(item, torch.Tensor) for item in node)

    def take(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim and len(leaf) == rows:
            return leaf[order]
        return [leaf[index] for index in order] if is_column(leaf) else leaf

    return map_leaves(take, batch, is_column)
