"""Finding out by trial what a model does: how it is called, what it adds to its loss, whether it isolates documents.

Every rank makes the same calls, as ZeRO-3 needs. Callers provide evaluation mode and no gradients.
"""

import inspect
import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.config.schema import ModelConfig
from framework.config.values import Switch
from framework.data.batch import Batch
from framework.errors import UserError, first_line
from framework.model.inputs import MicroBatch
from framework.model.objective import Objective, Output, attention_of, replaced_forward
from framework.model.own_loss import find_own_loss, with_balancing
from framework.model.structure import has_experts, head_of, is_stock, shape_of
from framework.seeds import seed_everything

log = logging.getLogger(__name__)

_TARGET_NAMES = ("targets", "target", "labels", "y")


def width_for(seq_len: int) -> int:
    """Short, and within any model's context."""
    return max(2, min(16, seq_len - 1))


def trial_batch(tokens: int, width: int, device: torch.device, *, swapped: bool | None = None) -> MicroBatch:
    """Two rows. With `swapped`, each packs two documents, and if it is true the rows trade their first ones."""
    ids = np.random.default_rng(0).integers(tokens, size=(2, width + 1))
    positions = np.tile(np.arange(width), (2, 1))
    if swapped is not None:
        half = width // 2
        ids[:, :half] = (ids[0, :half] + [[swapped], [not swapped]]) % tokens
        positions[:, half:] -= half
    return MicroBatch.of(Batch(ids[:, :-1], ids[:, 1:], positions, ids.size), slice(None), device)


def find_objective(
    model: nn.Module,
    micro: MicroBatch,
    tokens: int,
    chunked: Switch,
    config: ModelConfig | None = None,
    skeleton: nn.Module | None = None,
) -> Objective:
    """Without `config` it is the cross-entropy alone. `skeleton` is the model without an engine's hooks."""
    objective = Objective(model, *_call_of(model))
    logits = objective.run(model, micro).logits
    if logits.shape[:-1] != micro.input_ids.shape or logits.shape[-1] < tokens:
        raise UserError(
            f"The model returned logits of shape {list(logits.shape)} for inputs of {list(micro.input_ids.shape)}. "
            f"Training needs a row for every position, and a column for each of the {tokens} tokens."
        )
    if config is not None:
        _check_causal(objective, micro, config)
        objective = with_balancing(objective, micro, config)
        trusted = is_stock(skeleton or model) or (chunked is True and objective.call == "transformers")
        own = find_own_loss(objective, micro, partial(_with_large_logits, []), trusted=trusted, legacy=config.legacy)
        objective = replace(objective, own_loss=own)
    obstacle = _obstacle_to_chunks(objective, micro)
    if chunked is False:
        return objective
    if obstacle := obstacle or _chunked_loss_fault(objective, micro):
        if chunked is True:
            raise UserError(f"model.chunked_loss is true, but {obstacle}. Set it to auto.")
        log.info("The loss holds the full logits, because %s", obstacle)
        return objective
    return replace(objective, chunked=True)


