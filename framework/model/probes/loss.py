"""Choosing how a model's loss is computed: its own loss, ours from full logits, or ours in chunks."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import ModelConfig
from framework.config.values import Switch
from framework.model.building.architecture import no_padding_error
from framework.model.loss.cross_entropy import LogitTransform
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.loss.user_loss import UserLoss
from framework.model.mamba import speed_up_scans
from framework.model.miniature import VOCABULARY, try_in_miniature
from framework.model.probes.attention import can_use_varlen
from framework.model.probes.inputs import ProbeInputs, large_logits, with_planted_logits
from framework.model.probes.own_loss import find_own_loss, with_balancing
from framework.model.structure import has_experts, is_stock
from framework.system.errors import UserError, first_line
from framework.system.seeds import seed_everything

log = logging.getLogger(__name__)

_TINY, _HUGE = 2.0**-20, 2.0**60


def find_training_loss(
    module: ModelWithLoss,
    trial: ProbeInputs,
    config: ModelConfig,
    meta_model: nn.Module,
    user_loss: UserLoss | None = None,
) -> LossConfig:
    """`meta_model` is the model without an engine's hooks, which would make it look like a user's own."""
    call, micro = ModelCall.of(module.model), trial.batch()
    _check_logits(call, micro, trial.tokens)
    _check_causal(call, micro, config)
    loss = with_balancing(call, micro, config)
    trusted = is_stock(meta_model) or (config.chunked_loss is True and call.is_transformers)
    own_loss = None if user_loss else find_own_loss(loss, micro, trusted=trusted, legacy=config.legacy)
    loss = replace(loss, own_loss=own_loss, user_loss=user_loss, seq_len=trial.seq_len)
    loss = _with_chunking(module, loss, micro, config.chunked_loss)
    return replace(loss, varlen=config.attention == "auto" and can_use_varlen(module, call, trial))


def chunks_in_miniature(meta_model: nn.Module, config: ModelConfig) -> bool:
    """Whether a small copy of the model takes the chunked loss. A family that cannot shrink is taken not to."""
    trial = ProbeInputs(VOCABULARY, 17, torch.device("cpu"))

    def chunks(model: nn.Module) -> bool:
        speed_up_scans(model)
        with torch.no_grad(), closing(ModelWithLoss(model)) as module:
            return find_training_loss(module, trial, config, meta_model).chunked

    return try_in_miniature(chunks, meta_model, config.lora, seq_len=trial.seq_len) is True


def find_cross_entropy(module: ModelWithLoss, trial: ProbeInputs, config: ModelConfig) -> LossConfig:
    """For a model that is only evaluated."""
    loss, micro = LossConfig(ModelCall.of(module.model)), trial.batch()
    _check_logits(loss.call, micro, trial.tokens)
    loss = _with_chunking(module, loss, micro, "auto" if loss.call.is_transformers else False)
    return replace(loss, varlen=config.attention == "auto" and can_use_varlen(module, loss.call, trial))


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


def _check_causal(call: ModelCall, micro: MicroBatch, config: ModelConfig) -> None:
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
    if config.legacy:
        log.warning("%s", problem)
        return
    if not call.is_transformers:
        raise UserError(f"model: {problem}. Mask them, or if that is on purpose, give the module `is_causal = False`.")
    fix = " Set is_decoder to true in its config." if hasattr(model.config, "is_decoder") else ""
    raise UserError(f"model: {problem}.{fix}")


def _with_chunking(module: ModelWithLoss, loss: LossConfig, micro: MicroBatch, wanted: Switch) -> LossConfig:
    if wanted is False:
        return loss
    found: LogitTransform | str | None = _obstacle_to_chunks(loss) or _logit_transform(loss.call, micro)
    if isinstance(found, LogitTransform):
        chunked = replace(loss, chunked=True, transform=found)
        if not (found := _chunked_loss_fault(module, loss, chunked, micro)):
            return chunked
    if wanted is True:
        raise UserError(f"model.chunked_loss is true, but {found}. Set it to auto.")
    log.info("The loss holds the full logits, because %s", found)
    return loss


def _obstacle_to_chunks(loss: LossConfig) -> str | None:
    if loss.user_loss:
        return "train.loss reads them"
    if not loss.call.is_transformers:
        return "the model is your own module"
    return "the model computes a loss of its own" if loss.own_loss else None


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


def _chunked_loss_fault(module: ModelWithLoss, plain: LossConfig, chunked: LossConfig, micro: MicroBatch) -> str | None:
    """Compute the loss both ways, and compare."""
    module.configure(plain)
    expected = module(micro).total
    module.configure(chunked)
    try:
        found = module(micro).total
    except (RuntimeError, IndexError) as error:
        return f"the model needs them ({first_line(error)})"
    return None if torch.isclose(found, expected, rtol=1e-3) else "the chunked loss differs from the model's own"
