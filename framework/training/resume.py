"""Putting a run back to a checkpoint: at a resume, for a branch, and after a loss spike."""

import logging
from dataclasses import replace
from typing import Any

from framework.callbacks.base import Run
from framework.checkpoint.compatibility import deliberate_changes
from framework.data.loaders.base import BatchLoader
from framework.errors import DivergenceError
from framework.storage.jsonl import Row
from framework.training.checkpointer import Checkpointer
from framework.training.spec import RunSpec

log = logging.getLogger(__name__)


def resume(run: Run, spec: RunSpec, checkpointer: Checkpointer, loader: BatchLoader) -> None:
    """Bring a job to its first step, which is step 1 if there is no checkpoint."""
    point = spec.resume_point
    if point.is_own:
        checkpointer.resume()
        log.info("Resuming from step %d, in %s", run.step, run.checkpoint)
    elif point.checkpoint:
        checkpointer.load(point.checkpoint, weights_only=point.weights_only)
        begin_branch(run)
        log.info("Starting from %s%s", "the weights of " if point.weights_only else "", point.checkpoint.path)
    for change in (changes := deliberate_changes(point, run.config)):
        log.info("Changed from here on: %s", change)
    for first, last in run.config.train.skip_steps:
        if (first, last) not in run.state.skips:
            if first <= run.step:
                log.warning("train.skip_steps has [%d, %d], but the steps up to %d are taken", first, last, run.step)
            run.state.skips.append((first, last))
    _rewind(run, loader)
    facts: dict[str, Any] = {"changes": changes} if changes else {}
    facts |= {"parent_step": point.checkpoint.step} if point.checkpoint and not point.is_own else {}
    run.record("resume" if point.is_own else "start", ranks=run.world_size, layout=str(spec.engine), **facts)


def begin_branch(run: Run) -> None:
    """Call this once the parent's checkpoint is loaded."""
    run.state = replace(run.state, branch=(run.step, run.state.lr), rollbacks=0)
    run.state.start_row()


def roll_back(run: Run, checkpointer: Checkpointer, loader: BatchLoader) -> None:
    """Undo the steps that led to a spike at this one, and skip their batches."""
    rule, abandoned, last = run.config.stability.rollback, run.state, run.step
    assert rule is not None
    loss = run.metrics["train/loss"]
    spike = f"The loss spiked to {loss:.4f} at step {last}"
    if abandoned.rollbacks >= rule.limit:
        raise DivergenceError(
            f"{spike}, after {rule.limit} rollbacks. Lower optimizer.lr, or raise stability.rollback.limit."
        )
    checkpointer.roll_back(before=last - rule.skip_before)
    first = max(last - rule.skip_before, run.step + 1)
    run.state.skips, run.state.rollbacks = [*abandoned.skips, (first, last)], abandoned.rollbacks + 1
    _rewind(run, loader)
    log.warning("%s. Going back to step %d, and skipping steps %d to %d.", spike, run.step, first, last)
    run.record("rollback", spike=last, loss=loss, skips=[first, last])


def _rewind(run: Run, loader: BatchLoader) -> None:
    """Put the data, metrics.jsonl and events.jsonl back to the run's step."""
    run.before, run.metrics = run.state.progress, {}
    last = run.first_unlogged_step - 1
    loader.seek(run.step, run.state.data)

    def is_rollback(event: Row) -> bool:
        return event.get("event") == "rollback"

    def drop_later_steps() -> None:
        run.folder.metrics.cut_back(lambda row: row["step"] <= last)
        # A checkpoint's event comes some steps late, but before the next checkpoint's step is over.
        run.folder.events.cut_back(
            lambda event: event["step"] < last and not is_rollback(event),
            lambda event: event["step"] <= last or is_rollback(event),
        )

    run.world.run_on_rank0(drop_later_steps)
