"""The columns of a user's dataset are used or named."""

import pytest
import torch
import torch.nn.functional as F
from bases import IDS, SIZES
from loss_reference import ITEMS, LABELS, WHOLE_BATCH, Bigrams, plain_loop
from runs import assert_close, log_of, train
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
)


@pytest.mark.parametrize("positions", [torch.arange(20) % 7, torch.arange(20) + 50, 3 * torch.arange(20)])
def test_a_datasets_positions_are_honoured_and_other_columns_are_named_once(tiny, positions):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=100, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **SIZES["gpt2"]))
    options = {"position_ids": positions.expand(2, -1), "use_cache": False}
    expected = plain_loop(model, lambda model: model(IDS, labels=LABELS, **options).loss)
    items = [item | {"position_ids": positions, "weight": 2} for item in ITEMS]
    assert_close(train(config := tiny("run", *WHOLE_BATCH), model=model, train_data=items), expected)
    assert log_of(config).count("the column 'weight' is not used") == 1


def test_positions_that_a_module_cannot_take_are_named(tiny):
    items = [item | {"position_ids": torch.arange(20) % 7} for item in ITEMS]
    train(
        config := tiny("run", *WHOLE_BATCH), model=Bigrams(lambda self, x, y: F.cross_entropy(x, y)), train_data=items
    )
    assert "'position_ids' is not used, because the model's forward takes none" in log_of(config)
