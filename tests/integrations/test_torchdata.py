"""torchdata's StatefulDataLoader is the oracle, for itself and for its state protocol."""

import itertools
import json
import multiprocessing
import pickle
import weakref

import pytest
import torch
from torch.utils import data

import shim
from tests.stored import Counting
from tests.support import (
    ROOT,
    Noisy,
    Stream,
    assert_same,
    flat,
    lists,
    make,
    rng_state,
    seed_all,
    through_a_file,
)

torchdata = pytest.importorskip("torchdata.stateful_dataloader")
Stateful = torchdata.StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def ours(*args, fields=None, **arguments):
    with shim.to_device_dataloader(strict=True, **fields or {}):
        return Stateful(*args, **arguments)


class Cursor:
    def __init__(self):
        info = data.get_worker_info()
        self.at, self.first = 0, 100 * (info.id if info else 0)

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == 9 + self.first // 50:
            raise StopIteration
        self.at += 1
        return self.first + self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Table(data.IterableDataset):
    def __iter__(self):
        return Cursor()


class Rewinding(Cursor, data.IterableDataset):
    def __iter__(self):
        self.__init__()
        return self


class Curriculum:
    served = 0

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.served += 1
        return 100 * self.served + index

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def distributed():
    return torchdata.sampler.StatefulDistributedSampler(range(26), 2, 1)


