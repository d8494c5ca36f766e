"""Weight decay reaches the parameters that it should."""

import pytest
import torch
from runs import train, weights

from framework import Callback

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
