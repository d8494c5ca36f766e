"""Runs that are split along one axis or two, beside the same run in one process.

`python tests/support/layouts.py` tries every family on each axis, and prints the table in docs/families.md.
"""

import json
import logging
import random
import resource
import sys
import tempfile
from pathlib import Path

import environment  # noqa: F401
import families
import torch
from bases import small_tokenizer
from ranks import Exited, on_ranks
from runs import OF_EXPERTS, ZERO3, assert_close, metrics, saved_tensors, write_corpus
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from framework import Trainer, UserError, load_config

AXES = {
    "fsdp": (2, ["parallel.fsdp=true"]),
    "sequence": (2, ["parallel.sequence=2"]),
    "tensor": (2, ["parallel.tensor=2"]),
    "expert": (2, ["parallel.expert=2"]),
    "pipeline": (2, ["parallel.pipeline=2"]),
}
LAYOUTS = AXES | {
    "fsdp on 3": (3, ["parallel.fsdp=true"]),
    "replicate": (2, ["parallel.replicate=2"]),
    "sequence on 4": (4, ["parallel.sequence=4"]),
    "sequence, ddp": (4, ["parallel.sequence=2"]),
    "sequence, zero1": (4, ["parallel.sequence=2", "train.deepspeed=zero1"]),
    "sequence, zero2": (4, ["parallel.sequence=2", "train.deepspeed=zero2"]),
    "sequence, zero3": (4, ["parallel.sequence=2", ZERO3]),
    "sequence, fsdp": (4, ["parallel.sequence=2", "parallel.fsdp=true"]),
    "sequence, replicate": (4, ["parallel.sequence=2", "parallel.replicate=2"]),
    "sequence, tensor": (4, ["parallel.sequence=2", "parallel.tensor=2"]),
    "sequence, expert": (4, ["parallel.sequence=2", "parallel.expert=4"]),
    "fsdp, replicate": (4, ["parallel.replicate=2"]),
    "fsdp, tensor": (4, ["parallel.tensor=2"]),
    "fsdp, expert": (4, ["parallel.expert=2"]),
    "replicate, tensor": (4, ["parallel.replicate=2", "parallel.tensor=2"]),
    "replicate, expert": (4, ["parallel.replicate=2", "parallel.expert=2"]),
    "tensor, expert": (4, ["parallel.tensor=2", "parallel.expert=4"]),
    "pipeline, interleaved": (2, ["parallel.pipeline=2", "parallel.interleave=2"]),
    "pipeline on 4": (4, ["parallel.pipeline=4"]),
    "pipeline, fsdp": (4, ["parallel.pipeline=2", "parallel.interleave=2"]),
    **{
        f"pipeline, {axis}": (4, ["parallel.pipeline=2", f"parallel.{axis}=2"])
        for axis in ("replicate", "sequence", "tensor", "expert")
    },
}
ON_TWO_RANKS = {
    "ddp": ["train.micro_batch_size=4"],
    "zero1": ["train.deepspeed=zero1", "train.micro_batch_size=1"],
    "zero2": ["train.deepspeed=zero2"],
    "zero3": [ZERO3, "model.gradient_checkpointing=true"],
    **{name: LAYOUTS[name][1] for name in (*AXES, "replicate")},
}
CLIP = 0.05
# Four heads, of which two may share their keys, and windows that are shorter than a row.
SIZES = {
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size": 101,
    r"num_attention_heads|n_heads?|num_heads|.*coder_attention_heads": 4,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|lru_width|out_hidden_size": 32,
    r"(global_|attention_)?head_dim|d_head|kv_channels": 8,
    r"sliding_window": 5,
}
SIZES |= {pattern: size for pattern, size in families.SIZES.items() if pattern not in SIZES}


def save_family(name, folder, **changes):
    keys = families.small(CONFIG_MAPPING[name], SIZES) | changes
    if name == "mamba2":
        keys["num_heads"] = 8
    if name.startswith("gemma4"):  # With 512 channels a head, rounding makes even one process differ from itself.
        keys.get("text_config", keys)["global_head_dim"] = 8
    config = CONFIG_MAPPING[name](**keys | ({"num_key_value_heads": 4} if "kv_lora_rank" in keys else {}))
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 30e6, "it is not small"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # A fresh model's attention is so near to uniform that its faults do not show.
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return folder


