"""The collators that fine-tuning uses, over Arrow and traced datasets. torch's is the oracle."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import shim
from tests.fastpaths.bodies import dataset_of, outcome, path_if_same
from tests.support import make

datasets, hf, tokenizers = map(pytest.importorskip, ("datasets", "transformers", "tokenizers"))


def small_tokenizer(side="right"):
    words = {word: n for n, word in enumerate(["[PAD]", "[MASK]", "[CLS]", *"abcdefghi"])}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]")),
        **{f"{name}_token": f"[{name.upper()}]" for name in ("pad", "mask", "cls")},
        padding_side=side,
    )


@functools.cache
def t5():
    sizes = {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes)
    )


def sft(tokenizer, **arguments):
    trl = pytest.importorskip("trl.trainer.sft_trainer")
    collator = trl.DataCollatorForLanguageModeling(tokenizer.pad_token_id)
    vars(collator).update(arguments)  # An older release lacks some, and ignores them.
    return collator


COLLATORS = {
    "causal": functools.partial(hf.DataCollatorForLanguageModeling, mlm=False),
    "masked": functools.partial(hf.DataCollatorForLanguageModeling, mlm_probability=0.4),
    "seeded": functools.partial(hf.DataCollatorForLanguageModeling, mlm_probability=0.4, seed=3),
    "seq2seq": hf.DataCollatorForSeq2Seq,
    "with a model": lambda tokenizer, **more: hf.DataCollatorForSeq2Seq(tokenizer, t5(), **more),
    "fixed": functools.partial(hf.DataCollatorForSeq2Seq, padding="max_length", max_length=6),
    "tokens": functools.partial(hf.DataCollatorForTokenClassification, label_pad_token_id=-1),
    "padding": hf.DataCollatorWithPadding,
    "sft": sft,
}
NEEDS_LABELS = ("seq2seq", "with a model", "fixed", "tokens")


def arrow(columns, form=None):
    return datasets.Dataset.from_dict(columns).with_format(form)


def traced(columns, row="rows[i]"):
    body = f"return {{key: {row} for key, rows in self.columns.items()}}"
    return dataset_of(body, len(columns["input_ids"]), columns=hf.BatchEncoding(columns))


FORMS = {
    "arrow": arrow,
    "torch": functools.partial(arrow, form="torch"),
    "numpy": functools.partial(arrow, form="numpy"),
    "lists": traced,
    "tensors": functools.partial(traced, row="torch.tensor(rows[i])"),
    "arrays": functools.partial(traced, row="np.array(rows[i], 'i4')"),
    "joined": lambda columns: data.ConcatDataset([arrow(columns), arrow(columns).shuffle(0)]),
}


def lists_of(lengths, below=12):
    rng = np.random.default_rng(0)
    return [rng.integers(below, size=length).tolist() for length in lengths]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", COLLATORS)
def test_each_collator_has_a_fast_path_over_each_kind_of_dataset(name, form):
    lengths = [3, 1, 5, 2, 2, 6, 4, 1, 3, 5]
    columns = {"input_ids": lists_of(lengths), "attention_mask": [[1] * n for n in lengths]}
    columns |= {"labels": lists_of(lengths, 5)} if name in NEEDS_LABELS else {}
    path = path_if_same(lambda: (FORMS[form](columns), COLLATORS[name](small_tokenizer())), 4, True)
    assert ", columnar ->" in path


def test_any_columns_give_torchs_batches_errors_and_draws():
    paths = []
    compare_generated_columns(paths)
    assert sum(", columnar ->" in path for path in paths) > len(paths) / 5


@settings(max_examples=250)
@given(
    name=st.sampled_from(list(COLLATORS)),
    form=st.sampled_from(list(FORMS)),
    side=st.sampled_from(["left", "right"]),
    multiple=st.sampled_from([None, 4]),
    lengths=st.lists(st.sampled_from([3, 3, 3, 1, 2, 5, 7, 0]), min_size=6, max_size=9),
    others=st.dictionaries(
        st.sampled_from(
            [
                *("attention_mask", "special_tokens_mask", "token_type_ids", "assistant_masks"),
                *("completion_mask", "labels", "label", "extra"),
            ]
        ),
        st.sampled_from(["same", "same", "same", "reversed", "last differs", "number", "float"]),
        max_size=3,
    ),
    is_wrapped=st.booleans(),
)
def compare_generated_columns(paths, name, form, side, multiple, lengths, others, is_wrapped):
    kinds = {
        "same": lists_of(lengths, 2),
        "reversed": lists_of(lengths[::-1]),
        "last differs": lists_of([*lengths[:-1], lengths[-1] + 1], 2),
        "number": lengths,
        "float": [[0.5] * length for length in lengths],
    }
    others = ({"labels": "same"} if name in NEEDS_LABELS else {}) | others
    columns = {"input_ids": lists_of(lengths)} | {key: kinds[kind] for key, kind in others.items()}

    def build():
        collator = COLLATORS[name](small_tokenizer(side), pad_to_multiple_of=multiple)
        if is_wrapped:
            wanted = ["input_ids", "attention_mask", "labels", "label"]
            collator = hf.trainer_utils.RemoveColumnsCollator(collator, wanted)
        return FORMS[form](columns), collator

    paths.append(path_if_same(build, 3))


@pytest.mark.parametrize("name", ["masked", "seeded"])
@pytest.mark.parametrize("workers", [0, 2])
def test_masks_are_drawn_as_torch_does_and_as_the_seed_says(name, workers):
    def build():
        return arrow({"input_ids": lists_of(range(1, 25))}), COLLATORS[name](small_tokenizer())

    assert ", columnar ->" in path_if_same(build, 4, True, num_workers=workers)
    runs = []
    for is_fast in (True, False):
        dataset, collator = build()
        options = {"seed": 0, "fast_paths": is_fast}
        runs.append(
            outcome(make(dataset, 4, collate_fn=collator, num_workers=workers, options=options), 2)
        )
    assert runs[0] == runs[1]


TEXTS = [" ".join(["A loader feeds the model."] * count) for count in (1, 4, 2, 9, 3, 1, 6, 2)]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("distilbert/distilgpt2", "causal"),
        ("distilbert/distilgpt2", "sft"),
        ("distilbert/distilbert-base-uncased", "masked"),
        ("distilbert/distilbert-base-uncased", "tokens"),
        ("google-t5/t5-small", "seq2seq"),
    ],
)
def test_with_real_tokenizers(model, name):
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(model)
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    columns = dict(tokenizer(TEXTS, text_target=TEXTS[::-1] if name == "seq2seq" else None))
    if name == "tokens":
        columns["labels"] = lists_of(map(len, columns["input_ids"]), 9)
    for form in ("arrow", "tensors"):
        built = FORMS[form](columns), COLLATORS[name](tokenizer, pad_to_multiple_of=8)
        assert ", columnar ->" in path_if_same(lambda built=built: built, 3, True)


def test_the_trainer_takes_the_fast_path_through_its_wrapper_and_learns_the_same(tmp_path):
    columns = {"input_ids": lists_of(range(2, 14)), "unused": list(range(12))}
    weights = []
    for adopt in (lambda trainer: trainer, shim.adopt):
        torch.manual_seed(0)
        config = hf.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=1)
        quiet = {"report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        trainer = hf.Trainer(
            hf.GPT2LMHeadModel(config),
            hf.TrainingArguments(str(tmp_path), per_device_train_batch_size=4, **quiet),
            COLLATORS["causal"](small_tokenizer()),
            FORMS["tensors"](columns),
        )
        adopt(trainer).train()
        weights.append([each.tolist() for each in trainer.model.parameters()])
    assert weights[0] == weights[1]
    assert ", columnar ->" in trainer.shim.report()


@pytest.mark.parametrize(
    "collator", [hf.default_data_collator, COLLATORS["padding"](small_tokenizer())]
)
@pytest.mark.parametrize(
    ("early", "late"),
    [
        ({"input_ids": [2, 3], "labels": [0, 1]}, {"input_ids": [2, 3], "labels": [0.1, 0.9]}),
        ({"input_ids": [2], "label_ids": [0.5, 0]}, {"input_ids": [2], "label_ids": [0, 0.5]}),
        ({"input_ids": (2, 3)}, {"input_ids": (2,)}),
    ],
)
def test_later_rows_of_another_kind_give_what_they_do_under_torch(collator, early, late):
    def rows(*rows):
        return dataset_of("return self.rows[i]", len(rows), rows=list(rows))

    path_if_same(lambda: (rows(early, early, late, early), collator), 2)
    path_if_same(lambda: (data.ConcatDataset([rows(early, early), rows(late, late)]), collator), 2)
