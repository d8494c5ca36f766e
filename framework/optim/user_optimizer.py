"""The optimizer of `optimizer.factory`, behind the interface that the engines step."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from framework.distributed.parallel_dims import Region
from framework.optim.state import FlatSlice
from framework.system.errors import UserError
from framework.system.seeds import seed_everything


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
