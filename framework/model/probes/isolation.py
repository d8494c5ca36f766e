"""Whether a model can keep packed documents from attending to each other."""

import torch

from framework.model.loss.model_call import ModelCall
from framework.model.probes.inputs import ProbeInputs
from framework.model.structure import accepts_keyword


def obstacle_to_isolation(call: ModelCall, trial: ProbeInputs) -> str | None:
    """Speed is no reason, since what a run learns must not depend on its GPU."""
    if _second_document_is_unmoved(call, trial):
        return None
    return f"{type(call.model).__name__} lets packed documents see each other"


def _second_document_is_unmoved(call: ModelCall, trial: ProbeInputs) -> bool:
    if not (call.is_transformers and accepts_keyword(call.model, "position_ids")):
        return False
    # Both have the same tokens, so that each expert multiplies as many rows in both, and rounds them alike.
    logits = (call(trial.batch(swapped=swapped)).logits.view(2, trial.width, -1) for swapped in (False, True))
    before, after = (values[:, trial.width // 2 :] for values in logits)
    # They need not be bit-equal, since a row may have another place among an expert's.
    return bool((before - after).abs().max() <= 4 * torch.finfo(torch.float32).eps * before.abs().max())
