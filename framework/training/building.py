"""Carrying out a plan: the model in its engine, with its loss, its kernels and its compilation."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch

from framework.callbacks.base import Callback, Run
from framework.data import usage
from framework.data.loader import BatchLoader
from framework.engine import Engine
from framework.engine.split_check import check_split
from framework.model.compile import Compilation, compiled_forwards, parts_to_compile
from framework.model.facts import ProbeInputs
from framework.model.fp8 import fp8_matmuls
from framework.model.kernels.attention import VarlenAttention
from framework.model.kernels.packages import FlashAttention3, SonicExperts
from framework.model.kernels.scans import describe_scans
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss, UserLoss
from framework.model.mtp import StoredMtp
from framework.model.parallel.experts import fuse_experts
from framework.model.parallel.overlap import overlap_options
from framework.model.probes import check_split_rows, install_kernels, probe_for_training
from framework.model.projections import fused_projections
from framework.model.recompute import checkpoint_activations, recompute_share
from framework.model.structure import attention_of, is_stock
from framework.optim.build import build_optimizer
from framework.optim.muon import Muon
from framework.optim.user_optimizer import OptimizerFactory
from framework.plan import Plan
from framework.system.errors import UserError, first_line
from framework.system.files import compilation_caches
from framework.system.logs import counted
from framework.training.milestones import log_unreached_milestones
from framework.training.planner import Planner

log = logging.getLogger(__name__)


def build_model(engine: Engine, planner: Planner, factory: OptimizerFactory | None, *, will_load: bool) -> None:
    """Build the model and its optimizer in `engine`. If a checkpoint `will_load`, the weights are placeholders."""
    config, builder, world, chosen = planner.config, planner.builder, engine.world, engine.config
    check_split(builder.meta_model, config.model.lora, chosen.layout, world)
    attention = builder.choose_attention(world.device.type, chosen.dtype)
    model = builder.build(engine.placement, attention, will_be_overwritten=will_load)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("No parameter of the model requires a gradient, so there is nothing to train")

    def optimizer() -> torch.optim.Optimizer:
        groups = builder.parameter_groups(model)
        fused = fused_projections(builder.meta_model) if config.optimizer.name == "muon" else {}
        return build_optimizer(
            groups, config.optimizer, world, chosen.dims, chosen.dtype, chosen.sharding, factory, fused
        )

    module = engine.resources.enter_context(closing(ModelWithLoss(model, chosen.dims, world.device.type).train()))
    engine.prepare(module, optimizer)
    if planner.inputs.model is not None and not chosen.sharding.is_partitioned:
        engine.resources.callback(engine.hand_back)


def probe_and_install_kernels(
    engine: Engine, planner: Planner, plan: Plan, user_loss: UserLoss | None, sources: int
) -> Plan:
    """Probe the built model for the terms of its loss. The plan comes back with the kernels that passed their check."""
    config, module, world = planner.config, engine.module, engine.world
    inputs = ProbeInputs(planner.builder.tokens, planner.cost.seq_len, world.device, engine.config.dtype)
    module.configure(module.loss_config)  # No package's kernel runs before it has been checked.
    if needs_fp32 := _falls_back_to_fp32_weights(engine, inputs):
        planner.facts = replace(planner.facts, needs_fp32_weights=True)
    with engine.inference():
        trusted = is_stock(planner.builder.meta_model)
        loss, facts = probe_for_training(module, inputs, config, trusted=trusted, world=world)
        if plan.isolated and facts.leak and not planner.point.plan.isolated:
            raise UserError(f"{facts.leak}, which no small copy of it has shown. Set data.isolate_documents=false.")
        if plan.cuda_graphs and loss.own_loss:
            raise UserError("model.cuda_graphs cannot record a model that computes a loss of its own. Set it to false.")
        loss = replace(loss, user_loss=user_loss, sources=sources if sources > 1 else 0)
        install_kernels(module, loss, facts, inputs, config.model, plan)
        check_split_rows(module, inputs, world)
    expected, plan = plan.kernels, replace(plan, kernels=tuple(kernel.name for kernel in module.loss_config.kernels))
    if needs_fp32 or not set(expected) <= set(plan.kernels):  # The planned micro-batches may no longer fit.
        plan = planner.with_stages(plan)
        engine.reconfigure(planner.engine_for(plan))
    return plan


def _falls_back_to_fp32_weights(engine: Engine, inputs: ProbeInputs) -> bool:
    """Some code runs only on fp32 weights, such as a norm whose input a buffer has raised to fp32."""
    if engine.config.working_dtype != torch.bfloat16:
        return False
    try:
        with engine.inference():
            ModelCall.of(engine.model)(inputs.batch())
    except RuntimeError as error:
        if not engine.use_fp32_weights():
            raise
        log.warning(
            "The model computes with fp32 weights under autocast, since it fails in bf16: %s", first_line(error)
        )
        return True
    return False


def zero_weights(engine: Engine, names: list[str]) -> None:
    """Apply `model.zero_init`. Call this after the probes, which a model with zeroed projections would pass."""
    weights = engine.weights()
    for name in names:
        weights[name].zero_()
    engine.after_loading(0)


@contextmanager
def speed_up(engine: Engine, planner: Planner, plan: Plan, *, has_callbacks: bool) -> Iterator[Compilation | None]:
    """Within this, the model has the plan's recomputation, fp8, compilation and CUDA graphs."""
    config, world, compilation = planner.config.model, engine.world, None
    # Without graphs, one compiled decoder spares the host most launches. Ranks need blocks, to overlap their traffic.
    is_alone = world.size == 1 and not engine.config.sharding.is_partitioned
    whole = plan.fuses and is_alone and not plan.cuda_graphs and is_stock(planner.builder.meta_model)
    if any(stage.saving.recomputed for stage in plan.stages[planner.first_stage :]):
        checkpoint_activations(engine.model, selective=config.gradient_checkpointing == "selective")
        recompute_share(engine.model, engine.config.saving.recomputed)
    is_own = planner.inputs.model is not None or planner.config.train.loss or not is_stock(planner.builder.meta_model)
    engine.use_kernels(plan.kernels, has_own_code=has_callbacks or bool(is_own))
    with ExitStack() as stack:
        if config.fp8:
            stack.enter_context(fp8_matmuls(engine.model, world.device))
        if plan.compiled:
            parts = parts_to_compile(engine.model, whole=whole, norms=plan.fuses)
            cache = compilation_caches() / f"node-{world.node}"
            if world.is_first_on_host:
                stack.enter_context(usage.reading(cache.parent, [cache]))
            options, one_width = overlap_options(engine.config.layout, world), planner.items is None
            compilation = stack.enter_context(
                compiled_forwards(parts, cache, options, one_width=one_width, is_lean=lambda: engine.config.saving.lean)
            )
        if plan.fuses:
            fuse_experts(engine.model)
        if plan.fuses and isinstance(engine.optimizer, Muon):
            engine.optimizer.compile()
        if plan.cuda_graphs:
            engine.use_graphs(required=config.cuda_graphs is True)
        yield compilation


