"""How far a run has come, and how spans in other units convert to steps."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

from framework.config.values import Span
from framework.system import limits
from framework.system.errors import UserError

# Sums and quotients of floats may fall just short of the integer that they equal.
_SLACK = 1e-9


class UncountedUnitError(UserError):
    """A span is in words or epochs, of which the data has no count."""


@dataclass(frozen=True)
class Progress:
    """Totals since the run began."""

    step: int = 0
    tokens: int = 0
    words: float = 0.0
    epochs: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class StepRates:
    """The average amount per step, or None if the data has no count of it."""

    tokens: float
    words: float | None
    epochs: float | None


@dataclass(frozen=True)
class Timeline:
    """The rates of each stretch of a run. It converts between steps and the other units, for a run without skips.

    A stretch begins with each of `train.stages`, and wherever the mixture changes.
    """

    rates: tuple[StepRates, ...]
    starts: tuple[int, ...] = (0,)
    """The number of steps before each stretch."""
    stage_starts: tuple[int, ...] = (0,)
    """The number of steps before each stage."""

    def then(self, start: int, rates: StepRates) -> Self:
        """With these rates after `start` steps."""
        kept = bisect_left(self.starts, start)
        if kept and self.rates[kept - 1] == rates:
            return replace(self, rates=self.rates[:kept], starts=self.starts[:kept])
        return replace(self, rates=(*self.rates[:kept], rates), starts=(*self.starts[:kept], start))

    def stage_of(self, step: int) -> int:
        return max(0, bisect_left(self.stage_starts, step) - 1)

    def rates_at(self, step: int) -> StepRates:
        return self.rates[max(0, bisect_left(self.starts, step) - 1)]

    def lengths(self, step: int) -> list[int]:
        """How many of the steps up to `step` each stretch has."""
        return _lengths(self.starts, step)

    def stage_lengths(self, step: int) -> list[int]:
        return _lengths(self.stage_starts, step)

    def planned(self, step: int) -> Progress:
        stages = list(zip(self.lengths(step), self.rates, strict=True))
        tokens, words, epochs = (
            sum(steps * (getattr(rates, unit) or 0) for steps, rates in stages)
            for unit in ("tokens", "words", "epochs")
        )
        return Progress(step, round(tokens), words, epochs)

    def steps(self, span: Span, key: str, total: int = 0) -> int:
        """The first step that reaches `span`, the value of `key`, in a run of `total` steps."""
        left, rates = span.amount, self.per_step(span, key, total)
        starts = self.starts if len(set(rates)) > 1 else (0,)  # Sums over the stages would round a share in %.
        for start, stop, rate in zip(starts, [*starts[1:], math.inf], rates, strict=False):
            if (steps := start + math.ceil(left / rate - _SLACK)) <= stop:
                break
            left -= (stop - start) * rate
        if steps > limits.STEPS:
            raise UserError(f"{key} is {span}, which is past the limit of {limits.STEPS:.0e} steps")
        return steps

    def last_steps(self, span: Span, key: str, total: int) -> int:
        """How many of a run's last steps it takes to reach `span`."""
        starts = accumulate(self.lengths(total)[:0:-1], initial=0)
        return Timeline(self.rates[::-1], tuple(starts)).steps(span, key, total)

    def per_step(self, span: Span, key: str, total: int = 0) -> list[float]:
        """How much of the span's unit a step has in each stretch."""
        found = [{"steps": 1, "%": 100 / max(total, 1), **vars(rates)}[span.unit] for rates in self.rates]
        if not all(found):
            raise UncountedUnitError(
                f"{key} is {span}, but this data has no count of {span.unit}. Give it in steps or tokens."
            )
        return found


def _lengths(starts: tuple[int, ...], step: int) -> list[int]:
    return [max(0, min(stop, step) - start) for start, stop in pairwise([*starts, step])]


def times_reached(span: Span, progress: Progress, total: int) -> int:
    """How many times `span` fits into `progress`, in a run of `total` steps."""
    if span.is_time:
        return int(progress.seconds / span.seconds)
    done = {"steps": progress.step, "%": 100 * progress.step / total, **vars(progress)}
    return int(done[span.unit] / span.amount + _SLACK)
