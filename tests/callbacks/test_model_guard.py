"""A callback cannot change how the model trains."""

import pytest
import torch
from loss_reference import ITEMS, WHOLE_BATCH, llama
from runs import DROPOUT, At, assert_same_run, train
from torch import nn
from transformers import LlamaForCausalLM

from framework import Callback, UserError


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_start", "on_step", "on_evaluate", "on_save"])
def test_dropout_is_back_on_after_a_callback_has_evaluated(tiny, hook):
    evaluating = type("Evaluating", (Callback,), {hook: lambda self, run: run.model.eval()})
    train(plain := tiny("plain", DROPOUT))
    train(config := tiny("run", DROPOUT), callbacks=[evaluating()])
    assert_same_run(config, plain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.model.norm.requires_grad_(True), "unfroze model.norm.weight"),
        (lambda model: model.lm_head.requires_grad_(False), "froze lm_head.weight"),
        (lambda model: setattr(model.lm_head, "weight", nn.Parameter(torch.zeros(100, 18))), "replaced lm_head.weight"),
    ],
)
def test_a_callback_that_changes_what_trains_fails_at_once(tiny, change, message):
    model = llama(LlamaForCausalLM.forward)
    model.model.norm.requires_grad_(False)
    with pytest.raises(UserError, match=f"At step 1 a callback {message}"):
        train(
            tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS, callbacks=[At(1, lambda run: change(run.model))]
        )
