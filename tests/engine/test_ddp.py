"""What the ranks send to each other without ZeRO."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from runs import assert_close, metrics, train
from spies import During
from step_reference import WHOLE_BATCH, llama, plain_loop, uneven_rows
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework import Trainer
from framework.engine import ddp
from framework.system.errors import UserError


def test_buckets_leave_in_fp32_while_the_last_backward_pass_runs(tiny):
    config = tiny("run", "train.duration=3", "train.precision=bf16", "train.micro_batch_size=1")

    def work():
        sent, original, ddp.BUCKET_VALUES = [], dist.all_reduce, 1000

        def all_reduce(tensor, *others, **named):
            if named.get("group") in (None, dist.group.WORLD):  # The watchdog has a group of its own.
                sent.append((tensor.dtype, tensor.numel(), torch._C._current_graph_task_id() >= 0))
            return original(tensor, *others, **named)

        Trainer(config, callbacks=[During(3, patch.object(dist, "all_reduce", all_reduce))]).train()
        return sent

    mine, theirs = on_ranks(2, work)
    assert mine == theirs
    gradients = [(dtype, in_backward) for dtype, size, in_backward in mine if size > 10]
    assert len(gradients) > 4 and set(gradients) == {(torch.float32, True)}
    # The step before asks for the requests and the 2 ranks' times, and this one sums all of its statistics at once.
    assert [size for _, size, _ in mine if size <= 10] == [4 + 2, 5 + 2]


class Branches(nn.Module):
    """Which of two layers a micro-batch reaches depends on its first token."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(8, 6), nn.Linear(6, 8)
        self.layers, self.reentrant = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)]), reentrant

    def forward(self, ids):
        layer, hidden = self.layers[int(ids[0, 0]) % 2], self.embedding(ids)
        return self.head(checkpoint(layer, layer(hidden), use_reentrant=True) if self.reentrant else layer(hidden))


ROWS = [{"input_ids": [first, 3, 4, 5, first + 1]} for first in (0, 0, 0, 1, 2, 2, 4, 6)]
SMALL_BATCHES = ["tokenizer.train=null", "train.global_batch_size=4", "train.micro_batch_size=1"]


def test_ranks_that_reach_different_weights_follow_one_process(tiny):
    config = tiny("two", *SMALL_BATCHES)

    def work():
        ddp.BUCKET_VALUES = 1
        Trainer(config, model=Branches(), train_data=ROWS).train()

    on_ranks(2, work)
    assert_close(metrics(config), train(tiny("one", *SMALL_BATCHES), model=Branches(), train_data=ROWS))


def test_a_gradient_that_comes_after_its_bucket_may_have_left_is_refused(tiny):
    with pytest.raises(UserError, match="use_reentrant=False"):
        train(tiny("run", *SMALL_BATCHES), 2, model=Branches(reentrant=True), train_data=ROWS)


def test_all_ranks_start_from_the_first_ones_weights(tiny):
    config = tiny("run", "tokenizer.train=null", *WHOLE_BATCH)

    def work():
        import os

        model = llama()
        model.model.norm.weight.data += int(os.environ["RANK"])
        Trainer(config, model=model, train_data=uneven_rows()).train()

    on_ranks(2, work)
    assert_close(metrics(config), plain_loop(llama(), uneven_rows()))
