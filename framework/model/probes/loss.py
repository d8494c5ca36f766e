"""Choosing how a model's loss is computed: its own loss, ours from full logits, or ours in chunks."""

import logging
from dataclasses import replace

import torch
from torch import nn

from framework.config.schema import ModelConfig
from framework.config.values import Switch
from framework.errors import UserError, first_line
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.loss.user_loss import UserLoss
from framework.model.probes.attention import can_use_varlen
from framework.model.probes.inputs import ProbeInputs, with_large_logits
from framework.model.probes.own_loss import find_own_loss, with_balancing
from framework.model.structure import has_experts, is_stock
from framework.seeds import seed_everything

log = logging.getLogger(__name__)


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
    loss = replace(loss, own_loss=own_loss, user_loss=user_loss)
    loss = replace(loss, chunked=_choose_chunking(module, loss, micro, config.chunked_loss), seq_len=trial.seq_len)
    return replace(loss, varlen=config.attention == "auto" and can_use_varlen(module, call, trial))


def find_cross_entropy(module: ModelWithLoss, trial: ProbeInputs, config: ModelConfig) -> LossConfig:
    """For a model that is only evaluated."""
    loss, micro = LossConfig(ModelCall.of(module.model)), trial.batch()
    _check_logits(loss.call, micro, trial.tokens)
    loss = replace(loss, chunked=loss.call.is_transformers and _choose_chunking(module, loss, micro, "auto"))
    return replace(loss, varlen=config.attention == "auto" and can_use_varlen(module, loss.call, trial))


def _check_logits(call: ModelCall, micro: MicroBatch, tokens: int) -> None:
    logits = call(micro).logits
    if logits.shape[:-1] != micro.input_ids.shape or logits.shape[-1] < tokens:
        raise UserError(
            f"The model returned logits of shape {list(logits.shape)} for inputs of {list(micro.input_ids.shape)}. "
            f"Training needs a row for every position, and a column for each of the {tokens} tokens."
        )


def _check_causal(call: ModelCall, micro: MicroBatch, config: ModelConfig) -> None:
    """A model that sees its own targets trains to a loss near 0, and learns nothing."""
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
    if not call.is_transformers or config.legacy:
        log.warning("%s", problem)
        return
    fix = " Set is_decoder to true in its config." if hasattr(model.config, "is_decoder") else ""
    raise UserError(f"model: {problem}.{fix}")


def _choose_chunking(module: ModelWithLoss, loss: LossConfig, micro: MicroBatch, wanted: Switch) -> bool:
    if wanted is False:
        return False
    if not (obstacle := _obstacle_to_chunks(loss, micro) or _chunked_loss_fault(module, loss, micro)):
        return True
    if wanted is True:
        raise UserError(f"model.chunked_loss is true, but {obstacle}. Set it to auto.")
    log.info("The loss holds the full logits, because %s", obstacle)
    return False


def _obstacle_to_chunks(loss: LossConfig, micro: MicroBatch) -> str | None:
    if loss.user_loss:
        return "train.loss reads them"
    if not loss.call.is_transformers:
        return "the model is your own module"
    if loss.own_loss:
        return "the model computes a loss of its own"
    output, planted = with_large_logits(loss.call, micro, None)
    if len(planted) != 1:
        return "the model's head is not one linear layer"
    if planted[0].shape != output.logits.shape or not torch.equal(planted[0].float(), output.logits.float()):
        return "the model changes the logits after its head"
    return None


def _chunked_loss_fault(module: ModelWithLoss, loss: LossConfig, micro: MicroBatch) -> str | None:
    """Compute the loss both ways, and compare."""
    module.configure(loss)
    expected = module(micro).total
    module.configure(replace(loss, chunked=True))
    try:
        found = module(micro).total
    except (RuntimeError, IndexError) as error:
        return f"the model needs them ({first_line(error)})"
    return None if torch.isclose(found, expected, rtol=1e-3) else "the chunked loss differs from the model's own"
