"""Lightning. Each check runs on one rank here, and on two under torchrun."""

import itertools
import os
import pickle

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.loader.test_stream_state import Endless, Passes
from tests.support import Calls, Noisy, Stream, checks_in, gathered, is_running, own_pid

L = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def module_for(build, **fields):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.seen, self.validated = [], []

        def training_step(self, batch, index):
            self.seen.append(
                [None if part is None else part.tolist() for part in batch]
                if type(batch) is list
                else batch.tolist()
            )
            return self.weight.sum()

        def validation_step(self, batch, index):
            self.validated += batch.tolist()

        def predict_step(self, batch, index):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        @shim.to_device_dataloader(**fields)
        def train_dataloader(self):
            return build()

        @shim.to_device_dataloader(device_iterations=2, for_training=False)
        def val_dataloader(self):
            return DataLoader(range(10), batch_size=2)

        predict_dataloader = val_dataloader

    return Module()


def trainer_for(folder, **arguments):
    world = len(gathered(None))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 2, "enable_checkpointing": "callbacks" in arguments, **quiet}
    strategy = "ddp" if world > 1 else "auto"
    return L.Trainer(
        accelerator="cpu",
        devices=world,
        strategy=strategy,
        default_root_dir=folder,
        **defaults | arguments,
    )


def everyones(rows):
    return sorted(itertools.chain(*gathered(list(rows))))


def check_rebuilds_keep_the_options_and_shard_once(folder):
    fields = {"seed": 0, "for_training": True, "partition": True, "device_iterations": 2}
    module = module_for(lambda: DataLoader(range(26), batch_size=2, shuffle=True), **fields)
    trainer = trainer_for(folder, num_sanity_val_steps=0)
    trainer.fit(module)
    half = len(module.seen) // 2
    assert {len(batch) for batch in module.seen} == {4}
    assert len(set(everyones(itertools.chain(*module.seen[:half])))) == 24
    assert module.seen[:half] != module.seen[half:]
    assert trainer.train_dataloader.stats.batches == 2 * half
    assert everyones(module.validated) == sorted([*range(10)] * 2)

    predictions = trainer.predict(module)
    assert len(predictions[0]) == 4
    assert everyones(torch.cat(predictions).tolist()) == list(range(10))
    assert trainer.predict_dataloaders.stats.batches == len(predictions)


class Unsized(data.IterableDataset):
    def __iter__(self):
        return iter(Stream(32, Noisy(32).__getitem__))


class Sized(Endless):
    def __len__(self):
        return 100


LOADERS = {
    "map": lambda: DataLoader(Noisy(32), batch_size=4, shuffle=True, num_workers=2),
    "stream": lambda: DataLoader(Unsized(), batch_size=4),
    "combined": lambda: L.utilities.CombinedLoader(
        [
            DataLoader(Noisy(32), batch_size=4, shuffle=True),
            DataLoader(Noisy(40), batch_size=4, shuffle=True),
        ],
        "min_size",
    ),
}


