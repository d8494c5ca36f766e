"""Choosing and applying what makes a built model faster: fp8, compilation and CUDA graphs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from framework.data.store import usage
from framework.engine import Engine
from framework.errors import UserError
from framework.model.compile import can_compile, compiled_forwards, parts_to_compile, wants_compilation
from framework.model.fp8 import fp8_matmuls
from framework.model.loss.model_with_loss import LossConfig
from framework.model.probes.kernels import compiled_loss_works
from framework.model.structure import is_stock
from framework.optim.muon import Muon
from framework.storage.files import compilation_caches
from framework.training.data_plan import DataPlan
from framework.training.spec import RunSpec

log = logging.getLogger(__name__)

_HOST_BOUND_FLOPS = 2e12
"""A block with less work in a micro-batch takes longer to launch than to run."""


@dataclass(frozen=True)
class Speedups:
    compiled: str | None
    """What is compiled, for the log."""
    compiled_loss: bool
    graphs: bool


@contextmanager
def speed_up(engine: Engine, spec: RunSpec, data: DataPlan, loss: LossConfig) -> Iterator[Speedups]:
    """After this, the model is as it was."""
    config, world, point = spec.config.model, engine.world, spec.resume_point
    on_gpu = world.device.type == "cuda"
    flops = spec.cost.flops_per_token * data.schedule.timeline.planned(data.total_steps).tokens / world.size
    saved = point.state.compiled if point.is_own else None
    compiled = wants_compilation(config, saved, world.device.type, flops=flops, padded=data.padded) and can_compile(
        world
    )
    graphs = _choose_graphs(spec, data, loss, on_gpu)
    # Without graphs, one compiled decoder spares the host most launches. Ranks need blocks, to overlap their traffic.
    is_alone = world.size == 1 and not spec.engine.sharding.is_partitioned
    whole = on_gpu and is_alone and not graphs and is_stock(spec.builder.meta_model)
    with ExitStack() as stack:
        if config.fp8:
            stack.enter_context(fp8_matmuls(engine.model, world.device))
        if compiled:
            parts = parts_to_compile(engine.model, whole=whole, norms=on_gpu)
            cache = compilation_caches() / f"node-{world.node}"
            if world.is_first_on_host:
                stack.enter_context(usage.reading(cache.parent, [cache]))
            stack.enter_context(compiled_forwards(parts, cache))
        if compiled and on_gpu and isinstance(engine.optimizer, Muon):
            engine.optimizer.compile()
        if graphs:
            engine.use_graphs(required=config.cuda_graphs is True)
        head = spec.cost.vocabulary, spec.config.train.z_loss, spec.engine.dtype, world.device
        compiled_loss = compiled and on_gpu and loss.chunked and compiled_loss_works(*head)
        yield Speedups(("decoder" if whole else "blocks") if compiled else None, compiled_loss, graphs)


def _choose_graphs(spec: RunSpec, data: DataPlan, loss: LossConfig, on_gpu: bool) -> bool:
    wanted, cost, engine = spec.config.model.cuda_graphs, spec.cost, spec.engine
    if wanted is True:
        if loss.own_loss:
            raise UserError("model.cuda_graphs is true, but the model computes a loss of its own. Set it to auto.")
        if not on_gpu:
            log.info("There is no GPU to record CUDA graphs on, so each replay calls the model again")
        return True
    # Ranks reduce their gradients only after a replay, and so lose more than they gain unless the blocks are small.
    block_flops = cost.flops_per_token * engine.micro_batch * cost.seq_len / max(1, len(cost.blocks))
    pays = engine.dims.ranks == 1 or block_flops < _HOST_BOUND_FLOPS
    communicates = engine.sharding.is_partitioned or engine.dims.sequence > 1
    runs_own_code = loss.own_loss or loss.user_loss or not is_stock(spec.builder.meta_model)
    is_possible = on_gpu and not (communicates or data.padded or runs_own_code)
    return wanted == "auto" and is_possible and pays
