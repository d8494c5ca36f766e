"""An Accelerate YAML for FSDP, which `accelerate launch` passes on as variables, in terms of the run's config."""

import os
from typing import Any

from framework.config import Config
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
    recomputes = config.model.gradient_checkpointing or _is_on("FSDP_ACTIVATION_CHECKPOINTING")
    model = config.model.model_copy(update={"gradient_checkpointing": recomputes})
    config = config.model_copy(update={"parallel": config.parallel.model_copy(update=layout), "model": model})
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
