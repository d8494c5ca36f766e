"""Finding out by trial what a model does, so that no list of architectures is needed.

A miniature is probed first, and the plan is made from its facts. The model itself is probed once it is built, for the
exact terms of its loss, and each kernel is checked on it. Every rank makes the same calls, as ZeRO-3 needs. Callers
provide evaluation mode and turn gradients off.
"""

import copy
import inspect
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.config import Config
from framework.config.data import DataConfig
from framework.config.schema import ModelConfig
from framework.distributed.world import World
from framework.model.building.architecture import no_padding_error
from framework.model.facts import LogitTransform, ModelFacts, ProbeInputs, large_logits, with_planted_logits
from framework.model.kernels import kernels_for
from framework.model.kernels.attention import VarlenAttention, attend_through_mask
from framework.model.kernels.base import Comparison, Kernel
from framework.model.kernels.cross_entropy import ChunkedLoss
from framework.model.kernels.scans import scans_of
from framework.model.loss.balancing import Balancer, Balancing
from framework.model.loss.model_call import MicroBatch, ModelCall
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.loss.own_loss import find_own_loss
from framework.model.miniature import VOCABULARY, try_in_miniature
from framework.model.mtp import mtp_of
from framework.model.structure import (
    BALANCING_KEYS,
    accepts_keyword,
    attention_of,
    has_experts,
    is_stock,
    settings_named,
)
from framework.plan import Plan
from framework.system.errors import UserError, first_line
from framework.system.seeds import restoring_generators, seed_everything

log = logging.getLogger(__name__)

_TINY, _HUGE = 2.0**-20, 2.0**60
_MTP_WEIGHT = 0.3
"""DeepSeek-V3's and GLM-4.5's, for most of their pretraining."""
_KERNEL_TOLERANCE = 0.03
"""The error allowed in a kernel's results, as a share of their norm. Rounding to bf16 gives about a tenth of this."""
_MODEL_TOLERANCE = 0.05
"""The same for a whole model, in which each layer adds to the error."""


def probe_miniature(meta_model: nn.Module, config: Config) -> ModelFacts:
    """The facts of a small copy of the model, on CPU and in fp32, so that they are the same on every machine."""
    if not ModelCall.of(meta_model).is_transformers:
        return ModelFacts(leak=_leak_of(meta_model))
    inputs = ProbeInputs(VOCABULARY, 17, torch.device("cpu"))

    def facts_of(model: nn.Module) -> ModelFacts:
        with torch.no_grad(), closing(ModelWithLoss(model)) as module:
            module.configure(module.loss_config)
            return probe_for_training(module, inputs, config, trusted=is_stock(meta_model))[1]

    with restoring_generators(inputs.device):
        found = try_in_miniature(facts_of, _as_built_from_config(meta_model), config.model.lora, seq_len=inputs.seq_len)
    facts = ModelFacts(leak=f"no small copy of the model can be made ({found})") if isinstance(found, str) else found
    # A miniature has no flash attention. Where it cannot tell, a config that insists is checked on the built model.
    cannot_tell = isinstance(found, str) or "flash" in config.model.attention
    return replace(facts, leak=None) if cannot_tell and config.data.isolate_documents is True else facts


def _as_built_from_config(model: nn.Module) -> nn.Module:
    """The model as the nearest of its classes that takes only a config. A user's subclass may take more."""

    def takes_only_config(kind: type) -> bool:
        others = list(inspect.signature(kind.__init__).parameters.values())[2:]  # type: ignore[misc]
        return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in others)

    twin = copy.copy(model)
    twin.__class__ = next(filter(takes_only_config, type(model).__mro__))
    return twin


