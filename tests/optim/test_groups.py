"""Weight decay and the learning rates by role reach the parameters that they should."""

import pytest
import torch
from runs import train, weights

from framework import Callback, UserError

FAMILIES = {
    "gpt2": "{model_type: gpt2, n_embd: 12, n_layer: 1, n_head: 2}",
    "llama": "{model_type: llama, hidden_size: 12, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2}",
    "mamba": "{model_type: mamba, hidden_size: 12, num_hidden_layers: 1, state_size: 4}",
}


@pytest.mark.parametrize("decay_embeddings", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_decay_spares_biases_norms_and_state_space_parameters(tiny, family, decay_embeddings):
    before = {}

    class ZeroGradients(Callback):
        def on_start(self, run):
            for name, parameter in run.model.named_parameters():
                parameter.data.add_(1)
                parameter.register_hook(torch.zeros_like)
                before[name] = parameter.detach().clone()

    overrides = ["optimizer.weight_decay=0.5", "optimizer.lr=0.2", "schedule.warmup=1", "train.duration=1"]
    config = tiny(
        "run", f"model.config={FAMILIES[family]}", f"optimizer.decay_embeddings={decay_embeddings}", *overrides
    )
    train(config, callbacks=[ZeroGradients()])
    for name, after in weights(config).items():
        spared = name.endswith(("bias", "A_log", ".D")) or "norm" in name or "ln_" in name
        spared |= not decay_embeddings and any(word in name for word in ("wte", "wpe", "embed"))
        torch.testing.assert_close(after, before[name] * (1 if spared else 0.9), msg=name)


def test_each_role_takes_a_first_step_of_its_own_size(tiny):
    """Adam's first step is as large as the learning rate."""
    keys = ["model.config.tie_word_embeddings=false", "train.duration=1", "schedule={name: constant, warmup: 0}"]
    ratios = "embedding_lr_ratio: 8, head_lr_ratio: 0.25, norm_lr_ratio: 3, groups: [{match: '*.0.*', lr_ratio: 2}]"
    train(start := tiny("start", *keys, "optimizer.lr=0"))
    train(config := tiny("run", *keys, f"optimizer={{lr: 0.01, weight_decay: 0, {ratios}}}"))
    before = weights(start)
    for name, after in weights(config).items():
        role = 8 if "embed" in name else 0.25 if "lm_head" in name else 3 if "norm" in name else 1
        expected = 0.01 * role * (2 if ".0." in name else 1)
        assert (after - before[name]).abs().max() == pytest.approx(expected, rel=1e-3), name


def test_a_tied_head_has_no_learning_rate_of_its_own(tiny):
    with pytest.raises(UserError, match="A tied head counts as an embedding"):
        train(tiny("run", "optimizer.head_lr_ratio=0.3"))
