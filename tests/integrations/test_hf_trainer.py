"""The Hugging Face Trainer. Each check runs on one rank here, and on two under torchrun."""

import contextlib
import gc
import multiprocessing
import re

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import shim
from tests.support import Calls, Stream, assert_same, checks_in, gathered, is_before

transformers = pytest.importorskip("transformers")
FORMS = ["adopt", "decorator", "with"]


def tokens(index):
    return torch.randint(3, 50, (6,), generator=torch.Generator().manual_seed(index))


def classified(index):
    return {"input_ids": tokens(index), "labels": index % 3}


def augmented(index):
    return {"input_ids": (tokens(index) + torch.randint(9, (6,))) % 50, "labels": index % 3}


def scored(index):
    return {"input_ids": tokens(index), "labels": torch.tensor(index / 10)}


def continued(index):
    labels = tokens(index)
    labels[1 + index % 6 :] = -100  # Every sixth row has no token to predict.
    return {"input_ids": tokens(index), "labels": labels}


def bert(labels=3):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=1, num_labels=labels, initializer_range=0.5, **sizes
    )
    return transformers.BertForSequenceClassification(config)


def gpt():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


class Unsized(data.IterableDataset):
    def __init__(self, length, row):
        self.stream = Stream(length, row)

    def __iter__(self):
        return iter(self.stream)


@contextlib.contextmanager
def trainer_for(folder, form, fields=None, model=bert, train=None, evaluate=None, **arguments):
    """Yield a trainer that has been given our loaders in one of the three ways, or in none."""
    fields, seq2seq = fields or {}, "predict_with_generate" in arguments
    base = transformers.Seq2SeqTrainer if seq2seq else transformers.Trainer

    class Recording(base):
        def training_step(self, model, inputs, *args, **kwargs):
            self.seen.append(inputs["input_ids"].tolist())
            return super().training_step(model, inputs, *args, **kwargs)

    class Decorated(Recording):
        @shim.to_device_dataloader(**fields)
        def get_train_dataloader(self):
            return super().get_train_dataloader()

        @shim.to_device_dataloader(**fields | {"for_training": False})
        def get_eval_dataloader(self, *args):
            return super().get_eval_dataloader(*args)

        @shim.to_device_dataloader(**fields | {"for_training": False})
        def get_test_dataloader(self, *args):
            return super().get_test_dataloader(*args)

    defaults = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    defaults |= {"save_strategy": "no", "num_train_epochs": 2, "report_to": [], "use_cpu": True}
    defaults |= {"disable_tqdm": True, "dataloader_pin_memory": False, "learning_rate": 0.01}
    kind = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    torch.manual_seed(0)
    trainer = (Decorated if form == "decorator" else Recording)(
        model(),
        kind(str(folder), **defaults | arguments),
        train_dataset=train,
        eval_dataset=evaluate,
    )
    trainer.seen = []
    if form == "adopt":
        assert shim.adopt(trainer, **fields) is trainer
    with shim.to_device_dataloader(**fields) if form == "with" else contextlib.nullcontext():
        yield trainer


def rows_loaded(trainer):
    return sum(gathered(sum(loader.stats.rows for loader in trainer.shim.loaders)))


def check_default_options_give_the_stock_trainers_weights(folder):
    cases = [
        {"train": Calls(30, augmented), "evaluate": Calls(6, classified), "eval_strategy": "epoch"},
        {"train": Calls(30, augmented), "dataloader_num_workers": 2},
        {"train": Unsized(32, augmented), "max_steps": 6, "dataloader_num_workers": 1},
    ]
    for case in cases:
        weights = []
        for form in (None, "adopt", "with"):
            with trainer_for(folder, form, gradient_accumulation_steps=2, **case) as trainer:
                trainer.train()
            weights.append(list(trainer.model.state_dict().values()))
            assert form is None or rows_loaded(trainer) >= 48
        assert_same(weights[1], weights[0])
        assert_same(weights[2], weights[0])


