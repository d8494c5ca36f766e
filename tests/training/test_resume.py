"""A run is the same run, wherever it was stopped and whatever it resumes on."""

import json
import logging
import os
import shutil

import pytest
import torch
from ranks import on_ranks
from runs import (
    DROPOUT,
    ZERO3,
    assert_close,
    assert_same_run,
    curve,
    log_of,
    metrics,
    saved_steps,
    train,
    weights,
    write_corpus,
)

from framework import Callback, Trainer
from framework.checkpoint.manifest import Checkpoint
from framework.system.errors import UserError

GPT2 = "model.config={model_type: gpt2, n_embd: 18, n_layer: 2, n_head: 3, n_positions: 24}"
"""It has dropout of its own."""


def stopped_at(tiny, steps, *overrides, ranks=1, name="broken", **given):
    for step in [*steps, "null"]:
        config = tiny(name, *overrides, f"run.stop_after_step={step}")
        train(config, ranks, **given)
    return config


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, [GPT2, "train.micro_batch_size=2", "log.every=2"]),
        (3, [DROPOUT]),
        (2, [DROPOUT, "train.deepspeed=zero2", "model.gradient_checkpointing=true"]),
        (2, [GPT2, ZERO3]),
        (2, [DROPOUT, "train.precision=bf16"]),
        *(
            pytest.param(2, [DROPOUT, "train.precision=bf16", *settings], marks=pytest.mark.slow)
            for settings in (
                *([f"train.deepspeed={name}"] for name in ("zero1", "zero2", "zero3")),
                ["train.deepspeed=zero3_offload", "checkpoint.background=false"],
                ["train.deepspeed=zero2_offload", "optimizer.name=muon"],
            )
        ),
    ],
)
def test_a_stopped_run_is_bit_equal_to_an_unbroken_one(tiny, ranks, overrides):
    unbroken = tiny("unbroken", *overrides)
    train(unbroken, ranks)
    assert_same_run(stopped_at(tiny, [3], *overrides, ranks=ranks), unbroken)


