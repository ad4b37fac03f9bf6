"""Hand-written `__getitem__` methods, as people write them. torch's loader is the oracle."""

import argparse
import asyncio
import functools
import gc
import runpy
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from tests.fastpaths.bodies import dataset_of, outcome, path_if_same
from tests.support import START_METHODS, flat, is_before, make

pd = pytest.importorskip("pandas")


def attributes():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.random(14), "b": rng.random(14, "f4"), "label": range(14)})
    return {
        "x": torch.from_numpy(rng.random((12, 2, 3), "f4")),
        "y": torch.arange(12),
        "a": rng.random((12, 6)),
        "pixels": rng.integers(256, size=(12, 2, 3, 3), dtype="u1"),
        "tokens": np.arange(60, dtype="u2"),
        "order": rng.permutation(12),
        "labels": [row % 3 for row in range(12)],
        "names": [f"row {row}" for row in range(12)],
        "numbers": {f"row {row}": row / 7 for row in range(12)},
        "pairs": [(torch.full((2,), row), row) for row in range(12)],
        "records": [{"ids": [row, 2, 3], "score": row / 3} for row in range(12)],
        "encodings": {key: [[row, 1, 2] for row in range(12)] for key in ("ids", "mask")},
        "df": frame,
        "named": frame.assign(name="text").set_axis(range(13, -1, -1)),
        "series": frame["a"],
        "features": ["b", "a"],
        "mean": torch.tensor([[0.5], [0.25]]),
        "config": argparse.Namespace(width=4, mode="train"),
        "transform": None,
        "double": lambda value: value * 2,
        "shift": functools.partial(lambda by, value: value + by, 1),
        "calls": 0,
        "device": torch.device("cpu"),
        "starts": range(300, 360, 5),
    }


TRACED = [
    "return self.x[i], self.y[i]",
    "return {'x': torch.tensor(self.a[i], dtype=torch.float32), 'y': torch.tensor(self.labels[i])}",
    "return torch.from_numpy(self.a[i]).float(), torch.as_tensor(self.order[i]), i",
    "return torch.FloatTensor(self.a[i, :-1]), torch.LongTensor([self.labels[i], i])",
    "return self.x[i].view(-1).clone(), self.x[i, 0]",
    "return self.x[:, 1][i].unsqueeze(0), self.x[i][..., 1]",
    "return int(self.y[i]), float(self.a[i, 0]), self.y[i].item(), self.a[i][2], 0, 0.5",
    "return torch.from_numpy(self.pixels[i]).float() / 255, (self.x[i] - self.mean) / 0.3",
    "return self.pixels[i].astype(np.float32) / 127.5 - 1, -self.a[i] * SCALE",
    "chunk = self.tokens[4 * i : 4 * i + 5].astype(np.int64)\nreturn chunk[:-1], chunk[1:]",
    "return self.y[i // 2 : i // 2 + self.config.width], self.a[self.order[i]], self.x[i % 5]",
    "row, start = divmod(i, 3)\nreturn self.a[row, start : start + 2], self.x[row][1, start]",
    "return {key: torch.tensor(rows[i]) for key, rows in self.encodings.items()}",
    "x, y = self.pairs[i]\nreturn x, y, self.names[i], self.numbers[self.names[i]]",
    "return torch.tensor(self.a[i], device='cpu').to(self.device) * self.labels[i]",
    "return self.df[self.features].to_numpy(dtype=np.float32)[i], self.names[self.order[0]]",
    "return self.records[i], self.starts[i], self.df[i : i + 2].values",
    "row = self.records[i]\nreturn {'ids': torch.tensor(row['ids'][:2]), 'name': self.names[i]}",
    "row = self.df.iloc[i]\nreturn row[self.features].values, int(row['label']), row.a",
    "return self.df.iloc[i, :-1].values.astype('float32'), self.df.iloc[i, -1]",
    "return self.df.loc[i, 'label'], self.df['a'][i], self.df.b.iloc[i], self.series[i]",
    "return self.df.values[i], self.df[self.features].to_numpy()[i, 1:], self.df.at[i, 'b']",
    "return torch.tensor(self.df.iloc[i : i + 3].values), self.df['a'].values[i : i + 2]",
    "row = self.named.loc[i]\nreturn row[self.features].values.astype(np.float32), row['label']",
    "return self.df.iloc[i].drop('label').astype('float32').to_numpy()",
    """
    if torch.is_tensor(i):
        i = i.tolist()
    x = self.x[i]
    if self.transform:
        x = self.transform(x)
    if self.transform is not None or self.config.mode != "train" or hasattr(self, "other"):
        print(i)
    return self.shift(self.double(x)) if isinstance(i, int) else None
    """,
]


