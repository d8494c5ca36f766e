"""A model probed as a job probes it."""

import torch

from framework.config.loading import parse_config
from framework.model.facts import ProbeInputs
from framework.model.probes import install_kernels, probe_for_training
from framework.model.structure import is_stock
from framework.plan import Plan


def configured(module, tokens, seq_len, plan=None, **model_keys):
    """Give `module` its loss and its kernels, and return its facts."""
    config, inputs = parse_config({"model": model_keys}), ProbeInputs(tokens, seq_len, torch.device("cpu"))
    with torch.no_grad():
        loss, facts = probe_for_training(module, inputs, config, trusted=is_stock(module.model))
        install_kernels(module, loss, facts, inputs, config.model, plan or Plan())
    return facts
