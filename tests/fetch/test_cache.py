"""The cache of whole samples."""

import functools
import gc
import io
import multiprocessing
import operator
import os
import pickle
import random
import signal
import sys
import threading
import time
import types
import warnings
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset

import tests.support
from shim.caching import memory, store
from shim.fetch import cached, loader_cache, watchable
from shim.loader.dataloader import runtime_of
from shim.memory import limits
from shim.reporting import figures
from tests.support import (
    START_METHODS,
    Calls,
    Noisy,
    Stream,
    assert_same,
    flat,
    make,
    rng_state,
    seed_all,
)

pytestmark = pytest.mark.usefixtures("keeps_everything")
CACHE = {"cache": True, "fast_paths": False}


class Logged:
    """It writes each index that it loads to a file."""

    def __init__(self, folder, length=24):
        self.path, self.length, self.scale = folder / "loads", length, 1
        self.path.touch()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with self.path.open("a") as file:
            print(index, file=file)
        time.sleep(0.002)  # A spawned worker keeps only what is worth it.
        return {"x": torch.full((300,), index * self.scale), "y": np.arange(3) + index, "name": "a"}

    def loads(self):
        return sorted(map(int, self.path.read_text().split()))


@pytest.fixture
def one_audit_an_epoch(monkeypatch):
    monkeypatch.setattr(cached, "_AUDIT_SHARE", 1e-9)


def epochs(loader, count=3):
    seed_all(0)
    return [list(loader) for _ in range(count)], rng_state()


def found(loader):
    return figures.as_data(loader.stats)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"batch_size": None},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
        *({"num_workers": 2, "multiprocessing_context": method} for method in START_METHODS),
    ],
)
def test_samples_are_loaded_again_only_for_audits_and_the_batches_are_torchs(tmp_path, arguments):
    dataset, arguments = Logged(tmp_path), {"batch_size": 5, "shuffle": True} | arguments
    loader = make(dataset, options=CACHE, **arguments)
    got = epochs(loader)
    assert 24 < len(dataset.loads()) < 24 + 2 * len(loader)
    arguments.pop("multiprocessing_context", None)
    assert_same(got, epochs(DataLoader(dataset, **arguments)))
    assert (found(loader)["cache_hits"], found(loader)["cache_misses"]) == (48, 24)
    assert 24 * 2400 < found(loader)["cache_bytes"] < 24 * 4000
    assert "cache: 48 hits of 72, " in loader.report()


class Sometimes:
    def __init__(self, draw):
        self.draw, self.rng, self.late = draw, np.random.default_rng(0), None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.draw(self) if index % 3 == 0 else float(index)


def made_late(self):
    self.late = self.late or random.Random(0)
    return self.late.random()


ENCLOSED = random.Random()
DRAWS = {
    "random": lambda self: random.random(),
    "numpy": lambda self: np.random.normal(),
    "torch": lambda self: torch.rand(()).item(),
    "held": lambda self: self.rng.random(),
    "global": lambda self: ENCLOSED.random(),
    "made late": made_late,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DRAWS)
def test_a_sample_that_draws_is_loaded_anew(name, workers):
    results = []
    for options in ({}, CACHE):
        ENCLOSED.seed(0)
        loader = make(Sometimes(DRAWS[name]), 4, True, num_workers=workers, options=options)
        results.append(epochs(loader))
    assert_same(*results)
    assert found(loader)["cache_hits"] <= 16


def test_the_report_says_that_samples_which_draw_are_not_held():
    list(loader := make(Calls(8, lambda index: random.random()), 2, options=CACHE))
    assert "whole samples: they are not cached, since they draw random numbers" in loader.report()


@pytest.mark.parametrize("new", [np.random.default_rng, random.Random, random.SystemRandom])
def test_a_generator_that_the_system_seeds_is_a_draw(new):
    before = dict(vars(random)), dict(vars(random.Random))
    loader = make(Calls(4, lambda index: new().random()), 2, options=CACHE)
    assert len({*flat(loader), *flat(loader)}) == 8
    assert (dict(vars(random)), dict(vars(random.Random))) == before