def config_of(folder, name, *overrides):
    """Packed documents and examples, whose prompts are masked, in micro-batches that accumulate and are clipped."""
    if not (pairs := folder / "pairs.jsonl").exists():
        write_corpus(folder / "text.jsonl", 60)
        rng = random.Random(0)
        sums = [(rng.randrange(10 ** rng.randint(1, 6)), rng.randrange(100)) for _ in range(200)]
        pairs.write_text("".join(json.dumps({"q": f"{a}+{b}=", "a": str(a + b)}) + "\n" for a, b in sums))
    sources = [{"name": "text", "path": folder / "text.jsonl", "weight": 1}]
    sources.append({"name": "pairs", "path": pairs, "prompt": "q", "completion": "a", "weight": 1})
    settings = {
        "run": {"dir": folder / name},
        "model": {"pretrained": folder / "base"},
        "data": {"seq_len": 32, "sources": sources, "validation": {"fraction": 0.1}, "cache_dir": folder / "cache"},
        "train": {"duration": 3, "global_batch_size": 24, "micro_batch_size": 2},
        # Adam's usual epsilon makes a full step of a gradient that is nothing but rounding, as a key's bias has.
        "optimizer": {"lr": 3e-3, "eps": 1e-6, "max_grad_norm": CLIP},
        "schedule": {"warmup": 0},
        "eval": {"max_tokens": 7 * 32 * 2},
        "log": {"every": 1},
    }
    return load_config(settings, overrides)


def train_each(ranks, configs, timeout=280):
    """One set of processes trains them all, which saves starting it again."""
    on_ranks(ranks, lambda: [Trainer(config).train() for config in configs], timeout)


def assert_follows(config, alone, tolerance=1e-5, more=OF_EXPERTS):
    assert_close(metrics(config), metrics(alone), tolerance, more)
    found, expected = saved_tensors(config.run.dir), saved_tensors(alone.run.dir)
    assert found.keys() == expected.keys()
    for kind in {key.partition("/")[0] for key in expected}:
        keys = [key for key in expected if key.startswith(f"{kind}/")]
        floor = 1e-5 * max(expected[key].double().norm() for key in keys)
        for key in keys:
            error = (found[key].double() - expected[key]).norm()
            assert error <= 1e-3 * expected[key].double().norm() + floor, (key, error)


def verdicts(name, folder):
    """What becomes of a family on each axis: "equal", "refused" or "WRONG", with the cause."""

    def quietly(work):
        def run():
            logging.disable(logging.CRITICAL)
            resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
            return work()

        return run

    def reference():
        try:
            save_family(name, folder / "base")
            Trainer(config_of(folder, "alone")).train()
        except Exception as error:  # noqa: BLE001 - The cause is reported.
            return repr(error)

    try:
        (failure,) = on_ranks(1, quietly(reference), timeout=40)
    except (AssertionError, Exited) as error:  # It is too slow or too large, even at this size.
        failure = repr(error)
    if failure:
        return dict.fromkeys(AXES, ("untested", failure))
    results = {}
    for axis, (ranks, overrides) in AXES.items():
        config = config_of(folder, axis, *overrides)
        try:
            on_ranks(ranks, quietly(lambda config=config: Trainer(config).train()))
            # Among so many runs, rounding sends some token to another expert, which shows in the loads.
            assert_follows(config, config_of(folder, "alone"), more=())
            results[axis] = "equal", ""
        except Exception as error:  # noqa: BLE001 - The cause is reported.
            results[axis] = "refused" if isinstance(error, UserError) else "WRONG", repr(error)
    return results


def main(names):
    table = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results = verdicts(name, Path(folder))
        for axis, (verdict, cause) in results.items():
            print(name, axis, verdict, " ".join(cause.split())[:400], file=sys.stderr, flush=True)
        table.setdefault(tuple(verdict for verdict, _ in results.values()), []).append(f"`{name}`")
    words = {"equal": "yes", "refused": "no", "untested": "?", "WRONG": "WRONG"}
    for row, members in sorted(table.items()):
        print(f"| {' | '.join(map(words.get, row))} | {', '.join(members)} |")
    return any("WRONG" in row for row in table)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
