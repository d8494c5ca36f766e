"""The weights of a transformers model that text never reaches. If they trained, they would do nothing but decay."""

import logging
import re

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import PreTrainedModel

from framework.model.structure import meta_copy
from framework.system.errors import first_line

log = logging.getLogger(__name__)

# Towers and their projectors, attention to an encoder, a classifier's pooler, and the indexer of sparse attention.
_SUSPECT = re.compile(
    r"vision|visual|image|img|video|audio|speech|tower|modal|projector|adapt[oe]r|vqmodel"
    r"|encoder_attn|cross_?att|pooler|indexer|mtp"
)
_TOKENS = 8


def unused_parameters(meta_model: PreTrainedModel) -> list[str]:
    """Freezing a weight that is used would be far worse, so both its name and a trace must say that it is not."""
    suspects = [name for name, _ in meta_model.named_parameters() if _SUSPECT.search(name)]
    if not suspects:
        return []
    model = meta_copy(meta_model).to("meta", torch.bfloat16)  # Experts' grouped matmul is traced in bf16 only.
    model.requires_grad_(True)  # So does `from_pretrained`, whatever the model's class has frozen.
    for training in (True, False):  # LayerDrop branches on a random value, which a trace does not have.
        try:
            reached = _reached(model.train(training))
            return [name for name in suspects if id(model.get_parameter(name)) not in reached]
        except Exception as error:  # noqa: BLE001 - Tracing is not what the model was written for.
            cause = first_line(error)
    log.warning("Cannot tell whether text reaches %s and its like. If not, they only decay. (%s)", suspects[0], cause)
    return []


def _reached(model: torch.nn.Module) -> set[int]:
    """The ids of the parameters in the autograd graph of the loss."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        ids = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
        output = model(input_ids=ids, labels=ids, use_cache=False)
    nodes, seen = [output.loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
