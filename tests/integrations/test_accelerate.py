"""Each check runs on one rank here, and on two under torchrun."""

import contextlib
import itertools
import pickle

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.loader.test_stream_state import Plain
from tests.support import (
    Calls,
    Noisy,
    Stream,
    assert_same,
    checks_in,
    flat,
    gathered,
    seed_all,
    through_a_file,
)

accelerate = pytest.importorskip("accelerate")


def prepared(dataset, *args, fields=None, config=None, **arguments):
    config = accelerate.DataLoaderConfiguration(**config or {})
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    if fields is None:
        return accelerator.prepare(DataLoader(dataset, *args, **arguments))
    with shim.to_device_dataloader(strict=True, **fields):
        return accelerator.prepare(DataLoader(dataset, *args, **arguments))


class Counted(Plain):
    at = 0

    def __iter__(self):
        while self.at < 24:
            self.at += 1
            yield self.at


def world():
    return len(gathered(None))


def check_default_options_change_nothing(folder):
    for dataset, shuffle in ((Noisy(22), True), (Stream(24, Noisy(24).__getitem__), None)):
        runs = []
        for fields in (None, {}):
            seed_all(0)
            loader = prepared(dataset, 3, shuffle, num_workers=2, fields=fields)
            runs.append([list(loader), list(loader), torch.rand(1)])
        assert_same(*runs)
        assert max(gathered(loader.stats.rows)) >= 2 * 22 / world()


def check_nothing_is_sharded_or_combined_twice(folder):
    fields = {"seed": 0, "partition": True, "device_iterations": 2}
    for dataset, config in [
        (range(24), {}),
        (Stream(24), {}),
        (Stream(24), {"dispatch_batches": False}),
    ]:
        loader = prepared(dataset, 3, fields=fields, config=config)
        batches = list(loader)
        assert [len(batch) for batch in batches] == [6] * len(loader)
        assert sorted(itertools.chain(*gathered(flat(batches)))) == list(range(24))


def check_every_row_is_counted_once(folder):
    padded = prepared(range(11), 4, fields={"last_batch": "pad"})
    rows = flat(rows[mask] for rows, mask in padded)
    assert sorted(itertools.chain(*gathered(rows))) == list(range(11))
    dropping = prepared(range(15), 4, True, fields={"for_training": True})
    list(dropping)
    assert sum(gathered(dropping.stats.rows + dropping.stats.dropped_rows)) == 15


def check_a_loader_keeps_its_own_policy_when_it_is_prepared(folder):
    with shim.to_device_dataloader(for_training=False):
        evaluation = DataLoader(range(10), 4)
    accelerator = accelerate.Accelerator(cpu=True)
    with shim.to_device_dataloader(for_training=True):
        loader = accelerator.prepare(evaluation)
    assert flat(map(accelerator.gather_for_metrics, loader)) == list(range(10))
    assert evaluation.stats.batches == len(loader)


def check_skip_first_batches_gives_the_rest_without_loading_it(folder):
    for config in ({}, {"use_seedable_sampler": True, "data_seed": 1}):
        seed_all(0)
        loader = prepared(Noisy(24), 2, True, fields={"seed": 0}, config=config)
        epochs = [list(loader) for _ in range(3)]
        seed_all(1)
        loaded = []
        dataset = Calls(24, lambda i, loaded=loaded: loaded.append(i) or Noisy(24)[i])
        loader = prepared(dataset, 2, True, fields={"seed": 0}, config=config)
        loader.set_epoch(1)
        with shim.to_device_dataloader():
            rest = accelerate.skip_first_batches(loader, 4)
        assert len(rest) == len(epochs[1]) - 4
        assert_same(list(rest), epochs[1][4:])
        assert len(loaded) == 2 * len(rest)
        loader.set_epoch(2)
        assert_same(list(loader), epochs[2])


