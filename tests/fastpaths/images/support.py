"""Files and datasets of images, and a comparison with torch's loader."""

import warnings

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets

from tests.support import make, rng_state, seed_all


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def picture(height=40, width=56, mode="RGB", seed=0):
    return Image.fromarray(noise(height, width, 3, seed=seed)).convert(mode)


def write_folder(root, count=8):
    """JPEGs of several sizes and chroma subsamplings, in two classes."""
    for number in range(count):
        (folder := root / f"class{number % 2}").mkdir(exist_ok=True)
        image = picture(36 + number * 7 % 30, 64 - number * 5 % 30, seed=number)
        image.save(folder / f"{number}.jpg", subsampling=number % 3)
    return root


def stored(cls, data, transform, **attributes):
    """One of torchvision's datasets, without the download that its constructor checks."""
    dataset = cls.__new__(cls)
    datasets.VisionDataset.__init__(dataset, transform=transform)
    vars(dataset).update({"data": data, "targets": list(range(len(data))), **attributes})
    return dataset


def exactly(value):
    if isinstance(value, torch.Tensor):
        bits = value.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), hash(bits)
    if isinstance(value, dict):
        return {key: exactly(part) for key, part in value.items()}
    return type(value)(map(exactly, value)) if isinstance(value, list | tuple) else value


def outcome(loader, epochs=2):
    """Every batch or error, every warning, and the generators' states afterwards."""
    seed_all(0)
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(epochs):
            batches = iter(loader)
            for _ in range(len(loader)):
                try:
                    results.append(exactly(next(batches)))
                except Exception as error:
                    results.append((type(error), "" if loader.num_workers else str(error)))
            assert next(batches, None) is None
    warned = {str(each.message) for each in caught if each.category is not ResourceWarning}
    return results, set() if loader.num_workers else warned, hash(repr(rng_state()))


def compare(build, size=4, shuffle=True, **arguments):
    """`build` is a dataset, or makes one. Returns the path that our loader took."""
    ours, theirs = (build() if callable(build) else build for _ in range(2))
    loader = make(ours, size, shuffle, **arguments)
    assert outcome(loader) == outcome(DataLoader(theirs, size, shuffle, **arguments))
    return loader.stats.path
