"""The option `cache` on the general path."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset

import tests.support
from shim.memory import cache as shared_cache
from shim.memory import limits
from shim.reporting import figures
from tests.support import (
    START_METHODS,
    Calls,
    Stream,
    assert_same,
    flat,
    make,
    rng_state,
    seed_all,
)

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
        return {"x": torch.full((300,), index * self.scale), "y": np.arange(3) + index, "name": "a"}

    def loads(self):
        return sorted(map(int, self.path.read_text().split()))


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
def test_each_sample_is_loaded_once_and_the_batches_are_torchs(tmp_path, arguments):
    dataset, arguments = Logged(tmp_path), {"batch_size": 5, "shuffle": True} | arguments
    loader = make(dataset, options=CACHE, **arguments)
    got = epochs(loader)
    assert dataset.loads() == list(range(24))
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
    assert found(loader)["cache_hits"] >= (16 if name != "made late" else 4)
    assert "samples that draw random numbers are loaded anew" in loader.report()


@pytest.mark.parametrize("new", [np.random.default_rng, random.Random, random.SystemRandom])
def test_a_generator_that_the_system_seeds_is_a_draw(new):
    before = dict(vars(random)), dict(vars(random.Random))
    loader = make(Calls(4, lambda index: new().random()), 2, options=CACHE)
    assert len({*flat(loader), *flat(loader)}) == 8
    assert (dict(vars(random)), dict(vars(random.Random))) == before


def test_randomness_that_cannot_be_seen_is_found_by_loading_again():
    loader = make(Calls(300, lambda index: int.from_bytes(os.urandom(7))), 10, options=CACHE)
    first = flat(loader)
    with pytest.warns(match="The cache is off, since a sample was not the same"):
        assert not set(first) & set(flat(loader))
    assert found(loader)["cache_hits"] == 0


class Shadowing(Sometimes):
    rng = np.random.default_rng(0)


class Wrapped(Sometimes):
    @torch.no_grad()
    def __getitem__(self, index):
        return ENCLOSED.random() + OFFSET


@pytest.mark.parametrize("cls", [Shadowing, Wrapped])
def test_draws_are_seen_behind_a_class_attribute_and_a_decorator(cls):
    loader = make(cls(DRAWS["held"]), 12, options=CACHE)
    assert flat(loader) != flat(loader)


def from_a_new_torch_generator(index):
    return torch.Generator().seed() % 1000003


def from_the_workers_seed(index):
    return np.random.default_rng([torch.utils.data.get_worker_info().seed, index]).random()


def from_a_spawned_generator(index, parent=np.random.SeedSequence(0)):  # noqa: B008
    return np.random.default_rng(parent.spawn(1)[0]).random()


@pytest.mark.parametrize(
    ("row", "workers"),
    [(from_a_new_torch_generator, 2), (from_the_workers_seed, 2), (from_a_spawned_generator, 0)],
)
def test_code_that_names_a_seed_is_checked_however_few_its_rows(row, workers):
    loader = make(Calls(8, row), 4, num_workers=workers, options=CACHE)
    first = flat(loader)
    with pytest.warns(match="The cache is off"):
        assert not set(first) & set(flat(loader))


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
        self.shared = multiprocessing.Value("i")

    def __len__(self):
        return 8

    def __getitem__(self, i):
        value = i + self.offset + self.args.offset + self.labels[i] + self.records[i]["offset"]
        value += self.small[i] + self.large[i] + self.tensor[i].item() + self.shared.value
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
    "d.shared.value = 5",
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
def test_a_change_outside_the_dataset_empties_it(manager, monkeypatch, new, read, edit, workers):
    monkeypatch.setenv("ON", "0")
    loader = make(dataset := Switched(new(manager), read), 2, num_workers=workers, options=CACHE)
    before = flat(loader)
    edit(dataset.switch)
    assert flat(loader) == flat(loader) == flat(DataLoader(dataset, 2)) != before
    assert found(loader)["cache_hits"] == 4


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
        self.shared = multiprocessing.Value("i")

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.calls, self.file = self.calls + 1, self.file or object()
        self.seen.append(index)
        self.counts[index] += 1
        with self.shared.get_lock():
            self.shared.value += 1
        return index


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_own_bookkeeping_is_no_change(workers):
    epochs(make(dataset := KeepsBooks(), 10, True, num_workers=workers, options=CACHE))
    assert dataset.shared.value == 100


def test_a_global_that_is_named_like_an_attribute_is_no_change(tmp_path, monkeypatch):
    loader = make(dataset := Logged(tmp_path), 4, options=CACHE)
    for epoch in range(2):
        monkeypatch.setitem(globals(), "scale", epoch)
        list(loader)
    assert dataset.loads() == list(range(24))


@pytest.mark.parametrize("workers", [0, 2])
def test_it_stops_filling_at_its_bound(tmp_path, workers):
    dataset = Logged(tmp_path)
    loader = make(dataset, 4, True, num_workers=workers, options=CACHE | {"cache": 30_000})
    assert_same(epochs(loader), epochs(DataLoader(dataset, 4, True, num_workers=workers)))
    assert 26_000 < found(loader)["cache_bytes"] <= 30_000
    assert found(loader)["cache_hits"] in range(16, 25, 2)
    assert "it is full" in loader.report()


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
    assert shared_cache.SharedCache.create(None, 10).size == 1 << 30


def test_a_worker_that_is_killed_in_mid_write_leaves_the_cache_whole(tmp_path, monkeypatch):
    write = os.pwrite

    def write_half_and_die(fd, data, offset):
        if offset > 20_000 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            write(fd, data[: len(data) // 2], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", write_half_and_die)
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
    def __init__(self, pads):
        self.pads = pads

    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return [[1] * (max(indices) if self.pads else index) for index in indices]


def test_getitems_is_asked_for_the_rest_alone():
    loader = make(Subset(InBulk(False), range(9)), 4, True, collate_fn=list, options=CACHE)
    assert epochs(loader) == epochs(DataLoader(loader.dataset, 4, True, collate_fn=list))
    assert found(loader)["cache_hits"] == 18


def test_samples_that_depend_on_their_batch_are_not_cached():
    loader = make(InBulk(True), 4, True, collate_fn=list, options=CACHE)
    with pytest.warns(match="depends on its batch"):
        assert epochs(loader) == epochs(DataLoader(loader.dataset, 4, True, collate_fn=list))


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
        (Stream(4), {}, "cache: it does not apply, since the dataset is iterable"),
        (TensorDataset(torch.arange(4)), {}, "cache: it does not apply, since the fast path"),
        (Calls(4, lambda i: lambda: i), {"collate_fn": len}, "cannot be pickled are loaded anew"),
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
    list(loader := make(dataset := Logged(tmp_path, 4), 2, options=CACHE))
    epochs(pickle.loads(pickle.dumps(loader)))
    assert dataset.loads() == [0, 0, 1, 1, 2, 2, 3, 3]
