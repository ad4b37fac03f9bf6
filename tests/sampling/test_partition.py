"""partition=True, with every rank played in this process. test_ranks.py has real ones."""

import itertools
import tracemalloc
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import shim
from tests.sampling.test_last_batch import Custom
from tests.support import Stream, flat, lists, make

pytestmark = pytest.mark.filterwarnings("ignore:The . processes get unequal")


def ranks(world, dataset, *args, options=None, **arguments):
    options = {"partition": True, "num_processes": world, **(options or {})}
    return [
        make(dataset, *args, options={**options, "process_id": rank}, **arguments)
        for rank in range(world)
    ]


def real_rows(batches, policy):
    return flat(rows[mask] for rows, mask in batches) if policy == "pad" else flat(batches)


@settings(max_examples=150)
@given(
    kind=st.sampled_from(["map", "map", "batch sampler", "stream", "stream", "rebatched"]),
    length=st.integers(1, 40),
    size=st.integers(1, 4),
    world=st.integers(1, 4),
    policy=st.sampled_from(["keep", "drop", "pad"]),
)
def test_shares_are_disjoint_and_every_row_is_accounted_for(kind, length, size, world, policy):
    options = {"seed": 0, "last_batch": policy}
    arguments = {"batch_size": size, "shuffle": kind == "map"}
    if kind == "batch sampler":
        arguments = {"batch_sampler": Custom(length, size)}
    if kind == "rebatched":
        options |= {"mode": "async_rebatched", "num_workers": 2}
    dataset = Stream(length) if kind in ("stream", "rebatched") else range(length)
    loaders = ranks(world, dataset, options=options, **arguments)
    if policy == "drop" and length < size * world:
        for loader in loaders:
            with pytest.raises(ValueError, match="would be empty"):
                list(loader)
        return

    epochs = [list(loader) for loader in loaders]
    assert list(map(len, epochs)) == list(map(len, loaders))
    rows = [row for epoch in epochs for row in real_rows(epoch, policy)]
    assert len(rows) == len(set(rows)) == length - (length % (size * world) * (policy == "drop"))
    assert sum(each.stats.rows + each.stats.dropped_rows for each in loaders) == length
    if policy != "keep":
        assert len(set(map(len, epochs))) == 1
    if policy == "drop":
        assert {len(batch) for epoch in epochs for batch in epoch} == {size}
    if policy == "pad" and kind != "batch sampler":
        assert {len(batch) for epoch in epochs for batch, _ in epoch} == {size}


def test_unshuffled_shares_are_runs():
    loaders = ranks(3, range(100), 4, drop_last=True)
    assert [flat(each) for each in loaders] == [list(range(32 * r, 32 * r + 32)) for r in range(3)]
    assert [len(flat(each)) for each in ranks(3, range(100), 4)] == [34, 33, 33]


@pytest.mark.parametrize("world", [2, 3, 4, 5])
def test_shares_are_reshuffled_each_epoch(world):
    for loader in ranks(world, range(100), 16, True, drop_last=True, options={"seed": 0}):
        assert len({frozenset(flat(loader)) for _ in range(5)}) == 5


@pytest.mark.parametrize("dataset", [range(10), Stream(10)])
def test_unequal_shares_under_keep_warn_once_and_name_the_other_policies(dataset):
    for loader in ranks(4, dataset, 2):
        with pytest.warns(UserWarning, match="Use last_batch='drop' or 'pad'") as caught:
            list(loader), list(loader)
        assert len(caught) == 1


def test_shuffling_with_no_common_seed_is_an_error():
    with pytest.raises(shim.OptionsError, match="needs a seed"):
        list(ranks(2, range(10), 2, True)[0])
    loaders = [
        ranks(2, range(10), 2, True, generator=torch.Generator().manual_seed(1))[rank]
        for rank in (0, 1)
    ]
    assert sorted(flat(loaders[0]) + flat(loaders[1])) == list(range(10))


