"""Promise 2."""

import functools
import itertools
import pickle
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.support import Calls, Noisy, Stream, assert_same, draws, flat, make, rng_state, seed_all


def noisy_collate(rows):
    return torch.stack(rows), torch.tensor(draws(), dtype=torch.float64)


def two_epochs(dataset, seed=0, **arguments):
    loader = make(dataset, 4, options={"seed": seed}, **{"shuffle": True, **arguments})
    return [list(loader), list(loader)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": 1},
        {"num_workers": 3},
        {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1},
        {"num_workers": 2, "multiprocessing_context": "forkserver"},
    ],
)
def test_batches_do_not_depend_on_the_workers_or_the_global_state(arguments):
    seed_all(1)
    expected = two_epochs(Noisy(22), collate_fn=noisy_collate)
    seed_all(2)
    assert_same(two_epochs(Noisy(22), collate_fn=noisy_collate, **arguments), expected)


def test_mixed_dtypes_do_not_depend_on_the_workers():
    dataset = Calls(8, lambda i: torch.tensor([i], dtype=(torch.int64, torch.float64)[i % 2]))
    assert_same(two_epochs(dataset, num_workers=1), two_epochs(dataset))


def test_no_draw_repeats_between_batches_epochs_seeds_libraries_or_ranks(monkeypatch):
    runs = [two_epochs(Noisy(12), seed) for seed in (0, 1, -1, 2**70)]
    monkeypatch.setenv("RANK", "1")
    runs.append(two_epochs(Noisy(12), 0))
    rows = [torch.cat(epoch) for run in runs for epoch in run]
    assert len(torch.cat(rows)[:, 1:].unique()) == 10 * 12 * 3
    orders = [tuple(epoch[:, 0].tolist()) for epoch in rows]
    assert len(set(orders)) == 8
    assert orders[-2:] == orders[:2]  # Ranks agree on the order, which a framework may deal out.


def test_seeded_batches_stay_the_same_from_release_to_release():
    loader = make(Calls(6, lambda i: (i, random.randrange(100))), 6, True, options={"seed": 0})
    assert flat(next(iter(loader))) == [2, 3, 5, 0, 1, 4, 54, 91, 77, 41, 22, 50]


class Shuffled:
    def __iter__(self):
        return (random.randrange(8) + int(np.random.randint(2)) for _ in range(10))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": Noisy(10), "shuffle": True},
        {"dataset": Noisy(10), "sampler": Shuffled()},
        {"dataset": Stream(10, Noisy(10).__getitem__)},
    ],
)
def test_the_callers_random_state_is_neither_used_nor_moved(workers, arguments):
    def run(seed):
        options = {"seed": 0, "device_transform": lambda batch: batch + sum(draws())}
        loader = make(batch_size=4, num_workers=workers, options=options, **arguments)
        seed_all(seed)
        np.random.standard_normal()  # Leaves a second one cached.
        before = rng_state()
        batches = []
        for batch in loader:
            assert rng_state() == before
            batches.append(batch)
        assert rng_state() == before
        return batches

    assert_same(run(1), run(2))


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_callers_generator_or_sampler_still_decides_the_order(arguments):
    def generator():
        return torch.Generator().manual_seed(3)

    plain = DataLoader(range(12), 4, True, generator=generator())
    assert_same(
        two_epochs(range(12), generator=generator(), **arguments), [list(plain), list(plain)]
    )
    epochs = two_epochs(range(12), shuffle=False, sampler=[5, 1, 9], **arguments)
    assert [flat(epoch) for epoch in epochs] == [[5, 1, 9]] * 2


class Slotted:
    __slots__ = ("draw",)

    def __init__(self):
        self.draw = functools.partial(np.random.default_rng(0).uniform, 0, 1)


class Holding(data.Dataset):
    def __init__(self):
        self.numpy, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.torch = torch.Generator()
        self.transforms = SimpleNamespace(steps=[len, {"r": random.Random(0)}, Slotted()])
        self.loop, self.entropy = self, random.SystemRandom()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        _, table, slotted = self.transforms.steps
        own = torch.rand((), generator=self.torch, dtype=torch.float64).item()
        values = [self.numpy.random(), self.legacy.rand(), table["r"].random(), slotted.draw()]
        return torch.tensor([own, *values], dtype=torch.float64)