def _call_of(model: nn.Module) -> tuple[Any, str | None]:
    """How the model is called, and the keyword for its targets."""
    if isinstance(getattr(model, "get_base_model", lambda: model)(), PreTrainedModel):
        return "transformers", None
    others = list(inspect.signature(model.forward).parameters.values())[1:]
    positional = [p for p in others[:1] if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if any(p.name in _TARGET_NAMES or p.default is p.empty for p in positional):
        return "inputs and targets", None
    return "inputs", next((p.name for p in others if p.name in _TARGET_NAMES), None)


def _check_causal(objective: Objective, micro: MicroBatch, config: ModelConfig) -> None:
    """A model that sees its own targets trains to a loss near 0, and learns nothing."""
    half = micro.input_ids.shape[1] // 2
    traded = torch.cat([micro.input_ids[:, :half], micro.input_ids[:, half:].flip(0)], 1)
    logits = []
    for ids in (micro.input_ids, traded):
        seed_everything("probe")
        logits.append(objective.run(objective.model, replace(micro, input_ids=ids)).logits[:, :half])
    is_fp32 = logits[0].dtype == torch.float32 and not torch.is_autocast_enabled(micro.input_ids.device.type)
    is_fp32 = is_fp32 and not logits[0].is_cuda and all(p.dtype == torch.float32 for p in objective.model.parameters())
    moved = (logits[0] - logits[1]).abs().amax(-1)
    # Rounding can send a few tokens to other experts. A model that looks ahead moves the logits of most tokens.
    if (
        not (moved.median() if has_experts(objective.model) else moved.max())
        > (1e-4 if is_fp32 else 2e-2) * logits[0].abs().max()
    ):
        return
    problem = f"{type(objective.model).__name__} is not causal: its logits change with the tokens that come later"
    if objective.call != "transformers" or config.legacy:
        log.warning("%s", problem)
        return
    fix = " Set is_decoder to true in its config." if hasattr(objective.model.config, "is_decoder") else ""
    raise UserError(f"model: {problem}.{fix}")


def _with_large_logits(planted: list[Tensor], objective: Objective, micro: MicroBatch, labels: Tensor | None) -> Output:
    """A fresh model's logits are so small that a soft cap or a z-loss would not show. The head's go into `planted`."""
    head = head_of(objective.model)

    def plant(hidden: Tensor) -> Tensor:
        shape = (*hidden.shape[:-1], shape_of(head.weight)[0])  # type: ignore[union-attr, arg-type]
        planted.append((20 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(hidden))
        return planted[-1].clone()

    seed_everything("probe")  # A module may draw even in evaluation mode, and trials are compared.
    with replaced_forward(head, plant) if type(head) is nn.Linear else nullcontext():
        return objective.run(objective.model, micro, labels)


def _obstacle_to_chunks(objective: Objective, micro: MicroBatch) -> str | None:
    if objective.call != "transformers":
        return "the model is your own module"
    if objective.own_loss:
        return "the model computes a loss of its own"
    planted: list[Tensor] = []
    logits = _with_large_logits(planted, objective, micro, None).logits
    if len(planted) != 1:
        return "the model's head is not one linear layer"
    if planted[0].shape != logits.shape or not torch.equal(planted[0].float(), logits.float()):
        return "the model changes the logits after its head"
    return None


def _chunked_loss_fault(objective: Objective, micro: MicroBatch) -> str | None:
    expected = objective(objective.model, micro)
    try:
        found = replace(objective, chunked=True)(objective.model, micro)
    except (RuntimeError, IndexError) as error:
        return f"the model needs them ({first_line(error)})"
    return None if torch.isclose(found, expected, rtol=1e-3) else "the chunked loss differs from the model's own"


def isolates(objective: Objective, tokens: int, width: int, device: torch.device, wanted: Switch) -> bool:
    """Whether to keep packed documents from attending to each other."""
    if wanted is False:
        return False
    attention = attention_of(objective.model)
    if wanted == "auto" and device.type == "cuda" and "flash" not in attention and "flex" not in attention:
        log.info(
            "Documents are not isolated, since a mask would cost the fast attention kernel. "
            "Install flash-attn, or set model.attention=flex_attention or data.isolate_documents=true."
        )
        return False
    if _second_document_is_unmoved(objective, tokens, width, device):
        return True
    name = type(objective.model).__name__
    if wanted is True:
        raise UserError(
            f"data.isolate_documents is true, but {name} lets packed documents see each other. Set it to auto."
        )
    log.info("Documents are not isolated, because %s lets packed documents see each other", name)
    return False


def _second_document_is_unmoved(objective: Objective, tokens: int, width: int, device: torch.device) -> bool:
    parameters = inspect.signature(objective.model.forward).parameters.values()
    may_take_positions = any(p.name == "position_ids" or p.kind == p.VAR_KEYWORD for p in parameters)
    if objective.call != "transformers" or not may_take_positions:
        return False
    # Both have the same tokens, so that each expert multiplies as many rows in both, and rounds them alike.
    batches = [trial_batch(tokens, width, device, swapped=swapped) for swapped in (False, True)]
    before, after = (objective.run(objective.model, b).logits.view(2, width, -1)[:, width // 2 :] for b in batches)
    # Not bit-equal: a row may have another place among an expert's.
    return bool((before - after).abs().max() <= 4 * torch.finfo(torch.float32).eps * before.abs().max())
