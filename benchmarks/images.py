"""torchvision's datasets and the usual recipes. BENCHMARK_FOLDER names an ImageFolder to use."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from benchmarks import photographs
from benchmarks.workloads import Workload

NAMES = (
    *("cifar", "cifar-v2", "cifar-seeded", "mnist", "folder", "folder-eval"),
    *("cifar-mixup", "folder-cached", "folder-eval-cached"),
)
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_REPEATS = 1000  # So that no timed run meets the end of an epoch.


def _stored(cls: Any, data: Any, targets: Any, transform: Any) -> Any:
    """The real class, without the download that its constructor checks."""
    from torchvision.datasets import VisionDataset

    dataset = cls.__new__(cls)
    VisionDataset.__init__(dataset, transform=transform)
    dataset.data, dataset.targets = data, targets
    return dataset


def build(name: str, tiny: bool, device: torch.device, repeats: int = _REPEATS) -> Workload:
    from torchvision import datasets, transforms
    from torchvision.transforms import v2

    t = v2 if name == "cifar-v2" else transforms
    scale = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)] if t is v2 else [t.ToTensor()]
    last, rows = [*scale, t.Normalize(_MEAN, _STD)], 128 if tiny else 50_000
    labels = torch.randint(10, (rows,))
    if name == "mnist":
        pixels = torch.randint(256, (rows, 28, 28), dtype=torch.uint8)
        recipe = t.Compose([t.ToTensor(), t.Normalize((0.1307,), (0.3081,))])
        return Workload(_stored(datasets.MNIST, pixels, labels, recipe), 64)
    if name.startswith("cifar"):
        planes = torch.randint(256, (rows, 3, 32, 32), dtype=torch.uint8).numpy()
        recipe = t.Compose([t.RandomCrop(32, 4), t.RandomHorizontalFlip(), *last])
        cifar = _stored(datasets.CIFAR10, planes.transpose(0, 2, 3, 1), labels.tolist(), recipe)
        options = {"seed": 0} if name == "cifar-seeded" else {}
        mixes = functools.partial(_mixed, v2.MixUp(num_classes=10)) if "mixup" in name else None
        return Workload(cifar, 128, mixes, is_random=True, options=options)
    is_eval = name.startswith("folder-eval")
    training = [t.RandomResizedCrop(224), t.RandomHorizontalFlip()]
    recipe = t.Compose([*([t.Resize(256), t.CenterCrop(224)] if is_eval else training), *last])
    root = os.environ.get("BENCHMARK_FOLDER") or photographs.generated(8 if tiny else 512)
    folder = datasets.ImageFolder(root, recipe)
    files = list(folder.samples)
    folder.samples *= 1 if tiny or len(files) > 10_000 else min(repeats, 100_000 // len(files))
    if name.endswith("-cached"):
        # Rows repeat the files, so this many are all but sure to have had each one.
        warm_up = min(10 * len(files), len(folder))
        size, options = 2 if tiny else 32, {"cache": True}
        return Workload(folder, size, is_random=not is_eval, options=options, warm_up_rows=warm_up)
    dali = functools.partial(_dali, files, is_eval)
    return Workload(folder, 2 if tiny else 32, is_random=not is_eval, dali=dali)


def _mixed(mix: Any, samples: list[Any]) -> Any:
    return mix(*default_collate(samples))


def _dali(files: list[tuple[str, int]], is_eval: bool, size: int, threads: int) -> Iterator[Any]:
    """DALI's CPU pipeline for the same recipe. Its pixels differ from torchvision's."""
    from nvidia.dali import Pipeline, fn

    paths, labels = map(list, zip(*files, strict=True))
    with Pipeline(size, threads, device_id=None) as pipeline:
        data, label = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
        if is_eval:
            image = fn.resize(fn.decoders.image(data), resize_shorter=256)
        else:
            image = fn.resize(
                fn.decoders.image_random_crop(data, random_area=[0.08, 1]), size=[224, 224]
            )
        image = fn.crop_mirror_normalize(
            image,
            crop=(224, 224),
            mean=[255 * each for each in _MEAN],
            std=[255 * each for each in _STD],
            mirror=0 if is_eval else fn.random.coin_flip(),
        )
        pipeline.set_outputs(image, label)
    while True:
        # No copy is made, which favours DALI: the next batch overwrites this one.
        images, targets = (
            torch.from_numpy(np.asarray(each.as_tensor())) for each in pipeline.run()
        )
        yield images, targets.flatten().long()
