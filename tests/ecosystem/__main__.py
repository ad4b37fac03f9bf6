"""`python -m tests.ecosystem [job ...]`: other libraries' jobs, stock and in a scope."""

import contextlib
import importlib.metadata
import itertools
import re
import sys
import tempfile
from pathlib import Path

import torch

import shim
from tests.ecosystem.jobs import JOBS
from tests.support import seed_all

STOP = 3  # The step at which a run is saved.


class Run:
    """It trains a model. With `resumes`, it goes on from the last run's step `STOP`."""

    def __init__(self, folder, resumes):
        self._saved, self._resumes = folder / f"checkpoint-{STOP}", resumes

    def trainer(self, trainer):
        trainer.train(str(self._saved) if self._resumes else None)
        self.model = trainer.model

    def loop(self, loader, model, loss_of, drive=None):
        optimizer, steps = torch.optim.SGD(model.parameters(), 0.001), itertools.count(1)
        if self._resumes:
            weights, position = torch.load(self._saved)
            model.load_state_dict(weights)
            loader.load_state_dict(position)

        def step(batch):
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
            if next(steps) == STOP and isinstance(loader, shim.DeviceDataLoader):
                torch.save((model.state_dict(), loader.state_dict()), self._saved)

        if drive is not None and not self._resumes:
            drive(loader, step, 2)
        else:
            for batch in itertools.chain(loader, loader):
                step(batch)
        self.model = model


def weights(job, folder, fields=None, resumes=False):
    seed_all(0)
    run = Run(folder, resumes)
    scope = contextlib.nullcontext() if fields is None else shim.to_device_dataloader(**fields)
    with scope, contextlib.redirect_stdout(sys.stderr):
        job(folder, run)
    return torch.cat([each.flatten() for each in run.model.parameters()]).detach(), scope


def row_of(job, folder):
    plain, seeded = {"backend": "cpu"}, {"backend": "cpu", "seed": 1}
    (stock, _), (ours, scope) = weights(job, folder), weights(job, folder, plain)
    first, second = (weights(job, folder, seeded)[0] for _ in range(2))
    resumed, _ = weights(job, folder, seeded, resumes=True)
    paths = [loader.stats.path for loader in scope.loaders if loader.stats.batches]
    path = re.sub(r" \(.*| ->.*", "", paths[-1]) if paths else "none"
    is_taken = bool(paths) and "not taken over" not in scope.report()
    return path, (is_taken, stock.equal(ours), first.equal(second), first.equal(resumed))


def main():
    print("| Library | Path | Taken over | Equal to stock | Seeded runs equal | Resumes |")
    print("|---" * 6 + "|")
    holds = True
    for job in (job for job in JOBS if job.__name__ in sys.argv[1:] or not sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            path, results = row_of(job, Path(folder))
        package = importlib.metadata.packages_distributions()[job.__name__][0]
        cells = [f"{package} {importlib.metadata.version(package)}", path]
        print(
            "|",
            " | ".join([*cells, *("Yes" if each else "No" for each in results)]),
            "|",
            flush=True,
        )
        holds &= all(results)
    sys.exit(not holds)


if __name__ == "__main__":
    main()
