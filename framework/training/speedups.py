"""Choosing and applying what makes a built model faster: fp8, compilation and CUDA graphs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from framework.callbacks.base import Callback, Run
from framework.data.store import usage
from framework.distributed.world import World
from framework.engine import Engine
from framework.model.compile import Compilation, compiled_forwards, missing_compiler, parts_to_compile
from framework.model.fp8 import fp8_matmuls
from framework.model.loss.model_with_loss import LossConfig
from framework.model.probes.kernels import compiled_loss_works
from framework.model.structure import is_stock
from framework.optim.muon import Muon
from framework.system.errors import UserError
from framework.system.files import compilation_caches
from framework.system.logs import counted
from framework.training.data_plan import DataPlan
from framework.training.spec import RunSpec

log = logging.getLogger(__name__)

FUSING_DEVICES = {"cuda"}
"""Where the norms outside the blocks, the loss and Muon are compiled too."""
_HOST_BOUND_FLOPS = 2e12
"""A block with less work in a micro-batch takes longer to launch than to run."""


@dataclass(frozen=True)
class Speedups:
    compilation: Compilation | None
    not_compiled: str | None
    """The reason, if there is no compilation."""
    compiled_loss: bool
    graphs: bool


def why_not_compiled(spec: RunSpec, data: DataPlan, world: World) -> str | None:
    """This is a collective call."""
    tokens = data.schedule.timeline.planned(data.total_steps).tokens
    if reason := spec.reason_not_to_compile(tokens, padded=data.padded):
        return reason
    if lacking := world.first_of(missing_compiler(world.device.type)):
        log.warning("The model is not compiled, and trains more slowly, because this machine lacks %s", lacking)
    return lacking and "there is no compiler"


@contextmanager
def speed_up(
    engine: Engine, spec: RunSpec, data: DataPlan, loss: LossConfig, not_compiled: str | None
) -> Iterator[Speedups]:
    """After this, the model is as it was."""
    config, world, compilation = spec.config.model, engine.world, None
    on_gpu, fuses = world.device.type == "cuda", world.device.type in FUSING_DEVICES and not not_compiled
    graphs = _choose_graphs(spec, data, loss, on_gpu)
    # Without graphs, one compiled decoder spares the host most launches. Ranks need blocks, to overlap their traffic.
    is_alone = world.size == 1 and not spec.engine.sharding.is_partitioned
    whole = fuses and is_alone and not graphs and is_stock(spec.builder.meta_model)
    with ExitStack() as stack:
        if config.fp8:
            stack.enter_context(fp8_matmuls(engine.model, world.device))
        if not not_compiled:
            parts = parts_to_compile(engine.model, whole=whole, norms=fuses)
            cache = compilation_caches() / f"node-{world.node}"
            if world.is_first_on_host:
                stack.enter_context(usage.reading(cache.parent, [cache]))
            compilation = stack.enter_context(compiled_forwards(parts, cache, one_width=spec.train_items is None))
        if fuses and isinstance(engine.optimizer, Muon):
            engine.optimizer.compile()
        if graphs:
            engine.use_graphs(required=config.cuda_graphs is True)
        head = spec.cost.vocabulary, spec.config.train.z_loss, spec.engine.dtype, world.device, loss.transform
        yield Speedups(compilation, not_compiled, fuses and loss.chunked and compiled_loss_works(*head), graphs)


class CompilationReport(Callback):
    """Says how many blocks are compiled, which only a step can show."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._is_due = compilation, True

    def on_step(self, run: Run) -> None:
        if not (self._is_due and self._compilation.graphs):
            return
        self._is_due, (compiled, blocks) = False, self._compilation.count(run.model)
        count, graphs = f"{compiled} of {counted(blocks, 'block')}", sum(self._compilation.graphs.values())
        if compiled == blocks:
            log.info("%s are compiled. A pass through the compiled blocks runs %s.", count, counted(graphs, "graph"))
        else:
            log.warning("%s are compiled. The others are slower, because %s.", count, self._compilation.obstacle)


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
