"""Which datasets and transforms take the image path, and what makes them leave it."""

import functools
import os
import pathlib

import numpy as np
import pandas as pd
import pytest
import timm.data
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, default_collate
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from shim.fastpaths.images import kernels
from tests.fastpaths.images.support import compare, noise, outcome, stored, write_folder
from tests.support import is_before, make, run_script

FAST = ", images -> "


def training(*more, t=v1):
    return t.Compose(
        [
            t.RandomResizedCrop(16),
            t.RandomHorizontalFlip(),
            *more,
            v1.ToTensor(),
            t.Normalize([0.4], [0.3]),
        ]
    )


def small():
    return v1.Compose([v1.RandomCrop(8, 2), v1.RandomHorizontalFlip(), v1.ToTensor()])


def greys():
    return torch.from_numpy(noise(9, 8, 8))


TORCHVISION = {
    "ImageFolder": lambda root: datasets.ImageFolder(root, training()),
    "DatasetFolder": lambda root: datasets.DatasetFolder(
        root, Image.open, (".jpg",), training(t=v2)
    ),
    "ImageNet": lambda root: stored(
        datasets.ImageNet,
        [],
        training(),
        samples=datasets.ImageFolder(root).samples,
        loader=datasets.folder.default_loader,
    ),
    "CIFAR10": lambda _: stored(datasets.CIFAR10, noise(9, 3, 8, 8).transpose(0, 2, 3, 1), small()),
    "CIFAR100": lambda _: stored(datasets.CIFAR100, noise(9, 8, 8, 3), training()),
    "MNIST": lambda _: stored(datasets.MNIST, greys(), small(), targets=torch.arange(9)),
    "FashionMNIST": lambda _: stored(datasets.FashionMNIST, greys(), v1.ToTensor()),
    "EMNIST": lambda _: stored(datasets.EMNIST, greys().transpose(1, 2), training()),
    "QMNIST": lambda _: stored(
        datasets.QMNIST, greys(), small(), targets=torch.arange(18).view(9, 2), compat=True
    ),
    "SVHN": lambda _: stored(datasets.SVHN, noise(9, 3, 8, 8), small(), labels=np.arange(9)),
}


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvisions_datasets_take_the_path_also_in_a_subset(name, folder):
    assert FAST in compare(dataset := TORCHVISION[name](folder))
    assert FAST in compare(Subset(dataset, [5, 0, 3, 3, 7]), num_workers=1)


@pytest.mark.parametrize("name", TORCHVISION)
def test_a_collate_fn_that_mixes_images_runs_as_written(name, folder):
    def mix(samples):
        return v2.MixUp(num_classes=20)(*default_collate(samples))

    assert ", images (as written: mix)" in compare(TORCHVISION[name](folder), collate_fn=mix)


def test_a_collate_fn_may_be_given_pillow_images(folder):
    def as_text(samples):
        return [(repr(type(x)), x.mode, x.size, x.info, x.tobytes(), y) for x, y in samples]

    dataset = datasets.ImageFolder(folder, v1.RandomResizedCrop(9))
    assert ", images" in compare(dataset, collate_fn=as_text)


class Photos:
    def __init__(self, root, read, transform=None):
        self.root, self.folder, self.read = str(root), pathlib.Path(root), read
        self.names = sorted(str(path.relative_to(root)) for path in root.glob("*/*"))
        self.paths = [root / name for name in self.names]
        self.frame = pd.DataFrame({"name": self.names, "label": range(len(self.names))})
        self.transform, self.whole = transform or training(), datasets.ImageFolder(root)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.read(self, index)

    def augment(self, image):
        return self.transform(image)


def through_a_file(self, i):
    with open(self.paths[i], "rb") as file:
        image = Image.open(file).convert("RGB")
    return self.augment(image)


def in_a_with_statement(self, i):
    with Image.open(self.paths[i]) as image:
        return self.transform(image)


def from_a_row(self, i):
    row = self.frame.iloc[i]
    return self.transform(Image.open(self.folder / row["name"])), row["label"], row["name"]


def after_its_file_is_closed(self, i):
    with Image.open(self.paths[i]) as image:
        pass
    return self.transform(image)


def twice(self, i):
    image = Image.open(self.paths[i])
    return self.transform(image), self.transform(image)


def unless_it_is_grey(self, i):
    image = Image.open(self.paths[i])
    return self.transform(image if image.mode == "RGB" else image.convert("RGB"))