def probe_for_training(
    module: ModelWithLoss, inputs: ProbeInputs, config: Config, *, trusted: bool, world: World | None = None
) -> tuple[LossConfig, ModelFacts]:
    """The terms of the training loss, and the model's facts. A `trusted` model is transformers' own, without hooks."""
    call, micro = training_call(module.model, runs_own_code=bool(config.train.loss) or not trusted), inputs.batch()
    _check_logits(call, micro, inputs.tokens)
    _check_causal(call, micro)
    mtp_weight = _MTP_WEIGHT if config.train.mtp_weight == "auto" else config.train.mtp_weight
    module.configure(loss := LossConfig(call, mtp_weight=mtp_weight if mtp_of(call.model) else 0.0))
    loss = replace(
        loss, balancer=Balancer.probe(call.model, module, micro, Balancing.choose(call.model, config), world)
    )
    trusted = trusted or (config.model.chunked_loss is True and call.is_transformers)
    own_loss = None if config.train.loss else find_own_loss(call, micro, trusted=trusted)
    loss = replace(loss, own_loss=own_loss, z_loss=config.train.z_loss, seq_len=inputs.seq_len)
    reasons = {
        "model.chunked_loss is false": config.model.chunked_loss is False,
        "train.loss reads them": config.train.loss,
        "the model computes a loss of its own": own_loss,
    }
    return loss, _facts(module, loss, inputs, config.data, next((text for text in reasons if reasons[text]), None))


def training_call(model: nn.Module, *, runs_own_code: bool = False) -> ModelCall:
    """The call that returns what the loss needs. Only a user's own code may read transformers' `router_logits`."""
    switches = layers.switches if (layers := mtp_of(model)) else {}
    has_router_logits = has_experts(model) and settings_named(model, BALANCING_KEYS, or_zero=True)
    if has_router_logits and accepts_keyword(model, "output_router_logits"):
        switches["output_router_logits"] = runs_own_code
    return replace(ModelCall.of(model), switches=tuple(switches.items()))


def probe_for_evaluation(module: ModelWithLoss, inputs: ProbeInputs, data: DataConfig) -> tuple[LossConfig, ModelFacts]:
    """The plain cross-entropy, and the model's facts."""
    module.configure(LossConfig(call := ModelCall.of(module.model)))
    _check_logits(call, inputs.batch(), inputs.tokens)
    return LossConfig(call), _facts(module, LossConfig(call), inputs, data, None)


def _facts(
    module: ModelWithLoss, loss: LossConfig, inputs: ProbeInputs, data: DataConfig, needs_logits: str | None
) -> ModelFacts:
    """Only what the config may use is tried, so that a setting can keep any trial from a model that fails in it."""
    call = loss.call
    facts = ModelFacts(scans=tuple(name for _, name in scans_of(call.model)), has_own_loss=loss.own_loss is not None)
    facts = replace(facts, has_gated_experts=any(getattr(each, "has_gate", False) for each in call.model.modules()))
    if not call.is_transformers:
        return replace(facts, needs_logits="the model is your own module", leak=_leak_of(call.model))
    found = needs_logits or _logit_transform(call, inputs.batch())
    facts = replace(facts, needs_logits=found) if isinstance(found, str) else replace(facts, transform=found)
    if data.isolate_documents is False or not data.packing:
        return facts
    if not _second_document_is_unmoved(call, inputs):
        return replace(facts, leak=_leak_of(call.model))
    by_bounds = VarlenAttention(facts := replace(facts, leak=None), attend_through_mask)
    takes_bounds = attention_of(call.model) == "sdpa" and not _fault_in_model(by_bounds, module, loss, inputs)
    return replace(facts, takes_bounds=takes_bounds)


def install_kernels(
    module: ModelWithLoss, loss: LossConfig, facts: ModelFacts, inputs: ProbeInputs, config: ModelConfig, plan: Plan
) -> None:
    """Configure `module` with `loss`, and with each kernel that applies and gives the plain computation's results."""
    logits_fault = facts.needs_logits
    for kernel in kernels_for(facts, config, plan):
        comparison = kernel.comparison(module.model, inputs, loss.z_loss)
        if not (fault := _fault_on_tensors(comparison, inputs) or _fault_in_model(kernel, module, loss, inputs)):
            loss = replace(loss, kernels=(*loss.kernels, kernel))
        elif type(kernel) is ChunkedLoss:
            logits_fault = f"the chunked loss {fault}"
        else:
            log.warning("The job is slower without the %s, which %s", kernel.name, fault)
    if config.chunked_loss is True and not loss.chunked:
        raise UserError(f"model.chunked_loss is true, but {logits_fault}. Set it to auto.")
    if config.chunked_loss == "auto" and not loss.chunked:
        log.info("The loss holds the full logits, because %s", logits_fault)
    module.configure(loss)


