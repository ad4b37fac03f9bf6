"""`python -m shim run`, compared with plain `python`."""

import json
import textwrap

import pytest

from tests.support import run_python, torchrun

TRAIN = """
    import atexit, os, pickle, sys, threading
    from torch.utils.data import DataLoader; import torch

    class Rows:
        def __len__(self): return 10
        def __getitem__(self, index): return torch.rand(())

    def show(**arguments):
        print([len(batch) for batch in DataLoader(Rows(), 4, **arguments)], flush=True)

    if __name__ == "__main__":
        print(sys.argv, __file__, sys.path[0], __spec__ and __spec__.name, __package__)
        show(num_workers=1, multiprocessing_context="spawn")
        threading.Thread(target=show).start()
        atexit.register(lambda: print(len(pickle.loads(pickle.dumps(Rows())))))
        os.chdir("/")
        sys.exit(3)
"""


def python(folder, *arguments, **keywords):
    return run_python(folder, *arguments, CUDA_VISIBLE_DEVICES="", **keywords)


def run(folder, *arguments, **environment):
    return python(folder, "-m", "shim", "run", *arguments, **environment)


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))


@pytest.mark.parametrize("target", [["tools/train.py"], ["-m", "tools.train"]])
def test_a_program_runs_as_under_python_but_with_its_loaders_taken_over(tmp_path, target):
    write(tmp_path / "tools/train.py", TRAIN)
    write(tmp_path / "options.toml", "last_batch = 'drop'\nseed = 1")
    own = ["--seed", "5", "-h", "--", "-m", "x"]
    flags = ["--options", "options.toml", "--last-batch", "KEEP", "--report", "report.json"]
    plain = python(tmp_path, *target, *own, is_cold=True)
    done = run(tmp_path, *flags, *target, *own, is_cold=True)
    assert (done.returncode, done.stdout) == (3, plain.stdout)
    warning, _, *report = done.stderr.splitlines()
    assert "This seeded loader is read from a background thread" in warning
    assert report[0] == "dataloader-shim: 2 loaders taken over"
    loaders = json.loads((tmp_path / "report.json").read_text())["loaders"]
    assert [(each["rows"], each["site"]) for each in loaders] == [
        (10, f"{tmp_path}/tools/train.py:10")
    ] * 2


