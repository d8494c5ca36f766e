"""Muon for the hidden matrices and AdamW for the rest, with the same update on full and on partitioned weights."""

import math
from collections import defaultdict
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from framework.config.schema import OptimizerConfig
from framework.distributed.parallel_dims import ParallelDims
from framework.optim.state import FlatSlice, moments

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_STACK_ELEMENTS = {"cpu": 2**24, "cuda": 2**27}


class Muon(torch.optim.AdamW):
    def __init__(
        self,
        groups: list[dict[str, Any]],
        config: OptimizerConfig,
        dims: ParallelDims,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
        self._momentum, self._dims, self._device = config.muon_momentum, dims, device
        # The Gram form needs fp16's three more bits, and its values stay within fp16's range.
        self._dtype = torch.float16 if dtype != torch.float32 and device.type == "cuda" else torch.float32
        self.slices: list[FlatSlice] | None = None
        """Set by an engine that hands over flat tensors in place of the parameters."""
        self.partitioned = False
        """Whether each rank holds only its own slices."""
        self._orthogonalize = orthogonalize

    def compile(self) -> None:
        self._orthogonalize = torch.compile(orthogonalize, dynamic=False)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with patch.object(self, "param_groups", [group for group in self.param_groups if not group["orthogonalize"]]):
            super().step()
        for group in self.param_groups:
            if group["orthogonalize"] and group["params"]:
                self._step_matrices(group)

    def _step_matrices(self, group: dict[str, Any]) -> None:
        weights, gradients = group["params"], [weight.grad for weight in group["params"]]
        if (divisor := getattr(self, "grad_scale", None)) is not None:
            torch._foreach_div_(gradients, divisor)
        momenta = [moments(self, weight, ("momentum",))["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
        torch._foreach_lerp_(gradients, momenta, self._momentum)  # Nesterov's direction takes the gradient's place.
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])

        if self.slices is None:
            slices = [FlatSlice(weight.shape, weight, 0, weight.numel(), 0) for weight in weights]
        else:
            slices = [part for part in self.slices if any(part.flat is flat for flat in weights)]
        stacks = _stacks(slices, _STACK_ELEMENTS[self._device.type], self._dims.dp_size)
        for first in range(0, len(stacks), self._dims.dp_size):
            self._apply(stacks[first : first + self._dims.dp_size], group["lr"])

    def _apply(self, stacks: list[list[FlatSlice]], lr: float) -> None:
        """Rank r orthogonalises stack r, and sends the result to the others."""
        rank = self._dims.dp_rank
        directions = [self._collect(stack, owner) for owner, stack in enumerate(stacks)]
        if (mine := directions[rank] if rank < len(stacks) else None) is not None:
            matrices = mine.view(-1, *stacks[rank][0].shape[-2:])
            matrices.copy_(self._orthogonalize(matrices, self._dtype))
        for owner, (stack, update) in enumerate(zip(stacks, directions, strict=True)):
            update = self._zeros_for(stack) if update is None else update
            if self._dims.dp_size > 1:
                dist.broadcast(update, group=self._dims.dp_group, group_src=owner)
            # This size is about that of an AdamW update, whichever way round the matrix is stored.
            size = 0.2 * math.sqrt(max(stack[0].shape[-2:]))
            for row, part in zip(update, stack, strict=True):
                part.of(part.flat).add_(row[part.span].to(part.flat.device), alpha=-lr * size)

    def _collect(self, stack: list[FlatSlice], owner: int) -> Tensor | None:
        """The stack's full directions, a row for each parameter, on its owner alone."""
        is_owner, partitioned = owner == self._dims.dp_rank, self.partitioned
        if not (is_owner or partitioned):
            return None
        rows = self._zeros_for(stack)
        for row, part in zip(rows, stack, strict=True):
            row[part.span] = part.of(part.flat.grad)  # type: ignore[arg-type]
        if partitioned:
            dist.reduce(rows, group=self._dims.dp_group, group_dst=owner)
        return rows if is_owner else None

    def _zeros_for(self, stack: list[FlatSlice]) -> Tensor:
        return torch.zeros(len(stack), stack[0].shape.numel(), device=self._device)


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of each of a batch of matrices near 1, with matmuls in `dtype`."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT, dtype).mT
    x = (matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(dtype)
    # Rounding gives a Gram matrix negative eigenvalues, which grow. So it is formed anew after two iterations.
    is_wide = x.shape[-1] >= 2 * x.shape[-2]
    for iterations in (2, _ITERATIONS - 2) if is_wide else (1,) * _ITERATIONS:
        x = _newton_schulz(x, iterations)
    return x


def _newton_schulz(x: Tensor, iterations: int) -> Tensor:
    """Each iteration multiplies `x` by a polynomial in its Gram matrix. Only their product meets the wide `x`."""
    a, b, c = _NEWTON_SCHULZ
    gram = x @ x.mT
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # The polynomial, less `a` times the identity.
    if iterations == 1:
        return torch.baddbmm(x, factor, x, beta=a)
    product = factor + a * torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)
    for _ in range(iterations - 1):
        half = torch.baddbmm(gram, gram, factor, beta=a)
        gram = torch.baddbmm(half, factor, half, beta=a)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        product = torch.baddbmm(product, factor, product, beta=a)
    return product @ x


def _stacks(slices: list[FlatSlice], limit: int, ranks: int) -> list[list[FlatSlice]]:
    """The slices in stacks of one shape, enough for all ranks. Each has at most `limit` values, or one matrix."""
    by_shape = defaultdict(list)
    for part in slices:
        by_shape[part.shape].append(part)
    stacks = []
    for shape, alike in by_shape.items():
        height = max(1, min(limit // shape.numel(), -(-len(alike) // ranks)))
        stacks += [alike[first : first + height] for first in range(0, len(alike), height)]
    return stacks