def _fault_on_tensors(comparison: Comparison, inputs: ProbeInputs) -> str | None:
    """What is wrong with the kernel in the run's precision, beside its reference in fp32."""
    generator, device = torch.Generator().manual_seed(0), inputs.device
    tensors = [torch.randn(shape, generator=generator).to(device, inputs.dtype) for shape in comparison.shapes]

    def results(function: Callable[..., Tensor], parts: list[Tensor]) -> list[Tensor]:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False), torch.compiler.set_stance("default"):
            output = function(*(part.requires_grad_() for part in parts))
            direction = torch.randn(output.shape, generator=generator.manual_seed(1)).to(output)
            with torch.autograd.set_multithreading_enabled(False):  # Its thread would keep 32 MB for cuBLAS.
                return [
                    output.detach(),
                    *(torch.autograd.grad(output, parts, direction) if output.requires_grad else ()),
                ]

    expected = results(comparison.reference, [part.to(torch.float32, copy=True) for part in tensors])
    try:
        found = results(comparison.fast, tensors)
    except (RuntimeError, TypeError, ValueError, ImportError, OSError) as error:
        return f"fails here ({first_line(error)})"
    pairs = zip(found, expected, strict=False)
    agrees = len(found) == len(expected) and all(
        torch.dist(one.float(), other) <= _KERNEL_TOLERANCE * other.norm() for one, other in pairs
    )
    return None if agrees else "gives other results than the plain computation"


def _fault_in_model(kernel: Kernel, module: ModelWithLoss, loss: LossConfig, inputs: ProbeInputs) -> str | None:
    """Compare each token's loss with the kernel and without it. The error is held against the losses' spread."""

    def token_losses(*kernels: Kernel) -> Tensor:
        seed_everything("probe")
        module.configure(LossConfig(loss.call, kernels))
        try:
            return module(inputs.batch(swapped=None if kernel.facts.leak else False), by_token=True).by_token
        finally:
            module.configure(LossConfig(loss.call))

    expected = token_losses(*loss.kernels)
    try:
        found = token_losses(*loss.kernels, kernel)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, AttributeError, IndexError, ValueError) as error:
        return f"does not suit this model ({first_line(error)})"
    allowed = _MODEL_TOLERANCE * torch.dist(expected, expected.mean()) + 1e-5 * expected.norm()
    return None if torch.dist(found, expected) <= allowed else "gives this model other losses"


def _check_logits(call: ModelCall, micro: MicroBatch, tokens: int) -> None:
    try:
        logits = call(micro).logits
    except TypeError as error:
        if not (call.is_transformers and "NoneType" in str(error) and _lacks_padding(call.model)):
            raise
        raise no_padding_error(type(call.model).__name__, tokens) from None
    if logits.shape[:-1] != micro.input_ids.shape or logits.shape[-1] < tokens:
        raise UserError(
            f"The model returned logits of shape {list(logits.shape)} for inputs of {list(micro.input_ids.shape)}. "
            f"Training needs a row for every position, and a column for each of the {tokens} tokens."
        )


def _lacks_padding(model: Any) -> bool:
    """Whether its family has a padding token by default, and its own config has none."""
    text = model.config.get_text_config()
    return getattr(text, "pad_token_id", 0) is None and getattr(type(text), "pad_token_id", None) is not None


def _check_causal(call: ModelCall, micro: MicroBatch) -> None:
    """A model that sees its own targets trains to a loss near 0, and learns nothing."""
    if not call.is_transformers and getattr(call.model, "is_causal", True) is False:
        return
    model, half = call.model, micro.input_ids.shape[1] // 2
    traded = torch.cat([micro.input_ids[:, :half], micro.input_ids[:, half:].flip(0)], 1)
    logits = []
    for ids in (micro.input_ids, traded):
        seed_everything("probe")
        logits.append(call(micro._replace(input_ids=ids)).logits[:, :half])
    is_fp32 = logits[0].dtype == torch.float32 and not torch.is_autocast_enabled(micro.input_ids.device.type)
    is_fp32 = is_fp32 and not logits[0].is_cuda and all(p.dtype == torch.float32 for p in model.parameters())
    changes = (logits[0] - logits[1]).abs().amax(-1)
    # Rounding can send a few tokens to other experts. A model that looks ahead changes the logits of most tokens.
    change = changes.median() if has_experts(model) else changes.max()
    if not change > (1e-4 if is_fp32 else 2e-2) * logits[0].abs().max():
        return
    problem = f"{type(model).__name__} is not causal: its logits change with the tokens that come later"
    if not call.is_transformers:
        raise UserError(f"model: {problem}. Mask them, or if that is on purpose, give the module `is_causal = False`.")
    fix = " Set is_decoder to true in its config." if hasattr(model.config, "is_decoder") else ""
    raise UserError(f"model: {problem}.{fix}")


