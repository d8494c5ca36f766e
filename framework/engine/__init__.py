"""Where a step runs. Nothing outside this package knows whether ZeRO is on."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from framework.engine.base import Engine, Piece
from framework.engine.layout import Layout
from framework.engine.plain import PlainEngine
from framework.engine.world import World
from framework.errors import UserError
from framework.logs import hush

__all__ = ["Engine", "Layout", "Piece", "World", "open_engine", "take_over"]


def take_over(accelerator: Any) -> torch.device | None:
    """Call before any model is made. Returns the device of a user's own Accelerator."""
    for other in ("FSDP", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{other}", "").lower() == "true":
            raise UserError(f"Accelerate is set up for {other}, which is not supported. Use DDP or DeepSpeed.")
    unset_hf_deepspeed_config()  # A plugin makes transformers partition every model, skeletons included.
    return accelerator and accelerator.device


@contextmanager
def open_engine(world: World, layout: Layout, accelerator: Any = None) -> Iterator[Engine]:
    with ExitStack() as stack:
        kind: type[Engine] = PlainEngine
        if layout.deepspeed:
            kind = _zero_engine(world, layout)
        if layout.deepspeed or world.launch.launcher:
            stack.enter_context(patch_environment(**world.launch.variables(world.local_size, world.device.index)))
        if accelerator is None:
            accelerator = stack.enter_context(_own_accelerator(world, layout))
        elif layout.deepspeed:
            accelerator.deepspeed_plugin.deepspeed_config.clear()
            accelerator.deepspeed_plugin.deepspeed_config.update(layout.deepspeed)
        elif accelerator.deepspeed_plugin:
            raise UserError("Your Accelerator's DeepSpeed plugin has ZeRO stage 0. Leave the plugin out.")
        if (seen := accelerator.num_processes) != world.size and not layout.deepspeed:
            raise UserError(f"Your Accelerator sees {seen} of the {world.size} ranks. On CPU, give it cpu=True.")
        engine = kind(world, layout, accelerator)
        stack.callback(engine.close)
        yield engine


def _zero_engine(world: World, layout: Layout) -> type[Engine]:
    try:
        import deepspeed
    except ImportError:
        raise UserError("ZeRO needs DeepSpeed, which installs on Linux only") from None
    from framework.engine.zero import Zero3Engine, ZeroEngine

    if layout.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("train.precision is fp16, which DeepSpeed does not support on this device. Use bf16.")
    # This op takes over a minute to build, needs a compiler, and can crash across hosts.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    logging.getLogger("DeepSpeed").setLevel(logging.WARNING if world.is_first else logging.ERROR)
    hush("DeepSpeed", "ZeRO with an untested optimizer")  # Muon, which our own tests run at each stage.
    # Of DeepSpeed's own calls.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    world.connect()
    return Zero3Engine if layout.sharding.stage == 3 else ZeroEngine


@contextmanager
def _own_accelerator(world: World, layout: Layout) -> Iterator[Any]:
    """The layout has taken in the launcher's settings, so Accelerate must not read them again."""
    zero, on_cpu = layout.deepspeed is not None, world.device.type == "cpu"
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch_environment(
        ACCELERATE_USE_DEEPSPEED=zero,
        ACCELERATE_USE_CPU=on_cpu and not zero,  # With both, Accelerate silently gives DDP.
        ACCELERATE_CONFIG_DS_FIELDS="",
        ACCELERATE_GRADIENT_ACCUMULATION_STEPS=layout.accumulation,
        ACCELERATE_GRADIENT_CLIPPING="auto",
        ACCELERATE_DYNAMO_BACKEND="no",
        OMP_NUM_THREADS=torch.get_num_threads(),
    ):
        try:
            accelerator = Accelerator(
                mixed_precision=layout.precision if zero and layout.precision != "fp32" else "no",
                deepspeed_plugin=DeepSpeedPlugin(layout.deepspeed, zero3_init_flag=False) if zero else None,
                # Without a backend, every CPU rank under DeepSpeed believes that it is alone.
                kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if zero and on_cpu else [],
            )
            unset_hf_deepspeed_config()
            yield accelerator
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
