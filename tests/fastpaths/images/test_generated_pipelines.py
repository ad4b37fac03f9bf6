"""Any pipeline, over images of any size and mode. EXAMPLES sets how many are tried."""

import os
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.fastpaths.images.support import compare, exactly, noise, outcome, picture, stored
from tests.support import make

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")
EXAMPLES = int(os.environ.get("EXAMPLES", 120))


class Opened:
    def __init__(self, paths, mode, transform):
        self.paths, self.mode, self.transform = paths, mode, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        return {
            "image": self.transform(image.convert(self.mode) if self.mode else image),
            "at": index,
        }


def inspect(value):
    """Whatever a step could see of its input goes into the generator."""
    if isinstance(value, Image.Image):
        seen = value.mode, value.size, sorted(value.info), getattr(value, "filename", "")
    else:
        seen = value.dtype, value.shape, value.stride()[1:]
    random.seed(repr((type(value), seen, random.random())))
    return value


def one_by_one(samples):
    """A collate_fn that can tell each sample's type, strides and memory."""
    images = [each["image"] if type(each) is dict else each[0] for each in samples]
    assert len({image.untyped_storage().data_ptr() for image in images}) == len(images)
    return repr(exactly(samples)), [image.storage_offset() for image in images]


def pipeline(rng, channels):
    """Most are legal, and end in one size."""
    choose = rng.choice

    def size(most=20):
        return choose([rng.randint(1, most), (rng.randint(1, most), rng.randint(2, most))])

    def padding():
        sides = tuple(rng.randint(0, 7) for _ in range(choose([1, 2, 4])))
        mode = choose(["constant", "constant", "edge", "reflect", "symmetric"])
        fill = choose([0, 0, 200, tuple(range(9, 9 + channels)), 0.5, 300])
        return {"padding": choose([sides[0], sides]), "fill": fill, "padding_mode": mode}

    def filter():
        names = ["bilinear", "bicubic"] * 4 + ["nearest", "lanczos", "box", "hamming"]
        return v1.InterpolationMode(choose(names))

    def geometry(to_one_size=False):
        options = [
            lambda t: t.CenterCrop(size()),
            lambda t: t.RandomCrop(
                size(), pad_if_needed=rng.random() < 0.9, **choose([{}, padding()])
            ),
            lambda t: t.RandomResizedCrop(
                size(40), choose([(0.08, 1), (0.9, 1.2)]), interpolation=filter()
            ),
            lambda t: t.Resize((rng.randint(2, 40), rng.randint(2, 40)), filter()),
        ]
        if not to_one_size:
            options += [
                lambda t: t.Resize(rng.randint(4, 30), filter(), choose([None, 31])),
                lambda t: t.Pad(**padding()),
                lambda t: t.RandomHorizontalFlip(choose([0.5, 0.3, 0, 1])),
                lambda t: t.RandomVerticalFlip(),
            ] * 2
        return choose(options)(choose([v1, v2]))

    def unknown():
        options = [
            inspect,
            inspect,
            v1.ColorJitter(0.3),
            v2.RandomRotation(9),
            v1.RandomGrayscale(),
        ]
        return [choose(options)] * (rng.random() < 0.02)

    def some(make_step, most):
        return [step for _ in range(rng.randint(0, most)) for step in (make_step(), *unknown())]

    dtype = choose(
        [torch.float32] * 3 + [torch.float16, torch.bfloat16, torch.float64, torch.int16]
    )
    to_tensor, scale = choose(
        [
            ([v1.ToTensor()], []),
            ([v2.ToTensor()], []),
            ([v1.PILToTensor()], [v1.ConvertImageDtype(dtype)]),
            ([v2.PILToTensor()], [v2.ConvertImageDtype(dtype)]),
            (
                [v2.ToImage()],
                [v2.ToDtype(dtype, choose([True, False])), *[v2.ToPureTensor()] * choose([0, 1])],
            ),
        ]
    )
    form = choose([list, tuple, torch.tensor, np.array])
    mean, std = (
        form([rng.uniform(0.1, 1) for _ in range(choose([channels, 1]))]) for _ in range(2)
    )
    normalize = [choose([v1, v2]).Normalize(mean, std, choose([False, True]))] * choose([0, 1, 1])
    steps = [*unknown(), *some(geometry, 2), geometry(to_one_size=True), *some(geometry, 1)]
    for step in (*to_tensor, *scale, *normalize):
        steps += [step, *unknown(), *some(geometry, rng.random() < 0.15)]
    return choose([v1, v2]).Compose([*steps, *[v1.RandomErasing()] * (rng.random() < 0.03)])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, rng, paths = tmp_path_factory.mktemp("modes"), random.Random(0), {}
    for mode in ("RGB", "L", "P", "RGBA", "1", "I;16"):
        for number in range(30):
            path = (
                root / f"{mode}{number}.{'jpg' if mode in ('RGB', 'L') and number % 4 else 'png'}"
            )
            image = picture(
                *(rng.randint(1, rng.choice([6, 70, 70])) for _ in range(2)),
                "L" if mode == "I;16" else mode,
                number,
            )
            image.convert(mode).save(path, subsampling=number % 3, progressive=number % 5 == 0)
            paths.setdefault(mode, []).append(path)
    return paths


def dataset_for(rng, files):
    channels = rng.choice([3, 3, 1])
    transform = pipeline(rng, channels)
    if rng.random() < 0.4:
        data = noise(7, rng.randint(1, 24), rng.randint(2, 24), channels)
        if channels == 1:
            return stored(datasets.MNIST, torch.from_numpy(data[..., 0]), transform)
        return stored(datasets.CIFAR10, data, transform)
    mode = "RGB" if channels == 3 else "L"
    paths = rng.sample(files[mode], 6) + rng.sample(files[rng.choice(list(files))], 1)
    return Opened(paths, rng.choice([mode, mode, None]), transform)


def test_any_pipeline_gives_torchs_batches_errors_and_draws(files, each_build, unchecked):
    paths = []
    for number in range(EXAMPLES):
        rng = random.Random(f"{each_build} {number}")
        dataset, workers = dataset_for(rng, files), rng.choice([0] * 15 + [1, 2])
        print(number, dataset.transform)
        collate_fn = rng.choice([None, None, one_by_one])
        paths.append(compare(dataset, 3, num_workers=workers, collate_fn=collate_fn))
    assert sum(", images" in path for path in paths) > EXAMPLES / 2


def test_with_a_seed_the_path_changes_no_batch(files):
    paths = []
    for number in range(EXAMPLES // 2):
        dataset = dataset_for(rng := random.Random(number), files)
        print(number, dataset.transform)
        fast, general = (
            make(dataset, 3, True, num_workers=workers, options={"seed": 1, "fast_paths": is_fast})
            for workers in [rng.choice([0] * 6 + [1, 2])]
            for is_fast in (True, False)
        )
        assert outcome(fast) == outcome(general)
        assert "differs" not in fast.stats.path
        paths.append(fast.stats.path)
    assert sum(", images" in path for path in paths) > len(paths) / 2
