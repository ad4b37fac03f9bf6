import dataclasses
import functools
import inspect
import re

import pytest
import torch
from torch.utils.data import DataLoader

import shim
from tests.support import ROOT, Noisy, run_script, torchrun

EXAMPLES = ROOT / "docs/examples"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PRINTS = {
    "decode_on_device.py": "(16, 3, 224, 224) on cpu",
    "with_hf_trainer.py": "30 predictions",
    "with_accelerate.py": "40 distinct rows",
    "with_lightning.py": "128 rows",
    "with_torchrun.py": "11 rows on 2 ranks",
}


@pytest.mark.release
def test_the_image_script_ends_with_the_same_weights_under_shim_run(tmp_path):
    source, command = (EXAMPLES / "train_images.py").read_text(), "-m shim run --backend cpu"
    # On a busy machine, torch's threads spin while they wait for each other, for minutes.
    stock, ours = (
        run_script(tmp_path, source, *each, OMP_NUM_THREADS="1") for each in ((), command.split())
    )
    assert ours.stdout.partition("weights ")[2] == stock.stdout.partition("weights ")[2] != ""
    assert "inline, images -> cpu" in ours.stderr


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"train_images.py"})
)
@pytest.mark.release
def test_each_example_runs(name, tmp_path):
    if "torchrun" in name:
        output = torchrun(tmp_path, EXAMPLES / name)
    else:
        output = run_script(tmp_path, (EXAMPLES / name).read_text(), CUDA_VISIBLE_DEVICES="").stdout
    assert PRINTS[name] in output


def test_every_option_and_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    code = " ".join(found for _, found in re.findall(r"(```|`)(.+?)\1", text, re.S))
    names = [*shim.__all__, *(field.name for field in dataclasses.fields(shim.Options))]
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []


def test_the_api_reference_has_every_public_name_with_its_parameters():
    text = (ROOT / "docs/api.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)(?:\((.*?)\))?`", text, re.M))
    assert sorted(listed) == sorted(shim.__all__)
    for name, given in listed.items():
        if name != "DeviceDataLoader" and (given or inspect.isfunction(getattr(shim, name))):
            parameters = inspect.signature(getattr(shim, name)).parameters
            assert re.findall(r"\w+", given) == list(parameters)
    members = [name for name in vars(shim.DeviceDataLoader) if not name.startswith("_")]
    assert [name for name in members if f"`{name}`" not in text] == []


def test_the_changelog_begins_with_this_version():
    assert f"## {shim.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()[:30]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {file}#{anchor}"


def first_example(page):
    found = re.search(r"```python\n(.*?)```", page.read_text(), re.S)
    return found[1] if found and page.name != "internals.md" else None


@pytest.mark.parametrize("page", [*filter(first_example, PAGES)], ids=lambda page: page.name)
@pytest.mark.release
def test_each_pages_first_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/cat").mkdir(parents=True)
    pytest.importorskip("PIL.Image").new("RGB", (64, 64)).save("photos/cat/0.jpg")
    delivered = []
    names = {
        "dataset": Noisy(16),
        "loader": DataLoader(Noisy(16), 4),
        "model": torch.nn.Linear(1, 1),
        "train": lambda: delivered.extend(DataLoader(Noisy(16), 4)),
        "train_step": lambda batch: batch.mean(),
    }
    monkeypatch.setattr(shim, "compare", functools.partial(shim.compare, seconds=1))
    example = first_example(page)
    try:
        exec(example, names)
    finally:
        shim.uninstall()
    assert len(delivered) == 4 * len(re.findall(r"^ *train\(\)", example, re.M))
