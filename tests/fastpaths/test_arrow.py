"""Hugging Face datasets through the columnar path. torch's loader is the oracle."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import shim
from tests.fastpaths import bodies
from tests.fastpaths.test_tensors import same_as_torch
from tests.support import assert_same, make

datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")
pa = pytest.importorskip("pyarrow")

NUMBERS = ["bool", "int8", "int32", "int64", "uint8", "uint32", "float32", "float64"]
COLLATORS = [None, transformers.default_data_collator, transformers.DefaultDataCollator()]


def values(rng, dtype, *shape):
    return (rng.random(shape) * 100 if dtype != "bool" else rng.random(shape) < 0.5).astype(dtype)


def column(rng, rows, dtype, form):
    if form == "scalar":
        return pa.array(values(rng, dtype, rows))
    item = pa.from_numpy_dtype(np.dtype(dtype))
    kind = {"list": pa.list_(item), "large": pa.large_list(item), "fixed": pa.list_(item, 3)}[form]
    return pa.array(values(rng, dtype, rows, 3).tolist(), kind)


def in_chunks(columns, size):
    table = pa.table(columns)
    return datasets.Dataset(pa.Table.from_batches(table.to_batches(size)))


VIEWS = st.lists(
    st.sampled_from(
        [
            lambda rows: rows.with_format("torch"),
            lambda rows: rows.shuffle(seed=1),
            lambda rows: rows.select(range(len(rows) // 3, len(rows))),
            lambda rows: rows.select([*range(0, len(rows), 2), 0]),
            lambda rows: rows.with_format("torch", rows.column_names[:1], len(rows) % 2 == 0),
            lambda rows: datasets.concatenate_datasets([rows, rows]),
        ]
    ),
    max_size=3,
)


@given(
    st.dictionaries(
        st.sampled_from(["x", "y", "label", "input_ids"]),
        st.tuples(st.sampled_from(NUMBERS), st.sampled_from(["scalar", "list", "large", "fixed"])),
        min_size=1,
    ),
    st.integers(1, 20),
    st.integers(1, 20),
    VIEWS,
    st.sampled_from(COLLATORS),
    st.sampled_from([0, 0, 0, 0, 1]),
)
def test_numeric_columns_give_torchs_batches(kinds, rows, chunk, views, collate_fn, workers):
    rng = np.random.default_rng(0)
    if "label" in kinds:
        kinds["label"] = kinds["label"][0], "scalar"
    dataset = in_chunks({name: column(rng, rows, *kind) for name, kind in kinds.items()}, chunk)
    for view in views:
        dataset = view(dataset)
    assert "columnar ->" in same_as_torch(
        dataset, 6, True, collate_fn=collate_fn, num_workers=workers
    )


def tokenizer(cls=None, **settings):
    import tokenizers

    vocabulary = {"[UNK]": 0, "a": 1, "b": 2, "[PAD]": 3}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    cls = cls or transformers.PreTrainedTokenizerFast
    return cls(tokenizer_object=words, pad_token="[PAD]", **settings)


def ragged(rows, *others, chunk=5):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 12, rows)
    columns = {
        name: [values(rng, "int32", length).tolist() for length in lengths]
        for name in ("input_ids", *others)
    }
    return in_chunks({"label": values(rng, "int64", rows), **columns}, chunk)


@given(
    st.sets(st.sampled_from(["attention_mask", "token_type_ids", "special_tokens_mask"])),
    st.integers(1, 20),
    VIEWS,
    st.sampled_from(["left", "right"]),
    st.sampled_from([{}, {"padding": "longest"}, {"padding": "max_length", "max_length": 13}]),
    st.sampled_from([None, 8]),
    st.just(0),
)
@example({"attention_mask"}, 13, [], "left", {}, 8, 1)
@example(set(), 13, [], "right", {"padding": "max_length", "max_length": 13}, None, 1)
def test_ragged_tokens_are_padded_as_the_collator_does(
    others, rows, views, side, padding, multiple, workers
):
    dataset = ragged(rows, *sorted(others)).select_columns(["input_ids", *sorted(others), "label"])
    for view in views:
        dataset = view(dataset)
    collator = transformers.DataCollatorWithPadding(
        tokenizer(padding_side=side), pad_to_multiple_of=multiple, **padding
    )
    assert "columnar ->" in same_as_torch(
        dataset, 6, True, collate_fn=collator, num_workers=workers
    )


def plain(**columns):
    return datasets.Dataset.from_dict({"x": [[1, 2]] * 6} | columns)


def test_text_that_the_collator_leaves_out_class_labels_subsets_and_files_are_fine(tmp_path):
    dataset = plain(text=["a", None] * 3, label=list("abcabc")).class_encode_column("label")
    dataset.save_to_disk(tmp_path, num_shards=2)
    dataset = Subset(datasets.load_from_disk(tmp_path), [5, 0, 1, 4, 3])
    assert "columnar ->" in same_as_torch(dataset, 2, collate_fn=transformers.default_data_collator)


@pytest.mark.parametrize("collate_fn", COLLATORS[:2])
@pytest.mark.parametrize("form", [None, "torch"])
def test_odd_floats_keep_their_bits(collate_fn, form):
    odd = [0.1, -0.0, 1e300, 1e-320, 2.0, float("nan")]
    dataset = plain(x=[[each, 1.0] for each in odd], y=odd).with_format(form)
    loaders = [new(dataset, 2, collate_fn=collate_fn) for new in (make, DataLoader)]
    assert repr(list(loaders[0])) == repr(list(loaders[1]))
    assert "columnar ->" in loaders[0].stats.path


class Padder(transformers.PreTrainedTokenizerFast):
    def _pad(self, inputs, **settings):
        return super()._pad(inputs | {"input_ids": inputs["input_ids"][::-1]}, **settings)


class Reversed(datasets.Dataset):
    def __getitems__(self, keys):
        return super().__getitems__(keys[::-1])


@pytest.mark.parametrize(
    ("dataset", "collate_fn", "why"),
    [
        (plain().with_transform(lambda rows: {"z": rows["x"]}), None, "a transform"),
        (plain().with_format("numpy", dtype="f2"), None, "its own format"),
        (plain().with_format("torch", dtype=torch.half), None, "its own format"),
        (plain(y=[None] * 6), COLLATORS[1], "not numeric"),
        (plain(y=[1, 2, 3, 4, None, None]), COLLATORS[1], "nulls"),
        (plain(x=[[[[1]]]] * 6), None, "not numeric"),
        (plain(x=[[1, 2]] * 4 + [[], []]), COLLATORS[1], "empty"),
        (plain(label=[1] * 6, labels=[2] * 6), COLLATORS[1], "several columns"),
        (Reversed(pa.table({"x": range(6)})), None, "Reversed has its own"),
    ],
)
def test_what_could_change_the_result_takes_the_general_path(dataset, collate_fn, why):
    path = same_as_torch(dataset, 2, collate_fn=collate_fn)
    assert "general (" in path
    assert why in path


@pytest.mark.parametrize(
    ("dataset", "collate_fn"),
    [
        (plain(text=list("abcdef")), None),
        (plain(), list),
        (plain(), transformers.DefaultDataCollator("np")),
        (ragged(6), transformers.DataCollatorWithPadding(tokenizer(Padder))),
    ],
)
def test_a_collator_that_could_give_another_result_runs_as_written(dataset, collate_fn):
    assert "columnar (as written: " in same_as_torch(dataset, 2, collate_fn=collate_fn)


@pytest.mark.parametrize("last", [[1], [1, None]])
def test_a_row_that_torch_cannot_collate_raises_the_same_at_the_same_batch(last):
    dataset = in_chunks({"x": [[1, 2]] * 11 + [last]}, 3)

    def run(new_loader):
        batches = iter(new_loader(dataset, 6, collate_fn=transformers.default_data_collator))
        first = next(batches)
        with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
            next(batches)
        return first, str(caught.value)

    assert_same(run(make), run(DataLoader))


def test_a_format_or_a_padding_side_that_changes_in_an_epoch_shows_at_once():
    def run(new_loader):
        dataset, collator = ragged(12), transformers.DataCollatorWithPadding(tokenizer())
        batches = iter(new_loader(dataset, 4, collate_fn=collator))
        seen = [next(batches)]
        collator.tokenizer.padding_side = "left"
        seen.append(next(batches))
        dataset.set_format("torch", ["input_ids"])
        return [*seen, *batches]

    assert_same(run(make), run(DataLoader))


def test_the_trainers_loader_is_columnar_and_trains_to_the_same_weights(tmp_path):
    def train(adopt):
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=100,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
            intermediate_size=8,
            num_labels=100,
        )
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=2, use_cpu=True, report_to=[], save_strategy="no"
        )
        trainer = transformers.Trainer(
            transformers.BertForSequenceClassification(config),
            arguments,
            train_dataset=ragged(20, "attention_mask").add_column("text", ["unused"] * 20),
            processing_class=tokenizer(),
        )
        adopt(trainer).train()
        return trainer

    ours, stock = train(shim.adopt), train(lambda trainer: trainer)
    assert "inline, columnar ->" in ours.shim.report()
    assert_same(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32"])
def test_a_filler_need_not_fit_the_stored_dtype(dtype, side):
    rows = pa.array([[1] * length for length in range(1, 7)], pa.list_(pa.type_for_alias(dtype)))
    collator = transformers.DataCollatorForTokenClassification(
        tokenizer(padding_side=side), label_pad_token_id=-200
    )
    dataset = in_chunks({"input_ids": rows, "labels": rows}, 4)
    assert ", columnar ->" in same_as_torch(dataset, 3, True, collate_fn=collator)


@given(
    st.sampled_from(NUMBERS),
    st.sampled_from(["lists", "fixed", "Array2D"]),
    st.sampled_from([None, "torch", "numpy"]),
    VIEWS,
    st.sampled_from([*COLLATORS, list]),
)
def test_columns_of_two_dimensions_give_torchs_batches(dtype, kind, form, views, collate_fn):
    value = datasets.Value(dtype)
    feature = {
        "lists": datasets.Sequence(datasets.Sequence(value)),
        "fixed": datasets.Sequence(datasets.Sequence(value, length=4), length=3),
        "Array2D": datasets.Array2D((3, 4), dtype),
    }[kind]
    columns = {"features": values(np.random.default_rng(0), dtype, 9, 3, 4).tolist()}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features=feature))
    for view in views:
        dataset = view(dataset)
    path = same_as_torch(dataset.with_format(form), 4, True, collate_fn=collate_fn)
    assert "columnar" in path or (form, collate_fn) == ("numpy", list), path


@pytest.mark.parametrize("odd", [[[1], [2, 3]], [], [[], []], [[1, None]] * 2, [[1, 2], None]])
@pytest.mark.parametrize("collate_fn", [transformers.default_data_collator, list])
def test_a_matrix_that_is_ragged_empty_or_has_nulls_is_left_to_datasets(odd, collate_fn):
    dataset = datasets.Dataset.from_dict({"features": [[[1, 2], [3, 4]], odd]})
    ours, theirs = (cls(dataset, collate_fn=collate_fn) for cls in (make, DataLoader))
    assert bodies.outcome(ours) == bodies.outcome(theirs)
    assert "an audit" not in ours.stats.path
