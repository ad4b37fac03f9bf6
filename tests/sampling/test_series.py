"""Which loader of a scope is which."""

import copy
import pickle

import pytest
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.loader.test_drop_in import EagerSampler
from tests.loader.test_state import take
from tests.sampling.test_epochs import reference
from tests.support import Noisy, Stream, flat, make, through_a_file

BUILDERS = {
    "shuffled": lambda dataset: DataLoader(dataset, 4, True),
    "sequential": lambda dataset: DataLoader(dataset, 4),
    "own sampler": lambda dataset: DataLoader(dataset, 4, sampler=EagerSampler(8)),
    "stream": lambda dataset: DataLoader(Stream(8, dataset.__getitem__), 4),
}
shuffled = BUILDERS["shuffled"]


def draws_of(rows):
    return {draw for row in rows for draw in row[1:]}


@pytest.mark.parametrize("name", BUILDERS)
def test_loaders_of_one_scope_share_no_draw_even_over_one_dataset(name):
    dataset = Noisy(8)
    with shim.to_device_dataloader(seed=0):
        loaders = [BUILDERS[name](dataset) for _ in range(3)]
    epochs = [flat(loader) for loader in reversed(loaders) for _ in range(2)]
    assert len(set.union(*map(draws_of, epochs))) == 6 * 8 * 3
    if name in ("shuffled", "own sampler"):
        assert len({tuple(row[0] for row in epoch) for epoch in epochs}) == 6


def test_the_first_shuffled_loader_keeps_its_batches_whatever_comes_before_or_after():
    with shim.to_device_dataloader(seed=0):
        others = [BUILDERS[name](Noisy(8)) for name in ("sequential", "stream", "own sampler")]
        shim.DeviceDataLoader(Noisy(8), shuffle=True, options=shim.Options(seed=1))
        first, second = shuffled(Noisy(8)), shuffled(Noisy(8))
    for loader in (*others, second):
        list(loader)
    assert [flat(first), flat(first)] == reference(2)


def test_a_seed_that_is_given_to_one_loader_is_its_own():
    with shim.to_device_dataloader(seed=5):
        shuffled(Noisy(8))
        adopted = shim.adopt(shuffled(Noisy(8)), seed=0)
        direct = shim.DeviceDataLoader(Noisy(8), 4, True, options=shim.Options(seed=0))
    assert [flat(adopted)] == [flat(direct)] == reference(1)
    assert [flat(type(adopted)(Noisy(8), 4, True))] == reference(1)


def test_loaders_from_one_line_count_their_own_epochs():
    with shim.to_device_dataloader(seed=0):
        training, validation = [shuffled(Noisy(8)) for _ in range(2)]
    list(training), list(training)
    assert validation.state_dict()["epoch"] == 0


def copied(loader):
    return type(loader)(loader.dataset, batch_sampler=loader.batch_sampler)


@pytest.mark.parametrize("keeps_datasets", [True, False])
def test_loaders_that_are_built_anew_for_each_epoch_give_what_lasting_ones_do(keeps_datasets):
    datasets = [Noisy(8), Noisy(8)]

    def pair():
        return [shuffled(each if keeps_datasets else Noisy(8)) for each in datasets]

    with shim.to_device_dataloader(seed=0):
        lasting = pair()
    with shim.to_device_dataloader(seed=0):
        for _ in range(3):
            assert list(map(flat, pair())) == list(map(flat, lasting))


@pytest.mark.parametrize(
    "clone", [copied, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_of_the_second_loader_is_still_the_second(clone):
    with shim.to_device_dataloader(seed=0):
        shuffled(Noisy(8))
        second = shuffled(Noisy(8))
    assert flat(clone(second)) == flat(second) != reference(1)[0]


def test_a_loader_that_is_only_looped_over_through_its_copy_is_replaced_by_the_next():
    build = shim.to_device_dataloader(seed=0)(lambda: shuffled(Noisy(8)))
    for epoch, expected in enumerate(reference(3)):
        loader = copied(build())
        loader.set_epoch(epoch)
        assert flat(loader) == expected


def test_a_state_says_which_loader_it_was():
    with shim.to_device_dataloader(seed=0):
        shuffled(Noisy(8))
        second = shuffled(Noisy(8))
    batches = iter(second)
    take(batches, 1)
    with shim.to_device_dataloader(seed=0):
        resumed = shuffled(Noisy(8))
        resumed.load_state_dict(through_a_file(second.state_dict()))
        assert flat(resumed) == flat(batches)
        assert flat(shuffled(Noisy(8))) == flat(second)


def test_one_scope_may_play_several_ranks():
    rows = []
    with shim.to_device_dataloader(seed=0):
        for rank in range(2):
            with shim.to_device_dataloader(partition=True, process_id=rank, num_processes=2):
                rows += flat(shuffled(range(16)))
    assert sorted(rows) == list(range(16))


def test_a_loader_that_one_rank_alone_builds_does_not_change_that_ranks_share():
    accelerate = pytest.importorskip("accelerate.data_loader")
    rows = []
    for rank in range(2):
        with shim.to_device_dataloader(seed=0):
            if rank == 0:
                shuffled(range(4))
            share = {"num_processes": 2, "process_index": rank}
            pair = [accelerate.prepare_data_loader(shuffled(range(16)), **share) for _ in range(2)]
        first, second = map(flat, pair)
        assert first != second
        rows += first
    assert sorted(rows) == list(range(16))


def test_the_epoch_that_a_sampler_is_given_is_a_plain_int_and_still_ours_in_a_pickle():
    sampler = data.DistributedSampler(range(8), 1, 0)
    loader = make(range(8), 2, sampler=sampler, options={"seed": 0})
    list(loader), list(loader)
    assert through_a_file({"epoch": sampler.epoch}) == {"epoch": 1}
    assert b"_Ours" not in pickle.dumps(loader)
    twin, set_again = (pickle.loads(pickle.dumps(loader)) for _ in range(2))
    assert flat(twin) == flat(loader)
    set_again.sampler.set_epoch(1)
    list(set_again)
    assert (twin.sampler.epoch, set_again.sampler.epoch) == (2, 1)


def test_a_loader_that_is_looped_over_again_has_not_been_replaced():
    with shim.to_device_dataloader(seed=0):
        loaders = []
        for _ in range(3):
            loaders.append(shuffled(Noisy(8)))
            next(iter(loaders[-1]))
    epochs = [flat(loader) for _ in range(3) for loader in loaders]
    assert len(set.union(*map(draws_of, epochs))) == 9 * 8 * 3
    assert epochs[::3] == reference(4)[1:]


def test_an_unshuffled_pass_over_the_training_set_takes_none_of_its_epochs():
    dataset = Noisy(8)
    with shim.to_device_dataloader(seed=0):
        for expected in reference(3):
            assert flat(shuffled(dataset)) == expected
            list(BUILDERS["sequential"](dataset))
