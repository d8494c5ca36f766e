"""What a run has decided, it keeps: its settings, its precision, its parent's step and its held-out text."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from bases import logits_of, pretrained, save_base
from commands import figures, refusal
from runs import (
    TINY,
    At,
    assert_same_run,
    curve,
    log_of,
    metrics,
    saved_steps,
    spike_after,
    train,
    weights,
    write_corpus,
)
from transformers import AutoModelForCausalLM

from framework import Trainer, UserError, load_config
from framework.checkpoint.manifest import Checkpoint

ROLLBACK = "stability.rollback={window: 4, sigma: 1000, skip_before: 3}"


def events_of(config, kind):
    events = map(json.loads, (config.run.dir / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == kind]


def precision_of(config):
    return Checkpoint.find(config.run.dir).manifest.plan.precision


@pytest.fixture
def noise(tmp_path):
    """Text whose loss is far above the corpus's, in long words."""
    rng = np.random.default_rng(0)
    texts = (" ".join("".join(rng.choice(list("abcdefghilmnorstvwy"), 30)) for _ in range(3)) for _ in range(100))
    (path := tmp_path / "noise.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.mark.parametrize("gone", ["final", "checkpoints"])
def test_other_settings_are_refused_whatever_is_left_of_a_finished_run(tiny, gone):
    train(config := tiny())
    shutil.rmtree(config.run.dir / gone)
    with pytest.raises(UserError, match=r"has finished already.*optimizer\.lr was"):
        train(tiny("run", "optimizer.lr=1e-4"))
    assert Trainer(config).train().finished


def test_two_configs_without_a_folder_do_not_share_one(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = f"data.sources.0.path={corpus}"
    train(load_config(TINY, [source, "run.stop_after_step=2"]))
    for change in ("optimizer.lr=1e-4", "train.duration=12"):
        with pytest.raises(UserError, match=r"names no run\.dir"):
            train(load_config(TINY, [source, change]))
    train(load_config(TINY, [source, "run.stop_after_step=4", "log.every=2"]))
    assert Trainer(load_config(TINY, [source, "optimizer.lr=1e-4", "run.dir=runs/default"])).train().finished


def test_a_model_that_is_passed_to_a_finished_run_gets_its_weights(tiny, tmp_path):
    config, base = tiny("run", "tokenizer={}", "train.duration=2"), save_base(tmp_path / "base")
    first, second = (AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    train(config, model=first), train(config, model=second)
    torch.testing.assert_close(logits_of(second), logits_of(first))


def test_eval_scores_only_the_text_that_the_run_held_out(tiny, tmp_path):
    path = write_corpus(tmp_path / "growing.jsonl")
    last = train(config := tiny("run", f"data.sources.0.path={path}"))[-1]
    for change in ("data.validation.fraction=0.3", "data.packing=false"):
        assert "held out than in the run" in refusal("eval", config.run.dir, change)
    moved = f"data.sources.0.path={shutil.copy(path, tmp_path / 'moved.jsonl')}"
    write_corpus(path, 400)
    for model in (config.run.dir, config.run.dir / "final"):
        assert "has other content" in refusal("eval", model)
        assert figures("eval", model, moved)["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-5)


def test_a_validation_source_that_has_changed_is_refused(tiny, tmp_path):
    held_out = f"data.validation.sources=[{{path: {write_corpus(path := tmp_path / 'valid.jsonl', 20, seed=1)}}}]"
    train(config := tiny("run", held_out, "run.stop_after_step=4"))
    write_corpus(path, 20, seed=2)
    assert "has other content" in refusal("eval", config.run.dir)
    with pytest.raises(UserError, match="give it another name"):
        train(tiny("run", held_out))
    assert Trainer(tiny("run", held_out, "data.validation.sources.0.name=new")).train().finished


@pytest.mark.parametrize("link", [os.symlink, os.link, None])
def test_a_link_to_the_training_file_is_no_validation_source(tiny, tmp_path, link):
    (tmp_path / "data").mkdir()
    path = write_corpus(tmp_path / "data/train.jsonl")
    link(path, other := tmp_path / "valid.jsonl") if link else os.symlink(path.parent, other := tmp_path / "valid")
    with pytest.raises(UserError, match="is in both the training source"):
        train(tiny("run", f"data.sources.0.path={path}", f"data.validation.sources=[{{path: {other}}}]"))


def test_a_run_keeps_the_precision_that_it_had(tiny, monkeypatch):
    train(whole := tiny("whole", "train.precision=bf16"))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    train(tiny("run", "run.stop_after_step=4"))
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION")
    train(branch := tiny("branch", f"run.init_from={tiny().run.dir}"))
    train(config := tiny())
    assert precision_of(config) == precision_of(branch) == "bf16"
    assert_same_run(config, whole)


def test_a_launcher_or_a_gpu_does_not_change_the_precision_but_the_config_does(tiny, monkeypatch):
    train(tiny("run", "run.stop_after_step=2"))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(UserError, match=r"trains in fp32.* set train\.precision=bf16"):
        train(tiny())
    train(config := tiny("run", "train.precision=bf16", "run.stop_after_step=4"))
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION")
    assert "trains in bf16, but the V100 has none" in refusal(
        "plan", config.run.dir / "config.yaml", "train.precision=auto", "--gpu-type=V100", "--gpus=1"
    )


def test_the_gpu_does_not_decide_isolation(tiny):
    """Without variable-length attention, as on a V100 or in fp32, the rows get a mask."""
    from framework.engine.hardware import Hardware
    from framework.planning.forecast import forecast

    for gpu, precision in [("V100", "fp16"), ("H100", "fp32"), ("H100", "bf16")]:
        config = tiny("run", f"train.precision={precision}")
        assert forecast(config, Hardware.of_gpu_type(gpu, 1), 0.4).plan.isolated


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["run.init_weights_only=true"]])
@pytest.mark.parametrize("loses_disk", [False, True])
def test_a_branch_that_fails_before_its_first_save_keeps_its_parents_step(tiny, s3, settings, loses_disk):
    train(parent := tiny("parent", "run.stop_after_step=2"))
    branching = f"run.init_from={parent.run.dir}", *settings
    train(whole := tiny("whole", *branching))
    with pytest.raises(ZeroDivisionError):
        train(
            config := tiny("run", *branching, f"checkpoint.mirror={s3.url}/run"), callbacks=[At(3, lambda run: 1 / 0)]
        )
    train(tiny("parent", "run.stop_after_step=4"))
    if loses_disk:
        shutil.rmtree(config.run.dir)
    shutil.move(step := parent.run.dir / "checkpoints/step-00000002", parent.run.dir / "away")
    with pytest.raises(UserError, match="step-00000002, which is gone"):
        train(config)
    shutil.move(parent.run.dir / "away", step)
    train(config)
    assert_same_run(config, whole)


@pytest.mark.parametrize("how", ["stage", "resume", "branch"])
def test_a_change_of_the_data_is_no_spike(tiny, noise, how):
    base = (
        "train.duration=40",
        "optimizer.lr=2e-2",
        "stability.rollback={window: 8, sigma: 3}",
        f"data.sources.1={{name: noise, path: {noise}, weight: 0}}",
        "data.sources.0.weight=1",
    )
    base += ("checkpoint.every=10", "eval.every=null")
    to_noise = "data.sources.0.weight=0", "data.sources.1.weight=1"
    if how == "stage":
        config = tiny("run", *base, "data.stages=[{start: 34, weights: {noise: 1}}]")
    else:
        train(first := tiny("run", *base, "run.stop_after_step=34"))
        config = (
            tiny("run", *base, *to_noise)
            if how == "resume"
            else tiny("branch", *base, *to_noise, f"run.init_from={first.run.dir}")
        )
    losses = {row["step"]: row["train/loss"] for row in train(config)}
    assert losses[35] > 3 and not events_of(config, "rollback")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["optimizer.lr=1e-4", "train.z_loss=0.1", "optimizer.weight_decay=1"])
def test_a_rollback_takes_no_step_again_under_other_settings(tiny, change):
    for every in (1, 4):
        base = ROLLBACK, "train.duration=12", f"checkpoint={{every: {every}, keep: 1}}"
        before = curve(train(tiny(f"every{every}", *base, "run.stop_after_step=7")))
        train(config := tiny(f"every{every}", *base, change), callbacks=[spike_after(8)])
        assert curve(metrics(config))[:7] == before and len(events_of(config, "rollback")) == 1
    assert_same_run(tiny("every1"), tiny("every4"))


def test_falling_back_from_damage_takes_no_step_again_under_other_settings(tiny):
    change = "optimizer.lr=1e-4"
    for name in ("whole", "run"):
        train(tiny(name, "run.stop_after_step=6"))
        train(tiny(name, change, "run.stop_after_step=7"))
    for step in (6, 7):
        (tiny().run.dir / f"checkpoints/step-{step:08d}/rank-00000.safetensors").unlink()
    with pytest.raises(UserError, match=r"had other settings up to step 6.*run\.stop_after_step=6"):
        train(tiny("run", change))
    train(tiny("run", "run.stop_after_step=6"))
    train(config := tiny("run", change)), train(whole := tiny("whole", change))
    assert_same_run(config, whole)


@pytest.mark.slow
@pytest.mark.parametrize("weights_by_stage", [("1, 0", "0, 1"), ("0, 1", "1, 0")])
@pytest.mark.parametrize("start", ["10", "50%", "200 words", "a resume"])
def test_a_duration_in_words_counts_each_mixture_at_its_own_rate(tiny, noise, weights_by_stage, start):
    first, second = (dict(zip(("text", "noise"), map(int, each.split(",")), strict=True)) for each in weights_by_stage)

    def config_with(mixture, *more):
        sources = (
            f"data.sources.0.weight={mixture['text']}",
            f"data.sources.1={{name: noise, path: {noise}, weight: {mixture['noise']}}}",
        )
        return tiny("run", *sources, "train.duration=600 words", "checkpoint={every: null}", "eval.every=null", *more)

    if start == "a resume":
        train(config_with(first, "run.stop_after_step=10"))
        rows = train(config_with(second))
    else:
        rows = train(config_with(first, f"data.stages=[{{start: {start}, weights: {json.dumps(second)}}}]"))
    assert 585 <= rows[-1]["train/words"] <= 645, "a step has up to 30 words, and rows vary"


def test_a_duration_in_tokens_counts_padded_rows_by_their_source(tiny, noise):
    sources = "data.sources.0.weight=1", f"data.sources.1={{name: noise, path: {noise}, weight: 0}}"
    stage = "data.stages=[{start: 5, weights: {noise: 1}}]"
    rows = train(tiny("run", *sources, stage, "data.packing=false", "data.seq_len=100", "train.duration=8000 tokens"))
    assert rows[-1]["train/tokens"] == pytest.approx(8300, abs=500)


@pytest.mark.parametrize("gone", [["files"], ["files", "cache"]])
def test_a_source_of_weight_0_may_be_gone(tiny, tmp_path, gone):
    old = write_corpus(tmp_path / "old.jsonl", seed=1)

    def config_of(name, weight, *more):
        sources = "data.sources.0.weight=1", f"data.sources.1={{path: {old}, weight: {weight}}}"
        return tiny(name, *sources, f"data.cache_dir={tmp_path / name}-cache", *more)

    for name in ("whole", "run"):
        train(config_of(name, 1, "run.stop_after_step=4"))
    train(whole := config_of("whole", 0))
    old.unlink()
    if "cache" in gone:
        shutil.rmtree(tmp_path / "run-cache")
    train(config := config_of("run", 0))
    torch.testing.assert_close(weights(config), weights(whole), rtol=0, atol=0)
    assert (
        ("cache" in gone) == ("no longer scored" in log_of(config)) == (curve(metrics(config)) != curve(metrics(whole)))
    )
    assert figures("plan", config.run.dir / "config.yaml")["steps"] == 8
    assert Trainer(config_of("new", 0)).train().finished


@pytest.mark.parametrize(
    ("start", "ranks", "change"),
    [
        ([], 1, "data.fim={}"),
        (["model.config.tie_word_embeddings=false", "parallel.fsdp=true"], 2, "tokenizer.add_tokens=[moon, bird]"),
        (["model.lora={r: 2}"], 1, "data.fim={}"),
    ],
)
@pytest.mark.slow
def test_a_branch_may_add_tokens(tiny, tmp_path, start, ranks, change):
    start = [*start, *(pretrained(save_base(tmp_path / "base")) if "lora" in "".join(start) else ())]
    train(parent := tiny("parent", *start, "run.stop_after_step=4"), ranks)
    branching = *start, change, f"run.init_from={parent.run.dir}"
    train(still := tiny("still", *branching, "optimizer.lr=0"), ranks)
    grown, before = weights(still), weights(parent)
    assert sum(each.numel() for each in grown.values()) > sum(each.numel() for each in before.values())
    torch.testing.assert_close(
        {name: grown[name][: len(each)] for name, each in before.items()}, before, rtol=0, atol=0
    )
    train(tiny("run", *branching, "run.stop_after_step=6"), ranks)
    train(config := tiny("run", *branching), ranks), train(whole := tiny("whole", *branching), ranks)
    assert_same_run(config, whole)
    assert metrics(config)[0]["step"] == 5 and saved_steps(config)[-1] == 8


def test_a_run_keeps_its_parent_unless_that_has_moved(tiny, tmp_path):
    for name in ("one", "two"):
        train(tiny(name, "run.stop_after_step=1"))
    train(tiny("run", f"run.init_from={tmp_path / 'one'}"))
    for other in (tmp_path / "two", "null"):
        with pytest.raises(UserError, match=r"run\.init_from was"):
            train(tiny("run", f"run.init_from={other}"))
    assert train(tiny("run", f"run.init_from={(tmp_path / 'one').rename(tmp_path / 'moved')}"))