def check_a_training_policy_costs_no_evaluation_row(folder):
    datasets = {"train": Calls(30, classified), "evaluate": Calls(10, classified)}
    forms = [("adopt", {"last_batch": "drop"}), ("with", {"last_batch": "drop"})]
    forms += [("with", {"for_training": True}), ("decorator", {"for_training": True})]
    for form, fields in forms:
        with trainer_for(folder, form, fields, eval_strategy="epoch", **datasets) as trainer:
            trainer.train()
            assert len(trainer.predict(Calls(30, classified)).predictions) == 30
        assert {len(batch) for batch in trainer.seen} == {4}
        assert sum(gathered(len(trainer.seen))) == {1: 14, 2: 12}[len(gathered(None))]
        assert "training loader at" in trainer.shim.report()
        assert "evaluation loader at" in trainer.shim.report()
    with trainer_for(
        folder, "adopt", per_device_eval_batch_size=8, dataloader_drop_last=True
    ) as own:
        assert len(own.predict(Calls(30, classified)).predictions) in (24, 16)


def check_padded_evaluation_equals_the_model_on_all_rows_at_once(folder):
    tasks = [(bert, classified), (lambda: bert(1), scored), (gpt, continued)]
    shapes = [(Calls, 10), (Unsized, 10), (Calls, 13), (Unsized, 13), (Calls, 3), (Calls, 8)]
    for number, (kind, length) in enumerate(shapes):
        for model, row in tasks:
            dataset, sizes = kind(length, row), set()
            form = FORMS[number % 3]
            with trainer_for(
                folder, form, {"last_batch": "pad"}, model, evaluate=dataset
            ) as trainer:
                everything = data.default_collate([row(i) for i in range(length)])
                with torch.no_grad():
                    expected = trainer.model.eval()(**everything)
                trainer.model.register_forward_pre_hook(
                    lambda _, args, inputs, sizes=sizes: sizes.add(len(inputs["input_ids"])),
                    with_kwargs=True,
                )
                result, metrics = trainer.predict(dataset), trainer.evaluate()
            assert sizes == {4}
            np.testing.assert_allclose(result.predictions, expected.logits, rtol=1e-4, atol=1e-5)
            np.testing.assert_array_equal(result.label_ids, everything["labels"])
            for loss in (result.metrics["test_loss"], metrics["eval_loss"]):
                assert loss == pytest.approx(expected.loss.item(), rel=1e-5)


def check_seq2seq_generation_is_padded_and_trimmed(folder):
    results, dataset = [], Calls(10, continued)
    arguments = {"predict_with_generate": True, "generation_max_length": 7, "train": dataset}
    for form in (None, *FORMS):
        with trainer_for(
            folder, form, {"last_batch": "pad"} if form == "adopt" else {}, t5, **arguments
        ) as trainer:
            results.append(trainer.predict(dataset))
            if form == "adopt":
                assert len(results[-1].predictions) == 10
                loss = trainer.model(**data.default_collate([continued(i) for i in range(10)])).loss
                assert results[-1].metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
            trainer.train()
        assert form is None or rows_loaded(trainer) >= 20
        np.testing.assert_array_equal(results[-1].predictions[:10], results[0].predictions[:10])
        np.testing.assert_array_equal(results[-1].label_ids[:10], results[0].label_ids[:10])


def can_resume():
    """On several CPU ranks, an older stock Trainer cannot load its own optimizer's state."""
    return len(gathered(None)) == 1 or not is_before("transformers", 5)


