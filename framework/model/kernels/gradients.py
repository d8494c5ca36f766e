"""Weights' gradients added to the step's fp32 sums by the kernel that forms them, so that no pass copies them.

That needs the sums at hand, which only one process without ZeRO has. The loss does the same for the head.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.config.schema import ModelConfig
from framework.model.facts import ProbeInputs
from framework.model.kernels.base import Comparison, ForwardContext, Kernel, add_matmul
from framework.model.structure import blocks_of
from framework.plan import Plan
from framework.system.patching import replaced

_context = ForwardContext()
"""That of the model which has the kernel. An operator can be given only tensors and numbers."""


class DirectGradients(Kernel):
    name = "direct gradients"

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        return plan.fuses and plan.ranks == 1 and not (plan.zero_stage or config.fp8 or self.facts.has_own_loss)

    @contextmanager
    def install(self, model: nn.Module, context: ForwardContext) -> Iterator[None]:
        global _context
        _context, layers = context, (layer for _, block in blocks_of(model) for layer in block.modules())
        with ExitStack() as changes:
            for layer in (*layers, getattr(model, "get_input_embeddings", lambda: None)()):
                make = _DIRECT.get(type(layer))
                if make and layer.weight.requires_grad and "forward" not in vars(layer):  # type: ignore[union-attr]
                    changes.enter_context(replaced(layer, "forward", make(layer, context)))
            yield

    def comparison(self, model: nn.Module, inputs: ProbeInputs, z_loss: float) -> Comparison:
        @torch.no_grad()
        def twice(left: Tensor, right: Tensor) -> Tensor:
            total = torch.full((len(left.T), len(right.T)), torch.nan, device=left.device)
            for is_first in (True, False):
                add_matmul(total, left.T, right, overwrite=is_first)
            return total

        return Comparison(twice, lambda left, right: 2 * (left.T @ right).detach(), [(64, 32), (64, 48)])


def _linear(layer: Any, context: ForwardContext) -> Callable[[Tensor], Tensor]:
    def forward(values: Tensor) -> Tensor:
        if not (context.adds_directly and values.requires_grad and torch.is_grad_enabled()):
            return F.linear(values, layer.weight, layer.bias)
        result = _Linear.apply(values, layer.weight.detach())
        return result if layer.bias is None else result + layer.bias

    return forward


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(values, weight)
        return F.linear(values, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _linear_backward(gradient, *ctx.saved_tensors), None


@torch.library.custom_op("pretrain::linear_backward", mutates_args=())
def _linear_backward(gradient: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    """It also gives the input's gradient, so that a compiler cannot take it for dead code."""
    (total, is_empty), rows = _context.sum_of(weight), gradient.reshape(-1, len(weight))
    add_matmul(total, rows.T, values.reshape(len(rows), -1), overwrite=is_empty)
    return (rows @ weight).view(values.shape)


_linear_backward.register_fake(lambda _, values, __: values.new_empty(values.shape))


def _embedding(layer: Any, context: ForwardContext) -> Callable[[Tensor], Tensor]:
    is_plain = layer.max_norm is None and not (layer.scale_grad_by_freq or layer.sparse)

    def forward(ids: Tensor) -> Tensor:
        if not (context.adds_directly and is_plain and torch.is_grad_enabled()):
            return nn.Embedding.forward(layer, ids)
        return _Embedding.apply(context.anchor, ids, layer.weight.detach(), layer.padding_idx)

    return forward


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids, weight)
        ctx.padding = padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, weight = ctx.saved_tensors
        gradient = gradient if ctx.padding is None else gradient.where((ids != ctx.padding)[..., None], 0)
        return _embedding_backward(gradient.float(), ids, weight), None, None, None


@torch.library.custom_op("pretrain::embedding_backward", mutates_args=())
def _embedding_backward(gradient: Tensor, ids: Tensor, weight: Tensor) -> Tensor:
    """It gives the anchor a gradient of 0."""
    total, is_empty = _context.sum_of(weight)
    (total.zero_() if is_empty else total).index_add_(0, ids.flatten(), gradient.flatten(0, -2))
    return gradient.new_zeros(())


_embedding_backward.register_fake(lambda gradient, *_: gradient.new_empty(()))
_DIRECT = {nn.Linear: _linear, nn.Embedding: _embedding}
