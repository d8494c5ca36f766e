"""Building the optimizer: its parameter groups, and the implementation that suits the engine."""

import difflib
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from accelerate.utils import patch_environment
from torch import nn

from framework.config.train import OptimizerConfig, ParameterGroup
from framework.distributed.parallel_dims import ParallelDims, Sharding
from framework.distributed.world import World
from framework.optim.muon import Muon, Projections
from framework.optim.user_optimizer import OptimizerFactory, UserOptimizer
from framework.system.errors import UserError, first_line

log = logging.getLogger(__name__)

Role = Literal["matrix", "conv", "embedding", "head", "no_decay"]
Names = Mapping[nn.Parameter, Sequence[str]]
_RATIO_KEYS: dict[Role, str] = {"embedding": "embedding_lr_ratio", "head": "head_lr_ratio", "no_decay": "norm_lr_ratio"}


def parameter_groups(
    roles: dict[nn.Parameter, Role],
    names: Names,
    config: OptimizerConfig,
    width_ratio: Callable[[nn.Parameter, bool], float] = lambda parameter, orthogonalized: 1.0,
) -> list[dict[str, Any]]:
    """The optimizer's groups, by role and by `optimizer.groups`. Each has the schedule's rate times its `lr_ratio`.

    `width_ratio` is the factor that `model.base_width` puts on a learning rate. The weight decay is divided by it, so
    that a step shrinks a weight by the same share at every width.
    """
    decaying = {"matrix", "conv", "head"} | ({"embedding"} if config.decay_embeddings else set())
    rules, ratios = _rules({parameter: names[parameter] for parameter in roles}, config), _role_ratios(roles, config)
    members: dict[object, dict[str, Any]] = {}
    for parameter, role in roles.items():
        rule, orthogonalize = rules.get(parameter), role == "matrix" and config.name == "muon"
        decay = config.weight_decay if role in decaying else 0.0
        ratio = config.muon_lr_ratio if orthogonalize else ratios.get(role, 1.0)
        if rule:
            decay, ratio = decay if rule.weight_decay is None else rule.weight_decay, ratio * rule.lr_ratio
        by_width = round(width_ratio(parameter, orthogonalize), 12)  # The last bit must not split a group.
        settings = {"weight_decay": decay / by_width, "orthogonalize": orthogonalize, "lr_ratio": ratio * by_width}
        group = members.setdefault((role in decaying, *settings.values()), {"params": [], **settings})
        group["params"].append(parameter)
    return list(members.values())


def _role_ratios(roles: dict[nn.Parameter, Role], config: OptimizerConfig) -> dict[Role, float]:
    ratios = {role: getattr(config, key) for role, key in _RATIO_KEYS.items()}
    for role, key in _RATIO_KEYS.items():
        if ratios[role] != 1 and role not in roles.values():
            tied = " A tied head counts as an embedding." if role == "head" else ""
            raise UserError(f"optimizer.{key} has no effect, since no such weight trains.{tied} Set it to 1.")
    return ratios


def _rules(trained: Names, config: OptimizerConfig) -> dict[nn.Parameter, ParameterGroup]:
    rules: dict[nn.Parameter, ParameterGroup] = {}
    for index, group in enumerate(config.groups):
        key = f"optimizer.groups.{index}"
        if not (own := [each for each in matching(group.match, trained, key, "that trains") if each not in rules]):
            raise UserError(f"{key} has no effect, since the groups above it take all that it matches. Move it up.")
        rules |= dict.fromkeys(own, group)
    return rules


def matching(glob: str, names: Names, key: str, kind: str = "of the model") -> list[nn.Parameter]:
    """The parameters that the glob under `key` matches by any of their names. There must be one."""
    if found := [each for each, aliases in names.items() if any(fnmatchcase(name, glob) for name in aliases)]:
        return found
    known = [name for aliases in names.values() for name in aliases]
    nearest = difflib.get_close_matches(glob.strip("*"), known, 3, cutoff=0)
    raise UserError(
        f"{key}: '{glob}' matches no parameter {kind}. It must match a whole name, such as {', '.join(nearest)}."
    )


_OPS = {"fused_adam": "FusedAdam", "cpu_adam": "DeepSpeedCPUAdam"}


def build_optimizer(
    groups: list[dict[str, Any]],
    config: OptimizerConfig,
    world: World,
    dims: ParallelDims,
    dtype: torch.dtype,
    sharding: Sharding,
    factory: OptimizerFactory | None,
    fused: Mapping[str, Projections],
) -> torch.optim.Optimizer:
    """The optimizer that the config asks for, over `groups`. `dtype` is that of the forward pass."""
    settings: dict[str, Any] = {"lr": config.lr, "betas": config.betas, "eps": config.eps}
    if factory:
        log.info("Optimizer: %s, on %s", config.factory, "flat tensors" if factory.is_elementwise else "whole tensors")
        return UserOptimizer(groups, factory)
    if config.name == "muon":
        name = "NorMuon" if config.normuon else "Muon"
        log.info("Optimizer: %s for the hidden matrices, and torch's fused AdamW for the rest", name)
        return Muon(groups, config, dims, world.device, dtype, fused)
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
    reason = world.run_on_rank0(lambda: _load(op)) or world.first_of(_load(op))
    if reason and wanted != "auto":
        raise UserError(f"optimizer.implementation is {wanted}, but DeepSpeed cannot build it: {reason}")
    if reason:
        log.warning("DeepSpeed cannot build %s here: %s", _OPS[op], reason)
    return None if reason else op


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
    """Clear a stale lock on an op's build, and return the environment to build it in."""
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
