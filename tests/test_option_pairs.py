"""Options that work alone also work together. A seeded choice of runs holds every pair of their values."""

import itertools
import os
import random

import pytest
import torch
from as_on_gpu import PLAIN, train_as_on_gpu
from layouts import assert_follows, config_of, save_family
from runs import ZERO3, assert_close, log_of, metrics, saved_tensors, train

OPTIONS = {
    "engine": {
        "one": [],
        "ddp": [],
        "zero1": ["train.deepspeed=zero1"],
        "zero2": ["train.deepspeed=zero2"],
        "zero3": [ZERO3],
        "fsdp": ["parallel.fsdp=true"],
    },
    "axis": {
        "whole": [],
        **{axis: [f"parallel.{axis}=2"] for axis in ("sequence", "replicate", "tensor", "expert", "pipeline")},
    },
    "compile": {"eager": ["model.compile=false"], "compiled": ["model.compile=true"]},
    "recompute": {
        "kept": [],
        "recomputed": ["model.gradient_checkpointing=true"],
        "selective": ["model.gradient_checkpointing=selective"],
    },
    "precision": {name: [f"train.precision={name}"] for name in ("fp32", "bf16")},
    "optimizer": {name: [f"optimizer.name={name}"] for name in ("adamw", "muon")},
    "weights": {"full": [], "lora": ["model.lora={r: 2, targets: [q_proj, v_proj, o_proj]}"]},
    "family": {"llama": [], "qwen3_moe": []},
}


def is_allowed(run):
    if {"replicate", "tensor", "expert", "pipeline"} & set(run) and "fsdp" not in run:
        return False
    return not ({"sequence", "one"} <= set(run) or {"expert", "llama"} <= set(run))


def pairs_of(run):
    return set(itertools.combinations(run, 2))


def covering_runs(seed):
    """Each run has as many as it can of the pairs that the earlier ones lack."""
    runs = [run for run in itertools.product(*OPTIONS.values()) if is_allowed(run)]
    random.Random(seed).shuffle(runs)
    pairs = {run: pairs_of(run) for run in runs}
    missing = set().union(*pairs.values())
    while missing:
        yield (run := max(runs, key=lambda run: len(pairs[run] & missing)))
        missing -= pairs[run]


RUNS = list(covering_runs(int(os.environ.get("PAIRS_SEED", 0))))
SAMPLE = 3


@pytest.mark.parametrize(
    "run",
    [pytest.param(run, marks=pytest.mark.slow if at < SAMPLE else pytest.mark.matrix) for at, run in enumerate(RUNS)],
    ids="-".join,
)
def test_each_pair_of_options_follows_one_plain_process(tmp_path, run):
    save_family(run[-1], tmp_path / "base", **{"router_aux_loss_coef": 0.1} if "qwen3_moe" in run else {})
    overrides = [each for values, value in zip(OPTIONS.values(), run, strict=True) for each in values[value]]
    config, plain = config_of(tmp_path, "run", *overrides), config_of(tmp_path, "plain", *overrides, *PLAIN)
    train_as_on_gpu(1 if "one" in run else 2, config)
    train(plain)
    assert "documents isolated, variable-length attention" in log_of(config)
    if "compiled" in run:  # The graphs around split experts cannot go inside a selective checkpoint.
        whole = "1 of 1 block" if "pipeline" in run else "2 of 2 blocks"  # A stage counts its own.
        assert f"{'0 of 2 blocks' if {'expert', 'selective'} <= set(run) else whole} are compiled" in log_of(config)
    if "fp32" in run:
        assert_follows(config, plain)
        return
    assert_close(metrics(config), metrics(plain), tolerance=3e-2)
    saved = [saved_tensors(each.run.dir) for each in (config, plain)]
    keys = [key for key in saved[1] if key.startswith(("exp_avg/", "momentum/"))]
    found, expected = (torch.cat([tensors[key].flatten() for key in keys]) for tensors in saved)
    assert (found - expected).norm() < 0.1 * expected.norm()
