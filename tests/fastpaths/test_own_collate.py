"""A collate_fn with no rule gets the very samples that torch gives it, read by a fast path."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from tests.fastpaths.bodies import dataset_of, described, outcome, path_if_same
from tests.fastpaths.test_arrow import NUMBERS, VIEWS, in_chunks, pa, plain, ragged, values
from tests.fastpaths.test_handwritten import attributes
from tests.support import make

pytestmark = pytest.mark.usefixtures("unchecked")
TEXTS = ["", "é", "a b", "a\0", None]
FAST = ", columnar (as written: seen) -> "


def seen(samples):
    return repr(described(samples)), random.random()


def column(rng, rows, dtype, form):
    if form == "text":
        return pa.array([TEXTS[rng.integers(len(TEXTS))] for _ in range(rows)], pa.string())
    if form == "scalar":
        return pa.array(values(rng, dtype, rows))
    lengths = rng.integers(3, size=rows) if form == "ragged" else [2] * rows
    kind = pa.list_(pa.from_numpy_dtype(np.dtype(dtype)), 2 if form == "fixed" else -1)
    return pa.array([values(rng, dtype, length).tolist() for length in lengths], kind)


@given(
    st.dictionaries(
        st.sampled_from("xyz"),
        st.tuples(
            st.sampled_from(NUMBERS), st.sampled_from(["scalar", "list", "ragged", "fixed", "text"])
        ),
        min_size=1,
    ),
    st.integers(1, 12),
    st.integers(1, 12),
    VIEWS,
    st.sampled_from([lambda x: x, lambda x: Subset(x, [0, 0]), lambda x: ConcatDataset([x, x])]),
)
def test_arrow_rows_are_those_of_the_dataset(kinds, rows, chunk, views, wrapper):
    rng = np.random.default_rng(0)
    dataset = in_chunks({name: column(rng, rows, *kind) for name, kind in kinds.items()}, chunk)
    for view in views:
        dataset = view(dataset)
    path = path_if_same(lambda: (wrapper(dataset), seen), 4, True)
    assert FAST in path or dataset.format["type"]


@pytest.mark.parametrize("form", [None, "torch"])
def test_odd_numbers_and_a_choice_of_columns_are_kept(form):
    odd = [0.1, -0.0, 1e300, 1e-320, float("inf"), float("nan")]
    dataset = plain(y=odd, z=[[each] for each in odd], big=[2**63 - 1] * 6, text=list("abcdef"))
    dataset = dataset.with_format(form, ["text", "z", "big", "y"])
    assert FAST in path_if_same(lambda: (dataset, seen), 4)


@pytest.mark.parametrize("odd", [{"text": ["a", "b\0"] * 3}, {"x": [[1], [], [], []] + [[2]] * 2}])
def test_what_the_torch_format_treats_specially_goes_through_it(odd):
    assert (
        "is empty" in (path := path_if_same(lambda: (plain(**odd).with_format("torch"), seen), 6))
        or "NUL" in path
    )


@pytest.mark.parametrize(
    "returned",
    [
        "row['a'], int(row['label']), float(row.b), i, None, 'text', (), []",
        "{'x': torch.tensor(row[self.features].values).float(), 'y': [torch.tensor(self.y[i])]}",
        "self.records[i], self.names[i], self.records[i]['ids'][:2], self.x[i] * 2",
    ],
)
def test_a_frames_rows_are_those_of_the_dataset(returned):
    body = f"row = self.df.iloc[i]\nreturn {returned}"
    assert FAST in path_if_same(lambda: (dataset_of(body, **attributes()), seen), 5, True)


@pytest.mark.parametrize(
    "returned",
    ["torch.tensor(self.ids[i]).float()", "np.array(self.boxes[i])", "self.masks[i].clone()"],
)
def test_rows_of_lists_may_differ_in_size(returned):
    ids = [[1] * (row % 3) for row in range(12)]
    more = {"ids": ids, "boxes": [[[0.5, 1]] * len(row) for row in ids]}
    more["masks"] = [torch.ones(len(row), 2).T for row in ids]
    dataset = dataset_of(f"return self.df.a[i], {returned}", **attributes(), **more)
    assert FAST in path_if_same(lambda: (dataset, seen), 5, True)


def test_a_missing_number_is_the_very_object_of_the_list():
    scores = [0.5] * 6 + [np.nan, float("nan")] * 3
    dataset = dataset_of("return self.df.a[i], self.scores[i]", scores=scores, **attributes())
    path = path_if_same(lambda: (dataset, lambda rows: [y is np.nan for _, y in rows]), 4)
    assert ", columnar" in path


def edits_in_place(samples):
    for first, _ in samples:
        if isinstance(first, list):
            first.append(0)
        else:
            first += 1
    return seen(samples)


@pytest.mark.parametrize(
    ("returned", "is_fast"),
    [
        ("self.records[i]['ids'], self.records[i]", True),
        ("torch.tensor(self.a[i]), torch.tensor(self.a[i])", True),
        ("(x := torch.tensor(self.a[i])), x", False),
        ("(x := torch.tensor(self.a[i])), x[1:]", False),
        ("(x := [i]), x", False),
        ("self.x[i], i", False),
        ("self.x[i].view(-1).float(), i", False),
        ("self.pairs[i][0], i", True),
        ("(x := torch.tensor(self.records[i]['ids'])), x.long()", True),
        ("self.pairs[i][0].view(-1), i", False),
        ("self.a[i], i", False),
        ("torch.from_numpy(self.a[i]), i", False),
        ("self.mean, i", False),
        ("self.labels, i", False),
    ],
)
def test_an_edit_of_a_sample_reaches_what_it_would_under_torch(returned, is_fast):
    body = f"self.df.iloc[i]\nreturn {returned}"
    path = path_if_same(lambda: (dataset_of(body, **attributes()), edits_in_place), 5, True)
    assert (", columnar" in path) == is_fast


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: TensorDataset(torch.arange(6)), "general (collate_fn is seen) ->"),
        (lambda: dataset_of("return i"), "general (collate_fn is seen) ->"),
        (lambda: dataset_of("print(end='')"), "is seen, and Mine has its own __getitem__, which"),
        (lambda: plain(y=[[[[1]]]] * 6), "is seen, and the column 'y' holds more than numbers"),
    ],
)
def test_the_report_says_why_samples_are_read_one_by_one(build, reason):
    assert reason in path_if_same(lambda: (build(), seen), 4)


def test_it_is_called_once_for_each_batch_even_if_it_raises():
    def build():
        calls = []

        def counting(samples):
            calls.append(None)
            return 1 / (len(calls) - 2), seen(samples)

        return ragged(12), counting

    assert "as written: counting" in path_if_same(build, 4)


def labels_but_not_odd_ones(samples):
    assert all(sample["label"] % 5 for sample in samples)
    samples.sort(key=lambda sample: sample["label"])
    return {"label": default_collate([each["label"] for each in samples]), "draw": torch.rand(())}


@pytest.mark.parametrize("workers", [0, 2])
def test_seeding_skipping_and_padding_work_as_on_the_general_path(workers):
    options = {"seed": 0, "on_error": "skip", "last_batch": "pad"}
    fast, general = (
        make(
            ragged(14),
            4,
            True,
            num_workers=workers,
            collate_fn=labels_but_not_odd_ones,
            options=options | {"fast_paths": each},
        )
        for each in (True, False)
    )
    assert outcome(fast, 2) == outcome(general, 2)
    assert fast.stats.skipped == general.stats.skipped != []
    assert ", columnar" in fast.stats.path


def test_a_format_that_changes_in_an_epoch_shows_at_once():
    def run(new_loader):
        batches = iter(new_loader(dataset := ragged(12), 4, collate_fn=described))
        first = next(batches)
        dataset.set_format("torch", ["input_ids"])
        return first, *batches

    assert run(make) == run(DataLoader)
