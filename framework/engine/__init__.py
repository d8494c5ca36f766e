"""Engines, which run a step on this job's ranks: DDP (also for one process), DeepSpeed ZeRO and FSDP2."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from framework.distributed.world import World
from framework.engine import compat
from framework.engine.base import Engine, TensorShard
from framework.engine.config import EngineConfig
from framework.engine.ddp import DDPEngine
from framework.engine.fsdp import FSDPEngine
from framework.engine.hardware import host_threads_for_offload
from framework.system.errors import UserError
from framework.system.logs import suppress_log

__all__ = ["Engine", "EngineConfig", "TensorShard", "adopt_accelerator", "open_engine"]


def adopt_accelerator(accelerator: Any) -> torch.device | None:
    """The device of a user's own Accelerator, if there is one. Call this before any model is made."""
    unset_hf_deepspeed_config()  # A plugin makes transformers partition every model, also those on the meta device.
    return accelerator and accelerator.device


@contextmanager
def open_engine(world: World, config: EngineConfig, accelerator: Any = None) -> Iterator[Engine]:
    """The engine that `config` has chosen, still without a model. `accelerator` is a user's own."""
    kind = _zero_engine(world, config) if config.zero else FSDPEngine if config.dims.fsdp else DDPEngine
    if kind is not DDPEngine:  # The others need a process group even for one rank.
        world.connect()
    with ExitStack() as stack:
        if config.sharding.offload_optimizer and world.device.type == "cuda":
            stack.enter_context(host_threads_for_offload(world))
        if config.zero or world.launch.launcher:
            stack.enter_context(patch_environment(**world.launch.variables(world.local_size, world.device.index)))
        if accelerator is None:
            accelerator = stack.enter_context(_new_accelerator(world, config))
        else:
            _fit_accelerator(accelerator, world, config)
        engine = kind(world, config, accelerator)
        with engine.resources:
            yield engine


def _zero_engine(world: World, config: EngineConfig) -> type[Engine]:
    try:
        import deepspeed
    except ImportError:
        raise UserError("ZeRO needs DeepSpeed, which installs on Linux only") from None
    from framework.engine.zero import Zero3Engine, ZeroEngine

    if config.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("train.precision is fp16, which DeepSpeed does not support on this device. Use bf16.")
    compat.disable_shared_memory_op()
    logging.getLogger("DeepSpeed").setLevel(logging.WARNING if world.is_rank0 else logging.ERROR)
    suppress_log("DeepSpeed", "ZeRO with an untested optimizer")  # Muon, which our own tests run at each stage.
    # DeepSpeed's own calls cause these warnings.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    return Zero3Engine if config.sharding.stage == 3 else ZeroEngine


def _fit_accelerator(accelerator: Any, world: World, config: EngineConfig) -> None:
    """Give a user's Accelerator the filled DeepSpeed JSON, or check that it agrees with a job without ZeRO."""
    if config.zero:
        accelerator.deepspeed_plugin.deepspeed_config.clear()
        accelerator.deepspeed_plugin.deepspeed_config.update(config.zero.tree)
    elif accelerator.deepspeed_plugin:
        raise UserError("Your Accelerator's DeepSpeed plugin has ZeRO stage 0. Leave the plugin out.")
    elif (seen := accelerator.num_processes) != world.size:
        raise UserError(f"Your Accelerator sees {seen} of the {world.size} ranks. On CPU, give it cpu=True.")


@contextmanager
def _new_accelerator(world: World, config: EngineConfig) -> Iterator[Any]:
    """The job's Accelerator. `config` has taken in the launcher's settings, so it must not read them again."""
    zero, on_cpu = config.zero is not None, world.device.type == "cpu"
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch_environment(
        ACCELERATE_USE_DEEPSPEED=zero,
        ACCELERATE_USE_CPU=on_cpu and not zero,  # With both, Accelerate silently gives DDP.
        ACCELERATE_USE_FSDP=False,
        ACCELERATE_USE_PARALLELISM_CONFIG=False,
        ACCELERATE_CONFIG_DS_FIELDS="",
        ACCELERATE_GRADIENT_ACCUMULATION_STEPS=config.accumulation,
        ACCELERATE_GRADIENT_CLIPPING="auto",
        ACCELERATE_DYNAMO_BACKEND="no",
        OMP_NUM_THREADS=torch.get_num_threads(),
    ):
        try:
            accelerator = Accelerator(
                mixed_precision=config.precision if zero and config.precision != "fp32" else "no",
                deepspeed_plugin=DeepSpeedPlugin(config.zero.tree, zero3_init_flag=False) if config.zero else None,
                # Without a backend, every CPU rank under DeepSpeed believes that it is alone.
                kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if zero and on_cpu else [],
            )
            unset_hf_deepspeed_config()
            yield accelerator
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
