"""A folder of JPEGs for the benchmarks, made from scikit-learn's two photographs."""

import functools
import tempfile
from pathlib import Path

import numpy as np

_SIZES = ((500, 375), (500, 375), (500, 333), (375, 500), (333, 500), (500, 500), (640, 480))


def generated(count: int) -> str:
    """Return a folder of class folders with this many files. It lasts until the program ends."""
    return _folder(count).name


@functools.cache
def _folder(count: int) -> tempfile.TemporaryDirectory[str]:
    """Like ImageNet's files in size. Three in four have no chroma subsampling, as there."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals = list(map(Image.fromarray, load_sample_images().images))
    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    for number in range(count):
        original, (width, height) = originals[number % 2], _SIZES[number % len(_SIZES)]
        zoom = min(original.width / width, original.height / height) * rng.uniform(0.8, 1)
        left = rng.uniform(0, original.width - zoom * width)
        top = rng.uniform(0, original.height - zoom * height)
        box = left, top, left + zoom * width, top + zoom * height
        (path := Path(folder.name, f"class{number % 2}", f"{number}.jpg")).parent.mkdir(
            exist_ok=True
        )
        subsampling = "4:2:0" if number // 2 % 4 == 0 else "4:4:4"
        original.resize((width, height), box=box).save(path, quality=96, subsampling=subsampling)
    return folder
