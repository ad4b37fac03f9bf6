"""Resuming an iterable dataset from its own state."""

import itertools
import random
import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data

from shim.fetch import iterable
from tests.engines.process.test_restarts import kill, once
from tests.loader.test_state import Offset, endless, take
from tests.support import flat, lists, make, seed_all, through_a_file

pytestmark = pytest.mark.filterwarnings(
    "error:.*(has not repeated|cannot be taken)", "ignore:All 2 workers"
)
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def first_row():
    info = data.get_worker_info()
    return 1000 * info.id if info else 0


class Plain(data.IterableDataset):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Passes(Plain):
    """Each pass has rows of its own."""

    done = at = 0

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            yield first_row() + 10 * self.done + self.at
        self.done, self.at = self.done + 1, 0


class Tape(Plain):
    """It is its own iterator, and __iter__ rewinds it."""

    done = 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 6:
            self.done += 1
            raise StopIteration
        self.at += 1
        return first_row() + 10 * self.done + self.at


class TidiesUp(Plain):
    at = 0

    def __iter__(self):
        try:
            while self.at < 7:
                self.at += 1
                yield first_row() + self.at
        finally:
            self.at = 0


class KnowsItsEpoch(Passes):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (row + 100 * self.epoch for row in super().__iter__())


@settings(max_examples=30)
@example(cls=KnowsItsEpoch, workers={}, seed=0, period=0, stops=[1])
@given(
    cls=st.sampled_from([Passes, Tape, TidiesUp, KnowsItsEpoch, Offset]),
    workers=st.sampled_from(WORKERS),
    seed=st.sampled_from([None, 0]),
    period=st.sampled_from([0, 10**9]),
    stops=st.lists(st.integers(0, 9), min_size=1, max_size=2),
)
def test_a_stream_resumes_at_any_points_however_old_its_snapshots(
    cls, workers, seed, period, stops
):
    def build():
        return make(cls(), 2, options={"seed": seed}, **workers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(iterable, "_SNAPSHOT_PERIOD", period)
        expected, got, state = take(endless(build()), sum(stops) + 10), [], None
        for stop in (*stops, 10):
            loader = build()
            if state is not None:
                loader.load_state_dict(state)
            got += take(endless(loader), stop)
            state = through_a_file(loader.state_dict())
    assert lists(got) == lists(expected)


@pytest.mark.parametrize("workers", [WORKERS[0], WORKERS[2]])
@pytest.mark.parametrize("cls", [Passes, Tape, KnowsItsEpoch, Offset])
def test_a_state_from_after_the_loop_holds_what_the_next_pass_starts_from(cls, workers):
    first, second, third = (make(cls(), 2, options={"seed": 0}, **workers) for _ in range(3))
    list(first), list(first)
    second.load_state_dict(through_a_file(first.state_dict()))
    second.set_epoch(2)
    iter(second)  # As a framework may, without reading it.
    third.load_state_dict(second.state_dict())
    assert [flat(third), flat(third)] == [flat(first), flat(first)]


class Costly(Plain):
    at = asked = 0

    def __iter__(self):
        while self.at < 400:
            self.at += 1
            yield self.at, self.asked

    def state_dict(self):
        self.asked += 1
        time.sleep(0.5)
        return super().state_dict()


def test_workers_take_a_costly_state_seldom_and_replay_from_it():
    first, second = (make(Costly(), None, num_workers=1) for _ in range(2))
    *_, (_, asked) = take(first, 300)
    assert asked == 1
    second.load_state_dict(first.state_dict())
    assert [row for row, _ in second] == list(range(301, 401))


class Mixture(Plain):
    """Its state has each source's place, and the global generator picks the source."""

    left = right = 0

    def __iter__(self):
        while self.left + self.right < 40:
            side = random.choice(["left", "right"])
            setattr(self, side, getattr(self, side) + 1)
            yield side, getattr(self, side)


def test_an_unseeded_worker_replays_from_a_snapshot_with_the_draws_that_it_had(monkeypatch):
    monkeypatch.setattr(iterable, "_SNAPSHOT_PERIOD", 10**9)
    first, second = (make(Mixture(), None, num_workers=2) for _ in range(2))
    batches = iter(first)
    take(batches, 31)
    second.load_state_dict(through_a_file(first.state_dict()))
    seed_all(5)
    assert list(second) == list(batches)


class Forgetful(Plain):
    at = 0

    def __iter__(self):
        while self.at < 9:
            self.at += 1
            yield time.time()


@pytest.mark.fork
def test_a_replay_from_a_snapshot_that_gives_other_rows_gets_a_warning(monkeypatch):
    monkeypatch.setattr(iterable, "_SNAPSHOT_PERIOD", 10**9)
    first, second = (make(Forgetful(), num_workers=1) for _ in range(2))
    take(first, 5)
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="has not repeated the rows"):
        list(second)


