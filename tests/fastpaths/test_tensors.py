"""Tensors and arrays through the columnar path. torch's loader is the oracle."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

from tests.support import START_METHODS, assert_same, make

TENSOR_TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.cfloat]
ARRAY_TYPES = ["float64", "float16", "int32", "int8", "bool", "complex64"]


def same_as_torch(dataset, *args, epochs=2, options=None, **arguments):
    """Check that, and return the path."""

    def run(loader):
        torch.manual_seed(0)
        return [list(loader) for _ in range(epochs)], torch.rand(1)

    loader = make(dataset, *args, options=options, **arguments)
    assert_same(run(loader), run(DataLoader(dataset, *args, **arguments)))
    return loader.stats.path


@st.composite
def columns(draw, only_tensors=False):
    shape = draw(st.lists(st.integers(0, 3), max_size=2))
    is_tensor, is_strided = only_tensors or draw(st.booleans()), draw(st.booleans())
    dtype = draw(st.sampled_from(TENSOR_TYPES if is_tensor else ARRAY_TYPES))

    def build(rows, rng):
        values = rng.integers(100, size=(2 * rows, *shape))
        values = torch.from_numpy(values).to(dtype) if is_tensor else values.astype(dtype)
        return values[::2] if is_strided else values[:rows]

    return build


def side_by_side(cls, parts, named=False):
    def build(rows, rng):
        built = [part(rows, rng) for part in parts]
        return cls(**dict(zip("cab", built, strict=False))) if named else cls(*built)

    return build


def subset(inner, form):
    return lambda rows, rng: Subset(inner(rows + 3, rng), form(rng.integers(rows + 3, size=rows)))


def joined(inner):
    def build(rows, rng):
        cuts = np.diff([0, *sorted(rng.integers(rows + 1, size=2)), rows])
        return ConcatDataset([inner(int(count), rng) for count in cuts])

    return build


FORMS = st.sampled_from([np.ndarray.tolist, np.asarray, torch.from_numpy, list, tuple])
TREES = st.recursive(
    columns()
    | st.builds(
        side_by_side, st.just(TensorDataset), st.lists(columns(True), min_size=1, max_size=3)
    ),
    lambda inner: (
        st.builds(subset, inner, FORMS)
        | st.builds(joined, inner)
        | st.builds(
            side_by_side,
            st.just(StackDataset),
            st.lists(inner, min_size=1, max_size=3),
            st.booleans(),
        )
    ),
    max_leaves=4,
)


@given(TREES, st.integers(1, 20), st.integers(1, 8), st.booleans())
def test_any_tree_of_columns_gives_torchs_batches(build, rows, size, shuffle):
    compare_a_tree(build, rows, size, shuffle, workers=0)


@settings(max_examples=6)
@given(TREES)
def test_workers_give_those_batches_too(build):
    compare_a_tree(build, rows=13, size=3, shuffle=True, workers=2)


def compare_a_tree(build, rows, size, shuffle, workers):
    dataset, arguments = build(rows, np.random.default_rng(0)), {"num_workers": workers}
    assert "columnar ->" in same_as_torch(dataset, size, shuffle, **arguments)
    arguments["collate_fn"] = lambda samples: data.default_collate(samples)
    assert "general" in same_as_torch(dataset, size, shuffle, epochs=1, **arguments)


def table(rows=10):
    return TensorDataset(torch.arange(rows * 3.0).view(rows, 3), torch.arange(rows))


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_gather_a_random_split(method):
    train, _ = data.random_split(table(40), [30, 10])
    path = same_as_torch(train, 4, True, num_workers=2, multiprocessing_context=method)
    assert path == "2 workers, columnar -> cpu"


def test_a_read_only_memory_map_is_gathered(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(20).reshape(10, 2))
    loader = make(np.load(tmp_path / "rows.npy", mmap_mode="r"), 10)
    assert_same(list(loader), [torch.arange(20).view(10, 2)])
    assert "columnar ->" in loader.stats.path


class Squared(TensorDataset):
    def __getitem__(self, index):
        return tuple(part**2 for part in super().__getitem__(index))


class Bulk(TensorDataset):
    def __getitems__(self, indices):
        return [self[0] for _ in indices]


class Named(TensorDataset):
    name = "only adds to its base"


def test_a_subclass_that_overrides_nothing_is_gathered():
    assert "columnar ->" in same_as_torch(Named(*table().tensors), 4)


@pytest.mark.parametrize(
    ("dataset", "arguments", "why"),
    [
        (Squared(torch.arange(5)), {}, "Squared has its own __getitem__"),
        (Subset(Bulk(torch.arange(5)), [1, 2, 3]), {}, "Bulk has its own"),
        (table(), {"collate_fn": list}, "collate_fn is list"),
        (table(), {"batch_size": None}, "batch_size is None"),
        (table(), {"sampler": [0, 1, -1, 2]}, "raised IndexError"),
        (np.arange(5), {"sampler": [0, -1]}, "negative"),
        (table(), {"sampler": [[0, 1], [2, 3]]}, "not plain ints"),
        (table(), {"sampler": [True, True]}, "not plain ints"),
        (torch.ones(4, 2, requires_grad=True), {}, "requires grad"),
        (np.array([1, 2], object), {}, "holds object"),
        (ConcatDataset([torch.ones(3), torch.ones(3).double()]), {}, "differ in type"),
        (ConcatDataset([torch.ones(1)] * 9), {}, "too many"),
        (torch.rand(4, 3, 2, 2).contiguous(memory_format=torch.channels_last), {}, "contiguous"),
    ],
)
def test_what_could_change_the_result_takes_the_general_path(dataset, arguments, why):
    path = same_as_torch(dataset, **{"batch_size": 2} | arguments)
    assert "general (" in path
    assert why in path


def test_a_patched_class_or_collation_takes_the_general_path(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TensorDataset, "__getitem__", lambda self, index: self.tensors[1][index] ** 2)
        assert "general" in same_as_torch(table(), 4)
    joins = default_collate_fn_map
    monkeypatch.setitem(joins, torch.Tensor, lambda rows, collate_fn_map: sum(rows))
    assert "a changed default_collate" in same_as_torch(table(), 4)


def negate_in_worker(worker):
    dataset = data.get_worker_info().dataset
    dataset.tensors = tuple(-tensor for tensor in dataset.tensors)


def test_a_worker_gathers_from_the_dataset_as_worker_init_fn_has_left_it():
    arguments = {"num_workers": 1, "persistent_workers": True}
    path = same_as_torch(table(), 4, worker_init_fn=negate_in_worker, **arguments)
    assert "columnar ->" in path


@pytest.mark.parametrize(
    "edit",
    [
        lambda part: setattr(part.dataset, "tensors", (torch.zeros(10),)),
        lambda part: part.dataset.tensors[0].add_(100),
        lambda part: part.indices.reverse(),
    ],
)
def test_an_edit_in_the_middle_of_an_epoch_shows_at_once(edit):
    def run(new_loader):
        dataset = Subset(table(), list(range(10)))
        batches = iter(new_loader(dataset, 4))
        first = next(batches)
        edit(dataset)
        return [first, *batches]

    assert_same(run(make), run(DataLoader))


def test_an_index_out_of_range_is_named_and_can_be_skipped():
    with pytest.raises(IndexError, match="at index 77"):
        list(make(table(), 2, sampler=[0, 77]))
    loader = make(torch.arange(5), 2, sampler=[0, 1, 77, 3], options={"on_error": "skip"})
    with pytest.warns(match="77"):
        assert [batch.tolist() for batch in loader] == [[0, 1], [3]]


def test_a_seed_and_padding_give_the_same_batches_on_either_path():
    options = {"seed": 1, "last_batch": "pad"}
    gathered = make(table(), 4, True, options=options)
    general = make(Subset(list(table()), range(10)), 4, True, options=options)
    assert_same(list(gathered), list(general))
    assert ["columnar ->" in each.stats.path for each in (gathered, general)] == [True, False]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_gathered_batch_is_the_callers_own(workers):
    rows = torch.arange(64.0)[:, None].repeat(1, 1 << 16)
    kept = list(make(rows, 8, num_workers=workers))
    assert torch.equal(torch.cat(kept), rows)
    kept[0].zero_()
    assert rows[1, 0] == 1
