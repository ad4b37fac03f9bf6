"""Adopt a Hugging Face Trainer: seeded batches, and one batch size in evaluation."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import shim

rows = [{"input_ids": torch.randint(100, (16,)), "labels": index % 2} for index in range(30)]
config = BertConfig(
    vocab_size=100, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, num_train_epochs=2, logging_steps=4, report_to=[])
    trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows)
    shim.adopt(trainer, seed=0, last_batch="pad")

    trainer.train()
    print(len(trainer.predict(rows).predictions), "predictions")
    print(trainer.shim.report())
