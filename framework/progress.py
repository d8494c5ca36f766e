"""How far a run has come, and how spans in other units convert to steps."""

import math
from dataclasses import dataclass

from framework import limits
from framework.config.values import Span
from framework.errors import UserError

# Sums and quotients of floats may fall just short of the integer that they equal.
_SLACK = 1e-9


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

    def steps(self, span: Span, key: str, total: int = 0) -> int:
        """`span`, the value of `key`, in steps and rounded up. The run has `total` steps."""
        steps = math.ceil(span.amount / self.per_step(span, key, total) - _SLACK)
        if steps > limits.STEPS:
            raise UserError(f"{key} is {span}, which is past the limit of {limits.STEPS:.0e} steps")
        return steps

    def per_step(self, span: Span, key: str, total: int = 0) -> float:
        rates = {"steps": 1, "%": 100 / max(total, 1), **vars(self)}
        if not (rate := rates[span.unit]):
            raise UserError(f"{key} is {span}, but this data has no count of {span.unit}. Give it in steps or tokens.")
        return rate


def times_reached(span: Span, progress: Progress, total: int) -> int:
    """How many times `span` fits into `progress`, in a run of `total` steps."""
    if span.is_time:
        return int(progress.seconds / span.seconds)
    done = {"steps": progress.step, "%": 100 * progress.step / total, **vars(progress)}
    return int(done[span.unit] / span.amount + _SLACK)
