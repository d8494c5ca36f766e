"""The user's code that a config names, apart from the model: a loss, an optimizer, callbacks and tasks."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from torch import nn
from transformers import PreTrainedModel

from framework import user_code
from framework.callbacks.base import Callback
from framework.config import Config
from framework.distributed.world import World
from framework.engine import Engine
from framework.model.harness import Harness
from framework.model.loss.user_loss import UserLoss
from framework.optim.user_optimizer import OptimizerFactory, UserOptimizer
from framework.optim.user_probe import find_factory, probe_optimizer
from framework.run.user_state import Stateful, UserState
from framework.system.errors import UserError
from framework.system.seeds import seed_everything
from framework.training.spec import RunSpec


@dataclass(frozen=True)
class Extensions:
    loss: UserLoss | None
    optimizer: OptimizerFactory | None
    callbacks: list[Callback]
    harness: Harness | None
    """Only rank 0 has it."""

    @classmethod
    def load(cls, spec: RunSpec, world: World) -> Self:
        """This is a collective call."""
        config = spec.config
        loss = UserLoss(config.train) if config.train.loss else None
        factory = find_factory(config.optimizer, config.run.seed) if config.optimizer.factory else None
        factory = factory and probe_optimizer(factory, spec.builder.meta_model, spec.engine.sharding, world.device)
        callbacks = []
        for index, make in enumerate(callback_factories(config)):
            seed_everything(config.run.seed, "callback", index)
            callbacks.append(made := make())
            if not isinstance(made, Callback):
                raise UserError(f"callbacks.{index}.factory returned {type(made).__name__}, not a framework.Callback")
        harness = world.run_on_all(lambda: load_tasks(config, spec.builder.meta_model) if world.is_rank0 else None)
        return cls(loss, factory, callbacks, harness)


def callback_factories(config: Config) -> list[Callable[[], Any]]:
    return [
        user_code.bind(user_code.find(each.factory, f"callbacks.{index}.factory"), f"callbacks.{index}.args", each.args)
        for index, each in enumerate(config.callbacks)
    ]


def load_tasks(config: Config, meta_model: nn.Module) -> Harness | None:
    if not config.eval.tasks:
        return None
    harness = Harness(config.eval.tasks, "eval.tasks")
    harness.check_generation(min(config.contexts), can_generate=isinstance(meta_model, PreTrainedModel))
    return harness


def user_state_of(callbacks: Sequence[Callback], engine: Engine) -> UserState:
    """A callback's state goes by its class's name, and by its place among the callbacks of that name."""
    owners: dict[str, Stateful] = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        kind = type(callback)
        # A callback that is a torch module has the pair without having asked for this, and may hold the whole model.
        methods = "state_dict", "load_state_dict"
        has_own = [getattr(kind, name, None) not in (None, getattr(nn.Module, name)) for name in methods]
        if all(has_own):
            seen[name := kind.__name__] += 1
            owners[name if seen[name] == 1 else f"{name}#{seen[name]}"] = cast(Stateful, callback)
        elif any(has_own):
            raise UserError(f"{kind.__name__} needs both state_dict and load_state_dict, or its state would be lost")
    if isinstance(engine.optimizer, UserOptimizer):
        owners["optimizer.factory"] = _OptimizerState(engine.optimizer, engine)
    return UserState(owners, engine)


@dataclass(frozen=True)
class _OptimizerState:
    optimizer: UserOptimizer
    engine: Engine

    def state_dict(self) -> dict[str, Any]:
        state, weights = self.optimizer.saved_state(), self.engine.weights()
        return state | {"moments": {key: weights.like(slices) for key, slices in state["moments"].items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.restore(state)
