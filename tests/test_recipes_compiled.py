"""Each recipe with its own options and layout, shrunk, and compiled as on a GPU. It trains on real text.

That is the prose of Python's documentation, or the file that RECIPE_TEXT names.
"""

import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from as_on_gpu import PLAIN, train_as_on_gpu
from bases import save_base, small_tokenizer
from layouts import assert_follows
from runs import ROOT, assert_same_run, log_of, metrics, saved_steps, train, weights
from transformers import AutoModelForCausalLM

from framework import load_config

RECIPES = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml"))
RANKS = {"llama-70b": 8, "llama-8b-64k": 4, "moe-30b": 4, "moe-1b": 2, "llama-7b": 2, "summarize": 2}
"""Each axis of the recipe has a size of 2, and so has FSDP2's sharding beside them."""
BASES = {"llama-8b-64k": "llama", "summarize": "llama", "gpt2-chat": "gpt2", "mamba-fim": "mamba"}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 100, "n_embd": 32, "n_layer": 2, "n_head": 4}
SIZES |= {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHORT = ["data.seq_len=64", "train.global_batch_size=16", "train.duration=6", "schedule.warmup=2", "log.every=1"]
SHORT += ["data.validation={fraction: 0.1}", "eval.max_tokens=1024", "eval.generation.max_new_tokens=4"]
GPT2 = ("babylm", "gpt2-chat")
NO_DROPOUT = "model.overrides={attn_pdrop: 0.0, resid_pdrop: 0.0, embd_pdrop: 0.0}"


def passages():
    text = Path(path).read_text() if (path := os.environ.get("RECIPE_TEXT")) else "\n".join(topics.values())
    return [line.strip()[:90] for line in text.splitlines() if len(line.strip()) > 20][:2000]


def shrunk(recipe, folder):
    """Overrides that change the recipe's sizes and inputs, and none of its options."""
    config, overrides, lines = load_config(recipe), [*SHORT], passages()
    if recipe in BASES:
        heads = {"hidden_size": 32, "num_attention_heads": 4} if BASES[recipe] == "llama" else {}
        overrides.append(f"model.pretrained={save_base(folder / 'base', BASES[recipe], **heads)}")
    else:
        overrides += [f"model.config.{key}={size}" for key, size in SIZES.items() if key in config.model.config]
    if config.schedule.decay:
        overrides.append("schedule.decay=4")
    if config.tokenizer.pretrained:
        small_tokenizer().save_pretrained(folder / "tokenizer")
        overrides.append(f"tokenizer.pretrained={folder / 'tokenizer'}")
    sources = []
    for index, source in enumerate(config.data.sources):
        own = lines[index :: len(config.data.sources)]
        rows = ({"text": line, "article": line[:12], "highlights": line[12:30]} for line in own)
        (path := folder / f"{index}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        kept = source.model_dump(include={"name", "weight", "prompt", "completion", "template"}, exclude_none=True)
        sources.append(kept | {"path": str(path)})
    axes = [f"parallel.{axis}=2" for axis, size in config.parallel if size not in (0, 1, "auto")]
    return [*overrides, f"data.sources={json.dumps(sources)}", *axes]


def config_of(recipe, folder, *overrides):
    return load_config(recipe, ["model.compile=true", *overrides, f"run.dir={folder}"])


def each_recipe(sample):
    """CI takes a sample, on as few ranks as have its axes."""
    in_ci = [pytest.param(recipe, ranks, marks=pytest.mark.slow) for recipe, ranks in sample.items()]
    in_full = [pytest.param(recipe, RANKS.get(recipe, 1), marks=pytest.mark.matrix) for recipe in RECIPES]
    return pytest.mark.parametrize(("recipe", "ranks"), in_ci + in_full)


def assert_is_exported(config):
    """transformers reads the layers for multi-token prediction only to generate."""
    exported, report = AutoModelForCausalLM.from_pretrained(config.run.dir / "final", output_loading_info=True)
    assert not any(key for keys in report.values() for key in keys if not key.startswith("model.layers.2.")), report
    trained = {name: weight for name, weight in weights(config).items() if not name.startswith("mtp.")}
    found = exported.state_dict()
    assert trained.keys() >= dict(exported.named_parameters()).keys()
    assert all(found[name].equal(weight.to(found[name].dtype)) for name, weight in trained.items())


def assert_took_the_fast_path(recipe, config):
    blocks = 3 if recipe == "moe-1b" else 2  # The third predicts the token after the next.
    assert "chunked loss" in log_of(config) and f"{blocks} of {blocks} blocks are compiled" in log_of(config)
    assert ("documents isolated, variable-length attention" in log_of(config)) == (recipe != "mamba-fim")


@each_recipe({"llama-70b": 4, "llama-8b-64k": 2})
def test_in_fp32_it_follows_one_plain_process(tmp_path, recipe, ranks):
    overrides = [*shrunk(recipe, tmp_path), "train.precision=fp32"]
    overrides += [NO_DROPOUT] if recipe in GPT2 else []  # Compiled dropout draws other masks.
    train_as_on_gpu(ranks, config := config_of(recipe, tmp_path / "fast", *overrides))
    train(plain := config_of(recipe, tmp_path / "plain", *overrides, *PLAIN))
    assert_took_the_fast_path(recipe, config)
    assert_follows(config, plain, tolerance=1e-5)


@each_recipe({"moe-30b": 2})
def test_in_bf16_it_learns_resumes_bit_for_bit_and_exports(tmp_path, recipe, ranks):
    overrides = [*shrunk(recipe, tmp_path), "train.precision=bf16", "eval.at_start=true", "optimizer.lr=3e-3"]
    overrides += ["model.overrides={attn_pdrop: 0.0}"] if recipe in GPT2 else []  # Only a GPU's kernel has that.
    whole, stopped, resumed = (
        config_of(recipe, tmp_path / name, *overrides, f"run.stop_after_step={stop}")
        for name, stop in [("whole", "null"), ("broken", 3), ("broken", "null")]
    )
    train_as_on_gpu(ranks, whole, stopped)
    assert saved_steps(stopped)[-1] == 3
    train_as_on_gpu(ranks, resumed)
    assert_took_the_fast_path(recipe, resumed)
    assert_same_run(whole, resumed)
    assert metrics(whole)[-1]["eval/loss"] < metrics(whole)[0]["eval/loss"]
    assert_is_exported(resumed)
