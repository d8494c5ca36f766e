"""Accelerate alone: one process, or DDP. The weights stay in fp32, and autocast lowers the matmuls."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from framework.engine.base import Engine, TensorShard, replicated_shard
from framework.model.building.placement import Placement
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_with_loss import Loss, ModelWithLoss
from framework.optim.state import moment_names, moments


class DDPEngine(Engine):
    placement = Placement()

    def prepare(self, module: ModelWithLoss, optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        self.module = module.to(self.world.device)
        self._wrapped: Any = module
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.contiguous()
        if self.config.dims.dp_size > 1:
            # Looking for unused parameters also keeps DDP from rebuilding its buckets after the first step,
            # which would change the order of the sums at each resume.
            handler = self.accelerator.ddp_handler or DistributedDataParallelKwargs(gradient_as_bucket_view=True)
            handler.find_unused_parameters, handler.broadcast_buffers = True, False
            self.accelerator.ddp_handler = handler
            with warnings.catch_warnings():  # Accelerate knows only the old name of this option.
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
                self._wrapped = self.accelerator.prepare_model(module)
            _silence_unused_parameter_advice(self._wrapped)
        self.optimizer = optimizer()
        self._moments = moment_names(self.optimizer)

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self.config.dtype
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.world.device.type, dtype)

    def _accumulate(self, micro: MicroBatch, weight: float, loss_scale: float, *, last: bool) -> Loss:
        with nullcontext() if last else self.accelerator.no_sync(self._wrapped):
            with self._autocast():
                loss = self._wrapped(micro)
            (loss.total * (weight * loss_scale)).backward()
        return loss

    def _update(self, loss_scale: float) -> float:
        gradients = []
        for parameter in self._moments:
            if parameter.grad is None:  # Under ZeRO an unused weight decays too, and its moments fade.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        norm = _norm(gradients) / loss_scale
        if math.isfinite(norm):
            limit = self.config.max_grad_norm
            divisor = loss_scale * max(1.0, (norm + 1e-6) / limit if limit else 1.0)
            if isinstance(self.optimizer, torch.optim.AdamW):  # Its kernel divides as it reads.
                scale = torch.tensor(divisor, device=self.world.device) if divisor != 1 else None
                self.optimizer.grad_scale = scale  # type: ignore[attr-defined]
            elif divisor != 1:
                torch._foreach_div_(gradients, divisor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _trained_shards(self, name: str, parameter: nn.Parameter) -> Iterator[TensorShard]:
        state = moments(self.optimizer, parameter, self._moments[parameter])
        for kind, tensor in {"weight": parameter, **state}.items():
            yield replicated_shard(kind, name, tensor)


def _norm(gradients: list[Tensor]) -> float:
    if gradients[0].is_cuda:
        return nn.utils.get_total_norm(gradients).item()
    # On CPU a dot product is several times as fast as torch's norm, and more exact on large tensors.
    return math.sqrt(sum(flat.dot(flat).item() for flat in map(torch.flatten, gradients)))


def _silence_unused_parameter_advice(ddp: nn.parallel.DistributedDataParallel) -> None:
    """When DDP first finds no unused parameter, it advises against looking for them. A user cannot act on that.

    C++ prints the advice, once in a process and past Python's filters, so it is triggered here with stderr closed off.
    """
    stderr = os.dup(2)
    with open(os.devnull, "w") as null, torch.enable_grad():
        os.dup2(null.fileno(), 2)
        try:
            ddp.reducer.prepare_for_backward([parameter.view_as(parameter) for parameter in ddp.parameters()])
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    ddp.reducer._reset_state()
