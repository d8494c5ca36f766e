"""Whether variable-length attention gives a model the logits that a mask gives it."""

import logging

import torch

from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.probes.inputs import ProbeInputs
from framework.model.probes.kernels import varlen_fault
from framework.model.structure import attention_of
from framework.system.errors import first_line

log = logging.getLogger(__name__)

VARLEN_DEVICES = {"cuda"}
_TOLERANCE = 0.05
"""The relative error allowed in the logits. Kernels round differently in half precision, and each layer adds to it."""


def can_use_varlen(module: ModelWithLoss, call: ModelCall, trial: ProbeInputs) -> bool:
    if trial.device.type not in VARLEN_DEVICES or not call.is_transformers or attention_of(call.model) != "sdpa":
        return False
    micro = trial.batch(swapped=False)
    module.configure(LossConfig(call, varlen=True))
    expected = call(micro).logits
    if fault := varlen_fault(trial.dtype, trial.device):  # It needs half precision, and an Ampere GPU or a later one.
        log.info("Packed documents cannot use variable-length attention, which %s", fault)
        return False
    try:
        with module.context.holding(micro):
            found = call(micro).logits
    except (RuntimeError, TypeError, AttributeError, IndexError, ValueError) as error:
        # The model treats its mask as a tensor.
        log.info("This model cannot use variable-length attention (%s)", first_line(error))
        return False
    if not torch.dist(found.float(), expected.float()) <= _TOLERANCE * expected.float().norm():
        log.warning("Packed documents cannot use variable-length attention, which gives this model other logits")
        return False
    return True