JOBS = {
    "shuffled": lambda: (range(13), {"shuffle": True}),
    "unbatched": lambda: (range(7), {"shuffle": True, "batch_size": None}),
    "generator": lambda: (
        range(13),
        {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    ),
    "distributed": lambda: (range(26), {"sampler": distributed()}),
    "dataset's state": lambda: (Curriculum(), {}),
    "plain stream": lambda: (Stream(13), {}),
    "iterator's state": lambda: (Table(), {}),
    "own iterator": lambda: (Rewinding(), {}),
}


def build(cls, job, workers, **more):
    seed_all(0)
    dataset, arguments = JOBS[job]()
    return cls(dataset, **{"batch_size": 2, "num_workers": workers} | arguments | more)


def plain(batches):
    return [torch.as_tensor(batch).tolist() for batch in batches]


@pytest.mark.parametrize("asks_first", [False, True])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("dataset", [Noisy(9), Counting()])
def test_its_batches_and_draws_are_its_own(dataset, workers, persistent, asks_first):
    results = []
    for cls in (Stateful, ours):
        seed_all(0)
        shuffle = isinstance(dataset, Noisy)
        loader = cls(dataset, 2, shuffle, num_workers=workers, persistent_workers=persistent)
        if asks_first:
            loader.state_dict()
        noise = torch.rand(1)
        results.append((noise, list(loader), list(loader), rng_state()))
    assert_same(*results)
    assert isinstance(loader, Stateful)
    assert isinstance(loader, shim.DeviceDataLoader)
    assert loader.stats.batches == 2 * len(results[0][1])


@pytest.mark.parametrize("writer", [Stateful, ours])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("job", JOBS)
def test_a_state_from_either_library_resumes_the_unbroken_run(job, workers, writer):
    whole = build(Stateful, job, workers)
    first, second = plain(whole), plain(whole)
    for steps in (0, 3, len(first), None):
        loader = build(writer, job, workers)
        list(itertools.islice(iter(loader), steps))
        state = through_a_file(loader.state_dict())
        loader = build(ours, job, workers)
        loader.load_state_dict(state)
        if steps is not None:  # After the last batch that is an empty epoch, as with torchdata.
            assert plain(loader) == first[steps:]
        # Their state misses the draw of the base seed, which their own resume loses too.
        if workers or job != "generator" or writer is ours:
            assert plain(loader) == second


@pytest.mark.parametrize("job", ["shuffled", "distributed", "iterator's state"])
@pytest.mark.parametrize("fields", [{}, {"seed": 5}])
def test_a_job_can_be_saved_again_in_the_epoch_that_it_switched_in(job, fields):
    expected = plain(build(Stateful, job, 2))
    state = None
    for cls, steps in ((Stateful, slice(3)), (ours, slice(3, 5)), (ours, slice(5, None))):
        extra = {"fields": fields} if cls is ours else {}
        loader = build(cls, job, 2, snapshot_every_n_steps=2, **extra)
        loader.load_state_dict(state or {})
        batches = itertools.islice(iter(loader), steps.stop and len(expected[steps]))
        assert plain(batches) == expected[steps]
        state = through_a_file(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_that_is_chosen_after_an_early_state_dict_resumes(workers):
    first, second, late = (build(ours, "distributed", workers) for _ in range(3))
    first.state_dict()
    for loader in (first, late):
        loader.sampler.set_epoch(1)
    expected = plain(late)
    assert plain(itertools.islice(iter(first), 3)) == expected[:3]
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(1)
    assert plain(second) == expected[3:]


@pytest.mark.parametrize("writer", [Stateful, ours])
@pytest.mark.parametrize("job", ["shuffled", "dataset's state"])
@pytest.mark.parametrize("steps", [7, None])
def test_persistent_workers_go_on_after_a_state_from_an_epochs_end(job, writer, steps):
    first, second = (build(cls, job, 2, persistent_workers=True) for cls in (writer, ours))
    list(itertools.islice(iter(first), steps))
    second.load_state_dict(first.state_dict())
    assert steps is None or not list(second)
    assert plain(second) == plain(first)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_dict_that_raises_is_left_out_with_a_warning(workers):
    class Needy(Curriculum):
        def __iter__(self):
            return iter(range(4))

        def state_dict(self, rows):
            raise NotImplementedError

    loader = make(Needy(), 2, sampler=Needy(), num_workers=workers, options={"seed": 0})
    next(batches := iter(loader))
    with pytest.warns(UserWarning, match=r"Needy.state_dict\(\) raised TypeError"):
        assert loader.state_dict()["own"] == {}
    assert len(list(batches)) == 1


def test_adopt_goes_on_from_where_torchdata_was():
    expected, loader = plain(build(Stateful, "shuffled", 0)), build(Stateful, "shuffled", 0)
    next(iter(loader))
    assert plain(shim.adopt(loader, strict=True)) == expected[1:]


def test_torchdata_is_told_what_to_do_with_our_state():
    state, loader = build(ours, "shuffled", 1).state_dict(), build(Stateful, "shuffled", 1)
    loader.load_state_dict(state)
    with pytest.raises(AssertionError, match="Build the loader in `with shim"):
        iter(loader)
    (loader := build(Stateful, "shuffled", 0)).load_state_dict(state)
    with pytest.raises(KeyError):
        iter(loader)


@pytest.mark.parametrize(("steps", "expected"), [(1, 9), (4, 2), (None, 0)])
def test_snapshot_every_n_steps_says_how_often_a_worker_takes_the_state(tmp_path, steps, expected):
    class Logged(Counting):
        def state_dict(self):
            (tmp_path / f"{self.at}").touch()
            return super().state_dict()

    arguments = {"snapshot_every_n_steps": steps, "multiprocessing_context": "fork"}
    list(ours(Logged(), num_workers=1, **arguments))
    assert len({path.name for path in tmp_path.iterdir()} - {"0"}) == expected


class Extended(Stateful):
    def state_dict(self):
        return {"inner": pickle.dumps(super().state_dict())}

    def load_state_dict(self, state):
        super().load_state_dict(pickle.loads(state["inner"]))


def test_a_subclass_keeps_its_overrides_and_a_seed_decides_the_order():
    def seeded():
        with shim.to_device_dataloader(seed=0, last_batch="pad"):
            return Extended(torch.arange(9), 2, True)

    first, second = seeded(), pickle.loads(pickle.dumps(seeded()))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))
    assert_same(list(second), list(first))
    assert "columnar ->" in second.stats.path
    assert isinstance(type(first)(range(4)), Extended)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Noisy(12), Table()])
