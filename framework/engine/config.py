"""How a run lies on this job's ranks: precision, micro-batch and sharding. None of it changes what the run computes."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from framework import limits
from framework.config import Config
from framework.engine.devices import DTYPES, usable_memory
from framework.engine.world import World
from framework.engine.zero_config import ZeroConfig
from framework.errors import UserError
from framework.model.cost import Cost, Sharding
from framework.model.structure import is_stock
from framework.optim import LossScale

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    precision: str
    micro_batch: int
    accumulation: int
    sharding: Sharding
    max_grad_norm: float | None
    loss_scale: LossScale | None
    deepspeed: dict[str, Any] | None
    """The JSON that DeepSpeed is given, or None if Accelerate works alone."""

    @classmethod
    def choose(
        cls, config: Config, world: World, skeleton: torch.nn.Module, cost: Cost, accelerator: Any, kept: int | None
    ) -> Self:
        """`kept` is the micro-batch that the run has had so far."""
        zero = ZeroConfig.find(config.train, getattr(accelerator, "deepspeed_plugin", None))
        sharding = zero.sharding(world.size, world.local_size) if zero else Sharding(world.size)
        if sharding.stage and accelerator and not accelerator.deepspeed_plugin:
            raise UserError(
                "train.deepspeed is set, but your Accelerator has no DeepSpeed plugin. Pass no Accelerator."
            )
        precision = choose_precision(config.train.precision, world.device, zero, accelerator)
        rows = rows_per_rank(config, world.size)
        micro_batch = stated_micro_batch(config, zero, rows)
        if not micro_batch:
            capacity = min(world.gather(usable_memory(world.device, world.local_size)))
            chunked = expects_chunked_loss(config, skeleton)
            settings = {
                "half": precision != "fp32",
                "recompute": config.model.gradient_checkpointing,
                "chunked": chunked,
            }
            fitting = cost.micro_batches(rows, capacity, sharding, **settings)
            if not fitting:
                log.warning(
                    "By the estimate, even one sequence does not fit in memory. `pretrain plan` shows what would."
                )
            micro_batch = kept if kept in fitting else max(fitting, default=1)
        if sharding.stage:  # DeepSpeed reads it when it is first imported.
            os.environ.setdefault("DS_ACCELERATOR", world.device.type)
        filled = zero.filled(config, precision, micro_batch, sharding, cost) if zero else None
        scale = (zero.loss_scale if zero else LossScale()) if precision == "fp16" else None
        # DeepSpeed's stage 0 has no fp32 master weights in bf16, so Accelerate does that work alone.
        filled = filled if sharding.stage else None
        return cls(precision, micro_batch, rows // micro_batch, sharding, config.optimizer.max_grad_norm, scale, filled)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def __str__(self) -> str:
        sharding = self.sharding
        engine = f"ZeRO-{sharding.stage}" if sharding.stage else "DDP" if sharding.ranks > 1 else "One process"
        engine += " with offload" * (sharding.offload_optimizer or sharding.offload_parameters)
        return f"{engine}, {self.precision}, micro-batch {self.micro_batch}, accumulation {self.accumulation}"


def rows_per_rank(config: Config, ranks: int) -> int:
    rows, rest = divmod(config.train.global_batch_size, ranks)
    if rest:
        raise UserError(
            f"train.global_batch_size is {config.train.global_batch_size}, which {ranks} ranks cannot share evenly. "
            f"Make it a multiple, such as {(rows + 1) * ranks}, or start another number of ranks."
        )
    if rows * config.data.seq_len > limits.TOKENS_A_RANK:
        raise UserError(
            f"train.global_batch_size and data.seq_len give each of {ranks} ranks {rows * config.data.seq_len:,} "
            f"tokens a step, which is past the limit of {limits.TOKENS_A_RANK:,}. The batch size counts sequences."
        )
    return rows


def expects_chunked_loss(config: Config, skeleton: torch.nn.Module) -> bool:
    """What the memory estimate assumes, since only a model with weights can be probed."""
    wanted = config.model.chunked_loss
    if wanted == "auto" and not config.model.legacy:
        return is_stock(skeleton)
    return wanted is not False and isinstance(skeleton, PreTrainedModel)


def stated_micro_batch(config: Config, zero: ZeroConfig | None, rows: int) -> int | None:
    """The one that the config or DeepSpeed's JSON names for a rank's `rows`. None leaves it to the estimate."""
    stated = config.train.micro_batch_size
    micro_batch = (zero.micro_batch(rows) if zero else None) if stated == "auto" else stated
    if micro_batch and rows % micro_batch:
        raise UserError(
            f"train.micro_batch_size is {micro_batch}, which does not divide each rank's {rows} sequences "
            f"of the {config.train.global_batch_size} in train.global_batch_size. Set it to auto."
        )
    return micro_batch


def choose_precision(wanted: str, device: torch.device, zero: ZeroConfig | None = None, accelerator: Any = None) -> str:
    launchers = accelerator.mixed_precision if accelerator else os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launchers not in ("no", "bf16", "fp16"):
        raise UserError(f"Accelerate's mixed_precision is {launchers}, but only bf16 and fp16 are supported")
    if launchers != "no" and wanted not in ("auto", launchers):
        raise UserError(f"Accelerate's mixed_precision is {launchers}, but train.precision is {wanted}. Keep one.")
    if wanted != "auto":
        return wanted
    if chosen := (zero and zero.precision) or (launchers != "no" and launchers):
        return str(chosen)
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
