"""Choosing and building the optimizer's implementation."""

import logging
import os
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import patch_environment

from framework.config.optimizer import OptimizerConfig
from framework.distributed.parallel_dims import ParallelDims, Sharding
from framework.distributed.world import World
from framework.optim.muon import Muon
from framework.optim.user_optimizer import OptimizerFactory, UserOptimizer
from framework.system.errors import UserError, first_line

log = logging.getLogger(__name__)

_OPS = {"fused_adam": "FusedAdam", "cpu_adam": "DeepSpeedCPUAdam"}


def build_optimizer(
    groups: list[dict[str, Any]],
    config: OptimizerConfig,
    world: World,
    dims: ParallelDims,
    dtype: torch.dtype,
    sharding: Sharding,
    factory: OptimizerFactory | None,
) -> torch.optim.Optimizer:
    """`dtype` is that of the forward pass."""
    settings: dict[str, Any] = {"lr": config.lr, "betas": config.betas, "eps": config.eps}
    if factory:
        log.info("Optimizer: %s, on %s", config.factory, "flat tensors" if factory.is_elementwise else "whole tensors")
        return UserOptimizer(groups, factory)
    if config.name == "muon":
        name = "NorMuon" if config.normuon else "Muon"
        log.info("Optimizer: %s for the hidden matrices, and torch's fused AdamW for the rest", name)
        return Muon(groups, config, dims, world.device, dtype)
    if op := _choose_op(config.implementation, sharding, world):
        from deepspeed.ops import adam

        log.info("Optimizer: DeepSpeed's %s", _OPS[op])
        return getattr(adam, _OPS[op])(groups, **settings)
    log.info("Optimizer: torch's fused AdamW")
    return torch.optim.AdamW(groups, fused=True, **settings)


def _choose_op(wanted: str, sharding: Sharding, world: World) -> str | None:
    """The DeepSpeed op that implements AdamW here, or None for torch's own."""
    on_gpu = world.device.type == "cuda"
    fitting = "cpu_adam" if sharding.offload_optimizer else "fused_adam"
    # Without ZeRO, torch's kernel also clips, where DeepSpeed's needs another pass.
    if wanted == "torch" or (wanted == "auto" and not (on_gpu and sharding.stage)):
        return None
    if wanted != "auto" and on_gpu and wanted != fitting:
        raise UserError(f"optimizer.implementation is {wanted}, which cannot reach the state here. Use {fitting}.")
    op = fitting if wanted == "auto" else wanted
    # One rank builds, so that the others find it done.
    obstacle = world.run_on_rank0(lambda: _load(op)) or world.first_of(_load(op))
    if obstacle and wanted != "auto":
        raise UserError(f"optimizer.implementation is {wanted}, but DeepSpeed cannot build it: {obstacle}")
    if obstacle:
        log.warning("DeepSpeed cannot build %s here: %s", _OPS[op], obstacle)
    return None if obstacle else op


def _load(op: str) -> str | None:
    """Build or load a DeepSpeed op, and return what went wrong."""
    try:
        from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

        builder = FusedAdamBuilder() if op == "fused_adam" else CPUAdamBuilder()
        if builder.name not in builder._loaded_ops:
            log.info("Loading DeepSpeed's %s. The first time it is compiled, which takes a minute or two.", _OPS[op])
            with _building(builder.name):
                builder.load()
    except Exception as error:  # noqa: BLE001 - DeepSpeed raises plain Exception when it finds no CUDA toolkit.
        return first_line(error)
    return None


def _building(name: str) -> AbstractContextManager[None]:
    from torch.utils.cpp_extension import _get_build_directory

    # A killed build leaves this file behind, and torch would wait for it for ever, in silence.
    lock = Path(_get_build_directory(name, verbose=False), "lock")
    if lock.exists() and lock.stat().st_mtime < psutil.Process().create_time() - 15 * 60:
        log.warning("Removing %s, which a killed build left behind", lock)
        lock.unlink(missing_ok=True)
    elif lock.exists():
        log.warning("Waiting for another process to build %s. If none is, remove %s.", name, lock)
    # The environment's own ninja comes first, also when the environment is not activated: another one rebuilds.
    return patch_environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
