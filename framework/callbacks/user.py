"""A user's callbacks as the loop calls them, kept from changing the model in ways that a resume would not repeat."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from framework.callbacks.base import HOOKS, Callback, Run, defines
from framework.engine import Engine
from framework.engine.base import WeightShards
from framework.system.errors import UserError, suggest
from framework.system.state_json import from_json, to_json

_WRITES = {"__set__", "__setitem__", "numpy", "__array__", "data_ptr", "untyped_storage"}
"""Beside torch's in-place functions. The last few hand the memory to code that cannot be watched."""


class UserCallback(Callback):
    """What a hook writes to the working weights reaches the masters. One that writes to no tensor pays nothing."""

    def __init__(self, callback: Callback, engine: Engine) -> None:
        self.name, self._callback, self._engine, self._spy = type(callback).__name__, callback, engine, _WriteSpy()
        for hook in HOOKS:
            if defines(callback, hook):
                setattr(self, hook, self._watched(getattr(callback, hook)))

    def _watched(self, hook: Callable[[Run], None]) -> Callable[[Run], None]:
        def call(run: Run) -> None:
            before, self._spy = self._engine.writes_to_masters(), _WriteSpy()
            with self._spy:
                hook(run)
            if self._spy.written and self._engine.writes_to_masters() == before:
                self._engine.adopt_edits()

        return call

    def undoer(self) -> Callable[[], bool]:
        """A function that undoes the next hook, and says whether it could. No tensor is copied for that."""
        callback: Any = self._callback
        model, tensors = self._engine.model, list[Any]()

        def set_aside(value: Any) -> int | None:
            if not isinstance(value, Tensor | WeightShards):
                return None
            tensors.append(value)
            return len(tensors) - 1

        has_state = hasattr(callback, "state_dict")
        state = to_json(callback.state_dict(), self.name, set_aside) if has_state else None
        masters = [group["params"] for group in self._engine.optimizer.param_groups]
        kept = {*_storages([tensors, masters, *model.parameters(), *model.buffers()])} - {0}

        def undo() -> bool:
            if not kept.isdisjoint(self._spy.written):
                return False
            if has_state:
                callback.load_state_dict(from_json(state, tensors))
            return True

        return undo


class _WriteSpy(TorchFunctionMode):
    """`p.data` has a version counter of its own, so a parameter's does not show that it was written to."""

    def __init__(self) -> None:
        self.written: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            name = getattr(function, "__name__", "").partition(".")[0]
            is_in_place = name.startswith("__i") if name.endswith("__") else name.endswith("_")
            if is_in_place or name in _WRITES or kwargs.get("inplace"):
                self.written.update(_storages(args[:1] or kwargs))
            self.written.update(_storages(kwargs.get("out")))
        return function(*args, **kwargs)


def _storages(value: Any) -> Iterator[int]:
    """The addresses of its tensors' memory, which under ZeRO-3 and FSDP2 is that of this rank's part."""
    if isinstance(value, Tensor):
        with suppress(RuntimeError):  # A sparse tensor has none.
            yield getattr(value, "ds_tensor", getattr(value, "_local_tensor", value)).untyped_storage().data_ptr()
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _storages(item)


def refuse_idle_methods(callback: Callback) -> None:
    """A method that is meant to be called, and never would be."""
    kind = type(callback)
    for name in dir(kind):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(kind, name)):
            raise UserError(f"{kind.__name__}.{name} is not a hook, and would never be called. {suggest(name, HOOKS)}")


class ModelGuard(Callback):
    """Restores the training mode after the user's callbacks, and refuses a change of which parameters train.

    Every job calls `on_start`, so a part of the model that is put in evaluation mode there may stay so.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modes, self._trained = _modes_of(model), _trained_in(model)
        self._parts = self._read_parts()

    def on_start(self, run: Run) -> None:
        if run.model.training:
            self._modes = _modes_of(run.model)
        self._restore(run)

    def _restore(self, run: Run) -> None:
        for module, training in self._modes.items():
            if module.training != training:
                module.training = training
        before, self._parts = self._parts, self._read_parts()
        if self._parts != before and (trained := _trained_in(run.model)) != self._trained:
            name = next(name for name in trained | self._trained if trained.get(name) != self._trained.get(name))
            change = "unfroze" if name not in self._trained else "replaced" if name in trained else "froze"
            raise UserError(
                f"At step {run.step} a callback {change} {name}. The optimizer "
                "and the checkpoints hold the parameters that had requires_grad at the start. Choose them with "
                "model.freeze. To change them later, start another run with run.init_weights_only."
            )

    on_step = on_evaluate = on_save = _restore

    def _read_parts(self) -> list[object]:
        """What shows a change of the parameters. A GPU waits for this at every step, and naming them is slow."""
        children = [child for module in self._modes for child in module._modules.values()]
        parameters = (each for module in self._modes for each in module._parameters.values() if each is not None)
        return [children, [(id(each), each.requires_grad) for each in parameters]]


def _modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def _trained_in(model: nn.Module) -> dict[str, int]:
    return {name: id(parameter) for name, parameter in model.named_parameters() if parameter.requires_grad}
