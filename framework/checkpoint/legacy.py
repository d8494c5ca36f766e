"""Runs that release 1 began. Where a later release corrected what a config computes, they keep what they had.

The parts that differ ask `legacy` of their section of the config, and say so in the log when it matters:

- model/overrides.py: overrides are written over the config's top level, where some have no effect.
- model/own_loss.py: experts are not balanced, and an own loss that release 1 passed over stays unused.
- model/unused.py: weights that text does not reach decay.
- data/chat.py: earlier answers may lose their targets, and the `tools` column is not read.
- data/items.py: a dataset's `position_ids` are not read.
- data/listing.py and data/tokenizing.py: a URL's query hides its suffix, and no piece of a document is too long.
"""

import logging

from framework.checkpoint.manifest import Checkpoint
from framework.config import Config
from framework.config.data import Source
from framework.engine import Layout
from framework.engine.zero_config import ZeroConfig
from framework.errors import UserError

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


def can_unscramble(checkpoint: Checkpoint, config: Config, layout: Layout) -> bool:
    """Release 1 read its scrambled tensors back into the places that it took them from, and so can the same layout."""
    manifest = checkpoint.manifest
    return (
        _may_be_scrambled(checkpoint)
        and bool(layout.deepspeed and ZeroConfig("", layout.deepspeed).get(_ROUND_ROBIN))
        and (manifest["world_size"], manifest["zero_stage"]) == (layout.sharding.ranks, layout.sharding.stage)
        and manifest["config"]["train"]["deepspeed"] == config.train.deepspeed
    )


def warn_if_scrambled(checkpoint: Checkpoint) -> None:
    if not _may_be_scrambled(checkpoint):
        return
    try:
        zero = ZeroConfig.find(checkpoint.config.train) if checkpoint.config.train.deepspeed else None
    except UserError:  # The file is gone.
        zero = None
    if zero and not zero.get(_ROUND_ROBIN):
        return
    known = "with round_robin_gradients, so" if zero else "under ZeRO. If that had round_robin_gradients,"
    log.warning(
        f"Release 1 wrote {checkpoint.path} {known} its tensors are scrambled, although their checksums pass. To mend "
        f"them, resume the run with that DeepSpeed file on {checkpoint.manifest['world_size']} ranks until it saves."
    )


def _may_be_scrambled(checkpoint: Checkpoint) -> bool:
    manifest = checkpoint.manifest
    return "rules" not in manifest and manifest["zero_stage"] in (1, 2) and manifest["world_size"] > 1
