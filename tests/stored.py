"""What users may have stored, and how each fixture was made.

`python -m tests.stored FOLDER` writes a set with the code that is checked out. A committed set is
never written again: tests/fixtures/0ad4d8c and fef2716 are from those commits, and state-N has
loader state N and pickle format 1. An earlier set lacks the loaders that were added later.
"""

import itertools
import json
import pickle
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.support import Noisy, Stream, draws, make

SEEDED = {"seed": 3}


def noisy_row(index):
    return torch.tensor([index, *draws()], dtype=torch.float64)


class Holding(Noisy):
    def __init__(self, length):
        super().__init__(length)
        self.steps = [np.random.default_rng(0), {"r": random.Random(0)}]

    def __getitem__(self, index):
        return torch.tensor([index, self.steps[0].random(), self.steps[1]["r"].random()])


class Counting(data.IterableDataset):
    """Each worker has nine rows, and the stream has a state of its own."""

    at = 0

    def __iter__(self):
        info = data.get_worker_info()
        while self.at < 9:
            self.at += 1
            yield noisy_row(100 * (info.id if info else 0) + self.at)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Rotating(data.Sampler):
    """Each epoch starts one row later than the last."""

    first = 0

    def __iter__(self):
        yield from ((self.first + step) % 12 for step in range(12))
        self.first += 1

    def state_dict(self):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]


class Remembering(Noisy):
    """Each row says how many rows this copy of the dataset has given."""

    given = 0

    def __getitem__(self, index):
        self.given += 1
        return torch.tensor([index, self.given])

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Cursor(Counting):
    def __iter__(self):
        return self

    def __next__(self):
        if self.at == 9:
            raise StopIteration
        self.at += 1
        return torch.tensor(self.at)


class WithCursor(data.IterableDataset):
    def __iter__(self):
        return Cursor()


class Subclass(DataLoader):
    def __iter__(self):
        return (-batch for batch in super().__iter__())


def in_a_scope(*builders):
    """The last of several loaders that share a scope."""
    with shim.to_device_dataloader(backend="cpu", **SEEDED):
        return [build() for build in builders][-1]


def shuffled():
    return DataLoader(Noisy(12), 2, True)


def distributed():
    sampler = data.DistributedSampler(range(20), 2, 1)
    return make(Noisy(20), 2, sampler=sampler, options=SEEDED)


def subclass():
    return shim.adopt(Subclass(Noisy(12), 2, True), backend="cpu", **SEEDED)


LOADERS = {
    "map-style": lambda: make(Noisy(12), 2, True, options=SEEDED),
    "held generators": lambda: make(Holding(12), 2, True, num_workers=2, options=SEEDED),
    "own generator": lambda: make(
        range(12), 2, True, generator=torch.Generator().manual_seed(1), options=SEEDED
    ),
    "distributed": distributed,
    "subclass": subclass,
    "combined": lambda: make(Noisy(24), 2, True, options=SEEDED | {"device_iterations": 2}),
    "joined": lambda: make(
        Noisy(12), batch_sampler=[[0, 1], [5]] * 4, options=SEEDED | {"device_iterations": 2}
    ),
    "partitioned": lambda: make(
        Noisy(30),
        2,
        True,
        options=SEEDED | {"partition": True, "process_id": 1, "num_processes": 3},
    ),
    "stream": lambda: make(Stream(12, noisy_row), 2, options=SEEDED),
    "stream with workers": lambda: make(Stream(12, noisy_row), 2, num_workers=2, options=SEEDED),
    "stream with a state": lambda: make(Counting(), 2, num_workers=2, options=SEEDED),
    "stream with a state, inline": lambda: make(Counting(), 2, options=SEEDED),
    "first shuffled": lambda: in_a_scope(lambda: DataLoader(Noisy(4)), shuffled),
    "first unshuffled": lambda: in_a_scope(shuffled, lambda: DataLoader(Noisy(12), 2)),
    "second shuffled": lambda: in_a_scope(lambda: DataLoader(Noisy(4), 2, True), shuffled),
    "iterator with a state": lambda: make(WithCursor(), 2, num_workers=2, options=SEEDED),
    "sampler with a state": lambda: make(Noisy(12), 2, sampler=Rotating(), options=SEEDED),
    "dataset with a state": lambda: make(Remembering(12), 2, True, num_workers=2, options=SEEDED),
}
TRAINERS_FILE = "shim_loader_0_of_1.pt"

OPTIONS = {
    "seed": 7,
    "last_batch": "pad",
    "mode": "async",
    "on_error": "skip",
    "backend": "cpu",
    "device": "cpu",
    "num_workers": "auto",
    "prefetch": 2,
}


def values(batches):
    return [batch.tolist() for batch in batches]


def lightning_run(folder, steps, checkpoint=None):
    """Train until step `steps` on a seeded loader. Return the batches."""
    import lightning

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def train_dataloader(self):
            return shuffled()

        def training_step(self, batch):
            seen.append(batch.tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "lightning", every_n_train_steps=8)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with shim.to_device_dataloader(**SEEDED):
        trainer.fit(Module(), ckpt_path=checkpoint)
    return seen


def trainer_run(folder, checkpoint=None):
    """Train on a stream for 12 steps, with a checkpoint at step 7. Return the batches."""
    import transformers

    seen = []

    class Model(torch.nn.Linear):
        def forward(self, rows):
            seen.append(rows.tolist())
            return {"loss": self.weight.sum()}

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=12,
        save_steps=7,
        report_to=[],
        use_cpu=True,
        remove_unused_columns=False,
    )
    trainer = transformers.Trainer(
        Model(1, 1), arguments, lambda rows: {"rows": torch.stack(rows)}, Counting()
    )
    shim.adopt(trainer, **SEEDED).train(checkpoint)
    return seen


def write(folder):
    folder.mkdir(parents=True)
    runs, pickles = {}, {}
    for name, build in LOADERS.items():
        loader = build()
        epochs = [values(loader) for _ in range(3)]
        loader = build()
        list(loader)
        after_an_epoch = pickle.dumps(loader)
        batches = iter(loader)
        list(itertools.islice(batches, 3))
        state = loader.state_dict()
        runs[name] = {"epochs": epochs, "state": state}
        loader = build()
        loader.load_state_dict(state)
        pickles[name] = {"after an epoch": after_an_epoch, "resumed": pickle.dumps(loader)}
    with shim.backend("cpu", artifact_dir="artifacts") as backend:
        others = {
            "options": shim.Options(**OPTIONS),
            "options with a backend": shim.Options(backend=backend),
            "class": type(LOADERS["combined"]()),
            "worker_init": shim.WorkerInit(5),
        }
    pickles |= {name: pickle.dumps(value) for name, value in others.items()}
    runs["lightning"] = lightning_run(folder, 15)
    with tempfile.TemporaryDirectory() as output:
        runs["trainer"] = trainer_run(output)
        shutil.copy(Path(output, "checkpoint-7", TRAINERS_FILE), folder)
    lines = (f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    (folder / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "pickles.pkl").write_bytes(pickle.dumps(pickles))


if __name__ == "__main__":
    from tests import stored

    stored.write(Path(sys.argv[1]))
