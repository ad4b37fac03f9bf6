"""When a sampler is read, and what a change in mid-epoch does. torch's loader is the oracle."""

import itertools
import json
import time

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from tests.support import ROOT, make

OPTIONS = [{}, {"seed": 0}, {"last_batch": "drop"}, {"seed": 0, "last_batch": "drop"}]


class Logged:
    """It logs its start, each item that it gives, and its end."""

    batch_size = 2

    def __init__(self, items, log):
        self.items = items
        self.log = log

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        self.log.append("start")
        return self._items()

    def _items(self):
        for item in self.items:
            self.log.append(item)
            yield item
        self.log.append("end")


def without_repeats(log):
    """torch starts a sampler twice if there are workers."""
    return [entry for entry, _ in itertools.groupby(log)]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_batch_sampler", [False, True])
def test_a_sampler_of_the_users_is_read_when_torch_reads_it(is_batch_sampler, workers, options):
    def log_of(cls, **more):
        log = []
        if is_batch_sampler:
            more["batch_sampler"] = Logged([[row, row + 1] for row in range(0, 12, 2)], log)
        else:
            more |= {"sampler": Logged(range(12), log), "batch_size": 2}
        batches = iter(cls(range(12), num_workers=workers, **more))
        log.append("made")
        log.extend(f"got {batch.tolist()}" for batch in batches)
        return without_repeats(log)

    assert log_of(make, options=options) == log_of(DataLoader)


def test_a_known_sampler_that_is_patched_is_not_read_ahead(monkeypatch):
    log = []
    monkeypatch.setattr(data.RandomSampler, "__iter__", lambda self: iter(Logged(range(4), log)))
    list(itertools.islice(make(range(4), 2, True, options={"seed": 0}), 2))
    assert log == ["start", 0, 1, 2, 3]


def test_a_dropped_tail_is_counted_without_being_read():
    log = []
    loader = make(range(5), 2, sampler=Logged(range(5), log), options={"last_batch": "drop"})
    list(itertools.islice(loader, len(loader)))
    assert (log, loader.stats.dropped_rows) == (["start", 0, 1, 2, 3], 1)
    list(loader)
    assert loader.stats.dropped_rows == 2


def test_batches_of_many_sizes_are_read_ahead_only_until_that_shows():
    log = []
    batches = [list(range(size)) for size in (3, 4, 5, 1, 2, 6, 3)]
    loader = make(range(6), batch_sampler=Logged(batches, log), options={"last_batch": "drop"})
    read = [len(log) - 1 for _ in loader]
    assert read == [3, 3, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": range(60)}], ids=str)
def test_a_batch_size_that_changes_in_mid_epoch_acts_as_under_torch(
    order, workers, drop_last, seed
):
    def sizes(cls, **more):
        loader = cls(torch.arange(60), 2, drop_last=drop_last, num_workers=workers, **order, **more)
        seen = []
        for batch in loader:
            seen.append(len(batch))
            loader.batch_sampler.batch_size += 3 if len(seen) % 3 else -4
        return seen

    assert sizes(make, options={"seed": seed}) == sizes(DataLoader)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_that_grows_in_mid_epoch_gives_as_many_rows_as_under_torch(shuffle, seed):
    def sizes(cls, **more):
        rows = list(range(8))
        seen = []
        for batch in cls(rows, 2, shuffle, **more):
            seen.append(len(batch))
            rows += [0] * 3 * (len(seen) == 2)
        return seen

    assert sizes(make, options={"seed": seed}) == sizes(DataLoader)


class Versioned:
    version = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.version


class Editing:
    def __init__(self, dataset, items):
        self.dataset = dataset
        self.items = items

    def __iter__(self):
        self.dataset.version += 1
        return iter(self.items)


@pytest.mark.fork
@pytest.mark.parametrize("seed", [None, 0])
def test_workers_copy_the_dataset_between_a_samplers_start_and_its_first_batch(seed):
    def first(**sampler):
        [(name, items)] = sampler.items()
        dataset = Versioned()
        sampler = {name: Editing(dataset, items)}
        ours = make(dataset, num_workers=1, **sampler, options={"seed": seed})
        return next(iter(ours)).item()

    assert first(sampler=[0, 1]) == 0
    assert first(batch_sampler=[[0], [1]]) > 0


class SlowFirst:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        time.sleep(0.5 * (index == 0))
        return index


def test_a_batch_size_that_changes_while_workers_read_further_ahead_gets_a_warning():
    loader = make(SlowFirst(), 2, num_workers=2, options={"seed": 0})
    batches = iter(loader)
    next(batches)
    loader.batch_sampler.batch_size = 3
    with pytest.warns(UserWarning, match="batch size changed while workers were reading"):
        next(batches)


class ShufflesAtOnce:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(torch.randperm(12, generator=self.generator).view(6, 2).tolist())


@pytest.mark.parametrize("is_from_0_2_0", [False, True])
def test_a_seeded_sampler_that_shuffles_at_its_start_resumes(is_from_0_2_0):
    def new():
        return make(range(12), batch_sampler=ShufflesAtOnce(), options={"seed": 0})

    def rest(batches, loader):
        return [batch.tolist() for batch in (*batches, *loader)]

    list(unbroken := new())
    next(batches := iter(unbroken))
    state = unbroken.state_dict()
    if is_from_0_2_0:
        state = json.loads((ROOT / "tests/fixtures/shuffled-at-start-format-3.json").read_text())
    (resumed := new()).load_state_dict(state)
    assert rest(resumed, resumed) == rest(batches, unbroken)
