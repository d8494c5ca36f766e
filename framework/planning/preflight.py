"""What a login node can tell before a job waits in a queue: the config's mistakes, and the host memory to ask for."""

import logging
from dataclasses import replace
from typing import Any

import torch

from framework.config import Config
from framework.config.data import Source
from framework.data.listing import UnreachableError
from framework.data.parts import holds_tokens, source_files
from framework.data.readers import BadRecordError, Reading
from framework.data.sample import plain_texts
from framework.engine.config import EngineConfig
from framework.engine.hardware import Hardware
from framework.export.folder import SHARD_BYTES
from framework.model.building.architecture import has_tokenizer
from framework.model.cost import Cost
from framework.model.loss.model_with_loss import UserLoss
from framework.model.memory import MemoryModel
from framework.model.tokenizer import build_tokenizer
from framework.optim.user_optimizer import find_factory, probe_optimizer
from framework.plan import Saving
from framework.run.compatibility import check_resumable_config, check_resumable_model
from framework.run.resume_point import ResumePoint, find_start
from framework.system.errors import OutageError, UserError, first_line
from framework.system.redaction import redact
from framework.training.data import identity_of
from framework.training.extensions import callback_factories, load_tasks
from framework.training.planner import Planner
from framework.training.start_checks import check_settings

log = logging.getLogger(__name__)

_PROCESS_BYTES = {"cpu": 2**30, "cuda": 6 * 2**30}
"""Python and the libraries. On a GPU also CUDA, NCCL and the compiler's workers."""
_TOKENIZING_BYTES = {"cpu": 4 * 2**30, "cuda": 16 * 2**30}
"""A GPU's node has more cores to tokenize with."""
_MARGIN = 1.25


def checkpoint_bytes(config: Config, cost: Cost, engine: EngineConfig) -> int:
    frozen = 0 if config.model.lora else cost.parameters - cost.trainable
    each = engine.dtype.itemsize if engine.sharding.is_partitioned else 4
    return 4 * (cost.trainable + cost.moments) + each * frozen


def held_on_host(config: Config, cost: Cost, engine: EngineConfig) -> int:
    """A rank's offloaded state, and the copy from which it writes a checkpoint."""
    copy = checkpoint_bytes(config, cost, engine) // engine.dims.ranks if config.checkpoint.background else 0
    return MemoryModel(cost, engine.sharding, engine.precision != "fp32").offloaded() + copy


def node_bytes(planner: Planner, ranks_on_host: int, device: str) -> int:
    """Enough for the fullest node at its fullest moment: while the model is built, or during an export."""
    config, cost, engine = planner.config, replace(planner.cost, device=device), planner.engine_config
    model, ranks = config.model, engine.dims.ranks
    part = max(cost.largest_part, cost.outside_blocks)
    building = 4 * min(cost.parameters, ranks_on_host * max(part, cost.parameters // ranks if model.pretrained else 0))
    is_whole = bool(model.factory or (model.lora and not engine.sharding.is_partitioned))
    whole = 4 * cost.parameters * ranks_on_host if is_whole else 0
    exported = cost.parameters * planner.export_dtype.itemsize
    exporting = 2 * (exported if model.lora and model.lora.merge else min(exported, max(SHARD_BYTES, 4 * part)))
    each = held_on_host(config, cost, engine)
    if device == "cuda" and config.checkpoint.background:  # torch rounds pinned memory up to a power of two.
        each += checkpoint_bytes(config, cost, engine) // ranks
    if device == "cpu":  # Ranks on CPU plan with half of what they are given, and an `auto` micro-batch adapts to that.
        memory = MemoryModel(cost, engine.sharding, engine.precision != "fp32", layout=engine.layout)
        share = model.gradient_checkpointing
        each += 2 * memory.of_step(engine.micro_batch, Saving(0 if isinstance(share, str) else share)).total
    at_peak = max(building, ranks_on_host * each + exporting, _TOKENIZING_BYTES[device])
    return int(_MARGIN * (ranks_on_host * _PROCESS_BYTES[device] + whole + at_peak))


def check(config: Config, nodes: int, ranks_per_node: int) -> Planner:
    """Find a config's mistakes without making weights or training a tokenizer. One document of each source is read."""
    point = find_start(config)
    data = config.data
    data.require_sources()
    stocked = {stock.path for stock in point.demand(config).stocks.values()}  # Their files may be gone by now.
    for name, source in (*data.training_sources.items(), *data.validation_sources.items()):
        if (source.weight is None or not data.is_retired(name)) and redact(source.path) not in stocked:
            _check_source(source)
    for source in data.benchmark_sources:
        _check_source(source)
    is_ready = not config.tokenizer.train or (point.model_folder and has_tokenizer(point.model_folder))
    tokenizer = build_tokenizer(config, point.model_folder, may_train=False) if is_ready else None
    planner = check_start(config, tokenizer, Hardware.of_unknown_nodes(nodes, ranks_per_node), point)
    _check_extensions(planner)
    return planner


def check_start(config: Config, tokenizer: Any, hardware: Hardware, point: ResumePoint, rank: int = 0) -> Planner:
    """Make the checks of a job's start that need no data. `tokenizer` is None if it has yet to be trained."""
    check_resumable_config(point, config)
    planner = Planner.ahead_of_job(config, tokenizer, hardware, point, rank)
    if tokenizer is not None:
        identity = identity_of(config, tokenizer, planner.builder, point.order)
        check_resumable_model(point, config, identity, planner.builder.meta_model, tokenizer)
    check_settings(config, point, planner.builder, planner.tokenizer)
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
            probe_optimizer(factory, planner.builder.meta_model, planner.engine_config.sharding, torch.device("cpu"))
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
