"""Each recipe file itself, with its size, model and data overridden."""

import json
import math
import random
import re
import runpy

import pytest
import torch
from bases import exports_of, load_strictly, save_base, small_tokenizer
from commands import figures
from runs import ROOT, assert_same_run, log_of, metrics, saved_steps, train, weights, write_corpus
from transformers import AutoTokenizer

from framework import load_config
from framework.model.building.builder import ModelBuilder

SMALL = ["data.seq_len=96", "train.global_batch_size=4", "eval.max_tokens=800", "eval.generation.max_new_tokens=4"]
SMALL += ["log.every=1"]  # So that a resume is compared at every step.


def llama(folder):
    small_tokenizer().save_pretrained(folder / "tokenizer")
    sizes = {"hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
    overrides = [f"model.config.{key}={size}" for key, size in sizes.items()]
    for index in range(4):
        corpus = write_corpus(folder / f"{index}.jsonl", seed=index)
        overrides += [f"data.sources.{index}.{key}" for key in (f"path={corpus}", "config=null", "column=text")]
    return [*overrides, f"tokenizer.pretrained={folder / 'tokenizer'}", "train.duration=3k tokens"]


def chat(folder):
    return [
        f"model.pretrained={save_base(folder / 'base', 'gpt2')}",
        f"data.sources.0.path={write_corpus(folder / 'chats.jsonl', 20)}",
        "train.micro_batch_size=2",
        "checkpoint.export_every=4",
    ]


def summarize(folder):
    """The news is a folder laid out as the hub's dataset is, so that `datasets` loads it with its config."""
    news, rng = folder / "news", random.Random(0)
    news.mkdir()
    (news / "README.md").write_text("---\nconfigs:\n- config_name: 3.0.0\n  data_files: train.jsonl\n---\n")
    articles = (" ".join(rng.choices(["rain", "sun", "wind"], k=rng.choice([2, 2, 2, 30]))) for _ in range(40))
    rows = ({"article": article, "highlights": article[:3]} for article in articles)
    (news / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = [f"data.sources.0.{key}" for key in (f"path={news}", "format=hub", "limit=20")]
    return [f"model.pretrained={save_base(folder / 'base', tie_word_embeddings=True)}", *source]


def babylm(folder):
    small_tokenizer(["<pad>"]).save_pretrained(folder / "tokenizer")
    for seed, name in enumerate(["a.train", "b.train", "a.dev"]):
        (folder / name).write_text(" ".join(random.Random(seed).choices(["look", "a", "ball\n"], k=90)))
    return [
        *(f"model.config.{size}" for size in ("n_embd=18", "n_layer=1", "n_head=3")),
        f"tokenizer.pretrained={folder / 'tokenizer'}",
        f"data.sources.0.path={folder}/*.train",
        f"data.validation.sources.0.path={folder}/*.dev",
    ]


def mamba(folder):
    (folder / "code").mkdir()
    for number in range(21):
        (folder / "code" / f"m{number}.py").write_text(f"def add_{number}(x):\n    return x + {number}\n")
    runpy.run_path(ROOT / "examples/lance_tokens.py")["write"](folder / "code", folder, small_tokenizer())
    return [
        f"model.pretrained={save_base(folder / 'base', 'mamba')}",
        f"data.sources.0.path={folder / 'train.lance'}",
        f"data.validation.sources.0.path={folder / 'validation.lance'}",
    ]


def broken_and_unbroken(recipe, folder, overrides, ranks=1):
    """The unbroken run, once a stopped one has proved the same, down to the bytes of its export."""
    whole, stopped, resumed = (
        load_config(recipe, [*SMALL, *overrides, f"run.dir={folder / name}", f"run.stop_after_step={stop}"])
        for name, stop in [("whole", "null"), ("broken", 3), ("broken", "null")]
    )
    rows = train(whole, ranks)
    train(stopped, ranks)
    assert saved_steps(stopped)[-1] == 3 < rows[-1]["step"]
    train(resumed, ranks)
    assert_same_run(whole, resumed)
    assert len({(run.run.dir / "final/model.safetensors").read_bytes() for run in (whole, resumed)}) == 1
    exported = load_strictly(whole.run.dir / "final")
    trained = {name: weight.to(exported.dtype) for name, weight in weights(whole).items()}
    torch.testing.assert_close(dict(exported.named_parameters()), trained, rtol=0, atol=0)
    return whole, exported


def events(config, kind):
    rows = map(json.loads, (config.run.dir / "events.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == kind]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "ranks", "engine"), [("llama-7b", 2, "ZeRO-3"), ("llama-1gpu", 1, "One process")])
def test_llama_pretrains_on_a_mixture_and_writes_samples(tmp_path, recipe, ranks, engine):
    config, model = broken_and_unbroken(recipe, tmp_path, llama(tmp_path), ranks)
    last = metrics(config)[-1]
    assert engine in log_of(config)
    assert last["train/lr"] == pytest.approx(config.optimizer.lr / 10)
    for source in config.data.sources:  # With max_tokens: auto each gives its share of the 32 rows, none twice.
        rows = int(re.search(rf"{source.name}: .* (\d+) rows? to train on", log_of(config))[1])
        epoch = last[f"train/{source.name}/epoch"]
        assert 0.5 <= epoch <= 1
        assert epoch * rows == pytest.approx(32 * source.weight, abs=1)
    assert [sample["prompt"] for sample in events(config, "sample")] == list(config.eval.prompts)
    assert model.config.vocab_size == 100


@pytest.mark.parametrize(
    ("recipe", "vocabulary", "parameters"),
    [
        ("llama-7b", 32000, 6_738_415_616),
        ("llama-1gpu", 32000, 341_099_520),
        ("starter", 50257, 35_397_376),
        ("llama-70b", 128256, 70_553_706_496),
        ("moe-30b", 151936, 30_532_122_624),
    ],
)
def test_fresh_models_have_the_size_that_their_recipes_state(recipe, vocabulary, parameters):
    meta_model = ModelBuilder(load_config(recipe, [f"model.config.vocab_size={vocabulary}"]), None).meta_model
    assert sum(parameter.numel() for parameter in meta_model.parameters()) == parameters


def test_plan_counts_the_parameters_that_a_token_uses():
    planned = figures("plan", "moe-30b", "tokenizer={}", "data.sources=[]", "--gpus=64", "--gpu-type=H100")
    assert planned["parameters"] - planned["active_parameters"] == 48 * (128 - 8) * 3 * 2048 * 768


def test_gpt2_chat_accumulates_in_bf16_and_exports_as_it_goes(tmp_path):
    config, model = broken_and_unbroken("gpt2-chat", tmp_path, [*chat(tmp_path), "model.compile=false"])
    first, *_, last = metrics(config)
    assert "bf16, micro-batch 2, accumulation 2" in log_of(config)
    assert last["eval/loss"] < first["eval/loss"]
    assert all(last[f"perf/{part}_seconds"] > 0 for part in ("data", "forward_backward", "optimizer"))
    assert sorted(exports_of(config)) == [f"step-{step:08d}" for step in range(4, last["step"] + 1, 4)] != []
    assert load_strictly(config.run.dir / "exports/step-00000004").dtype == model.dtype == torch.bfloat16


@pytest.mark.slow
def test_summarize_evaluates_each_epoch_and_times_each_save(tmp_path):
    config, _ = broken_and_unbroken("summarize", tmp_path, summarize(tmp_path), ranks=2)
    evaluated = [row for row in metrics(config) if "eval/loss" in row]
    assert [math.floor(row["train/epoch"] + 1e-9) for row in evaluated] == [0, 1, 2, 3]
    assert evaluated[-1]["eval/loss"] < evaluated[0]["eval/loss"]
    assert "ZeRO-3" in log_of(config)
    assert "documents isolated" in log_of(config)
    assert [save["write_seconds"] > 0 for save in events(config, "checkpoint")] == [True]


def test_starter_trains_at_another_width_than_its_base(tmp_path):
    overrides = [each for each in llama(tmp_path) if not re.match(r"model\.|data\.sources\.[1-3]", each)]
    overrides += ["model.width=64", "model.config.num_hidden_layers=1", "data.validation.fraction=0.1"]
    config, model = broken_and_unbroken("starter", tmp_path, [*overrides, "schedule.warmup=2"])
    assert (model.config.num_attention_heads, model.config.intermediate_size) == (1, 176)
    assert "NorMuon" in log_of(config) and "0.25 times model.base_width" in log_of(config)


def test_the_speedrun_stays_within_its_parameters_and_tokens():
    config = load_config("shakespeare-speedrun", ["model.config.vocab_size=66"])
    assert ModelBuilder(config, None).meta_model.num_parameters() <= 810_000
    assert (config.train.duration.amount, config.train.duration.unit) == (102_400, "tokens")


def test_babylm_fits_its_tokenizer_counts_words_and_saves_each_epoch(tmp_path):
    config, model = broken_and_unbroken("babylm", tmp_path, babylm(tmp_path))
    rows = [row for row in metrics(config) if "eval/loss" in row]
    assert [math.floor(row["train/epoch"] + 1e-9) for row in rows] == list(range(1, 11))
    assert saved_steps(config) == [row["step"] for row in rows]
    words = sum(len(file.read_text().split()) for file in tmp_path.glob("*.train"))
    assert rows[-1]["train/words"] == pytest.approx(words * rows[-1]["train/epoch"], rel=0.01)
    assert model.get_input_embeddings().num_embeddings == 100
    assert (model.config.eos_token_id, model.config.bos_token_id, model.generation_config.eos_token_id) == (1, 1, 1)


@pytest.mark.slow
def test_mamba_fim_adds_sentinels_and_restarts_its_rate(tmp_path):
    config, model = broken_and_unbroken("mamba-fim", tmp_path, mamba(tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(config.run.dir / "final")
    assert tokenizer.encode("<fim_prefix><fim_middle><fim_suffix><fim_pad>") == [100, 101, 102, 103]
    assert model.get_input_embeddings().num_embeddings == 128
    start, *rows = metrics(config)
    assert rows[-1]["eval/loss"] < start["eval/loss"]
    assert sum("train/epoch_perplexity" in row for row in rows) == 7

    # One step of warmup, and then torch's own schedule.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    epoch = math.ceil(1 / rows[0]["train/epoch"])
    reference = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, epoch, 2, eta_min=1e-6)
    for row in rows[1:]:
        assert row["train/lr"] == pytest.approx(reference.get_last_lr()[0]), row["step"]
        optimizer.step()
        reference.step()