def test_a_distributed_sampler_is_not_sharded_again_and_advances_with_a_seed():
    sampler = data.DistributedSampler(range(12), 2, 1)
    loader = ranks(2, range(12), 3, sampler=sampler, options={"seed": 0})[1]
    first, second = flat(loader), flat(loader)
    assert (len(loader), len(first), second) == (2, 6, list(sampler))
    assert first != second


def test_a_stream_that_says_it_is_sharded_is_not_sharded_again():
    stream = Stream(6)
    stream.rank, stream.world_size = 1, 2
    loader = ranks(2, stream, 3)[1]
    assert (len(loader), lists(loader)) == (2, [[0, 1, 2], [3, 4, 5]])


def test_a_stream_that_shuffles_with_the_global_generators_is_still_dealt_exactly():
    class Shuffling(data.IterableDataset):
        def __iter__(self):
            yield from torch.randperm(10).tolist()
            yield from (10 + torch.randperm(10)).tolist()

    loaders = ranks(2, Shuffling(), 2)
    assert sorted(flat(loaders[0]) + flat(loaders[1])) == list(range(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"process_id": 2, "num_processes": 2}, "not one of 2"),
        ({"process_id": 1}, "Pass num_processes"),
        ({"num_processes": 2}, "Pass process_id"),
    ],
)
def test_a_rank_that_makes_no_sense_is_an_error(options, message):
    with pytest.raises(shim.OptionsError, match=message):
        len(make(range(4), options={"partition": True, **options}))


def test_a_sampler_with_no_length_cannot_be_partitioned():
    with pytest.raises(shim.OptionsError, match="needs a sampler with a length"):
        list(ranks(2, range(4), sampler=itertools.count())[0])


@settings(max_examples=80)
@given(
    worlds=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    steps=st.integers(0, 2),
    length=st.integers(60, 75),
    policy=st.sampled_from(["keep", "drop", "pad"]),
)
def test_with_another_world_size_the_rest_is_seen_exactly_once(worlds, steps, length, policy):
    seen, state, dropped = [], None, 0
    for leg, world in enumerate(worlds):
        options = {"seed": 0, "last_batch": policy, "partition": world > 1}
        loaders = ranks(world, range(length), 2, True, options=options)
        for loader in loaders:
            if state is not None:
                loader.load_state_dict(state)
            is_last = leg == len(worlds) - 1
            seen += real_rows(list(itertools.islice(loader, None if is_last else steps)), policy)
        state = loaders[0].state_dict()
        dropped = sum(loader.stats.dropped_rows for loader in loaders)
    assert len(seen) == len(set(seen)) == length - dropped
    assert dropped < 2 * worlds[-1] if policy == "drop" else dropped == 0


def test_a_distributed_samplers_epoch_cannot_pass_to_another_world_size():
    def build(world):
        return make(range(12), 2, sampler=data.DistributedSampler(range(12), world, 0))

    first = build(2)
    next(iter(first))
    for other in (build(3), make(range(12), 2)):
        with pytest.raises(ValueError, match=r"world_size=2, but this loader has world_size=[13]"):
            other.load_state_dict(first.state_dict())


class Replayed(data.IterableDataset):
    def __iter__(self):
        return iter(range(30))


def test_a_stream_that_every_worker_replays_gets_one_warning():
    loader = make(Replayed(), 5, num_workers=2)
    with pytest.warns(UserWarning, match="come 2 times.*get_worker_info") as caught:
        assert len(flat(loader)) == len(flat(loader)) == 60
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(flat(make(Stream(30), 5, num_workers=2))) == 30


def test_a_sampler_with_a_rough_length_and_default_rank_attributes_loses_no_row():
    class Rough(Custom):
        rank, world_size = 0, 1

        def __len__(self):
            return 4

    loaders = ranks(2, range(12), batch_sampler=Rough(12, 2), options={"seed": 0})
    assert sorted(flat(loaders[0]) + flat(loaders[1])) == list(range(12))


def test_a_rank_does_not_write_out_the_indices_of_an_unshuffled_epoch():
    options = {"partition": True, "process_id": 1, "num_processes": 64}
    tracemalloc.start()
    try:
        first = next(iter(make(range(10**8), 2, options=options)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (first.tolist(), peak < 10**7) == ([1_562_500, 1_562_501], True)
