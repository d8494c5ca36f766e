"""Loading a checkpoint into an engine and a run."""

import logging
from contextlib import nullcontext

from framework.callbacks.base import Run
from framework.checkpoint.legacy import can_unscramble, warn_if_scrambled, warn_of_unscrambling
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.state import State
from framework.checkpoint.user_state import UserState
from framework.config import Config
from framework.engine import Engine, TensorShard

log = logging.getLogger(__name__)


def load_checkpoint(
    checkpoint: Checkpoint, run: Run, engine: Engine, user_state: UserState, *, weights_only: bool = False
) -> None:
    """This is a collective call."""
    scrambled = can_unscramble(checkpoint, run.config, engine.config)
    with engine.as_release_1_saw_it() if scrambled else nullcontext():
        shards = [shard for shard in saved_shards(engine, run.config) if shard.kind == "weight" or not weights_only]
    run.world.run_on_all(lambda: CheckpointReader(checkpoint).load(shards))
    (warn_of_unscrambling if scrambled else warn_if_scrambled)(checkpoint)
    if not weights_only:
        run.state = State.from_json(checkpoint.manifest["state"]).with_choices_of(run.state)
    engine.after_loading(run.state.updates)
    if not weights_only:
        user_state.load(checkpoint)
    elif changes := checkpoint.manifest.get("stage", {}).get("model"):
        settings = ", ".join(f"{keys[-1]} {value}" for keys, value in changes)
        log.warning("The parent's stages had set %s. This run has these only if its own config says so.", settings)


def saved_shards(engine: Engine, config: Config) -> list[TensorShard]:
    """Under LoRA a checkpoint leaves out the frozen base model."""
    return list(engine.shards(include_frozen=not config.model.lora))
