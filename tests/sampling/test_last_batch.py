"""The last-batch policies, combined sizes and modes."""

import random
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.support import Calls, Pair, Stream, assert_same, flat, lists, make, rng_state


def runs(length, size):
    return [list(range(start, min(start + size, length))) for start in range(0, length, size)]


class Custom:
    """A caller's batch sampler that counts its passes, draws, and refills one list."""

    def __init__(self, length, size):
        self.batches, self.batch_size, self.passes = runs(length, size), size, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.passes += 1
        random.random()
        reused = []
        for batch in self.batches:
            reused[:] = batch
            yield reused


SOURCES = {
    "map": lambda n, size: {"dataset": range(n), "batch_size": size},
    "map, drop_last": lambda n, size: {"dataset": range(n), "batch_size": size, "drop_last": True},
    "stream": lambda n, size: {"dataset": Stream(n), "batch_size": size},
    "torch's batch sampler": lambda n, size: {
        "dataset": range(n),
        "batch_sampler": data.BatchSampler(range(n), size, False),
    },
    "custom": lambda n, size: {"dataset": range(n), "batch_sampler": Custom(n, size)},
}


@settings(max_examples=200)
@given(
    source=st.sampled_from(list(SOURCES)),
    length=st.integers(0, 40),
    size=st.integers(1, 5),
    factor=st.integers(1, 3),
    policy=st.sampled_from(["keep", "drop", "pad"]),
    workers=st.sampled_from([0, 0, 0, 2]),
)
def test_each_policy_gives_the_right_batches_length_and_counts(
    source, length, size, factor, policy, workers
):
    options = {"last_batch": policy, "device_iterations": factor}
    if workers:
        options |= {"num_workers": workers, "mode": "async_rebatched"}
    loader = make(options=options, **SOURCES[source](length, size))
    full = size * factor
    tail = length % full
    expected = runs(length - tail * (policy == "drop"), full)
    assert (len(loader), loader.combined_batch_size) == (len(expected), full)
    if policy == "drop" and 0 < length < full:
        with pytest.raises(ValueError, match=f"its {length} rows do not fill a batch of {full}"):
            list(loader)
        return

    batches = list(loader)
    if policy == "pad":
        assert all(len(rows) == len(mask) == full for rows, mask in batches)
        assert all(set(rows[~mask].tolist()) <= set(rows[mask].tolist()) for rows, mask in batches)
        batches = [rows[mask] for rows, mask in batches]
    if source == "stream" and workers:
        assert list(map(len, batches)) == list(map(len, expected))
        assert len(set(flat(batches))) == sum(map(len, expected))
    else:
        assert lists(batches) == expected
    stats = loader.stats
    assert stats.rows + stats.dropped_rows == length
    assert stats.padded_rows == (-length % full if policy == "pad" else 0)


def test_the_three_factors_multiply_and_batch_size_stays_the_callers():
    options = {"device_iterations": 2, "replication_factor": 3, "gradient_accumulation": 1}
    loader = make(Calls(500, lambda i: {"i": i}), 1, drop_last=True, options=options)
    assert [len(batch["i"]) for batch in loader] == [6] * 83
    assert shim.adopt(loader, gradient_accumulation=5).combined_batch_size == 30
    assert loader.batch_size == 1


@pytest.mark.parametrize(
    ("mode", "size", "policy", "sizes"),
    [
        ("sync", 4, "drop", {4: 20}),
        ("async", 4, "drop", {4: 20}),
        ("async_rebatched", 4, "drop", {4: 25}),
        ("sync", 6, "keep", {6: 13, 3: 6, 5: 1}),
        ("async_rebatched", 6, "keep", {6: 16, 5: 1}),
    ],
)
def test_101_rows_over_7_workers(mode, size, policy, sizes):
    options = {"mode": mode, "last_batch": policy}
    stream = make(Stream(101), size, num_workers=7, options=options)
    assert Counter(map(len, stream)) == sizes
    assert stream.stats.rows + stream.stats.dropped_rows == 101
    indexed = make(range(101), size, num_workers=7, options=options)
    assert len(list(indexed)) == len(indexed) == len(stream) == {4: 25, 6: 17}[size]


@pytest.mark.parametrize("worker_size", [1, 3, 4, 9])
@pytest.mark.parametrize("dataset", [range(101), Stream(101)])
def test_any_rebatched_worker_size_gives_every_row_once(dataset, worker_size):
    options = {"mode": "async_rebatched", "rebatched_worker_size": worker_size}
    batches = list(make(dataset, 4, num_workers=3, options=options))
    assert list(map(len, batches)) == [4] * 25 + [1]
    assert sorted(flat(batches)) == list(range(101))


def test_rebatching_collates_joined_rows_together():
    loader = make(
        Stream(6, lambda i: torch.ones(i + 1)),
        6,
        num_workers=3,
        collate_fn=lambda rows: pad_sequence(rows, batch_first=True),
        options={"mode": "async_rebatched"},
    )
    assert [batch.sum(1).tolist() for batch in loader] == [[1, 2, 3, 4, 5, 6]]


def test_async_means_at_least_one_worker_and_restarts_from_the_beginning():
    dataset = Calls(10, lambda i: (i, data.get_worker_info().num_workers))
    loader = make(dataset, None, options={"mode": "async"})
    next(iter(loader))
    assert list(loader) == [[i, 1] for i in range(10)]


def test_an_unbatched_stream_without_a_length():
    class Unsized(data.IterableDataset):
        def __iter__(self):
            return iter([0, None, 2])

    with shim.to_device_dataloader(for_training=True, mode="async_rebatched"):
        loader = DataLoader(Unsized(), batch_size=None)
    assert (list(loader), loader.combined_batch_size) == ([0, None, 2], None)
    with pytest.raises(TypeError):
        len(loader)


