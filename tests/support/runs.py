"""Tiny runs, and reading what they leave."""

import json
import random
from pathlib import Path

import pytest
import torch
from ranks import on_ranks

from framework import Callback, Trainer, load_config
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import DTYPES_BY_NAME
from framework.distributed.regions import Region
from framework.engine import TensorShard
from framework.system.run_folder import RunFolder

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
TINY = Path(__file__).with_name("tiny.yaml")
ZERO3 = f"train.deepspeed={TINY.with_name('zero3_tight.json')}"
"""ZeRO-3 that keeps nothing gathered, since a tiny model would otherwise hide a hang."""
DROPOUT = "model.config.attention_dropout=0.2"
OF_EXPERTS = ("train/router_loss", "train/expert_imbalance", "train/mtp_loss")
ENDLESS = ["train.duration=1M", "checkpoint.every=null", "eval.every=null"]


def released_keys(place):
    """The keys that fixtures/interface.txt lists for an output."""
    lines = (FIXTURES / "interface.txt").read_text().splitlines()
    return {line.rpartition(": ")[2] for line in lines if line.startswith(f"output of {place}: ")}


def write_corpus(path, documents=300, seed=0):
    rng = random.Random(seed)
    words = [["the cat", "a dog", "my friend"], ["sees", "likes", "follows"], ["the moon", "a bird", "the river"]]
    texts = (
        " ".join(" ".join(map(rng.choice, words)) + "." for _ in range(rng.randint(1, 3))) for _ in range(documents)
    )
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def tiny_config(folder, corpus, *overrides):
    return load_config(TINY, [f"run.dir={folder}", f"data.sources.0.path={corpus}", *overrides])


def train(config, ranks=1, **given):
    """Train, and return the rows of metrics. Several ranks, DeepSpeed and FSDP2 get processes of their own."""
    if ranks == 1 and not (config.train.deepspeed or config.parallel.uses_fsdp):
        Trainer(config, **given).train()
    else:
        on_ranks(ranks, lambda: Trainer(config, **given).train())
    return metrics(config)


def metrics(config):
    return [json.loads(line) for line in (config.run.dir / "metrics.jsonl").read_text().splitlines()]


def curve(rows):
    """The rows without what depends on the clock."""
    return [{key: value for key, value in row.items() if not key.startswith(("perf/", "checkpoint/"))} for row in rows]


def assert_close(rows, expected, tolerance=1e-5, more=OF_EXPERTS):
    assert [row["step"] for row in rows] == [row["step"] for row in expected]
    for row, other in zip(rows, expected, strict=True):
        for key in {"train/loss", "train/grad_norm", "eval/loss", "train/lr", *more} & other.keys():
            assert row[key] == pytest.approx(other[key], abs=tolerance, rel=0), (row["step"], key, row[key], other[key])


def assert_same_run(config, other):
    """Bit for bit: every row of metrics, and every weight and moment."""
    assert curve(metrics(config)) == curve(metrics(other))
    torch.testing.assert_close(saved_tensors(config.run.dir), saved_tensors(other.run.dir), rtol=0, atol=0)


def weights(config):
    """Those of the newest checkpoint."""
    reader = CheckpointReader(Checkpoint.find(config.run.dir))
    return {name: reader.weight(name) for name in reader.weights}


def saved_tensors(folder):
    """The weights and the moments of a run's newest checkpoint, by key."""
    checkpoint, shards = Checkpoint.find(folder), []
    for key, entry in checkpoint.manifest.tensors.items():
        values = torch.empty(entry["shape"], dtype=DTYPES_BY_NAME[entry["dtype"]])
        shards.append(
            TensorShard(*key.split("/"), tuple(values.shape), values.view(-1), Region.flat(0, values.numel()))
        )
    CheckpointReader(checkpoint).load(shards)
    return {shard.key: shard.values.view(shard.shape) for shard in shards}


def saved_steps(config):
    return sorted(int(path.name[5:]) for path in (config.run.dir / "checkpoints").glob("step-*"))


def samples(config):
    events = map(json.loads, (config.run.dir / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "sample"]


def log_of(config):
    return (config.run.dir / "train.log").read_text()


class At(Callback):
    """Calls `action(run)` after `step`, on one rank or on all."""

    def __init__(self, step, action, rank=None):
        self.step, self.action, self.rank = step, action, rank

    def on_step(self, run):
        if run.step == self.step and self.rank in (None, run.rank):
            self.action(run)


def spike_after(step):
    """Makes the next step's loss count as a spike, once, under a rollback window of 4."""
    return At(step, lambda run: run.state.rollbacks or setattr(run.state, "recent_losses", [0.0] * 4))


class LastStep(Callback):
    def on_end(self, run):
        self.step = run.step


def last_step(config, *callbacks):
    last = LastStep()
    Trainer(config, callbacks=[*callbacks, last]).train()
    return last.step


def is_training(config):
    return lambda: any(RunFolder(config.run.dir).metrics)