class CompilationReport(Callback):
    """Says how many blocks are compiled, which only a step can show."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self._is_due = compilation, True

    def on_step(self, run: Run) -> None:
        if not (self._is_due and self.compilation.graphs):
            return
        self._is_due, (compiled, blocks) = False, self.compilation.count(run.model)
        count, graphs = f"{compiled} of {counted(blocks, 'block')}", sum(self.compilation.graphs.values())
        if compiled == blocks:
            log.info("%s are compiled. A pass through the compiled blocks runs %s.", count, counted(graphs, "graph"))
        else:
            log.warning("%s are compiled. The others are slower, because %s.", count, self.compilation.reason)


def log_plan(plan: Plan, planner: Planner, engine: Engine, loader: BatchLoader) -> None:
    config, loss, schedule = planner.config, engine.module.loss_config, loader.schedule
    log.info("%s", engine.config)
    if not all(stage.fits for stage in plan.stages[planner.first_stage :]):
        log.warning("By the estimate, a micro-batch does not fit in memory. `pretrain plan` shows what would.")
    choices = [
        "chunked loss" if loss.chunked else "the model's own loss" if loss.own_loss else "full logits",
        *([f"the loss {config.train.loss}"] if loss.user_loss else []),
        *([str(loss.balancer.settings)] if loss.balancer else []),
        *([f"multi-token prediction of weight {loss.mtp_weight:g}"] if loss.mtp_weight else []),
        f"{attention_of(engine.model)} attention",
        "compilation (the first step is slow)" if plan.compiled else f"not compiled ({plan.not_compiled})",
        *(["CUDA graphs"] if plan.cuda_graphs else []),
        "documents isolated" if plan.isolated else "documents not isolated",
        *([VarlenAttention.name] if plan.isolated and VarlenAttention.name in plan.kernels else []),
        *(kernel.name for kernel in loss.kernels if isinstance(kernel, FlashAttention3 | SonicExperts)),
        *describe_scans(planner.facts, loss.kernels),
    ]
    log.info("Using: %s", ", ".join(choices))
    if loss.mtp_weight and (hint := StoredMtp(planner.builder.meta_model).hint):
        log.info("transformers finds these layers only at the published depth. Before `generate`, set: %s", hint)
    steps, timeline = schedule.total_steps, schedule.timeline
    log_unreached_milestones(config.checkpoint, timeline, steps)
    planned = timeline.planned(steps)
    total = f"{planned.tokens:,} tokens" + (f", {planned.epochs:,.2f} epochs" if planned.epochs else "")
    each = "" if len(timeline.rates) > 1 or config.train.stages else f" of {timeline.rates[0].tokens:,.0f} tokens"
    log.info(f"Training for {counted(steps, 'step')}{each}: {total}")
    for index, (start, length) in enumerate(zip(timeline.stage_starts, timeline.stage_lengths(steps), strict=True)):
        if start >= steps:
            log.info("train.stages.%d would follow step %d, but the run ends at step %d", index - 1, start, steps)
        elif length and config.train.stages and index >= planner.first_stage:
            stage = plan.stages[index]
            shape = f"{stage.global_batch_size:,} x {planner.costs[index].seq_len:,} tokens"
            log.info(f"  Steps {start + 1:,} to {start + length:,}: {shape}, micro-batch {stage.micro_batch}")
    for name, share in loader.seen_twice(steps).items():
        log.info(f"Each context reads {name} in an order of its own, so about {share:.1%} of it is seen twice or more")
