"""The summed cross-entropy: from full logits, or fused with the head so that the full logits never exist."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.model.loss.micro_batch import MicroBatch

# Logits in one chunk. A GPU wants few, large matmuls.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}
_CPU_TILE = 1024
"""A CPU takes a chunk this many tokens of the vocabulary at a time, so that each tile stays in its cache."""


def loss_of_logits(logits: Tensor, micro: MicroBatch, z_loss: float, *, cross_entropy: bool = True) -> Tensor:
    """The sum over the targets of the cross-entropy, plus `z_loss * logsumexp**2`."""
    logits = micro.at_targets(logits).float()
    terms = [F.cross_entropy(logits, micro.at_targets(micro.labels), reduction="sum")] if cross_entropy else []
    if z_loss:
        terms.append(z_loss * logits.logsumexp(-1).square().sum())
    return sum(terms[1:], terms[0])


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, z_loss: float, *, compiled: bool = False
) -> Tensor:
    """The same sum for the logits `hidden @ weight.T + bias`, computed a chunk of rows at a time."""
    device, training = hidden.device.type, torch.is_grad_enabled()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, z_loss, dtype, training, compiled)


class _LinearCrossEntropy(torch.autograd.Function):
    """Forms the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        z_loss: float,
        dtype: torch.dtype,
        training: bool,
        compiled: bool,
    ) -> Tensor:
        inputs = hidden, weight, bias
        ctx.dtypes = [tensor is not None and tensor.dtype for tensor in inputs]
        ctx.gradients = d_hidden, d_weight, d_bias = [
            torch.zeros_like(tensor, dtype=torch.float32) if training and needed else None  # type: ignore[arg-type]
            for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        logsumexp, softmax = _fused() if compiled else (_logsumexp, _softmax)
        hidden, weight, vocabulary = hidden.to(dtype), weight.to(dtype), len(weight)
        width = _CPU_TILE if hidden.is_cpu else vocabulary
        tiles = [slice(start, start + width) for start in range(0, vocabulary, width)]
        height = 2 ** max(0, (CHUNK_ELEMENTS[hidden.device.type] // vocabulary).bit_length() - 1)
        total = hidden.new_zeros((), dtype=torch.float32)
        # A tile is freed just before the next chunk needs it. Freeing all at once would return their pages to the OS.
        logits: dict[int, Tensor] = {}

        for rows in (slice(start, start + height) for start in range(0, len(hidden), height)):
            chunk, target_tile, target_column = hidden[rows], targets[rows, None] // width, targets[rows, None] % width
            partial_log_z, target_logits = [], []
            for index, tile in enumerate(tiles):
                logits.pop(index, None)
                values = matmul(chunk, weight[tile].T)
                logits[index] = values if bias is None else values.add_(bias[tile])
                partial_log_z.append(logsumexp(values))
                target_logits.append(values.gather(1, target_column.clamp(max=values.shape[1] - 1)))
            log_z = torch.cat(partial_log_z, 1).logsumexp(1, keepdim=True)
            chosen = torch.cat(target_logits, 1).gather(1, target_tile)
            total += (log_z - chosen + z_loss * log_z.square()).sum()
            if not training:
                continue
            factor = 1 + 2 * z_loss * log_z if z_loss else None
            at_target = (_softmax(chosen.float(), log_z, factor) - 1).to(dtype)  # In fp32, where it does not cancel.
            for index, tile in reversed(list(enumerate(tiles))):
                d_logits = softmax(logits[index], log_z, factor)
                column = target_column.clamp(max=d_logits.shape[1] - 1)
                d_logits.scatter_(1, column, at_target.where(target_tile == index, d_logits.gather(1, column)))
                if d_hidden is not None:
                    d_hidden[rows] += matmul(d_logits, weight[tile])
                if d_weight is not None:
                    d_weight[tile] += matmul(d_logits.T, chunk)
                if d_bias is not None:
                    d_bias[tile] += d_logits.sum(0, dtype=torch.float32)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [g if g is None else g.mul_(scale).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True)]
        return *scaled, None, None, None, None, None


def _logsumexp(logits: Tensor) -> Tensor:
    top = logits.amax(1, keepdim=True).float()
    return top + (logits - top).exp_().sum(1, keepdim=True).log()


def _softmax(logits: Tensor, log_z: Tensor, factor: Tensor | None) -> Tensor:
    """The softmax, times `factor`. It may take the place of `logits`."""
    softmax = logits.float().sub_(log_z).exp_()
    return (softmax if factor is None else softmax.mul_(factor)).to(logits.dtype)


@cache
def _fused() -> tuple[Any, Any]:
    """On a GPU each pass over the logits costs as much as a matmul. Compiled, these two make one pass each."""
    return torch.compile(_logsumexp, dynamic=True), torch.compile(_softmax, dynamic=True)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """torch gives fp32 matmuls to MKL, which runs at half of oneDNN's speed on AMD's processors."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and left.is_cpu and left.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
