"""Choosing a run's engine and precision, from its config, its launcher and its hardware."""

import os
from dataclasses import dataclass
from typing import Any, Self

import torch

from framework.config import Config
from framework.data.schedule import rows_per_rank
from framework.distributed.parallel_dims import ParallelDims, Sharding
from framework.engine.hardware import DTYPES, Hardware
from framework.engine.zero_config import ZeroConfig
from framework.model.cost import Cost
from framework.model.parallel.layout import Layout
from framework.optim.schedules import LossScale
from framework.plan import Saving
from framework.system.errors import UserError

_SIZES = {"DP_REPLICATE_SIZE": "replicate", "TP_SIZE": "tensor", "CP_SIZE": "sequence", "SP_SIZE": "sequence"}
_STRATEGIES = {"1": "FULL_SHARD", "2": "SHARD_GRAD_OP", "3": "NO_SHARD", "4": "HYBRID_SHARD", "5": "HYBRID_SHARD_ZERO2"}
_REFUSED = {
    "FSDP_OFFLOAD_PARAMS": "FSDP2 has no offload here. Turn it off, or use accelerate_configs/zero3_offload.yaml",
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": "activations cannot be offloaded here. Turn it off",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM is not supported. Use a config for DDP, DeepSpeed or FSDP",
}


def with_launchers_layout(config: Config) -> Config:
    """The config, with the `parallel` section that an Accelerate YAML for FSDP asks for through its variables."""
    for variable, reason in _REFUSED.items():
        if _is_on(variable):
            raise UserError(f"Accelerate's config sets {variable.lower()}, but {reason}.")
    if not _is_on("ACCELERATE_USE_FSDP"):
        return config
    stated = [(key, int(os.environ.get(f"PARALLELISM_CONFIG_{name}", 1))) for name, key in _SIZES.items()]
    layout: dict[str, Any] = {"fsdp": config.parallel.fsdp or _strategy() != "NO_SHARD"}
    if _strategy().startswith("HYBRID"):
        stated.insert(0, ("replicate", int(os.environ.get("GROUP_WORLD_SIZE", 1))))
    for key, size in stated:
        if size > 1 and getattr(config.parallel, key) not in (1, size):
            raise UserError(f"Accelerate's config makes parallel.{key} {size}, but the run's config sets another size")
        layout |= {key: size} if size > 1 else {}
    recomputes = config.model.gradient_checkpointing
    if recomputes in ("auto", False) and _is_on("FSDP_ACTIVATION_CHECKPOINTING"):
        recomputes = True
    config = config.changed(parallel=layout, model={"gradient_checkpointing": recomputes})
    if conflict := config.layout_conflict():
        raise UserError(f"Accelerate's config is for FSDP, so {conflict}")
    return config


def fsdp_notes() -> tuple[str, ...]:
    if not _is_on("ACCELERATE_USE_FSDP"):
        return ()
    return (
        f"Accelerate's FSDP config ({_strategy()}) sets `parallel`. Its options for wrapping, resharding, prefetching, "
        "loading and saving have no effect, since the trainer does those itself.",
    )


def _strategy() -> str:
    """The sharding strategy. FSDP1's may stand under either name, and FSDP2 has true or false under the first."""
    names = (os.environ.get(f"FSDP_{key}", "").upper() for key in ("RESHARD_AFTER_FORWARD", "SHARDING_STRATEGY"))
    known = (_STRATEGIES.get(name, name) for name in names if name in (*_STRATEGIES, *_STRATEGIES.values()))
    return next(known, "FULL_SHARD")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


@dataclass(frozen=True)
class EngineConfig:
    sharding: Sharding
    precision: str
    micro_batch: int
    accumulation: int
    max_grad_norm: float | None
    loss_scale: LossScale | None
    zero: ZeroConfig | None
    """DeepSpeed's JSON with the run's values filled in, or None if Accelerate works alone."""
    working_dtype: torch.dtype
    """The type of the weights that the model computes with. If it is not `dtype`, autocast lowers the matmuls."""
    notes: tuple[str, ...] = ()
    """Lines for the log, on what became of the settings of DeepSpeed's JSON and of the launcher."""
    layout: Layout = Layout()
    fp8: bool = False
    saving: Saving = Saving()

    @classmethod
    def choose(
        cls,
        config: Config,
        hardware: Hardware,
        layout: Layout,
        cost: Cost,
        zero: ZeroConfig | None,
        micro_batch: int,
        accelerator: Any,
        saved_precision: str | None,
    ) -> Self:
        """`zero` is DeepSpeed's JSON as it was read."""
        dims = layout.dims
        if zero and dims.fsdp:
            raise UserError(f"parallel asks for FSDP2, but {zero.name} sets up DeepSpeed. Start the run without it.")
        sharding = zero.sharding(dims, hardware.ranks_on_host) if zero else Sharding(dims)
        if sharding.stage and accelerator and not accelerator.deepspeed_plugin:
            raise UserError(
                "train.deepspeed is set, but your Accelerator has no DeepSpeed plugin. Pass no Accelerator."
            )
        precision = choose_precision(config.train.precision, hardware, zero, accelerator, saved_precision)
        filled = zero.filled(config, precision, micro_batch, sharding, cost) if zero else None
        # Without partitioning, fp16 is left to autocast, which knows what overflows in it.
        autocasts = precision == "fp16" and not sharding.is_partitioned
        return cls(
            sharding,
            precision,
            micro_batch,
            accumulation=rows_per_rank(config, dims) // micro_batch,
            max_grad_norm=config.optimizer.max_grad_norm,
            loss_scale=(zero.loss_scale if zero else LossScale()) if precision == "fp16" else None,
            # DeepSpeed's stage 0 has no fp32 master weights in bf16, so Accelerate does that work alone.
            zero=filled if sharding.stage else None,
            working_dtype=torch.float32 if autocasts else DTYPES[precision],
            notes=filled.notes if filled else fsdp_notes(),
            layout=layout,
            fp8=config.model.fp8,
        )

    @property
    def dims(self) -> ParallelDims:
        return self.sharding.dims

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def needs_same_weights(self) -> bool:
        """Whether all ranks must use the same weights in the same order. DDP and plain ZeRO-1 reduce in a fixed one."""
        overlaps = self.zero and self.zero.get("zero_optimization.overlap_comm")
        return self.dims.ranks > 1 and (self.dims.fsdp or self.sharding.stage > 1 or bool(overlaps))

    def __str__(self) -> str:
        sharding = self.sharding
        engine = f"ZeRO-{sharding.stage}" if sharding.stage else "DDP" if sharding.ranks > 1 else "One process"
        engine = "FSDP2" if self.dims.fsdp else engine
        offload = " with offload" if sharding.offload_optimizer or sharding.offload_parameters else ""
        splits = [f"{key} {size}" for key, size in self.dims.splits.items()]
        batches = f"micro-batch {self.micro_batch}, accumulation {self.accumulation}"
        cuts = f"chunks of {'+'.join(map(str, self.layout.cuts))} blocks" * bool(self.layout.cuts)
        return ", ".join(filter(None, [engine + offload, *splits, self.precision, batches, str(self.saving), cuts]))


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
