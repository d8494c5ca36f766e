"""Muon for the hidden matrices and AdamW for the rest, with the same update on whole and on partitioned weights."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.config.schema import OptimizerConfig
from framework.engine.world import World
from framework.optim import Fragment, moments

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_STACK_ELEMENTS = 2**24
"""Small matrices of one shape are orthogonalised together, up to this many values."""


class Muon(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig, world: World, dtype: torch.dtype) -> None:
        super().__init__(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
        self._momentum, self._world = config.muon_momentum, world
        self._dtype = dtype if dtype == torch.bfloat16 and world.device.type == "cuda" else torch.float32
        self.fragments: list[Fragment] | None = None
        """Set by an engine that hands over flat partitions in place of the parameters."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["orthogonalize"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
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

        if self.fragments is None:
            fragments = [Fragment(weight.shape, weight, 0, weight.numel(), 0) for weight in weights]
        else:
            fragments = [fragment for fragment in self.fragments if any(fragment.flat is flat for flat in weights)]
        stacks = _stacks(fragments)
        for first in range(0, len(stacks), self._world.size):
            self._apply(stacks[first : first + self._world.size], group["lr"])

    def _apply(self, stacks: list[list[Fragment]], lr: float) -> None:
        """Rank r orthogonalises stack r, and sends the result to the others."""
        world = self._world
        directions = [self._collect(stack, owner) for owner, stack in enumerate(stacks)]
        if (mine := directions[world.rank] if world.rank < len(stacks) else None) is not None:
            matrices = mine.view(-1, *stacks[world.rank][0].shape[-2:])
            matrices.copy_(orthogonalize(matrices.to(self._dtype)))
        for owner, (stack, update) in enumerate(zip(stacks, directions, strict=True)):
            update = self._room_for(stack) if update is None else update
            if world.size > 1:
                dist.broadcast(update, owner)
            # This size is about that of an AdamW update, whichever way round the matrix is stored.
            size = 0.2 * math.sqrt(max(stack[0].shape[-2:]))
            for row, fragment in zip(update, stack, strict=True):
                fragment.of(fragment.flat).add_(row[fragment.span].to(fragment.flat.device), alpha=-lr * size)

    def _collect(self, stack: list[Fragment], owner: int) -> Tensor | None:
        """The stack's whole directions, a row for each parameter, on its owner alone."""
        is_owner, partitioned = owner == self._world.rank, self.fragments is not None
        if not (is_owner or partitioned):
            return None
        rows = self._room_for(stack)
        for row, fragment in zip(rows, stack, strict=True):
            row[fragment.span] = fragment.of(fragment.flat.grad)  # type: ignore[arg-type]
        if partitioned:
            dist.reduce(rows, owner)
        return rows if is_owner else None

    def _room_for(self, stack: list[Fragment]) -> Tensor:
        return torch.zeros(len(stack), stack[0].shape.numel(), device=self._world.device)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of a batch of matrices near 1."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _stacks(fragments: list[Fragment]) -> list[list[Fragment]]:
    by_shape = defaultdict(list)
    for fragment in fragments:
        by_shape[fragment.shape].append(fragment)
    return [
        alike[first : first + height]
        for shape, alike in by_shape.items()
        for height in [max(1, _STACK_ELEMENTS // shape.numel())]
        for first in range(0, len(alike), height)
    ]
