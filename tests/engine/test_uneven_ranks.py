"""Ranks that use different weights in one step: each engine follows one process, or refuses."""

import pytest
import torch
from runs import assert_close, train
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


def test_zero1_in_bf16_follows_one_process(tiny):
    settings = [*SMALL_BATCHES, "train.precision=bf16"]
    rows = train(tiny("two", *settings, "train.deepspeed=zero1"), 2, model=Branches(), train_data=ROWS)
    assert_close(rows, train(tiny("one", *settings), model=Branches(), train_data=ROWS), tolerance=5e-3)


@pytest.mark.parametrize("stage", ["zero1", "zero2", "zero3"])
def test_layerdrop_is_refused_on_the_login_node(tiny, stage):
    with pytest.raises(UserError, match="under LayerDrop"):
        check(tiny("run", *LAYERDROP, f"train.deepspeed={stage}"), nodes=1, ranks_per_node=2)
