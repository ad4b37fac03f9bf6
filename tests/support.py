"""Datasets and checks that several test files share. Spawned workers import them from here."""

import dataclasses
import importlib.metadata
import io
import os
import random
import socket
import subprocess
import sys
import textwrap
import time
from collections import namedtuple
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import shim
from tests import warm_python

ROOT = Path(__file__).parent.parent
Pair = namedtuple("Pair", "left right")
START_METHODS = ["fork", "forkserver"]


def make(dataset, *args, options=None, **arguments):
    """A loader on the CPU, whatever this machine has."""
    options = shim.Options(**{"backend": "cpu", **(options or {})})
    return shim.DeviceDataLoader(dataset, *args, options=options, **arguments)


def lists(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch.tolist()]


def draws():
    return [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def rng_state():
    _, key, *rest = np.random.get_state()
    return random.getstate(), key.tolist(), rest, torch.get_rng_state().tolist()


class Noisy(Dataset):
    """Each row is its index and a draw from each of the three libraries."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, *draws()], dtype=torch.float64)


class Filled(Dataset):
    """Row i is `width` copies of i."""

    def __init__(self, length, width):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.width,), index, dtype=torch.int32)


def holds(batch, indices):
    """Whether a batch of `Filled` is exactly these rows."""
    return torch.equal(
        batch, torch.tensor(list(indices), dtype=torch.int32)[:, None].expand_as(batch)
    )


class Calls(Dataset):
    """Row i is function(i)."""

    def __init__(self, length, function):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Stream(IterableDataset):
    """range(length), cut into one run for each worker: 101 over 7 is 15 x 6 + 11."""

    def __init__(self, length, row=int):
        self.length, self.row = length, row

    def __len__(self):
        return self.length

    def __iter__(self):
        info = get_worker_info()
        worker, count = (info.id, info.num_workers) if info else (0, 1)
        share = -(-self.length // count)
        return map(self.row, range(worker * share, min((worker + 1) * share, self.length)))


def assert_same(got, expected):
    """Equal in type, structure, dtype and every bit."""
    assert type(got) is type(expected)
    if isinstance(got, torch.Tensor):
        for name in ("dtype", "shape", "layout", "requires_grad", "device"):
            assert getattr(got, name) == getattr(expected, name)
        assert got.to_dense().tolist() == expected.to_dense().tolist()
    elif isinstance(got, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tolist() == expected.tolist()
    elif isinstance(got, Mapping):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(got, list | tuple):
        assert len(got) == len(expected)
        for left, right in zip(got, expected, strict=True):
            assert_same(left, right)
    elif dataclasses.is_dataclass(got):
        assert_same(vars(got), vars(expected))
    else:
        assert got == expected


def is_running(pid):
    """A process is a zombie when its main thread ends, but is reaped only after its last."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def own_pid(index):
    return os.getpid()


def script_environment(**extra):
    return os.environ | {"PYTHONPATH": str(ROOT), **extra}


def run_python(folder, *arguments, is_cold=False, **environment):
    """Run Python with `arguments`, and return the finished process.

    It is a fork of one that has imported torch, unless that could make a difference: with
    `is_cold`, with an interpreter's flag, or with a variable that torch may read as it is imported.
    """
    has_flag = arguments[0].startswith("-") and arguments[0] != "-m"
    if is_cold or has_flag or environment.keys() - {"CUDA_VISIBLE_DEVICES"}:
        return subprocess.run(
            [sys.executable, *arguments],
            capture_output=True,
            text=True,
            timeout=170,
            cwd=folder,
            env=script_environment(**environment),
        )
    return warm_python.run(arguments, folder, script_environment(**environment))


def run_script(folder, source, *launcher, **keywords):
    """Run `source` as `run_python` does, and require success."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    done = run_python(folder, *launcher, str(script), **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(folder, *arguments, ranks=2):
    """Run `arguments` under a real torchrun, with gloo on loopback. Return its output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher.split(), f"--master_port={port}", *map(str, arguments)]
    # The launcher only starts the ranks, which are new interpreters.
    done = warm_python.run(command, folder, script_environment(**environment))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checks_in(namespace):
    return [name for name in namespace if name.startswith("check_")]


def gathered(value):
    """Every rank's `value`."""
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def is_before(package, *release):
    """Whether the installed `package` is older than `release`. `make test-older` has such ones."""
    installed = importlib.metadata.version(package).split(".")[: len(release)]
    return tuple(map(int, installed)) < release
