"""Randomness that is in none of the usual generators: the seed holds, or the user is told."""

import random
import tempfile
import uuid

import numpy as np
import pytest

from tests.support import Calls, Stream, flat, make, run_script

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SEED = {"seed": 0}


def from_opencv(index):
    import cv2

    return cv2.randu(np.zeros(1, np.int32), 0, 2**30).item()


@pytest.mark.fork
def test_the_seed_decides_opencvs_draws_with_any_number_of_workers():
    pytest.importorskip("cv2")

    def two_epochs(seed, workers):
        loader = make(Calls(8, from_opencv), 2, num_workers=workers, options={"seed": seed})
        return flat(loader) + flat(loader)

    inline = two_epochs(0, 0)
    assert len(set(inline)) == 16
    assert inline == two_epochs(0, 0) == two_epochs(0, 2) != two_epochs(1, 0)


def test_the_seed_decides_a_streams_draws_from_opencv():
    pytest.importorskip("cv2")
    first, second = (flat(make(Stream(8, from_opencv), 2, options=SEED)) for _ in range(2))
    assert first == second
    assert len(set(first)) == 8


def test_the_callers_draws_from_opencv_do_not_depend_on_the_seed():
    cv2 = pytest.importorskip("cv2")

    def draw_after_an_epoch(callers_seed, seed):
        cv2.setRNGSeed(callers_seed)
        list(make(Calls(4, from_opencv), 2, options={"seed": seed}))
        return from_opencv(0)

    assert draw_after_an_epoch(5, 0) == draw_after_an_epoch(5, 1) != draw_after_an_epoch(6, 0)


def test_opencv_that_is_imported_inside_a_sample_gets_a_warning(tmp_path):
    pytest.importorskip("cv2")
    source = """
        import numpy as np, pytest, shim

        class Rows:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                import cv2
                return cv2.randu(np.zeros(1), 0, 1)

        with pytest.warns(UserWarning, match="cv2 was imported while a batch loaded"):
            list(shim.DeviceDataLoader(Rows(), options=shim.Options(seed=0)))
    """
    run_script(tmp_path, source)


UNSEEDED = {
    "default_rng": lambda index: np.random.default_rng().random(),
    "RandomState": lambda index: np.random.RandomState().rand(),
    "Random": lambda index: random.Random().random(),
    "SystemRandom": lambda index: random.SystemRandom().random(),
    "reseeding": lambda index: np.random.seed() or np.random.rand(),
}


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Calls, Stream])
@pytest.mark.parametrize("name", UNSEEDED)
def test_a_generator_that_the_system_seeds_gets_a_warning_with_its_line(name, kind, workers):
    line = UNSEEDED[name].__code__.co_firstlineno
    loader = make(kind(4, UNSEEDED[name]), 2, num_workers=workers, options=SEED)
    with pytest.warns(UserWarning, match=f"seeded by the system at .*test_escapes.py:{line},"):
        list(loader)


def with_a_temporary_file(index):
    with tempfile.TemporaryFile():
        return len(uuid.uuid4().hex)


def seeded_afterwards(index):
    generator = random.Random()
    generator.seed(index)
    return generator.random()


@pytest.mark.parametrize(
    "row",
    [
        lambda index: np.random.default_rng(np.random.randint(2**31)).random(),
        lambda index: np.random.RandomState(index).rand(),
        lambda index: random.Random(index).random(),
        seeded_afterwards,
        with_a_temporary_file,
    ],
)
def test_entropy_that_reaches_no_sample_gets_no_warning(row):
    first, second = (flat(make(Calls(8, row), 2, options=SEED)) for _ in range(2))
    assert first == second


class MixesInEarlierRows:
    def __init__(self):
        self.recent = []

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.recent.append(index)
        return random.choice(self.recent)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_report_names_what_a_dataset_changes_as_it_loads(workers):
    loader = make(MixesInEarlierRows(), 1, num_workers=workers, options=SEED)
    list(loader)
    assert "dataset.recent changes while samples load" in loader.report()


class OpensAtFirstUse:
    table = None

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.table = self.table or list(range(16))
        return self.table[index]


def test_a_dataset_that_only_sets_itself_up_is_not_reported():
    loader = make(OpensAtFirstUse(), 2, options=SEED)
    list(loader)
    assert "changes while samples load" not in loader.report()
