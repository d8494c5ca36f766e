"""The cross-entropy fused with the head, and computed in chunks, so that the full logits never exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.config.schema import ModelConfig
from framework.data.batch import IGNORE
from framework.distributed.group import Group
from framework.model.facts import UNCHANGED, LogitTransform, ProbeInputs
from framework.model.kernels.base import Comparison, ForwardContext, Kernel, add_matmul, compiled_once
from framework.model.structure import head_of, shape_of
from framework.plan import Plan
from framework.system.patching import replaced

# Logits in one chunk. A GPU wants few, large matmuls.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}
_CPU_TILE = 1024
"""A CPU takes a chunk this many tokens of the vocabulary at a time, so that each tile stays in its cache."""
_ELSEWHERE = -1
"""A target whose row of the head is on another rank."""


class ChunkedLoss(Kernel):
    name = "chunked loss"
    compiled: ClassVar[bool] = False

    @property
    def transform(self) -> LogitTransform:
        return self.facts.transform or UNCHANGED

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        return config.chunked_loss is not False and self.facts.transform is not None

    @contextmanager
    def install(self, model: nn.Module, context: ForwardContext) -> Iterator[None]:
        """Changing the head's class in place keeps the weight's ties and the engine's hooks."""
        head: Any = head_of(model)
        plain = type(head)
        head.__class__ = ChunkedHead if plain is nn.Linear else type("ChunkedHead", (ChunkedHead, plain), {})
        head.context, head.transform = context, self.transform
        try:
            yield
        finally:
            head.__class__ = plain
            del head.context, head.transform

    def comparison(self, model: nn.Module, inputs: ProbeInputs, z_loss: float) -> Comparison:
        """A compiled kernel is built here, and so from the same shapes in every job."""
        vocabulary, transform = shape_of(head_of(model).weight)[0], self.transform  # type: ignore[union-attr,arg-type]
        rows = min(512 if self.compiled else 8, chunk_rows(vocabulary, inputs.device))
        targets = torch.arange(rows, device=inputs.device) * 7919 % vocabulary
        targets[:1] = IGNORE

        def fast(hidden: Tensor, weight: Tensor) -> Tensor:
            settings: dict[str, Any] = {"transform": transform, "compiled": self.compiled}
            return linear_cross_entropy(hidden, weight, None, targets, z_loss, **settings)[0]

        def reference(hidden: Tensor, weight: Tensor) -> Tensor:
            logits = transform.scale * hidden @ weight.T
            logits = transform.cap * (logits / transform.cap).tanh() if transform.cap else logits
            return F.cross_entropy(logits, targets, reduction="sum") + z_loss * logits[1:].logsumexp(1).square().sum()

        return Comparison(fast, reference, [(rows, 16), (vocabulary, 16)])


class CompiledLoss(ChunkedLoss):
    """On top of `ChunkedLoss`, one kernel turns a chunk's logits into their gradient."""

    name = "compiled loss"
    compiled = True

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        return plan.fuses and super().applies(config, plan)

    def install(self, model: nn.Module, context: ForwardContext) -> Any:
        return replaced(context, "compiled", True)


