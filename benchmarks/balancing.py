"""How evenly fresh mixtures share out their tokens after 300 steps, and the validation loss that they reach.

python benchmarks/balancing.py CORPUS.txt [--families NAME ...] [--seeds N] [--set key=value ...]

Plain transformers counts each layer's choices on the last rows of the corpus, with the run's export.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import Trainer, load_config

EXPERTS, SEQ_LEN = 16, 128
COMMON = {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4, "num_experts_per_tok": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
SHARED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 48, "first_k_dense_replace": 0}
SHARED |= {"n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "qwen3_moe": GROUPED | {"num_experts": EXPERTS, "moe_intermediate_size": 48, "norm_topk_prob": True},
    "deepseek_v3": SHARED | LATENT | {"num_key_value_heads": 4},
    "glm4_moe": SHARED | GROUPED,
    "gpt_oss": GROUPED | {"num_local_experts": EXPERTS, "intermediate_size": 48},
}


def train(model, seed, corpus, folder, overrides):
    """The last row of metrics."""
    settings = {
        "run": {"dir": folder, "seed": seed},
        "model": {"config": model, "compile": False},
        "tokenizer": {"train": {"vocab_size": 1024}},
        "data": {"seq_len": SEQ_LEN, "sources": [{"path": corpus}], "validation": {"fraction": 0.05}},
        "train": {"duration": 300, "global_batch_size": 8},
        "optimizer": {"lr": 3e-3},
        "schedule": {"name": "wsd", "warmup": 10},
    }
    Trainer(load_config(settings, overrides)).train()
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


@torch.no_grad()
def imbalances(export, corpus):
    model, found = AutoModelForCausalLM.from_pretrained(export), []
    ids = torch.tensor(AutoTokenizer.from_pretrained(export).encode(corpus.read_text()[-100_000:], verbose=False))
    for block in model.model.layers:
        block.mlp.experts.register_forward_pre_hook(lambda _, inputs: found.append(inputs[1].flatten()))
    model(ids[-128 * SEQ_LEN :].view(-1, SEQ_LEN))
    return [float(choices.bincount().max() * EXPERTS / len(choices)) for choices in found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for family in arguments.families:
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                model = {"model_type": family, **COMMON, **FAMILIES[family]}
                row = train(model, seed, arguments.corpus, Path(scratch, "run"), arguments.set)
                held_out = max(imbalances(Path(scratch, "run/final"), arguments.corpus))
            last = f"{row['train/expert_imbalance']:.2f}" if "train/expert_imbalance" in row else "not logged"
            print(
                f"{family}, seed {seed}: validation loss {row['eval/loss']:.3f}, "
                f"worst layer {held_out:.2f} on the last rows and {last} in the last step",
                flush=True,
            )
