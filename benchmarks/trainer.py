"""The `hf-trainer` workload: a whole call of `Trainer.train()`, start-up and all."""

import tempfile
import time
from typing import Any

import torch

import shim
from benchmarks import measure
from benchmarks.contenders import Contender
from benchmarks.workloads import Workload


class _BagOfTokens(torch.nn.Module):
    """So small that two cores can train it about as fast as a GPU trains a real model."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag(4096, 16, mode="sum")
        self.head = torch.nn.Linear(16, 2)

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Any]:
        pooled = self.embedding(input_ids % 4096, per_sample_weights=attention_mask / 512)
        return {"loss": torch.nn.functional.cross_entropy(self.head(pooled), labels)}


def time_round(
    contender: Contender, workload: Workload, device: torch.device, seconds: float
) -> measure.Round:
    import transformers

    steps = max(int(250 * seconds), 2)
    first: list[float] = []
    peak: list[float] = []

    def watch(model: torch.nn.Module, inputs: Any) -> None:
        first.append(time.perf_counter())
        if len(first) == steps:
            peak.append(measure.megabytes())

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=workload.batch_size,
            dataloader_num_workers=contender.workers,
            dataloader_pin_memory=contender.pinned,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model = _BagOfTokens()
        model.register_forward_pre_hook(watch)
        trainer = transformers.Trainer(
            model, arguments, workload.collate_fn, contender.dataset_of(workload)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if contender.library == "shim":
            shim.adopt(trainer, contender.options)
        cpu, started = measure.cpu_seconds(), time.perf_counter()
        trainer.train()
        elapsed, cpu = time.perf_counter() - started, measure.cpu_seconds() - cpu
    rows = steps * workload.batch_size
    size = rows * (2 * 512 + 1) * 8
    return measure.Round(
        rows / elapsed, size / elapsed / 1e9, 1e6 * cpu / rows, peak[0], first[0] - started
    )
