"""Release 1 saved a ZeRO run with `round_robin_gradients` in DeepSpeed's order of the tensors, which scrambled them.

It read them back into the places that it had taken them from, and so can a job with the same layout and DeepSpeed file.
"""

import logging
from contextlib import suppress

from framework.checkpoint.manifest import Checkpoint
from framework.config import Config
from framework.engine.config import EngineConfig
from framework.engine.zero_config import ZeroConfig
from framework.system.errors import UserError

log = logging.getLogger(__name__)

_ROUND_ROBIN = "zero_optimization.round_robin_gradients"


def needs_unscrambling(checkpoint: Checkpoint, config: Config, engine: EngineConfig) -> bool:
    """Whether this job must load the checkpoint in DeepSpeed's order. It raises if the job could not do so."""
    manifest = checkpoint.manifest
    if not (
        manifest.may_be_scrambled
        and engine.zero
        and engine.zero.get(_ROUND_ROBIN)
        and (manifest.plan.ranks, manifest.plan.zero_stage) == (engine.sharding.ranks, engine.sharding.stage)
        and manifest.config["train"]["deepspeed"] == config.train.deepspeed
    ):
        refuse_if_scrambled(checkpoint, config)
        return False
    log.warning(
        f"Release 1 scrambled {checkpoint.path} and its exports, because of round_robin_gradients. It is read "
        "back as it was written, so the run is intact and its next checkpoints are right. If you have only "
        "now turned that option on, stop the job, and run without it until the next checkpoint."
    )
    return True


def refuse_if_scrambled(checkpoint: Checkpoint, config: Config) -> None:
    """`config` names the DeepSpeed file that the checkpoint was written under, if its own is gone."""
    if fault := scrambling_of(checkpoint, config):
        raise UserError(fault)
    if checkpoint.manifest.may_be_scrambled and not _zero_config(checkpoint.config, config):
        raise UserError(
            f"Release 1 wrote {checkpoint.path} under ZeRO, with a DeepSpeed file that cannot be found. If that had "
            "round_robin_gradients, its tensors are scrambled. Name the file in train.deepspeed."
        )


def scrambling_of(checkpoint: Checkpoint, *configs: Config) -> str | None:
    """What is wrong with the checkpoint's tensors, if it is known that they are scrambled."""
    if not (
        checkpoint.manifest.may_be_scrambled
        and (zero := _zero_config(checkpoint.config, *configs))
        and zero.get(_ROUND_ROBIN)
    ):
        return None
    return (
        f"Release 1 wrote {checkpoint.path} with round_robin_gradients, so its tensors are scrambled, although their "
        f"checksums pass. To mend them, resume the run with that DeepSpeed file on {checkpoint.manifest.plan.ranks} "
        "ranks until it saves."
    )


def _zero_config(*configs: Config) -> ZeroConfig | None:
    for config in configs:
        with suppress(UserError):  # The file is gone.
            if zero := ZeroConfig.find(config.train):
                return zero
    return None
