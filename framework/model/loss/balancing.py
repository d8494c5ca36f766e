"""Balancing a mixture's experts over the global batch, by a loss for each layer and by the routers' biases.

The loss is Switch Transformer's, `experts * sum(load * probability)`, where `load` is each expert's share of the
previous step's choices. That makes it a plain sum over tokens, which no layout or micro-batch changes.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from framework.config import Config
from framework.distributed.world import World
from framework.model.building.architecture import stated_value
from framework.model.loss.model_call import MicroBatch, to_device
from framework.model.routers import Routed, Router, RouterOutputs, routers_of
from framework.model.structure import BALANCING_KEYS, expert_count, experts_per_token, has_experts, settings_named
from framework.system.errors import UserError

Loads = dict[str, list[int]]
"""How many of a step's tokens each router has sent to each of its experts."""

_USUAL_WEIGHT = 0.01
"""Switch Transformer's and OLMoE's, for a model that has neither a coefficient nor a bias."""
_WEIGHT_BESIDE_A_BIAS = 1e-4
"""DeepSeek-V3 and GLM-4.5 stop moving the bias before pretraining ends, and keep this much of the loss."""


@dataclass(frozen=True)
class Balancing:
    loss_weight: float = 0.0
    bias_rate: float = 0.0

    @classmethod
    def choose(cls, model: nn.Module, config: Config) -> Self:
        """What `auto` means for this model. A setting that it cannot honour is refused."""
        weight, rate, routers = config.train.router_loss_weight, config.train.router_bias_rate, routers_of(model)
        has_bias, is_trained = any(router.bias for router in routers), _is_pretrained(model, config)
        if weight not in ("auto", 0) and not has_experts(model):
            raise UserError("train.router_loss_weight has no effect, since the model has no experts. Set it to auto.")
        if rate not in ("auto", 0) and (config.model.lora or not has_bias):
            cause = "an adapter has no place for a router's bias" if has_bias else "no router of the model has a bias"
            raise UserError(f"train.router_bias_rate is {rate:g}, but {cause}. Set it to auto.")
        if not has_experts(model):
            return cls()
        if weight == "auto":
            beside_bias = _WEIGHT_BESIDE_A_BIAS if is_trained and rate == "auto" else 0.0
            weight = _coefficient(model, config, beside_bias if has_bias else None)
        if weight and not routers:
            _refuse(model, "no router is found beside them")
        return cls(weight, _usual_rate(config.optimizer.lr) * (has_bias and not is_trained) if rate == "auto" else rate)

    def __str__(self) -> str:
        ways = [f"a loss of weight {self.loss_weight:g}"] * bool(self.loss_weight)
        ways += [f"biases at a rate of {self.bias_rate:g}"] * bool(self.bias_rate)
        return f"experts balanced by {' and '.join(ways)}" if ways else "experts not balanced"


def _usual_rate(lr: float) -> float:
    """A bias must keep pace with its router. DeepSeek-V3 and GLM-4.5 move it by 0.001, four times their peak rate."""
    return min(max(4 * lr, 1e-3), 1e-2)


def _is_pretrained(model: nn.Module, config: Config) -> bool:
    """A model that was passed in has a `name_or_path` if it was loaded."""
    is_loaded = not config.model.config and getattr(model, "name_or_path", None)
    return bool(config.model.pretrained or config.model.lora or is_loaded)


def _coefficient(model: nn.Module, config: Config, beside_bias: float | None) -> float:
    """The model's own, or else the usual one. A 0 in a config from the hub would leave fresh weights unbalanced."""
    stated = [value for name in BALANCING_KEYS if (value := stated_value(config.model, name)) is not None]
    if stated_value(config.model, "output_router_logits") is False or 0 in stated:
        return 0.0
    if isinstance(config.model.config, dict) and not stated and beside_bias is None:
        return _USUAL_WEIGHT  # A config class's default of 0.001 is no paper's for this model, and too weak alone.
    is_from_hub = isinstance(source := config.model.config, str) and not Path(source).exists()
    own = settings_named(model, BALANCING_KEYS, or_zero=not is_from_hub)
    return float(own[0]) if own else _USUAL_WEIGHT if beside_bias is None else beside_bias


def _refuse(model: nn.Module, cause: str) -> NoReturn:
    raise UserError(
        f"The experts of {type(model).__name__} cannot be balanced, since {cause}. To train them all the same, set "
        "train.router_loss_weight=0 and train.router_bias_rate=0."
    )


