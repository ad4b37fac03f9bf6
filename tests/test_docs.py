import dataclasses
import inspect
import re

import pytest

import shim
from tests.support import ROOT, run_script, torchrun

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


def test_every_link_leads_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
