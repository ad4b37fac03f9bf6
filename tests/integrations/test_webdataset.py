import itertools
import json
import random

import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset

import shim
from tests.support import ROOT, flat, make

wds = pytest.importorskip("webdataset")
SEED = {"seed": 0}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    paths = [f"{folder}/{number}.tar" for number in range(6)]
    for number, path in enumerate(paths):
        with wds.TarWriter(path) as tar:
            for row in range(10):
                tar.write({"__key__": f"{number}_{row}", "cls": number * 10 + row})
    return paths


def label(sample):
    return int(sample["cls"])


def pipeline(*stages):
    return lambda shards: wds.DataPipeline(
        wds.SimpleShardList(shards),
        *stages,
        wds.split_by_worker,
        wds.tarfile_to_samples(),
        wds.map(label),
    )


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


PIPELINES = {
    "shuffle": lambda shards: wds.WebDataset(shards, shardshuffle=6).shuffle(20).map(label),
    "detshuffle": lambda shards: wds.WebDataset(shards, shardshuffle=6, detshuffle=True).map(label),
    "before the split": pipeline(wds.shuffle(6)),
    "with its own seed": pipeline(wds.shuffle(6, seed=3)),
    "chained": lambda shards: ChainDataset([PIPELINES["detshuffle"](shards)]),
    "wrapped, with the remedy": lambda shards: Wrapper(
        wds.WebDataset(shards, shardshuffle=False).shuffle(20, rng=random.Random()).map(label)
    ),
    "resampled": lambda shards: (
        wds.WebDataset(shards, resampled=True, shardshuffle=False).map(label).with_epoch(30)
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_seed_fixes_each_epochs_order_and_a_resume_loses_no_row(shards, name, workers):
    def new():
        return make(PIPELINES[name](shards), 5, num_workers=workers, options=SEED)

    first, second, third = new(), new(), new()
    epochs = [flat(first), flat(first)]
    assert epochs[0] != epochs[1]
    assert name == "resampled" or sorted(epochs[1]) == list(range(60))
    assert flat(second) == epochs[0]
    seen = flat(itertools.islice(iter(second), 3))
    third.load_state_dict(second.state_dict())
    assert seen + flat(third) == epochs[1]


@pytest.mark.parametrize("name", ["shuffle", "detshuffle", "with its own seed"])
def test_a_shuffle_that_cannot_be_reached_gets_one_warning(shards, name):
    loader = make(Wrapper(PIPELINES[name](shards)), 5, options=SEED)
    with pytest.warns(match=r"Use its shuffle\(rng=") as caught:
        list(loader), list(loader)
    assert len([each for each in caught if "webdataset" in str(each.message)]) == 1


def test_a_shuffle_after_a_webloader_warns_unless_it_has_a_generator(shards, recwarn):
    def epochs(**arguments):
        with shim.to_device_dataloader(seed=0):
            loader = wds.WebLoader(PIPELINES["shuffle"](shards), batch_size=None)
        loader = loader.shuffle(20, **arguments)
        return list(loader), list(loader)

    assert epochs(rng=random.Random(0)) == epochs(rng=random.Random(0))
    assert not [each for each in recwarn if "after this loader" in str(each.message)]
    epochs()
    assert len([each for each in recwarn if "after this loader" in str(each.message)]) == 1


def test_the_rows_of_a_stream_that_batches_itself_are_counted(shards):
    rows = wds.WebDataset(shards, shardshuffle=False).map(lambda s: (torch.zeros(3), label(s)))
    for dataset in (rows, rows.batched(8)):
        list(loader := make(dataset, None))
        assert loader.stats.rows == 60


def test_the_passes_of_a_repeated_pipeline_differ_between_epochs(shards):
    loader = make(PIPELINES["detshuffle"](shards).repeat(2), 60, options=SEED)
    assert len({tuple(batch.tolist()) for _ in range(2) for batch in loader}) == 4


def test_a_seed_gives_the_same_order_under_spawn_as_under_fork(shards):
    def order(method):
        dataset = wds.WebDataset(shards, shardshuffle=6)
        loader = make(dataset, None, num_workers=2, multiprocessing_context=method, options=SEED)
        return [sample["__key__"] for sample in loader]

    spawned = order("spawn")
    assert len(set(spawned)) == 60
    assert spawned == order("fork")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_of_format_1_finishes_its_epoch_in_the_pipelines_own_order(shards, workers):
    def new():
        dataset = pipeline()(shards).compose(wds.detshuffle(20, 20, seed=1))
        return make(dataset, 5, num_workers=workers, persistent_workers=workers > 0, options=SEED)

    # Release 0.1.0 saved this, after set_epoch(1) and four batches.
    state = json.loads((ROOT / "tests/fixtures/webdataset-format-1.json").read_text())
    first, second, seeded = new(), new(), new()
    first.load_state_dict(state["state"])
    batches = iter(first)
    rows = state["delivered"] + next(batches).tolist()
    second.load_state_dict(first.state_dict())
    assert rows + flat(batches) == rows + flat(second) == list(new().dataset)
    seeded.set_epoch(2)
    assert flat(first) == flat(seeded)
