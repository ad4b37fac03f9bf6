import pytest
from torch.utils import data
from torch.utils.data import DataLoader

import shim
from tests.support import Noisy, flat, make


def reference(count):
    loader = make(Noisy(8), 4, True, options={"seed": 0})
    return [flat(loader) for _ in range(count)]


def test_set_epoch_chooses_the_next_epoch_and_counting_goes_on_from_it():
    loader = make(Noisy(8), 4, True, options={"seed": 0})
    loader.set_epoch(2)
    epochs = [flat(loader), flat(loader)]
    loader.set_epoch(0)
    assert [*epochs, flat(loader)] == [reference(4)[i] for i in (2, 3, 0)]
    with pytest.raises(ValueError, match="epoch=-1"):
        loader.set_epoch(-1)


class KnowsEpoch(data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_set_epoch_reaches_the_sampler_and_every_copy_of_the_dataset(seed, workers):
    dataset = data.Subset(data.ConcatDataset([KnowsEpoch()]), range(4))
    sampler = data.DistributedSampler(dataset, 1, 0)
    loader = make(dataset, sampler=sampler, options={"seed": seed}, **workers)
    assert flat(loader) == [0] * 4
    loader.set_epoch(5)
    assert (sampler.epoch, flat(loader)) == (5, [5] * 4)
    # Without a seed, torch's behaviour stands: only the caller moves the sampler.
    assert flat(loader) == [5 if seed is None else 6] * 4


def test_set_epoch_on_the_sampler_sets_the_loaders_epoch_too():
    def build():
        sampler = data.DistributedSampler(range(8), 1, 0)
        return sampler, make(Noisy(8), 4, sampler=sampler, options={"seed": 0})

    _, untouched = build()
    expected = [flat(untouched) for _ in range(4)]
    assert len({tuple(row[0] for row in epoch) for epoch in expected}) == 4
    sampler, loader = build()
    next(iter(loader))  # One rank peeks, and must not fall out of step with the others.
    for epoch in (0, 3, 3, 1):
        sampler.set_epoch(epoch)
        assert flat(loader) == expected[epoch]


def test_a_new_loader_for_each_epoch_gets_a_new_epoch_whatever_else_is_built():
    def build(shuffle):
        return DataLoader(Noisy(8), 4, shuffle)

    epochs = []
    with shim.to_device_dataloader(seed=0):
        for _ in range(3):
            with shim.to_device_dataloader(prefetch=1):
                epochs.append(flat(build(True)))
            flat(build(False))
    assert epochs == reference(3)


def test_a_loader_over_the_same_dataset_goes_on_from_any_line():
    dataset = Noisy(8)
    with shim.to_device_dataloader(seed=0):
        first = flat(DataLoader(dataset, 4, True))
        second = flat(DataLoader(dataset, 4, True))
    assert [first, second] == reference(2)


def test_a_decorated_method_counts_epochs_for_each_instance():
    class Trainer:
        @shim.to_device_dataloader(seed=0)
        def loader(self):
            return DataLoader(Noisy(8), 4, True)

    for trainer in (Trainer(), Trainer()):
        assert [flat(trainer.loader()) for _ in range(3)] == reference(3)


def test_a_decorated_function_counts_its_epochs():
    @shim.to_device_dataloader(seed=0)
    def one_epoch():
        return flat(DataLoader(Noisy(8), 4, True))

    assert [one_epoch(), one_epoch()] == reference(2)


def test_one_ranks_look_at_the_data_does_not_override_set_epoch_0():
    dataset = Noisy(8)
    with shim.to_device_dataloader(seed=0):
        for _ in range(2):
            sampler = data.DistributedSampler(dataset, 2, 0)
            loader = DataLoader(dataset, sampler=sampler)
            sampler.set_epoch(0)
            list(loader)
            assert sampler.epoch == 0


def test_validation_in_mid_epoch_does_not_change_the_training_datasets_epoch():
    dataset, seen = KnowsEpoch(), []
    training, validation = (make(dataset, options={"seed": 0}) for _ in range(2))
    for _ in range(2):
        for batch in training:
            seen += batch.tolist()
            list(validation)
    assert seen == [0] * 4 + [1] * 4


def test_an_epoch_that_is_passed_on_from_another_dataset_is_the_callers():
    train, val = KnowsEpoch(), KnowsEpoch()
    training = make(train, options={"seed": 0})
    validation = make(val, options={"seed": 0})
    seen = []
    for epoch in range(6):
        list(training)
        if epoch % 2:
            val.set_epoch(train.epoch)
            seen.append(next(iter(validation)).item())
    assert seen == [1, 3, 5]


class PassesEpochOn(data.Subset):
    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)


def test_an_epoch_that_a_wrapper_passes_on_is_not_the_callers():
    dataset = KnowsEpoch()
    training = make(PassesEpochOn(dataset, [0]), options={"seed": 0})
    for _ in range(3):
        list(training)
    assert dataset.epoch == 2
    assert next(iter(make(dataset, options={"seed": 0}))).item() == 0
