"""Tiny models of the main families, as overrides of the tiny run."""

from framework.model.building.builder import ModelBuilder
from framework.model.building.placement import Placement

SMALL = "hidden_size: 16, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2"
GROUPED = f"{SMALL}, num_key_value_heads: 1, head_dim: 8"
EXPERTS = "num_experts_per_tok: 1, output_router_logits: true, router_aux_loss_coef: 0.05"
# Each family's settings, whether the chunked loss can serve it, and whether it keeps packed documents apart.
FAMILIES = {
    "llama": (GROUPED, True, True),
    "gpt2": ("n_embd: 16, n_layer: 2, n_head: 2", True, True),
    "gpt_neox": (SMALL, True, True),
    "qwen3": (GROUPED, True, True),
    "phi": (SMALL, True, True),
    "mistral": (f"{GROUPED}, sliding_window: 5", True, True),
    "opt": (
        "hidden_size: 16, ffn_dim: 24, num_hidden_layers: 2, num_attention_heads: 2, word_embed_proj_dim: 8",
        True,
        True,
    ),
    "bloom": ("hidden_size: 16, n_layer: 2, n_head: 2", True, False),
    "gemma2": (GROUPED, True, True),
    "cohere": (SMALL, True, True),
    "granite": (f"{SMALL}, logits_scaling: 4.0", True, True),
    "mixtral": (f"{GROUPED}, num_local_experts: 8, {EXPERTS}", True, True),
    "qwen3_moe": (f"{GROUPED}, num_experts: 8, moe_intermediate_size: 12, {EXPERTS}", True, True),
    "mamba": ("hidden_size: 16, num_hidden_layers: 2, state_size: 4", True, False),
    "mamba2": (
        "hidden_size: 16, num_hidden_layers: 2, state_size: 4, num_heads: 4, head_dim: 8, n_groups: 1, chunk_size: 8",
        True,
        False,
    ),
}


def family(name):
    return f"model.config={{model_type: {name}, {FAMILIES[name][0]}}}"


def built(tiny, name):
    config = tiny("run", family(name), "model.config.vocab_size=300")
    builder = ModelBuilder(config, None)
    return builder.build(Placement()).eval()