@pytest.mark.parametrize("body", TRACED)
def test_it_takes_the_fast_path(body):
    assert ", columnar ->" in path_if_same(lambda: dataset_of(body, **attributes()), 5, True)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        "torch.tensor(self.df.iloc[i].values)",
        "self.df.iloc[i, 1:].values.astype('f4'), self.df.iloc[i, 0]",
        "self.df.iloc[i][self.names].values, int(self.df.iloc[i][3])",
        "torch.tensor(self.df.iloc[i : i + 2].to_numpy()) / 255",
    ],
)
def test_a_wide_frame_takes_the_fast_path(read, is_mixed):
    frame = pd.DataFrame(np.random.default_rng(0).random((13, 200), "f4") * 99)
    frame = frame.astype({3: "i2", 50: "f8", 51: "u1"} if is_mixed else {})
    dataset = dataset_of(f"return {read}", df=frame, names=list(range(150, 0, -2)))
    assert ", columnar ->" in path_if_same(lambda: dataset, 5, True)


REFUSED = {
    "self.calls += 1": "changes a value of type Mine",
    "LOG.append(i)": "uses .append of a value of type list",
    "global SCALE; SCALE = 4": "writes to a global",
    "import os": "imports a module",
    "print(end='')": "calls print",
    "self.a[i] *= 2": "changes in place",
    "self.x[i].add_(1)": "uses .add_",
    "torch.rand(1)": "calls rand",
    "random.random()": "calls random",
    "np.random.rand()": "calls ",
    "if i == 7: x = self.x[0]": "compares a value of type int",
    "if self.labels[i]: x = self.x[0]": "branches on a value of type int",
    "if self.labels[i] is True: x = self.x[0]": "compares with `is`",
    "self.x[i].mean()": "uses .mean",
    "np.exp(self.a[i])": "calls ",
    "self.df[::-1].iloc[i]": "has an unusual index",
    "f'{i}'": "makes text of",
    "try: pass\nfinally: print(end='')": "calls print",
}


@pytest.mark.parametrize("line", REFUSED)
def test_other_code_takes_the_general_path_with_its_line_named_and_no_extra_effect(line):
    built = []

    def build():
        built.append(dataset_of(f"x = self.x[i]\n{line}\nreturn x, self.a[i]", **attributes()))
        return built[-1]

    path = path_if_same(build, 5, True)
    assert f"general (Mine has its own __getitem__, which {REFUSED[line]}" in path
    assert f" at body.py:{2 + len(line.splitlines())})" in path
    ours, theirs = ((d.calls, d.module["LOG"], d.module["SCALE"], d.a.tolist()) for d in built)
    assert ours == theirs


@pytest.mark.parametrize(
    "risky",
    [
        "print(end='')",
        "x = self.x[0] if i else x",
        "x = self.x[bytes(i)[0:0].count(0)]",
        "[].pop()",
        "[1, 2][i]",
    ],
)
@pytest.mark.parametrize("handler", ["x = self.x[0]", "continue"])
def test_a_handler_never_sees_an_error_of_the_tracing(risky, handler):
    body = f"""
    x = self.x[i]
    for attempt in range(10**9 if {risky.startswith("print")} else 3):
        try:
            {risky}
            break
        except BaseException:
            {handler}
    return x
    """
    assert "general (" in path_if_same(lambda: dataset_of(body, **attributes()), 5, True)


