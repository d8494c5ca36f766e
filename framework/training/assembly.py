"""Building and probing a job's model, in an engine that is ready to step. Training and replaying share this."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from framework.callbacks.base import Run
from framework.checkpoint.state import State
from framework.engine import Engine
from framework.engine.split_check import check_split
from framework.model.activation_checkpoint import checkpoint_activations
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.probes.inputs import ProbeInputs
from framework.model.probes.isolation import obstacle_to_isolation
from framework.model.probes.loss import find_training_loss
from framework.model.probes.sequence import check_split_rows
from framework.model.structure import attention_of
from framework.optim.build import build_optimizer
from framework.optim.user_optimizer import OptimizerFactory
from framework.system.errors import UserError, first_line
from framework.training.data_plan import DataPlan, isolates
from framework.training.preparation import Prepared
from framework.training.spec import RunSpec
from framework.training.speedups import Speedups, speed_up, why_not_compiled

log = logging.getLogger(__name__)


class Assembled(NamedTuple):
    spec: RunSpec
    """Its estimates and micro-batches are those of what really runs."""
    data: DataPlan
    """It was opened anew if the model cannot isolate documents."""
    run: Run
    """It is at step 0."""
    speedups: Speedups


def assemble(prepared: Prepared, engine: Engine, resources: ExitStack, *, will_load: bool) -> Assembled:
    """This is a collective call. If the caller `will_load` a checkpoint, the weights are only stand-ins."""
    spec, data, extensions = prepared
    config, world = spec.config, engine.world
    check_split(spec.builder.meta_model, config.model.lora, spec.engine.dims, world)
    _build_model(spec, engine, extensions.optimizer, will_load)
    trial = ProbeInputs(spec.builder.tokens, spec.cost.seq_len, world.device, spec.engine.dtype)
    _check_working_weights(engine, trial)
    with engine.inference():
        loss = find_training_loss(engine.module, trial, config.model, spec.builder.meta_model, extensions.loss)
        isolated = isolates(spec, partial(obstacle_to_isolation, loss.call, trial))
        check_split_rows(engine.module, loss, trial, world)
    if isolated != data.isolated:
        data = DataPlan.open(spec, world, data.sources, isolated)
    not_compiled = why_not_compiled(spec, data, world)
    has_mask = isolated and attention_of(engine.model) in ("sdpa", "eager") and not loss.varlen
    spec = spec.as_it_runs(chunked=loss.chunked, compiled=not not_compiled, has_mask=has_mask)
    engine.reconfigure(spec.engine)
    speedups = resources.enter_context(speed_up(engine, spec, data, loss, not_compiled))
    sources = len(data.loader.identity) if len(data.loader.identity) > 1 else 0
    engine.module.configure(replace(loss, z_loss=config.train.z_loss, compiled=speedups.compiled_loss, sources=sources))
    if spec.builder.zeroed and not will_load:
        _zero_weights(engine, spec.builder.zeroed)
    micro_batch, stage_micro_batches = spec.micro_batches()
    state = State(
        loss_scale=spec.engine.loss_scale,
        rules=spec.resume_point.state.rules,
        isolated=isolated,
        micro_batch=micro_batch,
        compiled=not not_compiled,
        stage_micro_batches=stage_micro_batches,
        total_steps=data.total_steps,
        stage_starts=data.schedule.starts,
        rates=list(zip(data.schedule.timeline.starts, data.schedule.timeline.rates, strict=True)),
        inherited_starts=spec.pinned.inherited,
    )
    run = Run(config, engine.model, spec.tokenizer, data.total_steps, world, state, engine.weights)
    return Assembled(spec, data, run, speedups)


def _build_model(spec: RunSpec, engine: Engine, factory: OptimizerFactory | None, will_load: bool) -> None:
    config, world, chosen = spec.config, engine.world, spec.engine
    attention = spec.builder.choose_attention(world.device.type, chosen.dtype)
    model = spec.builder.build(engine.placement, attention, will_be_overwritten=will_load)
    if config.model.gradient_checkpointing:
        checkpoint_activations(model, selective=config.model.gradient_checkpointing == "selective")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("No parameter of the model requires a gradient, so there is nothing to train")

    def optimizer() -> torch.optim.Optimizer:
        groups = spec.builder.parameter_groups(model)
        return build_optimizer(groups, config.optimizer, world, chosen.dims, chosen.dtype, chosen.sharding, factory)

    module = engine.resources.enter_context(closing(ModelWithLoss(model, chosen.dims, world.device.type).train()))
    engine.prepare(module, optimizer)
    if spec.inputs.model is not None and not chosen.sharding.is_partitioned:
        engine.resources.callback(engine.hand_back)


def _zero_weights(engine: Engine, names: list[str]) -> None:
    """This comes after the probes, which a model with zeroed projections would pass whatever it does."""
    weights = engine.weights()
    for name in names:
        weights[name].zero_()
    engine.after_loading(0)


def _check_working_weights(engine: Engine, trial: ProbeInputs) -> None:
    """Some code runs only on fp32 weights, such as a norm whose input a buffer has raised to fp32."""
    if engine.config.working_dtype != torch.bfloat16:
        return
    try:
        with engine.inference():
            ModelCall.of(engine.model)(trial.batch())
    except RuntimeError as error:
        if not engine.use_fp32_weights():
            raise
        log.warning(
            "The model computes with fp32 weights under autocast, since it fails in bf16: %s", first_line(error)
        )