@pytest.mark.fork
def test_generators_held_by_the_dataset_are_reseeded():
    def build():
        return data.Subset(data.ConcatDataset([Holding() for _ in range(70)]), range(2200, 2232))

    epochs = two_epochs(build(), num_workers=2)
    assert len(torch.cat(epochs[0] + epochs[1]).unique()) == 2 * 32 * 5
    assert_same(two_epochs(build()), epochs)


def test_the_callers_copy_of_a_held_generator_is_left_as_it_was():
    dataset = Holding()
    two_epochs(dataset)
    assert_same(dataset[0], Holding()[0])


def test_a_generator_held_by_collate_fn_is_reseeded():
    collate = functools.partial(lambda rng, rows: rng.random(), random.Random(0))
    epochs = two_epochs(range(16), collate_fn=collate, num_workers=2)
    assert len({*epochs[0], *epochs[1]}) == 8


class ShardsAfterShuffling(data.IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        info = data.get_worker_info()
        for index in self.rng.permutation(30)[info.id :: info.num_workers]:
            yield torch.tensor([index, *draws()], dtype=torch.float64)


def test_a_stream_that_shards_with_a_held_generator_keeps_every_row():
    first, second = map(torch.cat, two_epochs(ShardsAfterShuffling(), shuffle=None, num_workers=3))
    assert sorted(first[:, 0].tolist()) == sorted(second[:, 0].tolist()) == list(range(30))
    assert first[:, 0].tolist() != second[:, 0].tolist()
    assert len(torch.cat([first, second])[:, 1:].unique()) == 2 * 30 * 3


@pytest.mark.parametrize("seed", [0, -5, 2**32, 10**30])
def test_worker_init_seeds_each_library_differently_in_each_worker(seed):
    def run(init):
        return torch.cat(list(DataLoader(Noisy(6), 2, num_workers=3, worker_init_fn=init)))[:, 1:]

    first = run(shim.WorkerInit(seed))
    assert torch.equal(first, run(pickle.loads(pickle.dumps(shim.WorkerInit(seed)))))
    assert len(torch.cat([first, run(shim.WorkerInit(seed + 1))]).unique()) == 36


def test_worker_init_needs_an_int():
    with pytest.raises(TypeError, match="seed='1'"):
        shim.WorkerInit("1")


class SeedsItself(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        random.seed(42)
        return (row for row in range(40) if random.randrange(info.num_workers) == info.id)


def test_a_stream_that_shards_by_seeding_the_global_generator_keeps_every_row():
    def collate(rows):
        return torch.tensor(rows) + int(random.random())

    for epoch in two_epochs(SeedsItself(), shuffle=None, num_workers=2, collate_fn=collate):
        assert sorted(flat(epoch)) == list(range(40))


def test_a_stream_that_holds_a_global_generator_does_not_move_it():
    stream, before = Stream(8), rng_state()
    stream.held = random.choice, np.random.normal, torch.default_generator
    two_epochs(stream, shuffle=None)
    assert rng_state() == before


def test_a_generator_held_by_the_class_is_reseeded():
    class Shared(Noisy):
        rng = np.random.default_rng(0)

        def __getitem__(self, index):
            return self.rng.random()

    first, second = two_epochs(Shared(8), num_workers=2)
    assert len({*flat(first), *flat(second)}) == 16


def test_a_callers_generator_moves_alike_if_the_loop_stops_at_the_last_batch():
    def run(workers):
        generator = torch.Generator().manual_seed(0)
        loader = make(
            range(8), 4, True, num_workers=workers, generator=generator, options={"seed": 0}
        )
        return [flat(itertools.islice(loader, 2)) for _ in range(2)]

    assert run(0) == run(1)


@pytest.mark.parametrize("where", ["dataset", "collate_fn"])
def test_with_a_seed_sums_are_rounded_alike_with_and_without_workers(where):
    def total(_):
        return torch.rand(200_000).sum()

    arguments = {"collate_fn": total} if where == "collate_fn" else {}
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        inline, in_workers = (
            list(make(Calls(20, total), options={"seed": 0}, num_workers=count, **arguments))
            for count in (0, 2)
        )
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)
    assert_same(inline, in_workers)


class Shadowing(Noisy):
    """As every random transform of MONAI is."""

    R = np.random.RandomState()

    def __init__(self, length):
        super().__init__(length)
        self.R = np.random.RandomState(1)

    def __getitem__(self, index):
        return torch.tensor([self.R.rand(), Shadowing.R.rand()])


class MadeOnFirstUse:
    generator = None

    def __init__(self, first=0):
        self.first = first

    def __call__(self, rows):
        if self.generator is None and rows[0] >= self.first:
            self.generator = torch.Generator().manual_seed(5)
        return torch.rand(len(rows), generator=self.generator, dtype=torch.float64)


@pytest.mark.filterwarnings("error:The (seed|generator)")
@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"dataset": Shadowing(16)},
        lambda: {"dataset": range(16), "collate_fn": MadeOnFirstUse()},
    ],
)
def test_the_seed_reaches_a_generator_that_hides_another_or_is_made_on_first_use(arguments):
    epochs = two_epochs(**arguments(), num_workers=2)
    assert_same(two_epochs(**arguments()), epochs)
    values = torch.cat(epochs[0] + epochs[1])
    assert len(values.unique()) == values.numel()