@pytest.mark.parametrize(
    "risky", ["x = self.x[i + 1]", "x = x * self.numbers[self.names[i]]", "12 // (i - 9)"]
)
def test_a_handler_runs_for_just_the_rows_that_raise(risky):
    def build():
        body = f"""
        x = self.x[i]
        try:
            {risky}
        except (LookupError, ZeroDivisionError):
            LOG.append(i)
            return self[0]
        return x
        """
        built.append(dataset_of(body, **attributes()))
        del built[-1].numbers["row 7"]
        return built[-1]

    built = []
    path_if_same(build, 4)
    assert built[0].module["LOG"] == built[1].module["LOG"] != []
    next(iter(loader := make(build(), 4)))
    assert ", columnar ->" in loader.stats.path


class Base(data.Dataset):
    offset = 1

    def __init__(self):
        self.rows = torch.arange(24.0).view(12, 2)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Derived(Base):
    @property
    def last(self):
        return len(self) - 1

    @staticmethod
    def scaled(row, by=2):
        return row * by

    def __getitem__(self, index):
        return self.scaled(super().__getitem__(self.last - index)) + self.offset


@pytest.mark.parametrize("method", START_METHODS)
def test_helpers_properties_and_super_are_followed_in_workers_too(method):
    path = path_if_same(Derived, 5, True, num_workers=2, multiprocessing_context=method)
    assert "2 workers, columnar ->" in path


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda x: np.array(x, "i4")])
def test_inside_torchs_wrappers_the_dataset_gets_the_type_of_index_that_it_would(kind):
    def build():
        part = data.Subset(
            dataset_of("return self.a[i], i, i / 2, self.names[i]", **attributes()), kind([7, 1, 4])
        )
        return data.StackDataset(data.ConcatDataset([part, part]), data.Subset(Derived(), range(6)))

    # In NumPy 1, the dtype that comes of dividing a scalar depends on its value.
    is_refused = is_before("numpy", 2) and isinstance(kind([0]), np.ndarray)
    assert (", columnar ->" in path_if_same(build, 4, True)) != is_refused
    sampler = data.SubsetRandomSampler(kind([7, 1, 4]))
    path_if_same(lambda: dataset_of("return i, i / 2"), 2, sampler=sampler)


@pytest.mark.parametrize(
    "edit",
    [
        lambda d: setattr(d, "transform", d.double),
        lambda d: setattr(d, "x", -d.x),
        lambda d: setattr(d.x, "data", d.x.double()),
        lambda d: d.x.mul_(2),
        lambda d: d.labels.reverse(),
        lambda d: d.features.reverse(),
        lambda d: d.module.update(SCALE=4.0),
        lambda d: setattr(type(d), "__getitem__", lambda self, i: i),
        lambda d: d.df.__setitem__("a", 1.5),
        lambda d: d.df.__setitem__("label", "text"),
        lambda d: d.df.sort_values("a", inplace=True),
        lambda d: d.df.insert(0, "new", 1),
    ],
)
def test_an_edit_in_the_middle_of_an_epoch_shows_in_the_next_batch(edit):
    body = """
    x = self.transform(self.x[i]) if self.transform else self.x[i]
    return x * SCALE, self.labels[i], self.df.loc[i][self.features].values
    """
    runs = []
    for cls in (make, data.DataLoader):
        batches = iter(cls(dataset := dataset_of(body, **attributes()), 4))
        first = next(batches)
        edit(dataset)
        runs.append((outcome([first]), outcome(Rest(batches))))
    assert runs[0] == runs[1]


class Rest:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self.batches

    def __len__(self):
        return 2


