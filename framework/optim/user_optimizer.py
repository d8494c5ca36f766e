"""The optimizer of `optimizer.factory`: the interface that the engines step, and a trial of whether it can be split."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework import user_code
from framework.config.train import OptimizerConfig
from framework.distributed.parallel_dims import Sharding
from framework.distributed.regions import Region
from framework.optim.state import FlatSlice
from framework.system.errors import UserError, first_line
from framework.system.seeds import seed_everything
from framework.system.state_json import to_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OptimizerFactory:
    make: Callable[[list[dict[str, Any]]], Any]
    lr: float
    """The peak learning rate, which the groups have when they are made."""
    seed: int
    moments: tuple[str, ...] | None = None
    """If the update is elementwise, the keys of the state that has a value for each of a weight's."""

    @property
    def is_elementwise(self) -> bool:
        return self.moments is not None


class UserOptimizer(torch.optim.Optimizer):
    """Takes the place of the user's optimizer, which is made once the engine has put in its flat tensors.

    An elementwise one is made once for each flat tensor, since ZeRO steps those one at a time. Any other is made
    once, for views that have the parameters' shapes.
    """

    moment_names = ()
    """The moments that the engine saves: none, since `saved_state` has them."""

    def __init__(self, groups: list[dict[str, Any]], factory: OptimizerFactory) -> None:
        super().__init__(groups, {"lr": factory.lr})
        self._factory = factory

    def use_slices(self, slices: Mapping[str, FlatSlice], groups: Mapping[str, dict[str, Any]]) -> None:
        """Make the user's optimizer on the flat tensors. `groups` has the settings of each parameter's group."""
        self._slices, self._settings = slices, groups
        self._make()

    def _make(self) -> None:
        self._instances: dict[str, _Instance] = {}
        """The instance that updates each parameter, by the parameter's name."""
        if not self._factory.is_elementwise:
            whole = _Instance(self._factory, [(part, self._settings[name]) for name, part in self._slices.items()])
            self._instances = dict.fromkeys(self._slices, whole)
            self._weights = dict(zip(self._slices, whole.weights, strict=True))
            return
        by_flat: dict[torch.Tensor, _Instance] = {}
        for name, part in self._slices.items():
            if part.flat not in by_flat:
                all_of_it = FlatSlice(part.flat.shape, part.flat, 0, Region.flat(0, part.flat.numel()))
                by_flat[part.flat] = _Instance(self._factory, [(all_of_it, self._settings[name])])
            self._instances[name] = by_flat[part.flat]
        self._weights = {name: next(iter(instance.weights)) for name, instance in self._instances.items()}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        due = {flat for group in self.param_groups for flat in group["params"] if flat.grad is not None}
        for instance in dict.fromkeys(self._instances[name] for name, part in self._slices.items() if part.flat in due):
            instance.step(self.param_groups[0]["schedule_lr"])

    def saved_state(self) -> dict[str, Any]:
        """The state by parameter name. `moments` has this rank's slices, and the rest is the same on every rank."""
        moments: dict[str, dict[str, torch.Tensor]] = {}
        others, groups = {}, {}
        for name, instance in self._instances.items():
            others[name] = dict(instance.optimizer.state.get(self._weights[name], {}))
            groups[name] = instance.changed_settings(self._weights[name])
            for key in self._factory.moments or ():
                if key in others[name]:
                    moments.setdefault(key, {})[name] = self._slices[name].of(others[name].pop(key))
        return {"moments": moments, "others": others, "groups": groups, "updates": instance.updates}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._make()
        for name, instance in self._instances.items():
            weight, instance.updates = self._weights[name], saved["updates"]
            instance.group_of[weight].update(saved["groups"][name])
            state = instance.optimizer.state[weight]
            state.update(saved["others"][name])
            for key, slices in saved["moments"].items():
                if key not in state:
                    state[key] = torch.zeros_like(weight, dtype=slices[name].dtype)
                self._slices[name].of(state[key]).copy_(slices[name])


class _Instance:
    """One of the user's optimizers. Its weights are views of the engine's flat tensors."""

    def __init__(self, factory: OptimizerFactory, members: list[tuple[FlatSlice, dict[str, Any]]]) -> None:
        self.weights = {nn.Parameter(_view(part, part.flat.data)): part for part, _ in members}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for weight, (_, group) in zip(self.weights, members, strict=True):
            groups.setdefault((factory.lr * group["lr_ratio"], group["weight_decay"]), []).append(weight)
        made = factory.make([{"params": own, "lr": lr, "weight_decay": decay} for (lr, decay), own in groups.items()])
        if not isinstance(made, torch.optim.Optimizer):
            raise UserError(f"optimizer.factory returned {type(made).__name__}, not a torch optimizer")
        self.optimizer, self.updates, self._seed = made, 0, factory.seed
        self.group_of = {weight: group for group in made.param_groups for weight in group["params"]}
        if self.group_of.keys() != self.weights.keys():
            raise UserError("optimizer.factory must use all the parameters that it is given. See model.freeze.")
        self._ratios = [float(group["lr"]) / (factory.lr or 1) for group in made.param_groups]
        self._first = {weight: copy.copy(group) for weight, group in self.group_of.items()}

    def step(self, lr: float) -> None:
        for group, ratio in zip(self.optimizer.param_groups, self._ratios, strict=True):
            group["lr"] = lr * ratio
        for weight, part in self.weights.items():
            weight.data, weight.grad = _view(part, part.flat.data), _view(part, part.flat.grad)
        self.updates += 1
        seed_everything(self._seed, "optimizer", self.updates)  # Ranks that hold the same weights must draw alike.
        try:
            self.optimizer.step()
        except KeyError as error:
            raise UserError(
                f"optimizer.factory: the optimizer misses {error} in its state. If it has changed since the "
                "checkpoint, undo that, or start another run with run.init_weights_only."
            ) from error
        for weight, part in self.weights.items():
            if weight.data_ptr() != (own := _view(part, part.flat.data)).data_ptr():  # It has set `data`.
                weight.data = own.copy_(weight)
            weight.grad = None

    def changed_settings(self, weight: nn.Parameter) -> dict[str, Any]:
        """The counts and sums that the optimizer keeps in a weight's group. Its other settings follow the config."""
        group, first = self.group_of[weight], self._first[weight]
        counted = {key for key, value in group.items() if key not in first or value is not first[key]}
        return {
            key: value for key, value in group.items() if key != "lr" and (key in counted or torch.is_tensor(value))
        }


def _view(part: FlatSlice, flat: Any) -> torch.Tensor:
    return part.of(flat).view(part.shape)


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