def test_a_dead_worker_goes_on_from_an_old_snapshot(tmp_path, monkeypatch):
    class Dying(Passes):
        def __iter__(self):
            for row in super().__iter__():
                if row == 16:
                    once(tmp_path / "died", kill)
                yield row

    monkeypatch.setattr(iterable, "_SNAPSHOT_PERIOD", 10**9)
    loader = make(Dying(), num_workers=1, persistent_workers=True)
    with pytest.warns(UserWarning, match="restarted"):
        assert flat(loader) + flat(loader) == [*range(1, 8), *range(11, 18)]


def test_a_look_at_a_stream_in_mid_epoch_does_not_pass_for_its_state():
    class Counted(Plain):
        start = 0

        def __iter__(self):
            start, self.start = self.start, 0
            for self.at in range(start, 9):
                yield self.at

        def state_dict(self):
            return {"start": self.at + 1}

    first, second = make(Counted()), make(Counted())
    batches = iter(first)
    take(batches, 4)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert flat(second) == [4, 5, 6, 7, 8]


def hugging_face_streams():
    datasets = pytest.importorskip("datasets")

    def rows(start=0):
        table = datasets.Dataset.from_dict({"a": range(start, start + 60), "b": range(60)})
        return table.to_iterable_dataset(4)

    def generate(shards):
        yield from ({"a": 15 * shard + row} for shard in shards for row in range(15))

    def generated():
        return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": [0, 1, 2]})

    def doubled(batch):
        return {"a": [row + half for row in batch["a"] for half in (0, 1000)]}

    return {
        "shuffled": lambda: rows().shuffle(seed=1, buffer_size=16),
        "shuffled, then mapped": lambda: generated().shuffle(seed=1, buffer_size=16).map(dict),
        "formatted": lambda: rows().select_columns("a").with_format("torch"),
        "filtered": lambda: rows().filter(lambda row: row["a"] % 3),
        "filtered in batches": lambda: generated().filter(
            lambda batch: [row % 3 for row in batch["a"]], batched=True, batch_size=7
        ),
        "mapped": lambda: generated().map(dict),
        "mapped in batches": lambda: generated().map(doubled, batched=True, batch_size=7),
        "table in batches": lambda: rows().map(
            doubled, batched=True, batch_size=7, remove_columns="b"
        ),
        "joined": lambda: datasets.concatenate_datasets([rows(), rows(100)]),
        "interleaved": lambda: datasets.interleave_datasets([rows(), rows(100)], [0.3, 0.7], 1),
        "skipped and taken": lambda: rows().skip(3).take(50),
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_hugging_face_streams_resume_with_every_row(workers, monkeypatch):
    monkeypatch.setattr(iterable, "_SNAPSHOT_PERIOD", 0)
    for name, stream in hugging_face_streams().items():
        first = make(stream(), 3, num_workers=workers, options={"seed": 0})
        run = [(batch["a"].tolist(), first.state_dict()) for batch in first]
        for stop in range(1, len(run) - 1, 7 if workers else 1):
            second = make(stream(), 3, num_workers=workers, options={"seed": 0})
            second.load_state_dict(run[stop - 1][1])
            got = [batch["a"].tolist() for batch in second]
            assert got == [rows for rows, _ in run[stop:]], (name, stop)


def test_a_dataset_that_passes_on_a_shuffled_streams_state_is_replayed_too():
    class Wrapper(data.IterableDataset):
        def __init__(self):
            self.inner = hugging_face_streams()["shuffled"]()

        def __iter__(self):
            return (row["a"] for row in self.inner)

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    first, second = make(Wrapper(), 5), make(Wrapper(), 5)
    seen = flat(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + flat(second)) == list(range(60))


class Endless(Plain):
    """Each pass goes on where the last one was left."""

    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield first_row() + self.at


@pytest.mark.parametrize("cls", [Endless, Offset, TidiesUp, Tape])
@pytest.mark.parametrize("moment", ["left", "set_epoch", "iter"])
def test_the_pass_after_one_that_was_cut_short_resumes(cls, moment):
    loader, resumed = (make(cls(), 2, options={"seed": 0}) for _ in range(2))
    take(iter(loader), 2)
    states = {"left": loader.state_dict()}
    loader.set_epoch(1)
    states["set_epoch"] = loader.state_dict()
    batches = iter(loader)
    states["iter"] = loader.state_dict()
    resumed.load_state_dict(through_a_file(states[moment]))
    resumed.set_epoch(1)
    assert lists(take(iter(resumed), 3)) == lists(take(batches, 3))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("stop", [0, 1, 3])
def test_a_loader_that_has_gone_on_can_be_rolled_back(workers, stop):
    loader = make(Passes(), 2, **workers)
    loader.dataset.load_state_dict({"done": 0, "at": 0})
    batches = endless(loader)
    take(batches, stop)
    state, expected = loader.state_dict(), lists(take(batches, 11))
    del batches
    loader.load_state_dict(state)
    assert lists(take(endless(loader), 11)) == expected


def test_a_replay_without_workers_warns_of_an_order_that_the_seed_misses():
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(100), 100))

    loader = make(Shuffled(), 10, options={"seed": 0})
    take(iter(loader), 3)
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="has not repeated"):
        next(iter(loader))
