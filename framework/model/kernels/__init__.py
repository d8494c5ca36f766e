"""The kernels that a job may install in its model. `model/probes.py` checks each against the plain computation."""

from framework.config.schema import ModelConfig
from framework.model.facts import ModelFacts
from framework.model.kernels.attention import VarlenAttention
from framework.model.kernels.base import Kernel
from framework.model.kernels.cross_entropy import ChunkedLoss, CompiledLoss
from framework.model.kernels.gradients import DirectGradients
from framework.model.kernels.packages import FlashAttention3, FlashAttention4, SonicExperts
from framework.model.kernels.scans import CausalConvolution, LinearAttention, MambaScans
from framework.model.kernels.update import FusedUpdate
from framework.plan import Plan

KERNELS: tuple[type[Kernel], ...] = (
    ChunkedLoss,
    CompiledLoss,
    VarlenAttention,
    CausalConvolution,
    MambaScans,
    LinearAttention,
    FlashAttention3,
    FlashAttention4,
    SonicExperts,
    DirectGradients,
    FusedUpdate,
)


def kernels_for(facts: ModelFacts, config: ModelConfig, plan: Plan) -> list[Kernel]:
    return [kernel for kind in KERNELS if (kernel := kind(facts)).applies(config, plan)]