def check_a_resumed_run_gets_the_unbroken_runs_batches(folder):
    if not can_resume():
        return
    per_epoch = 8 // len(gathered(None))
    for form, workers in zip(FORMS, (0, 2, 0), strict=True):
        loads = multiprocessing.Value("i", 0)

        def row(index, loads=loads):
            with loads.get_lock():
                loads.value += 1
            return augmented(index)

        arguments = {
            "train": Calls(32, row),
            "num_train_epochs": 3,
            "dataloader_num_workers": workers,
        }
        with trainer_for(
            folder, form, {"seed": 1}, save_strategy="steps", save_steps=3, **arguments
        ) as whole:
            whole.train()
        assert len({str(batch) for batch in whole.seen}) == 3 * per_epoch
        for step in (3, 9, 12 if per_epoch == 8 else 6):
            loads.value = 0
            with trainer_for(folder, form, {"seed": 1}, **arguments) as trainer:
                trainer.train(str(folder / f"checkpoint-{step}"))
            assert trainer.seen == whole.seen[step:]
            assert loads.value == 4 * len(trainer.seen)
            assert rows_loaded(trainer) == sum(gathered(loads.value))
            assert_same(list(trainer.model.parameters()), list(whole.model.parameters()))


def check_a_resumed_stream_gets_the_unbroken_runs_batches(folder):
    if not can_resume():
        return
    arguments = {"train": Unsized(80, augmented), "max_steps": 8}
    with trainer_for(
        folder, "adopt", {"seed": 1}, save_strategy="steps", save_steps=3, **arguments
    ) as whole:
        whole.train()
    with trainer_for(folder, "adopt", {"seed": 1}, **arguments) as trainer:
        trainer.train(str(folder / "checkpoint-3"))
    assert trainer.seen == whole.seen[3:]
    assert rows_loaded(trainer) > 0


def check_a_stream_resumes_in_a_later_pass_without_being_read_again(folder):
    import datasets

    if is_before("transformers", 5):
        return  # Its Trainer has no method through which a stream's state could be loaded.
    ranks = len(gathered(None))

    def run(checkpoint=None):
        read = []
        table = datasets.Dataset.from_list([classified(index) for index in range(24 * ranks)])
        stream = table.to_iterable_dataset(2).map(lambda row: read.append(1) or row)
        arguments = {"max_steps": 16, "save_strategy": "steps", "save_steps": 10}
        with trainer_for(folder, "adopt", {"seed": 0}, train=stream, **arguments) as trainer:
            trainer.train(checkpoint)
        return trainer.seen, len(read)

    whole, _ = run()
    gathered(None)  # The first rank may still be saving.
    rest, read = run(str(folder / "checkpoint-10"))
    assert rest == whole[10:]
    assert read <= 4 * ranks * 11


@pytest.mark.parametrize("name", checks_in(globals()))
def test_on_one_rank(name, tmp_path):
    globals()[name](tmp_path)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", checks_in(globals()))
def test_on_two_ranks(failures, name):
    assert failures[name] == "", failures[name]


@pytest.mark.parametrize("form", FORMS)
def test_the_wait_for_data_reaches_the_logs_and_trackers(form, tmp_path):
    tracked = []

    class Tracker(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **rest):
            tracked.append(logs["data_wait_share"])

    with trainer_for(tmp_path, form, train=Calls(16, classified), logging_steps=2) as trainer:
        trainer.add_callback(Tracker())
        trainer.train()
    assert tracked == [entry["data_wait_share"] for entry in trainer.state.log_history]
    assert len(tracked) == 5
    assert all(0 < share < 1 for share in tracked)


def test_a_with_block_leaves_no_method_on_the_trainer(tmp_path):
    with trainer_for(
        tmp_path, "with", {"last_batch": "pad"}, train=Calls(8, classified)
    ) as trainer:
        before, callbacks = set(vars(trainer)), list(trainer.callback_handler.callbacks)
        trainer.train()
    assert not [name for name in set(vars(trainer)) - before if hasattr(type(trainer), name)]
    assert trainer.callback_handler.callbacks == callbacks
    assert not isinstance(trainer.get_train_dataloader(), shim.DeviceDataLoader)
    assert "16 rows" in trainer.shim.report()