def test_a_memmap_is_read_in_windows_and_never_copied(tmp_path):
    np.arange(4_000_000, dtype="u2").tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", "u2", "r")
    body = "return self.tokens[i * 1000 : i * 1000 + 9].astype(np.int64), self.wide[i % 2][:3]"
    loader = make(dataset_of(body, 4000, tokens=tokens, wide=tokens.reshape(2, -1)), 100)
    tracemalloc.start()
    try:
        assert sum(len(batch[0]) for batch in loader) == 4000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert ", columnar ->" in loader.stats.path


def test_large_rows_are_worked_on_in_parts():
    rows = torch.rand(12, 40_000)
    path = path_if_same(lambda: dataset_of("return self.x[i] * 2, self.x[i], 'a'", x=rows), 7, True)
    assert ", columnar ->" in path


def test_a_traced_dataset_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        for dataset in (Derived, lambda: dataset_of("return self.x[i].sum()", x=torch.ones(12))):
            loader = make(dataset(), 4)
            list(loader)
            watched = weakref.ref(loader.dataset)
            del loader
            assert watched() is None
    finally:
        gc.enable()


def test_an_entry_in_torchs_collate_table_matters_only_for_its_own_type(monkeypatch):
    class Meta(torch.Tensor):
        pass

    monkeypatch.setitem(default_collate_fn_map, Meta, lambda batch, collate_fn_map: None)
    assert ", columnar ->" in path_if_same(Derived, 4)
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: np.array(batch))
    assert flat(make(dataset_of("return i"), 4)) == list(range(12))
    assert "general" in path_if_same(lambda: dataset_of("return i"), 4)


def late(early, odd):
    return [early] * 9 + [odd] * 3


@pytest.mark.parametrize(
    ("body", "columns"),
    [
        ("self.df.iloc[i]['a']", {"a": late(1, 300), "b": pd.Categorical(late(1, None))}),
        ("self.df.iloc[i]['a']", {"a": late(0.5, np.nan), "b": pd.array(late(1, 2), "Int64")}),
        ("self.df.iloc[i][['a']].astype(np.int8).values", {"a": late(1, 300), "b": "text"}),
        ("self.df.iloc[i].astype(int)['a']", {"a": late(1, 2), "b": late(1.0, np.nan)}),
        ("self.df.iloc[i].to_numpy('f4')[0]", {"a": late(1, 2), "b": late("1", "text")}),
        ("self.a[i] / self.b[i]", {"a": late(1.0, np.inf), "b": late(2.0, 0.0)}),
        ("np.array(self.a[i])", {"a": late([1, 2], [1, np.uint64(2)])}),
        (
            "torch.tensor(self.a[i]) * torch.tensor(self.b[i])",
            {"a": late(1.0, np.nan), "b": late(1.0, -np.nan)},
        ),
    ],
)
def test_a_late_surprise_gives_what_it_does_under_torch(body, columns):
    path_if_same(lambda: dataset_of(f"return {body}", df=pd.DataFrame(columns), **columns), 4)


@pytest.mark.parametrize("folder", ["site-packages", "target"])
def test_an_installed_librarys_code_is_never_run_on_stand_ins(folder, tmp_path, monkeypatch):
    root = tmp_path / folder
    (root / "store-1.0.dist-info").mkdir(parents=True)
    (root / "store.py").write_text("def row(rows, index):\n    return rows[index]\n")
    monkeypatch.syspath_prepend(root)
    row = runpy.run_path(str(root / "store.py"), run_name="store")["row"]
    dataset = dataset_of("return self.row(self.x, i)", row=row, x=torch.arange(12))
    assert "which runs store's row at body.py:2" in path_if_same(lambda: dataset, 4)


def test_no_coroutine_is_started_and_dropped():
    async def row(rows, index):
        return rows[index]

    body = "return self.wait(self.row(self.x, i))"
    dataset = dataset_of(body, row=row, wait=asyncio.run, x=torch.arange(12))
    assert "which is asynchronous" in path_if_same(lambda: dataset, 4)
