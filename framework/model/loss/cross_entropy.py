"""The summed cross-entropy: from full logits, or fused with the head so that the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.data.batch import IGNORE
from framework.model.loss.micro_batch import MicroBatch

# Logits in one chunk. A GPU wants few, large matmuls.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}
_CPU_TILE = 1024
"""A CPU takes a chunk this many tokens of the vocabulary at a time, so that each tile stays in its cache."""


def loss_of_logits(logits: Tensor, micro: MicroBatch, z_loss: float, *, cross_entropy: bool = True) -> Tensor:
    """The sum over the targets of the cross-entropy, plus `z_loss * logsumexp**2`."""
    logits, labels = micro.at_targets(logits).float(), micro.at_targets(micro.labels)
    terms = [F.cross_entropy(logits, labels, reduction="sum")] if cross_entropy else []
    if z_loss:
        terms.append(z_loss * logits.logsumexp(-1).square().where(labels != IGNORE, 0).sum())
    return sum(terms[1:], terms[0])


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, z_loss: float, *, compiled: bool = False
) -> Tensor:
    """The same sum for the logits `hidden @ weight.T + bias`, computed a chunk of rows at a time."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    needed = [torch.is_grad_enabled() and part is not None and part.requires_grad for part in (hidden, weight, bias)]
    with torch.autocast(device, enabled=False):
        return _loss_and_gradients(hidden.to(dtype), weight, bias, targets, z_loss, needed, compiled)[0]


