"""The learning rate as a pure function of the step, and the loss scale that keeps fp16's gradients in range."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from framework.config.train import ScheduleConfig
from framework.config.values import Span
from framework.progress import Timeline
from framework.system.errors import UserError


@dataclass(frozen=True)
class LRSchedule:
    """A learning rate that reaches `peak` at step `warmup`, holds until `hold`, and falls to `floor` at `total`."""

    name: str
    peak: float
    floor: float
    warmup: int
    hold: int
    total: int
    first_period: int = 0
    period_multiplier: int = 1
    clock: Callable[[int], float] = float
    """Where a step lies in the cycles' unit, counted in steps of the first stage."""

    @classmethod
    def of(cls, config: ScheduleConfig, peak: float, timeline: Timeline, total: int, branch: tuple[int, float]) -> Self:
        """The schedule of a run of `total` steps. `branch` is the step and the rate at which it left its parent."""
        floor = peak * config.min_lr_ratio
        if config.name == "cooldown":
            step, lr = branch
            return cls(config.name, lr, min(floor, lr), 0, step, total)
        warmup = hold = timeline.steps(config.warmup, "schedule.warmup", total)
        if config.name == "constant":
            hold = total
        elif config.name == "wsd":
            hold = max(warmup, total - timeline.last_steps(config.decay or Span(20, "%"), "schedule.decay", total))
        if not config.first_period:
            return cls(config.name, peak, floor, warmup, hold, total)
        cycle = config.first_period, "schedule.first_period", total
        period = Timeline(timeline.rates[:1]).steps(*cycle)
        clock = partial(_in_first_stage_steps, timeline, timeline.per_step(*cycle))
        return cls(config.name, peak, floor, warmup, hold, total, period, config.period_multiplier or 1, clock)

    @classmethod
    def check(
        cls, config: ScheduleConfig, peak: float, timeline: Timeline, total: int, branch: tuple[int, float]
    ) -> None:
        """Refuse a schedule that would have to be cut to fit."""
        schedule = cls.of(config, peak, timeline, total, branch)
        if config.name == "cooldown" and schedule.floor == schedule.peak > 0:
            raise UserError(
                f"The cooldown starts at its floor, {schedule.peak:.2e}, and would stay. Lower schedule.min_lr_ratio."
            )
        decay = (
            timeline.last_steps(config.decay, "schedule.decay", total) if config.name == "wsd" and config.decay else 0
        )
        if decay > total - schedule.warmup >= 0:
            raise UserError(
                f"schedule.decay is {decay:,} steps, but only {total - schedule.warmup:,} follow the warmup. Shorten "
                "one of the two."
            )

    @property
    def flaw(self) -> str | None:
        """Why the learning rate will not do what the schedule's name says."""
        if self.warmup <= self.total:
            return None
        return (
            f"schedule.warmup is {self.warmup:,} steps, so this run of {self.total:,} never reaches optimizer.lr. "
            "Shorten it, such as to 10%."
        )

    def __call__(self, step: int) -> float:
        if step <= self.warmup:
            return self.peak * step / self.warmup
        if step <= self.hold:
            return self.peak
        if self.first_period:
            done = self._cycle(self.clock(step - 1) - self.clock(self.hold))
        else:
            done = (step - self.hold) / (self.total - self.hold)
        left = (1 + math.cos(math.pi * done)) / 2 if self.name.startswith("cosine") else 1 - done
        return self.floor + (self.peak - self.floor) * left

    def _cycle(self, steps: float) -> float:
        """How much of the present cycle is over. Each cycle starts at the peak."""
        period = self.first_period
        while steps >= period and self.period_multiplier > 1:
            steps, period = steps - period, period * self.period_multiplier
        return steps % period / period


def _in_first_stage_steps(timeline: Timeline, rates: list[float], step: int) -> float:
    return sum(steps * (rate / rates[0]) for steps, rate in zip(timeline.lengths(step), rates, strict=True))


@dataclass(frozen=True)
class LossScale:
    """fp16's loss scale. The trainer keeps it for every engine, so that a checkpoint carries it between them."""

    value: float = 2.0**16
    window: int | None = 1000
    """The scale doubles after this many finite steps in a row. None keeps it fixed."""
    floor: float = 1.0
    hysteresis: int = 1
    """The scale halves from this overflow on, counted since it last doubled."""
    finite_steps: int = 0
    overflows: int = 0

    def resumed_from(self, saved: "LossScale | None") -> Self:
        """This rule, at the point that a checkpoint has reached."""
        if saved is None or self.window is None:
            return self
        return replace(self, value=saved.value, finite_steps=saved.finite_steps, overflows=saved.overflows)

    def after(self, finite: bool) -> Self:
        if self.window is None:
            return self
        if not finite:
            value = max(self.value / 2, self.floor) if self.overflows + 1 >= self.hysteresis else self.value
            return replace(self, value=value, finite_steps=0, overflows=self.overflows + 1)
        if self.finite_steps + 1 >= self.window:
            return replace(self, value=self.value * 2, finite_steps=0, overflows=0)
        return replace(self, finite_steps=self.finite_steps + 1)