def from_a_new_torch_generator(index):
    return torch.Generator().seed() % 1000003


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rows", [4, 100])
def test_randomness_that_cannot_be_seen_is_found_by_loading_again(rows, workers):
    loader = make(Calls(rows, from_a_new_torch_generator), 2, num_workers=workers, options=CACHE)
    first = flat(loader)
    with pytest.warns(match="The cache is off, since a sample was not the same"):
        assert all(map(operator.ne, first, flat(loader)))
    assert "cache: " in loader.report()


class Shadowing(Sometimes):
    rng = np.random.default_rng(0)


class Wrapped(Sometimes):
    @torch.no_grad()
    def __getitem__(self, index):
        return ENCLOSED.random() + OFFSET


@pytest.mark.filterwarnings("error:The cache is off")
@pytest.mark.parametrize("cls", [Shadowing, Wrapped])
def test_draws_are_seen_behind_a_class_attribute_and_a_decorator(cls):
    loader = make(cls(DRAWS["held"]), 12, options=CACHE)
    assert flat(loader) != flat(loader)


def from_the_workers_seed(index):
    return np.random.default_rng([torch.utils.data.get_worker_info().seed, index]).random()


def from_a_spawned_generator(index, parent=np.random.SeedSequence(0)):  # noqa: B008
    return np.random.default_rng(parent.spawn(1)[0]).random()


def from_opencv(index):
    return cv2.randn(np.zeros(1), 0, 1).item()


class Owner:
    level = 0


cv2 = None  # The tests that need it import it.
OWNER = Owner()
PROXY = weakref.proxy(OWNER)
SHARED = multiprocessing.Value("i")
SHARED_TENSOR = torch.zeros(1).share_memory_()


@pytest.mark.parametrize(
    ("row", "why"),
    [
        (from_the_workers_seed, "uses torch.get_worker_info"),
        (from_a_spawned_generator, "is a SeedSequence"),
        (from_opencv, "uses cv2.randn"),
        (lambda index: int.from_bytes(os.urandom(6)), "uses os.urandom"),
        (lambda index: time.perf_counter(), "uses time.perf_counter"),
        (lambda index: len(sys.argv), "uses sys"),
        (lambda index: getattr(SOME, str(index), 0), "uses some_settings"),
        (lambda index: len(list(map(cv2.imread, []))), "uses cv2.imread as a value"),
        (lambda index: index < 0 and cv2.readOpticalFlow(""), "uses cv2.readOpticalFlow"),
        (lambda index, read=io.open: index, "io.open"),
        (lambda index: index < 0 and np.load("", mmap_mode="r"), "uses a memory map"),
        (lambda index: PROXY.level, "is a ProxyType"),
        (lambda index: SHARED.value, "SHARED"),
        (lambda index: SHARED_TENSOR.item(), "is in shared memory"),
    ],
)
@pytest.mark.fork
def test_a_dataset_that_reads_what_we_cannot_watch_is_loaded_anew(row, why, monkeypatch):
    if "cv2" in why:
        monkeypatch.setitem(globals(), "cv2", pytest.importorskip("cv2"))
    loader = make(Calls(8, row), 4, num_workers=1, options=CACHE)
    epochs(loader)
    assert found(loader)["cache_hits"] == 0
    assert why in found(loader)["notes"]["whole samples"]


@pytest.mark.fork
def test_what_a_worker_init_fn_sets_is_never_stale():
    def start(worker):
        torch.utils.data.get_worker_info().dataset.function = functools.partial(max, OWNER.level)

    loader = make(Calls(2, int), 2, num_workers=1, worker_init_fn=start, options=CACHE)
    for OWNER.level in (5, 6, 0):
        assert flat(loader) == [max(OWNER.level, index) for index in range(2)]


def imports_its_settings(index):
    import some_settings

    return some_settings.SCALE