def test_through_accelerate(dataset, workers):
    accelerate = pytest.importorskip("accelerate")

    def prepared(is_ours):
        seed_all(0)
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        source = data.DataLoader(dataset, 2, isinstance(dataset, Noisy), num_workers=workers)
        if not is_ours:
            return accelerator.prepare(source)
        with shim.to_device_dataloader(strict=True):
            return accelerator.prepare(source)

    expected, got = ([torch.rand(1), *each, *each] for each in map(prepared, (False, True)))
    assert_same(got, expected)
    for is_ours in (True,) if isinstance(dataset, Noisy) else (True, False):
        batches = iter(first := prepared(is_ours))
        next(batches), next(batches)
        state = through_a_file(first.state_dict())
        rest = [batch.view(len(batch), -1)[:, 0].tolist() for batch in batches]
        (second := prepared(True)).load_state_dict(state)
        assert [batch.view(len(batch), -1)[:, 0].tolist() for batch in second] == rest


class Rotating:
    """Its state has its epoch, and not its place in that."""

    def __init__(self, counts_first):
        self.turn, self.counts_first = 0, counts_first

    def __len__(self):
        return 9

    def __iter__(self):
        self.turn += self.counts_first
        yield from [(index + self.turn) % 9 for index in range(9)]
        self.turn += not self.counts_first

    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "job",
    [
        lambda: (range(9), {"sampler": Rotating(True)}),
        lambda: (range(9), {"sampler": Rotating(False)}),
        *(JOBS[name] for name in ("distributed", "dataset's state", "iterator's state")),
    ],
)
def test_every_loader_saves_the_states_of_its_parts(job, workers, options, recwarn):
    def new():
        dataset, arguments = job()
        keeps = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = make(dataset, 2, options=options, **arguments, **keeps)
        loader.state_dict()
        return loader

    first, states, rest = new(), [], []
    list(first)
    for _ in range(2):
        states.append((len(rest), through_a_file(first.state_dict())))
        for batch in first:
            rest.append(batch.tolist())
            if len(rest) == 3:
                states.append((3, through_a_file(first.state_dict())))
    for done, state in states:
        (second := new()).load_state_dict(state)
        assert (lists(second) + lists(second))[: len(rest) - done] == rest[done:]
    assert not [each for each in recwarn if "DataLoader will create" not in str(each.message)]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterators_state_spares_the_replay_and_keeps_the_seeds_draws(tmp_path, workers):
    class Drawing(Cursor):
        def __next__(self):
            (tmp_path / str(row := super().__next__())).touch()
            return row + torch.rand(())

    class Rows(data.IterableDataset):
        def __iter__(self):
            return Drawing()

    arguments = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    first, second = (ours(Rows(), fields={"seed": 0}, **arguments) for _ in range(2))
    list(itertools.islice(batches := iter(first), 5))
    second.load_state_dict(first.state_dict())
    rest = lists(batches)
    (tmp_path / "5").unlink()
    assert lists(second) == rest
    assert not (tmp_path / "5").exists()


def test_a_state_that_lacks_the_workers_own_warns():
    next(batches := iter(loader := make(Curriculum(), 2, num_workers=1)))
    with pytest.warns(match="lacks the dataset's own"):
        loader.state_dict()
    del batches


class Refilled(Cursor, data.IterableDataset):
    """Its workers' shards differ in length, and each pass follows on from the last."""

    passes = 0

    def __iter__(self):
        self.first = 100 * data.get_worker_info().id
        while self.at < 5 + self.first // 10:
            self.at += 1
            yield 1000 * self.passes + self.first + self.at
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


JOBS_WITH_STATES = {**JOBS, "uneven shards": lambda: (Refilled(), {})}


