"""Kernels that come in packages of their own, and that are used if they are installed."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import attention
from transformers.integrations import moe, sonicmoe

from framework.config.schema import ModelConfig
from framework.model.facts import ProbeInputs
from framework.model.kernels.attention import Documents, attend_through_mask, attend_within_documents
from framework.model.kernels.base import Comparison, ForwardContext, Kernel, registered
from framework.model.structure import layer_sizes, settings_named, shape_of
from framework.plan import Plan


class FlashAttention3(Kernel):
    """It takes the place of FlashAttention 2 under SDPA and under the variable-length attention."""

    name = "FlashAttention 3"
    implementation: ClassVar[str] = "FA3"
    module: ClassVar[str] = "flash_attn_interface"

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        is_installed = find_spec(self.module.partition(".")[0]) and find_spec(self.module)
        return plan.device == "cuda" and plan.precision != "fp32" and config.attention == "auto" and bool(is_installed)

    @contextmanager
    def install(self, model: nn.Module, context: ForwardContext) -> Iterator[None]:
        before = attention.current_flash_attention_impl()
        attention.activate_flash_attention_impl(self.implementation)
        try:
            yield
        finally:
            attention.activate_flash_attention_impl(before) if before else attention.restore_flash_attention_impl()

    def comparison(self, model: Any, inputs: ProbeInputs, z_loss: float) -> Comparison:
        """The newer kernels lack some sizes of head, windows or dropout, so the trial has the model's."""
        size = (
            max(layer_sizes(model.config.get_text_config(), "head_dim"), default=64) if hasattr(model, "config") else 64
        )
        bounds = torch.tensor([0, 1, 150, 200, 330, 400, 400], dtype=torch.int32, device=inputs.device)
        documents = Documents(bounds, 9 if settings_named(model, ["sliding_window"]) else None)

        def with_gradients(attend: Callable[..., Tensor], *parts: Tensor) -> Tensor:
            output = attend(*parts, documents, None, 0.0)
            gradients = torch.autograd.grad(output, parts, parts[0].transpose(1, 2))
            return torch.cat([each.detach().flatten() for each in (output, *gradients)])

        def fast(*parts: Tensor) -> Tensor:
            if settings_named(model, ["attention_dropout", "attn_pdrop"]):
                raise NotImplementedError("it has no dropout")
            with self.install(model, ForwardContext()):
                return with_gradients(attend_within_documents, *parts)

        return Comparison(fast, partial(with_gradients, attend_through_mask), [(2, n, 200, size) for n in (4, 2, 2)])


class FlashAttention4(FlashAttention3):
    name, implementation, module = "FlashAttention 4", "FA4", "flash_attn.cute"


class SonicExperts(Kernel):
    """SonicMoE. transformers' other expert kernel, DeepGEMM, has no backward pass."""

    name = "SonicMoE"

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        is_suited = plan.device == "cuda" and plan.precision == "bf16" and self.facts.has_gated_experts
        return is_suited and sonicmoe.is_sonicmoe_loadable()

    @contextmanager
    def install(self, model: nn.Module, context: ForwardContext) -> Iterator[None]:
        with ExitStack() as changes:
            for name in ("auto", "grouped_mm"):
                changes.enter_context(registered(moe.ALL_EXPERTS_FUNCTIONS, name, sonicmoe.sonicmoe_experts_forward))
            yield

    def comparison(self, model: nn.Module, inputs: ProbeInputs, z_loss: float) -> Comparison:
        """The trial has four of the model's own experts, of which each token takes two."""
        experts = copy.copy(next(each for each in model.modules() if getattr(each, "has_gate", False)))
        shapes = {name: (4, *shape_of(each)[1:]) for name, each in experts.named_parameters(recurse=False)}
        experts.num_experts, width = 4, shapes["gate_up_proj"][1 if experts.is_transposed else 2]  # type: ignore[assignment]
        chosen = torch.arange(2 * 16, device=inputs.device).view(16, 2) % 4

        def through(forward: Callable[..., Tensor], hidden: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
            experts._parameters = dict(zip(shapes, parameters, strict=True))  # type: ignore[arg-type]
            return forward(experts, hidden * width**-0.5, chosen, weights)

        ways = sonicmoe.sonicmoe_experts_forward, moe.grouped_mm_experts_forward
        return Comparison(
            partial(through, ways[0]), partial(through, ways[1]), [(16, width), (16, 2), *shapes.values()]
        )