def check_a_checkpoint_resumes_with_the_unbroken_runs_batches(folder):
    for name, build in LOADERS.items():
        saving = L.callbacks.ModelCheckpoint(
            folder / name, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        whole = module_for(build, seed=0, partition=True)
        trainer_for(folder, max_epochs=3, limit_val_batches=0, callbacks=[saving]).fit(whole)
        per_epoch = len(whole.seen) // 3
        assert len({str(batch) for batch in whole.seen}) == 3 * per_epoch
        for step in (3, per_epoch - 1, per_epoch + 1):
            module = module_for(build, seed=0, partition=True)
            trainer = trainer_for(folder, max_epochs=3, limit_val_batches=0)
            trainer.fit(module, ckpt_path=folder / name / f"step={step}.ckpt")
            assert module.seen == whole.seen[step:], (name, step)


def check_a_checkpoint_at_an_epochs_end_resumes_with_the_next(folder):
    for name in ("map", "stream"):
        saving = L.callbacks.ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        whole, module = (module_for(LOADERS[name], seed=0, partition=True) for _ in range(2))
        trainer_for(folder, max_epochs=3, callbacks=[saving]).fit(whole)
        trainer_for(folder, max_epochs=3).fit(module, ckpt_path=folder / name / "epoch=0.ckpt")
        assert module.seen == whole.seen[len(whole.seen) // 3 :], name


def check_seed_everything_still_seeds_the_workers(folder):
    runs, environment = [], dict(os.environ)
    try:
        for disabled in ("1", "0"):
            os.environ["SHIM_DISABLE"] = disabled
            L.seed_everything(3, workers=True)
            module, trainer = module_for(LOADERS["map"]), trainer_for(folder, limit_val_batches=0)
            trainer.fit(module)
            runs.append(module.seen)
    finally:
        os.environ.clear()
        os.environ.update(environment)
    assert runs[0] == runs[1]
    assert trainer.train_dataloader.stats.batches == len(runs[1])


@pytest.mark.parametrize("name", checks_in(globals()))
def test_on_one_rank(name, tmp_path):
    globals()[name](tmp_path)


@pytest.mark.parametrize("name", checks_in(globals()))
def test_on_two_ranks(failures, name):
    assert failures[name] == "", failures[name]


def test_the_trainer_gets_the_processs_backend(tmp_path):
    trainer = trainer_for(tmp_path, max_epochs=1)
    with shim.backend("cpu") as backend:
        trainer.fit(module_for(LOADERS["stream"]))
    assert (trainer.backend, backend.artifact_dir) == (backend, tmp_path)


def test_workers_end_with_the_fit_and_the_trainer_can_be_pickled_in_mid_epoch(tmp_path):
    from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset

    class Model(BoringModel):
        def training_step(self, batch, index):
            pids.update(batch[1].tolist())
            pickle.dumps(self.trainer.fit_loop._combined_loader)  # noqa: SLF001
            return super().training_step(batch[0], index)

    pids, dataset = set(), data.StackDataset(RandomDataset(32, 4), Calls(4, own_pid))
    with shim.to_device_dataloader():
        loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    trainer_for(tmp_path, limit_val_batches=0).fit(Model(), loader)
    assert (len(pids), any(map(is_running, pids))) == (2, False)
    assert len(list(loader)) == 4


def test_a_checkpoint_from_the_middle_of_an_epoch_resumes_without_us(tmp_path, monkeypatch):
    trainer, path = trainer_for(tmp_path, max_steps=3, limit_val_batches=0), tmp_path / "a.ckpt"
    trainer.fit(module_for(LOADERS["combined"], seed=0))
    trainer.save_checkpoint(path)
    assert b"shim." not in path.read_bytes()
    assert torch.load(path, weights_only=True)["global_step"] == 3
    monkeypatch.setenv("SHIM_DISABLE", "1")
    module = module_for(LOADERS["combined"])
    trainer_for(tmp_path, max_steps=5, limit_val_batches=0).fit(module, ckpt_path=path)
    assert len(module.seen) == 2


def test_a_stream_with_its_own_state_resumes_though_lightning_has_read_ahead(tmp_path):
    saving = L.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = module_for(lambda: DataLoader(Passes(), 2))
    trainer_for(tmp_path, max_epochs=3, limit_val_batches=0, callbacks=[saving]).fit(whole)
    for step in (2, 3, 5, 7):
        module = module_for(lambda: DataLoader(Passes(), 2))
        trainer = trainer_for(tmp_path, max_epochs=3, limit_val_batches=0)
        trainer.fit(module, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert module.seen == whole.seen[step:], step


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (lambda: DataLoader(Noisy(16), 4, True), {"reload_dataloaders_every_n_epochs": 1}),
        (LOADERS["stream"], {"reload_dataloaders_every_n_epochs": 1}),
        (LOADERS["stream"], {"val_check_interval": 4}),
        (lambda: DataLoader(Sized(), 2), {"limit_train_batches": 3}),
    ],
)
def test_an_iterator_that_lightning_does_not_train_on_uses_up_no_epoch(tmp_path, build, arguments):
    saving = L.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    whole = module_for(build, seed=0)
    trainer_for(tmp_path, max_epochs=3, callbacks=[saving], **arguments).fit(whole)
    for step in (len(whole.seen) // 3, 2 * len(whole.seen) // 3):
        module, trainer = (
            module_for(build, seed=0),
            trainer_for(tmp_path, max_epochs=3, **arguments),
        )
        trainer.fit(module, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert module.seen == whole.seen[step:], step


def combined(mode, *loaders):
    return lambda: L.utilities.CombinedLoader([build() for build in loaders], mode)


def rows(count):
    return lambda: DataLoader(Noisy(count), 2, True)


def sharded(count):
    """Lightning gives this sampler the trainer's epoch."""
    return lambda: DataLoader(Noisy(count), 2, sampler=data.DistributedSampler(range(count), 1, 0))


UNEVEN = {
    "sharded": (sharded(6), 1.0),
    "limit": (rows(8), 3),
    "limit, sharded": (sharded(8), 3),
    "limit, a stream": (LOADERS["stream"], 3),
    "limit, a stream with a state": (lambda: DataLoader(Sized(), 2), 3),
    "min_size": (combined("min_size", rows(10), rows(6)), 1.0),
    "max_size": (combined("max_size", rows(8), rows(4)), 1.0),
    "max_size_cycle": (combined("max_size_cycle", rows(10), rows(4)), 1.0),
    "max_size_cycle, sharded": (combined("max_size_cycle", sharded(10), sharded(4)), 1.0),
}


@pytest.mark.filterwarnings("error:The sampler has not repeated")
@pytest.mark.parametrize(
    ("name", "every", "reloads"),
    [*itertools.product(UNEVEN, [1, None], [0]), ("limit", 1, 1), ("max_size", 1, 1)],
)
def test_a_resume_follows_passes_that_are_not_the_trainers_epochs(tmp_path, name, every, reloads):
    build, limit = UNEVEN[name]

    def fit(path=None, **arguments):
        arguments |= {"limit_train_batches": limit, "reload_dataloaders_every_n_epochs": reloads}
        module = module_for(build, seed=0)
        trainer = trainer_for(tmp_path, max_epochs=3, limit_val_batches=0, **arguments)
        trainer.fit(module, ckpt_path=path)
        return module.seen

    saving = L.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=every, save_top_k=-1
    )
    whole = fit(callbacks=[saving])
    per_epoch = len(whole) // 3
    for step in range(every or per_epoch, 2 * per_epoch + 1, every or per_epoch):
        assert fit(tmp_path / f"step={step}.ckpt") == whole[step:], step


@pytest.mark.parametrize("owner", ["module", "data module"])
@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        ("on_before_batch_transfer", "cpu"),
        ("transfer_batch_to_device", "cpu"),
        (None, "meta"),
    ],
)
def test_a_hook_that_comes_before_the_transfer_gets_a_host_batch(
    tmp_path, monkeypatch, owner, hook, expected
):
    """torch's `meta` device stands for the trainer's GPU."""
    monkeypatch.setattr("shim.patches.lightning._plain", lambda device: torch.device("meta"))
    delivered = []

    def note(batch):
        delivered.append(batch.device.type)
        return torch.zeros(2)

    class Data(L.LightningDataModule):
        @shim.to_device_dataloader(device_transform=note)
        def train_dataloader(self):
            return DataLoader(range(4), 2)

    module, datamodule = module_for(None), Data()
    if hook is not None:
        setattr(module if owner == "module" else datamodule, hook, lambda batch, *_: batch)
    trainer_for(tmp_path, max_epochs=1, limit_val_batches=0).fit(module, datamodule=datamodule)
    assert delivered == [expected] * 2