def test_dropout_is_on_in_those_runs(tiny):
    assert train(tiny("with", DROPOUT))[0]["train/loss"] != train(tiny("without"))[0]["train/loss"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_one_run_passes_through_four_layouts_on_the_unbroken_curve(tiny, optimizer):
    common = ["train.duration=12", f"optimizer.name={optimizer}"]
    unbroken = tiny("unbroken", *common)
    train(unbroken)
    layouts = [
        (3, 2, ZERO3),
        (6, 1, "train.micro_batch_size=2"),
        (9, 3, "train.deepspeed=zero1"),
        (12, 2, "train.deepspeed=zero2"),
    ]
    for (stop, ranks, layout), stage in zip(layouts, [3, 0, 1, 2], strict=True):
        config = tiny("moved", *common, layout, f"run.stop_after_step={stop}")
        train(config, ranks)
        manifest = Checkpoint.find(config.run.dir).manifest
        assert (manifest.step, manifest.plan.ranks, manifest.plan.zero_stage) == (stop, ranks, stage)
    assert_close(metrics(config), metrics(unbroken))
    torch.testing.assert_close(weights(config), weights(unbroken), atol=1e-5, rtol=0)


def test_a_rank_writes_only_its_own_share(tiny):
    config = tiny("run", ZERO3, "train.duration=1")
    train(config, 3)
    sizes = [file.stat().st_size for file in (config.run.dir / "checkpoints/step-00000001").glob("*.safetensors")]
    assert len(sizes) == 3 and max(sizes) < 1.1 * min(sizes)
    manifest = Checkpoint.find(config.run.dir).manifest
    (layout,) = manifest.tensors["exp_avg/model.norm.weight"]["layouts"]
    assert manifest.layouts[layout] == [[0, 0, 6], [1, 6, 6], [2, 12, 6]]


def test_the_fp16_loss_scale_goes_from_one_engine_to_another(tiny):
    def on_deepspeed(config):
        import deepspeed

        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        Trainer(config).train()

    class Overflow(Callback):
        def on_start(self, run):
            run.model.model.norm.weight.register_hook(lambda grad: grad * (torch.inf if run.step < 2 else 1))

    train(tiny("run", "train.precision=fp16", "run.stop_after_step=3"), callbacks=[Overflow()])
    config = tiny("run", "train.precision=fp16", "train.deepspeed=zero2")
    on_ranks(2, lambda: on_deepspeed(config))
    assert [row["train/loss_scale"] for row in metrics(config)] == [2**16, 2**15, *[2**14] * 6]


def test_skipped_steps_stay_skipped_through_two_resumes(tiny):
    unbroken = tiny("unbroken", "train.skip_steps=[[4, 6]]")
    rows = train(unbroken)
    assert [row["step"] for row in rows if "train/loss" in row] == [1, 2, 3, 7, 8]
    train(tiny("broken", "train.skip_steps=[[4, 6]]", "run.stop_after_step=2"))
    assert_same_run(stopped_at(tiny, [5]), unbroken)


def test_each_source_goes_on_from_its_own_position_when_the_mixture_changes(tiny, tmp_path):
    seen = []

    class Record(Callback):
        def on_start(self, run):
            run.model.register_forward_pre_hook(
                lambda model, _, kw: (
                    seen.extend(map(run.tokenizer.decode, kw["input_ids"])) if model.training else None
                ),
                with_kwargs=True,
            )

    def source(letter, weight):
        path = tmp_path / f"{letter}.txt"
        path.write_text("".join(f"{letter}{number:03d}" for number in range(400)) + "abc" * 20)
        return f"{{name: {letter}, path: {path}, weight: {weight}}}"

    def run(name, sources, stop):
        seen.clear()
        overrides = [f"data.sources=[{', '.join(sources)}]", "data.validation=null", "eval.every=null"]
        train(tiny(name, *overrides, "train.duration=20", f"run.stop_after_step={stop}"), callbacks=[Record()])
        return list(seen)

    def of(letter, rows):
        return [row for row in rows if row.count(letter) in (5, 6) and "abc" not in row]

    alone = run("alone", [source("a", 1), source("b", 0)], 10)
    rows = run("mixed", [source("a", 1), source("b", 1)], 4)
    later = run("mixed", [source("a", 2), source("b", 1), source("c", 1)], 12)
    assert of("a", rows + later) == of("a", alone)[: len(of("a", rows + later))]
    assert len(set(of("b", rows + later))) == len(of("b", rows + later)) > len(of("b", rows))
    assert len(of("a", later)) > 1.5 * len(of("c", later)) > 0
    assert "data.sources.0.weight was 1.0, and is 2.0" in (tmp_path / "mixed/train.log").read_text()


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_says_so_and_changes_nothing(tiny, caplog):
    config = tiny()
    train(config)
    before = snapshot(config.run.dir)
    with caplog.at_level(logging.INFO):
        train(config)
    assert "has finished already, at step 8" in caplog.text
    for change in ("optimizer.lr=1e-4", "checkpoint.export_precision=bf16", "checkpoint.export_every=4"):
        with pytest.raises(UserError, match=f"would not get these changes: {change.partition('=')[0]} was"):
            train(tiny("run", change))
    assert snapshot(config.run.dir) == before


def test_a_finished_run_can_be_extended_and_keeps_its_earlier_model(tiny):
    train(tiny("run", "schedule.name=constant"))
    longer, unbroken = (tiny(name, "schedule.name=constant", "train.duration=12") for name in ("run", "unbroken"))
    train(longer)
    train(unbroken)
    assert_same_run(longer, unbroken)
    assert (longer.run.dir / "exports/final-step-00000008/model.safetensors").exists()
    assert "train.duration was 8, and is 12" in log_of(longer)


def test_a_run_that_lost_its_checkpoints_does_not_start_again_over_its_final_model(tiny):
    config = tiny()
    train(config)
    shutil.rmtree(config.run.dir / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        train(tiny("run", "train.duration=12"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.config.intermediate_size=40", "the model's intermediate_size was 37, and is 40"),
        ("model.config.rms_norm_eps=0.1", "the model's rms_norm_eps was 1e-06, and is 0.1"),
        ("tokenizer.train.kind=bpe", "the tokenizer's training.kind was char, and is bpe"),
        ("tokenizer.add_tokens=[moon]", "the tokenizer's size was"),
        ("data.sources.0.limit=100", "the corpus: source 'text' has other content"),
        ("run.seed=1", "run.seed was 0, and is 1"),
        ("train.global_batch_size=4", "train.global_batch_size was 6, and is 4"),
        ("data.seq_len=16", "data.seq_len was 24, and is 16"),
        ("optimizer.name=muon", "optimizer.name was adamw, and is muon"),
        ("train.duration=2", "train.duration is 2 steps, but the run is at step 3"),
    ],
)
def test_a_resume_as_another_run_is_refused_by_name(tiny, change, message):
    config = tiny("run", "run.stop_after_step=3")
    rows = train(config)
    written = (config.run.dir / "config.yaml").read_text()
    with pytest.raises(UserError, match=message):
        train(tiny("run", change))
    assert (metrics(config), saved_steps(config), (config.run.dir / "config.yaml").read_text()) == (rows, [3], written)


def test_an_edited_corpus_is_refused_and_a_moved_one_is_not(tiny, tmp_path):
    path = write_corpus(tmp_path / "first.jsonl")
    train(tiny("run", f"data.sources.0.path={path}", "run.stop_after_step=3"))
    moved = shutil.copy(path, tmp_path / "moved.jsonl")
    write_corpus(path, seed=1)
    with pytest.raises(UserError, match="source 'text' has other content"):
        train(tiny("run", f"data.sources.0.path={path}"))
    os.rename(tmp_path / "run", tmp_path / "renamed")
    config, unbroken = tiny("renamed", f"data.sources.0.path={moved}", "checkpoint.keep=1"), tiny("unbroken")
    train(config)
    train(unbroken)
    assert_same_run(config, unbroken)


def test_a_new_rate_takes_effect_and_is_logged(tiny):
    train(tiny("run", "schedule.name=constant", "run.stop_after_step=3"))
    config = tiny("run", "schedule.name=constant", "optimizer.lr=1e-4")
    assert [row["train/lr"] for row in train(config)][2:4] == [3e-3, 1e-4]
    assert "optimizer.lr was 0.003, and is 0.0001" in log_of(config)


def test_a_branch_goes_on_like_its_parent_and_leaves_it_untouched(tiny):
    parent = tiny("parent", DROPOUT)
    rows, before = train(parent), snapshot(parent.run.dir)
    branch = stopped_at(tiny, [6], DROPOUT, f"run.init_from={parent.run.dir}/checkpoints/step-00000004", name="branch")
    assert curve(metrics(branch))[:4] == curve(rows[4:])
    assert snapshot(parent.run.dir) == before


def test_a_cooldown_falls_from_the_parents_rate(tiny):
    parent = tiny("parent", "schedule.name=constant", "train.duration=100", "run.stop_after_step=4")
    train(parent)
    overrides = [f"run.init_from={parent.run.dir}", "schedule.name=cooldown", "schedule.min_lr_ratio=0"]
    rows = metrics(stopped_at(tiny, [6], *overrides))
    assert [(row["step"], row["train/lr"]) for row in rows] == [
        (5 + n, pytest.approx(3e-3 * (3 - n) / 4)) for n in range(4)
    ]


def test_a_branch_of_the_weights_alone_starts_at_step_1_on_other_data(tiny, tmp_path):
    parent = tiny("parent", "train.duration=30")
    trained = train(parent)
    other = [f"data.sources.0.path={write_corpus(tmp_path / 'other.jsonl', seed=1)}", "data.seq_len=16", ZERO3]
    with pytest.raises(UserError, match="init_weights_only=true"):
        train(tiny("refused", f"run.init_from={parent.run.dir}", *other))
    rows = train(tiny("child", f"run.init_from={parent.run.dir}", "run.init_weights_only=true", *other), 2)
    assert rows[0]["step"] == 1 and rows[0]["train/loss"] < trained[0]["train/loss"] - 0.3


def test_a_checkpoint_of_a_newer_format_is_refused_and_left_alone(tiny):
    config = tiny("run", "run.stop_after_step=5")
    train(config)
    path = config.run.dir / "checkpoints/step-00000005/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    with pytest.raises(UserError, match=r"format version 4, and this release reads up to version 3\. Upgrade"):
        train(tiny())
    assert saved_steps(config) == [4, 5]


def test_a_chosen_micro_batch_is_kept_when_more_would_fit(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("framework.training.planner.micro_batches", lambda *_: [1, 2])
        train(tiny("run", "run.stop_after_step=3"))
    config = tiny()
    train(config)
    assert log_of(config).count("micro-batch 2, accumulation 3") == 2


@pytest.mark.parametrize("name", ["model/weights.txt", "config.yaml"])
def test_a_first_start_replaces_nothing_of_the_users(tiny, name):
    config = tiny()
    (path := config.run.dir / name).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(UserError, match="which no run has made"):
        train(config)
    assert snapshot(config.run.dir).keys() == {path} and path.read_text() == "mine"


def test_a_resume_from_other_pretrained_weights_is_refused(tiny):
    bases = [tiny(f"base{seed}", f"run.seed={seed}", "train.duration=1") for seed in (0, 1)]
    for base in bases:
        train(base)
    first, other = (f"model.pretrained={base.run.dir / 'final'}" for base in bases)
    train(tiny("run", first, "run.stop_after_step=2"))
    with pytest.raises(UserError, match="the model's first weights was"):
        train(tiny("run", other))


def test_an_evaluation_at_each_start_doubles_no_row(tiny):
    class EvaluateFirst(Callback):
        def on_start(self, run):
            run.request_evaluate()

    train(unbroken := tiny("unbroken", "log.every=2"), callbacks=[EvaluateFirst()])
    assert_same_run(stopped_at(tiny, [2, 5], "log.every=2", callbacks=[EvaluateFirst()]), unbroken)
