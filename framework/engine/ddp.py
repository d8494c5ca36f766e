"""Accelerate alone: one process, or DDP. The weights stay in fp32, and autocast lowers the products."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from framework.engine.base import Engine, Loss, Piece, whole
from framework.model.placement import Placement
from framework.optim import moment_names, moments


class PlainEngine(Engine):
    placement = Placement()

    def prepare(self, model: nn.Module, optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        self.model = self._wrapped = model.to(self.world.device)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.contiguous()
        if self.world.size > 1:
            # Looking for unused parameters also keeps DDP from rebuilding its buckets after the first step,
            # which would change the order of the sums at each resume.
            handler = self.accelerator.ddp_handler or DistributedDataParallelKwargs(gradient_as_bucket_view=True)
            handler.find_unused_parameters, handler.broadcast_buffers = True, False
            self.accelerator.ddp_handler = handler
            _use_up_ddp_warning(self.world.device)
            with warnings.catch_warnings():  # Accelerate knows only the old name of this option.
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
                self._wrapped = self.accelerator.prepare_model(model)
        self.optimizer = optimizer()
        self._moments = moment_names(self.optimizer)

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self.layout.dtype
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.world.device.type, dtype)

    def _accumulate(self, loss: Loss, weight: float, loss_scale: float, *, last: bool) -> Tensor:
        with nullcontext() if last else self.accelerator.no_sync(self._wrapped):
            with self._autocast():
                value = loss(self._wrapped)
            (value * (weight * loss_scale)).backward()
        return value.detach()

    def _update(self, loss_scale: float) -> float:
        gradients = []
        for parameter in self._moments:
            if parameter.grad is None:  # Under ZeRO an unused weight decays too, and its moments fade.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        norm = _norm(gradients) / loss_scale
        if math.isfinite(norm):
            limit = self.layout.max_grad_norm
            divisor = loss_scale * max(1.0, (norm + 1e-6) / limit if limit else 1.0)
            if isinstance(self.optimizer, torch.optim.AdamW):  # Its kernel divides as it reads.
                scale = torch.tensor(divisor, device=self.world.device) if divisor != 1 else None
                self.optimizer.grad_scale = scale  # type: ignore[attr-defined]
            elif divisor != 1:
                torch._foreach_div_(gradients, divisor)
            self.optimizer.step()
        for parameter in self._moments:
            parameter.grad = None
        return norm

    def _trained_pieces(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        for kind, tensor in {
            "weight": parameter,
            **moments(self.optimizer, parameter, self._moments[parameter]),
        }.items():
            yield whole(kind, name, tensor)


def _norm(gradients: list[Tensor]) -> float:
    if gradients[0].is_cuda:
        return nn.utils.get_total_norm(gradients).item()
    # On CPU a dot product is several times as fast as torch's norm, and more exact on large tensors.
    return math.sqrt(sum(flat.dot(flat).item() for flat in map(torch.flatten, gradients)))


def _use_up_ddp_warning(device: torch.device) -> None:
    """DDP advises, once and from C++, against looking for unused parameters. A user can do nothing about it."""
    decoy = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, device=device), find_unused_parameters=True)
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            decoy(torch.zeros(1, device=device)).backward()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
