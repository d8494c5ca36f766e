"""Datasets that a user passes to the Trainer."""

import random
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from runs import DROPOUT, assert_close, assert_same_run, log_of, metrics, train
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler
from transformers import AutoModelForCausalLM

from framework import Trainer
from framework.checkpoint.manifest import Checkpoint, write_manifest
from framework.system.errors import UserError

IDS = ["tokenizer.train=null", "model.config.vocab_size=50", "train.global_batch_size=2", DROPOUT]


def item(index):
    return {"input_ids": [(index * 7 + n * n) % 50 for n in range(8 + index % 5)]}


class Counting:
    """Map-style, and random on purpose."""

    def __init__(self, size):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return {"input_ids": [*item(index)["input_ids"], random.randrange(50), np.random.randint(50)]}


class Stream(IterableDataset):
    reads = 0

    def __iter__(self):
        for index in range(7):
            self.reads += 1
            yield item(index)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < 7:
            self.reads, self.position = self.reads + 1, self.position + 1
            yield item(self.position - 1)

    def state_dict(self):
        return {"position": torch.tensor(self.position), 3: (b"bytes", np.arange(2))}

    def load_state_dict(self, state):
        assert state[3][0] == b"bytes" and state[3][1].tolist() == [0, 1]
        self.position = state["position"].item()


@pytest.mark.slow
def test_ten_samples_for_three_epochs_resume_from_each_step(tiny):
    unbroken, data = tiny("unbroken", *IDS, "train.duration=3 epochs"), Counting(10)
    assert len(train(unbroken, train_data=data)) == 15
    epochs = [data.reads[-30:][start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and epochs[0] != epochs[1] != epochs[2]
    for step in range(1, 16):
        config = tiny("broken", *IDS, "train.duration=3 epochs", f"run.stop_after_step={step}")
        train(config, train_data=Counting(10))
    assert_same_run(config, unbroken)


def test_step_ten_million_takes_no_more_reads_than_step_1(tiny):
    early, late = Counting(10**9), Counting(10**9)
    config = tiny("run", *IDS, "train.duration=20M", "run.stop_after_step=1")
    train(config, train_data=early)
    folder = (config.run.dir / "checkpoints/step-00000001").rename(config.run.dir / "checkpoints/step-09999999")
    manifest = Checkpoint.open(folder).manifest
    manifest.state.progress = replace(manifest.state.progress, step=9_999_999)
    write_manifest(folder, replace(manifest, step=9_999_999))
    assert (
        train(tiny("run", *IDS, "train.duration=20M", "run.stop_after_step=10M"), train_data=late)[-1]["step"] == 10**7
    )
    assert len(late.reads) <= len(early.reads)


def hub_stream():
    return datasets.Dataset.from_list([item(n) for n in range(7)]).to_iterable_dataset()


@pytest.mark.parametrize("make", [Stream, StatefulStream, hub_stream])
def test_an_iterable_resumes_from_its_own_state_or_by_replay(tiny, make):
    unbroken = tiny("unbroken", *IDS)
    train(unbroken, train_data=make())
    train(tiny("broken", *IDS, "run.stop_after_step=5"), train_data=make())
    config, data = tiny("broken", *IDS), make()
    train(config, train_data=data)
    assert_same_run(config, unbroken)
    assert ("3 items are read again" in log_of(config)) == (make is Stream)
    if make is not hub_stream:
        assert data.reads == (9 if make is Stream else 6)


@pytest.mark.parametrize("make", [lambda: DataLoader(Stream(), batch_size=3), lambda: Counting(10)])
def test_two_ranks_see_the_batches_of_one(tiny, make):
    one, two = (tiny(name, *IDS, "train.micro_batch_size=1") for name in ("one", "two"))
    assert_close(train(two, 2, train_data=make()), train(one, train_data=make()))


def test_a_loaders_collator_is_used_and_its_padding_is_no_target(tiny):
    def pad_left(numbers):
        rows = [item(number)["input_ids"] for number in numbers]
        mask = torch.tensor([[0] * (16 - len(row)) + [1] * len(row) for row in rows])
        return {"input_ids": torch.tensor([[0] * (16 - len(row)) + row for row in rows]), "attention_mask": mask}

    collated, plain = tiny("collated", *IDS), tiny("plain", *IDS)
    train(collated, train_data=DataLoader(range(10), batch_size=4, collate_fn=pad_left))
    train(plain, train_data=DataLoader([item(n) for n in range(10)]))
    assert_same_run(collated, plain)


def test_eval_data_gives_the_loss_that_transformers_gives(tiny):
    config, held_out = tiny("run", *IDS), [item(n) for n in range(20, 25)]
    train(config, train_data=Counting(10), eval_data=held_out)
    model = AutoModelForCausalLM.from_pretrained(config.run.dir / "final")
    rows = [torch.tensor([row["input_ids"]]) for row in held_out]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    assert metrics(config)[-1]["eval/loss"] == pytest.approx(total / sum(ids.numel() - 1 for ids in rows), abs=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "train_data is empty"),
        ([{"text": "words"}], "needs input_ids.*Found the keys text"),
        ([{"input_ids": [1, 50]}], "the id 50 is outside the model's vocabulary of 50"),
        ([{"input_ids": [1, 2], "labels": [1]}], "differ in length"),
        ([{"input_ids": [[1, 2], [3, 4]]}], "must be one sequence"),
        (DataLoader([item(0)], sampler=SubsetRandomSampler([0])), "sampler is not used"),
        (iter([item(0)]), "gives no items in its pass 2"),
    ],
)
def test_unusable_data_gets_a_clear_error(tiny, data, message):
    with pytest.raises(UserError, match=message):
        Trainer(tiny("run", *IDS), train_data=data).train()


def test_a_stream_with_a_shuffle_buffer_resumes_on_the_same_items(tiny):
    train(unbroken := tiny("unbroken", *IDS), train_data=hub_stream().shuffle(seed=0, buffer_size=4))
    for stop in (2, "null"):
        config = tiny("broken", *IDS, f"run.stop_after_step={stop}")
        train(config, train_data=hub_stream().shuffle(seed=0, buffer_size=4))
    assert_same_run(config, unbroken)


def test_a_model_from_a_folder_needs_no_tokenizer(tiny):
    train(first := tiny("first", *IDS), train_data=Counting(10))
    model = AutoModelForCausalLM.from_pretrained(first.run.dir / "final")
    assert len(train(tiny("second", *IDS), model=model, train_data=Counting(10))) == 8
