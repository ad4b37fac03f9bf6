"""The CSX backend on the real Cerebras SDK. `make test-vendors` runs this.

cstorch allows one backend in a process, so each gets a script.
"""

import os
import sys

import pytest
from torch.utils.data import DataLoader

import shim
from tests.support import run_script

pytest.importorskip("cerebras.pytorch")
PRELUDE = """
        import cerebras.pytorch as cstorch, dill, shim, torch
        from torch.utils.data import DataLoader
        from tests.support import *

        def build(**fields):
            with shim.to_device_dataloader(backend="csx", seed=0, **fields):
                return DataLoader(torch.arange(44.0).view(22, 2), 4, True, num_workers=1)
"""


def run(folder, source):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # For torch-cirh-opt.
    return run_script(folder, PRELUDE + source, PATH=path).stdout


@pytest.mark.parametrize(("role", "count"), [(True, 2), (None, 2), (False, 3)])
def test_shapes_are_static_in_every_role(role, count):
    with shim.to_device_dataloader(backend="csx", for_training=role):
        batches = list(DataLoader(range(10), 4, True))
    assert [len(batch[0] if role is False else batch) for batch in batches] == [4] * count
    with pytest.raises(ValueError, match="cannot run"):
        shim.adopt(DataLoader(range(10), 4), backend="csx", last_batch="keep")


def test_the_converted_loader_restarts_on_cstorchs_cpu_backend(tmp_path):
    source = """
        cstorch.backend("CPU")
        loader = build()
        converted, seen = shim.to_cerebras_dataloader(loader), []
        assert type(converted) is cstorch.utils.data.DataLoader and converted.is_restartable
        executor = cstorch.utils.data.DataExecutor(converted, num_steps=12, checkpoint_steps=7)
        for batch in executor:
            seen.append(batch)
            if executor.iteration == 6:
                state = converted.state_dict()
        assert loader.stats.path.startswith("1 worker")

        resumed = shim.to_cerebras_dataloader(build())
        resumed.load_state_dict(state)
        assert_same(list(cstorch.utils.data.DataExecutor(resumed, num_steps=5)), seen[7:])
        input_fn = shim.to_cerebras_dataloader(build()).input_fn
        open("payload", "wb").write(dill.dumps(input_fn, recurse=True))
        print(flat(seen[:5]))
    """
    expected = run(tmp_path, source).splitlines()[-1]
    # A cluster's worker gets the input function by dill, in a process of its own.
    fresh = run(tmp_path, '\n        print(flat(dill.load(open("payload", "rb"))()))')
    assert fresh.splitlines()[-1] == expected


def test_a_padded_loader_passes_validate_only(tmp_path):
    source = """
        backend = shim.backend("csx", validate_only=True, artifact_dir="artifacts")
        assert shim.use_cs() and cstorch.use_cs() and not backend.is_e2e_execution
        assert not backend.retrace_every_iteration and backend.cluster_config is not None
        assert shim.current_torch_device().type == "lazy"
        assert backend.artifact_dir.name == "artifacts"
        with cstorch.backend().device:
            model = torch.nn.Linear(2, 2)
        model = cstorch.compile(model)

        @cstorch.trace
        def step(rows, mask):
            assert backend.is_tracing
            return (model(rows).sum(1) * mask).sum()

        converted = shim.to_cerebras_dataloader(build(for_training=False))
        assert len(list(converted)) == 6  # cstorch raises here if a shape changes.
        for batch in cstorch.utils.data.DataExecutor(converted):
            cstorch.step_closure(print)(step(*batch))
        print("validated", any(backend.artifact_dir.rglob("*.mlir")))
    """
    assert "validated True" in run(tmp_path, source)


def inis(path):
    from cerebras.appliance.utils.debug_args import get_debug_args

    ini = get_debug_args(str(path)).ini
    return {**ini.bools, **ini.ints}


def test_defaults_go_into_a_new_file_under_model_dir(tmp_path):
    params = {"runconfig": {"model_dir": str(tmp_path / "new")}}
    shim.update_runconfig_debug_args_path(params, shim.get_default_inis())
    assert params["runconfig"]["debug_args_path"] == str(tmp_path / "new/.debug_args.proto")
    assert inis(params["runconfig"]["debug_args_path"]) == shim.get_default_inis()
    assert os.listdir(tmp_path / "new") == [".debug_args.proto"]


@pytest.mark.parametrize("key", ["model_dir", "debug_args_path"])
def test_existing_values_win(tmp_path, key):
    path = tmp_path / ".debug_args.proto"
    for defaults in ({"a": False, "b": 0}, {"a": True, "b": True, "c": 3}):
        runconfig = {key: str(tmp_path if key == "model_dir" else path)}
        shim.update_runconfig_debug_args_path({"runconfig": runconfig}, defaults)
    assert inis(path) == {"a": False, "b": 0, "c": 3}


def test_a_file_that_cannot_be_read_is_left_as_it_is(tmp_path):
    path = tmp_path / "args"
    path.write_text("not protobuf")
    with pytest.raises(ValueError, match="not a debug arguments file"):
        shim.update_runconfig_debug_args_path({"runconfig": {"debug_args_path": path}}, {"a": 1})
    assert path.read_text() == "not protobuf"
