"""The DeepSpeed and Accelerate files that people bring from tutorials."""

import json

import pytest
from commands import pretrain, refusal
from runs import TINY, assert_close, log_of, train

from framework import Trainer, UserError

AUTO = dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"), "auto")
AUTO |= {"train_micro_batch_size_per_gpu": "auto", "steps_per_print": 5, "wall_clock_breakdown": False}
AUTO |= {"optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}}
WARMUP = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
OFFLOAD = {"device": "cpu", "pin_memory": False}
LIKE_TRANSFORMERS = AUTO | {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "amp": {"enabled": "auto", "opt_level": "auto"},
    "scheduler": {"type": "WarmupLR", "params": WARMUP},
    "zero_optimization": {"stage": 2, "allgather_bucket_size": 2e5, "reduce_bucket_size": 2e5, "overlap_comm": True},
}
LIKE_ALPACA = AUTO | {
    "bfloat16": {"enabled": "auto"},
    "amp": {"enabled": False},
    "scheduler": {"type": "WarmupDecayLR", "params": WARMUP | {"total_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD, "sub_group_size": 1e9}
    | {"reduce_bucket_size": "auto", "stage3_max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9},
}


@pytest.fixture
def with_json(tmp_path):
    def override(settings):
        (tmp_path / "ds.json").write_text(json.dumps(settings))
        return f"train.deepspeed={tmp_path / 'ds.json'}"

    return override


@pytest.mark.parametrize(
    "settings",
    [LIKE_TRANSFORMERS, pytest.param(LIKE_ALPACA, marks=pytest.mark.matrix), {"scheduler": {"type": "WarmupLR"}}],
)
def test_a_scheduler_without_numbers_gives_way_to_the_runs_schedule(tiny, with_json, settings):
    assert_close(
        train(config := tiny("run", with_json(settings), "train.duration=4")), train(tiny("plain", "train.duration=4"))
    )
    assert "gives way to the run's schedule, cosine" in log_of(config)


@pytest.mark.parametrize(
    ("kind", "numbers", "overrides", "message"),
    [
        (
            "WarmupLR",
            {"warmup_min_lr": 0, "warmup_max_lr": 3e-3, "warmup_num_steps": 2},
            ["schedule.name=constant"],
            "",
        ),
        (
            "WarmupCosineLR",
            {"total_num_steps": 8, "warmup_num_steps": 2, "cos_min_ratio": 0.1},
            ["schedule.warmup=25%"],
            "",
        ),
        ("WarmupDecayLR", {"total_num_steps": 8}, ["schedule={name: linear, min_lr_ratio: 0}"], ""),
        (
            "WarmupDecayLR",
            {"total_num_steps": 8},
            ["schedule.name=linear"],
            "Set schedule.name=linear schedule.min_lr_ratio=0",
        ),
        ("WarmupLR", {"warmup_max_lr": 3e-3}, [], "Set schedule.name=constant"),
        ("WarmupLR", {"warmup_max_lr": 0.1}, [], "warmup_max_lr to 0.1, but optimizer.lr is 0.003"),
        ("WarmupLR", {"warmup_num_steps": 2}, ["schedule.warmup=1k tokens"], "but schedule.warmup is 1000 tokens"),
        ("WarmupLR", {"warmup_type": "log"}, [], "our warmup is linear"),
        ("OneCycle", {"cycle_max_lr": 3e-3}, [], "which `schedule` does not have"),
    ],
)
def test_a_scheduler_with_numbers_must_agree_with_the_runs_schedule(
    corpus, with_json, caplog, kind, numbers, overrides, message
):
    scheduler = with_json({"scheduler": {"type": kind, "params": numbers}})
    command = ("submit", TINY, f"data.sources.0.path={corpus}", scheduler, *overrides, "--dry-run")
    if message:
        assert message in refusal(*command)
    else:
        pretrain(*command)
        assert "its scheduler agrees" in caplog.text


def test_autotp_is_pointed_to_our_own_key(tiny, with_json):
    with pytest.raises(UserError, match=r"set parallel\.tensor"):
        Trainer(tiny("run", with_json({"tensor_parallel": {"autotp_size": 2}}))).train()


@pytest.mark.parametrize(
    ("variables", "overrides", "expected"),
    [
        ({"FSDP_SHARDING_STRATEGY": "NO_SHARD", "FSDP_RESHARD_AFTER_FORWARD": "true"}, [], {}),
        ({"FSDP_RESHARD_AFTER_FORWARD": "hybrid_shard", "GROUP_WORLD_SIZE": "4"}, [], {"fsdp": True, "replicate": 4}),
        ({"PARALLELISM_CONFIG_TP_SIZE": "2"}, ["parallel.sequence=3"], {"fsdp": True, "tensor": 2, "sequence": 3}),
        ({"PARALLELISM_CONFIG_TP_SIZE": "2"}, ["parallel.tensor=3"], "makes parallel.tensor 2"),
        ({"FSDP_OFFLOAD_PARAMS": "true"}, [], "zero3_offload"),
        ({}, ["train.deepspeed=zero2"], "set train.deepspeed=null"),
    ],
)
def test_each_setting_of_accelerates_fsdp_is_taken_or_refused(tiny, monkeypatch, variables, overrides, expected):
    for name, value in {"ACCELERATE_USE_FSDP": "true", **variables}.items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            Trainer(tiny("run", *overrides))
    else:
        assert Trainer(tiny("run", *overrides)).config.parallel.model_dump(exclude_defaults=True) == expected
