"""Promise 1, for awkward but legal objects: torch's batches, from no more calls than torch's."""

import itertools
import multiprocessing

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.support import assert_same, rng_state, seed_all

METHODS = ("iter", "next", "len", "getitem", "state_dict", "collate")
CALLS = multiprocessing.Array("q", len(METHODS))  # Forked workers count here too.


def called(method):
    with CALLS.get_lock():
        CALLS[METHODS.index(method)] += 1


class Cursor:
    """An iterator with no __iter__."""

    def __init__(self, row=int):
        self.at, self.row = 0, row

    def __next__(self):
        called("next")
        if self.at == 7:
            raise StopIteration
        self.at += 1
        return self.row(self.at - 1)


class Sized:
    def __len__(self):
        called("len")
        return 7


class Rewinding(Cursor, Sized):
    def __iter__(self):
        called("iter")
        self.at = 0
        return self


class GivesACursor(Sized):
    def __init__(self, row=int):
        self.row = row

    def __iter__(self):
        called("iter")
        return Cursor(self.row)


class RewindingStream(Rewinding, data.IterableDataset):
    pass


class CursorStream(GivesACursor, data.IterableDataset):
    pass


class StartsAgainAfterItsEnd(RewindingStream):
    def __next__(self):
        try:
            return super().__next__()
        except StopIteration:
            self.at = 0
            raise


class ReadOnce(RewindingStream):
    def __iter__(self):
        called("iter")
        return self


class Resumable(RewindingStream):
    def state_dict(self):
        called("state_dict")
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Rows(Sized):
    def __getitem__(self, index):
        called("getitem")
        return torch.arange(12).view(3, 4) + index


class Unsized:
    __getitem__ = Rows.__getitem__


class HasNoTruthOrEquality(Rows):
    def __bool__(self):
        raise TypeError

    def __eq__(self, other):
        raise TypeError


def pair(index):
    return [index, 6 - index]


def counting(rows):
    called("collate")
    return rows


STREAMS = [RewindingStream, CursorStream, StartsAgainAfterItsEnd, ReadOnce]
LOADERS = {
    **{
        f"{cls.__name__}, {name}": lambda cls=cls, batching=batching: {"dataset": cls(), **batching}
        for cls in STREAMS
        for name, batching in {
            "batched": {"batch_size": 2, "collate_fn": counting},
            "dropping": {"batch_size": 3, "drop_last": True},
            "unbatched": {"batch_size": None},
        }.items()
    },
    "shuffled": lambda: {"dataset": Rows(), "batch_size": 2, "shuffle": True},
    "distributed": lambda: {"dataset": Rows(), "sampler": data.DistributedSampler(Rows(), 2, 1)},
    "no truth": lambda: {"dataset": HasNoTruthOrEquality(), "batch_size": 2, "shuffle": True},
    "no length": lambda: {"dataset": Unsized(), "sampler": [3, 1], "collate_fn": counting},
    "rewinding sampler": lambda: {"dataset": Rows(), "sampler": Rewinding(), "batch_size": None},
    "rewinding sampler, dropping": lambda: {
        "dataset": Rows(),
        "sampler": Rewinding(),
        "batch_size": 2,
        "drop_last": True,
    },
    "rewinding batch sampler": lambda: {"dataset": Rows(), "batch_sampler": Rewinding(pair)},
    "cursor batch sampler": lambda: {"dataset": Rows(), "batch_sampler": GivesACursor(pair)},
}


def history(name, workers):
    seed_all(0)
    CALLS[:] = [0] * len(METHODS)
    loader = DataLoader(**LOADERS[name](), num_workers=workers)
    epochs = [list(itertools.islice(loader, 20)) for _ in range(2)]
    return [epochs, rng_state()], dict(zip(METHODS, CALLS, strict=True))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", LOADERS)
def test_the_batches_are_torchs_and_no_method_is_called_more_often(name, workers):
    expected, allowed = history(name, workers)
    with shim.to_device_dataloader(strict=True):
        got, calls = history(name, workers)
    assert_same(got, expected)
    assert {method: count for method, count in calls.items() if count > allowed[method]} == {}


@pytest.mark.parametrize(
    "fields",
    [{"seed": 0}, {"on_error": "skip"}, {"mode": "async_rebatched"}, {"device_iterations": 2}],
)
@pytest.mark.parametrize("cls", [RewindingStream, CursorStream])
def test_no_option_makes_a_stream_start_again(cls, fields):
    loader = shim.adopt(DataLoader(cls(), 2), **fields)
    assert torch.cat(list(itertools.islice(loader, 20))).tolist() == list(range(7))


def test_without_workers_a_streams_state_is_taken_only_when_asked_for():
    CALLS[:] = [0] * len(METHODS)
    loader = shim.adopt(DataLoader(Resumable(), 2))
    list(loader), list(loader), next(iter(loader))
    assert CALLS[METHODS.index("state_dict")] == 0
    assert loader.state_dict()["stream"]["states"] == [{"at": 2}]
    assert CALLS[METHODS.index("state_dict")] == 1


class Headed(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 21

    def __iter__(self):
        return iter([-1, *self.rows(data.get_worker_info().id)])


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        (lambda worker: range(worker, 18, 2), None),
        (lambda worker: range(3), "begin this IterableDataset with the same rows"),
        (lambda worker: range(worker, worker + 20), "was reported to be 21"),
    ],
)
def test_a_stream_that_is_not_split_gets_a_warning_and_a_shared_header_does_not(
    rows, warning, recwarn
):
    loader = shim.adopt(DataLoader(Headed(rows), num_workers=2))
    assert len(loader) == 21
    list(loader)
    assert [warning in str(each.message) for each in recwarn] == [True] * bool(warning)