@torch.library.custom_op("pretrain::linear_cross_entropy", mutates_args=())
def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    z_loss: float,
    needed: list[bool],
    compiled: bool,
) -> list[Tensor]:
    """It forms the gradients in the forward pass, while each chunk's logits are at hand. To a compiler it is one op."""
    total, *gradients = _results_like(hidden, weight, bias, targets, z_loss, needed, compiled)
    wanted = iter(gradients)
    d_hidden, d_weight, d_bias = (next(wanted) if is_needed else None for is_needed in needed)
    head = _Head(weight.to(hidden.dtype), bias, z_loss, d_weight, d_bias, training=any(needed))
    height = 2 ** max(0, (CHUNK_ELEMENTS[hidden.device.type] // len(weight)).bit_length() - 1)
    for rows in (slice(start, start + height) for start in range(0, len(hidden), height)):
        chunk = hidden[rows], targets[rows, None], None if d_hidden is None else d_hidden[rows]
        total += head.in_one_kernel(*chunk) if compiled else head.in_tiles(*chunk)
    return [total, *gradients]


@_loss_and_gradients.register_fake
def _results_like(
    hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, z_loss: float, needed: list[bool], compiled: bool
) -> list[Tensor]:
    shapes = [(), *(part.shape for part, is_needed in zip((hidden, weight, bias), needed, strict=True) if is_needed)]
    return [hidden.new_zeros(shape, dtype=torch.float32) for shape in shapes]


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.dtypes = [part.dtype if is_needed else None for part, is_needed in zip(inputs[:3], inputs[5], strict=True)]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, d_results: list[Tensor]) -> tuple[Tensor | None, ...]:
    def scaled(gradient: Tensor, dtype: torch.dtype) -> Tensor:
        place = gradient if dtype == gradient.dtype else torch.empty_like(gradient, dtype=dtype)
        return torch.mul(gradient, d_results[0], out=place)

    gradients = (gradient.detach() for gradient in ctx.saved_tensors)
    return *(dtype and scaled(next(gradients), dtype) for dtype in ctx.dtypes), None, None, None, None


_loss_and_gradients.register_autograd(_scale_gradients, setup_context=_keep_gradients)


@dataclass
class _Head:
    """Its two methods each return a chunk's summed loss, and add the chunk's share to the gradients."""

    weight: Tensor
    bias: Tensor | None
    z_loss: float
    d_weight: Tensor | None
    d_bias: Tensor | None
    training: bool
    tiles: dict[int, Tensor] = field(default_factory=dict)
    """Each is freed just before the next chunk needs it. Freeing all at once would return their pages to the OS."""

    def in_one_kernel(self, hidden: Tensor, targets: Tensor, d_hidden: Tensor | None) -> Tensor:
        """On a GPU each pass over the logits costs as much as a matmul."""
        logits = self._logits(hidden, slice(None))
        chosen = logits.gather(1, targets.clamp(min=0))
        torch._dynamo.maybe_mark_dynamic(logits, 0)
        log_z = _compiled_logits_to_gradient()(logits, targets, self.z_loss)
        self._add_gradients(logits, hidden, slice(None), d_hidden)
        return self._loss(log_z, chosen, targets)

    def in_tiles(self, hidden: Tensor, targets: Tensor, d_hidden: Tensor | None) -> Tensor:
        width = _CPU_TILE if hidden.is_cpu else len(self.weight)
        tiles = [slice(start, start + width) for start in range(0, len(self.weight), width)]
        target_tile, target_column = targets.clamp(min=0) // width, targets % width
        partial_log_z, target_logits = [], []
        for index, tile in enumerate(tiles):
            self.tiles.pop(index, None)
            self.tiles[index] = logits = self._logits(hidden, tile)
            partial_log_z.append(_logsumexp(logits))
            target_logits.append(logits.gather(1, target_column.clamp(max=logits.shape[1] - 1)))
        log_z = torch.cat(partial_log_z, 1).logsumexp(1, keepdim=True)
        chosen = torch.cat(target_logits, 1).gather(1, target_tile)
        if self.training:
            counts = targets != IGNORE
            factor = 1 + 2 * self.z_loss * log_z if self.z_loss else None
            shift = log_z.where(counts, torch.inf)  # A row without a target gets a softmax of 0.
            at_target = (
                _softmax(chosen.to(torch.float32, copy=True), shift, factor) - counts.float()
            )  # It does not cancel in fp32.
            at_target = at_target.to(hidden.dtype)
            for index, tile in reversed(list(enumerate(tiles))):
                d_logits = _softmax(self.tiles[index], shift, factor)
                column = target_column.clamp(max=d_logits.shape[1] - 1)
                d_logits.scatter_(1, column, at_target.where(target_tile == index, d_logits.gather(1, column)))
                self._add_gradients(d_logits, hidden, tile, d_hidden)
        return self._loss(log_z, chosen, targets)

    def _logits(self, hidden: Tensor, tile: slice) -> Tensor:
        logits = matmul(hidden, self.weight[tile].T)
        return logits if self.bias is None else logits.add_(self.bias[tile])

    def _loss(self, log_z: Tensor, chosen: Tensor, targets: Tensor) -> Tensor:
        return (log_z - chosen + self.z_loss * log_z.square()).where(targets != IGNORE, 0).sum()

    def _add_gradients(self, d_logits: Tensor, hidden: Tensor, tile: slice, d_hidden: Tensor | None) -> None:
        if d_hidden is not None:
            _add_matmul(d_hidden, d_logits, self.weight[tile])
        if self.d_weight is not None:
            _add_matmul(self.d_weight[tile], d_logits.T, hidden)
        if self.d_bias is not None:
            self.d_bias[tile] += d_logits.sum(0, dtype=torch.float32)


def _logsumexp(logits: Tensor) -> Tensor:
    top = logits.amax(1, keepdim=True).float()
    return top + (logits - top).exp_().sum(1, keepdim=True).log()


def _softmax(logits: Tensor, log_z: Tensor, factor: Tensor | None) -> Tensor:
    """The softmax, times `factor`. It may take the place of `logits`."""
    softmax = logits.float().sub_(log_z).exp_()
    return (softmax if factor is None else softmax.mul_(factor)).to(logits.dtype)


def _logits_to_gradient(logits: Tensor, targets: Tensor, z_loss: float) -> Tensor:
    """Overwrite the logits with the gradient of their loss, and return their log-sum-exp."""
    values = logits.float()
    top = values.amax(1, keepdim=True)
    log_z = top + (values - top).exp().sum(1, keepdim=True).log()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = (values - log_z).exp() * (1 + 2 * z_loss * log_z) - is_target.float()
    logits.copy_(gradient.where(targets != IGNORE, 0))
    return log_z


@cache
def _compiled_logits_to_gradient() -> Callable[[Tensor, Tensor, float], Tensor]:
    return torch.compile(_logits_to_gradient, dynamic=False)


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """A GPU adds to the fp32 total within the matmul, and never rounds the product."""
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += matmul(left, right)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """torch gives fp32 matmuls to MKL, which runs at half of oneDNN's speed on AMD's processors."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and left.is_cpu and left.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
