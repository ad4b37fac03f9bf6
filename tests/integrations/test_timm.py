import itertools

import pytest
from torch.utils.data import DistributedSampler

import shim
from tests.support import is_before, lists

loaders = pytest.importorskip("timm.data.loader")


@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_multi_epochs_loader_resumes_within_its_epoch(is_distributed, steps):
    if is_distributed and is_before("timm", 1, 0, 16):
        pytest.skip("Which pass the script's set_epoch reaches depends on the prefetching.")

    def new():
        order = (
            {"sampler": DistributedSampler(range(10), 1, 0)}
            if is_distributed
            else {"shuffle": True}
        )
        with shim.to_device_dataloader(seed=0):
            return loaders.MultiEpochsDataLoader(range(10), 2, num_workers=1, **order)

    def epoch(loader, number, stop=None):
        if is_distributed:
            loader.sampler.set_epoch(number)
        return lists(itertools.islice(loader, stop))

    whole, cut, resumed = new(), new(), new()
    expected = [epoch(whole, number) for number in range(3)]
    assert [epoch(cut, 0), epoch(cut, 1, steps)] == [expected[0], expected[1][:steps]]
    resumed.load_state_dict(cut.state_dict())
    if steps < 5:
        assert epoch(resumed, 1) == expected[1][steps:]
    assert epoch(resumed, 2) == expected[2]
    assert type(resumed).__name__ == "MultiEpochsDataLoader"
