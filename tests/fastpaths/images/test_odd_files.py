"""The same pixels as under torch, or the same error."""

import io
import random

import pytest
from PIL import Image, ImageFile, ImageOps
from torchvision import datasets
from torchvision import transforms as v1

from shim.fastpaths.images import runs
from tests.fastpaths.images.support import compare, picture, write_folder
from tests.support import make


def saved(image, format="JPEG", **arguments):
    image.save(file := io.BytesIO(), format, **arguments)
    return file.getvalue()


def rotated():
    (exif := Image.Exif())[0x0112] = 6
    return saved(picture(), exif=exif)


TALL = saved(picture(400, 40))
READABLE = {
    "grey": saved(picture(mode="L")),
    "cmyk": saved(picture(mode="CMYK")),
    "palette": saved(picture(mode="P"), "PNG", transparency=3),
    "alpha": saved(picture(mode="RGBA"), "PNG"),
    "progressive": saved(picture(), progressive=True),
    "exif": rotated(),
    "png": saved(picture(), "PNG"),
    "two pictures": saved(picture(), "MPO", save_all=True, append_images=[picture(seed=1)]),
    "one pixel wide": saved(picture(300, 1)),
    "one pixel": saved(picture(1, 1)),
    "with a trailer": TALL + b"\xff\xd8 more",
}
BROKEN = {
    "truncated": TALL[:-300],
    "with no end": TALL[:-2],
    "only a header": TALL[:300],
    "a second frame": TALL[:-300] + b"\xff\xc0\x00\x03" + TALL[-300:],
    "a bad table": TALL.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\x09"),
    "empty": b"",
    "text": b"<html>Not found</html>",
}
PIPELINES = {
    "known": [v1.CenterCrop(30), v1.RandomResizedCrop(12), v1.ToTensor()],
    "unknown last": [v1.RandomCrop(9, 9), v1.ToTensor(), v1.RandomErasing()],
    "exif": [v1.RandomHorizontalFlip(), ImageOps.exif_transpose, v1.Resize((9, 9)), v1.ToTensor()],
}


def with_file(root, content, pipeline="known", **arguments):
    (write_folder(root) / "class0" / "odd.jpg").write_bytes(content)
    return datasets.ImageFolder(root, v1.Compose(PIPELINES[pipeline]), **arguments)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("name", READABLE | BROKEN)
def test_an_odd_file_gives_torchs_pixels_or_error(name, pipeline, tmp_path, unchecked):
    compare(with_file(tmp_path, (READABLE | BROKEN)[name], pipeline), 3)
    compare(with_file(tmp_path, (READABLE | BROKEN)[name], pipeline, loader=Image.open), 3)


def test_random_damage_gives_torchs_pixels_or_error(tmp_path, unchecked):
    rng = random.Random(0)
    for _ in range(100):
        content = bytearray(saved(picture(90, 30), restart_marker_rows=rng.choice([0, 1])))
        for _ in range(3):
            content[rng.randrange(rng.choice([700, len(content)]))] = rng.choice(
                [0, 255, rng.randrange(256)]
            )
        dataset = with_file(tmp_path, content)
        dataset.samples[:] = [each for each in dataset.samples if each[0].endswith("odd.jpg")]
        compare(dataset)


@pytest.mark.parametrize("limit", [10_000, 5_000], ids=["warns", "raises"])
def test_pillows_size_limit_holds(limit, tmp_path, monkeypatch, unchecked):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    compare(with_file(tmp_path, TALL))


def test_truncated_files_load_if_pillow_is_told_to(tmp_path, monkeypatch, unchecked):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for name in ("truncated", "a bad table"):
        compare(with_file(tmp_path, BROKEN[name]))
        compare(with_file(tmp_path, BROKEN[name], "unknown last"))


@pytest.mark.parametrize("name", READABLE)
def test_an_odd_file_sends_no_other_through_the_real_steps(name, tmp_path, monkeypatch, unchecked):
    monkeypatch.setattr(runs.Run, "real", None)
    assert len(list(loader := make(with_file(tmp_path, READABLE[name]), 9))) == 1
    assert ", images ->" in loader.stats.path


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("pipeline", ["known", "unknown last"])
def test_skipping_names_each_file(pipeline, workers, tmp_path):
    with_file(tmp_path, BROKEN["truncated"])
    (tmp_path / "class1" / "empty.jpg").touch()
    dataset = datasets.ImageFolder(tmp_path, v1.Compose(PIPELINES[pipeline]))
    loader = make(dataset, 2, num_workers=workers, options={"on_error": "skip"})
    with pytest.warns(UserWarning, match="was skipped") as caught:
        assert sum(len(labels) for _, labels in loader) == 8
    first, second = (str(each.message) for each in caught)
    assert "odd.jpg') was skipped, as it raised OSError: image file is truncated" in first
    assert "empty.jpg') was skipped" in second