def check_the_state_counts_what_the_loop_has_had(folder):
    for dataset, shuffle in ((Noisy(16), True), (Stream(16, Noisy(16).__getitem__), None)):
        first = prepared(dataset, 2, shuffle, num_workers=2, fields={"seed": 0})
        batches, states = [], []
        for batch in itertools.chain(first, first, first):
            batches.append(batch)
            states.append(through_a_file(gathered(first.state_dict())[0]))
        count = len(first)
        for stop in (1, count, count + 2):
            second = prepared(dataset, 2, shuffle, num_workers=2, fields={"seed": 0})
            second.load_state_dict(states[stop - 1])
            rest = [*second, *second]
            assert_same(rest, batches[stop : (stop // count + 2) * count])


def check_adopt_reaches_inside_a_prepared_loader(folder):
    loader = prepared(Noisy(12), 2, True, num_workers=1)
    assert shim.adopt(loader, seed=0) is loader
    assert loader.state_dict()["batches"] == 0
    assert_same(list(loader), list(prepared(Noisy(12), 2, True, fields={"seed": 0})))
    assert loader.stats.batches == 6 // world()
    assert len(list(pickle.loads(pickle.dumps(prepared(range(12), 2, fields={}))))) == 6 // world()


def tensor_parallel(dataset, *args, **arguments):
    accelerate.Accelerator(cpu=True)
    mesh = None
    if world() > 1:
        mesh = torch.distributed.init_device_mesh("cpu", (world(),), mesh_dim_names=("tp",))
    with shim.to_device_dataloader(seed=0):
        return accelerate.data_loader.prepare_data_loader(
            DataLoader(dataset, *args), torch_device_mesh=mesh, **arguments
        )


def check_tensor_parallel_ranks_get_the_same_batches(folder):
    for loader in (
        tensor_parallel(Noisy(8), 2, True),
        tensor_parallel(Stream(8, Noisy(8).__getitem__), 2),
    ):
        with shim.to_device_dataloader():
            rest = accelerate.skip_first_batches(loader, 1)
        rows = [flat(rest), flat(loader)]
        assert gathered(rows) == [rows] * world()
        assert rows[0] == rows[1][2:]


def check_a_dispatchers_state_is_right_under_tensor_parallelism(folder):
    first, second = (
        tensor_parallel(range(16), 2, True, dispatch_batches=True, put_on_device=True)
        for _ in range(2)
    )
    run = [(batch.tolist(), gathered(first.state_dict())[0]) for batch in first]
    second.load_state_dict(run[2][1])
    assert [batch.tolist() for batch in second] == [rows for rows, _ in run[3:]]


def check_a_stream_with_its_own_state_resumes_from_it(folder):
    first, second = (prepared(Counted(), 2, fields={}) for _ in range(2))
    run = [(batch.tolist(), gathered(first.state_dict())[0]) for batch in first]
    assert run[2][1]["stream"] is not None
    second.load_state_dict(run[2][1])
    assert [batch.tolist() for batch in second] == [rows for rows, _ in run[3:]]


@pytest.mark.parametrize("name", checks_in(globals()))
def test_on_one_rank(name, tmp_path):
    globals()[name](tmp_path)


@pytest.mark.parametrize("name", checks_in(globals()))
def test_on_two_ranks(failures, name):
    assert failures[name] == "", failures[name]


def test_an_unsupported_version_gets_a_clear_message(monkeypatch):
    monkeypatch.setattr(accelerate, "__version__", "0.20.1")
    with pytest.raises(
        shim.ShimError, match=r"accelerate 0.20.1 is too old: install 'accelerate>=1.0"
    ):
        prepared(range(4), fields={})
    monkeypatch.setattr(accelerate, "__version__", "2.0.0")
    with pytest.warns(UserWarning, match="supports accelerate>=1.0,<2, and this is 2.0.0"):
        assert flat(prepared(range(2), fields={})) == [0, 1]


def on_rank_0_of_2(loader):
    return accelerate.data_loader.prepare_data_loader(loader, num_processes=2, process_index=0)


@pytest.mark.parametrize("is_built_in_the_scope", [True, False])
def test_a_callers_generator_decides_the_order_however_large_its_seed(is_built_in_the_scope):
    def order(seed):
        scope = shim.to_device_dataloader(seed=0)
        with scope if is_built_in_the_scope else contextlib.nullcontext():
            loader = DataLoader(range(24), 3, True, generator=torch.Generator().manual_seed(seed))
        with scope:
            return flat(on_rank_0_of_2(loader))

    assert order(2**50 + 1) == order(2**50 + 1) != order(2**50 + 2)


@pytest.mark.parametrize("is_built_in_the_scope", [True, False])
@pytest.mark.parametrize("callers_seed", [None, 1, 2**60])
def test_the_seed_decides_only_a_generator_that_accelerate_makes(
    is_built_in_the_scope, callers_seed
):
    def order(seed, global_seed):
        torch.manual_seed(global_seed)
        generator = callers_seed and torch.Generator().manual_seed(callers_seed)
        sampler = torch.utils.data.RandomSampler(range(24), generator=generator)
        scope = shim.to_device_dataloader(seed=seed)
        with scope if is_built_in_the_scope else contextlib.nullcontext():
            loader = DataLoader(range(24), 3, sampler=sampler)
        with scope:
            return flat(on_rank_0_of_2(loader))

    assert order(0, 1) == order(0, 2)
    assert (order(0, 1) == order(5, 1)) == (callers_seed is not None)


class Shifted(DataLoader):
    def __iter__(self):
        return (batch + 1000 for batch in super().__iter__())


def sharded_stream():
    stream = Stream(8)
    stream.rank, stream.world_size = 0, 2
    return DataLoader(stream)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Shifted(range(8)), r"Shifted\.__iter__ will not run"),
        (lambda: DataLoader(range(8), sampler=data.DistributedSampler(range(8), 2, 0)), "again"),
        (sharded_stream, "one of 2 shards"),
    ],
)
def test_what_prepare_loses_gets_a_warning(build, message):
    with shim.to_device_dataloader(), pytest.warns(UserWarning, match=message) as caught:
        on_rank_0_of_2(DataLoader(range(8))), on_rank_0_of_2(build())
    assert len(caught) == 1
