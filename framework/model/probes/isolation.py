"""Whether a model can keep packed documents from attending to each other, and at full speed."""

import torch

from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import LossConfig
from framework.model.probes.inputs import ProbeInputs
from framework.model.structure import accepts_keyword, attention_of


def obstacle_to_isolation(loss: LossConfig, trial: ProbeInputs, required: bool) -> str | None:
    """Why not to isolate documents. Speed is a reason only if isolation is not `required`."""
    call, attention = loss.call, attention_of(loss.call.model)
    if not required and trial.device.type == "cuda" and attention == "sdpa" and not loss.varlen:
        return (
            "a mask would cost the fast attention kernel. "
            "Set model.attention=flex_attention or data.isolate_documents=true."
        )
    if not _second_document_is_unmoved(call, trial):
        return f"{type(call.model).__name__} lets packed documents see each other"
    return None


def _second_document_is_unmoved(call: ModelCall, trial: ProbeInputs) -> bool:
    if not (call.is_transformers and accepts_keyword(call.model, "position_ids")):
        return False
    # Both have the same tokens, so that each expert multiplies as many rows in both, and rounds them alike.
    logits = (call(trial.batch(swapped=swapped)).logits.view(2, trial.width, -1) for swapped in (False, True))
    before, after = (values[:, trial.width // 2 :] for values in logits)
    # They need not be bit-equal, since a row may have another place among an expert's.
    return bool((before - after).abs().max() <= 4 * torch.finfo(torch.float32).eps * before.abs().max())