def test_flags_reach_the_loader_and_a_traceback_is_the_scripts_own(tmp_path):
    source = """
        import torch
        print(torch.utils.data.DataLoader([1]).options)
        raise KeyError("mine")
    """
    write(tmp_path / "train.py", source)
    flags = ["--seed", "-1", "--last-batch", "pad", "--num-workers", "auto", "--backend", "cpu"]
    done = run(tmp_path, *flags, "train.py")
    assert done.stdout == "Options(seed=-1, last_batch='pad', num_workers='auto', backend='cpu')\n"
    assert done.returncode == 1
    assert done.stderr.count("  File ") == 1
    assert "KeyError: 'mine'\ndataloader-shim: 1 loader" in done.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--threads 4 --persistent-workers --cache", "True, threads=4, persistent_workers=True"),
        ("--cache 5000 --no-persistent-workers", "5000, persistent_workers=False"),
    ],
)
def test_the_cache_flag_takes_a_size_or_none(tmp_path, flags, expected):
    source = "import sys, torch; print(torch.utils.data.DataLoader([1]).options, *sys.argv[1:])"
    write(tmp_path / "train.py", source)
    done = run(tmp_path, *flags.split(), "train.py", "--cache", "--seed")
    assert done.stdout == f"Options(cache={expected}) --cache --seed\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["trian.py"], "'trian.py' is not a file"),
        (["-m", "trian"], "no module named 'trian'"),
        (["--last-batch", "padd", "train.py"], "'padd' is not a policy"),
        (["--cache", "8GB", "train.py"], "a number of bytes"),
        (["--options", "none.toml", "train.py"], "none.toml"),
        (["--report", "no/such/folder.json", "train.py"], "cannot be written"),
    ],
)
def test_a_bad_argument_is_named_before_the_script_starts(tmp_path, arguments, message):
    write(tmp_path / "train.py", "print('started')")
    done = run(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_ranks_that_come_from_elsewhere_get_a_warning(tmp_path):
    source = """
        import os, torch
        os.environ.update(RANK="0", WORLD_SIZE="2")
        torch.utils.data.DataLoader([1])
    """
    write(tmp_path / "train.py", source)
    assert "torchrun -m shim run" in run(tmp_path, "train.py").stderr


RANKS = """
    import os, sys, torch, torch.distributed as dist

    def train(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        sampler = torch.utils.data.DistributedSampler(range(10))
        list(torch.utils.data.DataLoader(range(10), 2, sampler=sampler, num_workers=1))
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[1])
"""
LIGHTNING = """
    import lightning, torch
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Model(BoringModel):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.rand(10, 32), 2, shuffle=True)

    limits = {"max_epochs": 1, "limit_val_batches": 0}
    lightning.Trainer(accelerator="cpu", devices=2, barebones=True, **limits).fit(Model())
"""


@pytest.mark.parametrize("how", ["spawn", "fork", "lightning"])
def test_the_ranks_that_a_script_starts_get_the_options_and_report(tmp_path, how):
    if how == "lightning":
        pytest.importorskip("lightning")
    write(tmp_path / "train.py", LIGHTNING if how == "lightning" else RANKS)
    flags = ["--last-batch", "drop", "--no-cache", "--fast-paths", "--report", "report.json"]
    done = run(tmp_path, *flags, "train.py", how, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    assert done.returncode == 0, done.stderr
    saved = [json.loads((tmp_path / f"report{rank}.json").read_text()) for rank in ("", ".rank1")]
    assert [sum(each["rows"] for each in rank["loaders"]) for rank in saved] == [4, 4]
    assert "torchrun" not in done.stderr


def test_it_runs_a_folder_under_accelerate_launch(tmp_path):
    pytest.importorskip("accelerate")
    write(tmp_path / "job/rows.py", "ROWS = range(5)")
    source = """
        import accelerate, rows, sys, torch
        loader = accelerate.Accelerator().prepare(torch.utils.data.DataLoader(rows.ROWS, 2))
        print(len(list(loader)), sys.argv)
    """
    write(tmp_path / "job/__main__.py", source)
    launch = ["-m", "accelerate.commands.launch", "--cpu", "-m", "shim", "run"]
    done = python(tmp_path, *launch, "--last-batch", "drop", "job", "--lr", "1")
    assert done.stdout == "2 ['job', '--lr', '1']\n", done.stderr


def test_under_torchrun_each_rank_has_its_share_and_its_report(tmp_path):
    source = """
        import torch
        torch.distributed.init_process_group("gloo")
        list(torch.utils.data.DataLoader(torch.arange(11), 2, shuffle=True))
        torch.distributed.destroy_process_group()
    """
    write(tmp_path / "train.py", source)
    write(tmp_path / "options.json", '{"partition": true, "last_batch": "pad"}')
    flags = ["--seed", "0", "--options", "options.json", "--report", "report.json"]
    torchrun(tmp_path, "-m", "shim", "run", *flags, "train.py")
    saved = [json.loads((tmp_path / f"report{rank}.json").read_text()) for rank in ("", ".rank1")]
    assert [each["loaders"][0]["rows"] for each in saved] == [6, 5]


def test_added_workers_never_run_an_unguarded_script_again(tmp_path):
    source = """
        import multiprocessing, time
        from torch.utils.data import DataLoader

        class Rows:
            def __len__(self): return 100
            def __getitem__(self, index): return time.sleep(0.01) or index

        multiprocessing.set_start_method("spawn", force=True)
        print(sum(time.sleep(0.01) or 1 for _ in DataLoader(Rows())))
    """
    write(tmp_path / "train.py", source)
    done = run(tmp_path, "--num-workers", "auto", "train.py")
    assert done.stdout == "100\n"
    assert "the script has no __main__ guard" in done.stderr
    done = run(tmp_path, "--num-workers", "1", "train.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert "each would run the whole script again" in done.stderr


def test_the_report_survives_a_script_that_closes_its_log(tmp_path):
    write(tmp_path / "train.py", "import sys\nwith open('log', 'w') as sys.stderr: pass")
    assert "0 loaders taken over" in run(tmp_path, "--report", "r.json", "train.py").stderr
    assert json.loads((tmp_path / "r.json").read_text())["loaders"] == []


def test_a_script_that_expects_batches_on_the_host_is_told_of_the_flag(tmp_path):
    source = """
        from torch.utils.data import DataLoader
        from shim.backends import registry

        registry._accelerator = lambda: "meta"
        next(iter(DataLoader(range(2)))).numpy()
    """
    write(tmp_path / "train.py", source)
    failed = run(tmp_path, "train.py")
    assert (failed.returncode, "run it with --backend cpu" in failed.stderr) == (1, True)
    assert run(tmp_path, "--backend", "cpu", "train.py").returncode == 0
