"""Loading a checkpoint into an engine and a run."""

from collections.abc import Container
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

from framework.callbacks.base import Run
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.config import Config
from framework.engine import Engine, TensorShard
from framework.run.legacy import can_unscramble, refuse_if_scrambled, warn_of_unscrambling
from framework.run.user_state import UserState


def load_checkpoint(
    checkpoint: Checkpoint,
    run: Run,
    engine: Engine,
    user_state: UserState,
    *,
    weights_only: bool = False,
    grown: Container[str] = (),
) -> None:
    """This is a collective call. The new rows of the `grown` parameters stay as they are."""
    if not (scrambled := can_unscramble(checkpoint, run.config, engine.config)):
        refuse_if_scrambled(checkpoint, run.config)
    with engine.as_release_1_saw_it() if scrambled else nullcontext():
        shards = [shard for shard in saved_shards(engine, run.config) if shard.kind == "weight" or not weights_only]
    shards = [part for shard in shards if (part := _earlier_rows(shard, checkpoint) if shard.name in grown else shard)]
    run.world.run_on_all(lambda: CheckpointReader(checkpoint).load(shards))
    if scrambled:
        warn_of_unscrambling(checkpoint)
    if not weights_only:
        run.state = deepcopy(checkpoint.manifest.state).with_choices_of(run.state)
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
