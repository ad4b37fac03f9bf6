"""`python -m shim compare`, on real scripts."""

import textwrap

import pytest

from tests.support import run_python

START = """
import sys, numpy as np, torch
from torch.utils.data import DataLoader, Dataset

class Training(Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return {"x": torch.rand(32), "labels": float(index)}

class Validation(Training):
    pass
"""
SCRIPTS = {
    "plain": """
        train, held_out = DataLoader(Training(), 4, True), DataLoader(Validation(), 4)
        list(held_out)
        try:
            for batch in train:
                print("TRAINED")
        finally:
            print("TRAINED")
    """,
    "under no_grad": """
        with torch.no_grad():
            list(DataLoader(Validation(), 4, True))
        for batch in DataLoader(Training(), 4, num_workers=1):
            print("TRAINED")
    """,
    "shown by its step": """
        unused = DataLoader(Validation(), 4, True)
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for batch in DataLoader(Training(), 4):
            optimizer.step()
            print("TRAINED")
    """,
    "spawned": """
        def rank(number):
            for batch in DataLoader(Training(), 4):
                print("TRAINED")
        if __name__ == "__main__":
            torch.multiprocessing.spawn(rank)
    """,
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                print("TRAINED")
            def validation_step(self, batch):
                pass
            def configure_optimizers(self):
                return torch.optim.SGD([torch.ones(1, requires_grad=True)])
        trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.validate(Model(), DataLoader(Validation(), 4))
        trainer.fit(Model(), DataLoader(Training(), 4), DataLoader(Validation(), 4))
    """,
    "transformers": """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                if self.training:
                    print("TRAINED")
                return {"loss": super().forward(x).sum()}
        arguments = TrainingArguments("out", use_cpu=True, report_to=[])
        trainer = Trainer(Model(32, 1), arguments, train_dataset=Training())
        trainer.evaluate(Validation())
        trainer.train()
    """,
}


def compare(folder, source, *flags):
    (folder / "train.py").write_text(START + textwrap.dedent(source))
    command = "-m", "shim", "compare", "--seconds", "0.3", *flags, "train.py", "--epochs", "1"
    return run_python(folder, *command, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_compares_the_training_loader_and_does_not_train(tmp_path, name):
    if name in ("lightning", "transformers"):
        pytest.importorskip(name)
    done = compare(tmp_path, SCRIPTS[name])
    assert done.returncode == 0, done.stdout + done.stderr
    assert ": Training, batch_size=" in done.stdout
    assert "equal torch's" in done.stdout
    assert "TRAINED" not in done.stdout


@pytest.mark.parametrize(
    ("source", "flags", "status", "message"),
    [
        (SCRIPTS["plain"], ["--seed", "0"], 1, "Our batches differ"),
        (SCRIPTS["plain"], ["--threads", "0"], 2, "threads=0"),
        ("print(sys.argv)", [], 2, "['train.py', '--epochs', '1']"),
        ("sys.exit(0)", [], 2, "no training loop"),
        ("raise KeyError('its own')", [], 2, "KeyError: 'its own'"),
        ("torch.optim.SGD([torch.ones(1)]).step()", [], 2, "without a torch DataLoader"),
        ("list(DataLoader([object()]))", [], 2, "fails under torch itself"),
    ],
)
def test_the_exit_status_tells(tmp_path, source, flags, status, message):
    done = compare(tmp_path, source, *flags)
    assert done.returncode == status, done.stdout + done.stderr
    assert message in done.stdout + done.stderr
