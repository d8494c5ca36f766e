"""The user's own objects: those passed to the Trainer, and the code and the tasks that a config names."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from torch import nn
from transformers import PreTrainedModel

from framework import user_code
from framework.callbacks.base import Callback
from framework.config import Config
from framework.distributed.parallel_dims import Sharding
from framework.distributed.world import World
from framework.engine import Engine
from framework.model.building.architecture import has_tokenizer
from framework.model.generation import Harness
from framework.model.loss.model_with_loss import UserLoss
from framework.model.tokenizer import build_tokenizer, complete_tokenizer
from framework.optim.user_optimizer import OptimizerFactory, UserOptimizer, find_factory, probe_optimizer
from framework.run.user_state import Stateful, UserState
from framework.system.errors import UserError
from framework.system.seeds import seed_everything


@dataclass(frozen=True)
class UserInputs:
    model: nn.Module | None = None
    tokenizer: Any = None
    train_data: Any = None
    eval_data: Any = None
    accelerator: Any = None

    def __post_init__(self) -> None:
        model = self.model
        if not (model is None or isinstance(model, nn.Module)):
            raise TypeError(f"model is a {type(model).__name__}: pass a torch module, or name one in model.pretrained")
        if isinstance(self.tokenizer, str):
            raise TypeError("tokenizer is a str: pass a transformers tokenizer, or name one in tokenizer.pretrained")
        if isinstance(self.train_data, str | Path) or isinstance(self.eval_data, str | Path):
            raise TypeError("train_data and eval_data take datasets: name files in data.sources")

    def get_tokenizer(self, config: Config, saved: Path | None) -> Any:
        """The one that was passed, or else the config's, or else that of the model that was passed.

        It is None if the user brings token ids and names no tokenizer. `saved` is as for `build_tokenizer`.
        """
        if self.tokenizer is not None:
            return complete_tokenizer(self.tokenizer, config, saved)
        if config.tokenizer.pretrained or config.tokenizer.train:
            return build_tokenizer(config, saved)
        name, brings_ids = getattr(self.model, "name_or_path", None), self.train_data is not None
        if name and not (brings_ids and Path(name).is_dir() and not has_tokenizer(Path(name))):
            config = config.changed(tokenizer={"pretrained": name})
        elif brings_ids and not (config.model.pretrained or isinstance(config.model.config, str)):
            return None
        return build_tokenizer(config, saved)


@dataclass(frozen=True)
class Extensions:
    loss: UserLoss | None
    optimizer: OptimizerFactory | None
    callbacks: list[Callback]
    harness: Harness | None
    """The tasks of `eval.tasks`, on rank 0."""

    @classmethod
    def load(cls, config: Config, meta_model: nn.Module, sharding: Sharding, world: World) -> Self:
        """Import the user's loss, optimizer and callbacks, and load the tasks. This is a collective call."""
        loss = UserLoss(config.train) if config.train.loss else None
        factory = find_factory(config.optimizer, config.run.seed) if config.optimizer.factory else None
        factory = factory and probe_optimizer(factory, meta_model, sharding, world.device)
        callbacks = []
        for index, make in enumerate(callback_factories(config)):
            seed_everything(config.run.seed, "callback", index)
            callbacks.append(made := make())
            if not isinstance(made, Callback):
                raise UserError(f"callbacks.{index}.factory returned {type(made).__name__}, not a framework.Callback")
        harness = world.run_on_all(lambda: load_tasks(config, meta_model) if world.is_rank0 else None)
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
