"""Putting a job back to a checkpoint: its tensors, its state, its data and its logs."""

import logging
import math
from collections.abc import Container
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

from framework.callbacks.base import Run
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.config import Config
from framework.config.changes import LOGGED, config_changes, meaning_of
from framework.config.values import Change
from framework.data.loader import BatchLoader
from framework.engine import Engine, TensorShard
from framework.migration.formats import without_outdated_moments
from framework.migration.round_robin import needs_unscrambling
from framework.run.user_state import UserState
from framework.system.errors import UserError
from framework.system.jsonl import Row

log = logging.getLogger(__name__)


def load_checkpoint(
    checkpoint: Checkpoint,
    run: Run,
    engine: Engine,
    user_state: UserState,
    *,
    weights_only: bool = False,
    grown: Container[str] = (),
) -> None:
    """Load the tensors and the state, in a collective call. The new rows of `grown` parameters stay as they are."""
    with engine.in_deepspeeds_order() if needs_unscrambling(checkpoint, run.config, engine.config) else nullcontext():
        shards = [shard for shard in saved_shards(engine, run.config) if shard.kind == "weight" or not weights_only]
    shards = [part for shard in shards if (part := _earlier_rows(shard, checkpoint) if shard.name in grown else shard)]
    shards = without_outdated_moments(shards, checkpoint.manifest.tensors)
    run.world.run_on_all(lambda: CheckpointReader(checkpoint).load(shards))
    if not weights_only:
        scale, run.state = run.state.loss_scale, deepcopy(checkpoint.manifest.state)
        run.state.loss_scale = scale and scale.resumed_from(run.state.loss_scale)
    engine.after_loading(run.state.updates)
    if not weights_only:
        user_state.load(checkpoint)


def _earlier_rows(shard: TensorShard, checkpoint: Checkpoint) -> TensorShard | None:
    if not (saved := checkpoint.manifest.tensors.get(shard.key)):
        return None
    _, region = shard.region.in_rows(shard.shape, range(saved["shape"][0]))
    return replace(shard, shape=tuple(saved["shape"]), values=shard.values[: region.numel], region=region)


def saved_shards(engine: Engine, config: Config) -> list[TensorShard]:
    """Under LoRA a checkpoint leaves out the frozen base model."""
    return list(engine.shards(include_frozen=not config.model.lora))


def take_changes(run: Run, loaded: Checkpoint, loader: BatchLoader) -> list[str]:
    """Log the config's changes. They apply from the loaded step on, and no earlier step is taken again with them."""
    changes = config_changes(loaded.config, run.config, *LOGGED)
    for text in changes.values():
        log.info("Changed from here on: %s", text)
    if lasting := [key for key in changes if meaning_of(key) != Change.NOTED]:
        if run.checkpoint and run.state.unfinished and (early := [k for k in lasting if not k.startswith("callbacks")]):
            raise UserError(
                f"Step {run.step} has yet to get through its callbacks, and {changes[early[0]]}. Finish it with the "
                f"earlier settings and run.stop_after_step={run.step}, and then go on."
            )
        run.world.run_on_rank0(lambda: _refuse_retaking(run, changes[lasting[0]]))
        run.state.changed_at = run.step
    has_other_data = {*loaded.manifest.identity.corpus.values()} != {*loader.identity.values()}
    saved = {
        each.lots[0].checksum: each.tokens
        for each in sorted(loaded.manifest.identity.stocks.values(), key=lambda each: each.tokens)
    }
    before = {key: saved.get(stock.lots[0].checksum, math.inf) for key, stock in loader.stocks.items()}
    grown = [key for key, stock in loader.stocks.items() if stock.tokens > before[key]]
    for key in grown:
        log.info(f"Source {key} grows from {before[key]:,} to {loader.stocks[key].tokens:,} tokens")
        run.state.changed_at = run.step
    has_new_level = any(meaning_of(key) == Change.LOSS or key.startswith("data.") for key in lasting)
    if grown or has_new_level or (has_other_data and not run.checkpoint):
        run.state.window_start = run.step
    return list(changes.values())


def _refuse_retaking(run: Run, change: str) -> None:
    """A job that falls back from a damaged checkpoint may land before an earlier job's change."""

    def is_change(event: Row) -> bool:
        texts = event.get("changes", ()) if event.get("event") == "resume" else ()
        return any(meaning_of(text.partition(" ")[0]) != Change.NOTED for text in texts)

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


def rewind(run: Run, loader: BatchLoader) -> None:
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