def test_a_masking_collator_with_its_own_seed_does_not_depend_on_the_workers(tmp_path):
    transformers = pytest.importorskip("transformers")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)

    def run(workers):
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, seed=5)
        epochs = two_epochs([list(range(5, 13)) * 4] * 16, collate_fn=collate, num_workers=workers)
        return [batch["labels"].tolist() for epoch in epochs for batch in epoch]

    inline = run(0)
    assert (run(2), len(set(map(str, inline)))) == (inline, 8)


GLOBAL_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"dataset": range(16), "collate_fn": MadeOnFirstUse(4)}, "made during an epoch"),
        (lambda: {"dataset": Stream(16), "collate_fn": MadeOnFirstUse()}, "made during an epoch"),
        (
            lambda: {"dataset": Calls(16, lambda index: GLOBAL_GENERATOR.random())},
            r"does not reach the generator dataset\.function\.GLOBAL_GENERATOR",
        ),
    ],
)
def test_a_generator_that_escapes_the_seed_is_named_once(arguments, message, workers):
    with pytest.warns(UserWarning, match=message) as caught:
        two_epochs(**arguments(), shuffle=None, num_workers=workers)
    assert len(caught) == 1


def in_a_thread(function):
    """Its result, while this thread keeps drawing."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    while thread.is_alive():
        torch.rand(())
    return results[0]


def test_a_seed_without_workers_warns_that_another_thread_shares_the_generators():
    with pytest.warns(UserWarning, match="is read from a background thread") as caught:
        in_a_thread(lambda: two_epochs(Noisy(8)))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error:.*background thread")
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": torch.arange(8)},
        {"dataset": Noisy(8), "num_workers": 1, "persistent_workers": True},
    ],
)
def test_a_background_thread_gets_the_seeds_batches_where_it_need_not_draw(arguments):
    def run():
        loader = make(batch_size=4, shuffle=True, options={"seed": 0}, **arguments)
        return [flat(loader) for _ in range(30)]

    expected = run()
    assert in_a_thread(run) == expected


@pytest.mark.parametrize("normals", [0, 1, 2, 311])
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_the_callers_numpy_generator_is_left_whole_with_its_waiting_normal_draw(normals, bits):
    before = np.random.get_bit_generator()
    try:
        runs = []
        for dataset in ([], Noisy(4), Stream(4, Noisy(4).__getitem__)):
            np.random.set_bit_generator(bits(0))
            np.random.standard_normal(normals)
            list(make(dataset, 2, options={"seed": 0}))
            runs.append((repr(np.random.get_state(legacy=False)), np.random.randn(3).tolist()))
        assert runs[0] == runs[1] == runs[2]
    finally:
        np.random.set_bit_generator(before)