@pytest.mark.parametrize(
    ("job", "persistent"),
    [("distributed", False), ("dataset's state", True), ("uneven shards", True)],
)
@pytest.mark.parametrize("every", [4, 20])
def test_their_state_resumes_between_two_snapshots(job, persistent, every):
    def new(cls):
        dataset, arguments = JOBS_WITH_STATES[job]()
        arguments |= {"persistent_workers": persistent, "snapshot_every_n_steps": every}
        return cls(dataset, 2, num_workers=2, **arguments)

    writer, first, states = new(Stateful), [], []
    for batch in writer:
        first.append(batch.tolist())
        states.append(through_a_file(writer.state_dict()))
    ended, second = through_a_file(writer.state_dict()), plain(writer)
    for steps, state in [*list(enumerate(states, 1))[2::2], (None, ended)]:
        (loader := new(ours)).load_state_dict(state)
        assert steps is None or plain(loader) == first[steps:]
        assert plain(loader) == second


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "sampler", [data.RandomSampler(range(12)), data.WeightedRandomSampler([1] * 12, 12)]
)
def test_their_state_resumes_a_sampler_that_draws_from_the_global_generator(sampler, workers):
    def new(cls, seed):
        seed_all(seed)
        return cls(range(12), 2, sampler=sampler, num_workers=workers)

    expected, state = plain(new(Stateful, 0)), {}
    for cls, seed, steps in (
        (Stateful, 0, slice(2)),
        (ours, 0, slice(2, 4)),
        (ours, 1, slice(4, 6)),
    ):
        (loader := new(cls, seed)).load_state_dict(state)
        assert plain(itertools.islice(iter(loader), 2)) == expected[steps]
        state = through_a_file(loader.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("job", ["shuffled", "distributed", "dataset's state", "iterator's state"])
def test_through_a_distributed_checkpoint(tmp_path, job, workers):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    for name, cls in (("ours", ours), ("theirs", Stateful)):
        batches = iter(first := build(cls, job, workers))
        next(batches), next(batches)
        dcp.save({"loader": first}, checkpoint_id=tmp_path / name)
        dcp.load({"loader": (second := build(cls, job, workers))}, checkpoint_id=tmp_path / name)
        assert plain(shim.adopt(second)) == plain(batches)


def test_a_stored_state_of_ours_opens():
    state = json.loads((ROOT / "tests/fixtures/stateful-format-3.json").read_text())
    (loader := build(ours, "distributed", 0)).load_state_dict(state)
    assert plain(loader) == plain(build(Stateful, "distributed", 0))[2:]


def test_its_iterator_has_the_state_too():
    batches = iter(build(ours, "shuffled", 0))
    next(batches)
    (second := build(ours, "shuffled", 0)).load_state_dict(batches.state_dict())
    assert plain(second) == plain(batches)


@pytest.mark.parametrize("persistent", [False, True])
def test_its_workers_end_when_it_is_dropped(persistent):
    before = set(multiprocessing.active_children())
    loader = build(ours, "shuffled", 1, persistent_workers=persistent)
    loader.state_dict()
    next(iter(loader))
    dropped = weakref.ref(loader)
    del loader
    assert dropped() is None
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("first_seed", [1, 2**60])
def test_a_generator_that_the_caller_gave_the_sampler_decides_the_order(first_seed):
    from torchdata.stateful_dataloader.sampler import RandomSampler

    def order(seed):
        sampler = RandomSampler(range(16), generator=torch.Generator().manual_seed(seed))
        return flat(Stateful(range(16), 4, sampler=sampler))

    for seed in (first_seed, first_seed + 1):
        expected = order(seed)
        with shim.to_device_dataloader(seed=0):
            assert order(seed) == expected


@pytest.mark.parametrize("is_adopted", [False, True])
def test_the_seed_decides_the_generator_that_torchdata_makes(is_adopted):
    def order(global_seed):
        torch.manual_seed(global_seed)
        if is_adopted:
            return flat(shim.adopt(Stateful(range(16), 4, shuffle=True), seed=0))
        with shim.to_device_dataloader(seed=0):
            return flat(Stateful(range(16), 4, shuffle=True))

    assert order(1) == order(2)
