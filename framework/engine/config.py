"""Choosing how a run computes on its hardware: the engine, the precision and the micro-batch."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from framework.config import Config
from framework.data.schedule import rows_per_rank
from framework.distributed.parallel_dims import ParallelDims, Sharding
from framework.engine.fsdp_options import fsdp_notes
from framework.engine.hardware import DTYPES, Hardware
from framework.engine.zero_config import ZeroConfig
from framework.model.cost import Cost
from framework.model.memory import Memory, MemoryModel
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
    memory: Memory
    """The estimate for one rank."""
    fits: bool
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
        saved: int | None,
        accelerator: Any = None,
        had: str | None = None,
    ) -> Self:
        """`saved` is the checkpoint's micro-batch, and `had` its precision. `accelerator` is a user's own."""
        rows = rows_per_rank(config, dims)
        zero = ZeroConfig.find(config.train, getattr(accelerator, "deepspeed_plugin", None))
        if zero and dims.fsdp:
            raise UserError(f"parallel asks for FSDP2, but {zero.name} sets up DeepSpeed. Start the run without it.")
        sharding = zero.sharding(dims, hardware.ranks_on_host) if zero else Sharding(dims)
        if sharding.stage and accelerator and not accelerator.deepspeed_plugin:
            raise UserError(
                "train.deepspeed is set, but your Accelerator has no DeepSpeed plugin. Pass no Accelerator."
            )
        precision = choose_precision(config.train.precision, hardware, zero, accelerator, had)
        stated, memory = _stated_micro_batch(config, zero, rows), _memory_model(config, cost, sharding, precision)
        fit = _fit(memory, rows, hardware.capacity, stated, saved)
        filled = zero.filled(config, precision, fit["micro_batch"], sharding, cost) if zero else None
        return cls(
            sharding,
            precision,
            **fit,
            is_stated=bool(stated),
            max_grad_norm=config.optimizer.max_grad_norm,
            loss_scale=(zero.loss_scale if zero else LossScale()) if precision == "fp16" else None,
            # DeepSpeed's stage 0 has no fp32 master weights in bf16, so Accelerate does that work alone.
            zero=filled if sharding.stage else None,
            working_dtype=torch.float32 if memory.autocast else DTYPES[precision],
            notes=filled.notes if filled else fsdp_notes(),
        )

    def fitted(self, config: Config, cost: Cost, capacity: float, saved: int | None) -> Self:
        """With the micro-batch that suits another `cost`. `zero` stays, since the engines count micro-batches."""
        memory, stated = _memory_model(config, cost, self.sharding, self.precision), self.is_stated * self.micro_batch
        return replace(self, **_fit(memory, self.micro_batch * self.accumulation, capacity, stated, saved))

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
    wanted: str, hardware: Hardware, zero: ZeroConfig | None = None, accelerator: Any = None, had: str | None = None
) -> str:
    """What `train.precision` states, or else what the run `had`. For a new one, the launcher or the GPU decides."""
    launchers = accelerator.mixed_precision if accelerator else os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launchers not in ("no", "bf16", "fp16"):
        raise UserError(f"Accelerate's mixed_precision is {launchers}, but only bf16 and fp16 are supported")
    if launchers != "no" and wanted not in ("auto", launchers):
        raise UserError(f"Accelerate's mixed_precision is {launchers}, but train.precision is {wanted}. Keep one.")
    if wanted != "auto":
        return wanted
    chosen = (zero and zero.precision) or (launchers != "no" and launchers)
    best = "fp32" if hardware.device != "cuda" else "bf16" if hardware.bf16 else "fp16"
    if had and ((chosen and chosen != had) or (had, best) == ("bf16", "fp16")):
        obstacle = f"the launcher or DeepSpeed's file asks for {chosen}" if chosen else f"the {hardware.name} has none"
        raise UserError(
            f"The run trains in {had}, but {obstacle}. To change the run, set train.precision={chosen or best}."
        )
    return str(had or chosen or best)


def _memory_model(config: Config, cost: Cost, sharding: Sharding, precision: str) -> MemoryModel:
    half = precision != "fp32"
    # Under DDP, fp16 is left to autocast, which knows what overflows in it. So was bf16 in release 1.
    autocast = half and not sharding.is_partitioned and (precision == "fp16" or config.model.legacy)
    return MemoryModel(cost, sharding, half, config.model.gradient_checkpointing, autocast)


def _fit(memory: MemoryModel, rows: int, capacity: float, stated: int | None, saved: int | None) -> dict[str, Any]:
    """The fields that follow from the micro-batch: the stated one, or else the saved one or the largest that fits."""
    fitting = memory.micro_batches(rows, capacity)
    size = stated or (saved if saved in fitting else max(fitting, default=1))
    return {"micro_batch": size, "accumulation": rows // size, "memory": memory.of_step(size), "fits": size in fitting}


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