@pytest.mark.parametrize(("policy", "sizes"), [("drop", [12] * 8), ("keep", [12] * 8 + [4])])
def test_a_plain_list_of_batches_is_combined(policy, sizes):
    options = {"device_iterations": 4, "last_batch": policy}
    loader = make(range(100), batch_sampler=runs(100, 3), options=options)
    assert (list(map(len, loader)), len(loader)) == (sizes, len(sizes))


def test_batches_of_varying_size_have_no_short_one():
    batches = [[0, 1, 2], [3, 4], [5]]
    assert lists(make(range(6), batch_sampler=batches, options={"last_batch": "drop"})) == batches


def test_measuring_a_callers_batch_sampler_leaves_it_and_the_generators_alone():
    sampler, before = Custom(10, 2), rng_state()
    options = {"last_batch": "drop", "device_iterations": 2}
    assert len(make(range(10), batch_sampler=sampler, options=options)) == 2
    assert (sampler.passes, rng_state()) == (0, before)


@pytest.mark.parametrize(
    ("collate", "expected"),
    [
        (lambda rows: {"x": rows}, lambda rows, mask: {"x": rows, "valid_rows": mask}),
        (lambda rows: [rows], lambda rows, mask: [rows, mask]),
        (lambda rows: (rows,), lambda rows, mask: (rows, mask)),
        (lambda rows: Pair(rows, 0), lambda rows, mask: [Pair(rows, 0), mask]),
    ],
)
def test_where_the_mask_goes(collate, expected):
    got = list(make(range(5), 3, collate_fn=collate, options={"last_batch": "pad"}))
    masks = torch.tensor([[True, True, True], [True, True, False]])
    assert_same(got, [expected([0, 1, 2], masks[0]), expected([3, 4, 3], masks[1])])


def test_the_mask_can_be_renamed_or_left_out_and_never_replaces_data():
    def loader(**options):
        return make([{"valid_rows": 1}], 2, options={"last_batch": "pad", **options})

    assert list(next(iter(loader(mask_key="real")))) == ["valid_rows", "real"]
    assert list(next(iter(loader(mask_key=None)))) == ["valid_rows"]
    with pytest.raises(ValueError, match="Choose another mask_key"):
        list(loader())


@pytest.mark.parametrize("kind", [Calls, Stream])
def test_padding_suits_a_collate_fn_that_edits_its_samples(kind):
    loader = make(
        kind(1, lambda i: {"label": 7}),
        3,
        collate_fn=lambda rows: [row.pop("label") for row in rows],
        options={"last_batch": "pad", "mask_key": None},
    )
    assert list(loader) == [[7, 7, 7]]


def test_for_training_overrides_the_callers_drop_last_but_not_a_policy():
    def sizes(drop_last, **fields):
        with shim.to_device_dataloader(**fields):
            loader = DataLoader(range(5), 2, True, drop_last=drop_last)
        return list(map(len, loader)), loader.drop_last

    assert sizes(False, for_training=True) == ([2, 2], True)
    assert sizes(False, for_training=True, last_batch="keep") == ([2, 2, 1], False)
    assert sizes(False, for_training=False) == ([2, 2, 1], False)
    assert sizes(True, for_training=False) == ([2, 2], True)


@pytest.mark.parametrize(
    ("arguments", "count"), [({}, 1), ({"shuffle": True}, 0), ({"drop_last": True}, 0)]
)
def test_a_forced_drop_on_an_unshuffled_loader_warns_once(arguments, count):
    with shim.to_device_dataloader(for_training=True):
        loader = DataLoader(range(10), 4, **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            iterator = iter(loader)
            for _ in range(len(loader)):
                next(iterator)
    assert len(caught) == count
    assert all("drops 2 rows" in str(each.message) for each in caught)


def test_only_a_forced_drop_makes_an_empty_epoch_an_error():
    assert list(make(range(3), 4, drop_last=True)) == []
    with shim.to_device_dataloader(for_training=True):
        loader = DataLoader(range(3), 4)
    with pytest.raises(shim.ShimError, match="Use a smaller batch, or last_batch='keep' or 'pad'"):
        list(loader)


@pytest.mark.parametrize("place", range(4))
def test_a_short_batch_is_found_wherever_a_sampler_puts_it(place):
    batches = runs(9, 3)
    batches.insert(place, [9])
    dropping = make(range(10), batch_sampler=batches, options={"last_batch": "drop"})
    assert (lists(dropping), len(dropping)) == (runs(9, 3), 3)
    padding = make(range(10), batch_sampler=batches, options={"last_batch": "pad"})
    assert [len(rows) for rows, _ in padding] == [3] * 4


def test_the_mask_follows_a_collate_fn_that_sorts():
    def collate(rows):
        rows.sort(reverse=True)
        return torch.tensor(rows)

    loader = make(range(10), 4, collate_fn=collate, options={"last_batch": "pad"})
    assert sorted(flat(rows[mask] for rows, mask in loader)) == list(range(10))


@pytest.mark.parametrize(("length", "ranks"), [(10, 4), (9, 2), (8, 4), (2, 5)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_masks_mark_the_rows_that_a_distributed_sampler_repeats(length, ranks, wrapped):
    cls = torch.utils.data.DistributedSampler
    if wrapped:
        cls = pytest.importorskip(
            "lightning.fabric.utilities.distributed"
        ).DistributedSamplerWrapper
    real = []
    for rank in range(ranks):
        sampler = cls(range(length), ranks, rank)
        loader = make(range(length), 2, sampler=sampler, options={"last_batch": "pad"})
        real += [row for rows, mask in loader for row in rows[mask].tolist()]
    assert sorted(real) == list(range(length))
