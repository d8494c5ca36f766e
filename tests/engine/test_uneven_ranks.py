"""Ranks that use different weights in one step: each engine follows one process, or refuses."""

import pytest
import torch
from runs import assert_close, train, weights
from tiny_families import family
from torch import nn

from framework import UserError
from framework.planning.preflight import check

SMALL_BATCHES = ["tokenizer.train=null", "train.global_batch_size=4", "train.micro_batch_size=1", "train.duration=4"]
LAYERDROP = [family("opt"), "model.config.layerdrop=0.5", "train.micro_batch_size=3"]
ROWS = [{"input_ids": [first, 3, 4, 5, first + 1]} for first in (0, 0, 0, 1, 2, 2, 4, 6)]


class Branches(nn.Module):
    """Which of two blocks of one size a micro-batch calls depends on its first token."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(8, 6)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(6, 6)) for _ in range(2)])
        self.head = nn.Linear(6, 8)

    def forward(self, ids):
        return self.head(self.blocks[int(ids[0, 0]) % 2](self.embedding(ids)))


@pytest.mark.parametrize("engine", ["train.deepspeed=zero2", "parallel.fsdp=true"])
def test_an_engine_that_would_mix_up_the_blocks_stops_before_it_saves(tiny, engine):
    config = tiny("run", *SMALL_BATCHES, engine, "checkpoint.every=2")
    with pytest.raises(UserError, match="used different weights"):
        train(config, 2, model=Branches(), train_data=ROWS)
    assert not list(config.run.dir.glob("checkpoints/step-*"))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 5e-3)])
def test_zero1_follows_one_process(tiny, precision, tolerance):
    settings = [*SMALL_BATCHES, f"train.precision={precision}"]
    two, one = tiny("two", *settings, "train.deepspeed=zero1"), tiny("one", *settings)
    assert_close(
        train(two, 2, model=Branches(), train_data=ROWS), train(one, model=Branches(), train_data=ROWS), tolerance
    )
    if precision == "fp32":  # In bf16, Adam turns the rounding of a tiny gradient into a whole step.
        torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=tolerance)


def test_layerdrop_follows_one_process_under_zero1(tiny):
    assert_close(train(tiny("two", *LAYERDROP, "train.deepspeed=zero1"), 2), train(tiny("one", *LAYERDROP)))


@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_layerdrop_is_refused_on_the_login_node_under_later_stages(tiny, stage):
    with pytest.raises(UserError, match="under LayerDrop"):
        check(tiny("run", *LAYERDROP, f"train.deepspeed={stage}"), nodes=1, ranks_per_node=2)
