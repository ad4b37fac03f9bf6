"""A tiny job for each library. Each takes a folder, and a `Run` that watches its batches."""

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

TEXTS = [f"Row {row} says {'very ' * (row % 7)}little." for row in range(48)]


def timm(folder, run):
    import timm
    from timm.data import create_dataset, create_loader

    for number in range(24):
        (path := folder / f"train/class{number % 2}/{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        pixels = np.random.default_rng(number).integers(256, size=(48, 56, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path)
    dataset = create_dataset("", str(folder), split="train", is_training=True)
    arguments = {"is_training": True, "num_workers": 2, "use_prefetcher": False}
    model = timm.create_model("test_resnet", num_classes=2)
    run.loop(
        create_loader(dataset, 32, 4, **arguments),
        model,
        lambda batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )


def _arguments(folder):
    saving = {"max_steps": 10, "save_steps": 3, "per_device_train_batch_size": 8}
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    } | saving


def trl(folder, run):
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8))
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    config = SFTConfig(bf16=False, **_arguments(folder))
    run.trainer(SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer))


def sentence_transformers(folder, run):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    rows = datasets.Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
    loss = losses.MultipleNegativesRankingLoss(model)
    arguments = st.SentenceTransformerTrainingArguments(**_arguments(folder))
    run.trainer(st.SentenceTransformerTrainer(model, arguments, rows, loss=loss))


def monai(folder, run):
    import monai
    from monai import transforms as t

    monai.utils.set_determinism(0)
    rows = [{"image": torch.rand(1, 12, 12)} for _ in range(24)]
    steps = t.Compose(
        [t.RandFlipd("image", 0.5), t.RandSpatialCropd("image", 8, random_size=False)]
    )
    model = monai.networks.nets.UNet(2, 1, 1, (2, 4), (2,))
    loader = monai.data.DataLoader(monai.data.Dataset(rows, steps), 2, batch_size=4, shuffle=True)
    run.loop(loader, model, lambda batch: model(batch["image"]).square().mean())


def torch_geometric(folder, run):
    import torch_geometric as pyg

    graphs = [pyg.data.Data(torch.rand(n, 3), torch.randint(n, (2, 9))) for n in range(3, 27)]
    model = pyg.nn.GCNConv(3, 1)
    loader = pyg.loader.DataLoader(graphs, 4, shuffle=True, num_workers=2)
    run.loop(loader, model, lambda batch: model(batch.x, batch.edge_index).square().mean())


def webdataset(folder, run):
    import webdataset as wds

    shards = [f"{folder}/{number}.tar" for number in range(4)]
    for number, path in enumerate(shards):
        with wds.TarWriter(path) as tar:
            for row in range(8):
                tar.write({"__key__": f"{number}_{row}", "x.npy": np.float32([number, row])})
    rows = wds.WebDataset(shards, shardshuffle=4).shuffle(8, seed=1).decode().to_tuple("x.npy")
    model = torch.nn.Linear(2, 1)
    loader = DataLoader(rows.batched(4), None, num_workers=2)
    run.loop(loader, model, lambda batch: model(batch[0]).square().mean())


def ignite(folder, run):
    import ignite.distributed as idist
    from ignite.engine import Engine

    def drive(loader, step, epochs):
        Engine(lambda engine, batch: step(batch)).run(loader, max_epochs=epochs)

    model = torch.nn.Linear(3, 1)
    loader = idist.auto_dataloader(TensorDataset(torch.rand(24, 3)), batch_size=4, shuffle=True)
    run.loop(loader, model, lambda batch: model(batch[0]).square().mean(), drive)


def torchdata(folder, run):
    from torchdata.stateful_dataloader import StatefulDataLoader

    model = torch.nn.Linear(3, 1)
    loader = StatefulDataLoader(TensorDataset(torch.rand(24, 3)), 4, True, num_workers=2)
    run.loop(loader, model, lambda batch: model(batch[0]).square().mean())


JOBS = (timm, trl, sentence_transformers, monai, torch_geometric, webdataset, ignite, torchdata)