@pytest.mark.parametrize(
    "read",
    [
        lambda self, i: (self.transform(Image.open(self.paths[i]).convert("RGB")), i),
        lambda self, i: self.transform(Image.open(os.path.join(self.root, self.names[i]))),
        lambda self, i: self.transform(Image.open(self.root + "/" + self.frame.iloc[i, 0])),
        lambda self, i: self.transform(Image.open(str(self.folder / self.frame["name"][i]))),
        lambda self, i: self.transform(
            Image.open(self.folder / "class0" / (str(i // 2 * 2) + ".jpg"))
        ),
        lambda self, i: self.transform(
            Image.open(self.paths[i]).resize((20, 30), Image.Resampling.BILINEAR)
        ),
        lambda self, i: self.transform(Image.open(self.paths[i]).convert("L").resize((20, 30))),
        lambda self, i: {"x": [self.transform(self.whole[i][0])], "path": self.names[i]},
        through_a_file,
        in_a_with_statement,
        from_a_row,
    ],
)
def test_hand_written_datasets_take_the_path(read, folder):
    assert FAST in compare(Photos(folder, read))


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (twice, "uses an image twice"),
        (unless_it_is_grey, "uses .mode of an image at test_datasets.py"),
        (lambda self, i: (Image.open(self.paths[i]), i)[1], "an image that it does not return"),
        (lambda self, i: (open(self.paths[i], "rb"), i)[1], "a file that is not its image"),  # noqa: SIM115
        (lambda self, i: isinstance(Image.open(self.paths[i]), Image.Image), "looks into an image"),
        (lambda self, i: np.array(Image.open(self.paths[0])), "other than a sample's own path"),
        (lambda self, i: np.array(Image.open(self.paths[i])), "gives an image to array"),
    ],
)
def test_other_uses_of_an_image_take_the_general_path(read, reason, folder):
    assert reason in compare(Photos(folder, read), 1)


def test_an_image_whose_file_is_closed_raises_as_under_torch(folder):
    assert "images" not in compare(Photos(folder, after_its_file_is_closed))


def test_images_among_several_datasets_keep_their_order_of_draws(folder):
    one = datasets.ImageFolder(folder, training())
    assert "general" in compare(ConcatDataset([one, one]))
    assert "general" in compare(StackDataset(one, one))


IS_OLD_TIMM = is_before("timm", 1, 0, 16)


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ({}, FAST),
        (
            {"use_prefetcher": True, "interpolation": "bicubic"},
            "gives an image to ToNumpy" if IS_OLD_TIMM else FAST,
        ),
        ({"is_training": True, "color_jitter": None, "interpolation": "random"}, FAST),
        ({"is_training": True}, "gives an image to ColorJitter"),
        (
            {"is_training": True, "auto_augment": "rand-m9", "re_prob": 0.5},
            "gives an image to RandAugment",
        ),
    ],
)
def test_timms_pipelines_take_the_path_if_every_step_is_known(arguments, path, folder):
    assert path in compare(
        datasets.ImageFolder(folder, timm.data.create_transform(24, **arguments))
    )


@pytest.mark.parametrize("use_prefetcher", [False, True])
@pytest.mark.parametrize("damage", [None, 0, 700])
def test_timms_own_dataset_takes_the_path_and_still_passes_over_a_bad_file(
    use_prefetcher, damage, tmp_path, caplog
):
    if IS_OLD_TIMM and damage:
        pytest.skip("The old class does not pass over a file that is cut short.")
    bad = write_folder(tmp_path) / "class0/2.jpg"
    bad.write_bytes(bad.read_bytes()[:damage])
    transform = timm.data.create_transform(
        24, is_training=True, color_jitter=None, use_prefetcher=use_prefetcher
    )
    dataset = timm.data.ImageDataset(str(tmp_path), transform=transform)
    collate_fn = timm.data.loader.fast_collate if use_prefetcher else None
    path = compare(dataset, 3, False, collate_fn=collate_fn)
    # The old class counts its errors in an attribute, so it changes as it loads.
    assert ("changes a value of type ImageDataset" if IS_OLD_TIMM else ", images") in path
    assert caplog.text.count("Skipped sample") == (0 if damage is None else 4)