def _logit_transform(call: ModelCall, micro: MicroBatch) -> LogitTransform | str:
    """What the model does to its head's results, or else why a chunked head cannot do the same.

    A tiny logit shows the scale, and a huge one the cap. They are planted in fp32 on the host, where they stay exact.
    """
    planted: list[Tensor] = []

    def plant(_hidden: Tensor, logits: Tensor) -> Tensor:
        planted.append(large_logits(logits.shape))
        planted[-1].view(-1)[:2] = torch.tensor([_TINY, _HUGE])
        return planted[-1].clone()

    other = "the model does more to its logits than to scale and cap them"
    try:
        logits = with_planted_logits(call, micro, None, plant).logits
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # It joins them with a tensor of its own, which is on the device or of another type.
        return other
    if len(planted) != 1:
        return "the model's head is not one linear layer"
    tiny, huge = logits.flatten()[:2].tolist()
    transform = LogitTransform(tiny / _TINY, huge if huge < tiny / _TINY * _HUGE / 2 else None)
    if not transform.scale > 0 or logits.shape != planted[0].shape:
        return other
    expected = transform.apply_(planted[0]).to(logits.dtype)
    return transform if torch.allclose(logits.cpu(), expected, rtol=8 * torch.finfo(logits.dtype).eps) else other


def _leak_of(model: nn.Module) -> str:
    return f"{type(model).__name__} lets packed documents see each other"


def _second_document_is_unmoved(call: ModelCall, inputs: ProbeInputs) -> bool:
    if not accepts_keyword(call.model, "position_ids"):
        return False
    # Both have the same tokens, so that each expert multiplies as many rows in both, and rounds them alike.
    logits = (call(inputs.batch(swapped=swapped)).logits.view(2, inputs.width, -1) for swapped in (False, True))
    before, after = (values[:, inputs.width // 2 :] for values in logits)
    # They need not be bit-equal, since a row may have another place among an expert's.
    return bool((before - after).abs().max() <= 4 * torch.finfo(torch.float32).eps * before.abs().max())


def check_split_rows(module: ModelWithLoss, inputs: ProbeInputs, world: World) -> None:
    """Refuse a model whose split rows, with the run's kernels and precision, do not give the whole rows' logits."""
    dims, loss = module.dims, module.loss_config
    if dims.sequence == 1:
        return
    refusal = f"parallel.sequence is {dims.sequence}, but"
    if loss.own_loss:
        raise UserError(
            f"{refusal} the model computes a loss of its own, which needs whole rows. Set it to 1. If your subclass "
            "adds nothing to the loss, set model.chunked_loss=true."
        )
    module.configure(replace(loss, kernels=tuple(each for each in loss.kernels if not isinstance(each, ChunkedLoss))))
    micro = MicroBatch.of(inputs.rows(swapped=False), slice(None), inputs.device, dims=dims)
    with module.context.holding(micro.whole):
        whole = loss.call(micro.whole).logits.float().view(*micro.whole.input_ids.shape, -1)
    with module.splitting_rows(), module.context.holding(micro):
        found = loss.call(micro).logits.float()
    module.configure(loss)
    expected = whole.chunk(dims.sequence, 1)[dims.sequence_rank]
    errors = torch.linalg.vector_norm(found - expected, dim=-1) / torch.linalg.vector_norm(expected, dim=-1)
    # Rounding can send a few tokens to other experts, so the typical token counts.
    if world.first_of(not errors.median() <= _MODEL_TOLERANCE):
        raise UserError(
            f"{refusal} split rows give other logits than whole ones with {attention_of(module.model)} attention. "
            "Choose another model.attention, or set it to 1."
        )