class Balancer:
    """Gives each micro-batch's balancing loss and loads, and moves the biases after the step."""

    def __init__(self, model: nn.Module, settings: Balancing, outputs: RouterOutputs, device: torch.device) -> None:
        self.settings, self.routers, self._outputs, self._model = settings, routers_of(model), outputs, model
        self._experts, self._per_token = expert_count(model), experts_per_token(model)
        self._weights = torch.ones(len(self.routers), self._experts, device=device)
        """What each probability counts for in this step's loss. CUDA graphs need it to stay in its place."""
        self._numbers = {router.module: number for number, router in enumerate(self.routers)}
        self._orders: dict[tuple[nn.Module, ...], Tensor] = {}

    @classmethod
    def probe(
        cls, model: nn.Module, with_loss: nn.Module, micro: MicroBatch, settings: Balancing, world: World | None = None
    ) -> Self | None:
        """See what the routers return while the loss is computed. It is None if their choices cannot be seen.

        A pipeline's stage may have no router, so the ranks of a `world` agree on what the first to have one saw.
        """
        if not (routers := routers_of(model)):
            return None
        found: list[RouterOutputs] = []

        def read(router: Router, _module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
            if not found:
                found.append(RouterOutputs.read(router, inputs, named, micro.labels.numel(), expert_count(model)))

        with ExitStack() as hooks:
            for router in routers:
                hooks.enter_context(router.module.register_forward_pre_hook(partial(read, router), with_kwargs=True))
            with_loss(micro)
        outputs = next(iter((world.first_of(found) if world else found) or ()), RouterOutputs(None, "softmax", None))
        if settings.loss_weight and outputs.scores is None:
            _refuse(model, "its routers do not return their logits")
        # The choices are the highest scores, unless a bias has a say.
        if outputs.choices is None and (outputs.scores is None or any(router.bias for router in routers)):
            return None if settings == Balancing() else _refuse(model, "its routers do not return their choices")
        return cls(model, settings, outputs, micro.labels.device)

    def before_step(self, previous: Loads, targets_per_token: float) -> None:
        """The step's loss is divided by its targets, and this term is a mean over its tokens, prompts included."""
        loads = np.array([previous.get(router.name, [1] * self._experts) for router in self.routers], np.float64)
        weights = targets_per_token * loads / loads.mean(1, keepdims=True).clip(1e-9)
        self._weights.copy_(to_device(weights.astype(np.float32), self._weights.device))

    def measure(self, calls: Sequence[Routed], counted: Tensor) -> tuple[Tensor, Tensor]:
        """The unweighted loss and the loads (router, expert) of these calls, at the positions that are `counted`.

        All layers are taken at once, in a few kernels. An expert that computes nothing has no load.
        """
        loss, loads = self._weights.new_zeros(()), self._weights.new_zeros(len(self.routers), self._experts + 1).long()
        if not (calls := [call for call in calls if call.router in self._numbers]):  # A copy of the model records too.
            return loss, loads[:, :-1]
        order, places, (rows, width) = self._order_of(calls), self._outputs, counted.shape

        def stacked(place: Any) -> Tensor:
            """(call, token, value). A model that shifts its own labels has been given one more column."""
            outputs = (call.outputs[place] for call in calls)
            return torch.stack([each.reshape(rows, -1, each.shape[-1])[:, :width] for each in outputs]).flatten(1, 2)

        counted = counted.flatten()
        choices = stacked(places.scores).topk(self._per_token)[1] if places.choices is None else stacked(places.choices)
        cells = choices.clamp(max=self._experts) + order[:, None, None] * loads.shape[1]
        loads.view(-1).scatter_add_(0, cells.flatten(), counted.long()[:, None].expand_as(cells).flatten())
        if self.settings.loss_weight:
            probabilities = places.probabilities(stacked(places.scores)[..., : self._experts])
            loss = (probabilities.where(counted[:, None], 0).sum(1) * self._weights[order]).sum()
        return loss, loads[:, :-1]

    def _order_of(self, calls: Sequence[Routed]) -> Tensor:
        """The numbers of the calls' routers. They are kept on the device, since a graph cannot record sending them."""
        if (key := tuple(call.router for call in calls)) not in self._orders:
            self._orders[key] = to_device(np.array([self._numbers[router] for router in key]), self._weights.device)
        return self._orders[key]

    def by_router(self, counts: Sequence[float]) -> Loads:
        """Name the sums of `measure`'s loads."""
        rows = np.array(counts, np.int64).reshape(self._weights.shape).tolist()
        return {router.name: row for router, row in zip(self.routers, rows, strict=True)}

    def move_biases(self, loads: Loads) -> None:
        """Lower the bias of each expert above the mean load, and raise that of each below it, as DeepSeek-V3 does."""
        biased = {router.bias: loads[router.name] for router in self.routers if router.bias}
        if not self.settings.bias_rate:
            return
        counts = np.array([*biased.values()])
        signs = np.sign(counts.sum(1, keepdims=True) - counts * self._experts).astype(np.float32)
        biases = [self._model.get_buffer(name).view(-1)[: self._experts] for name in biased]
        torch._foreach_add_(biases, to_device(signs, biases[0].device).unbind(), alpha=self.settings.bias_rate)


def imbalance(loads: Sequence[int]) -> float:
    """The busiest expert's load over the mean load."""
    return max(loads) * len(loads) / sum(loads)


def worst_imbalance(loads: Mapping[str, Sequence[int]]) -> float:
    return max((imbalance(each) for each in loads.values() if any(each)), default=1.0)
