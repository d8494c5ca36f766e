"""What an engine watches on each rank during a step: how long it computes, and in which order it uses the weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from framework.distributed.parallel_dims import ParallelDims
from framework.engine.hardware import Stopwatch
from framework.model.structure import blocks_of
from framework.system.errors import UserError

_DIGESTS = 2**19
"""The squares of this many stay exact when 32,768 ranks sum them in float64."""


class ComputeTime:
    """The time for which a rank computes without waiting for others. A step's whole time is the same on every rank."""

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
        hooks = ExitStack()
        for module in _gathering_modules(model):
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: self._pause(), prepend=True))
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: self._resume()))
        return hooks

    def take(self) -> float:
        """The seconds counted since the last call. Reading them waits for the device to finish that work."""
        watches, self._watches = self._watches, []
        return sum(watch.seconds for watch in watches)

    def _pause(self) -> None:
        if self._is_counting:
            self._watches[-1].__exit__()

    def _resume(self) -> None:
        if self._is_counting:
            self._watches.append(Stopwatch(self._device).__enter__())


class WeightOrder:
    """A digest of the order in which this rank has used the model's weights.

    ZeRO and FSDP2 pair the ranks' messages by their order, and so would mix up two weights of one size with no error.
    """

    def __init__(self, dims: ParallelDims) -> None:
        self._digest, self._dims = 0, dims

    def watch_gathering(self, model: nn.Module) -> ExitStack:
        return self._watch(module.register_forward_pre_hook for module in _gathering_modules(model))

    def watch_gradients(self, model: nn.Module) -> ExitStack:
        return self._watch(each.register_post_accumulate_grad_hook for each in model.parameters() if each.requires_grad)

    def _watch(self, registers: Iterable[Callable[..., Any]]) -> ExitStack:
        hooks = ExitStack()
        for number, register in enumerate(registers):
            hooks.enter_context(register(partial(self._note, number)))
        return hooks

    def _note(self, number: int, *_: object) -> None:
        self._digest = hash((self._digest, number)) % _DIGESTS

    @property
    def powers(self) -> list[int]:
        """The digest and its square, in this stage's place. Their sums over the ranks give the digests' variances."""
        own = [self._digest, self._digest**2]
        return [value * (stage == self._dims.stage) for stage in range(self._dims.pipeline) for value in own]

    def check(self, sums: Sequence[float]) -> None:
        """Refuse to go on unless the sums of `powers` show that all ranks of a stage have one digest."""
        pairs = zip(map(int, sums[::2]), map(int, sums[1::2]), strict=True)
        if any(self._dims.stage_ranks * squares != total**2 for total, squares in pairs):
            raise UserError(
                "The ranks have used different weights of the model, which this engine would mix up. Have every "
                "micro-batch call the same layers, or train under DDP or train.deepspeed=zero1."
            )


def _gathering_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that have a hook in which the engine may gather weights. A block's are gathered with the block."""
    inner = {module for _, block in blocks_of(model) for child in block.children() for module in child.modules()}
    return [module for module in model.modules() if module._forward_pre_hooks and module not in inner]
