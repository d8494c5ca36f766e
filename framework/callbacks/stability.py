"""Noticing that a run diverges."""

import logging
import math
import statistics

from framework.callbacks.base import Callback, Run
from framework.system.errors import DivergenceError

log = logging.getLogger(__name__)


class Stability(Callback):
    """It counts the steps that the engine skipped because their gradient was not finite."""

    def on_step(self, run: Run) -> None:
        if (norm := run.metrics.get("train/grad_norm")) is not None:
            self._count(run, norm)
        own_steps = run.step - run.state.branch[0]
        if run.at_end and (not run.state.updates or run.state.nonfinite_streak >= own_steps):
            cause = "were skipped" if norm is None else f"had no finite gradient: {_cause(run)}"
            raise DivergenceError(f"No step has changed the weights, since all {own_steps:,} of them {cause}.")

    def _count(self, run: Run, norm: float) -> None:
        state = run.state
        if math.isfinite(norm):
            state.nonfinite_streak = 0
            return
        state.nonfinite_streak += 1
        state.skipped_steps += 1
        cause = _cause(run)
        run.record("skip", reason=cause)
        log.warning("Step %d is skipped: %s", run.step, cause)
        if state.nonfinite_streak >= run.config.stability.max_nonfinite_steps:
            raise DivergenceError(
                f"The gradient was not finite at {state.nonfinite_streak} steps in a row, up to step {run.step}: "
                f"{cause}. No such step reached the weights. Lower optimizer.lr, use bf16 in place of fp16, or "
                "look at the batches with `pretrain inspect` and skip them with train.skip_steps."
            )


def _cause(run: Run) -> str:
    if not math.isfinite(loss := run.metrics["train/loss"]):
        return f"the loss is {loss}"
    if scale := run.metrics.get("train/loss_scale"):
        return f"the gradient overflows fp16 at the loss scale {scale:g}"
    return f"the loss is {loss:.4f}, but the backward pass gives a gradient that is not finite"


def is_spike(run: Run) -> bool:
    """Judge this step's loss, and remember it. Every rank has the same losses, and so the same answer."""
    rule, loss, recent = run.config.stability.rollback, run.metrics.get("train/loss"), run.state.recent_losses
    if rule is None or loss is None or not math.isfinite(loss):
        return False
    if len(recent) >= rule.window and loss > statistics.fmean(recent) + rule.sigma * statistics.pstdev(recent):
        return True
    recent[:] = [*recent, loss][-rule.window :]
    return False
