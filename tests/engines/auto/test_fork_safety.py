"""What "auto" knows to work in a fork of a process that has read the dataset."""

import collections
import dataclasses
import functools
import gzip
import importlib
import io
import os
import random
import re
import socket
import sqlite3
import sys
import textwrap
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from shim.engines.auto.fork_safety import unknown_part
from tests.support import Calls, flat, make

AUTO = {"num_workers": "auto"}


@dataclasses.dataclass
class Holder:
    held: object


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


def in_a_cache(held):
    source = [held]
    cached = functools.lru_cache(lambda: source.pop())
    cached()
    return cached


def in_a_thread_local(held):
    local = threading.local()
    local.held = held
    return local


def in_deep_lists(held):
    return functools.reduce(lambda inner, _: [inner], range(30), held)


PLACES = {
    "attribute": Holder,
    "slot": Slotted,
    "class attribute": lambda held: type("Shared", (), {"held": held})(),
    "class that is named": lambda held: type("Shared", (), {"held": held}),
    "closure": lambda held: lambda: held,
    "default": lambda held: lambda held=held: held,
    "partial": lambda held: functools.partial(print, held),
    "method": lambda held: Holder(held).__repr__,
    "late in a long list": lambda held: [None] * 500 + [held],
    "late in an index": lambda held: [{"handle": None}] * 500 + [{"handle": held}],
    "deep lists": in_deep_lists,
    "set": lambda held: {held},
    "deque": lambda held: collections.deque([held]),
    "default dict": lambda held: collections.defaultdict(list, key=held),
    "lru_cache": in_a_cache,
    "thread local": in_a_thread_local,
    "torch's wrappers": lambda held: Subset(ConcatDataset([[held]]), [0]),
    "torch's decorator": lambda held: torch.no_grad()(lambda: held),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_connection_is_found_wherever_it_is_kept(place):
    connection = sqlite3.connect(":memory:")
    assert "sqlite3.Connection" in unknown_part(PLACES[place](connection), None)
    assert "sqlite3.Connection" in unknown_part(None, PLACES[place](connection))
    assert unknown_part(PLACES[place](Path("rows")), default_collate) is None
    connection.close()


def test_data_and_files_that_are_only_read_are_known(tmp_path):
    zipfile.ZipFile(tmp_path / "rows.zip", "w").close()
    (tmp_path / "rows.gz").write_bytes(gzip.compress(b"rows"))
    with zipfile.ZipFile(tmp_path / "rows.zip") as archive, gzip.open(tmp_path / "rows.gz") as text:
        held = [
            *(archive, text, io.BytesIO(), np.memmap(tmp_path / "rows.gz", mode="r")),
            *(TensorDataset(torch.ones(2)), torch.nn.Linear(2, 2), torch.Generator()),
            *(np.random.default_rng(), random.Random(), re.compile("a"), threading.Lock()),
            *(types.SimpleNamespace(rows=range(3)), collections.namedtuple("Row", "a")(1)),
        ]
        assert [unknown_part(each, None) for each in held] == [None] * len(held)


def test_torchvisions_and_pandas_objects_are_known():
    torchvision = pytest.importorskip("torchvision")
    pandas = pytest.importorskip("pandas")
    v2 = importlib.import_module("torchvision.transforms.v2")
    steps = torchvision.transforms.Compose([v2.RandAugment(), v2.Resize(8), v2.ToImage()])
    dataset = torchvision.datasets.FakeData(transform=steps)
    dataset.table = pandas.DataFrame({"name": ["a"], "label": [1]})
    assert unknown_part(dataset, default_collate) is None


def test_what_has_threads_or_a_connection_is_not_known(tmp_path):
    with (
        ThreadPoolExecutor() as pool,
        socket.socket() as client,
        (tmp_path / "log").open("w") as log,
    ):
        held = [pool, client, log, threading.Thread(), (row for row in "ab")]
        assert all(unknown_part(each, None) for each in held)


def test_opencvs_functions_are_known_but_not_its_decoder():
    cv2 = pytest.importorskip("cv2")
    assert unknown_part(lambda path: cv2.imread(path), None) is None
    assert unknown_part(Holder(cv2.VideoCapture()), None) == "dataset.held (cv2.VideoCapture)"
    assert unknown_part(Holder(cv2.VideoCapture().read), None)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package of the user's. psutil stands for any native library that is not on the list."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "__init__.py").touch()
    (tmp_path / "project" / "helpers.py").write_text(
        "import psutil\ndef native(): return psutil.Process().nice()\ndef plain(): return 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def read(body, constructor="pass"):
        source = f"""
            from project import helpers
            class Rows:
                def __init__(self):
                    {constructor}
                def __getitem__(self, index):
                    {body}
        """
        (tmp_path / "project" / "rows.py").write_text(textwrap.dedent(source))
        dataset = importlib.import_module("project.rows").Rows()
        dataset[0]
        return dataset

    yield read
    for name in ("project", "project.helpers", "project.rows"):
        del sys.modules[name]


@pytest.mark.parametrize(
    "body",
    [
        "helpers.native()",
        "[helpers.native() for _ in 'a']",
        "import psutil; psutil.Process()",
        "from .helpers import native; native()",
        "from . import helpers as own; own.native()",
    ],
)
def test_a_native_library_that_the_code_names_is_not_known(package, body):
    assert "psutil" in unknown_part(package(body), None)


def test_what_only_the_constructor_or_an_unused_helper_names_does_not_count(package):
    assert unknown_part(package("helpers.plain()", constructor="helpers.native()"), None) is None


def test_a_connection_that_is_opened_by_the_first_read_keeps_the_dataset_inline(restless):
    def row(index):
        dataset.connection = dataset.connection or sqlite3.connect(":memory:")
        return os.getpid()

    dataset = Calls(20, row)
    dataset.connection = None
    loader = make(dataset, options=AUTO)
    assert set(flat(loader)) == {os.getpid()}
    assert "dataset.connection (sqlite3.Connection) may not work in a forked" in loader.stats.path
    dataset.connection.close()


def test_workers_that_could_not_be_started_again_are_not_all_stopped(restless):
    dataset = Calls(40, lambda index: os.getpid())
    with socket.socket() as dataset.client:
        assert os.getpid() not in flat(make(dataset, num_workers=2, options=AUTO))
