"""Choosing a run's engine and precision, from its config, its launcher and its hardware."""

import os
from dataclasses import dataclass
from typing import Any, Self

import torch

from framework.config import Config
from framework.data.schedule import rows_per_rank
from framework.distributed.parallel_dims import ParallelDims, Sharding
from framework.engine.fsdp_options import fsdp_notes
from framework.engine.hardware import DTYPES, Hardware
from framework.engine.zero_config import ZeroConfig
from framework.model.cost import Cost
from framework.optim.loss_scale import LossScale
from framework.system.errors import UserError


@dataclass(frozen=True)
class EngineConfig:
    sharding: Sharding
    precision: str
    micro_batch: int
    accumulation: int
    is_stated: bool
    """Whether the config or DeepSpeed's JSON gives the micro-batch."""
    max_grad_norm: float | None
    loss_scale: LossScale | None
    zero: ZeroConfig | None
    """DeepSpeed's JSON with the run's values filled in, or None if Accelerate works alone."""
    working_dtype: torch.dtype
    """The type of the weights that the model computes with. If it is not `dtype`, autocast lowers the matmuls."""
    notes: tuple[str, ...] = ()
    """Lines for the log, on what became of the settings of DeepSpeed's JSON and of the launcher."""

    @classmethod
    def choose(
        cls,
        config: Config,
        hardware: Hardware,
        dims: ParallelDims,
        cost: Cost,
        accelerator: Any = None,
        saved_precision: str | None = None,
        micro_batch: int = 1,
    ) -> Self:
        """`accelerator` is a user's own. `micro_batch` is the plan's, and counts only if none is stated."""
        rows = rows_per_rank(config, dims)
        zero = ZeroConfig.find(config.train, getattr(accelerator, "deepspeed_plugin", None))
        if zero and dims.fsdp:
            raise UserError(f"parallel asks for FSDP2, but {zero.name} sets up DeepSpeed. Start the run without it.")
        sharding = zero.sharding(dims, hardware.ranks_on_host) if zero else Sharding(dims)
        if sharding.stage and accelerator and not accelerator.deepspeed_plugin:
            raise UserError(
                "train.deepspeed is set, but your Accelerator has no DeepSpeed plugin. Pass no Accelerator."
            )
        precision = choose_precision(config.train.precision, hardware, zero, accelerator, saved_precision)
        stated = _stated_micro_batch(config, zero, rows)
        micro_batch = stated or micro_batch
        filled = zero.filled(config, precision, micro_batch, sharding, cost) if zero else None
        # Without partitioning, fp16 is left to autocast, which knows what overflows in it.
        autocasts = precision == "fp16" and not sharding.is_partitioned
        return cls(
            sharding,
            precision,
            micro_batch,
            accumulation=rows // micro_batch,
            is_stated=bool(stated),
            max_grad_norm=config.optimizer.max_grad_norm,
            loss_scale=(zero.loss_scale if zero else LossScale()) if precision == "fp16" else None,
            # DeepSpeed's stage 0 has no fp32 master weights in bf16, so Accelerate does that work alone.
            zero=filled if sharding.stage else None,
            working_dtype=torch.float32 if autocasts else DTYPES[precision],
            notes=filled.notes if filled else fsdp_notes(),
        )

    @property
    def dims(self) -> ParallelDims:
        return self.sharding.dims

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def __str__(self) -> str:
        sharding = self.sharding
        engine = f"ZeRO-{sharding.stage}" if sharding.stage else "DDP" if sharding.ranks > 1 else "One process"
        engine = "FSDP2" if self.dims.fsdp else engine
        offload = " with offload" if sharding.offload_optimizer or sharding.offload_parameters else ""
        splits = [f"{key} {size}" for key, size in self.dims.splits.items()]
        batches = f"micro-batch {self.micro_batch}, accumulation {self.accumulation}"
        return ", ".join([engine + offload, *splits, self.precision, batches])


def choose_precision(
    wanted: str, hardware: Hardware, zero: ZeroConfig | None = None, accelerator: Any = None, saved: str | None = None
) -> str:
    """The stated precision, or else the `saved` one of the steps so far, or else the launcher's or the GPU's best."""
    launchers = accelerator.mixed_precision if accelerator else os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launchers not in ("no", "bf16", "fp16"):
        raise UserError(f"Accelerate's mixed_precision is {launchers}, but only bf16 and fp16 are supported")
    if launchers != "no" and wanted not in ("auto", launchers):
        raise UserError(f"Accelerate's mixed_precision is {launchers}, but train.precision is {wanted}. Keep one.")
    if wanted != "auto":
        return wanted
    chosen = (zero and zero.precision) or (launchers != "no" and launchers)
    best = "fp32" if hardware.device != "cuda" else "bf16" if hardware.bf16 else "fp16"
    if saved and ((chosen and chosen != saved) or (saved, best) == ("bf16", "fp16")):
        reason = f"the launcher or DeepSpeed's file asks for {chosen}" if chosen else f"the {hardware.name} has none"
        raise UserError(
            f"The run trains in {saved}, but {reason}. To change the run, set train.precision={chosen or best}."
        )
    return str(saved or chosen or best)


def _stated_micro_batch(config: Config, zero: ZeroConfig | None, rows: int) -> int | None:
    stated = config.train.micro_batch_size
    size = (zero.micro_batch(rows) if zero else None) if stated == "auto" else stated
    if size and rows % size:
        key = f"{zero.name}: train_micro_batch_size_per_gpu" if zero and stated == "auto" else "train.micro_batch_size"
        raise UserError(
            f"{key} is {size}, which does not divide each rank's {rows} sequences "
            f"of the {config.train.global_batch_size} in train.global_batch_size. Set it to auto."
        )
    return size
