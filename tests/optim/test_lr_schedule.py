"""Each schedule follows its formula, or torch's own."""

import math

import pytest
import torch
from runs import log_of, train
from step_reference import cosine

from framework import Callback, UserError
from framework.config.train import ScheduleConfig
from framework.optim.schedules import LRSchedule
from framework.progress import StepRates, Timeline


def rates(total=10, **settings):
    schedule = LRSchedule.of(ScheduleConfig(**settings), 1.0, Timeline((StepRates(100, None, 0.1),)), total, (0, 0.0))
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


def test_a_run_that_ends_in_its_warmup_is_pointed_out_and_a_cooldown_that_cannot_fall_is_refused(tiny):
    train(parent := tiny("parent", "train.duration=1"))
    assert "this run of 1 never reaches optimizer.lr" in log_of(parent)
    cooling = "train.duration=2", f"run.init_from={parent.run.dir}"
    with pytest.raises(UserError, match="starts at its floor"):
        train(tiny("child", *cooling, "schedule={name: cooldown, min_lr_ratio: 0.5}"))
    assert train(tiny("child", *cooling, "schedule={name: cooldown, min_lr_ratio: 0}"))[-1]["train/lr"] == 0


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


class AppliedRate(Callback):
    """With a constant gradient Adam moves a weight by exactly the rate, so that shows which rate was applied."""

    def on_start(self, run):
        run.model.model.norm.weight.register_hook(torch.ones_like)
        self.before = run.model.model.norm.weight[0].item()

    def on_step(self, run):
        self.before, before = run.model.model.norm.weight[0].item(), self.before
        run.log({"moved": before - self.before})


@pytest.mark.parametrize(
    ("ranks", "micro_batch", "engine"), [(1, 6, "null"), (1, 2, "null"), (2, 3, "null"), (2, 1, "zero2")]
)
def test_the_applied_rate_is_the_schedules_also_after_a_resume(tiny, ranks, micro_batch, engine):
    overrides = [f"train.micro_batch_size={micro_batch}", f"train.deepspeed={engine}", "optimizer.max_grad_norm=null"]
    for stop in (3, "null"):
        rows = train(tiny("run", *overrides, f"run.stop_after_step={stop}"), ranks, callbacks=[AppliedRate()])
    assert [row["moved"] for row in rows] == pytest.approx([cosine(step, total=8) for step in range(1, 9)], abs=2e-7)
