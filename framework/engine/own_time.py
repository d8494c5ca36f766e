"""The time for which a rank computes without waiting for others. A step's whole time is the same on every rank."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from framework.engine.hardware import Stopwatch
from framework.model.structure import blocks_of


class OwnTime:
    def __init__(self, device: torch.device) -> None:
        self._device, self._watches = device, list[Stopwatch]()
        self._is_counting = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        self._is_counting = True
        self._resume()
        try:
            yield
        finally:
            self._pause()
            self._is_counting = False

    def leave_out_gathering(self, model: nn.Module) -> ExitStack:
        """Until the result is closed, the hooks in which an engine gathers weights do not count."""
        blocks = [block for _, block in blocks_of(model)]
        inner = {module for block in blocks for child in block.children() for module in child.modules()}
        hooks = ExitStack()
        for module in model.modules():
            if module._forward_pre_hooks and module not in inner:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: self._pause(), prepend=True))
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: self._resume()))
        return hooks

    def take(self) -> float:
        """The seconds since the last call. Call it once the device has done that work."""
        watches, self._watches = self._watches, []
        return sum(watch.seconds for watch in watches)

    def _pause(self) -> None:
        if self._is_counting:
            self._watches[-1].__exit__()

    def _resume(self) -> None:
        if self._is_counting:
            self._watches.append(Stopwatch(self._device).__enter__())