class ChunkedHead(nn.Linear):
    """A head that computes the summed loss, and returns a zero that carries its gradient in place of the logits.

    The loss is computed inside the head's own call, because that is when ZeRO-3 has gathered the head's weight. The
    engines' hooks need the gradient to pass through the model's output, and a scale or a soft cap leaves a zero alone.
    """

    context: ForwardContext
    transform: LogitTransform
    vocabulary: tuple[Group, int] | None = None
    """Under tensor parallelism, the ranks that share the head's rows, and the first token of this one's."""

    @property
    def computes_loss(self) -> bool:
        return self.context.micro is not None

    def forward(self, hidden: Tensor) -> Tensor:
        context, (group, first) = self.context, self.vocabulary or (None, 0)
        if (micro := context.micro) is None:
            return super().forward(hidden)
        rows, targets = micro.at_targets(hidden), micro.at_targets(micro.labels)
        if group:
            is_own = (targets >= first) & (targets < first + len(self.weight))
            targets = (targets - first).where(is_own, targets.clamp(max=_ELSEWHERE))
        is_direct = context.loss_weight is not None and self.weight.requires_grad and torch.is_grad_enabled()
        loss, context.losses = linear_cross_entropy(
            rows,
            self.weight,
            self.bias,
            targets,
            context.z_loss,
            transform=self.transform,
            compiled=context.compiled and torch.is_grad_enabled(),
            room=Room(*context.sum_of(self.weight))._replace(weight=context.loss_weight)
            if is_direct
            else Room(context.room),
            group=group,
            height=chunk_rows(self.out_features // (group.size if group else 1), hidden.device),
        )
        context.total = loss.detach()
        # Every rank of the group has this loss, and the gradient of each one's reaches this rank's rows.
        return (loss - context.total).view(1, 1, 1) * ((group.size if group else 1) / self.transform.scale)


class Room(NamedTuple):
    """Fp32 memory in which to form the gradient of the head's weight."""

    values: Tensor | None = None
    is_empty: bool = True
    weight: float | Tensor | None = None
    """With this factor the gradient is added to the values for good, and autograd gets none."""


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    z_loss: float,
    *,
    transform: LogitTransform = UNCHANGED,
    compiled: bool = False,
    room: Room = Room(),  # noqa: B008 - It is a tuple.
    group: Group | None = None,
    height: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss for the `transform` of `hidden @ weight.T + bias`, and each row's cross-entropy.

    `compiled` takes a GPU's faster kernels.
    The ranks of a `group` each have a part of the vocabulary, and need chunks of one `height`.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    inputs = hidden.to(dtype), weight, bias
    needed = [torch.is_grad_enabled() and part is not None and part.requires_grad for part in inputs]
    with torch.autocast(device, enabled=False):
        height = height or chunk_rows(weight.shape[0], hidden.device)
        sharers = (group.name, group.size) if group else ("", 1)
        return _LinearCrossEntropy.apply(
            *inputs, (targets, z_loss, *transform, compiled, *sharers, height), needed, room
        )


class _LinearCrossEntropy(torch.autograd.Function):
    """Forms the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, settings: Any, needed: Any, room: Any) -> Any:
        inputs = hidden, weight, bias
        ctx.dtypes = [None if part is None else part.dtype for part in inputs]
        gradients = [
            (torch.empty_like(part, dtype=torch.float32) if place is None else place) if is_needed else None
            for part, place, is_needed in zip(inputs, (None, room.values, None), needed, strict=True)
        ]
        factor = None if room.weight is None else room.weight * hidden.new_ones((), dtype=torch.float32)
        total, losses = _add_up_chunks(*inputs, *settings, factor, room.is_empty, *gradients)
        ctx.save_for_backward(gradients[0], gradients[1] if factor is None else None, gradients[2])
        ctx.mark_non_differentiable(losses)
        return total, losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(gradient: Tensor, dtype: torch.dtype) -> Tensor:
            is_in_place = dtype == gradient.dtype and not torch.compiler.is_compiling()
            return torch.mul(gradient, scale, out=gradient if is_in_place else torch.empty_like(gradient, dtype=dtype))

        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return *(None if gradient is None else scaled(gradient, dtype) for gradient, dtype in pairs), *[None] * 3


@torch.library.custom_op("pretrain::add_up_chunks", mutates_args=("d_hidden", "d_weight", "d_bias"))
def _add_up_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    z_loss: float,
    scale: float,
    cap: float | None,
    compiled: bool,
    group: str,
    ranks: int,
    height: int,
    factor: Tensor | None,
    is_empty: bool,
    d_hidden: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The loss and its gradients, as one operator, so that a compiler does not unroll its loops.

    The weight's gradient is multiplied by any `factor`, and added to `d_weight` unless that `is_empty`.
    """
    for gradient in (d_hidden, d_bias, d_weight if is_empty and not len(hidden) else None):
        if gradient is not None:
            gradient.zero_()
    training = any(gradient is not None for gradient in (d_hidden, d_weight, d_bias))
    settings = z_loss, LogitTransform(scale, cap), Group(group, ranks, 0) if group else None, height
    head = _Head(weight.to(hidden.dtype), bias, *settings, factor, is_empty, d_weight, d_bias, training)
    results = [(hidden.new_empty(0, 1, dtype=torch.float32),) * 2]
    for rows in (slice(start, start + height) for start in range(0, len(hidden), height)):
        chunk = hidden[rows], targets[rows, None], None if d_hidden is None else d_hidden[rows]
        # One compilation serves any number of rows but 1.
        results.append(head.in_one_kernel(*chunk) if compiled and len(chunk[0]) > 1 else head.in_tiles(*chunk))
        head.is_empty = False
    log_z, chosen = (torch.cat(each).flatten() for each in zip(*results, strict=True))
    return (log_z - chosen + z_loss * log_z.square()).where(targets != IGNORE, 0).sum(), log_z - chosen


@_add_up_chunks.register_fake
def _new_results(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return hidden.new_zeros((), dtype=torch.float32), hidden.new_empty(hidden.shape[0], dtype=torch.float32)


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    return 2 ** max(0, (CHUNK_ELEMENTS[device.type] // vocabulary).bit_length() - 1)


@dataclass
class _Head:
    """The head's work on one chunk. Each method adds to the gradients, and returns log-sum-exps and target logits."""

    weight: Tensor
    bias: Tensor | None
    z_loss: float
    transform: LogitTransform
    group: Group | None
    height: int
    factor: Tensor | None
    is_empty: bool
    d_weight: Tensor | None
    d_bias: Tensor | None
    training: bool
    _scratch: Tensor | None = None
    """A chunk's logits in fp32. As one block it goes back to the system, where tiles would fragment the heap."""

    def _over_ranks(self, log_z: Tensor, chosen: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-sum-exps and the targets' logits of the whole vocabulary, from those of this rank's part."""
        if not self.group:
            return log_z, chosen
        parts = self.group.gather(torch.stack([log_z, chosen.where(targets >= 0, 0)])[None])
        return parts[:, 0].logsumexp(0), parts[:, 1].sum(0)

    def in_one_kernel(self, hidden: Tensor, targets: Tensor, d_hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """On a GPU each pass over the logits costs as much as a matmul."""
        logits = self._logits(hidden, slice(None))
        chosen, targets = self.transform.apply_(logits.gather(1, targets.clamp(min=0)).float()), targets.clone()
        for values in (logits, targets):  # The kernel is tuned for a full chunk, whichever one a job meets first.
            torch._dynamo.mark_dynamic(values, 0, hint_override=self.height)
        log_z = None
        if self.group:
            log_z, chosen = self._over_ranks(compiled_once(_log_sum_exp)(logits, self.transform), chosen, targets)
            torch._dynamo.mark_dynamic(log_z, 0, hint_override=self.height)
        log_z = compiled_once(_logits_to_gradient)(logits, targets, self.z_loss, self.transform, log_z)
        self._add_gradients(logits, hidden, slice(None), d_hidden)
        return log_z, chosen

    def in_tiles(self, hidden: Tensor, targets: Tensor, d_hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each tile's logits become their exponentials while they are in the cache, and only once."""
        width = _CPU_TILE if hidden.is_cpu else len(self.weight)
        tiles = [slice(start, start + width) for start in range(0, len(self.weight), width)]
        target_tile, target_column = targets.clamp(min=0) // width, targets % width
        tops, sums, target_logits, exponentials = [], [], [], []
        for tile in tiles:
            logits = self.transform.apply_(self._logits(hidden, tile))
            target_logits.append(logits.gather(1, target_column.clamp(max=logits.shape[1] - 1)))
            tops.append(logits.amax(1, keepdim=True).float())
            slope = self.transform.slope(logits) if self.training and self.transform != UNCHANGED else None
            exponentials.append(torch.sub(logits, tops[-1], out=self._place_for(logits, tile)).exp_())
            sums.append(exponentials[-1].sum(1, keepdim=True))
            if slope is not None:
                exponentials[-1] *= slope
        del logits, slope
        top, chosen = torch.cat(tops, 1), torch.cat(target_logits, 1).gather(1, target_tile)
        log_z = (top + torch.cat(sums, 1).log()).logsumexp(1, keepdim=True)
        log_z, chosen = self._over_ranks(log_z, chosen, targets)
        if self.training:
            counts = (targets != IGNORE).float()
            factors = (top - log_z).exp() * counts * (1 + 2 * self.z_loss * log_z)
            at_targets = (targets >= 0) * self.transform.slope(chosen)
            for index, tile in reversed(list(enumerate(tiles))):
                d_logits = exponentials[index].mul_(factors[:, index, None])
                column = target_column.clamp(max=d_logits.shape[1] - 1)
                d_logits.scatter_(1, column, d_logits.gather(1, column) - at_targets * (target_tile == index))
                self._add_gradients(d_logits.to(hidden.dtype), hidden, tile, d_hidden)
        return log_z, chosen

    def _place_for(self, logits: Tensor, tile: slice) -> Tensor:
        """Where a tile's exponentials go. Logits in fp32 that span the vocabulary are one block already."""
        if logits.dtype == torch.float32 and logits.shape[1] == len(self.weight):
            return logits
        if self._scratch is None:
            self._scratch = logits.new_empty(len(logits) * len(self.weight), dtype=torch.float32)
        return self._scratch.as_strided(logits.shape, logits.stride(), tile.start * len(logits))

    def _logits(self, hidden: Tensor, tile: slice) -> Tensor:
        weight = self.weight[tile]
        logits = (weight @ hidden.T).T if hidden.is_cpu else hidden @ weight.T  # MKL is faster that way round.
        return logits if self.bias is None else logits.add_(self.bias[tile])

    def _add_gradients(self, d_logits: Tensor, hidden: Tensor, tile: slice, d_hidden: Tensor | None) -> None:
        if d_hidden is not None:
            add_matmul(d_hidden, d_logits, self.weight[tile])
        if self.d_weight is not None:
            if self.factor is not None:  # A scalar would be rounded to the other factor's type first.
                hidden = torch.mul(hidden, self.factor.view(1), out=torch.empty_like(hidden))
            add_matmul(self.d_weight[tile], d_logits.T, hidden, overwrite=self.is_empty)
        if self.d_bias is not None:
            self.d_bias[tile] += d_logits.sum(0, dtype=torch.float32)


def _log_sum_exp(logits: Tensor, transform: LogitTransform) -> Tensor:
    values = transform.apply_(logits.to(torch.float32, copy=True))
    top = values.amax(1, keepdim=True)
    return top + (values - top).exp().sum(1, keepdim=True).log()


def _logits_to_gradient(
    logits: Tensor, targets: Tensor, z_loss: float, transform: LogitTransform, log_z: Tensor | None
) -> Tensor:
    """Overwrite the head's results with the gradient of their loss, and return the logits' log-sum-exp."""
    values = transform.apply_(logits.to(torch.float32, copy=True))
    log_z = _log_sum_exp(logits, transform) if log_z is None else log_z
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = (values - log_z).exp() * (1 + 2 * z_loss * log_z) - is_target.float()
    logits.copy_((gradient * transform.slope(values)).where(targets != IGNORE, 0))
    return log_z
