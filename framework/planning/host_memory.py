"""The host memory that a job needs on each node, which its script asks the scheduler for."""

from dataclasses import replace

from framework.config import Config
from framework.engine.config import EngineConfig
from framework.export.folder import SHARD_BYTES
from framework.model.cost import Cost
from framework.model.memory import MemoryModel
from framework.training.planner import Planner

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
    config, cost, engine = planner.config, replace(planner.cost, device=device), planner.engine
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
        memory = MemoryModel(cost, engine.sharding, engine.precision != "fp32", model.gradient_checkpointing)
        each += 2 * memory.of_step(1 if config.train.micro_batch_size == "auto" else engine.micro_batch).total
    at_peak = max(building, ranks_on_host * each + exporting, _TOKENIZING_BYTES[device])
    return int(_MARGIN * (ranks_on_host * _PROCESS_BYTES[device] + whole + at_peak))
