"""The mistakes that a login node can find, so that no job waits in a queue only to fail."""

import logging

import torch

from framework.config import Config
from framework.config.data import Source
from framework.data.listing import UnreachableError
from framework.data.parts import holds_tokens, source_files
from framework.data.readers import BadRecordError, Reading
from framework.data.sample import plain_texts
from framework.engine.hardware import Hardware
from framework.model.loss.model_with_loss import UserLoss
from framework.model.tokenizer import build_tokenizer
from framework.optim.user_probe import find_factory, probe_optimizer
from framework.run.compatibility import check_config
from framework.run.resume_point import find_and_pin
from framework.system.errors import OutageError, UserError, first_line
from framework.training.extensions import callback_factories, load_tasks
from framework.training.planner import Planner
from framework.training.start_checks import check_settings

log = logging.getLogger(__name__)


def check(config: Config, nodes: int, ranks_per_node: int) -> Planner:
    """This makes no weights, trains no tokenizer, and reads one document of each source."""
    resume_point = find_and_pin(config)
    check_config(resume_point, config)
    data = config.data
    data.require_sources()
    for name, source in (*data.training_sources.items(), *data.validation_sources.items()):
        if source.weight is None or not data.is_retired(name):
            _check_source(source)
    tokenizer = None if config.tokenizer.train else build_tokenizer(config)
    planner = Planner.ahead_of_job(config, tokenizer, Hardware.of_unknown_nodes(nodes, ranks_per_node), resume_point)
    check_settings(config, resume_point, planner.builder, planner.tokenizer)
    _check_extensions(planner)
    return planner


def _check_extensions(planner: Planner) -> None:
    """No callback is made, since it may open files or load a model."""
    config = planner.config
    callback_factories(config)
    load_tasks(config, planner.builder.meta_model)
    if config.train.loss:
        UserLoss(config.train)
    if config.optimizer.factory:
        factory = find_factory(config.optimizer, config.run.seed)
        try:
            probe_optimizer(factory, planner.builder.meta_model, planner.engine.sharding, torch.device("cpu"))
        except (RuntimeError, AssertionError) as error:
            log.warning("The optimizer was not checked, since it does not run on this CPU: %s", first_line(error))


def _check_source(source: Source) -> None:
    try:
        files = source_files(source)
        if not holds_tokens(files):
            next(plain_texts(files[0], Reading(source)), None)
    except (UnreachableError, OutageError, OSError) as error:
        log.warning("%s was not checked, since this machine cannot reach it. %s", source.path, error)
    except BadRecordError as cause:
        raise UserError(f"{source.path}: {cause}.") from None