def or_the_next(self, i):
    try:
        return self.transform(Image.open(self.paths[i]).convert("RGB"))
    except KeyError:
        return self[(i + 1) % len(self)]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: step,
        v1.Lambda,
        lambda step: v2.RandomApply([step], 1),
        lambda step: functools.wraps(v1.functional.rotate)(lambda image: step(image)),
        lambda step: type("Step", (), {"__new__": lambda cls, image: step(image)}),
    ],
)
def test_a_step_with_a_state_is_not_called_again_for_a_handler(wrap, folder):
    path = compare(lambda: Photos(folder, or_the_next, training(wrap(Counting(fails_at=3)))))
    assert "gives an image to" in path


def test_known_steps_may_run_under_a_try(folder):
    assert FAST in compare(Photos(folder, or_the_next))


def test_a_resize_of_a_tensor_takes_the_general_path(folder):
    dataset = datasets.ImageFolder(folder, v2.Compose([v2.ToImage(), v2.RandomResizedCrop(9)]))
    assert "general (RandomResizedCrop is given a tensor" in compare(dataset)


class Counting:
    def __init__(self, fails_at=None):
        self.calls, self.fails_at = 0, fails_at

    def __call__(self, image):
        self.calls += 1
        if self.calls == self.fails_at:
            raise KeyError(self.calls)
        return image.rotate(self.calls)


@pytest.mark.parametrize("fails_at", [None, 2, 7])
def test_an_unknown_step_is_called_once_for_each_sample_even_if_it_raises(fails_at, folder):
    path = compare(lambda: datasets.ImageFolder(folder, training(Counting(fails_at))))
    assert "gives an image to Counting" in path


@pytest.mark.parametrize("collate_fn", [None, list])
def test_skipping_calls_an_unknown_step_as_often_as_on_the_general_path(collate_fn, tmp_path):
    (write_folder(tmp_path, 12) / "class0/6.jpg").write_bytes(b"")

    def run(is_fast):
        dataset = datasets.ImageFolder(tmp_path, training(step := Counting()))
        options = {"seed": 0, "on_error": "skip", "fast_paths": is_fast}
        return outcome(make(dataset, 3, collate_fn=collate_fn, options=options)), step.calls

    assert run(True) == run(False)


def test_an_error_in_an_unknown_step_names_its_sample(folder):
    with pytest.raises(KeyError) as caught:
        list(make(datasets.ImageFolder(folder, training(Counting(7))), 4))
    assert "the sample at index 6" in caught.value.__notes__[0]


def test_what_an_unknown_step_changes_is_seen(folder):
    def read(self, i):
        return self.transform(Image.open(self.paths[i])), self.counting.calls

    def build():
        dataset = Photos(folder, read, training(counting := Counting()))
        dataset.counting = counting
        return dataset

    assert "gives an image to Counting" in compare(build)


def test_an_unknown_step_may_change_a_known_one(folder):
    def build():
        flip = v1.RandomHorizontalFlip(0)

        def ramp(image):
            flip.p = min(flip.p + 0.1, 1)
            return image

        return datasets.ImageFolder(folder, training(ramp, flip))

    assert "gives an image to ramp" in compare(build)


class OnlyNew:
    def __init__(self):
        self.seen = set()

    def __call__(self, image):
        key = image.getpixel((0, 0))[0] // 8
        is_new = key not in self.seen
        self.seen.add(key)
        return v1.PILToTensor()(image) if is_new else None


def or_minus_one(self, i):
    image = self.transform(Image.open(self.paths[i]))
    return -1 if image is None else image


@pytest.mark.parametrize("collate_fn", [None, list])
def test_a_step_that_gives_none_is_not_called_again(collate_fn, folder):
    def steps():
        return v1.Compose([v1.Resize((4, 4)), OnlyNew()])

    path = functools.partial(compare, collate_fn=collate_fn)
    assert "images" not in path(lambda: datasets.ImageFolder(folder, steps()))
    assert "images" not in path(lambda: Photos(folder, or_minus_one, steps()))


def test_a_step_may_give_several_images_or_none(folder):
    def or_zeros(self, i):
        image = self.transform(Image.open(self.paths[i]))
        return torch.zeros(3, 16, 16) if image is None else image

    transform = v1.Compose([training(), lambda image: None if image[0, 0, 0] > 0 else image])
    compare(Photos(folder, or_zeros, transform))
    transform = v1.Compose([training(), v1.FiveCrop(4)])
    assert "gives an image to FiveCrop" in compare(datasets.ImageFolder(folder, transform))


