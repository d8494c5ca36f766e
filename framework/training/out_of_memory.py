"""What to tell a user whose job has run out of memory."""

import math

import torch

from framework.system.errors import UserError, first_line
from framework.training.spec import RunSpec

_REMEDIES = (
    "set model.gradient_checkpointing=true, move train.deepspeed up (zero2, zero3, zero3_offload), raise "
    "parallel.sequence. `pretrain plan` shows what fits."
)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def out_of_memory(error: Exception, first_remedy: str = "") -> UserError:
    return UserError(f"Out of memory. In this order: {first_remedy}{_REMEDIES} ({first_line(error)})")


def smaller_micro_batch(spec: RunSpec, index: int) -> str:
    """The remedy that at least halves a stage's micro-batch, if any does. Later stages inherit the size."""
    engine, later = spec.stage(index).engine, (spec.stage(at).engine for at in range(index, len(spec.stages)))
    rows = math.gcd(*(each.micro_batch * each.accumulation for each in later))
    if not (size := max((size for size in range(1, engine.micro_batch // 2 + 1) if rows % size == 0), default=0)):
        return ""
    key = f"train.stages.{index - 1}.micro_batch_size" if index else "train.micro_batch_size"
    if engine.is_stated and spec.stage(index).config.train.micro_batch_size == "auto":
        key = "DeepSpeed's train_micro_batch_size_per_gpu"
    return f"set {key}={size} (it is {engine.micro_batch}{'' if engine.is_stated else ', as auto chose'}), "
