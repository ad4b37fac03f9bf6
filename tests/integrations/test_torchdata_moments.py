"""An unseeded StatefulDataLoader resumes as torchdata's own does, from every moment.

At some moments, torchdata's resume differs from its own unbroken run: it gives an empty epoch, or
makes one more draw from the sampler's generator. There we may give the unbroken run's batches.
"""

import copy

import pytest
import torch
from torch.utils import data

from tests.integrations.test_torchdata import JOBS, Stateful, ours, plain
from tests.support import assert_same, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


class SavesItsGenerator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(5)

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])

    def draw(self):
        return int(torch.randint(1000, (), generator=self.generator))


class DrawingDataset(SavesItsGenerator):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return 1000 * index + self.draw()


class Counted(SavesItsGenerator):
    """It draws six items in a pass, and its state says how many it has given."""

    given = 0

    def __iter__(self):
        while self.given < 6:
            self.given += 1
            yield self.draw()
        self.given = 0

    def state_dict(self):
        return super().state_dict() | {"given": self.given}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.given = state["given"]


class DrawingSampler(Counted, data.Sampler):
    pass


class DrawingStream(Counted, data.IterableDataset):
    pass


class LateCursor(data.IterableDataset):
    """It is its own iterator, and has a cursor only once it has been started."""

    def __iter__(self):
        self.cursor = {"at": 0}
        return self

    def __next__(self):
        if self.cursor["at"] == 5:
            raise StopIteration
        self.cursor["at"] += 1
        return self.cursor["at"]

    def state_dict(self):
        return dict(self.cursor)

    def load_state_dict(self, state):
        self.cursor.update(state)


KINDS = JOBS | {
    "drawing dataset": lambda: (DrawingDataset(), {}),
    "drawing sampler": lambda: (range(1000), {"sampler": DrawingSampler()}),
    "drawing stream": lambda: (DrawingStream(), {}),
    "late cursor": lambda: (LateCursor(), {}),
}
WORKERS = {
    "inline": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def build(cls, kind, workers):
    seed_all(0)
    dataset, arguments = KINDS[kind]()
    return cls(dataset, **{"batch_size": 2} | WORKERS[workers] | arguments)


def run(loader, asks_first):
    """Return the state at each moment of two epochs, and the next two loops' batches from there."""
    states, places, epochs = {}, {}, [[] for _ in range(4)]

    def save(moment, epoch):
        states[moment] = copy.deepcopy(loader.state_dict())
        places[moment] = epoch, len(epochs[epoch])

    if asks_first:
        save("before any loop", 0)
    for epoch in range(2):
        batches = iter(loader)
        save(f"epoch {epoch}, before its first batch", epoch)
        for number, batch in enumerate(batches):
            epochs[epoch] += plain([batch])
            save(f"epoch {epoch}, after batch {number}", epoch)
        save(f"epoch {epoch}, after its end", epoch + 1)
    epochs[2:] = plain(loader), plain(loader)
    return states, {name: [epochs[e][at:], epochs[e + 1]] for name, (e, at) in places.items()}


def after_loading(cls, kind, workers, state):
    loader = build(cls, kind, workers)
    loader.load_state_dict(state)
    return [plain(loader), plain(loader)]


def some_of(moments, workers):
    """Starting workers is slow, so with them only the moments at an epoch's edges are tried."""
    if workers == "inline":
        return moments
    last_batch = moments[-2]
    edges = ("before any loop", "0, before its first batch", "1, after batch 0", "0, after its end")
    return [each for each in moments if each.endswith((*edges, last_batch))]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_as_torchdata_does(kind, workers):
    if (kind, workers) == ("late cursor", "inline"):
        pytest.skip("torchdata itself loads this dataset too early.")
    asks_first = workers != "workers"
    theirs, unbroken = run(build(Stateful, kind, workers), asks_first)
    mine, my_unbroken = run(build(ours, kind, workers), asks_first)
    assert my_unbroken == unbroken
    wrong = []
    for moment in some_of(list(theirs), workers):
        expected = after_loading(Stateful, kind, workers, theirs[moment])
        for writer, state in (("our", mine[moment]), ("their", theirs[moment])):
            got = after_loading(ours, kind, workers, state)
            if got not in (expected, unbroken[moment]):
                wrong.append(f"From {writer} state of {moment}: {got}, and not {expected}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("workers", ["inline", "workers"])
@pytest.mark.parametrize("kind", KINDS)
def test_equal_positions_give_equal_states(kind, workers):
    first, second = (run(build(ours, kind, workers), True)[0] for _ in range(2))
    for moment, state in first.items():
        assert_same(second[moment], state)
        resumed = build(ours, kind, workers)
        resumed.load_state_dict(state)
        assert_same(resumed.state_dict(), state)
