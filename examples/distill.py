"""Distillation from a frozen teacher that has the student's tokenizer. distill.yaml names this loss."""

from functools import cache

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM


@cache
def load_teacher(name, device, dtype):
    """Every rank has the whole teacher. It is no part of the model, and so is neither partitioned nor saved."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()


def loss(outputs, batch, teacher, alpha=0.5, temperature=2.0):
    model = load_teacher(teacher, outputs.logits.device, outputs.logits.dtype)
    with torch.no_grad():  # With the positions and without a cache, it too keeps packed documents apart.
        taught = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
    is_target = batch["labels"] != -100
    logits, taught = outputs.logits[is_target].float(), taught[is_target].float()
    softened = [(each / temperature).log_softmax(-1) for each in (logits, taught)]
    return {
        "cross_entropy": (1 - alpha) * F.cross_entropy(logits, batch["labels"][is_target], reduction="sum"),
        "teacher": alpha * temperature**2 * F.kl_div(*softened, log_target=True, reduction="sum"),
    }
