"""The validation loss of fresh models with transformers' initialisation, and with the papers' in its place.

python benchmarks/initialisation.py CORPUS.txt [--families NAME ...] [--seeds N]

The two runs of a seed have the same batches, and the same values in all other weights.
"""

import argparse
import logging
import statistics
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from balancing import train

COMMON = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32}
FAMILIES = {
    "granitemoehybrid": MAMBA2
    | {"layer_types": ["mamba", "mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 128},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128, "num_hidden_layers": 2},
    "qwen3_5_text": {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "head_dim": 16}
    | {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
    | {f"linear_num_{part}_heads": 4 for part in ("key", "value")},
    "afmoe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
}


def validation_loss(family, seed, corpus, *, corrected):
    as_transformers = nullcontext() if corrected else patch("framework.model.building.placement.correct")
    with tempfile.TemporaryDirectory() as scratch, as_transformers:
        model = {"model_type": family, **COMMON, **FAMILIES[family]}
        return train(model, seed, corpus, Path(scratch, "run"), [])["eval/loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for family in arguments.families:
        theirs, papers = (
            [validation_loss(family, seed, arguments.corpus, corrected=corrected) for seed in range(arguments.seeds)]
            for corrected in (False, True)
        )
        changes = ", ".join(f"{new - old:+.3f}" for old, new in zip(theirs, papers, strict=True))
        print(f"{family}: {statistics.mean(theirs):.3f} to {statistics.mean(papers):.3f} ({changes})", flush=True)
