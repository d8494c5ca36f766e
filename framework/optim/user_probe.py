"""Finding out, on a few small tensors, whether a user's optimizer can be partitioned and resumed."""

import copy
import inspect
import logging
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from framework import user_code
from framework.config.optimizer import OptimizerConfig
from framework.distributed.parallel_dims import Region, Sharding
from framework.optim.state import FlatSlice
from framework.optim.user_optimizer import OptimizerFactory, UserOptimizer
from framework.system.errors import UserError, first_line
from framework.system.state_json import to_json

log = logging.getLogger(__name__)

Shape = tuple[int, ...]
_LARGE_MATRIX = (160, 128)
"""Some optimizers treat only large matrices in their own way."""
_GRADIENT_SIZES = (1e-3, 1.0, 1e-2, 1e2, 1.0, 1e-4)
"""The gradient's size at each step. It changes so much that any clipping comes into play."""


def find_factory(config: OptimizerConfig, seed: int) -> OptimizerFactory:
    """Import `optimizer.factory`. It gets `lr`, `weight_decay`, `betas` and `eps` if it has such parameters."""
    function = user_code.find(str(config.factory), "optimizer.factory")
    parameters, offered = inspect.signature(function).parameters, {"lr": config.lr, "weight_decay": config.weight_decay}
    for key in ("betas", "eps"):
        value, default = getattr(config, key), getattr(parameters.get(key), "default", None)
        is_another_kind = isinstance(default, tuple) and not (isinstance(value, tuple) and len(value) == len(default))
        if key in parameters and not is_another_kind and key not in config.factory_args:
            offered[key] = value
        elif value != OptimizerConfig.model_fields[key].default:
            raise UserError(f"optimizer.{key} does not reach {config.factory}. Remove it, or use factory_args.")
    for key in {"lr", "weight_decay"} & config.factory_args.keys():
        raise UserError(f"optimizer.factory_args.{key} would have no effect. Set optimizer.{key}.")
    make = user_code.bind(function, "optimizer.factory_args", config.factory_args, positional=1, offered=offered)
    return OptimizerFactory(make, config.lr, seed)


def probe_optimizer(
    factory: OptimizerFactory, meta_model: nn.Module, sharding: Sharding, device: torch.device
) -> OptimizerFactory:
    """Refuse an optimizer that a resume or the engine would change, and note the moments of an elementwise one."""
    real = {tuple(parameter.shape) for parameter in meta_model.parameters() if parameter.requires_grad}
    shapes = (_LARGE_MATRIX, *(tuple(range(5, 5 + ndim)) for ndim in sorted(set(map(len, real)))))
    try:
        expected, saved = _updates(factory, shapes, device)
    except ValueError as error:
        raise UserError(
            f"optimizer.factory: it refuses tensors of the kinds that the model has: {first_line(error)}"
        ) from None
    to_json(saved, "optimizer.factory", lambda value: 0 if torch.is_tensor(value) else None)
    if not torch.allclose(_updates(factory, shapes, device, resume_at=3)[0], expected, rtol=1e-6, atol=1e-9):
        raise UserError(
            "optimizer.factory: the optimizer takes other steps after a resume. Keep all that it remembers in its "
            "`state` or its `param_groups`, as torch's optimizers do."
        )
    moments = _moments_if_elementwise(factory, real, expected, device)
    if moments is None and sharding.is_partitioned:
        raise UserError(
            f"optimizer.factory: the optimizer's update of a value depends on other values or on its tensor's shape, "
            f"so {'FSDP2' if sharding.dims.fsdp else 'ZeRO'} would change it by partitioning the tensors. "
            "Train it in one process or under DDP, without train.deepspeed and parallel.fsdp."
        )
    return replace(factory, moments=moments)


def _moments_if_elementwise(
    factory: OptimizerFactory, real: Collection[Shape], expected: Tensor, device: torch.device
) -> tuple[str, ...] | None:
    """The keys of the moments, if the same values in two flat tensors get the `expected` updates.

    `real` are the shapes of the model's parameters.
    """
    partitions = (len(expected) // 3,), (len(expected) - len(expected) // 3,)
    try:
        found, saved = _updates(replace(factory, moments=()), partitions, device)
        if not _groups_alike(factory, [*real, *partitions]):
            return None
    except Exception as error:  # noqa: BLE001 - An optimizer for matrices may refuse a flat tensor in any way.
        log.info("The optimizer does not take flat tensors: %s", first_line(error))
        return None
    one, other = saved["others"].values()
    moments = tuple(key for key, value in one.items() if torch.is_tensor(value) and value.shape == partitions[0])
    rests = [{key: value for key, value in state.items() if key not in moments} for state in (one, other)]
    shared = [repr(each) for each in zip(rests, saved["groups"].values(), strict=True)]
    agrees = (found - expected).abs().max() <= 1e-4 * expected.abs().max()
    return moments if agrees and shared[0] == shared[1] else None


def _groups_alike(factory: OptimizerFactory, shapes: list[Shape]) -> bool:
    """Whether the factory gives parameters of all these shapes the same settings."""
    parameters = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    groups = factory.make([{"params": parameters, "lr": factory.lr or 1e-2, "weight_decay": 0.1}]).param_groups
    settings = {
        repr({key: value for key, value in group.items() if key != "params"}) for group in groups if group["params"]
    }
    return len(settings) == 1


def _updates(
    factory: OptimizerFactory, shapes: tuple[Shape, ...], device: torch.device, resume_at: int | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """The total change of the same weights under the same gradients, in tensors of these shapes, and the last state."""
    sizes, generator = [math.prod(shape) for shape in shapes], torch.Generator().manual_seed(0)
    spread = torch.logspace(-1, 0, sum(sizes))

    def drawn(size: float) -> Tensor:
        return (size * spread * torch.randn(len(spread), generator=generator)).to(device)

    first = drawn(0.1)
    flats = [nn.Parameter(part.clone()) for part in first.split(sizes)]
    slices = {
        str(index): FlatSlice(torch.Size(shape), flat, 0, Region.flat(0, len(flat)))
        for index, (shape, flat) in enumerate(zip(shapes, flats, strict=True))
    }
    optimizer = UserOptimizer([{"params": flats, "schedule_lr": 1e-2}], replace(factory, lr=factory.lr or 1e-2))
    optimizer.use_slices(slices, {name: {"lr_ratio": 1.0, "weight_decay": 0.1} for name in slices})
    for step, size in enumerate(_GRADIENT_SIZES):
        if step == resume_at:
            optimizer.restore(copy.deepcopy(optimizer.saved_state()))
        for flat, gradient in zip(flats, drawn(size).split(sizes), strict=True):
            flat.grad = gradient
        optimizer.step()
    return torch.cat([*flats]).detach() - first, optimizer.saved_state()