@pytest.mark.parametrize(
    "edit",
    [
        lambda steps: setattr(steps[0], "size", (9, 9)),
        lambda steps: steps.pop(1),
        lambda steps: steps[3].mean.__setitem__(0, 0.1),
        lambda steps: steps[3].std.mul_(2),
        lambda steps: steps[1].register_forward_hook(lambda _, __, image: image.rotate(90)),
        lambda steps: setattr(steps[1], "forward", lambda image: image),
    ],
)
def test_a_transform_that_is_edited_in_mid_epoch_is_followed(edit, folder):
    def batches(loader):
        torch.manual_seed(0)
        steps = loader.dataset.transform.transforms
        steps[3].std = torch.tensor([0.3])
        first = next(rest := iter(loader))
        edit(steps)
        return [images.tolist() for images, _ in (first, *rest, *loader)]

    ours, theirs = (
        build(datasets.ImageFolder(folder, training()), 3) for build in (make, DataLoader)
    )
    assert batches(ours) == batches(theirs)


def test_a_patched_transform_runs_as_written(folder, monkeypatch):
    monkeypatch.setattr(v1.RandomHorizontalFlip, "forward", lambda self, image: image.rotate(5))
    assert "gives an image to RandomHorizontalFlip" in compare(
        datasets.ImageFolder(folder, training())
    )


def test_batches_may_keep_their_tensor_type(folder):
    transform = v2.Compose([v2.CenterCrop(9), v2.ToImage()])
    with tv_tensors.set_return_type("TVTensor"):
        assert "TVTensor" in compare(datasets.ImageFolder(folder, transform))


def test_a_wrong_kernel_is_caught_at_the_first_batch(folder, monkeypatch):
    resized = kernels.resized
    monkeypatch.setattr(kernels, "resized", lambda *arguments: resized(*arguments) ^ 1)
    dataset = datasets.ImageFolder(folder, training())
    batches, [warning], states = outcome(make(dataset, 4))
    assert (batches, set(), states) == outcome(DataLoader(dataset, 4))
    assert "No batch before it had taken the path" in warning


def test_the_report_says_what_is_slower_without_the_kernels(folder, each_build):
    path = compare(datasets.ImageFolder(folder, training()))
    assert ("the C kernels were not built" if each_build == "no compiler" else FAST) in path


def test_an_unknown_pillow_does_its_own_resizing(folder, monkeypatch):
    monkeypatch.setattr(kernels, "pass_order", lambda: None)
    assert "resizes in an unknown way" in compare(datasets.ImageFolder(folder, training()))


def test_with_a_seed_any_workers_give_the_same_batches(folder):
    dataset = datasets.ImageFolder(folder, training())
    settings = [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "forkserver"}]
    first, *rest = (
        outcome(make(dataset, 3, True, options={"seed": 0}, **each))[0] for each in settings
    )
    assert rest == [first, first]


def test_other_datasets_need_neither_pillow_nor_torchvision(tmp_path):
    source = """
        import sys, torch, shim
        with shim.to_device_dataloader(on_error="skip"):
            list(torch.utils.data.DataLoader(range(4)))
        assert not {"PIL", "torchvision"} & set(sys.modules)
        print("neither")
    """
    assert "neither" in run_script(tmp_path, source).stdout


def test_a_first_batch_in_inference_mode_leaves_the_rest_on_the_path(folder):
    def batches(loader):
        torch.manual_seed(0)
        with torch.inference_mode():
            first = next(rest := iter(loader))
        return [images.tolist() for images, _ in (first, *rest)]

    dataset = datasets.ImageFolder(folder, training())
    assert batches(ours := make(dataset, 3)) == batches(DataLoader(dataset, 3))
    assert ", images" in ours.stats.path


def test_a_tensor_in_a_transforms_list_that_is_edited_in_place_is_followed(folder, unchecked):
    def batches(cls):
        mean = torch.tensor([0.1, 0.2, 0.3])
        to_float = v2.ToDtype(torch.float32, scale=True)
        steps = [v2.CenterCrop(9), v2.ToImage(), to_float, v2.Normalize(mean, [1, 1, 1])]
        first = next(rest := iter(cls(datasets.ImageFolder(folder, v2.Compose(steps)), 3)))
        mean += 1
        return [images.tolist() for images, _ in (first, *rest)]

    assert batches(make) == batches(DataLoader)
