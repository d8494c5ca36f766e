"""The mistakes that a login node can find, so that no job waits in a queue only to fail."""

import logging

from framework.checkpoint.guards import check_config
from framework.checkpoint.origin import resume_here
from framework.config import Config
from framework.config.data import Source
from framework.data.listing import Unreachable
from framework.data.parts import holds_tokens, source_files
from framework.data.readers import Broken, Reading
from framework.data.sample import plain_texts
from framework.engine.layout import rows_per_rank, stated_micro_batch
from framework.engine.zero_config import ZeroConfig
from framework.errors import OutageError, UserError
from framework.model.blueprint import Blueprint
from framework.model.cost import Cost
from framework.model.structure import without_weights
from framework.model.tokenizer import build_tokenizer, stand_in_tokenizer

log = logging.getLogger(__name__)


def check(config: Config, nodes: int, ranks_per_node: int) -> None:
    """It makes no weights, trains no tokenizer, and reads one document of each source."""
    origin, config = resume_here(config)
    rows = rows_per_rank(config, nodes * ranks_per_node)
    zero = ZeroConfig.find(config.train)
    micro_batch = stated_micro_batch(config, zero, rows)
    config.data.require_sources()
    for source in (*config.data.sources, *config.data.validation_sources.values()):
        _check_source(source)
    if checkpoint := origin.continued:
        check_config(checkpoint, config, branch=origin.is_branch)
    tokenizer = stand_in_tokenizer(config) if config.tokenizer.train else build_tokenizer(config)
    with without_weights():
        blueprint = Blueprint(config, tokenizer)
    blueprint.check_context(config.data.seq_len)
    if zero:
        precision = (zero.precision or "fp32") if config.train.precision == "auto" else config.train.precision
        sharding, cost = zero.sharding(nodes * ranks_per_node, ranks_per_node), Cost.of(blueprint.skeleton, 1)
        zero.filled(config, precision, micro_batch or 1, sharding, cost)


def _check_source(source: Source) -> None:
    try:
        files = source_files(source)
        if not holds_tokens(files):
            next(plain_texts(files[0], Reading(source)), None)
    except (Unreachable, OutageError) as error:
        log.warning("%s was not checked, and the job needs it to be prepared already. %s", source.path, error)
    except Broken as cause:
        raise UserError(f"{source.path}: {cause}.") from None
