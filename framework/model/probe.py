"""Finding out by trial what a model does: how it is called, what it adds to its loss, whether it isolates documents.

Every rank makes the same calls, as ZeRO-3 needs. Callers provide evaluation mode and no gradients.
"""

import inspect
import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.config.values import Switch
from framework.data.batch import Batch
from framework.errors import UserError, first_line
from framework.model.inputs import MicroBatch
from framework.model.objective import Objective, Output, attention_of, replaced_forward
from framework.model.structure import head_of, shape_of

log = logging.getLogger(__name__)


def width_for(seq_len: int) -> int:
    """Short, and within any model's context."""
    return max(2, min(16, seq_len - 1))


def trial_batch(tokens: int, width: int, device: torch.device, *, first_document: int | None = None) -> MicroBatch:
    """Two rows. With `first_document`, each packs two documents, and that number decides the tokens of the first."""
    ids = np.random.default_rng(0).integers(tokens, size=(2, width + 1))
    positions = np.tile(np.arange(width), (2, 1))
    if first_document is not None:
        half = width // 2
        ids[:, :half] = (ids[:, :half] + first_document) % tokens
        positions[:, half:] -= half
    return MicroBatch.of(Batch(ids[:, :-1], ids[:, 1:], positions, ids.size), slice(None), device)


def find_objective(model: nn.Module, micro: MicroBatch, tokens: int, chunked: Switch) -> Objective:
    objective = Objective(model, _call_of(model))
    logits = objective.run(model, micro).logits
    if logits.shape[:-1] != micro.input_ids.shape or logits.shape[-1] < tokens:
        raise UserError(
            f"The model returned logits of shape {list(logits.shape)} for inputs of {list(micro.input_ids.shape)}. "
            f"Training needs a row for every position, and a column for each of the {tokens} tokens."
        )
    objective, obstacle = _study_head(objective, micro)
    if chunked is False:
        return objective
    if obstacle := obstacle or _chunked_loss_fault(objective, micro):
        if chunked is True:
            raise UserError(f"model.chunked_loss is true, but {obstacle}. Set it to auto.")
        log.info("The loss holds the full logits, because %s", obstacle)
        return objective
    return replace(objective, chunked=True)


def _call_of(model: nn.Module) -> Any:
    if isinstance(getattr(model, "get_base_model", lambda: model)(), PreTrainedModel):
        return "transformers"
    second = list(inspect.signature(model.forward).parameters.values())[1:2]
    takes_targets = any(
        p.name in ("targets", "target", "labels", "y") or (p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
        for p in second
    )
    return "inputs and targets" if takes_targets else "inputs"


def _study_head(objective: Objective, micro: MicroBatch) -> tuple[Objective, str | None]:
    """The terms that the model adds to its loss, and what stands in the way of the chunked loss.

    The head is made to give large logits. A fresh model's are so small that a soft cap or a z-loss would not show.
    """
    model, head = objective.model, head_of(objective.model)
    planted: list[Tensor] = []

    def plant(hidden: Tensor) -> Tensor:
        shape = (*hidden.shape[:-1], shape_of(head.weight)[0])  # type: ignore[union-attr, arg-type]
        planted.append((20 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(hidden))
        return planted[-1].clone()

    def trial(micro: MicroBatch) -> Output:
        with replaced_forward(head, plant) if type(head) is nn.Linear else nullcontext():
            return objective.run(model, micro, with_loss=True)

    output = trial(micro)
    if output.loss is not None:
        # A few models take labels that are shifted already, and some compute their loss in half precision.
        unshifted = F.cross_entropy(output.logits.flatten(0, 1).float(), micro.input_ids.flatten())
        added = [(output.loss - plain).item() for plain in (objective.plain_loss(output.logits, micro), unshifted)]
        tolerance = 4 * torch.finfo(output.loss.dtype).eps * abs(output.loss.item())
        config = getattr(model, "config", None)
        weight = getattr(model, "router_aux_loss_coef", None) or getattr(config, "router_aux_loss_coef", 0.0)
        if output.router_loss is not None and abs(added[0] - weight * float(output.router_loss)) <= tolerance:
            objective = replace(objective, router_weight=weight)
        elif min(map(abs, added)) > tolerance:
            if objective.call == "inputs and targets":  # A term that is added does not change with the targets.
                other = trial(changed := replace(micro, labels=micro.labels.flip(1)))
                if not abs(other.loss - objective.plain_loss(other.logits, changed) - added[0]) <= 2 * tolerance:  # type: ignore[operator]
                    log.warning(
                        "Your module's own loss is not used: it is not the mean cross-entropy of shifted targets"
                    )
                    return objective, "the model is your own module"
            return replace(objective, own_terms=True), "the model adds terms of its own to the loss"

    if objective.call != "transformers":
        return objective, "the model is your own module"
    if len(planted) != 1:
        return objective, "the model's head is not one linear layer"
    if planted[0].shape != output.logits.shape or not torch.equal(planted[0].float(), output.logits.float()):
        return objective, "the model changes the logits after its head"
    return objective, None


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
    parameters = inspect.signature(objective.model.forward).parameters
    if objective.call != "transformers" or not parameters.keys() & {"position_ids", "kwargs"}:
        return False
    batches = [trial_batch(tokens, width, device, first_document=shift) for shift in (0, 1)]
    before, after = (objective.run(objective.model, b).logits.view(2, width, -1)[:, width // 2 :] for b in batches)
    # Not bit-equal: an expert's product has other rows when the first document is routed elsewhere.
    return bool((before - after).abs().max() <= 4 * torch.finfo(torch.float32).eps * before.abs().max())
