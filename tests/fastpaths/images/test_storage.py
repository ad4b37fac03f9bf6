"""The cache and reading ahead, on the image path."""

import builtins
import shutil
import threading
import time

import pytest
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as t

from shim.reporting import figures
from tests.fastpaths.images.support import compare, outcome, picture
from tests.support import assert_same, make

pytestmark = pytest.mark.usefixtures("keeps_everything")
CACHE = {"cache": True}
TRAINING = [t.RandomResizedCrop(16), t.RandomHorizontalFlip(), t.ToTensor()]


PIPELINES = {
    "training": TRAINING,
    "evaluation": [t.Resize(20), t.CenterCrop(16), t.ToTensor(), t.Normalize(0.5, 0.5)],
    "fixed, then random": [t.Resize((20, 20)), t.Pad(2), t.RandomCrop(16), t.ToTensor()],
    "nearest": [t.Resize((8, 8), t.InterpolationMode.NEAREST), t.Pad(1), t.ToTensor()],
}


class Bare:
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]))


@pytest.fixture
def mixed(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    picture().save(tmp_path / "class0/misnamed.jpg", "PNG")
    picture().save(tmp_path / "class0/progressive.jpg", progressive=True)
    for mode, suffix in (("L", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("RGBA", "png")):
        picture(mode=mode).save(tmp_path / f"class1/{mode}.{suffix}")
    (tmp_path / "class1/empty.jpg").touch()
    (tmp_path / "class1/cut.jpg").write_bytes((folder / "class0/0.jpg").read_bytes()[:-200])
    return tmp_path


@pytest.mark.parametrize("options", [CACHE, {"threads": 4}, {"threads": 4, "cache": 30_000}])
@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_files_of_every_kind_give_torchs_batches_and_errors(mixed, name, is_bare, options):
    dataset = datasets.ImageFolder(mixed, t.Compose(PIPELINES[name]))
    if is_bare:
        dataset = Bare([path for path, _ in dataset.samples], dataset.transform)
    loader = make(dataset, 1, True, options=options)
    assert outcome(loader, 3) == outcome(DataLoader(dataset, 1, True), 3)
    assert (figures.as_data(loader.stats)["cache_hits"] > 0) == ("cache" in options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["training", "evaluation"])
def test_a_changed_or_missing_file_is_read_again(folder, tmp_path, name, workers, each_build):
    shutil.copytree(folder, root := tmp_path / "copy")
    dataset = datasets.ImageFolder(root, t.Compose(PIPELINES[name]))
    list(loader := make(dataset, 1, True, num_workers=workers, options=CACHE))
    assert outcome(loader) == outcome(DataLoader(dataset, 1, True, num_workers=workers))
    assert "cache: 16 hits of 24" in loader.report()
    picture(50, 50).save(root / "class0/0.jpg")
    (root / "class1/1.jpg").unlink()
    assert outcome(loader) == outcome(DataLoader(dataset, 1, True, num_workers=workers))
    assert ", images " in loader.stats.path or "FileNotFoundError" in loader.stats.path


@pytest.mark.parametrize("name", PIPELINES)
def test_a_second_loader_finds_the_pixels_in_the_folder(folder, tmp_path, name):
    dataset = datasets.ImageFolder(folder, t.Compose(PIPELINES[name]))
    list(make(dataset, 2, options={"cache_dir": tmp_path}))
    loader = make(dataset, 2, True, options={"cache_dir": tmp_path})
    assert outcome(loader, 1) == outcome(DataLoader(dataset, 2, True), 1)
    assert "cached images: 8 hits of 8" in loader.report()


def test_rgb_takes_three_bytes_a_pixel(folder):
    dataset = datasets.ImageFolder(folder, t.Compose([t.Resize((100, 100)), t.ToTensor()]))
    list(loader := make(dataset, 2, options=CACHE))
    assert 8 * 30_000 < figures.as_data(loader.stats)["cache_bytes"] < 8 * 30_500


@pytest.mark.parametrize("workers", [0, 1])
def test_only_a_change_before_the_first_random_step_empties_it(folder, workers):
    steps = [t.Resize((20, 20)), t.RandomCrop(16), t.ToTensor()]
    dataset = datasets.ImageFolder(folder, t.Compose(steps))
    list(loader := make(dataset, 4, num_workers=workers, options=CACHE))
    for step, size, hits in ((0, (24, 24), 0), (1, (12, 12), 8), (0, (20, 20), 8)):
        steps[step].size = size
        assert outcome(loader, 1) == outcome(DataLoader(dataset, 4, num_workers=workers), 1)
        assert figures.as_data(loader.stats)["cache_hits"] == hits
    assert "since dataset" not in loader.report()


def test_an_older_iterator_is_not_given_a_newer_ones_pixels(folder):
    dataset = datasets.ImageFolder(folder, t.Compose([t.Resize((20, 20)), t.ToTensor()]))
    list(loader := make(dataset, num_workers=1, options=CACHE))
    expected = list(DataLoader(dataset))
    first = next(older := iter(loader))
    dataset.transform.transforms[0].interpolation = t.InterpolationMode.NEAREST
    assert_same(list(loader), list(DataLoader(dataset)))
    assert_same([first, *older], expected)


def test_slow_files_are_read_at_once_unasked(folder, monkeypatch):
    dataset = datasets.ImageFolder(folder, t.Compose(TRAINING))
    loader = make(dataset, 4)
    real, barrier, together = open, threading.Barrier(4, timeout=60), []

    def slow_open(path, *arguments, **keywords):
        if str(path).endswith(".jpg"):
            time.sleep(0.005)
            if threading.current_thread().name == "shim":
                together.append(barrier.wait())
        return real(path, *arguments, **keywords)

    monkeypatch.setattr(builtins, "open", slow_open)
    compare(dataset)
    assert len(together) >= 8
    list(loader)
    assert "threads: files are slow to read" in loader.report()
