"""What an earlier release stored still opens, and its seeds still give their batches."""

import io
import json
import pickle
import shutil

import pytest

import shim
from tests import stored
from tests.support import ROOT, Noisy, is_before

FOLDERS = sorted((ROOT / "tests/fixtures").glob("*/runs.json"))


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda path: path.parent.name)
def folder(request):
    return request.param.parent


@pytest.fixture(scope="module")
def runs(folder):
    return json.loads((folder / "runs.json").read_text())


@pytest.fixture(scope="module")
def pickles(folder):
    return pickle.loads((folder / "pickles.pkl").read_bytes())


@pytest.fixture(params=stored.LOADERS)
def name(request, runs):
    if request.param not in runs:
        pytest.skip("This set is from before that loader could be resumed.")
    return request.param


pytestmark = pytest.mark.filterwarnings("error:The (sampler|stream)")


def test_a_seed_gives_the_batches_that_it_gave(folder, runs, name):
    if (folder.name, name) == ("0ad4d8c", "second shuffled"):
        pytest.skip("It had the first loader's draws, which its states and pickles keep.")
    loader = stored.LOADERS[name]()
    assert [stored.values(loader) for _ in range(3)] == runs[name]["epochs"]


def test_a_state_from_the_middle_of_an_epoch_resumes(runs, name):
    loader, (_, second, third) = stored.LOADERS[name](), runs[name]["epochs"]
    loader.load_state_dict(runs[name]["state"])
    assert [stored.values(loader), stored.values(loader)] == [second[3:], third]


@pytest.mark.parametrize(("moment", "skipped"), [("after an epoch", 0), ("resumed", 3)])
def test_a_pickled_loader_goes_on_where_it_was(runs, pickles, name, moment, skipped):
    if name == "held generators" and is_before("numpy", 2):
        pytest.skip("NumPy 1 cannot open NumPy 2's pickle of the dataset's generator.")
    loader, (_, second, third) = pickle.loads(pickles[name][moment]), runs[name]["epochs"]
    assert loader.state_dict()["epoch"] == 1
    assert stored.values(loader) == second[skipped:]
    assert stored.values(pickle.loads(pickle.dumps(loader))) == third
    assert "batches" in loader.report()


def test_pickled_options_and_classes_open(runs, pickles):
    opened = {name: pickle.loads(each) for name, each in pickles.items() if type(each) is bytes}
    assert repr(opened["options"]) == repr(shim.Options(**stored.OPTIONS))
    assert opened["options with a backend"].backend.is_cpu
    assert opened["worker_init"] == shim.WorkerInit(5)
    assert stored.values(opened["class"](Noisy(24), 2, True)) == runs["combined"]["epochs"][0]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_lightning_checkpoint_resumes_in_the_middle_of_its_epoch(folder, runs, tmp_path):
    pytest.importorskip("lightning")
    assert stored.lightning_run(tmp_path, 15, folder / "lightning.ckpt") == runs["lightning"][8:]


def test_the_trainers_stream_file_resumes_in_a_later_pass(folder, runs, tmp_path):
    pytest.importorskip("transformers", "5")
    if "trainer" not in runs:
        pytest.skip("This set has no such file.")
    stored.trainer_run(tmp_path)
    checkpoint = tmp_path / "checkpoint-7"
    shutil.copy(folder / stored.TRAINERS_FILE, checkpoint)
    assert stored.trainer_run(tmp_path, checkpoint) == runs["trainer"][7:]


def test_a_new_pickle_names_no_private_module(runs):
    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    modules, values = set(), [shim.Options(**stored.OPTIONS), shim.WorkerInit(5)]
    with shim.backend("cpu") as backend:
        values.append(shim.Options(backend=backend))
    for name, build in stored.LOADERS.items():
        loader = build()
        next(iter(loader))
        loader.load_state_dict(runs[name]["state"] if name in runs else loader.state_dict())
        values += [loader, type(loader), loader.stats]
    Recording(io.BytesIO(pickle.dumps(values))).load()
    assert {module for module in modules if module.startswith("shim")} == {"shim"}
