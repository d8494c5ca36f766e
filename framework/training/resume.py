"""Putting a run back to a checkpoint: at a resume, for a branch, and after a loss spike."""

import logging
import re
from dataclasses import replace
from typing import Any

from framework.callbacks.base import Run
from framework.checkpoint.manifest import Checkpoint
from framework.data.loader import BatchLoader
from framework.run.compatibility import deliberate_changes
from framework.system.errors import DivergenceError, UserError
from framework.system.jsonl import Row
from framework.training.checkpointer import Checkpointer
from framework.training.spec import RunSpec

log = logging.getLogger(__name__)

_LEAVES_STEPS_ALONE = re.compile(r"stability\..*|train\.skip_steps|data\.sources\.\d+\.(path|name)")
_MOVES_THE_LOSS = re.compile(r"data\.|train\.(z_)?loss|.*output_router_logits")


def resume(run: Run, spec: RunSpec, checkpointer: Checkpointer, loader: BatchLoader) -> None:
    """Bring a job to its first step, which is step 1 if there is no checkpoint."""
    point, loaded = spec.resume_point, None
    if point.is_own:
        loaded = checkpointer.resume()
        log.info("Resuming from step %d, in %s", run.step, run.checkpoint)
    elif point.checkpoint:
        loaded = checkpointer.load(point.checkpoint, weights_only=point.weights_only)
        begin_branch(run)
        log.info("Starting from %s%s", "the weights of " if point.weights_only else "", point.checkpoint.path)
    changes = _take_changes(run, loaded, loader) if loaded and not point.weights_only else []
    for first, last in run.config.train.skip_steps:
        if (first, last) not in run.state.skips:
            run.state.skips.append((first, last))
    _rewind(run, loader)
    facts: dict[str, Any] = {"changes": changes} if changes else {}
    facts |= {"parent_step": point.checkpoint.step} if point.checkpoint and not point.is_own else {}
    run.record("resume" if point.is_own else "start", ranks=run.world_size, layout=str(spec.engine), **facts)


def _take_changes(run: Run, loaded: Checkpoint, loader: BatchLoader) -> list[str]:
    """The config's changes apply from the loaded step on, and no earlier step is ever taken again with them."""
    changes = deliberate_changes(loaded.config, run.config)
    for text in changes.values():
        log.info("Changed from here on: %s", text)
    if lasting := [key for key in changes if not _LEAVES_STEPS_ALONE.fullmatch(key)]:
        if run.checkpoint and run.state.unfinished and (early := [k for k in lasting if not k.startswith("callbacks")]):
            raise UserError(
                f"Step {run.step} has yet to get through its callbacks, and {changes[early[0]]}. Finish it with the "
                f"earlier settings and run.stop_after_step={run.step}, and then go on."
            )
        run.world.run_on_rank0(lambda: _refuse_retaking(run, changes[lasting[0]]))
        run.state.changed_at = run.step
    has_other_data = {*loaded.manifest.identity.corpus.values()} != {*loader.identity.values()}
    if (has_other_data and not run.checkpoint) or any(map(_MOVES_THE_LOSS.match, lasting)):
        run.state.window_start = run.step
    return list(changes.values())


def _refuse_retaking(run: Run, change: str) -> None:
    """A job that falls back from a damaged checkpoint may land before an earlier job's change."""

    def is_change(event: Row) -> bool:
        texts = event.get("changes", ()) if event.get("event") == "resume" else ()
        return not all(_LEAVES_STEPS_ALONE.fullmatch(text.partition(" ")[0]) for text in texts)

    _, event = run.folder.events.last(is_change)
    if event.get("step", 0) > run.step:
        raise UserError(
            f"The run is back at step {run.step}, and had other settings up to step {event['step']}: {change}. Take "
            f"those steps again with the earlier settings and run.stop_after_step={event['step']}, and then go on."
        )


def begin_branch(run: Run) -> None:
    """Call this once the parent's checkpoint is loaded."""
    run.state = replace(run.state, branch=(run.step, run.state.lr), rollbacks=0, unfinished=None)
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
    run.state.changed_at, run.state.window_start = abandoned.changed_at, abandoned.window_start
    _rewind(run, loader)
    log.warning("%s. Going back to step %d, and skipping steps %d to %d.", spike, run.step, first, last)
    run.record("rollback", spike=last, loss=loss, skips=[first, last])


def _rewind(run: Run, loader: BatchLoader) -> None:
    """Put the data, metrics.jsonl and events.jsonl back to the run's step."""
    run.before, run.metrics = run.state.progress, {}
    last = run.step if run.checkpoint else -1
    loader.seek(run.step, run.state.data)

    def is_rollback(event: Row) -> bool:
        return event.get("event") == "rollback"

    def drop_later_steps() -> None:
        run.folder.metrics.cut_back(lambda row: row["step"] < run.first_unlogged_step)
        # A checkpoint's event comes some steps late, but before the next checkpoint's step is over.
        run.folder.events.cut_back(
            lambda event: event["step"] < last and not is_rollback(event),
            lambda event: event["step"] <= last or is_rollback(event),
        )

    run.world.run_on_rank0(drop_later_steps)