def test_a_users_module_with_a_librarys_name_or_in_site_packages_is_watched(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    for name, folder in (("einops", tmp_path), ("my_project", tmp_path / "site-packages")):
        source = "LEVEL = 0\ndef row(index):\n    return LEVEL\n"
        (file := folder / f"{name}.py").write_text(source)
        module = types.ModuleType(name)
        module.__file__ = str(file)
        exec(compile(source, str(file), "exec"), vars(module))
        monkeypatch.setitem(sys.modules, name, module)
        watchable.is_known_library.cache_clear()
        list(loader := make(Calls(4, module.row), 2, options=CACHE))
        module.LEVEL = 1
        assert flat(loader) == flat(loader) == [1] * 4
        assert "it was emptied, since" in loader.report()
    monkeypatch.undo()
    watchable.is_known_library.cache_clear()


class Record:
    factor = 1

    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value * self.factor + OFFSET


@pytest.mark.parametrize(
    ("new", "read", "edit"),
    [
        (lambda: Record(1), Record.get, "rows[70].value = 2"),
        (lambda: Record(1), lambda row: row.get(), "global OFFSET; OFFSET += 1"),
        (lambda: Record(1), lambda row: row.get(), "Record.factor += 1"),
        (lambda: np.zeros(3), np.sum, "rows[70][1] = 2"),
        (lambda: np.arange(9000), lambda row: row[0], "rows[70][:2] = 1, 0"),
        (lambda: torch.zeros(3), torch.sum, "rows[70][1] = 2"),
        (lambda: pandas().DataFrame({"a": [0]}), lambda row: row["a"].sum(), "rows[70]['a'] = 2"),
    ],
)
def test_an_edit_to_an_item_of_a_long_list_is_seen(new, read, edit, monkeypatch):
    monkeypatch.setattr(loader_cache, "LEAST_WATCH_SECONDS", 60)
    monkeypatch.setattr(cached, "LEAST_WATCH_SECONDS", 60)
    rows = [new() for _ in range(100)]
    loader = make(dataset := Calls(100, lambda index: read(rows[index])), 10, options=CACHE)
    before = flat(loader)
    assert flat(loader) == before
    assert found(loader)["cache_hits"] == 100
    exec(edit, globals(), {"rows": rows})
    assert flat(loader) == flat(DataLoader(dataset, 10)) != before


def pandas():
    return pytest.importorskip("pandas")


def test_a_few_dear_samples_among_cheap_ones_are_given_up(monkeypatch):
    monkeypatch.setattr(store, "is_worth_keeping", lambda seconds, size: seconds > 0.01)
    dataset = Calls(400, lambda index: time.sleep(0.02 * (index % 100 == 0)) or index)
    list(loader := make(dataset, 100, options=CACHE))
    assert "too cheap" in found(loader)["notes"]["whole samples"]


def test_a_dataset_that_is_too_slow_to_check_is_not_held(monkeypatch):
    monkeypatch.setattr(cached, "LEAST_WATCH_SECONDS", 0)
    monkeypatch.setattr(cached, "WATCH_SHARE", 1e-9)
    rows = [Record(1) for _ in range(5000)]
    epochs(loader := make(Calls(8, lambda index: rows[index].value), 4, options=CACHE))
    assert "takes too long to check" in found(loader)["notes"]["whole samples"]


READS = {
    "open": lambda path: int(open(path).read()),  # noqa: SIM115
    "pathlib": lambda path: int(path.read_text()),
    "loadtxt": lambda path: int(np.loadtxt(path)),
    "listing": lambda path: len(os.listdir(path.parent)),
    "exists": lambda path: int(os.path.exists(path.with_name("new"))),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", READS)
def test_a_sample_whose_files_have_changed_is_loaded_anew(tmp_path, name, threads):
    paths = [tmp_path / str(index) / "value" for index in range(4)]
    for path in paths:
        path.parent.mkdir()
        path.write_text("1")
    dataset = Calls(4, lambda index, read=READS[name]: read(paths[index]))
    before = flat(loader := make(dataset, 2, options=CACHE | {"threads": threads}))
    assert flat(loader) == before
    time.sleep(0.02)  # The folder's time must advance.
    paths[2].write_text("22")
    paths[2].with_name("new").touch()
    assert flat(loader) == flat(loader) == flat(DataLoader(dataset, 2)) != before
    assert found(loader)["cache_kinds"]["samples"]["hits"] == 11


class Shards:
    """It keeps the latest file, in an attribute or in a memoized function."""

    def __init__(self, folder, is_memoized):
        self.folder = folder
        self.latest = None, None
        self.read = functools.lru_cache(1)(Path.read_text) if is_memoized else None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        path = self.folder / str(index // 4)
        if self.read:
            return int(self.read(path))
        if self.latest[0] != path:
            self.latest = path, path.read_text()
        return int(self.latest[1])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_memoized", [False, True])
@pytest.mark.fork
def test_a_file_that_serves_several_samples_is_never_stale(tmp_path, is_memoized, workers):
    loader = make(Shards(tmp_path, is_memoized), 2, num_workers=workers, options=CACHE)
    for value in (1, 22, 333):
        for name in "01":
            (tmp_path / name).write_text(str(value))
        assert flat(loader) == [value] * 8


def test_a_path_that_is_given_by_keyword_is_watched(tmp_path):
    opencv = pytest.importorskip("cv2")
    path = str(tmp_path / "x.png")

    def row(index):
        return len(opencv.imread(filename=path, flags=opencv.IMREAD_COLOR))

    loader = make(Calls(4, row), 2, options=CACHE)
    for side in (5, 50):
        opencv.imwrite(path, np.zeros((side, side), np.uint8))
        assert flat(loader) == flat(loader) == [side] * 4
    assert found(loader)["cache_kinds"]["samples"]["hits"] == 8


class Restless:
    """It reshuffles itself at its last row, and its collate_fn changes its scale."""

    def __init__(self):
        self.rows = list(range(8))
        self.scale = 1

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 7 and self.scale == 1:
            random.shuffle(self.rows)
        return self.rows[index] * self.scale

    def collate(self, rows):
        self.scale += 1
        return rows


@pytest.mark.filterwarnings("error:The cache is off")
@pytest.mark.parametrize("workers", [0, 1, "persistent"])
@pytest.mark.parametrize("collates", [False, True])
def test_a_dataset_that_changes_itself_gives_torchs_batches(collates, workers):
    results = []
    for build in (DataLoader, functools.partial(make, options=CACHE)):
        dataset = Restless()
        arguments = {
            "num_workers": int(bool(workers)),
            "persistent_workers": workers == "persistent",
        }
        loader = build(
            dataset, 2, True, collate_fn=dataset.collate if collates else list, **arguments
        )
        results.append(epochs(loader))
    assert_same(*results)


def test_a_loader_that_inherits_a_cache_checks_the_large_containers():
    dataset = Edited()
    list(first := make(dataset, 4, options=CACHE))
    dataset.large[3] = 5
    runtime_of(second := make(dataset, 4, options=CACHE)).inherited_cache = runtime_of(first).cache
    assert flat(second) == flat(DataLoader(dataset, 4))


@pytest.mark.parametrize("sentinel", [object(), Owner()])
def test_a_sentinel_keeps_its_identity(sentinel):
    def collate(rows):
        return rows[0] is sentinel

    loader = make(Calls(1, lambda index: sentinel), collate_fn=collate, options=CACHE)
    assert list(loader) == list(loader) == [True]


def test_a_picture_that_is_not_loaded_yet_stays_so(tmp_path):
    image = pytest.importorskip("PIL.Image")
    image.new("L", (64, 64)).save(path := tmp_path / "x.jpg")

    def collate(rows):
        with rows[0] as picture:
            picture.draft("L", (8, 8))
            return picture.size

    loader = make(Calls(1, lambda index: image.open(path)), collate_fn=collate, options=CACHE)
    assert list(loader) == list(loader) == [(8, 8)]


def test_a_samples_warning_comes_again():
    loader = make(Calls(2, lambda index: warnings.warn("odd", stacklevel=1) or 0), options=CACHE)
    for _ in range(3):
        with pytest.warns(match="odd"):
            list(loader)


class ReadsAGlobal(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    @torch.no_grad()
    def __getitem__(self, index):
        return index + OFFSET


class Lazy(ReadsAGlobal):
    data, unused = None, torch.nn.LazyLinear(1)

    def __getitem__(self, index):
        self.data = np.zeros(50_000) if self.data is None else self.data
        return self.data[index]


@pytest.mark.parametrize(
    ("build", "edit"),
    [
        (ReadsAGlobal, "global OFFSET; OFFSET += 1"),
        (
            lambda: torch.utils.data.ConcatDataset([ReadsAGlobal() for _ in range(65)]),
            "global OFFSET; OFFSET += 1",
        ),
        (Lazy, "d.data[1] = 5"),
        (lambda: Calls(2, lambda i: tests.support.SCALE), "tests.support.SCALE = 2"),
        (lambda: Calls(2, imports_its_settings), "SOME.SCALE += 1"),
        (lambda: Calls(2, lambda i, module=SOME: module.SCALE), "SOME.SCALE += 1"),
    ],
)
def test_a_change_is_seen_through_modules_decorators_and_long_lists(build, edit, monkeypatch):
    monkeypatch.setattr(tests.support, "SCALE", 1, raising=False)
    monkeypatch.setitem(sys.modules, SOME.__name__, SOME)
    before = flat(loader := make(dataset := build(), 2, options=CACHE))
    exec(edit, globals(), {"d": dataset})
    assert flat(loader) == flat(DataLoader(dataset, 2)) != before


@pytest.mark.parametrize("size", [None, 3])
def test_editing_a_batch_in_place_leaves_the_cache_alone(tmp_path, size):
    def collate(samples):
        return [samples] if size is None else samples

    loader = make(Logged(tmp_path, 6), size, collate_fn=collate, options=CACHE)
    for _ in range(3):
        for index, sample in enumerate(each for batch in loader for each in batch):
            assert sample["x"][0] == sample["y"][0] == index
            sample["x"] += 100
            sample["y"] += 100


class Config:
    offset = 0


SETTINGS = {"offset": 0}
OFFSET = 0
SOME = types.ModuleType("some_settings")
vars(SOME).update(__file__=__file__, SCALE=1)


class Edited:
    """A sample depends on a place of every kind."""

    def __init__(self):
        self.offset, self.epoch, self.args = 0, 0, types.SimpleNamespace(offset=0)
        self.transforms, self.labels = [torch.nn.Threshold(-1, 0)], [0] * 5000
        self.records = [{"offset": 0} for _ in range(100)]
        self.small, self.large, self.tensor = np.zeros(8), np.zeros(50_000), torch.zeros(50_000)

    def __len__(self):
        return 8

    def __getitem__(self, i):
        value = i + self.offset + self.args.offset + self.labels[i] + self.records[i]["offset"]
        value += self.small[i] + self.large[i] + self.tensor[i].item()
        value = torch.tensor(value + Config.offset + SETTINGS["offset"] + OFFSET)
        for transform in self.transforms:
            value = transform(value)
        return value


EDITS = [
    "d.offset = 5",
    "d.args.offset = 5",
    "d.transforms = [torch.neg]",
    "d.transforms.append(torch.neg)",
    "d.transforms[0].threshold = 500",
    "d.labels[3] = 5",
    "d.records[3]['offset'] = 5",
    "d.small[3] = 5",
    "d.large[3] = 5",
    "d.tensor[3] = 5",
    "d.tensor.data[3] = 5",
    "Config.offset += 1",
    "SETTINGS['offset'] += 1",
    "global OFFSET; OFFSET += 1",
]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.fork
def test_a_change_between_epochs_empties_the_cache(edit, workers):
    dataset = Edited()
    loader = make(dataset, 4, num_workers=workers, options=CACHE)
    before = flat(loader)
    exec(edit, globals(), {"d": dataset})
    assert flat(loader) == flat(loader) == flat(DataLoader(dataset, 4)) != before
    assert found(loader)["cache_hits"] == 8
    assert "it was emptied, since dataset." in loader.report()


@pytest.mark.parametrize("edit", [e for e in EDITS if e[2:7] not in ("label", "recor", "large")])
def test_without_workers_a_change_shows_in_the_next_batch(edit):
    if ".data" in edit:
        edit = edit.replace(".data", "")
    dataset = Edited()
    loader = make(dataset, 2, options=CACHE)
    list(loader)
    next(batches := iter(loader))
    exec(edit, globals(), {"d": dataset})
    assert flat(batches) == flat(DataLoader(dataset, 2))[2:]
    assert flat(loader) == flat(DataLoader(dataset, 2))


class Switched(torch.utils.data.Dataset):
    def __init__(self, switch, read):
        self.switch, self.read = switch, read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + 10 * int(self.read(self.switch))


@pytest.fixture(scope="module")
def manager():
    with multiprocessing.Manager() as running:
        yield running


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("new", "read", "edit"),
    [
        (lambda m: m.dict(on=0), lambda s: s["on"], lambda s: s.update(on=1)),
        (lambda m: m.Namespace(on=0), lambda s: s.on, lambda s: setattr(s, "on", 1)),
        (lambda m: m.Value("i", 0), lambda s: s.value, lambda s: s.set(1)),
        (lambda m: m.list(range(99)), len, lambda s: s.pop()),
        (lambda m: (m.Lock(), m.Event()), lambda s: s[1].is_set(), lambda s: s[1].set()),
        (lambda m: multiprocessing.Event(), lambda s: s.is_set(), lambda s: s.set()),
        (lambda m: threading.Event(), lambda s: s.is_set(), lambda s: s.set()),
        (lambda m: None, lambda s: os.getenv("ON"), lambda s: os.environ.update(ON="1")),
    ],
)
@pytest.mark.fork
def test_a_change_outside_the_dataset_is_never_missed(
    manager, monkeypatch, new, read, edit, workers
):
    monkeypatch.setenv("ON", "0")
    loader = make(dataset := Switched(new(manager), read), 2, num_workers=workers, options=CACHE)
    before = flat(loader)
    edit(dataset.switch)
    assert flat(loader) == flat(loader) == flat(DataLoader(dataset, 2)) != before
    assert found(loader)["cache_hits"] == (0 if "whole samples" in loader.report() else 4)


def test_persistent_workers_keep_their_copy_and_new_ones_do_not_get_its_samples(tmp_path):
    dataset = Logged(tmp_path, 4)
    loader = make(dataset, 4, num_workers=1, persistent_workers=True, options=CACHE)
    for scale, expected in ((1, 3), (2, 3), (2, 3)):
        dataset.scale = scale
        assert next(iter(loader))["x"][3, 0] == expected
    loader.__shim_end_workers__()
    assert next(iter(loader))["x"][3, 0] == 6


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + 100 * self.epoch


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_follow_set_epoch(workers):
    arguments = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = make(ByEpoch(), 2, options=CACHE | {"seed": 0}, **arguments)
    for epoch in (0, 1, 1, 2, 0):
        loader.set_epoch(epoch)
        assert flat(loader) == [index + 100 * epoch for index in range(8)]


class KeepsBooks:
    def __init__(self):
        self.calls, self.seen, self.counts, self.file = 0, [], np.zeros(100), None

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.calls, self.file = self.calls + 1, self.file or object()
        self.seen.append(index)
        self.counts[index] += 1
        return index


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_own_bookkeeping_is_no_change(workers):
    epochs(loader := make(KeepsBooks(), 10, True, num_workers=workers, options=CACHE))
    assert found(loader)["cache_hits"] == 200


def test_a_global_that_is_named_like_an_attribute_is_no_change(tmp_path, monkeypatch):
    loader = make(Logged(tmp_path), 4, options=CACHE)
    for epoch in range(2):
        monkeypatch.setitem(globals(), "scale", epoch)
        list(loader)
    assert found(loader)["cache_hits"] == 24


def test_each_epoch_audits_a_sample_however_small_the_dataset(tmp_path, one_audit_an_epoch):
    epochs(make(dataset := Logged(tmp_path, 2), options=CACHE), 5)
    assert len(dataset.loads()) == 2 + 4


@pytest.mark.parametrize("workers", [0, 2])
def test_it_stops_filling_at_its_bound(tmp_path, workers):
    dataset = Logged(tmp_path)
    loader = make(dataset, 4, True, num_workers=workers, options=CACHE | {"cache": 30_000})
    assert_same(epochs(loader), epochs(DataLoader(dataset, 4, True, num_workers=workers)))
    assert 26_000 < found(loader)["cache_bytes"] <= 30_000
    assert found(loader)["cache_hits"] in range(16, 25, 2)
    assert "it is full" in loader.report()
    assert 24 * 2400 < found(loader)["cache_needed_bytes"] < 24 * 4000


def test_it_stops_filling_when_the_job_needs_the_memory(monkeypatch):
    free = [3 << 30]
    monkeypatch.setattr(limits, "available_bytes", lambda: free[0])
    loader = make(
        Calls(40, lambda i: torch.full((1 << 18,), i)), options=CACHE | {"cache": 1 << 50}
    )
    for index, batch in enumerate(loader):
        assert batch[0, 0] == index
        free[0] = 3 << 30 if index < 10 else 1 << 29
    assert 20e6 < found(loader)["cache_bytes"] < 40e6


def test_true_is_this_ranks_share(monkeypatch):
    monkeypatch.setattr(limits, "available_bytes", lambda: 8 << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.safe_share() == 1 << 30


def test_a_worker_that_is_killed_in_mid_write_leaves_the_cache_whole(tmp_path, monkeypatch):
    write = os.pwritev

    def write_half_and_die(fd, data, offset):
        if offset > 20_000 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            write(fd, data[:2], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(fd, data, offset)

    monkeypatch.setattr(os, "pwritev", write_half_and_die)
    dataset, arguments = Logged(tmp_path), {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = make(dataset, 4, True, options=CACHE, **arguments)
    with pytest.warns(match="SIGKILL"):
        assert_same(epochs(loader), epochs(DataLoader(dataset, 4, True, **arguments)))
    assert found(loader)["cache_hits"] >= 48


def test_it_is_freed_with_its_loader_though_other_workers_have_inherited_it():
    def held_bytes(pid):
        files = [each for each in Path(f"/proc/{pid}/fd").iterdir() if each.exists()]
        stats = [each.stat() for each in files if "dataloader-shim" in str(each.readlink())]
        return sum({each.st_ino: 512 * each.st_blocks for each in stats}.values())

    gc.collect()
    loader = make(Calls(20, lambda i: bytes(1 << 20)), None, options=CACHE)
    list(loader)
    arguments = {"persistent_workers": True, "multiprocessing_context": "fork"}
    (pid,) = flat(other := make(Calls(1, lambda i: os.getpid()), num_workers=1, **arguments))
    before = held_bytes(pid)
    gc.disable()
    try:
        del loader
        assert held_bytes(pid) <= before - (20 << 20)
    finally:
        gc.enable()
        other.close()


@settings(max_examples=60)
@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, 2, -1])] * 3), st.booleans())
def test_a_cached_array_has_its_layout(axes, steps, as_tensor):
    def row(index):
        array = (np.arange(120).reshape(4, 5, 6) + index).transpose(axes)
        array = array[tuple(slice(None, None, abs(s) if as_tensor else s) for s in steps)]
        return torch.from_numpy(array) if as_tensor else array

    def layout(rows):
        strides = [np.asarray(each).strides for each in rows]
        return (
            np.array(rows).tolist(),
            np.argsort(np.abs(strides)).tolist(),
            np.sign(strides).tolist(),
        )

    loader = make(Calls(2, row), 2, collate_fn=layout, options=CACHE)
    assert list(loader) == list(loader)
    assert found(loader)["cache_hits"] == 2


class InBulk:
    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return [[1] * max(indices) for _ in indices]


def test_samples_that_may_depend_on_their_batch_are_not_cached():
    loader = make(Subset(InBulk(), range(9)), 4, True, collate_fn=list, options=CACHE)
    assert epochs(loader) == epochs(DataLoader(loader.dataset, 4, True, collate_fn=list))
    assert "__getitems__ may make a sample depend on its batch" in loader.report()


def test_bad_samples_are_skipped_or_raised_in_every_epoch():
    dataset = Calls(9, lambda index: 1 // (index != 4) * index)
    loader = make(dataset, 3, options=CACHE | {"on_error": "skip"})
    with pytest.warns(match="index 4 was skipped"):
        assert flat(loader) == flat(loader) == [0, 1, 2, 3, 5, 6, 7, 8]
    with pytest.raises(ZeroDivisionError, match="the sample at index 4"):
        list(make(dataset, 3, options=CACHE))


@pytest.mark.parametrize(
    ("dataset", "arguments", "note"),
    [
        (Stream(4), {}, "cache: it holds nothing"),
        (TensorDataset(torch.arange(4)), {}, "cache: it does not apply, since the fast path"),
        (Calls(4, lambda i: lambda: i), {"collate_fn": len}, "since they cannot be pickled"),
        (Calls(4, len), {"sampler": [[1], [2]]}, "the indices are not ints"),
    ],
)
def test_where_it_cannot_apply_the_report_says_so(dataset, arguments, note):
    loader = make(dataset, 2, options={"cache": True}, **arguments)
    assert_same(epochs(loader), epochs(DataLoader(dataset, 2, **arguments)))
    assert note in loader.report()


def test_what_a_copy_would_lose_is_loaded_anew(tmp_path):
    image = pytest.importorskip("PIL.Image")
    frames = [image.new("L", (2, 2), shade) for shade in (0, 99)]
    frames[0].save(tmp_path / "two.tiff", save_all=True, append_images=frames[1:])

    def sample(index):
        (tensor := torch.zeros(1)).source = 2
        return image.open(tmp_path / "two.tiff") if index else tensor

    def collate(samples):
        with samples[1] as picture:
            picture.seek(1)
            return samples[0].source, picture.getpixel((0, 0))

    loader = make(Calls(2, sample), 2, collate_fn=collate, options=CACHE)
    assert list(loader) == list(loader) == [(2, 99)]


def test_a_pickled_loader_starts_with_an_empty_cache(tmp_path):
    list(loader := make(Logged(tmp_path, 4), 2, options=CACHE))
    list(copy := pickle.loads(pickle.dumps(loader)))
    assert found(copy)["cache_kinds"]["samples"] | {"stored_bytes": 0} == {
        "hits": 0,
        "misses": 8,
        "stored_bytes": 0,
        "saved_seconds": 0,
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_that_holds_nothing_has_no_descriptor_or_address_space(workers):
    def usage():
        return np.array([len(os.listdir("/proc/self/fd")), psutil.Process().memory_info().vms])

    def used(options):
        loaders = [make(Noisy(4), 2, num_workers=workers, options=options) for _ in range(4)]
        gc.collect()
        before = usage()
        for loader in loaders:
            list(loader)
        return usage() - before

    used({})
    descriptors, size = used(CACHE)
    assert descriptors <= 2  # The pools of the two latest loaders have one each.
    assert size < memory.safe_share() / 2


def test_an_interrupt_at_any_call_leaves_no_lock_held():
    shared = memory.SharedCache(1 << 20, 4)
    shared.open()

    def interrupt_at(count):
        def profile(frame, event, _):
            nonlocal count
            # Python looks for signals as a function starts, and after a call of C code.
            count -= event in ("call", "c_return")
            if count < 0:
                raise KeyboardInterrupt

        return profile

    kept = []
    for count in range(60):
        try:
            sys.setprofile(interrupt_at(count))
            shared.add(b"key", [b"value"])
        except KeyboardInterrupt as error:
            kept.append(error)
        finally:
            sys.setprofile(None)
        other = multiprocessing.get_context("fork").Process(target=shared.add, args=(b"k", [b"v"]))
        other.start()
        other.join()
        assert shared.add(b"key", [b"value"])
    assert 5 < len(kept) < 60
