"""Schedules and Muon, against torch's own."""

import math

import pytest
import torch
from runs import ZERO3, assert_close, log_of, train

from framework.cluster.environment import Launch
from framework.config.schema import OptimizerConfig, ScheduleConfig
from framework.engine import World
from framework.engine.muon import Muon
from framework.optim import parameter_groups
from framework.progress import Pace
from framework.schedules import Schedule


def rates(total=10, **settings):
    schedule = Schedule.build(ScheduleConfig(**settings), 1.0, Pace(100, None, 0.1), total, (0, 0.0))
    return [schedule(step) for step in range(1, total + 1)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "constant", "warmup": "200 tokens"}, [0.5, *[1] * 9]),
        ({"name": "linear", "warmup": 1}, [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
        ({"name": "wsd", "warmup": "20%", "decay": 4, "min_lr_ratio": 0}, [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]),
        ({"warmup": 0, "min_lr_ratio": 0}, [math.cos(math.pi * step / 20) ** 2 for step in range(1, 11)]),
    ],
)
def test_a_schedule_follows_its_formula(settings, expected):
    assert rates(**settings) == pytest.approx(expected)


def test_a_run_that_ends_in_its_warmup_and_a_cooldown_that_cannot_fall_are_pointed_out(tiny):
    train(parent := tiny("parent", "train.duration=1"))
    assert "this run of 1 never reaches optimizer.lr" in log_of(parent)
    for floor, is_flat in ((0.5, True), (0, False)):
        cooling = (f"run.init_from={parent.run.dir}", f"schedule={{name: cooldown, min_lr_ratio: {floor}}}")
        train(child := tiny(f"child{floor}", "train.duration=2", *cooling))
        assert ("starts at its floor" in log_of(child)) == is_flat


@pytest.mark.parametrize("multiplier", [1, 2])
def test_warm_restarts_are_torchs(multiplier):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, multiplier, 0.1), []
    for _ in range(30):
        expected += scheduler.get_last_lr()
        optimizer.step(), scheduler.step()
    assert rates(30, name="cosine_restarts", warmup=0, first_period=3, period_multiplier=multiplier) == pytest.approx(
        expected
    )


def test_muon_moves_matrices_as_torchs_muon_does_and_the_rest_as_adamw():
    torch.manual_seed(0)
    start = [torch.randn(24, 8), torch.randn(8, 24), torch.randn(8, 24), torch.randn(30, 8)]
    ours, theirs = ([torch.nn.Parameter(tensor.clone()) for tensor in start] for _ in range(2))
    config = OptimizerConfig(name="muon", lr=0.01)
    groups = parameter_groups(dict(zip(ours, ["matrix", "matrix", "matrix", "embedding"], strict=True)), config)
    optimizers = [
        Muon(groups, config, World(Launch(), torch.device("cpu")), torch.float32),
        torch.optim.Muon(theirs[:3], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(mine)
            mine.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, other in zip(start, ours, theirs, strict=True):
        # torch orthogonalises in bf16.
        assert (mine - other).norm() < 0.02 * (other - first).norm()
    torch.testing.assert_close(ours[3], theirs[3])


@pytest.mark.parametrize("engine", ["train.deepspeed=null", "train.deepspeed=zero2_offload", ZERO3])
def test_muon_makes_the_same_update_on_every_engine_with_experts_too(tiny, engine):
    model = "model.config={model_type: mixtral, hidden_size: 12, intermediate_size: 20, num_hidden_layers: 2, "
    model += "num_attention_heads: 3, num_key_value_heads: 1, num_local_experts: 3}"
    overrides = ["optimizer.name=muon", "optimizer.muon_lr_ratio=2", model, "train.duration=5"]
    overrides.append("train.micro_batch_size=3")  # Experts are balanced within each micro-batch.
    assert_close(train(tiny("spread", engine, *overrides), 2), train(tiny("alone", *overrides)))
