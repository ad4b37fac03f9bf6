import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

import shim
from shim import Options


def test_strings_are_case_insensitive_and_become_enums():
    options = Options(last_batch="PAD", mode="Async_Rebatched", backend="CPU", device="CPU")
    assert options.last_batch is shim.LastBatch.PAD
    assert options.mode is shim.DataLoaderMode.ASYNC_REBATCHED
    assert (options.backend, options.device) == ("cpu", torch.device("cpu"))
    assert options == Options(
        last_batch=shim.LastBatch("Pad"), mode="async_rebatched", backend="cpu", device="cpu"
    )


def test_drop_last_is_another_spelling_of_last_batch():
    assert Options(drop_last=True).last_batch == "drop"
    assert Options(last_batch="pad").replace(drop_last=False).last_batch == "keep"


def test_options_are_frozen_and_replace_gives_a_copy():
    options = Options(seed=np.int64(1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.seed = 2
    changed = options.replace(prefetch=4)
    assert (options.prefetch, changed.prefetch, changed.seed) == (2, 4, 1)
    assert dataclasses.replace(options, seed=3) == Options(seed=3)
    assert repr(Options(seed=1, last_batch="pad")) == "Options(seed=1, last_batch='pad')"


def test_dataclasses_replace_gives_only_the_fields_that_were_given():
    changed = dataclasses.replace(Options(prefetch=2), drop_last=True, mask_key="valid_rows")
    assert repr(changed) == "Options(prefetch=2, mask_key='valid_rows', last_batch='drop')"
    assert Options(**dataclasses.asdict(changed)) == changed
    with shim.to_device_dataloader(seed=0), shim.to_device_dataloader(changed):
        assert torch.utils.data.DataLoader(range(3)).options.seed == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_remembers_which_fields_were_given(clone):
    loader = shim.DeviceDataLoader(range(4), options=Options(seed=7, prefetch=5))
    shim.adopt(loader, clone(Options(prefetch=2)))
    assert (loader.options.seed, loader.options.prefetch) == (7, 2)


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"last_batch": "padd"}, ValueError, "'padd' is not a policy. Use 'keep', 'drop' or 'pad'"),
        ({"sead": 1}, TypeError, "'sead' is not an option. Did you mean 'seed'"),
        ({"zzz": 1}, TypeError, "Use any of backend, device"),
        ({"mode": "fast"}, ValueError, "'sync', 'async' or 'async_rebatched'"),
        ({"mode": None}, ValueError, "mode=None"),
        ({"seed": 1.5}, TypeError, "seed=1.5 is a float. Use an int"),
        ({"seed": True}, TypeError, "is a bool"),
        ({"num_workers": -1}, ValueError, "Use 0 or more"),
        ({"num_workers": "many"}, ValueError, "Use an int, or 'auto'"),
        ({"device_iterations": 0}, ValueError, "Use 1 or more"),
        ({"max_buffer_bytes": "1G"}, TypeError, "max_buffer_bytes='1G'"),
        ({"backend": "abacus"}, ValueError, "backend='abacus' is not a backend"),
        ({"device": "cdua"}, ValueError, "is not a device"),
        ({"device_transform": 3}, TypeError, "cannot be called"),
        ({"strict": "yes"}, TypeError, "Use True or False"),
        ({"threads": 0}, ValueError, "threads=0 is too small. Use 1 or more"),
        ({"cache": -1}, ValueError, "cache=-1 is too few bytes .* Use True"),
        ({"cache": 1}, ValueError, "Use True"),
        ({"cache": "8GB"}, TypeError, "a number of bytes as an int"),
        ({"persistent_workers": 1}, TypeError, "Use True or False"),
        ({"mask_key": 3}, TypeError, "is not a string"),
        ({"drop_last": True, "last_batch": "pad"}, ValueError, "contradicts"),
    ],
)
def test_a_bad_option_raises_at_once_and_says_how_to_fix_it(fields, kind, message):
    for build in (Options, Options().replace, shim.to_device_dataloader):
        with pytest.raises(kind, match=message) as caught:
            build(**fields)
        assert isinstance(caught.value, shim.OptionsError)
        assert isinstance(caught.value, shim.ShimError)


def test_options_must_be_an_options_object():
    with pytest.raises(TypeError, match=r"is a dict, not a shim\.Options"):
        shim.to_device_dataloader({"seed": 0})
    with pytest.raises(TypeError, match="Pass an instance"):
        shim.to_device_dataloader(Options)
    with pytest.raises(TypeError, match="for_training='yes'"):
        shim.to_device_dataloader(for_training="yes")
