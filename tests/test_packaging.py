"""The wheel, built from an sdist as a release would be, and run far from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import shim
from tests.support import ROOT

KERNELS = "shim/native/_kernels"


def python(*arguments, **keywords):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("build") / "source"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "*.so")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignore)
    python("-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


@pytest.mark.release
def test_the_wheel_holds_every_module_and_no_other_package(wheel):
    assert f"-{shim.__version__}-" in wheel.name
    expected = {"shim/py.typed", *(f"{KERNELS}.{end}" for end in ("abi3.so", "pyi"))}
    for package, prefix in (("shim", "shim"), ("patches", "shim/patches")):
        for folder, _, names in os.walk(ROOT / package):
            place = folder.replace(str(ROOT / package), prefix)
            expected |= {f"{place}/{name}" for name in names if name.endswith(".py")}
    names = zipfile.ZipFile(wheel).namelist()
    installed = {name for name in names if ".dist-info/" not in name}
    assert {name for name in installed if not name.endswith((".c", ".h"))} == expected


@pytest.mark.release
def test_it_installs_with_no_compiler_and_the_report_says_what_is_slower(wheel, tmp_path):
    sdist, site = next(wheel.parent.glob("*.tar.gz")), tmp_path / "site"
    install = "-m pip install --no-deps --no-index --no-build-isolation --no-cache-dir --target"
    python(*install.split(), site, sdist, env=os.environ | {"CC": str(tmp_path / "no-compiler")})
    source = """
from shim import DeviceDataLoader
from torchvision import datasets, transforms
from PIL import Image
Image.new("RGB", (9, 9)).save("site/one.jpg")
loader = DeviceDataLoader(datasets.ImageFolder(".", transforms.ToTensor()))
print(len(list(loader)), loader.report())
"""
    output = python("-c", source, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert "images (the C kernels were not built" in output


@pytest.mark.release
def test_the_demo_runs_from_the_installed_wheel_with_equal_losses(wheel, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    output = python("-m", "shim", "demo", "--steps", "40", cwd=tmp_path, env=environment)
    table = [
        line.split() for line in output.splitlines() if line.endswith(" s") and "[" not in line
    ]
    assert [row[0] for row in table[:3]] == ["torch", "shim", "cached"]
    assert table[0][1] == table[1][1] == table[2][1]
    assert f"{site}/shim/cli/demo.py" in output


def test_the_public_names():
    assert set(shim.__all__) == {
        *("to_device_dataloader", "adopt", "DeviceDataLoader", "Options", "WorkerInit"),
        *("DataLoaderMode", "LastBatch", "OnError", "OptionsError", "ShimError"),
        *("install", "uninstall", "compare", "report"),
        *("Backend", "BackendCallback", "BackendType", "DeviceType", "backend", "current_backend"),
        *("current_torch_device", "get_backend_args", "use_cs", "to_poptorch_dataloader"),
        *("to_cerebras_dataloader", "get_default_inis", "update_runconfig_debug_args_path"),
        *("DataExecutor", "step_closure", "checkpoint_closure", "update_dataclass_from_dict"),
        *("SummaryReader", "SummaryWriter", "summarize_scalar", "summarize_tensor"),
    }


def test_it_works_on_a_torch_that_was_built_without_distributed():
    source = """
import sys, torch.utils.data
torch.distributed.is_available = lambda: False
for name in list(vars(torch.distributed)):
    if not (name.startswith("__") or name == "is_available"):
        delattr(torch.distributed, name)
sys.modules["torch.distributed.distributed_c10d"] = None
import shim

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(4))

with shim.to_device_dataloader(backend="cpu", seed=0, partition=True):
    for dataset in (range(4), Stream()):
        loader = torch.utils.data.DataLoader(dataset, 2)
        print([batch.tolist() for batch in loader], bool(loader.state_dict()))
"""
    assert python("-c", source, cwd=ROOT) == "[[0, 1], [2, 3]] True\n" * 2
