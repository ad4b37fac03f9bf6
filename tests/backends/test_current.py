"""The process's backend, and plug-ins."""

import importlib.util
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import shim
from shim import BackendType, DeviceType
from tests.support import run_script


@pytest.fixture(autouse=True)
def no_backend_is_left():
    yield
    if shim.backend():
        shim.backend().close()


def test_types_have_synonyms_and_any_letter_case():
    assert BackendType.from_str("cUdA") is BackendType.CUDA is BackendType.GPU
    with pytest.warns(DeprecationWarning, match="Use CSX"):
        assert BackendType.from_str("wse") is BackendType.WSE is BackendType.CSX
    for kind in BackendType:
        flags = [name for name in BackendType if getattr(kind, f"is_{name}")]
        assert flags == [kind]
    assert DeviceType.devices() == ["CPU", "GPU", "XLA", "IPU", "CSX"]
    assert (DeviceType.CUDA, DeviceType.WSE, DeviceType.ANY) == ("GPU", "CSX", "")
    with pytest.raises(ValueError, match="'tpu' is not a backend type"):
        BackendType.from_str("tpu")


def test_a_process_has_one_backend_until_it_is_closed(tmp_path):
    assert shim.backend() is shim.current_backend(raise_exception=False) is None
    assert (shim.current_torch_device(), shim.use_cs()) == (torch.device("cpu"), False)
    with pytest.raises(RuntimeError, match="has no backend"):
        shim.current_backend()
    with shim.backend(DeviceType.CPU, artifact_dir=tmp_path) as backend:
        assert shim.backend() is shim.current_backend() is backend
        with pytest.raises(RuntimeError, match=r"shim\.backend\(\) returns it"):
            shim.backend("cpu")
    assert (backend.backend_type, backend.artifact_dir) == (BackendType.CPU, tmp_path)
    assert (backend.is_cpu, backend.is_gpu, backend.is_csx) == (True, False, False)
    assert (backend.is_tracing, backend.is_e2e_execution, backend.cluster_config) == (
        False,
        True,
        None,
    )
    assert backend.device == backend.torch_device == torch.device("cpu")
    second = shim.backend(BackendType.CPU)
    backend.close()
    assert shim.backend() is second


def test_bad_arguments_are_type_errors():
    with pytest.raises(TypeError, match="needs a backend type"):
        shim.backend(artifact_dir="x")
    with pytest.raises(TypeError, match=r"'validate_only'\. It takes artifact_dir, device"):
        shim.backend("cpu", validate_only=True)
    with pytest.raises(TypeError, match="neither a name"):
        shim.backend(3)


def test_a_scope_may_name_a_backend_and_does_not_claim_it():
    with shim.backend("cpu") as backend:
        options = pickle.loads(pickle.dumps(shim.Options(backend=backend)))
    with shim.to_device_dataloader(options):
        assert len(list(DataLoader(range(2)))) == 2
        assert shim.backend() is None


@pytest.mark.parametrize(
    ("name", "module", "advice"),
    [
        ("xla", "torch_xla", "matches your torch"),
        ("ipu", "poptorch", "Poplar SDK"),
        ("csx", "cerebras", "pip install"),
    ],
)
def test_a_missing_sdk_says_what_to_install_and_its_arguments_are_still_known(name, module, advice):
    assert "artifact_dir" in shim.get_backend_args(name)
    assert ("validate_only" in shim.get_backend_args(name)) == (name == "csx")
    if importlib.util.find_spec(module):
        pytest.skip("it is installed")
    for attempt in (lambda: shim.backend(name), lambda: shim.to_device_dataloader(backend=name)):
        with pytest.raises(ImportError, match=advice):
            attempt()
    assert shim.backend() is None


def test_the_default_inis_are_the_callers_own_copy():
    expected = dict(shim.get_default_inis())
    shim.get_default_inis().clear()
    assert shim.get_default_inis() == expected != {}


def test_the_callback_makes_or_reuses_the_backend_and_sets_its_folder(tmp_path):
    first, second, third = (
        SimpleNamespace(artifact_dir=tmp_path),
        SimpleNamespace(),
        SimpleNamespace(),
    )
    shim.BackendCallback(device="CPU").pre_setup(first)
    shim.BackendCallback(device="cpu").pre_setup(second)
    shim.BackendCallback(backend=first.backend).pre_setup(third)
    assert first.backend is second.backend is third.backend is shim.backend()
    assert shim.backend().artifact_dir == tmp_path
    with pytest.raises(
        RuntimeError, match="asks for the 'gpu' backend, but this process has 'cpu'"
    ) as caught:
        shim.BackendCallback(device="GPU").pre_setup(first)
    assert isinstance(caught.value, ValueError)  # As in cerebras.pytorch.
    for callback in (shim.BackendCallback(), shim.BackendCallback(first.backend, "cpu")):
        with pytest.raises(ValueError, match="exactly one"):
            callback.pre_setup(first)


@pytest.mark.release
def test_a_package_adds_a_backend_through_its_entry_point(tmp_path):
    pytest.importorskip("build")  # It comes with a setuptools that can build wheels offline.
    package = tmp_path / "package"
    package.mkdir()
    (package / "ghostly.py").write_text(
        "import shim\nclass Ghost(shim.Backend):\n    device_type = 'meta'\n"
    )
    (package / "pyproject.toml").write_text(
        "[project]\nname = 'ghostly'\nversion = '1'\n[project.entry-points.'shim.backends']\n"
        "ghost = 'ghostly:Ghost'\nbroken = 'ghostly:Nothing'\n"
    )
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target", tmp_path, package]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    source = """
        import shim
        from torch.utils.data import DataLoader

        print(next(iter(shim.adopt(DataLoader([1]), backend="Ghost"))).device)
        with shim.backend("ghost") as backend, shim.to_device_dataloader():
            print(backend.name, next(iter(DataLoader([1]))).device, *shim.get_backend_args("ghost"))
        try:
            shim.backend("broken")
        except shim.ShimError as error:
            print(error)
    """
    first, second, third = run_script(tmp_path, source).stdout.splitlines()
    assert (first, second) == ("meta", "ghost meta artifact_dir device")
    assert "(ghostly:Nothing) failed to load" in third
