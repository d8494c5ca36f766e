"""Runs that release 1 began. Where a later release corrected what a config computes, they keep what they had.

Such a run's model section and sources are marked `legacy`, so a search for that word finds each place. They are:

- model/building/: overrides are written over the config's top level, and weights that text does not reach decay.
- model/probes/: experts are not balanced, an own loss that release 1 did not call stays unused, and a model that is not
  causal is only warned of.
- model/cost.py: the memory estimate expects the chunked loss of every transformers class.
- engine/config.py: without ZeRO, bf16 is autocast on fp32 weights.
- data/store/catalog.py: a chat source keeps its token store.
- data/prepare/: earlier answers of a chat may lose their targets, the `tools` column is not read, and no part of a
  document is too long.
- data/sources/listing.py: a URL's query hides its suffix.
- training/spec.py: a dataset's `position_ids` are not read.
"""

import logging
from contextlib import suppress

from framework.checkpoint.manifest import Checkpoint
from framework.config import Config
from framework.config.data import Source
from framework.engine import EngineConfig
from framework.engine.zero_config import ZeroConfig
from framework.system.errors import UserError

log = logging.getLogger(__name__)

_ROUND_ROBIN = "zero_optimization.round_robin_gradients"


def as_legacy(config: Config) -> Config:
    def marked(sources: tuple[Source, ...]) -> tuple[Source, ...]:
        return tuple(source.as_legacy() for source in sources)

    validation = config.data.validation
    if validation and validation.sources:
        validation = validation.model_copy(update={"sources": marked(validation.sources)})
    data = config.data.model_copy(update={"sources": marked(config.data.sources), "validation": validation})
    return config.model_copy(update={"model": config.model.as_legacy(), "data": data})


def can_unscramble(checkpoint: Checkpoint, config: Config, engine: EngineConfig) -> bool:
    """Release 1 read its scrambled tensors back into the places that it took them from, and so can the same layout."""
    manifest = checkpoint.manifest
    return (
        _may_be_scrambled(checkpoint)
        and bool(engine.zero and engine.zero.get(_ROUND_ROBIN))
        and (manifest.plan.ranks, manifest.plan.zero_stage) == (engine.sharding.ranks, engine.sharding.stage)
        and manifest.config["train"]["deepspeed"] == config.train.deepspeed
    )


def warn_of_unscrambling(checkpoint: Checkpoint) -> None:
    log.warning(
        f"Release 1 scrambled {checkpoint.path} and its exports, because of round_robin_gradients. It is read "
        "back as it was written, so the run is intact and its next checkpoints are right. If you have only "
        "now turned that option on, stop the job, and run without it until the next checkpoint."
    )


def refuse_if_scrambled(checkpoint: Checkpoint, config: Config) -> None:
    """`config` names the DeepSpeed file that the checkpoint was written under, if its own is gone."""
    if fault := scrambling_of(checkpoint, config):
        raise UserError(fault)
    if _may_be_scrambled(checkpoint) and not _zero_config(checkpoint.config, config):
        raise UserError(
            f"Release 1 wrote {checkpoint.path} under ZeRO, with a DeepSpeed file that cannot be found. If that had "
            "round_robin_gradients, its tensors are scrambled. Name the file in train.deepspeed."
        )


def scrambling_of(checkpoint: Checkpoint, *configs: Config) -> str | None:
    """What is wrong with the checkpoint's tensors, if it is known that they are scrambled."""
    if not (
        _may_be_scrambled(checkpoint) and (zero := _zero_config(checkpoint.config, *configs)) and zero.get(_ROUND_ROBIN)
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


def _may_be_scrambled(checkpoint: Checkpoint) -> bool:
    manifest = checkpoint.manifest
    return manifest.format_version == 1 and manifest.plan.zero_stage in (1, 2) and manifest.plan.ranks > 1
