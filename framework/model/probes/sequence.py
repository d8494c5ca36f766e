"""Whether split rows give the model itself, with the run's attention kernel and precision, the whole rows' logits."""

from dataclasses import replace

import torch

from framework.distributed.world import World
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.probes.inputs import ProbeInputs
from framework.model.structure import attention_of
from framework.system.errors import UserError

_TOLERANCE = 0.05
"""The relative error allowed in a typical token's logits. Rounding can send a few tokens to other experts."""


def check_split_rows(module: ModelWithLoss, loss: LossConfig, trial: ProbeInputs, world: World) -> None:
    dims = module.dims
    if dims.sequence == 1:
        return
    refusal = f"parallel.sequence is {dims.sequence}, but"
    if loss.own_loss:
        raise UserError(
            f"{refusal} the model computes a loss of its own, which needs whole rows. Set it to 1. If your subclass "
            "adds nothing to the loss, set model.chunked_loss=true."
        )
    module.configure(replace(loss, chunked=False))
    micro = MicroBatch.of(trial.rows(swapped=False), slice(None), trial.device, dims=dims)
    with module.context.holding(micro.whole):
        whole = loss.call(micro.whole).logits.float().view(*micro.whole.input_ids.shape, -1)
    with module.splitting_rows(), module.context.holding(micro):
        found = loss.call(micro).logits.float()
    expected = whole.chunk(dims.sequence, 1)[dims.sequence_rank]
    errors = torch.linalg.vector_norm(found - expected, dim=-1) / torch.linalg.vector_norm(expected, dim=-1)
    if world.first_of(not errors.median() <= _TOLERANCE):
        raise UserError(
            f"{refusal} split rows give other logits than whole ones with {attention_of(module.model)} attention. "
            "Choose another model.attention, or set it to 1."
        )
