"""AdamW's update, the clipping before it and the rounding to half precision after it, in one pass over the weights."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from framework.config.schema import ModelConfig
from framework.model.facts import ProbeInputs
from framework.model.kernels.base import Comparison, ForwardContext, Kernel, compiled_once
from framework.optim.state import moments
from framework.plan import Plan

_TYPICAL_VALUES = 2**27


class FusedUpdate(Kernel):
    """The model is not changed: the engine calls `step_and_round`."""

    name = "fused update"

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        return plan.fuses and plan.precision == "bf16" and not plan.zero_stage

    def install(self, model: nn.Module, context: ForwardContext) -> AbstractContextManager[None]:
        return nullcontext()

    def comparison(self, model: nn.Module, inputs: ProbeInputs, z_loss: float) -> Comparison:
        """The result is how far two large steps move the rounded weights."""

        @torch.no_grad()
        def moved(start: Tensor, *gradients: Tensor, is_fused: bool) -> Tensor:
            master, working = nn.Parameter(start.to(torch.float32, copy=True)), start.to(torch.bfloat16, copy=True)
            optimizer = torch.optim.AdamW([{"params": [master], "orthogonalize": False}], lr=1.0, weight_decay=0.2)
            for gradient in gradients:
                master.grad = gradient.float()
                step_and_round(optimizer, {master: working}) if is_fused else optimizer.step()
            return (working if is_fused else master).float() - start

        fast, reference = (partial(moved, is_fused=is_fused) for is_fused in (True, False))
        return Comparison(fast, reference, [(4096,)] * 3)


@torch.no_grad()
def step_and_round(optimizer: torch.optim.Optimizer, working: Mapping[Tensor, Tensor]) -> None:
    """Take AdamW's step on flat weights, and write each one's rounded values to its `working` copy."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = *moments(optimizer, weight, group).values(), working[weight]
            steps, lr = optimizer.state[weight]["step"].add_(1).double(), group["lr"]
            (first, second), divisor = group["betas"], getattr(optimizer, "grad_scale", None)
            numbers = [
                steps.new_ones(()) if divisor is None else 1 / divisor.double(),
                steps.new_full((), 1 - lr * group["weight_decay"]),
                lr / (1 - first**steps),
                (1 - second**steps).rsqrt(),
            ]
            flats = [each.detach() for each in (weight, weight.grad, *state)]
            for flat in flats:  # One compilation serves every group, and the trial at the start.
                torch._dynamo.mark_dynamic(flat, 0, hint_override=_TYPICAL_VALUES)
            compiled_once(_update)(*flats, torch.stack(numbers).float(), first, second, group["eps"])


def _update(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, working: Tensor, numbers: Tensor, *settings: float
) -> None:
    (clipping, decay, size, correction), (first, second, epsilon) = numbers.unbind(), settings
    gradient = gradient * clipping
    mean.lerp_(gradient, 1 - first)
    square.lerp_(gradient.square(), 1 - second)
    working.copy_(weight.mul_(decay).sub_(size * mean / (square.sqrt() * correction + epsilon)))