def test_a_subclass_that_builds_its_own_loaders_gets_roles_too(tmp_path):
    def plain(dataset):
        return data.DataLoader(dataset, 4, collate_fn=transformers.default_data_collator)

    class Own(transformers.Trainer):
        def get_test_dataloader(self, dataset):
            return plain(dataset)

    arguments = transformers.TrainingArguments(str(tmp_path), report_to=[], use_cpu=True)
    trainer = Own(bert(), arguments)
    with shim.to_device_dataloader(for_training=True):
        assert len(trainer.predict(Calls(10, classified)).predictions) == 10
    assert rows_loaded(trainer) == 10


@pytest.mark.parametrize("persistent", [False, True])
def test_repeated_evaluation_leaks_nothing(tmp_path, persistent):
    def in_use():
        gc.collect()
        loaders = sum(issubclass(type(each), data.DataLoader) for each in gc.get_objects())
        process, lines = psutil.Process(), trainer.shim.report().count("\n")
        return loaders, process.num_fds(), len(multiprocessing.active_children()), lines

    dataset = Calls(10, classified)
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": persistent}
    with trainer_for(
        tmp_path, "adopt", {"last_batch": "pad"}, evaluate=dataset, **workers
    ) as trainer:
        counts = []
        for _ in range(8):
            trainer.evaluate(), trainer.predict(dataset)
            counts.append(in_use())
    assert counts[-1] == counts[-4]


def test_evaluations_share_a_cache(tmp_path, keeps_everything):
    fields, rows = {"cache": True, "fast_paths": False}, Calls(8, classified)
    with trainer_for(
        tmp_path, "adopt", fields, evaluate=rows, remove_unused_columns=False
    ) as trainer:
        assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    assert "cache: 8 hits" in trainer.shim.report()


def test_an_unsupported_version_gets_a_clear_message(tmp_path, monkeypatch):
    with trainer_for(tmp_path, None) as trainer:
        monkeypatch.setattr("transformers.__version__", "4.30.0")
        with pytest.raises(shim.ShimError, match=r"install 'transformers>=4.51,<6'"):
            shim.adopt(trainer)


def test_the_trainer_gets_the_processs_backend(tmp_path):
    with shim.backend("cpu") as backend, trainer_for(tmp_path, "adopt") as trainer:
        assert (trainer.backend, backend.artifact_dir) == (backend, tmp_path)


def test_prediction_through_the_training_loaders_method_keeps_every_row(tmp_path):
    class Delegating(transformers.Trainer):
        def get_test_dataloader(self, dataset):
            return self.get_train_dataloader()

    rows = Calls(10, classified)
    arguments = transformers.TrainingArguments(
        str(tmp_path), per_device_train_batch_size=4, report_to=[], use_cpu=True
    )
    trainer = shim.adopt(Delegating(bert(), arguments, train_dataset=rows), last_batch="drop")
    assert (len(trainer.predict(rows).predictions), len(trainer.get_train_dataloader())) == (10, 2)


@pytest.mark.parametrize("form", ["adopt", "with"])
@pytest.mark.parametrize("helper_is_last", [False, True])
def test_a_helper_loader_is_not_taken_for_the_training_loader(tmp_path, form, helper_is_last):
    original = transformers.Trainer.get_train_dataloader

    def get_train_dataloader(self):
        early = original(self) if helper_is_last else None
        assert len(list(data.DataLoader(range(7)))) == 7
        return early or original(self)

    with trainer_for(tmp_path, form, train=Calls(8, classified), num_train_epochs=1) as trainer:
        type(trainer).get_train_dataloader = get_train_dataloader
        trainer.train()
    rows = re.findall(r"^  (\w.*?) at (?s:.*?)batches, (\d+) rows", trainer.shim.report(), re.M)
    assert sorted(rows) == [("DataLoader", "7"), ("training loader", "8")]
