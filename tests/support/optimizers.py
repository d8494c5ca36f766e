"""Optimizers that step without an engine."""

import torch

from framework.distributed.parallel_dims import ParallelDims
from framework.distributed.regions import Region
from framework.optim.muon import Muon
from framework.optim.state import FlatSlice


def standalone_muon(groups, config):
    """Muon on the parameters themselves, in one process on CPU."""
    optimizer = Muon(groups, config, ParallelDims(), torch.device("cpu"), torch.float32, {})
    matrices = [weight for group in groups if group["orthogonalize"] for weight in group["params"]]
    slices = (FlatSlice(weight.shape, weight, 0, Region.flat(0, weight.numel())) for weight in matrices)
    optimizer.use_slices({str(index): part for index, part in enumerate(slices)}, partitioned=False)
    return optimizer
